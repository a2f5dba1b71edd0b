//! Finds the fastest way to run each shape of product, among those that give the right result.

use std::time::Duration;

use everyarch_backend_api::{DType, Result};

use super::choice::Choice;
use super::product::{Product, ROW_CLASSES};
use super::{Matmul, Matmuls};
use crate::lowering::Launcher;
use crate::tuning::{CACHE_TURNS, Session, Trial, agree, challengers, is_worth_timing};
use crate::weights::Stored;

/// A timed run stops short of its [`CACHE_TURNS`] once it has multiplied this many rows, which is bound by arithmetic.
const MOST_ROWS: usize = 2048;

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

fn is_wgmma(choice: &Choice) -> bool {
    matches!(choice, Choice::Wgmma(_))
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
        if candidates.iter().any(is_wgmma) {
            key += " with wgmma";
        }
        if candidates.contains(&Choice::Library) {
            key += &format!(" with {}", self.name_of(Choice::Library));
        }
        let mut is_checked = false;
        let winner = session.winner(key, &candidates, || {
            is_checked = true;
            self.hold(candidates.clone())
        })?;
        let first_wgmma = candidates.iter().copied().find(is_wgmma);
        let library = candidates.contains(&Choice::Library).then_some(Choice::Library);
        let favourites = Vec::from_iter(first_wgmma.into_iter().chain(library));
        let winner = match winner {
            Some(winner) => winner,
            // Prompts come last, and the library or wgmma may be far ahead of the rule there. A host that starts
            // with an empty cache every time would never find out, so these meet whatever the time. The rest of
            // the field has not run, so the result is not cached.
            None if session.is_timed() && !favourites.is_empty() => {
                is_checked = true;
                self.hold([&candidates[..1], &favourites].concat())?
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
        let ranked = challengers(&candidates, |choice| {
            match self
                .trial
                .time((ops[0].op.input, rows), ops, |launcher, op| launch(launcher, op, rows, choice))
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
        let format = self.trial.format_of(self.ops[0].op.out);
        let fault = match self.result_of(choice) {
            Ok(got) if agree(&got, &wanted, [format, DType::F32], is_exact) => return Ok(true),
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

    fn result_of(&mut self, choice: Choice) -> Result<Vec<f32>> {
        let (op, rows) = (self.ops[0], self.product.rows);
        self.trial.result_of(op.op.out, rows, |launcher| launch(launcher, &op, rows, choice))
    }
}
