//! Turns logits into tokens.

use super::{Access, Check, Definition, require, require_shape};
use crate::reference::Machine;
use crate::{Cost, Precision, Program, ProgramBuilder, Rows, Shape, Step, Value, Work};

/// Answers each of the step's outputs from its row of `logits`, as [`sampling`](crate::sampling) defines. It is
/// the last op, if there is one.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Sample {
    /// A row for each output, at full precision. It may be overwritten.
    pub logits: Value,
}

impl Definition for Sample {
    fn operands(&self) -> Vec<(Value, Access)> {
        vec![(self.logits, Access::Update)]
    }

    fn check(&self, program: &Program) -> Check {
        let width = program.shape(self.logits).width;
        require_shape(
            program,
            self.logits,
            Shape { rows: Rows::Outputs, width, precision: Precision::Full },
        )?;
        let embedded = program.embedded_tokens.unwrap_or(width);
        require(width <= embedded, || format!("{width} tokens can be drawn, but {embedded} embedded"))
    }

    fn cost(&self, program: &Program, work: &Work) -> Cost {
        Cost { value_bytes: program.bytes(self.logits, work), ..Cost::default() }
    }

    /// More than one token can be within rounding of the winner, so the conformance suite judges a device's
    /// draw from the logits, which stay as they are.
    fn reference(&self, _: &mut Machine, _: &Step) {}
}

impl ProgramBuilder {
    /// Ends the program by answering the step's outputs.
    pub fn sample(&self, logits: Value) {
        self.push(Sample { logits });
    }
}
