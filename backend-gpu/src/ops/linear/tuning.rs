//! Finds the fastest way to run each shape of product, among those that give the right result.

use std::time::Duration;

use everyarch_backend_api::{DType, Result};

use super::planner::{Choice, Product, ROW_CLASSES};
use super::{Matmul, Matmuls};
use crate::lowering::Launcher;
use crate::tuning::{Session, Trial, challengers, is_worth_timing};
use crate::weights::Stored;

/// A timed run goes through weights of this many times the L2, so that none is found there.
const CACHE_TURNS: usize = 4;
/// Unless it has multiplied this many rows by then, which is bound by arithmetic.
const MOST_ROWS: usize = 2048;
/// Rows of a result that are compared, in every column.
const COMPARED_ROWS: usize = 8;

pub(super) fn tune(trial: &mut Trial<'_>, session: &mut Session) -> Result<()> {
    let (program, l2_bytes) = (trial.program, trial.target.card.l2_bytes);
    // Each shape's ops, all on the buffers of the first.
    let mut shapes: Vec<Vec<Matmul>> = vec![];
    let all = trial.states.get::<Matmuls>().all.iter();
    for &matmul in all.filter(|matmul| is_worth_timing(program, program.weight(matmul.op.weight))) {
        match shapes.iter_mut().find(|ops| ops[0].product == matmul.product) {
            Some(ops) => {
                let mut other = ops[0];
                other.arguments.weight = matmul.arguments.weight;
                ops.push(other);
            }
            None => shapes.push(vec![matmul]),
        }
    }
    // The fewest rows first: they are the quickest to time, and they are decode.
    for (covered, class) in [0].into_iter().chain(ROW_CLASSES).zip(ROW_CLASSES) {
        for ops in &shapes {
            let rows = class.min(trial.target.limits.rows(ops[0].rows));
            if rows > covered {
                let turns = (CACHE_TURNS * l2_bytes)
                    .div_ceil(Stored::of(program.weight(ops[0].op.weight), program.dtype()).bytes());
                let ops = &ops[..turns.min(MOST_ROWS / rows).clamp(1, ops.len())];
                Contest { trial, ops, product: ops[0].product(rows) }.decide(session)?;
            }
        }
    }
    let matmuls = trial.states.get_mut::<Matmuls>();
    if !matmuls.planner.uses_library() {
        (matmuls.planner.has_library, matmuls.blas) = (false, None);
    }
    Ok(())
}

fn launch(launcher: &mut Launcher<'_>, matmul: &Matmul, rows: usize, choice: Choice) -> Result<()> {
    launcher.states.get::<Matmuls>().launch_as(launcher, matmul, rows, choice)
}

struct Contest<'a, 'b> {
    trial: &'a mut Trial<'b>,
    ops: &'a [Matmul],
    product: Product,
}

impl Contest<'_, '_> {
    fn decide(&mut self, session: &mut Session) -> Result<()> {
        let candidates = self.trial.states.get::<Matmuls>().planner.candidates(self.product);
        let mut key = format!("linear {} {}", self.trial.program.dtype(), self.product);
        if self.trial.target.settings.batch_invariant {
            key += " invariant";
        }
        if candidates.contains(&Choice::Library) {
            key += &format!(" with {}", self.name_of(Choice::Library));
        }
        let mut is_checked = false;
        let winner = session.winner(key, &candidates, || {
            is_checked = true;
            self.hold(candidates.clone())
        })?;
        let winner = match winner {
            Some(winner) => winner,
            // Prompts come last, and the library may be far ahead of the rule there. A host that starts with an
            // empty cache every time would never find out, so these two meet whatever the time. The rest of the
            // field has not run, so the result is not cached.
            None if session.is_timed() && candidates.contains(&Choice::Library) => {
                is_checked = true;
                self.hold(vec![candidates[0], Choice::Library])?
            }
            None => candidates[0],
        };
        // A library is checked at every start, since its version may not tell all that has changed.
        if is_checked || winner != Choice::Library || self.is_right(winner, candidates[0])? {
            self.trial.states.get_mut::<Matmuls>().planner.adopt(self.product, winner);
        }
        Ok(())
    }

    fn name_of(&self, choice: Choice) -> String {
        match (choice, &self.trial.states.get::<Matmuls>().blas) {
            (Choice::Library, Some(blas)) => blas.library.title().into(),
            _ => choice.to_string(),
        }
    }

