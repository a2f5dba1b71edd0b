//! What the cases of collectives share. Every rank gets the same input, and makes values of its own from it with
//! a short product.

use crate::conformance::data::{Format, Random, Synthetic};
use crate::conformance::schedule::{limits_for, one_sequence};
use crate::conformance::trial::{Check, Trial, values};
use crate::{Op, Precision, Program, ProgramBuilder, Rank, Rows, Value};

pub(super) const DEPTH: usize = 24;
/// A typical sum is then twice f16's largest value, and so are many terms.
pub(super) const BEYOND_F16: f32 = 1.3e5;

/// One graph again and again, also after larger messages have passed through the same memory.
pub(super) const REPLAYED: &[usize] = &[1, 1, 1, 1, 1, 7, 1, 1, 20, 1, 1];

/// A loaded program for each rank, in which a product feeds some collectives.
pub(super) struct Exchange {
    ranks: Vec<(Program, Synthetic)>,
    input: Value,
    pub(super) out: Value,
}

impl Exchange {
    pub(super) fn load(
        trial: &mut Trial<'_>,
        width: usize,
        steps: &[usize],
        finish: impl Fn(&ProgramBuilder, Value) -> Value,
    ) -> Check<Self> {
        let count = trial.backend.ranks();
        let (mut ranks, mut names) = (vec![], vec![]);
        for index in 0..count {
            let p = ProgramBuilder::for_rank(trial.dtype, Rank { index, count });
            let (input, weight) = (p.input(Rows::Tokens, DEPTH, Precision::Wide), p.matrix(width, DEPTH));
            names.push((input, finish(&p, p.full_linear(input, weight))));
            let program = p.finish()?;
            let weights = Synthetic::new(&program);
            ranks.push((program, weights));
        }
        trial.load_ranks(&ranks, &limits_for(steps.iter().copied().max().unwrap_or(1)))?;
        let (input, out) = names[0];
        Ok(Self { ranks, input, out })
    }

    pub(super) fn run(&self, trial: &mut Trial<'_>, input: &[f32]) -> Check {
        trial.write(self.input, input)?;
        trial.run(&one_sequence(&vec![0; input.len() / DEPTH])).map(drop)
    }

    /// What each rank makes of `input`.
    pub(super) fn products(&self, input: &[f32]) -> Vec<Vec<f32>> {
        let product = |(program, weights): &(Program, Synthetic)| {
            let Op::Linear(product) = program.ops()[0] else { unreachable!("the product comes first") };
            values(&product.diagonals(program, input, |id, row| weights.row(id, row), 1))
        };
        self.ranks.iter().map(product).collect()
    }
}

pub(super) fn input(trial: &Trial<'_>, number: usize, rows: usize, size: f32) -> Vec<f32> {
    Random::new(number, rows).values(rows * DEPTH, size, Format::new(trial.dtype, Precision::Wide))
}

pub(super) fn decodes(steps: &[usize]) -> usize {
    steps.iter().filter(|&&rows| rows == 1).count()
}
