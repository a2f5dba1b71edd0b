//! Gated DeltaNet, from its projections to its gated norm.

use super::{Access, Check, Definition, Norm, moving, require, require_vector, rms_norm};
use crate::reference::{Machine, dot};
use crate::{
    Activation, Cost, Precision, Program, ProgramBuilder, Rows, Shape, StateGroup, StateLayer, Step, Value,
    WeightId, WeightKind, Work,
};

/// All of [`DeltaRule`] but its values.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Recurrence {
    /// Whose state.
    pub layer: StateLayer,
    /// Gains: each [channel](StateGroup::channels)'s taps, oldest token first.
    pub convolution: WeightId,
    /// A bias with one element for each value head: transformers' `A_log`.
    pub log_rates: WeightId,
    /// The same: `dt_bias`.
    pub step_biases: WeightId,
    /// Of each head's result.
    pub norm: Norm,
    /// Applied to `z`.
    pub gate: Activation,
}

/// For each token in turn, and each value head, whose f32 matrix `S` starts at zero:
///
/// ```text
/// q, k, v = silu(convolution over the last tokens' q, k, v)     tokens before the first are zero
/// k /= sqrt(|k|^2 + 1e-6);  q /= sqrt(|q|^2 + 1e-6) * sqrt(key_size)
/// S *= exp(-exp(log_rate) * softplus(a + step_bias))
/// S += k (sigmoid(b) * (v - S^T k))^T
/// out = norm(S^T q) * gate(z)
/// ```
///
/// The state is a cache of [its own kind](crate::CacheKind::State). In the batch-invariant setting its bits do not
/// depend on how a sequence was cut into steps.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct DeltaRule {
    /// At the model's precision. A row starts with the [channels](StateGroup::channels), and then every `z`.
    pub input: Value,
    /// At the model's precision. A row ends with every value head's `b`, and then every `a`. It may be `input`.
    pub gates: Value,
    /// The weights and the state.
    pub recurrence: Recurrence,
    /// A value's size for each value head, at the model's precision.
    pub out: Value,
}

/// One value head's state.
#[derive(Clone)]
pub(crate) struct HeadState {
    /// A row of `key_size` for each element of a value.
    matrix: Vec<f32>,
    /// The last tokens' query, key and value, oldest first.
    inputs: Vec<Vec<f32>>,
}

impl HeadState {
    pub(crate) fn filled(group: &StateGroup, with: f32) -> Self {
        let inputs = vec![vec![with; 2 * group.key_size + group.value_size]; group.taps - 1];
        Self { matrix: vec![with; group.key_size * group.value_size], inputs }
    }
}

impl DeltaRule {
    /// What is added to a query's or a key's squared length.
    pub const LENGTH_EPSILON: f32 = 1e-6;

    /// Takes one head through one token, and gives its result. `vector` gives any of the weights.
    pub(crate) fn advance<'a>(
        &self,
        group: &StateGroup,
        (head, state): (usize, &mut HeadState),
        [input, gates]: [&[f32]; 2],
        vector: impl Fn(WeightId) -> &'a [f32],
    ) -> Vec<f32> {
        let Recurrence { convolution, log_rates, step_biases, norm, gate, .. } = self.recurrence;
        let &StateGroup { value_heads, key_size, value_size, taps, .. } = group;
        let runs = group.head_channels(head).into_iter().zip([key_size, key_size, value_size]);
        let channels: Vec<_> = runs.flat_map(|(first, size)| first..first + size).collect();
        state.inputs.push(channels.iter().map(|&channel| input[channel]).collect());
        let convolved = channels.iter().enumerate().map(|(index, channel)| {
            let taps = vector(convolution)[channel * taps..].iter().zip(&state.inputs);
            Activation::Silu
                .reference(taps.map(|(&tap, token)| f64::from(tap) * f64::from(token[index])).sum())
                as f32
        });
        let mut convolved: Vec<_> = convolved.collect();
        state.inputs.remove(0);

        for (unit, factor) in convolved.chunks_mut(key_size).zip([key_size as f64, 1.0]) {
            let length = ((dot(unit, unit) + f64::from(Self::LENGTH_EPSILON)) * factor).sqrt();
            unit.iter_mut().for_each(|x| *x = (f64::from(*x) / length) as f32);
        }
        let (query, key, value) =
            (&convolved[..key_size], &convolved[key_size..2 * key_size], &convolved[2 * key_size..]);
        let [b, a] = [2, 1].map(|from_end| f64::from(gates[gates.len() - from_end * value_heads + head]));
        let step = a + f64::from(vector(step_biases)[head]);
        let softplus = step.max(0.0) + (-step.abs()).exp().ln_1p();
        let decay = (-f64::from(vector(log_rates)[head]).exp() * softplus).exp();

        let results = state.matrix.chunks_mut(key_size).zip(value).map(|(row, &value)| {
            let change = Activation::Sigmoid.reference(b) * (f64::from(value) - decay * dot(row, key));
            row.iter_mut()
                .zip(key)
                .for_each(|(x, &key)| *x = (decay * f64::from(*x) + change * f64::from(key)) as f32);
            dot(row, query) as f32
        });
        let normed = rms_norm(&results.collect::<Vec<_>>(), vector(norm.gain), norm.epsilon);
        let z = &input[group.channels() + head * value_size..];
        normed.iter().zip(z).map(|(&x, &z)| (f64::from(x) * gate.reference(f64::from(z))) as f32).collect()
    }
}

