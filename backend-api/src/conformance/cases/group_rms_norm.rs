//! `GroupRmsNorm`.

use super::{Cases, List, Mode};
use crate::conformance::Scale::{Card, Full, Tiny};
use crate::conformance::data::{Format, Random};
use crate::conformance::tolerance::Tolerance;
use crate::conformance::trial::{Check, Trial};
use crate::ops::{GroupRmsNorm, Norm};
use crate::{Precision, ProgramBuilder, Rows};

impl Cases for GroupRmsNorm {
    fn add(list: &mut List) {
        for (scale, rows, runs) in [
            (Tiny, 1, [3, 2, 7, 19]),
            (Tiny, 5, [0, 5, 256, 1280]),
            (Tiny, 3, [1101, 1, 1100, 2300]),
            (Full, 70, [64, 35, 24, 1000]),
            (Card, 999, [0, 42, 256, 10_752]),
        ] {
            for (name, precision) in [("full", Precision::Full), ("model", Precision::Model)] {
                let name = format!("{name}-{rows}x{}x{}", runs[1], runs[2]);
                list.add(scale, "group-norm", Mode::AsGiven, &name, move |trial| {
                    norm(trial, rows, runs, precision)
                });
            }
        }
    }
}

fn norm(
    trial: &mut Trial<'_>,
    rows: usize,
    [first, groups, size, width]: [usize; 4],
    precision: Precision,
) -> Check {
    let p = ProgramBuilder::new(trial.dtype);
    let input = p.input(Rows::Tokens, width, precision);
    let out = p.group_rms_norm(input, first, groups, Norm { gain: p.gain(size), epsilon: 1e-5 });

    // Ordinary runs, runs whose squares pass f16's range, and runs where epsilon decides. The columns that must
    // not change are of the size of the results.
    let (mut random, format) = (Random::new(rows, width), Format::new(trial.dtype, precision));
    let mut values = vec![];
    for row in 0..rows {
        values.extend(random.values(first, 1.0, format));
        values.extend(
            (0..groups).flat_map(|run| random.values(size, [1.0, 512.0, 2e-3][(row + run) % 3], format)),
        );
        values.extend(random.values(width - first - groups * size, 1.0, format));
    }
    let tolerance = Tolerance::stored(trial.dtype, precision);
    trial.compare(&p.finish()?, rows, &[(input, values)], &[("the norms", out, tolerance)])
}
