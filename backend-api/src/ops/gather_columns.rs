//! Reorders columns, such as to bring together the inputs that share a quantised group.

use super::{Access, Check, Definition, require};
use crate::reference::Machine;
use crate::{Cost, NO_COLUMN, OrderId, Precision, Program, ProgramBuilder, Shape, Step, Value, Work};

/// `out[row][i] = input[row][order[i]]`, or zero for [`NO_COLUMN`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct GatherColumns {
    /// At the model's precision, or wide.
    pub input: Value,
    /// The columns to take.
    pub order: OrderId,
    /// At the precision of `input`.
    pub out: Value,
}

impl Definition for GatherColumns {
    fn operands(&self) -> Vec<(Value, Access)> {
        vec![(self.input, Access::Read), (self.out, Access::Write)]
    }

    fn check(&self, program: &Program) -> Check {
        let input = program.shape(self.input);
        let exists = |&column: &u32| column == NO_COLUMN || (column as usize) < input.width;
        require(input.precision != Precision::Full && program.order(self.order).iter().all(exists), || {
            format!("cannot gather these columns from {input:?}")
        })
    }

    fn cost(&self, program: &Program, work: &Work) -> Cost {
        let [input, out] = [self.input, self.out].map(|value| program.bytes(value, work));
        let order = size_of_val(program.order(self.order)) as f64;
        Cost { value_bytes: order + input.min(out) + out, ..Cost::default() }
    }

    fn detail(&self, program: &Program) -> Option<String> {
        Some(program.order(self.order).len().to_string())
    }

    fn reference(&self, machine: &mut Machine, _: &Step) {
        let order = machine.program.order(self.order);
        let pick = |row: &[f32], column| if column == NO_COLUMN { 0.0 } else { row[column as usize] };
        let picked =
            machine.rows(self.input).flat_map(|row| order.iter().map(move |&column| pick(row, column)));
        machine.set(self.out, picked.collect());
    }
}

impl ProgramBuilder {
    /// The columns of `input` that `order` lists, with zeros for [`NO_COLUMN`].
    pub fn gather_columns(&self, input: Value, order: Vec<u32>) -> Value {
        let out = self.value(Shape { width: order.len(), ..self.shape(input) });
        self.push(GatherColumns { input, order: self.order(order), out });
        out
    }
}