fn group(program: &Program) -> &StateGroup {
    program.state().expect("a layer has a group")
}

impl Definition for DeltaRule {
    fn operands(&self) -> Vec<(Value, Access)> {
        let gates = (self.gates != self.input).then_some((self.gates, Access::Read));
        [(self.input, Access::Read)].into_iter().chain(gates).chain([(self.out, Access::Write)]).collect()
    }

    fn weights(&self) -> Vec<WeightId> {
        let Recurrence { convolution, log_rates, step_biases, norm, .. } = self.recurrence;
        vec![convolution, log_rates, step_biases, norm.gain]
    }

    fn check(&self, program: &Program) -> Check {
        let group = group(program);
        let heads = group.value_heads;
        for (value, least) in
            [(self.input, group.channels() + heads * group.value_size), (self.gates, 2 * heads)]
        {
            let found = program.shape(value);
            require(
                found.rows == Rows::Tokens && found.precision == Precision::Model && found.width >= least,
                || format!("expected at least {least} columns for each token, found {found:?}"),
            )?;
        }
        let (gain, bias) = (WeightKind::Gain, WeightKind::Bias);
        let vectors =
            [(gain, group.channels() * group.taps), (bias, heads), (bias, heads), (gain, group.value_size)];
        self.weights()
            .into_iter()
            .zip(vectors)
            .try_for_each(|(id, (kind, width))| require_vector(program, id, kind, width))
    }

    /// A step reads and writes each sequence's state once. A token takes three products with it.
    fn cost(&self, program: &Program, work: &Work) -> Cost {
        let group = group(program);
        Cost {
            cache_bytes: 2.0 * work.sequences as f64 * (group.value_heads * group.head_bytes()) as f64,
            operations: 6.0
                * work.tokens as f64
                * (group.value_heads * group.key_size * group.value_size) as f64,
            ..moving(&self.operands(), program, work)
        }
    }

    fn reference(&self, machine: &mut Machine, step: &Step) {
        let (group, layer) = (*group(&machine.program), self.recurrence.layer);
        let mut out = vec![vec![]; step.tokens.len()];
        for (index, sequence) in step.sequences.iter().enumerate() {
            for head in 0..group.value_heads {
                let part = machine.program.state_part(layer, head);
                let place = |entry| (layer, head, step.tables[part.cache.0].block(index, entry, part.part));
                let mut state = match sequence.position {
                    0 => HeadState::filled(&group, 0.0),
                    _ => machine
                        .states
                        .get(&place(0))
                        .cloned()
                        .unwrap_or_else(|| HeadState::filled(&group, f32::NAN)),
                };
                let rows = machine.rows(self.input).zip(machine.rows(self.gates)).zip(&mut out);
                for ((input, gates), out) in rows.take(sequence.rows.end).skip(sequence.rows.start) {
                    out.extend(
                        self.advance(&group, (head, &mut state), [input, gates], |id| machine.weight(id)),
                    );
                }
                machine.states.insert(place(1), state);
            }
        }
        machine.set(self.out, out.concat());
    }
}

impl ProgramBuilder {
    /// Takes each sequence's state through its new tokens.
    pub fn delta_rule(&self, input: Value, gates: Value, recurrence: Recurrence) -> Value {
        let StateGroup { value_heads, value_size, .. } = *group(&self.program.borrow());
        let out = self.value(Shape { width: value_heads * value_size, ..self.shape(input) });
        self.push(DeltaRule { input, gates, recurrence, out });
        out
    }
}
