//! Which sizes of sum are timed, and what their times say about the routes.
//!
//! Peer access says nothing of speed: between two sockets, writes to a peer can be several times slower than
//! going through the host.

use std::time::Duration;

use super::message::CHUNK;

/// One token of a hidden size of 4,096.
const SMALLEST: usize = (8 << 10) / CHUNK;
/// From here on a link's bandwidth alone decides.
const LARGEST: usize = (2 << 20) / CHUNK;
const GROWTH: usize = 4;
/// The route that the rule would take keeps a size unless another is faster by more than noise.
const MARGIN: f64 = 0.9;

/// In chunks, for a model whose longest sum has `longest`.
pub(super) fn timed_sizes(longest: usize) -> impl Iterator<Item = usize> {
    let last = longest.min(LARGEST);
    let next = move |&size: &usize| (size < last).then(|| last.min(size * GROWTH));
    std::iter::successors((last > 0).then(|| last.min(SMALLEST)), next)
}

/// How many times longer `time` is, as a logarithm, so that each size counts the same in a sum.
fn loss(time: Duration, other: Duration) -> f64 {
    let seconds = |time: Duration| time.max(Duration::from_nanos(1)).as_secs_f64();
    (seconds(time) / seconds(other)).ln()
}

/// Whether a route with these times should take the place of the usual one.
pub(super) fn is_clearly_faster(times: &[Duration], usual: &[Duration]) -> bool {
    times.iter().zip(usual).map(|(&time, usual)| loss(time, usual.mul_f64(MARGIN))).sum::<f64>() < 0.0
}

/// The bytes of the largest message that our kernels should carry, with the library taking the rest.
/// `usual_bytes` is what the rule says.
pub(super) fn crossover(
    sizes: &[usize],
    ours: &[Duration],
    library: &[Duration],
    usual_bytes: usize,
) -> usize {
    let (mut total, mut least, mut taken) = (0.0, 0.0, 0);
    for (index, &size) in sizes.iter().enumerate() {
        total += match size * CHUNK <= usual_bytes {
            true => loss(ours[index].mul_f64(MARGIN), library[index]),
            false => loss(ours[index], library[index].mul_f64(MARGIN)),
        };
        if total < least {
            (least, taken) = (total, index + 1);
        }
    }
    match taken {
        _ if sizes.is_empty() => usual_bytes,
        0 => 0,
        _ if taken == sizes.len() => usize::MAX,
        _ => (sizes[taken - 1] * sizes[taken]).isqrt() * CHUNK,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn micros(times: [u64; 5]) -> [Duration; 5] {
        times.map(Duration::from_micros)
    }

    #[test]
    fn sizes_run_from_one_token_to_the_longest_sum() {
        let kib =
            |longest: usize| Vec::from_iter(timed_sizes(longest / CHUNK).map(|size| (size * CHUNK) >> 10));
        assert_eq!(kib(1 << 30), [8, 32, 128, 512, 2048]);
        assert_eq!(kib(40 << 10), [8, 32, 40]);
        assert_eq!((kib(1 << 10), kib(0)), (vec![1], vec![]));
    }

    #[test]
    fn our_kernels_keep_the_sizes_that_they_win_and_a_tie_follows_the_rule() {
        let (sizes, library) = (Vec::from_iter(timed_sizes(usize::MAX)), micros([22, 25, 40, 80, 250]));
        let bytes = |ours| crossover(&sizes, &micros(ours), &library, 256 << 10);
        assert_eq!(bytes([7, 15, 60, 200, 800]), 64 << 10);
        assert_eq!(bytes([5, 6, 9, 20, 70]), usize::MAX);
        assert_eq!(bytes([40, 130, 500, 2000, 8000]), 0);
        assert_eq!(bytes([23, 26, 42, 77, 240]), 256 << 10);
        // One disturbed time does not hand over the sizes after it.
        assert_eq!(bytes([5, 35, 9, 20, 70]), usize::MAX);
        assert_eq!(crossover(&[], &[], &[], 73), 73);
    }

    #[test]
    fn a_route_takes_the_place_of_the_usual_one_only_if_it_is_faster_by_more_than_noise() {
        let usual = micros([100, 100, 100, 1000, 1000]);
        assert!(is_clearly_faster(&micros([120, 90, 50, 300, 300]), &usual));
        assert!(!is_clearly_faster(&micros([95, 95, 95, 950, 950]), &usual));
        assert!(!is_clearly_faster(&[], &[]));
    }
}
