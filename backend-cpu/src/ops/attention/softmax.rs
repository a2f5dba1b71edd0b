//! The softmax between `Attention`'s two products, a span at a time. A tile's scores are by block, then row.

use std::array::from_fn;
use std::ops::Range;

use everyarch_backend_api::BLOCK_TOKENS;

use crate::block_pool::Scales;
use crate::format::{Format, Left};
use crate::simd::activation::soft_cap;
use crate::simd::{Lanes, Simd};

/// Applies any `scales` of keys and any `cap` to the scores of one of a tile's rows, and hides those that are not
/// `visible`. Returns the largest, or 0 if all are hidden.
#[inline(always)]
pub(super) fn largest_score<S: Simd, F: Format>(
    s: S,
    scores: &mut [Lanes],
    scales: &[Scales],
    (row, rows): (usize, usize),
    visible: Range<usize>,
    cap: Option<f32>,
) -> f32 {
    let counts: Lanes = from_fn(|lane| (lane + 1) as f32);
    let hidden = s.splat(f32::NEG_INFINITY);
    let (mut largest, mut block) = (hidden, 0);
    if !F::SCALED && cap.is_none() && visible.start == 0 {
        // Two chains, in blocks that hide nothing.
        let mut other = hidden;
        while (block + 2) * BLOCK_TOKENS <= visible.end {
            largest = s.max(largest, s.load(&scores[block * rows + row]));
            other = s.max(other, s.load(&scores[(block + 1) * rows + row]));
            block += 2;
        }
        largest = s.max(largest, other);
    }
    while let Some(scores) = scores.get_mut(block * rows + row) {
        if F::SCALED {
            *scores = s.lanes(s.mul(s.load(scores), s.load(&scales[block][0])));
        }
        if let Some(cap) = cap {
            *scores = s.lanes(soft_cap(s, cap, [s.load(scores)])[0]);
        }
        if visible.end < (block + 1) * BLOCK_TOKENS {
            let left = s.splat(visible.end.saturating_sub(block * BLOCK_TOKENS) as f32);
            *scores = s.lanes(s.select_at_most(s.load(&counts), left, s.load(scores), hidden));
        }
        if visible.start > block * BLOCK_TOKENS {
            let past = s.splat((visible.start - block * BLOCK_TOKENS) as f32);
            *scores = s.lanes(s.select_at_most(s.load(&counts), past, hidden, s.load(scores)));
        }
        largest = s.max(largest, s.load(scores));
        block += 1;
    }
    if visible.is_empty() { 0.0 } else { s.largest(largest) }
}

/// Turns those scores into weights relative to the `largest`. Returns their sum, before any `scales` of values.
#[inline(always)]
pub(super) fn exponentiate<S: Simd, F: Format>(
    s: S,
    scores: &[Lanes],
    scales: &[Scales],
    weights: &mut [F::Left],
    (row, rows): (usize, usize),
    largest: f32,
) -> f32 {
    let (mut total, mut block) = (s.splat(0.0), 0);
    macro_rules! blocks_by {
        ($count:literal) => {
            while (block + $count - 1) * rows + row < scores.len() {
                let mut shares = [s.splat(largest); $count];
                for (next, shares) in shares.iter_mut().enumerate() {
                    *shares = s.sub(s.load(&scores[(block + next) * rows + row]), *shares);
                }
                for shares in s.exp_each(shares) {
                    total = s.add(total, shares);
                    let scaled = if F::SCALED { s.mul(shares, s.load(&scales[block][1])) } else { shares };
                    weights[F::Left::place(block, (row, rows))] = Left::new(s, scaled);
                    block += 1;
                }
            }
        };
    }
    blocks_by!(4);
    blocks_by!(2);
    blocks_by!(1);
    F::Left::pad(weights, block, (row, rows));
    s.sum(total)
}

/// Adds a later span's partial result, whose values are every `stride`th vector, to `result`. A
/// total of 0 means that a partial result is empty.
#[inline(always)]
pub(super) fn merge<S: Simd>(
    s: S,
    result: &mut [Lanes],
    largest: f32,
    total: f32,
    values: &[Lanes],
    stride: usize,
) {
    let [summary, sums @ ..] = result else { return };
    if total == 0.0 {
        return;
    }
    let (old, new) = if summary[1] == 0.0 {
        summary[0] = largest;
        (0.0, 1.0)
    } else if largest > summary[0] {
        (s.lanes(s.exp(s.splat(std::mem::replace(&mut summary[0], largest) - largest)))[0], 1.0)
    } else {
        (1.0, s.lanes(s.exp(s.splat(largest - summary[0])))[0])
    };
    summary[1] = summary[1] * old + total * new;
    for (sums, values) in sums.iter_mut().zip(values.iter().step_by(stride)) {
        *sums = s.lanes(s.mul_add(s.load(values), s.splat(new), s.mul(s.load(sums), s.splat(old))));
    }
}
