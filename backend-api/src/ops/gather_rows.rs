//! Drops the rows whose logits nobody wants.

use super::{Access, Check, Definition, require};
use crate::reference::Machine;
use crate::{Cost, Precision, Program, ProgramBuilder, Rows, Shape, Step, Value, Work};

/// `out[i] = input[outputs[i].row]`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct GatherRows {
    /// A row for each token, at full precision or the model's.
    pub input: Value,
    /// A row for each output.
    pub out: Value,
}

impl Definition for GatherRows {
    fn operands(&self) -> Vec<(Value, Access)> {
        vec![(self.input, Access::Read), (self.out, Access::Write)]
    }

    fn check(&self, program: &Program) -> Check {
        let input = program.shape(self.input);
        require(input.rows == Rows::Tokens && input.precision != Precision::Wide, || {
            format!("cannot gather from {input:?}")
        })
    }

    fn cost(&self, program: &Program, work: &Work) -> Cost {
        Cost { value_bytes: 2.0 * program.bytes(self.out, work), ..Cost::default() }
    }

    fn reference(&self, machine: &mut Machine, step: &Step) {
        let rows: Vec<_> = machine.rows(self.input).collect();
        machine.set(self.out, step.outputs.iter().flat_map(|output| rows[output.row]).copied().collect());
    }
}

impl ProgramBuilder {
    /// Keeps only the rows that the step's outputs name.
    pub fn gather_rows(&self, input: Value) -> Value {
        let out = self.value(Shape { rows: Rows::Outputs, ..self.shape(input) });
        self.push(GatherRows { input, out });
        out
    }
}
