//! Looks tokens up in a table.

use super::{Access, Check, Definition, moving, require};
use crate::reference::Machine;
use crate::{
    Cost, Encoding, Precision, Program, ProgramBuilder, Residual, Rows, Shape, Step, Value, Weight, WeightId,
    Work,
};

/// `out[row] = table[token] * scale`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Embed {
    /// A matrix in any encoding but W8A8, which may have more than 2^32 bytes. It may also be the weight of a
    /// `Linear` that is not gated.
    pub table: WeightId,
    /// Applied in f32.
    pub scale: f32,
    /// At full precision.
    pub out: Value,
}

impl Definition for Embed {
    fn operands(&self) -> Vec<(Value, Access)> {
        vec![(self.out, Access::Write)]
    }

    fn weights(&self) -> Vec<WeightId> {
        vec![self.table]
    }

    fn check(&self, program: &Program) -> Check {
        let table = program.weight(self.table);
        require(table.encoding().is_some_and(|encoding| encoding != Encoding::W8A8), || {
            format!("cannot embed from {table:?}")
        })
    }

    fn cost(&self, program: &Program, work: &Work) -> Cost {
        let row = Weight { rows: 1, ..program.weight(self.table) }.stored_bytes(program.dtype());
        let mut cost = moving(&self.operands(), program, work);
        cost.value_bytes += work.tokens as f64 * row as f64;
        cost
    }

    fn reference(&self, machine: &mut Machine, step: &Step) {
        let rows = step.tokens.iter().flat_map(|&token| machine.weight_row(self.table, token as usize));
        machine.set(self.out, rows.map(|value| value * self.scale).collect());
    }
}

impl ProgramBuilder {
    /// Starts a residual stream from the step's tokens.
    pub fn embed(&self, table: WeightId) -> Residual {
        self.scaled_embed(table, 1.0)
    }

    /// The same, times `scale`.
    pub fn scaled_embed(&self, table: WeightId, scale: f32) -> Residual {
        let weight = self.program.borrow().weight(table);
        let out = self.value(Shape { rows: Rows::Tokens, width: weight.columns, precision: Precision::Full });
        self.push(Embed { table, scale, out });
        let embedded = &mut self.program.borrow_mut().embedded_tokens;
        *embedded = Some(embedded.map_or(weight.rows, |rows| rows.min(weight.rows)));
        Residual(out)
    }
}
