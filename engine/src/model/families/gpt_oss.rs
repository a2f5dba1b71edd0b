//! gpt-oss: windows in every other layer, attention sinks, biases throughout, and experts with a clamped SwiGLU.

use everyarch_backend_api::Activation;

use crate::model::blocks::*;

pub(super) const FAMILY: Family =
    Family::new("GptOssForCausalLM", "gpt_oss", defaults, build).overflowing_f16();

/// The factor inside [`Activation::QuickGelu`].
const ALPHA: f32 = 1.702;

fn defaults() -> Json {
    json!({
        "vocab_size": 201_088, "hidden_size": 2880, "intermediate_size": 2880, "num_hidden_layers": 36,
        "num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": 64, "max_position_embeddings": 131_072,
        "rms_norm_eps": 1e-5, "attention_bias": true, "sliding_window": 128, "rope_theta": 150_000,
        "num_local_experts": 128, "num_experts": null, "num_experts_per_tok": 4,
        "rope_parameters": {
            "rope_type": "yarn", "factor": 32, "truncate": false, "original_max_position_embeddings": 4096,
        },
    })
}

fn build(config: &Config, load: &Loader<'_>) -> Result<()> {
    if config.positive("swiglu_alpha", Some(ALPHA))? != ALPHA {
        return Err(config.unsupported("swiglu_alpha").help(format!("use a model in which it is {ALPHA}")));
    }
    let count = config.alias_or("num_experts", "num_local_experts");
    let mut experts =
        Experts::new(config, [count, "num_experts_per_tok", "intermediate_size", "hidden_act"])?;
    (experts.activation, experts.limit) =
        (Activation::QuickGelu, Some(config.positive("swiglu_limit", Some(7.0))?));
    (experts.bias, experts.transposed, experts.routers) = (true, true, &["mlp.router"]);
    let (rope, windows) = (config.rope()?, config.windows(config.window()?, |layer| layer % 2 == 0)?);
    let attention = Attention { rope: Some(&rope), sinks: true, ..Attention::new(config)? };

    let decoder = Decoder::embed(load, Style::default())?;
    for (layer, window) in decoder.layers().zip(windows) {
        layer.pre_norm(Attention { window, ..attention }, experts)?;
    }
    decoder.head()
}
