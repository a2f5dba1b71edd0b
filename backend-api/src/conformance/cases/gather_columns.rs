//! `GatherColumns`.

use super::{Cases, List, Mode};
use crate::conformance::Scale::{Card, Tiny};
use crate::conformance::data::{Format, Random};
use crate::conformance::tolerance::Tolerance;
use crate::conformance::trial::{Check, Trial};
use crate::ops::GatherColumns;
use crate::{NO_COLUMN, Precision, ProgramBuilder, Rows};

impl Cases for GatherColumns {
    fn add(list: &mut List) {
        for (scale, rows, from, to) in
            [(Tiny, 1, 5, 3), (Tiny, 19, 77, 131), (Tiny, 3, 600, 1056), (Card, 999, 11_008, 11_136)]
        {
            for (name, precision) in [("model", Precision::Model), ("wide", Precision::Wide)] {
                let name = format!("{name}-{rows}x{to}-of-{from}");
                list.add(scale, "columns", Mode::AsGiven, &name, move |trial| {
                    columns(trial, rows, [from, to], precision)
                });
            }
        }
    }
}

/// Columns are left out, repeated, and made of zeros.
fn columns(trial: &mut Trial<'_>, rows: usize, [from, to]: [usize; 2], precision: Precision) -> Check {
    let mut random = Random::new(from, to);
    let column = |index| match index % 7 {
        0 => (from - 1 - index % from) as u32,
        1 => NO_COLUMN,
        _ => random.below(from) as u32,
    };
    let order: Vec<_> = (0..to).map(column).collect();
    let p = ProgramBuilder::new(trial.dtype);
    let input = p.input(Rows::Tokens, from, precision);
    let out = p.gather_columns(input, order);
    let size = if precision == Precision::Wide { 5e5 } else { 1.0 };
    let values = random.values(rows * from, size, Format::new(trial.dtype, precision));
    trial.compare(&p.finish()?, rows, &[(input, values)], &[("the gathered columns", out, Tolerance::EXACT)])
}
