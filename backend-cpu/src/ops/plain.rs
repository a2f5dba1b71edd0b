//! `Linear` and `Attention` in their plain form: scalar, and as short as their definitions.

use bytemuck::cast_slice_mut;
use everyarch_backend_api::{BLOCK_TOKENS, KvGroup, Result, Step};

use super::kv_cache::{Blocks, LayerLayout};
use super::linear::{Linear, Panels};
use super::rows::for_each_row;
use crate::format::Format;
use crate::pool::Pool;
use crate::simd::{LANES, Portable};

fn dot(a: &[f32], b: impl Iterator<Item = f32>) -> f32 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

pub(crate) fn linear(pool: &mut Pool, op: &Linear<'_, impl Panels>, out: &mut [f32]) -> Result<()> {
    let packing = op.matrix.packing();
    for_each_row(Portable, pool, out, packing.outputs, |row, out, _| {
        let input = &op.input[row * packing.columns..][..packing.columns];
        for (output, out) in out.iter_mut().enumerate() {
            let sum = dot(input, op.matrix.values(output));
            *out = match op.bias {
                Some(bias) => sum + bias[output],
                None if packing.gated => {
                    sum / (1.0 + (-sum).exp()) * dot(input, op.matrix.values(packing.outputs + output))
                }
                None => sum,
            };
        }
    })
}

/// Needs scratch memory for one score at each position.
pub(crate) fn attention<F: Format>(
    pool: &mut Pool,
    step: &Step,
    (cache, group, layout): (&Blocks<F>, &KvGroup, LayerLayout),
    queries: &[f32],
    out: &mut [f32],
) -> Result<()> {
    let KvGroup { heads, kv_heads, key_size: head_size, window, .. } = *group;
    let squares = &*cache.squares;
    for_each_row(Portable, pool, out, head_size, |index, out, scratch| {
        let (row, kv_head) = (index / heads, index % heads / (heads / kv_heads));
        let number = step.sequences.partition_point(|sequence| sequence.rows.end <= row);
        let sequence = &step.sequences[number];
        let block = |position: usize| step.tables[0].block(number, position / BLOCK_TOKENS, 0);
        let scale = |position: usize, kind: usize| match F::SCALED {
            true => cache.scales[layout.scales(block(position), kv_head)][kind][position % BLOCK_TOKENS],
            false => 1.0,
        };
        let end = sequence.position as usize + (row - sequence.rows.start) + 1;
        let start = window.map_or(0, |window| end.saturating_sub(window));
        let scores: &mut [f32] = &mut cast_slice_mut(scratch)[start..end];
        for (position, score) in (start..).zip(&mut *scores) {
            let keys = &squares[layout.keys(block(position), kv_head)..];
            let key = (0..head_size).map(|i| F::get(&keys[i / LANES], i % LANES, position % BLOCK_TOKENS));
            let key = key.map(|element| element * scale(position, 0));
            *score = dot(&queries[index * head_size..][..head_size], key) / (head_size as f32).sqrt();
        }
        let largest = scores.iter().copied().fold(f32::NEG_INFINITY, f32::max);
        let total: f32 = scores.iter().map(|score| (score - largest).exp()).sum();
        out.fill(0.0);
        for (position, score) in (start..).zip(&*scores) {
            let values = &squares[layout.values(block(position), kv_head)..];
            let share = (score - largest).exp() / total * scale(position, 1);
            for (i, out) in out.iter_mut().enumerate() {
                *out += share * F::get(&values[i / LANES], position % BLOCK_TOKENS, i % LANES);
            }
        }
    })
}
