//! `Linear` in W8A8. The reference has the same codes, so tolerances are those of dense weights. So are the kernels,
//! with a step of twice the columns. A GPU rounds 8,192 columns at a time.

use super::{BIAS, CAPPED, DOWN, FULL, GATED, GEGLU, Kind, MODEL, RARE, Shape, Storage, add_stored};
use crate::conformance::Scale::{self, Card, Full, Tiny};
use crate::conformance::cases::{List, Mode};
use crate::conformance::data::{Format, Numbers, Random, Synthetic};
use crate::conformance::schedule::{limits_for, one_sequence};
use crate::conformance::tolerance::{Tolerance, typical};
use crate::conformance::trial::{Check, Trial, require, same_bits};
use crate::ops::{Epilogue, Linear};
use crate::{Encoding, Precision, Program, ProgramBuilder, Rows, Weights};

const TOPIC: &str = "linear-w8a8";

fn add_each(list: &mut List, scale: Scale, mode: Mode, cases: &[(Kind, Shape)]) {
    for &(kind, shape) in cases {
        add_stored(list, scale, mode, Storage(Encoding::W8A8, Numbers::Exact), kind, shape);
    }
}

pub(super) fn add_self_test(list: &mut List) {
    let cases = [
        (FULL, [3, 40, 2056]),
        (GATED, [2, 19, 136]),
        (GATED, [20, 24, 200]),
        (BIAS, [35, 24, 2048]),
        (DOWN, [50, 24, 72]),
        (FULL, [115, 24, 72]),
        (GATED, [130, 40, 136]),
    ];
    add_each(list, Tiny, Mode::AsGiven, &cases);
}

pub(super) fn add(list: &mut List) {
    add_self_test(list);
    let tuned = [
        (MODEL, [1, 1, 1]),
        (BIAS, [1, 131, 203]),
        (DOWN, [2, 21, 8400]),
        (GATED, [1, 25, 2100]),
        (BIAS, [29, 35, 2071]),
        (DOWN, [32, 40, 256]),
        (FULL, [33, 67, 45]),
        (GATED, [64, 19, 330]),
        (DOWN, [100, 70, 96]),
        (BIAS, [129, 131, 203]),
        (GEGLU, [3, 21, 136]),
        (CAPPED, [35, 21, 72]),
    ];
    add_each(list, Tiny, Mode::AsGiven, &tuned);
    add_each(list, Tiny, Mode::AsGiven, &RARE.map(|kind| (kind, [5, 21, 72])));
    add_each(list, Tiny, Mode::Plain, &[(BIAS, [1, 35, 203]), (GATED, [5, 19, 1200]), (DOWN, [17, 24, 45])]);
    add_each(list, Tiny, Mode::Invariant, &[(GATED, [131, 11, 1030])]);
    for (mode, rows) in [(Mode::AsGiven, 5), (Mode::AsGiven, 40), (Mode::Plain, 5)] {
        list.add(Tiny, TOPIC, mode, &format!("uneven-rows-{rows}"), move |trial| uneven_rows(trial, rows));
    }
    list.add(Tiny, TOPIC, Mode::AsGiven, "random-weights", random_weights);

    for kind in [MODEL, FULL, BIAS, GATED, DOWN] {
        add_each(
            list,
            Full,
            Mode::AsGiven,
            &[1, 16, 17, 33, 65, 129, 257].map(|rows| (kind, [rows, 133, 299])),
        );
        add_each(list, Full, Mode::AsGiven, &[1, 24, 100, 200].map(|rows| (kind, [rows, 96, 2560])));
        add_each(list, Full, Mode::Plain, &[(kind, [33, 67, 203])]);
        add_each(list, Full, Mode::Invariant, &[(kind, [140, 72, 2056])]);
    }
    add_each(list, Full, Mode::AsGiven, &[(DOWN, [35, 40, 25_600])]);

    // The layers of Llama-2-7B.
    for rows in [1, 32, 100, 1000] {
        let layers =
            [(BIAS, [rows, 12_288, 4096]), (GATED, [rows, 11_008, 4096]), (DOWN, [rows, 4096, 11_008])];
        add_each(list, Card, Mode::AsGiven, &layers);
    }
    add_each(list, Card, Mode::Invariant, &[(DOWN, [300, 4096, 11_008])]);
}

const OUTPUTS: usize = 70;
const INPUTS: usize = 300;

fn product(trial: &Trial<'_>) -> Check<(Program, Linear)> {
    let p = ProgramBuilder::new(trial.dtype);
    let (input, weight) =
        (p.input(Rows::Tokens, INPUTS, Precision::Model), p.encoded(OUTPUTS, INPUTS, Encoding::W8A8));
    let out = p.full_linear(input, weight);
    Ok((p.finish()?, Linear { input, weight, epilogue: Epilogue::NONE, out }))
}

/// A row of zeros, one with a NaN, and others of very different sizes with an outlier each. None may feel another.
fn uneven_rows(trial: &mut Trial<'_>, rows: usize) -> Check {
    let (program, op) = product(trial)?;
    let (weights, format) = (Synthetic::new(&program), Format::new(trial.dtype, Precision::Model));
    trial.load(&program, Weights::Stored(&weights), &limits_for(rows))?;
    let mut input = vec![];
    for row in 0..rows {
        let size = 8f32.powi(row as i32 % 4 - 2);
        let mut values = Random::new(row, INPUTS).values(INPUTS, size, format);
        values[row * 61 % INPUTS] = 512.0 * size;
        input.extend(values);
    }
    input[..INPUTS].fill(0.0);
    input[INPUTS + 200] = f32::NAN;
    trial.write(op.input, &input)?;
    trial.run(&one_sequence(&vec![0; rows]))?;

    let got = trial.read(op.out, rows)?;
    require(got[OUTPUTS..2 * OUTPUTS].iter().all(|value| !value.is_finite()), || {
        "a row with a NaN has finite results".into()
    })?;
    let wanted = op.diagonals(&program, &input, |id, row| weights.row(id, row), 1);
    for (_, row) in wanted.chunks(OUTPUTS).enumerate().filter(|&(row, _)| row != 1) {
        let tolerance = Tolerance::stored(trial.dtype, Precision::Full);
        trial.expect_among("the product", &got, OUTPUTS, &row.to_vec(), tolerance)?;
    }
    Ok(())
}

/// They are the same on each load, and keep the size of the input.
fn random_weights(trial: &mut Trial<'_>) -> Check {
    const ROWS: usize = 32;
    let (program, op) = product(trial)?;
    let input =
        Random::new(ROWS, INPUTS).values(ROWS * INPUTS, 1.0, Format::new(trial.dtype, Precision::Model));
    let mut results = vec![];
    for _ in 0..2 {
        trial.load(&program, Weights::Random, &limits_for(ROWS))?;
        trial.write(op.input, &input)?;
        trial.run(&one_sequence(&[0; ROWS]))?;
        results.push(trial.read(op.out, ROWS)?);
    }
    same_bits("random weights, made twice", OUTPUTS, &results[0], &results[1])?;
    let deviation = typical(results[0].iter().copied());
    // The bound is more than five standard errors wide.
    require((deviation - 1.0).abs() < 0.09, || format!("their products have deviation {deviation}"))
}
