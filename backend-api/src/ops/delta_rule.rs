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

#[cfg(test)]
mod tests {
    use std::ops::Range;

    use super::*;
    use crate::{BlockId, DType, SlotId, WeightReader};

    fn wave(count: usize, phase: usize) -> Vec<f32> {
        (0..count).map(|index| ((index * index + phase) as f64).sin() as f32).collect()
    }

    struct Waves;

    impl WeightReader for Waves {
        fn read(&self, id: WeightId, _: Range<usize>, dtype: DType, out: &mut [u8]) -> crate::Result<()> {
            dtype.encode(&wave(out.len() / dtype.size(), id.index()), out);
            Ok(())
        }
    }

    /// The values are those of `Qwen3_5GatedDeltaNet` in transformers 5.27.1, with projections that pick columns.
    #[test]
    fn the_reference_gives_the_values_of_transformers_however_the_tokens_are_cut() {
        const FIRST: [f32; 8] =
            [0.010669, -0.018238, 0.003743, -0.05443, -0.040443, -0.248448, -0.121603, -0.111204];
        const SIXTH: [f32; 8] =
            [-0.03912, -0.082131, 0.008241, 0.091352, -0.016918, -0.140826, -0.006159, -0.735525];
        let p = ProgramBuilder::new(DType::F32);
        let group =
            StateGroup { layers: 1, key_heads: 2, value_heads: 4, key_size: 3, value_size: 2, taps: 4 };
        let recurrence = Recurrence {
            layer: p.state_layer(group),
            convolution: p.gain(80),
            log_rates: p.bias(4),
            step_biases: p.bias(4),
            norm: Norm { gain: p.gain(2), epsilon: 1e-3 },
            gate: Activation::Silu,
        };
        let input = p.input(Rows::Tokens, 36, Precision::Model);
        let out = p.delta_rule(input, input, recurrence);
        let program = p.finish().unwrap();
        let (cache, rows) = (program.caches()[0], wave(6 * 36, 4));
        let table: Vec<_> = (0..2 * cache.parts).map(|index| BlockId((index % cache.parts) as u32)).collect();

        for tokens in [6, 2, 1] {
            let (mut machine, mut got) = (Machine::new(&program, &Waves).unwrap(), vec![]);
            for (rows, position) in rows.chunks(tokens * 36).zip((0..).step_by(tokens)) {
                let mut step = Step::default();
                step.push_sequence(SlotId(0), position, &vec![0; tokens], [(cache, &table[..])]);
                machine.set(input, rows.to_vec());
                program.ops()[0].definition().reference(&mut machine, &step);
                got.extend_from_slice(machine.get(out));
            }
            let mut pairs = got[..8].iter().chain(&got[40..]).zip(FIRST.iter().chain(&SIXTH));
            assert!(got.len() == 48 && pairs.all(|(got, wanted)| (got - wanted).abs() < 2e-6), "{got:?}");
        }
    }
}
