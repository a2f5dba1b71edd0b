//! Prepares the heads for attention, and fills the KV cache.

use super::{Access, Check, Definition, moving, require, require_shape, require_vector, rms_norm};
use crate::reference::Machine;
use crate::{
    Cost, KvFormat, KvGroup, KvLayer, Precision, Program, ProgramBuilder, Rows, Shape, Step, Value, WeightId,
    WeightKind, Work,
};

/// The heads that a row of [`RopeStoreKv::qkv`] holds, in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Heads {
    /// Queries, keys and values.
    Qkv,
    /// Queries and keys. The values are the keys as they come, before their norm and rotation.
    Qk,
    /// Only queries, for a layer that attends to an earlier layer's cache. Nothing is stored.
    Q,
}

impl Heads {
    /// The elements in such a row.
    pub fn width(self, group: &KvGroup) -> usize {
        let per_kv_head = match self {
            Self::Qkv => group.key_size + group.value_size,
            Self::Qk => group.key_size,
            Self::Q => 0,
        };
        group.heads * group.key_size + group.kv_heads * per_kv_head
    }
}

/// An RMS norm of each head, before it turns. Gains have a head's size.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct HeadNorms {
    /// The gains of every query head.
    pub query: WeightId,
    /// The gains of every key head, unless there are [none](Heads::Q).
    pub key: Option<WeightId>,
    /// Whether value heads are normalised too, with gains of one.
    pub values: bool,
    /// As in [`Norm`](super::Norm).
    pub epsilon: f32,
}

/// Splits each row of `qkv` into heads and applies any norms. Rotates queries and keys, multiplies the queries
/// by their [scale](crate::Rope::query_scale), and stores keys and values in `kv`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct RopeStoreKv {
    /// At the model's precision. It is not changed, and any columns after the heads are not read.
    pub qkv: Value,
    /// What `qkv` holds.
    pub heads: Heads,
    /// The layer whose group gives the shapes and the rotation.
    pub kv: KvLayer,
    /// Any norms.
    pub norms: Option<HeadNorms>,
    /// At the model's precision.
    pub queries: Value,
}

/// Rotates each head by a position's [`turns`](crate::Rope::turns).
pub(crate) fn rotate(heads: &mut [f32], head_size: usize, turns: &[[f32; 2]]) {
    for head in heads.chunks_exact_mut(head_size) {
        let (low, high) = head.split_at_mut(head_size / 2);
        for ((x, y), [cos, sin]) in low.iter_mut().zip(high).zip(turns) {
            (*x, *y) = (*x * cos - *y * sin, *y * cos + *x * sin);
        }
    }
}

/// Rounds one key or value to multiples of its largest magnitude over 127.
pub(crate) fn round_to_int8(head: &mut [f32]) {
    let scale = head.iter().fold(0.0, |largest, value| value.abs().max(largest)) / 127.0;
    for value in head.iter_mut().filter(|value| **value != 0.0) {
        *value = (*value / scale).round() * scale;
    }
}

impl RopeStoreKv {
    /// A row of `qkv` as attention meets it: its queries, then any keys and values as the cache keeps them.
    pub(crate) fn turned(
        &self,
        group: &KvGroup,
        row: &[f32],
        (position, long): (usize, bool),
        gain: impl Fn(WeightId) -> Vec<f32>,
    ) -> [Vec<f32>; 3] {
        let (queries, rest) = row[..self.heads.width(group)].split_at(group.heads * group.key_size);
        let (keys, values) = match self.heads {
            Heads::Qkv => rest.split_at(group.kv_heads * group.key_size),
            Heads::Qk | Heads::Q => (rest, rest),
        };
        let gains = self.norms.map_or([None, None, None], |norms| {
            [Some(gain(norms.query)), norms.key.map(gain), norms.values.then(|| vec![1.0; group.value_size])]
        });
        let mut parts = [queries, keys, values].map(<[f32]>::to_vec);
        for (part, gains) in parts.iter_mut().zip(gains) {
            if let Some((gains, norms)) = gains.zip(self.norms) {
                *part = rms_norm(part, &gains, norms.epsilon);
            }
        }
        let [queries, keys, values] = &mut parts;
        let turns: Vec<_> = group.rope.turns(position, long).collect();
        rotate(queries, group.key_size, &turns);
        rotate(keys, group.key_size, &turns);
        let scale = group.rope.query_scale(position);
        queries.iter_mut().for_each(|value| *value *= scale);
        if group.format == KvFormat::Int8 {
            keys.chunks_exact_mut(group.key_size).for_each(round_to_int8);
            values.chunks_exact_mut(group.value_size).for_each(round_to_int8);
        }
        parts
    }
}

