//! `RopeStoreKv`. In decode it starts a chain in which attention also reorders its columns.

use everyarch_backend_api::ops::{Heads, RopeStoreKv};
use everyarch_backend_api::{KvFormat, Result, Rows};

use super::attention;
use crate::abi::{CacheLayer, MAX_HEAD, ROPE_RUN, RopeArguments, stride_of};
use crate::kv_cache::{LayerPlace, turning_pairs};
use crate::lowering::{Launcher, Lowered, Lowering};

/// The elements that a thread takes.
const RUN: usize = 2 * ROPE_RUN as usize;

pub(super) fn lower(op: RopeStoreKv, cx: &mut Lowering<'_>) -> Result<Lowered> {
    let group = cx.program.kv_group(op.kv);
    if group.key_size > MAX_HEAD as usize {
        let what = format!("heads of size {}: the most is {MAX_HEAD}", group.key_size);
        return Err(cx.target.unsupported(what).help("use --device cpu"));
    }
    let is_aligned = group.key_size.is_multiple_of(RUN) && group.value_size.is_multiple_of(RUN);
    let kernel = cx.kernel(if is_aligned { "rope_store_kv" } else { "rope_store_kv_any_head" })?;
    let (place, lanes) = (LayerPlace::new(op.kv, cx)?, group.key_size.div_ceil(RUN).next_power_of_two());
    let kv_heads = if op.heads == Heads::Q { 0 } else { group.kv_heads };
    let before_values = if op.heads == Heads::Qkv { Heads::Qk } else { Heads::Q };
    let fixed = RopeArguments {
        turns: place.turns,
        qkv: cx.value(op.qkv),
        query_gains: cx.weight(op.norms.map(|norms| norms.query)),
        key_gains: cx.weight(op.norms.and_then(|norms| norms.key)),
        queries: cx.value(op.queries),
        heads: group.heads as u32,
        qkv_stride: stride_of(cx.program.shape(op.qkv).width) as u32,
        first_value: before_values.width(group) as u32,
        turning_pairs: turning_pairs(&group.rope) as u32,
        lane_bits: lanes.ilog2(),
        epsilon: op.norms.map_or(0.0, |norms| norms.epsilon),
        norms_values: op.norms.is_some_and(|norms| norms.values).into(),
        is_int8: (group.format == KvFormat::Int8).into(),
        ..Default::default()
    };
    let blocks = ((group.heads + 2 * kv_heads) * lanes).div_ceil(kernel.threads());
    let rotate = move |launcher: &mut Launcher<'_>, queries| {
        let (cache, rows) = place.in_step(launcher);
        let cache = CacheLayer { kv_heads: kv_heads as u32, ..cache };
        launcher.launch(
            &kernel,
            [launcher.rows(Rows::Tokens), blocks, 1],
            &RopeArguments { rows, queries, cache, ..fixed },
        )
    };
    let alone = Lowered::new(move |launcher| rotate(launcher, fixed.queries));
    let Some(layer) = attention::regrouping_after(cx.index, cx)? else { return Ok(alone) };
    Ok(alone.or_fused(3, move |launcher| {
        if !layer.is_all_decode(launcher) {
            return Ok(false);
        }
        rotate(launcher, layer.arguments.queries)?;
        layer.launch(launcher).map(|()| true)
    }))
}
