//! `RopeStoreKv`. In decode it starts a chain in which attention also reorders its columns.

use everyarch_backend_api::ops::RopeStoreKv;
use everyarch_backend_api::{KvFormat, Result, Rows, ops::Heads};

use super::attention;
use crate::abi::RopeArguments;
use crate::kv_cache::KvCache;
use crate::lowering::{Launcher, Lowered, Lowering};

pub(super) fn lower(op: RopeStoreKv, cx: &mut Lowering<'_>) -> Result<Lowered> {
    if op.heads != Heads::Qkv || op.norms.is_some_and(|norms| norms.values) {
        return Err(cx.target.unsupported("attention of this kind"));
    }
    let group = cx.program.kv_group(op.kv);
    let kernel = cx.kernel(if group.key_size.is_multiple_of(16) {
        "rope_store_kv"
    } else {
        "rope_store_kv_any_head"
    })?;
    let cache = cx.state::<KvCache>()?;
    let ([keys, values], turns) = (cache.layer(op.kv), cache.turns[op.kv.group.index()]);
    // A thread takes eight pairs.
    let lanes = group.key_size.div_ceil(16).next_power_of_two();
    let fixed = RopeArguments {
        rows: Default::default(),
        turns,
        qkv: cx.value(op.qkv),
        query_gains: cx.weight(op.norms.map(|norms| norms.query)),
        key_gains: cx.weight(op.norms.and_then(|norms| norms.key)),
        queries: cx.value(op.queries),
        keys,
        values,
        heads: group.heads as u32,
        kv_heads: group.kv_heads as u32,
        head_size: group.key_size as u32,
        lane_bits: lanes.ilog2(),
        epsilon: op.norms.map_or(0.0, |norms| norms.epsilon),
        is_int8: (group.format == KvFormat::Int8).into(),
    };
    let blocks = ((group.heads + 2 * group.kv_heads) * lanes).div_ceil(kernel.threads());
    let rotate = move |launcher: &mut Launcher<'_>, queries| {
        let rows = launcher.upload.at(launcher.states.get::<KvCache>().rows);
        launcher.launch(
            &kernel,
            [launcher.rows(Rows::Tokens), blocks, 1],
            &RopeArguments { rows, queries, ..fixed },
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
