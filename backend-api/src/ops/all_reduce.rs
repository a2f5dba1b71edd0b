//! Sums a value over the ranks.

use super::{Access, Check, Definition, moving, require};
use crate::reference::Machine;
use crate::{Cost, Precision, Program, ProgramBuilder, Step, Value, Work};

/// Replaces `values` by their sum over all ranks, with the same bits on each. Terms and sums may travel at
/// [`Precision::Wide`]. In the batch-invariant setting an element's bits depend only on its terms.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct AllReduce {
    /// At full precision.
    pub values: Value,
}

/// The sum of every rank's values.
pub(crate) fn sum_of_ranks(terms: &[Vec<f32>]) -> Vec<f32> {
    let sum = |index| terms.iter().map(|term: &Vec<f32>| f64::from(term[index])).sum::<f64>() as f32;
    (0..terms[0].len()).map(sum).collect()
}

impl Definition for AllReduce {
    fn operands(&self) -> Vec<(Value, Access)> {
        vec![(self.values, Access::Update)]
    }

    fn contribution(&self) -> Option<Value> {
        Some(self.values)
    }

    fn check(&self, program: &Program) -> Check {
        require(program.shape(self.values).precision == Precision::Full, || "ranks sum only f32".into())
    }

    /// A ring's reduce-scatter and all-gather, of terms in the program's format.
    fn cost(&self, program: &Program, work: &Work) -> Cost {
        let (shape, ranks) = (program.shape(self.values), program.rank.count as f64);
        let terms = work.rows(shape.rows) as f64 * (shape.width * program.dtype().size()) as f64;
        Cost { link_bytes: 2.0 * (ranks - 1.0) / ranks * terms, ..moving(&self.operands(), program, work) }
    }

    fn reference(&self, machine: &mut Machine, _: &Step) {
        machine.set(self.values, sum_of_ranks(&machine.contributions));
    }
}

impl ProgramBuilder {
    /// Sums a full-precision value over all ranks, in place: every later reader of `values` sees the sum. With
    /// one rank it adds no op.
    pub fn all_reduce(&self, values: Value) -> Value {
        if self.program.borrow().rank.count > 1 {
            self.push(AllReduce { values });
        }
        values
    }
}
