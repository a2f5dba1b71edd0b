//! The decoder that every dense family shares: pre-norm attention, then a gated MLP.
//!
//! A rank holds some of the heads and some of the MLP's width, so each layer sums over ranks twice.

use std::collections::BTreeMap;
use std::ops::Range;

use everyarch_backend_api::ops::{HeadNorms, Heads};
use everyarch_backend_api::{
    KvFormat, KvGroup, KvLayer, Precision, ProgramBuilder, Residual, Result, WeightId,
};

use super::loader::{Loader, Projection};
use super::split::Split;
use super::{Part, Picks};
use crate::ModelConfig;

pub(super) fn build(
    p: &ProgramBuilder,
    load: &mut Loader<'_>,
    config: &ModelConfig,
    split: Split,
    kv_format: KvFormat,
) -> Result<()> {
    let &ModelConfig { vocab_size, hidden_size, num_hidden_layers: layers, rms_norm_eps: epsilon, .. } =
        config;
    let ([embedding, head], shape) = (load.tables(), [vocab_size, hidden_size]);

    let table = load.table(embedding, shape, split.padded(hidden_size));
    let mut x = p.embed_columns(table, 1.0, hidden_size);
    for (index, kv) in caches(p, config, split, kv_format).into_iter().enumerate() {
        x = layer(p, LayerWeights::new(load, config, split, index)?, kv, epsilon, x, index + 1 == layers);
    }
    let normed = p.rms_norm(x, load.gain("model.norm", hidden_size), epsilon);
    // Ranks hold columns of the table but rows of the head, so only a whole model can share them.
    let head = match head == embedding && split.0.count == 1 {
        true => table.into(),
        false => load.head(Part::matrix(head, shape, split.padded(vocab_size)))?,
    };
    p.sample(p.all_gather(head.apply(p, normed, Precision::Full), vocab_size));
    Ok(())
}

fn layer(
    p: &ProgramBuilder,
    w: LayerWeights,
    kv: KvLayer,
    epsilon: f32,
    x: Residual,
    last: bool,
) -> Residual {
    let qkv = w.qkv.apply(p, p.rms_norm(x, w.attention_norm, epsilon), Precision::Model);
    let heads = p.attention(p.rope_and_cache_with(qkv, Heads::Qkv, w.head_norms, kv));
    // After the last attention no row reads another, so only rows whose logits are wanted go on.
    let (x, heads) = if last { (p.gather_residual(x), p.gather_rows(heads)) } else { (x, heads) };
    let x = p.add(x, p.all_reduce(w.out.apply(p, heads, Precision::Full)));
    let gated = w.gate_up.apply(p, p.rms_norm(x, w.mlp_norm, epsilon), Precision::Wide);
    p.add(x, p.all_reduce(w.down.apply(p, gated, Precision::Full)))
}

/// Each layer's cache. Layers with the same window are one group.
fn caches(p: &ProgramBuilder, config: &ModelConfig, split: Split, format: KvFormat) -> Vec<KvLayer> {
    let windows = &config.attention.windows;
    let [heads, kv_heads] =
        [config.num_attention_heads, config.num_key_value_heads].map(|n| split.heads(n).len());
    let mut groups = BTreeMap::new();
    let place = |&window: &Option<usize>| {
        let (group, taken) = groups.entry(window).or_insert_with(|| {
            let layers = windows.iter().filter(|&&other| other == window).count();
            let mut group = KvGroup::new(layers, heads, kv_heads, config.rope.rope(config.head_dim));
            (group.window, group.format) = (window, format);
            (p.kv_group(group), 0)
        });
        *taken += 1;
        group.layer(*taken - 1)
    };
    windows.iter().map(place).collect()
}

struct LayerWeights {
    attention_norm: WeightId,
    qkv: Projection,
    head_norms: Option<HeadNorms>,
    out: Projection,
    mlp_norm: WeightId,
    gate_up: Projection,
    down: Projection,
}

impl LayerWeights {
    fn new(load: &mut Loader<'_>, config: &ModelConfig, split: Split, index: usize) -> Result<Self> {
        let &ModelConfig { hidden_size: hidden, head_dim, rms_norm_eps: epsilon, ref attention, .. } = config;
        let (heads, kv_heads) = (config.num_attention_heads, config.num_key_value_heads);
        let name = |module: &str| format!("model.layers.{index}.{module}");
        let own = |heads| {
            let Range { start, end } = split.heads(heads);
            start * head_dim..end * head_dim
        };

        let attention_norm = load.gain(&name("input_layernorm"), hidden);
        let qkv =
            [("self_attn.q_proj", heads), ("self_attn.k_proj", kv_heads), ("self_attn.v_proj", kv_heads)]
                .map(|(module, heads)| {
                    Part::matrix(name(module), [heads * head_dim, hidden], Picks::Run(own(heads)))
                });
        let qkv = load.projection(qkv.into(), 0..hidden, attention.qkv_bias)?;
        let head_norms = attention.head_norms.then(|| HeadNorms {
            query: load.gain(&name("self_attn.q_norm"), head_dim),
            key: Some(load.gain(&name("self_attn.k_norm"), head_dim)),
            values: false,
            epsilon,
        });
        let out = Part::matrix(name("self_attn.o_proj"), [hidden, heads * head_dim], Picks::Run(0..hidden));
        // The ranks' results are summed, so one of them adds the bias.
        let out = load.projection(vec![out], own(heads), attention.out_bias && split.0.index == 0)?;
        let mlp_norm = load.gain(&name("post_attention_layernorm"), hidden);
        let mlp = ["mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"].map(name);
        let [gate_up, down] = load.mlp(mlp, [hidden, config.intermediate_size], split)?;
        Ok(Self { attention_norm, qkv, head_norms, out, mlp_norm, gate_up, down })
    }
}
