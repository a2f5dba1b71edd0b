//! The dense models of Qwen3.5 and its successors: three Gated DeltaNet layers to each of gated attention, and
//! norms that multiply by `1 + w`.

use crate::model::blocks::*;

pub(super) const FAMILY: Family = Family::new("Qwen3_5ForCausalLM", "qwen3_5_text", defaults, build)
    .nested_in("Qwen3_5ForConditionalGeneration", "qwen3_5");

pub(super) fn defaults() -> Json {
    json!({
        "vocab_size": 248_320, "intermediate_size": 12_288, "num_attention_heads": 16, "num_key_value_heads": 4,
        "head_dim": 256, "max_position_embeddings": 32_768, "partial_rotary_factor": 0.25,
        "tie_word_embeddings": false, "linear_num_key_heads": 16, "linear_num_value_heads": 32,
        "linear_key_head_dim": 128, "linear_value_head_dim": 128, "linear_conv_kernel_dim": 4,
    })
}

fn build(config: &Config, load: &Loader<'_>) -> Result<()> {
    build_with(config, load, Mlp::new(config, "hidden_act")?)
}

pub(super) fn build_with(config: &Config, load: &Loader<'_>, mlp: impl Block) -> Result<()> {
    let period = config.size("full_attention_interval", Some(4), 1 << 20)?;
    let recurrent = config.layers_of_type("linear_attention", |layer| (layer + 1) % period != 0)?;
    let rope = config.rope_with(RopeOptions { partial: true, multimodal: true, ..RopeOptions::default() })?;
    let attention = Attention {
        rope: Some(&rope),
        qk_norm: Some(QkNorm::PerHead),
        gated: true,
        ..Attention::new(config)?
    };
    let delta_net = DeltaNet::new(config)?;

    let decoder = Decoder::embed(load, Style { gain_offset: 1.0, ..Style::default() })?;
    for (layer, is_recurrent) in decoder.layers().zip(recurrent) {
        match is_recurrent {
            true => layer.pre_norm(delta_net, mlp)?,
            false => layer.pre_norm(attention, mlp)?,
        }
    }
    decoder.head()
}
