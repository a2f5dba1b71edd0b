//! `Multiply`.

use super::{Cases, List, Mode};
use crate::Activation::{Identity, Sigmoid};
use crate::conformance::Scale::{Card, Full, Tiny};
use crate::conformance::data::{Format, Random};
use crate::conformance::tolerance::Tolerance;
use crate::conformance::trial::{Check, Trial};
use crate::ops::Multiply;
use crate::{Activation, Precision, ProgramBuilder, Rows};

impl Cases for Multiply {
    fn add(list: &mut List) {
        for (scale, rows, columns) in [
            (Tiny, 1, [5, 3, 9]),
            (Tiny, 19, [256, 512, 1024]),
            (Full, 70, [1031, 7, 1100]),
            (Card, 999, [256, 10_496, 10_752]),
        ] {
            for (name, kind) in [
                ("model", (Precision::Model, Identity)),
                ("wide", (Precision::Wide, Identity)),
                ("sigmoid", (Precision::Model, Sigmoid)),
            ] {
                let name = format!("{name}-{rows}x{}", columns[0]);
                list.add(scale, "multiply", Mode::AsGiven, &name, move |trial| {
                    multiply(trial, rows, columns, kind)
                });
            }
        }
    }
}

fn multiply(
    trial: &mut Trial<'_>,
    rows: usize,
    [width, first, all]: [usize; 3],
    (precision, activation): (Precision, Activation),
) -> Check {
    let p = ProgramBuilder::new(trial.dtype);
    let (input, factors) =
        (p.input(Rows::Tokens, width, precision), p.input(Rows::Tokens, all, Precision::Model));
    let out = p.multiply(input, factors, first, activation);

    let (mut random, size) = (Random::new(rows, width), if precision == Precision::Wide { 2e5 } else { 1.0 });
    let inputs = [
        (input, random.values(rows * width, size, Format::new(trial.dtype, precision))),
        (factors, random.values(rows * all, 1.0, Format::new(trial.dtype, Precision::Model))),
    ];
    trial.compare(
        &p.finish()?,
        rows,
        &inputs,
        &[("the product", out, Tolerance::stored(trial.dtype, precision))],
    )
}