    fn hold(&mut self, mut candidates: Vec<Choice>) -> Result<Choice> {
        let (usual, ops, rows) = (candidates[0], self.ops, self.product.rows);
        // A library may refuse a product, so it is checked before it is timed.
        if candidates.contains(&Choice::Library) && !self.is_right(Choice::Library, usual)? {
            candidates.retain(|&choice| choice != Choice::Library);
        }
        self.trial.randomise(ops[0].op.input, rows)?;
        let ranked = challengers(&candidates, |choice| {
            match self.trial.time(|launcher| ops.iter().try_for_each(|op| launch(launcher, op, rows, choice)))
            {
                // It may also refuse to be captured.
                Err(error) if choice == Choice::Library => {
                    self.reject(choice, &error.message).map(|()| Duration::MAX)
                }
                time => time,
            }
        })?;
        for choice in ranked {
            if choice == Choice::Library || self.is_right(choice, usual)? {
                return Ok(choice);
            }
        }
        Ok(usual)
    }

    /// Compares a choice with the rule's own, which has passed the self-test.
    fn is_right(&mut self, choice: Choice, usual: Choice) -> Result<bool> {
        self.trial.randomise(self.ops[0].op.input, self.product.rows)?;
        let wanted = self.result_of(usual)?;
        let is_exact = self.trial.target.settings.batch_invariant;
        let fault = match self.result_of(choice) {
            Ok(got) if agree(&got, &wanted, self.out_format(), is_exact) => return Ok(true),
            Ok(_) => format!("it disagrees with {usual}"),
            Err(error) => error.message,
        };
        self.reject(choice, &fault).map(|()| false)
    }

    /// It is an error only if the card itself has failed.
    fn reject(&self, choice: Choice, fault: &str) -> Result<()> {
        self.trial.queue.stream.synchronize()?;
        tracing::warn!(
            "{} will not serve the product {}: {fault}\n  \
             help: report this with the card and driver version; results are not affected",
            self.name_of(choice),
            self.product,
        );
        Ok(())
    }

    fn out_format(&self) -> DType {
        if self.product.out_is_f32 { DType::F32 } else { self.trial.program.dtype() }
    }

    /// Some rows of the output, from the last one back.
    fn result_of(&mut self, choice: Choice) -> Result<Vec<f32>> {
        let (op, Product { rows, columns, .. }, format) = (self.ops[0], self.product, self.out_format());
        let out = &self.trial.storage.buffers[self.trial.program.buffer(op.op.out).index()];
        let stride = op.row_bytes[1];
        out.fill(0, 0, rows * stride)?;
        launch(&mut self.trial.launcher(), &op, rows, choice)?;
        let mut bytes = vec![];
        // An odd step visits different rows of a tile.
        for row in (0..rows).rev().step_by((rows / COMPARED_ROWS) | 1) {
            let start = bytes.len();
            bytes.resize(start + columns * format.size(), 0);
            out.read_at(row * stride, &mut bytes[start..])?;
        }
        let mut values = vec![0.0; bytes.len() / format.size()];
        format.decode(&bytes, &mut values);
        Ok(values)
    }
}

/// Whether two results differ only as sums in f32 do in another order, and then by one rounding.
fn agree(got: &[f32], wanted: &[f32], format: DType, is_exact: bool) -> bool {
    const ORDER: f32 = 1.0 / 4096.0;
    let (last_place, least) = match format {
        DType::F16 => (half::f16::EPSILON.to_f32(), half::f16::MIN_POSITIVE_SUBNORMAL.to_f32()),
        DType::BF16 => (half::bf16::EPSILON.to_f32(), 0.0),
        DType::F32 => (0.0, 0.0),
    };
    let squares: f64 =
        wanted.iter().filter(|value| value.is_finite()).map(|&value| f64::from(value).powi(2)).sum();
    let typical = (squares / wanted.len() as f64).sqrt() as f32;
    got.iter().zip(wanted).all(|(got, wanted)| match wanted.is_finite() {
        false => !got.is_finite(),
        true if is_exact => got == wanted,
        true => (got - wanted).abs() <= (ORDER + last_place) * wanted.abs() + ORDER * typical + least,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_last_place_passes_but_not_sums_in_16_bits_a_nan_or_any_change_of_invariant_bits() {
        let wanted = [1.0, -2.0, 0.0];
        assert!(agree(&[1.0 + 1.0 / 128.0, -2.0, 1e-5], &wanted, DType::BF16, false));
        assert!(!agree(&[1.0 + 1.0 / 1024.0, -2.0, 0.0], &wanted, DType::F32, false));
        assert!(!agree(&[1.0, -2.0, f32::NAN], &wanted, DType::BF16, false));
        assert!(!agree(&[1.0 + f32::EPSILON, -2.0, 0.0], &wanted, DType::F32, true));
    }
}
