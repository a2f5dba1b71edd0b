//! Normalises runs of columns within each row.

use super::{Access, Check, Definition, Norm, require, rms_norm};
use crate::reference::Machine;
use crate::{Cost, Precision, Program, ProgramBuilder, Step, Value, WeightId, WeightKind, Work};

/// Applies `norm` in place to each of `groups` adjacent runs of columns, which are as wide as its gain. The
/// other columns stay as they are.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct GroupRmsNorm {
    /// At full precision, or the model's.
    pub values: Value,
    /// Where the first run starts.
    pub first_column: usize,
    /// How many runs there are: at least one.
    pub groups: usize,
    /// The same for every run.
    pub norm: Norm,
}

impl GroupRmsNorm {
    fn columns(&self, program: &Program) -> std::ops::Range<usize> {
        self.first_column..self.first_column + self.groups * program.weight(self.norm.gain).columns
    }
}

impl Definition for GroupRmsNorm {
    fn operands(&self) -> Vec<(Value, Access)> {
        vec![(self.values, Access::Update)]
    }

    fn weights(&self) -> Vec<WeightId> {
        vec![self.norm.gain]
    }

    fn check(&self, program: &Program) -> Check {
        let (shape, columns) = (program.shape(self.values), self.columns(program));
        let fits = !columns.is_empty() && columns.end <= shape.width && shape.precision != Precision::Wide;
        require(fits && program.weight(self.norm.gain).kind == WeightKind::Gain, || {
            format!("cannot normalise columns {columns:?} of {shape:?}")
        })
    }

    fn cost(&self, program: &Program, work: &Work) -> Cost {
        let share = self.columns(program).len() as f64 / program.shape(self.values).width as f64;
        Cost { value_bytes: 2.0 * share * program.bytes(self.values, work), ..Cost::default() }
    }

    fn reference(&self, machine: &mut Machine, _: &Step) {
        let mut values = machine.get(self.values).to_vec();
        for row in values.chunks_exact_mut(machine.program.shape(self.values).width) {
            let runs = &mut row[self.columns(&machine.program)];
            runs.copy_from_slice(&rms_norm(runs, machine.weight(self.norm.gain), self.norm.epsilon));
        }
        machine.set(self.values, values);
    }
}

impl ProgramBuilder {
    /// Normalises `groups` runs of columns, in place: every later reader of `values` sees the result.
    pub fn group_rms_norm(&self, values: Value, first_column: usize, groups: usize, norm: Norm) -> Value {
        self.push(GroupRmsNorm { values, first_column, groups, norm });
        values
    }
}
