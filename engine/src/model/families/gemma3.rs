//! Gemma 3: five windowed layers to each full one, a RoPE for each type, and four norms that multiply by `1 + w`.

use crate::model::blocks::*;

pub(super) const FAMILY: Family = Family::new("Gemma3ForCausalLM", "gemma3_text", defaults, build)
    .nested_in("Gemma3ForConditionalGeneration", "gemma3")
    .overflowing_f16();

fn defaults() -> Json {
    json!({
        "vocab_size": 262_208, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26,
        "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "max_position_embeddings": 131_072,
        "hidden_activation": "gelu_pytorch_tanh", "tie_word_embeddings": true, "sliding_window": 4096,
        "rope_theta": 1e6, "final_logit_softcapping": null,
    })
}

fn build(config: &Config, load: &Loader<'_>) -> Result<()> {
    let period = config.size("sliding_window_pattern", Some(6), 1 << 20)?;
    let windows = config.windows(config.window()?, |layer| (layer + 1) % period != 0)?;
    let ropes = config.layer_ropes(config.positive("rope_local_base_freq", Some(10_000.0))?)?;
    let attention = Attention {
        qk_norm: Some(QkNorm::PerHead),
        score_scale: Some(config.positive("query_pre_attn_scalar", Some(256.0))?.powf(-0.5)),
        ..Attention::new(config)?
    };
    let mlp = Mlp::new(config, "hidden_activation")?;
    let style = Style {
        embedding_scale: (config.shape.hidden_size as f32).sqrt(),
        gain_offset: 1.0,
        // In transformers, only the class without a vision tower caps its logits.
        logit_cap: config.positive_if_set("final_logit_softcapping")?.filter(|_| !config.is_nested),
        ..Style::default()
    };

    let decoder = Decoder::embed(load, style)?;
    for (layer, window) in decoder.layers().zip(windows) {
        layer.sandwich_norm(Attention { rope: Some(ropes.of(window)), window, ..attention }, mlp)?;
    }
    decoder.head()
}