impl Definition for RopeStoreKv {
    fn operands(&self) -> Vec<(Value, Access)> {
        vec![(self.qkv, Access::Read), (self.queries, Access::Write)]
    }

    fn weights(&self) -> Vec<WeightId> {
        self.norms.iter().flat_map(|norms| [norms.query].into_iter().chain(norms.key)).collect()
    }

    fn check(&self, program: &Program) -> Check {
        let (group, layer) = (program.kv_group(self.kv), self.kv.layer);
        require(layer < group.layers, || format!("layer {layer} is not one of {}", group.layers))?;
        let qkv = Shape {
            rows: Rows::Tokens,
            width: self.heads.width(group).max(program.shape(self.qkv).width),
            precision: Precision::Model,
        };
        require_shape(program, self.qkv, qkv)?;
        require(self.heads != Heads::Qk || group.value_size == group.key_size, || {
            "keys cannot serve as values of another size".into()
        })?;
        require(self.norms.is_none_or(|norms| norms.key.is_some() == (self.heads != Heads::Q)), || {
            "keys and their gains must come together".into()
        })?;
        let gains = self.weights();
        gains.into_iter().try_for_each(|gain| require_vector(program, gain, WeightKind::Gain, group.key_size))
    }

    fn cost(&self, program: &Program, work: &Work) -> Cost {
        let stored = if self.heads == Heads::Q { 0 } else { work.tokens };
        let cache_bytes = stored as f64 * program.kv_group(self.kv).token_bytes(program.dtype()) as f64;
        Cost { cache_bytes, ..moving(&self.operands(), program, work) }
    }

    fn detail(&self, program: &Program) -> Option<String> {
        super::attention::distinction(program, self.kv)
    }

    fn reference(&self, machine: &mut Machine, step: &Step) {
        let (mut all_queries, mut stored) = (vec![], vec![]);
        for (row, (sequence, position)) in machine.rows(self.qkv).zip(step.positions()) {
            let (group, at) =
                (machine.program.kv_group(self.kv), (position, step.sequences[sequence].long_rope));
            let [queries, keys, values] = self.turned(group, row, at, |id| machine.weight(id).to_vec());
            all_queries.extend(queries);
            stored.extend((self.heads != Heads::Q).then_some((sequence, position, [keys, values])));
        }
        for (sequence, position, token) in stored {
            machine.store(step, self.kv, sequence, position, token);
        }
        machine.set(self.queries, all_queries);
    }
}

/// Rotated queries whose keys and values are in the cache.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Queries {
    /// Where they are.
    pub value: Value,
    pub(super) kv: KvLayer,
}

impl ProgramBuilder {
    /// Rotates queries and keys, and stores keys and values in `kv`.
    pub fn rope_and_cache(&self, qkv: Value, kv: KvLayer) -> Queries {
        self.rope_and_cache_with(qkv, Heads::Qkv, None, kv)
    }

    /// The same for any heads, after any norms.
    pub fn rope_and_cache_with(
        &self,
        qkv: Value,
        heads: Heads,
        norms: Option<HeadNorms>,
        kv: KvLayer,
    ) -> Queries {
        let width = Heads::Q.width(self.program.borrow().kv_group(kv));
        let queries = self.value(Shape { rows: Rows::Tokens, width, precision: Precision::Model });
        self.push(RopeStoreKv { qkv, heads, kv, norms, queries });
        Queries { value: queries, kv }
    }
}
