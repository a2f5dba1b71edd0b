//! `Attention` in its plain form: scalar, and as short as its definition.

use bytemuck::cast_slice_mut;
use everyarch_backend_api::{BLOCK_TOKENS, KvGroup, Result};

use super::{Layer, seen};
use crate::format::Format;
use crate::simd::LANES;
use crate::threads::ThreadPool;

/// Needs scratch memory for one score at each position.
pub(super) fn attend<F: Format>(pool: &mut ThreadPool, layer: &Layer<'_, F>) -> Result<()> {
    let &Layer { step, group, sharing, layout, cache, scales, sinks, queries, ref out, .. } = layer;
    let &KvGroup { heads, key_size, value_size, score_scale, score_cap, .. } = group;
    pool.run(step.tokens.len() * heads, |index, scratch| {
        let (row, head, kv_head) = (index / heads, index % heads, index % heads / sharing);
        let number = step.sequences.partition_point(|sequence| sequence.rows.end <= row);
        let sequence = &step.sequences[number];
        let block = |position: usize| layout.block(step, number, position / BLOCK_TOKENS);
        let scale = |position: usize, kind: usize| match F::SCALED {
            true => scales[layout.scales(block(position), kv_head)][kind][position % BLOCK_TOKENS],
            false => 1.0,
        };
        let positions = seen(group, sequence.position as usize + (row - sequence.rows.start) + 1);
        let scores: &mut [f32] = &mut cast_slice_mut(scratch)[..positions.len()];
        for (position, score) in positions.clone().zip(&mut *scores) {
            let keys = &cache[layout.keys(block(position), kv_head)..];
            let term = |i| {
                queries[index * key_size + i] * F::get(&keys[i / LANES], i % LANES, position % BLOCK_TOKENS)
            };
            let product = (0..key_size).map(term).sum::<f32>() * scale(position, 0) * score_scale;
            *score = score_cap.map_or(product, |cap| cap * (product / cap).tanh());
        }
        let all = || scores.iter().copied().chain(sinks.map(|sinks| sinks[head]));
        let largest = all().fold(f32::NEG_INFINITY, f32::max);
        let total: f32 = all().map(|score| (score - largest).exp()).sum();
        // SAFETY: each head of each row is one task.
        let out = unsafe { out.part(index * value_size, value_size) };
        out.fill(0.0);
        for (position, score) in positions.zip(&*scores) {
            let values = &cache[layout.values(block(position), kv_head)..];
            let share = (score - largest).exp() / total * scale(position, 1);
            for (i, out) in out.iter_mut().enumerate() {
                *out += share * F::get(&values[i / LANES], position % BLOCK_TOKENS, i % LANES);
            }
        }
    })
}
