//! Qwen1.5, 2 and 2.5: a bias on queries, keys and values.

use crate::model::blocks::*;

pub(super) const FAMILY: Family = Family::new("Qwen2ForCausalLM", "qwen2", defaults, build);

pub(super) fn defaults() -> Json {
    json!({
        "vocab_size": 151_936, "intermediate_size": 22_016, "num_key_value_heads": 32,
        "max_position_embeddings": 32_768, "sliding_window": 4096,
    })
}

fn build(config: &Config, load: &Loader<'_>) -> Result<()> {
    build_with(config, load, Attention { qkv_bias: true, out_bias: false, ..Attention::new(config)? })
}

pub(super) fn build_with(config: &Config, load: &Loader<'_>, attention: Attention<'_>) -> Result<()> {
    let window = if config.flag("use_sliding_window")? { config.window()? } else { None };
    let first = if window.is_some() { config.get("max_window_layers")?.unwrap_or(28) } else { usize::MAX };
    let windows = config.windows(window, |layer| layer >= first)?;
    let (rope, mlp) = (config.rope()?, Mlp::new(config, "hidden_act")?);

    let decoder = Decoder::embed(load, Style::default())?;
    for (layer, window) in decoder.layers().zip(windows) {
        layer.pre_norm(Attention { rope: Some(&rope), window, ..attention }, mlp)?;
    }
    decoder.head()
}
