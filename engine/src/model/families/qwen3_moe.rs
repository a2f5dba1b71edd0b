//! Qwen3's mixtures of experts, in which some layers may have a dense MLP.

use crate::model::blocks::*;

pub(super) const FAMILY: Family = Family::new("Qwen3MoeForCausalLM", "qwen3_moe", defaults, build);

fn defaults() -> Json {
    json!({
        "vocab_size": 151_936, "hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 24,
        "num_key_value_heads": 4, "max_position_embeddings": 32_768, "sliding_window": 4096,
        "num_experts": 128, "num_local_experts": null, "num_experts_per_tok": 8, "moe_intermediate_size": 768,
    })
}

fn build(config: &Config, load: &Loader<'_>) -> Result<()> {
    let count = config.alias_or("num_local_experts", "num_experts");
    let mut experts =
        Experts::new(config, [count, "num_experts_per_tok", "moe_intermediate_size", "hidden_act"])?;
    experts.renormalised = config.flag("norm_topk_prob")?;
    let dense_layers: Vec<usize> = config.get("mlp_only_layers")?.unwrap_or_default();
    let period = config.size("decoder_sparse_step", Some(1), 1 << 20)?;
    let (rope, mlp) = (config.rope()?, Mlp::new(config, "hidden_act")?);
    let attention = Attention {
        rope: Some(&rope),
        window: if config.flag("use_sliding_window")? { config.window()? } else { None },
        qk_norm: Some(QkNorm::PerHead),
        ..Attention::new(config)?
    };

    let decoder = Decoder::embed(load, Style::default())?;
    for layer in decoder.layers() {
        match (layer.index + 1) % period == 0 && !dense_layers.contains(&layer.index) {
            true => layer.pre_norm(attention, experts)?,
            false => layer.pre_norm(attention, mlp)?,
        }
    }
    decoder.head()
}
