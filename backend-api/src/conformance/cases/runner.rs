//! The promises of `Backend` and `Executor` that belong to no single op.

use std::ops::Range;

use super::{List, Mode};
use crate::conformance::Scale::Tiny;
use crate::conformance::data::{Format, Random, Synthetic};
use crate::conformance::schedule::{limits_for, one_sequence};
use crate::conformance::tolerance::{TWO_PRODUCTS, Tolerance, typical};
use crate::conformance::trial::{Check, Trial, every, require, same_bits};
use crate::ops::{Epilogue, Linear, rms_norm};
use crate::{
    Choice, DType, Error, ErrorKind, Precision, ProgramBuilder, Result, Rows, WeightId, WeightReader, Weights,
};

pub(super) fn add(list: &mut List) {
    list.add(Tiny, "runner", Mode::AsGiven, "random-weights", random_weights);
    list.add(Tiny, "runner", Mode::AsGiven, "bad-input", bad_input);
    list.add(Tiny, "runner", Mode::AsGiven, "hidden-rows", hidden_rows);
    for rows in [1, 20] {
        list.add(Tiny, "runner", Mode::AsGiven, &format!("many-readers-{rows}"), move |trial| {
            many_readers(trial, rows)
        });
    }
}

/// Reads a random table through `Embed`, and finds gains of one and biases of zero around it.
fn random_weights(trial: &mut Trial<'_>) -> Check {
    const TOKENS: usize = 61;
    const WIDTH: usize = 100;
    let p = ProgramBuilder::new(trial.dtype);
    let table = p.matrix(TOKENS, WIDTH);
    let x = p.embed(table);
    let normed = p.rms_norm(x, p.gain(WIDTH), 1e-5);
    let tied = p.linear_with(
        normed,
        table,
        Epilogue { bias: Some(p.bias(TOKENS)), ..Epilogue::NONE },
        Precision::Full,
    );
    let embedded = p.keep(x.value());
    let other = p.full_linear(p.rms_norm(x, p.gain(WIDTH), 1e-5), p.matrix(70, WIDTH));
    let program = p.finish()?;
    let step = one_sequence(&(0..TOKENS as u32).collect::<Vec<_>>());
    let mut tables = vec![];
    for _ in 0..2 {
        trial.load(&program, Weights::Random, &limits_for(TOKENS))?;
        trial.run(&step)?;
        tables.push(trial.read(embedded, TOKENS)?);
    }
    same_bits("random weights, made twice", WIDTH, &tables[0], &tables[1])?;

    // Each bound is more than five standard errors wide.
    let scaled: Vec<_> = tables[0].iter().map(|value| value * (WIDTH as f32).sqrt()).collect();
    let mean = scaled.iter().sum::<f32>() / scaled.len() as f32;
    let deviation = typical(scaled.iter().copied());
    let peak = scaled.iter().fold(0.0, |peak, value| value.abs().max(peak));
    require(
        mean.abs() < 0.07 && (deviation - 1.0).abs() < 0.04 && (peak - 3f32.sqrt()).abs() < 0.03,
        || {
            format!(
                "scaled random weights have mean {mean}, deviation {deviation} and peak {peak}: not 0, 1, 1.73"
            )
        },
    )?;
    let rows: Vec<_> = tables[0].chunks_exact(WIDTH).collect();
    require((1..TOKENS).all(|row| !rows[..row].contains(&rows[row])), || "two random rows are equal".into())?;
    let size = typical(trial.read(other, TOKENS)?.into_iter());
    require((size - 1.0).abs() < 0.1, || format!("a random product of unit rows has the size {size}"))?;

    let product = Linear { input: normed, weight: table, epilogue: Epilogue::NONE, out: tied };
    let normed = rms_norm(&tables[0], &[1.0; WIDTH], 1e-5);
    let wanted = product.diagonals(&program, &normed, |_, row| rows[row].to_vec(), 1);
    trial.expect("the tied product", tied, TOKENS, &wanted, Tolerance::chained(trial.dtype, TWO_PRODUCTS))?;
    Ok(())
}

