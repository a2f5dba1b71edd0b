//! Gemma 4. Full layers have larger heads than windowed ones, and may use their keys as values.
//! E2B and E4B add per-layer embeddings, and their last layers read the cache of earlier ones. 26B-A4B has
//! experts beside each MLP.

use crate::model::blocks::*;
use crate::model::config::{head_size, kv_heads};

pub(super) const FAMILY: Family = Family::new("Gemma4ForCausalLM", "gemma4_text", defaults, build)
    .nested_in("Gemma4ForConditionalGeneration", "gemma4")
    .overflowing_f16();

fn defaults() -> Json {
    let mut defaults = dense_defaults();
    defaults["enable_moe_block"] = json!(false);
    defaults["num_experts"] = Json::Null;
    defaults
}

pub(super) fn dense_defaults() -> Json {
    json!({
        "vocab_size": 262_144, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 30,
        "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "max_position_embeddings": 131_072,
        "hidden_activation": "gelu_pytorch_tanh", "tie_word_embeddings": true, "sliding_window": 512,
        "hidden_size_per_layer_input": 256, "final_logit_softcapping": null, "per_layer_config": null,
        "use_bidirectional_attention": null,
        "rope_parameters": {
            "full_attention": { "rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6 },
        },
    })
}

pub(super) fn build(config: &Config, load: &Loader<'_>) -> Result<()> {
    // With "vision", only an image's tokens see those that follow them.
    if config.get::<String>("use_bidirectional_attention")?.as_deref() != Some("vision") {
        config.refuse_set(&["use_bidirectional_attention"], "use a model that generates text")?;
    }
    let layers = config.shape.num_hidden_layers;
    let mut windows = config.windows(config.window()?, |layer| (layer + 1) % 6 != 0)?;
    // transformers makes the last layer a full one, whatever the list says.
    windows[layers - 1] = None;
    let first_shared = layers.saturating_sub(config.get("num_kv_shared_layers")?.unwrap_or(0));
    let (ropes, mlp) = (config.layer_ropes(10_000.0)?, Mlp::new(config, "hidden_activation")?);
    let experts = config.flag("enable_moe_block")?.then(|| experts(config)).transpose()?;
    let style = Style {
        embedding_scale: (config.shape.hidden_size as f32).sqrt(),
        logit_cap: config.positive_if_set("final_logit_softcapping")?,
        ..Style::default()
    };

    let decoder = Decoder::embed(load, style)?;
    let inputs = per_layer_width(config)?.map(|width| decoder.per_layer_inputs(width)).transpose()?;
    for (layer, window) in decoder.layers().zip(windows) {
        let mut attention =
            Attention { rope: Some(ropes.of(window)), ..attention(config, layer.index, window)? };
        let mut mlp = mlp;
        if layer.index >= first_shared {
            attention.kv_source = KvSource::EarlierLayer;
            mlp.width *= if config.flag("use_double_wide_mlp")? { 2 } else { 1 };
        }
        match experts {
            Some(experts) => layer.sandwich_norm_with_experts(attention, mlp, experts)?,
            None => layer.sandwich_norm(attention, mlp)?,
        }
        if let Some(inputs) = inputs {
            layer.add_normed(
                layer.per_layer_gate(inputs, mlp.activation, layer.stream())?,
                "post_per_layer_input_norm",
            );
        }
        layer.scale("layer_scalar");
    }
    decoder.head()
}

/// transformers 5.5 gives the full layers' heads under `global_` keys. Later versions list each such layer.
fn attention(config: &Config, layer: usize, window: Option<usize>) -> Result<Attention<'_>> {
    let mut this = Attention {
        window,
        qk_norm: Some(QkNorm::PerHeadWithValues),
        score_scale: Some(1.0),
        ..Attention::new(config)?
    };
    let heads = config.shape.num_attention_heads;
    if window.is_none() && config.flag("attention_k_eq_v")? {
        this.kv_source = KvSource::KeysAsValues;
    }
    if let Some(listed) = config.object("per_layer_config")? {
        let key = listed.keys().find(|key| key.parse() == Ok(layer));
        if let Some(own) = key.map_or(Ok(None), |key| listed.object(key))? {
            if let Some(other) = own.keys().find(|key| !["head_dim", "num_key_value_heads"].contains(key)) {
                return Err(own
                    .unsupported(other)
                    .help("use a model whose layers differ only in their heads"));
            }
            this.head_size = head_size(&own, "head_dim", Some(this.head_size))?;
            this.kv_heads = kv_heads(&own, "num_key_value_heads", this.kv_heads, heads)?;
        }
    } else if window.is_none() {
        this.head_size = head_size(config, "global_head_dim", Some(512))?;
        if this.kv_source == KvSource::KeysAsValues {
            this.kv_heads = kv_heads(config, "num_global_key_value_heads", this.kv_heads, heads)?;
        }
    }
    Ok(this)
}

fn experts(config: &Config) -> Result<Experts> {
    let mut this =
        Experts::new(config, ["num_experts", "top_k_experts", "moe_intermediate_size", "hidden_activation"])?;
    (this.routers, this.prefixes) = (&["router.proj"], &[""]);
    Ok(this)
}

fn per_layer_width(config: &Config) -> Result<Option<usize>> {
    let (width, rows) = ("hidden_size_per_layer_input", "vocab_size_per_layer_input");
    if config.get::<usize>(width)?.unwrap_or(0) == 0 {
        return Ok(None);
    }
    if config.get(rows)?.unwrap_or(262_144) != config.shape.vocab_size {
        return Err(config.invalid(rows, "the same as vocab_size"));
    }
    config.size(width, None, 1 << 12).map(Some)
}
