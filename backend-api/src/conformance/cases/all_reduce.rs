//! `AllReduce`.

use super::collectives::{BEYOND_F16, DEPTH, Exchange, REPLAYED, decodes, input};
use super::{Cases, List, Mode};
use crate::conformance::Scale::{self, Card, Full, Tiny};
use crate::conformance::tolerance::Tolerance;
use crate::conformance::trial::{Check, Trial, same_bits};
use crate::ops::{AllReduce, sum_of_ranks};

/// Far above what a wide value may flush to zero.
const USUAL: f32 = 100.0;

impl Cases for AllReduce {
    fn add(list: &mut List) {
        use Mode::{AsGiven, Eager, Invariant, NoCustomSums};
        if !list.sharded {
            return;
        }
        add_sum(list, Tiny, AsGiven, "one-row", 1, &[1], USUAL);
        add_sum(list, Tiny, AsGiven, "replayed", 77, REPLAYED, USUAL);
        add_sum(list, Tiny, AsGiven, "prefill", 515, &[150, 1, 33], USUAL);
        add_sum(list, Tiny, Eager, "beyond-f16", 200, &[1, 1, 5], BEYOND_F16);
        add_sum(list, Tiny, NoCustomSums, "beyond-f16", 131, &[1, 1, 1, 40], BEYOND_F16);
        add_sum(list, Tiny, Invariant, "parts", 515, &[140], USUAL);

        for mode in [AsGiven, NoCustomSums] {
            add_sum(list, Full, mode, "replayed-200-times", 1024, &[1; 200], USUAL);
            add_sum(list, Full, mode, "every-size", 1027, &[2, 3, 8, 16, 17, 32, 64, 129, 256, 700], USUAL);
            // A prefill of Llama-70B.
            add_sum(list, Card, mode, "prefill", 8192, &[1, 1, 2048, 1, 64], USUAL);
        }
        add_sum(list, Card, Invariant, "parts", 8192, &[600], USUAL);
    }
}

/// `steps` are the rows of each. `size` is that of a typical sum.
fn add_sum(
    list: &mut List,
    scale: Scale,
    mode: Mode,
    name: &str,
    width: usize,
    steps: &'static [usize],
    size: f32,
) {
    list.add(scale, "all-reduce", mode, &format!("{name}-{width}"), move |trial| {
        sum(trial, width, steps, size)
    });
}

/// A runner answers from its first rank, so a gather brings every rank's copy of the sum there.
fn sum(trial: &mut Trial<'_>, width: usize, steps: &[usize], size: f32) -> Check {
    let ranks = trial.backend.ranks();
    let exchange =
        Exchange::load(trial, width, steps, |p, own| p.all_gather(p.all_reduce(own), ranks * width))?;
    let tolerance = Tolerance::summed(trial.dtype, ranks);
    for (number, &rows) in steps.iter().enumerate() {
        let input = input(trial, number, rows, size / (ranks as f32).sqrt());
        exchange.run(trial, &input)?;
        let what = format!("step {number}, of {rows} rows");
        let sums = sum_of_ranks(&exchange.products(&input)).into_iter().enumerate();
        let wanted = sums.map(|(index, sum)| (index / width * ranks * width + index % width, sum)).collect();
        let got = trial.expect(&what, exchange.out, rows, &wanted, tolerance)?;
        let copy = |rank| got.chunks_exact(width).skip(rank).step_by(ranks).collect::<Vec<_>>().concat();
        let first = copy(0);
        for rank in 1..ranks {
            same_bits(&format!("{what}, on ranks 0 and {rank}"), width, &first, &copy(rank))?;
        }
        for part in [1, 7, 40]
            .into_iter()
            .filter(|&part| trial.settings.batch_invariant && part < rows)
            .collect::<Vec<_>>()
        {
            exchange.run(trial, &input[(rows - part) * DEPTH..])?;
            let (what, alone) =
                (format!("in steps of {part} and of {rows} rows"), trial.read(exchange.out, part)?);
            same_bits(&what, ranks * width, &alone, &got[(rows - part) * ranks * width..])?;
        }
    }
    trial.expect_replays(decodes(steps))
}
