//! Brings the residual stream up to date, and gives the next block its input.

use super::{Access, Check, Definition, require, require_shape, require_vector};
use crate::reference::{Machine, dot};
use crate::{Precision, Program, ProgramBuilder, Residual, Shape, Step, Value, WeightId, WeightKind};

/// `x / sqrt(mean(x^2) + epsilon) * gain`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Norm {
    /// One for each element of `x`.
    pub gain: WeightId,
    /// Keeps a row of zeros finite.
    pub epsilon: f32,
}

/// A second term beside a delta, which becomes `norms[0](delta) + norms[1](value)` before anything else.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Branch {
    /// At full precision. It is not changed.
    pub value: Value,
    /// Of the delta, and of `value`.
    pub norms: [Norm; 2],
}

/// `residual = (residual + delta_norm(delta)) * factor` in place, then `out = norm(residual)`. Any of the
/// four may be left out.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct AddRmsNorm {
    /// At full precision.
    pub residual: Value,
    /// At full precision. It is not changed.
    pub delta: Option<Value>,
    /// Only with a `delta`.
    pub branch: Option<Branch>,
    /// Only with a `delta`.
    pub delta_norm: Option<Norm>,
    /// A gain of one element.
    pub factor: Option<WeightId>,
    /// Without one, `out` is the stream itself, rounded.
    pub norm: Option<Norm>,
    /// At the model's precision, or wide.
    pub out: Value,
}

/// Each run of `gain.len()` values, normalised.
pub(crate) fn rms_norm(values: &[f32], gain: &[f32], epsilon: f32) -> Vec<f32> {
    let rows = values.chunks_exact(gain.len()).flat_map(|row| {
        let size = (dot(row, row) / row.len() as f64 + f64::from(epsilon)).sqrt();
        row.iter().zip(gain).map(move |(&x, &gain)| (f64::from(x) / size * f64::from(gain)) as f32)
    });
    rows.collect()
}

impl AddRmsNorm {
    fn terms(&self) -> impl Iterator<Item = Value> {
        self.delta.into_iter().chain(self.branch.map(|branch| branch.value))
    }

    fn norms(&self) -> impl Iterator<Item = Norm> {
        self.branch.into_iter().flat_map(|branch| branch.norms).chain(self.delta_norm).chain(self.norm)
    }
}

impl Definition for AddRmsNorm {
    fn operands(&self) -> Vec<(Value, Access)> {
        let changes = self.delta.is_some() || self.factor.is_some();
        let residual = (self.residual, if changes { Access::Update } else { Access::Read });
        [residual]
            .into_iter()
            .chain(self.terms().map(|term| (term, Access::Read)))
            .chain([(self.out, Access::Write)])
            .collect()
    }

    fn weights(&self) -> Vec<WeightId> {
        self.norms().map(|norm| norm.gain).chain(self.factor).collect()
    }

    fn check(&self, program: &Program) -> Check {
        let stream = Shape { precision: Precision::Full, ..program.shape(self.residual) };
        for value in [self.residual].into_iter().chain(self.terms()) {
            require_shape(program, value, stream)?;
        }
        for norm in self.norms() {
            require_vector(program, norm.gain, WeightKind::Gain, stream.width)?;
        }
        self.factor.map_or(Ok(()), |factor| require_vector(program, factor, WeightKind::Gain, 1))?;
        require(program.shape(self.out).precision != Precision::Full, || "a norm cannot write f32".into())
    }

    fn reference(&self, machine: &mut Machine, _: &Step) {
        let normed = |values: &[f32], norm: Option<Norm>| match norm {
            Some(Norm { gain, epsilon }) => rms_norm(values, machine.weight(gain), epsilon),
            None => values.to_vec(),
        };
        let mut stream = machine.get(self.residual).to_vec();
        let mut delta = self.delta.map_or(vec![], |delta| machine.get(delta).to_vec());
        if let Some(Branch { value, norms }) = self.branch {
            let terms =
                normed(&delta, Some(norms[0])).into_iter().zip(normed(machine.get(value), Some(norms[1])));
            delta = terms.map(|(first, second)| first + second).collect();
        }
        stream.iter_mut().zip(normed(&delta, self.delta_norm)).for_each(|(x, delta)| *x += delta);
        let factor = self.factor.map_or(1.0, |factor| machine.weight(factor)[0]);
        stream.iter_mut().for_each(|x| *x *= factor);
        machine.set(self.out, normed(&stream, self.norm));
        machine.set(self.residual, stream);
    }
}

/// The changes to a stream that wait for its next reader.
#[derive(Clone, Copy, Default)]
pub(crate) struct Pending {
    delta: Option<Value>,
    branch: Option<Branch>,
    delta_norm: Option<Norm>,
    factor: Option<WeightId>,
}

impl ProgramBuilder {
    fn take_pending(&self, residual: Residual) -> Option<Pending> {
        let pending = &mut *self.pending.borrow_mut();
        let index = pending.iter().position(|&(stream, _)| stream == residual.0)?;
        Some(pending.swap_remove(index).1)
    }

    fn defer(&self, residual: Residual, pending: Pending) -> Residual {
        self.pending.borrow_mut().push((residual.0, pending));
        residual
    }

    /// Adds a full-precision value to the stream.
    pub fn add(&self, residual: Residual, delta: Value) -> Residual {
        self.add_normed(residual, delta, None)
    }

    /// The same, after any norm of the value.
    pub fn add_normed(&self, residual: Residual, delta: Value, norm: Option<Norm>) -> Residual {
        self.add_branches(residual, delta, None, norm)
    }

    /// The same for a value that has any second term.
    pub fn add_branches(
        &self,
        residual: Residual,
        delta: Value,
        branch: Option<Branch>,
        norm: Option<Norm>,
    ) -> Residual {
        let is_first = self.take_pending(residual).is_none();
        self.note(require(is_first, || "two additions have no norm between them".into()));
        self.defer(residual, Pending { delta: Some(delta), branch, delta_norm: norm, factor: None })
    }

    /// Multiplies the stream by a gain of one element.
    pub fn scale_residual(&self, residual: Residual, factor: WeightId) -> Residual {
        let earlier = self.take_pending(residual).unwrap_or_default();
        self.note(require(earlier.factor.is_none(), || "two factors have no norm between them".into()));
        self.defer(residual, Pending { factor: Some(factor), ..earlier })
    }

    /// The stream, normalised, at the model's precision.
    pub fn rms_norm(&self, residual: Residual, gain: WeightId, epsilon: f32) -> Value {
        self.read_residual(residual, Some(Norm { gain, epsilon }), Precision::Model)
    }

    /// The stream after any norm, at a precision that a `Linear` can read.
    pub fn read_residual(&self, residual: Residual, norm: Option<Norm>, precision: Precision) -> Value {
        let Pending { delta, branch, delta_norm, factor } = self.take_pending(residual).unwrap_or_default();
        let out = self.value(Shape { precision, ..self.shape(residual.0) });
        self.push(AddRmsNorm { residual: residual.0, delta, branch, delta_norm, factor, norm, out });
        out
    }

    /// Keeps only the stream's rows that the step's outputs name.
    pub fn gather_residual(&self, residual: Residual) -> Residual {
        let gathered = Residual(self.gather_rows(residual.0));
        let Some(pending) = self.take_pending(residual) else { return gathered };
        let delta = pending.delta.map(|delta| self.gather_rows(delta));
        let branch = pending.branch.map(|branch| Branch { value: self.gather_rows(branch.value), ..branch });
        self.defer(gathered, Pending { delta, branch, ..pending })
    }
}
