//! Attention over the paged KV cache.

use super::{Access, Check, Definition, Queries, moving, require_vector};
use crate::reference::{Machine, dot};
use crate::{
    Cost, KvGroup, KvLayer, Program, ProgramBuilder, Shape, Step, Value, WeightId, WeightKind, Work,
};

/// Causal attention over each sequence's cache, this step's tokens included. The [`KvGroup`] gives the
/// window, and the scores' scale and cap.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Attention {
    /// From `RopeStoreKv`.
    pub queries: Value,
    /// Whose keys and values.
    pub kv: KvLayer,
    /// A bias with one more score for each head, whose value is zero. It is neither scaled nor capped.
    pub sinks: Option<WeightId>,
    /// A value's size for each head, at the model's precision.
    pub out: Value,
}

/// One rotated query head's attention over the (key, value) pairs that it sees.
pub(crate) fn attend(
    group: &KvGroup,
    query: &[f32],
    sink: Option<f32>,
    seen: &[(&[f32], &[f32])],
) -> Vec<f32> {
    let score = |(key, _): &(&[f32], _)| {
        let score = dot(query, key) * f64::from(group.score_scale);
        group.score_cap.map(f64::from).map_or(score, |cap| cap * (score / cap).tanh())
    };
    let scores: Vec<_> = seen.iter().map(score).chain(sink.map(f64::from)).collect();
    let largest = scores.iter().copied().fold(f64::NEG_INFINITY, f64::max);
    let weights: Vec<_> = scores.iter().map(|score| (score - largest).exp()).collect();
    let (mut sums, total) = (vec![0.0; group.value_size], weights.iter().sum::<f64>());
    for (weight, (_, value)) in weights.iter().zip(seen) {
        sums.iter_mut().zip(*value).for_each(|(sum, &value)| *sum += weight * f64::from(value));
    }
    sums.iter().map(|sum| (sum / total) as f32).collect()
}

/// What tells a layer's ops from those of the model's other kind of layer, if it has one.
pub(super) fn distinction(program: &Program, kv: KvLayer) -> Option<String> {
    let window = program.kv_group(kv).window.filter(|_| program.caches().len() > 1)?;
    Some(format!("window {window}"))
}

impl Definition for Attention {
    fn operands(&self) -> Vec<(Value, Access)> {
        vec![(self.queries, Access::Read), (self.out, Access::Write)]
    }

    fn weights(&self) -> Vec<WeightId> {
        self.sinks.into_iter().collect()
    }

    fn check(&self, program: &Program) -> Check {
        let heads = program.kv_group(self.kv).heads;
        self.sinks.map_or(Ok(()), |sinks| require_vector(program, sinks, WeightKind::Bias, heads))
    }

    fn cost(&self, program: &Program, work: &Work) -> Cost {
        let group = program.kv_group(self.kv);
        let (reads, pairs) = match group.window {
            Some(_) => (work.window_reads, work.window_pairs),
            None => (work.kv_reads, work.pairs),
        };
        Cost {
            cache_bytes: reads as f64 * group.token_bytes(program.dtype()) as f64,
            operations: 2.0 * pairs as f64 * (group.heads * (group.key_size + group.value_size)) as f64,
            ..moving(&self.operands(), program, work)
        }
    }

    fn detail(&self, program: &Program) -> Option<String> {
        distinction(program, self.kv)
    }

    fn reference(&self, machine: &mut Machine, step: &Step) {
        let group = machine.program.kv_group(self.kv);
        let &KvGroup { heads, kv_heads, key_size, value_size, .. } = group;
        let unwritten = [key_size, value_size].map(|size| vec![f32::NAN; kv_heads * size]);
        let mut out = vec![];
        for (row, (sequence, position)) in machine.rows(self.queries).zip(step.positions()) {
            let token = |seen| machine.stored(step, self.kv, sequence, seen).unwrap_or(&unwritten);
            let tokens: Vec<_> = (group.kind().first_key(position)..=position).map(token).collect();
            for (head, query) in row.chunks_exact(key_size).enumerate() {
                let own = head / (heads / kv_heads);
                let seen = tokens.iter().map(|[keys, values]| {
                    (&keys[own * key_size..][..key_size], &values[own * value_size..][..value_size])
                });
                let sink = self.sinks.map(|sinks| machine.weight(sinks)[head]);
                out.extend(attend(group, query, sink, &seen.collect::<Vec<_>>()));
            }
        }
        machine.set(self.out, out);
    }
}

impl ProgramBuilder {
    /// Attends over the layer that the queries were rotated for.
    pub fn attention(&self, queries: Queries) -> Value {
        self.attention_with(queries, None)
    }

    /// The same with any sinks.
    pub fn attention_with(&self, Queries { value: queries, kv }: Queries, sinks: Option<WeightId>) -> Value {
        let &KvGroup { heads, value_size, .. } = self.program.borrow().kv_group(kv);
        let out = self.value(Shape { width: heads * value_size, ..self.shape(queries) });
        self.push(Attention { queries, kv, sinks, out });
        out
    }
}
