//! A matmul with a weight, and what is done with its sums.

use super::{Access, Check, Definition, moving, require, require_vector};
use crate::reference::{Machine, dot};
use crate::{
    Activation, Cost, Encoding, Precision, Program, ProgramBuilder, Shape, Step, Value, WeightId, WeightKind,
    Work, w8a8,
};

/// What [`Linear`] does with its f32 sums before it stores them.
///
/// Each row of the weight gives `y = (sum + bias) * scale`. The result is `activation(y)`, or if gated,
/// `activation(gate) * up`, where the first half of the rows give `gate` and the rest `up`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Epilogue {
    /// One term for each row of the weight.
    pub bias: Option<WeightId>,
    /// A constant factor.
    pub scale: f32,
    /// Applied last, or to the gate.
    pub activation: Activation,
    /// Whether the weight is a gate and an up.
    pub gated: bool,
}

impl Epilogue {
    /// The sums as they are.
    pub const NONE: Self = Self { bias: None, scale: 1.0, activation: Activation::Identity, gated: false };

    /// `activation(gate) * up`.
    pub const fn gated(activation: Activation) -> Self {
        Self { activation, gated: true, ..Self::NONE }
    }
}

/// `out = epilogue(input * transpose(weight))`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Linear {
    /// At the model's precision, or wide.
    pub input: Value,
    /// A matrix in any encoding. In W8A8, each of its rows and of the input's is first [rounded](w8a8::rounded).
    pub weight: WeightId,
    /// What becomes of the sums.
    pub epilogue: Epilogue,
    /// At any precision.
    pub out: Value,
}

impl Linear {
    /// Every `stride`th diagonal of the result, as (index, value) in index order. `weight_row` gives a row of
    /// any weight.
    pub(crate) fn diagonals(
        &self,
        program: &Program,
        input: &[f32],
        weight_row: impl Fn(WeightId, usize) -> Vec<f32>,
        stride: usize,
    ) -> Vec<(usize, f32)> {
        let Epilogue { bias, scale, activation, gated } = self.epilogue;
        let (weight, width) = (program.weight(self.weight), program.shape(self.out).width);
        let bias = bias.map_or(vec![0.0; weight.rows], |bias| weight_row(bias, 0));
        let rounds = weight.encoding() == Some(Encoding::W8A8);
        let factors = |row: Vec<f32>| if rounds { w8a8::rounded(&row) } else { row };
        let input: Vec<_> = input.chunks_exact(weight.columns).map(|row| factors(row.to_vec())).collect();
        let unit = |row: usize| {
            let (weights, bias) = (factors(weight_row(self.weight, row)), f64::from(bias[row]));
            move |x: &[f32]| (dot(x, &weights) + bias) * f64::from(scale)
        };
        let mut out = vec![];
        for column in 0..width {
            let (first, up) = (unit(column), gated.then(|| unit(width + column)));
            for (row, x) in input.iter().enumerate().skip(column % stride).step_by(stride) {
                let value = activation.reference(first(x)) * up.as_ref().map_or(1.0, |up| up(x));
                out.push((row * width + column, value as f32));
            }
        }
        out.sort_unstable_by_key(|element| element.0);
        out
    }
}

/// What a label says of an encoding.
pub(super) fn suffix(encoding: Encoding) -> String {
    encoding.name().map_or(String::new(), |name| format!(" {name}"))
}

impl Definition for Linear {
    fn operands(&self) -> Vec<(Value, Access)> {
        vec![(self.input, Access::Read), (self.out, Access::Write)]
    }

    fn weights(&self) -> Vec<WeightId> {
        [self.weight].into_iter().chain(self.epilogue.bias).collect()
    }

    fn check(&self, program: &Program) -> Check {
        let (input, weight) = (program.shape(self.input), program.weight(self.weight));
        require(input.precision != Precision::Full, || "Linear cannot read f32".into())?;
        require(
            weight.encoding().is_some() && weight.matrices == 1 && weight.columns == input.width,
            || format!("expected a matrix of {} columns, found {weight:?}", input.width),
        )?;
        require(weight.encoding() != Some(Encoding::W8A8) || weight.columns <= w8a8::MAX_COLUMNS, || {
            format!("W8A8 takes at most {} columns, not {}", w8a8::MAX_COLUMNS, weight.columns)
        })?;
        require(!self.epilogue.gated || weight.rows % 2 == 0, || {
            format!("{} rows are not a gate and an up", weight.rows)
        })?;
        self.epilogue.bias.map_or(Ok(()), |bias| require_vector(program, bias, WeightKind::Bias, weight.rows))
    }

    fn cost(&self, program: &Program, work: &Work) -> Cost {
        let (weight, rows) = (program.weight(self.weight), work.rows(program.shape(self.out).rows));
        let operations = 2.0 * (weight.rows * weight.columns) as f64 * rows as f64;
        Cost {
            weight_bytes: weight.stored_bytes(program.dtype()) as f64,
            operations,
            int8_operations: if weight.encoding() == Some(Encoding::W8A8) { operations } else { 0.0 },
            ..moving(&self.operands(), program, work)
        }
    }

    fn detail(&self, program: &Program) -> Option<String> {
        let weight = program.weight(self.weight);
        let gated = if self.epilogue.gated { " gated" } else { "" };
        Some(format!("{}x{}{gated}{}", weight.rows, weight.columns, suffix(weight.encoding()?)))
    }

    fn reference(&self, machine: &mut Machine, _: &Step) {
        let weight_row = |id, row| machine.weight_row(id, row).to_vec();
        let all = self.diagonals(&machine.program, machine.get(self.input), weight_row, 1);
        machine.set(self.out, all.into_iter().map(|(_, value)| value).collect());
    }
}

impl ProgramBuilder {
    /// A product at the model's precision.
    pub fn linear(&self, input: Value, weight: WeightId) -> Value {
        self.linear_with(input, weight, Epilogue::NONE, Precision::Model)
    }

    /// A product at full precision, for the residual stream or the logits.
    pub fn full_linear(&self, input: Value, weight: WeightId) -> Value {
        self.linear_with(input, weight, Epilogue::NONE, Precision::Full)
    }

    /// `silu(gate) * up`, from one weight that holds the gate's rows and then up's.
    pub fn gated_linear(&self, input: Value, weight: WeightId) -> Value {
        self.linear_with(input, weight, Epilogue::gated(Activation::Silu), Precision::Wide)
    }

    /// A product with any epilogue and precision.
    pub fn linear_with(
        &self,
        input: Value,
        weight: WeightId,
        epilogue: Epilogue,
        precision: Precision,
    ) -> Value {
        let width = self.program.borrow().weight(weight).rows / if epilogue.gated { 2 } else { 1 };
        let out = self.value(Shape { width, precision, ..self.shape(input) });
        self.push(Linear { input, weight, epilogue, out });
        out
    }
}