/// A backend may fuse an op with its reader, or hand it a layout of its own, only if no other op reads the value.
fn many_readers(trial: &mut Trial<'_>, rows: usize) -> Check {
    const WIDTH: usize = 64;
    let p = ProgramBuilder::new(trial.dtype);
    let x = p.input_residual(Rows::Tokens, WIDTH);
    let read = |value| p.full_linear(value, p.matrix(48, WIDTH));
    let reversed = |value| p.gather_columns(value, (0..WIDTH as u32).rev().collect());
    let normed = p.rms_norm(x, p.gain(WIDTH), 1e-5);
    let gated = p.gated_linear(normed, p.matrix(2 * WIDTH, WIDTH));
    let mut outs = vec![read(gated), read(normed), read(reversed(gated))];
    let normed = p.rms_norm(x, p.gain(WIDTH), 1e-5);
    outs.extend([read(reversed(normed)), read(normed)]);

    let tolerance = Tolerance::chained(trial.dtype, 2.0 * TWO_PRODUCTS);
    let results: Vec<_> = outs.into_iter().map(|out| ("one reader's product", out, tolerance)).collect();
    let values = Random::new(rows, WIDTH).values(rows * WIDTH, 1.0, Format::FULL);
    trial.compare(&p.finish()?, rows, &[(x.value(), values)], &results)
}

/// The rows that the head reads come back with the step that asks, and with no other.
fn hidden_rows(trial: &mut Trial<'_>) -> Check {
    const TOKENS: usize = 21;
    const WIDTH: usize = 64;
    let p = ProgramBuilder::new(trial.dtype);
    let (table, gain) = (p.matrix(TOKENS, WIDTH), p.gain(WIDTH));
    let hidden = p.expose_hidden(p.rms_norm(p.gather_residual(p.embed(table)), gain, 1e-5));
    p.sample(p.full_linear(hidden, table));
    let program = p.finish()?;
    let weights = Synthetic::new(&program);
    trial.load(&program, Weights::Stored(&weights), &limits_for(TOKENS))?;

    let mut step = one_sequence(&(0..TOKENS as u32).collect::<Vec<_>>());
    (3..TOKENS).for_each(|row| step.push_output(row, Choice::Score(0), None, &[]));
    let rows: Vec<_> = (3..TOKENS).flat_map(|token| weights.row(table, token)).collect();
    let wanted = every(rms_norm(&rows, &weights.row(gain, 0), 1e-5));
    for asks in [true, false] {
        step.hidden = asks;
        trial.start(&step)?;
        let got = trial.collect(&step)?.hidden;
        let tolerance = Tolerance::stored(trial.dtype, Precision::Model);
        let kept = trial.expect("the hidden rows", hidden, TOKENS - 3, &wanted, tolerance)?;
        require(got == if asks { kept } else { vec![] }, || "a step's result has other hidden rows".into())?;
    }
    Ok(())
}

struct Unreadable;

impl WeightReader for Unreadable {
    fn read(&self, _: WeightId, _: Range<usize>, _: DType, _: &mut [u8]) -> Result<()> {
        Err(Error::new(ErrorKind::Weights, "this weight cannot be read"))
    }
}

/// Unreadable weights and a malformed step are refused, and the device goes on working.
fn bad_input(trial: &mut Trial<'_>) -> Check {
    let p = ProgramBuilder::new(trial.dtype);
    let table = p.matrix(5, 8);
    let out = p.embed(table).value();
    let program = p.finish()?;
    let limits = limits_for(2);
    let refusal =
        trial.backend.prepare(&program, Weights::Stored(&Unreadable), &limits, trial.settings).err();
    require(refusal.as_ref().is_some_and(|error| error.kind == ErrorKind::Weights), || {
        format!("unreadable weights gave {refusal:?}")
    })?;

    let weights = Synthetic::new(&program);
    trial.load(&program, Weights::Stored(&weights), &limits)?;
    let refusal = trial.runner().forward(&one_sequence(&[5])).err();
    require(refusal.as_ref().is_some_and(|error| error.kind == ErrorKind::Invalid), || {
        format!("a token beyond the table gave {refusal:?}")
    })?;
    trial.run(&one_sequence(&[4]))?;
    trial.expect("the step after", out, 1, &every(weights.row(table, 4)), Tolerance::EXACT).map(drop)
}
