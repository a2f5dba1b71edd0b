//! Mistral, and the text of Mistral Small 3: Llama with a sliding window, which later versions set to `null`.

use crate::model::blocks::*;

pub(super) const FAMILY: Family = Family::new("MistralForCausalLM", "mistral", defaults, build)
    .nested_in("Mistral3ForConditionalGeneration", "mistral3");

fn defaults() -> Json {
    json!({
        "intermediate_size": 14_336, "num_key_value_heads": 8, "max_position_embeddings": 131_072,
        "sliding_window": 4096,
    })
}

fn build(config: &Config, load: &Loader<'_>) -> Result<()> {
    build_with(config, load, RopeOptions::default(), false, Mlp::new(config, "hidden_act")?)
}

pub(super) fn build_with(
    config: &Config,
    load: &Loader<'_>,
    rope: RopeOptions,
    fused_qkv: bool,
    mlp: impl Block,
) -> Result<()> {
    config.refuse_set(&["attention_bias"], "use a model of this family without it")?;
    let (rope, window) = (config.rope_with(rope)?, config.window()?);
    let windows = config.windows(window, |_| window.is_some())?;
    let attention = Attention { rope: Some(&rope), fused: fused_qkv, ..Attention::new(config)? };

    let decoder = Decoder::embed(load, Style::default())?;
    for (layer, window) in decoder.layers().zip(windows) {
        layer.pre_norm(Attention { window, ..attention }, mlp)?;
    }
    decoder.head()
}
