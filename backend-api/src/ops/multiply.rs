//! Gates one value by another.

use super::{Access, Check, Definition, require};
use crate::reference::Machine;
use crate::{Activation, Cost, Precision, Program, ProgramBuilder, Step, Value, Work};

/// `out[row][i] = input[row][i] * activation(factors[row][first_column + i])`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Multiply {
    /// At the model's precision, or wide.
    pub input: Value,
    /// At the model's precision, with the same rows.
    pub factors: Value,
    /// The first of the columns of `factors` that are used.
    pub first_column: usize,
    /// Applied to the factors.
    pub activation: Activation,
    /// Of the shape of `input`.
    pub out: Value,
}

impl Definition for Multiply {
    fn operands(&self) -> Vec<(Value, Access)> {
        vec![(self.input, Access::Read), (self.factors, Access::Read), (self.out, Access::Write)]
    }

    fn check(&self, program: &Program) -> Check {
        let (input, factors) = (program.shape(self.input), program.shape(self.factors));
        let fits = input.rows == factors.rows && self.first_column + input.width <= factors.width;
        require(fits && input.precision != Precision::Full && factors.precision == Precision::Model, || {
            format!("cannot multiply {input:?} by {factors:?} from column {}", self.first_column)
        })
    }

    fn cost(&self, program: &Program, work: &Work) -> Cost {
        Cost { value_bytes: 3.0 * program.bytes(self.out, work), ..Cost::default() }
    }

    fn reference(&self, machine: &mut Machine, _: &Step) {
        let rows = machine.rows(self.input).zip(machine.rows(self.factors));
        let pairs = rows.flat_map(|(row, factors)| row.iter().zip(&factors[self.first_column..]));
        let product =
            |(&value, &factor): (&f32, &f32)| value * self.activation.reference(factor.into()) as f32;
        machine.set(self.out, pairs.map(product).collect());
    }
}

impl ProgramBuilder {
    /// `input` times as many columns of `factors`, from `first_column` on, after an activation.
    pub fn multiply(
        &self,
        input: Value,
        factors: Value,
        first_column: usize,
        activation: Activation,
    ) -> Value {
        let out = self.value(self.shape(input));
        self.push(Multiply { input, factors, first_column, activation, out });
        out
    }
}
