//! `AllGather`.

use super::collectives::{BEYOND_F16, Exchange, REPLAYED, decodes, input};
use super::{Cases, List, Mode};
use crate::Precision;
use crate::conformance::Scale::{self, Card, Full, Tiny};
use crate::conformance::tolerance::Tolerance;
use crate::conformance::trial::{Check, Trial, every};
use crate::ops::{AllGather, side_by_side};

impl Cases for AllGather {
    fn add(list: &mut List) {
        use Mode::{AsGiven, Eager, NoCustomSums};
        if !list.sharded {
            return;
        }
        add_gather(list, Tiny, AsGiven, "one-row", 1, &[1]);
        add_gather(list, Tiny, AsGiven, "replayed", 67, REPLAYED);
        add_gather(list, Tiny, Eager, "long-rows", 4099, &[1, 3]);
        add_gather(list, Tiny, NoCustomSums, "prefill", 101, &[1, 1, 1, 70]);

        for mode in [AsGiven, NoCustomSums] {
            add_gather(list, Full, mode, "logits", 16_001, &[1, 1, 9, 1]);
            // Qwen's vocabulary in two.
            add_gather(list, Card, mode, "logits", 76_032, &[1, 1, 32, 1]);
        }
    }
}

fn add_gather(list: &mut List, scale: Scale, mode: Mode, name: &str, part: usize, steps: &'static [usize]) {
    list.add(scale, "all-gather", mode, &format!("{name}-{part}"), move |trial| gather(trial, part, steps));
}

/// The last rank's part is cut short, as an odd vocabulary's is.
fn gather(trial: &mut Trial<'_>, part: usize, steps: &[usize]) -> Check {
    let width = trial.backend.ranks() * part - part / 20;
    let exchange = Exchange::load(trial, part, steps, |p, own| p.all_gather(own, width))?;
    let tolerance = Tolerance::stored(trial.dtype, Precision::Full);
    for (number, &rows) in steps.iter().enumerate() {
        let input = input(trial, number, rows, BEYOND_F16);
        exchange.run(trial, &input)?;
        let wanted = every(side_by_side(&exchange.products(&input), part, width));
        trial.expect(&format!("step {number}, of {rows} rows"), exchange.out, rows, &wanted, tolerance)?;
    }
    trial.expect_replays(decodes(steps))
}
