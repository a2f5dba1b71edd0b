//! llama.cpp's architectures, and the keys that each adds to a config.
//!
//! Where the converter drops a setting, such as Gemma 3's scale of queries, it has the value that llama.cpp assumes.

use everyarch_backend_api::{ErrorKind, Result};
use serde_json::{Map, Value, json};

use super::config::{KV_HEADS, ORIGINAL, ROPE_FACTORS, Translation};
use crate::checkpoint::JsonFile;

const ARCHITECTURE: &str = "general.architecture";

/// A value of `general.architecture`.
#[derive(Debug)]
pub(super) struct Architecture {
    pub(super) name: &'static str,
    pub(super) model_type: &'static str,
    /// The converter has made neighbours of the rows of queries and keys that turn together.
    pub(super) is_interleaved: bool,
    /// Sets what is not alike in all.
    pub(super) finish: fn(&mut Translation<'_>) -> Result<()>,
}

const fn known(
    name: &'static str,
    model_type: &'static str,
    is_interleaved: bool,
    finish: fn(&mut Translation<'_>) -> Result<()>,
) -> Architecture {
    Architecture { name, model_type, is_interleaved, finish }
}

static ARCHITECTURES: [Architecture; 15] = [
    known("llama", "llama", true, llama),
    known("mistral3", "mistral", true, mistral3),
    known("smollm3", "smollm3", true, smollm3),
    known("granite", "granite", true, granite),
    known("granitemoe", "granitemoe", true, granite),
    known("qwen2", "qwen2", false, |_| Ok(())),
    known("qwen3", "qwen3", false, |_| Ok(())),
    known("qwen3moe", "qwen3_moe", false, qwen3_moe),
    known("qwen35", "qwen3_5_text", false, qwen3_5),
    known("qwen35moe", "qwen3_5_moe_text", false, qwen3_5),
    known("gemma3", "gemma3_text", false, gemma3),
    known("gemma4", "gemma4_text", false, gemma4),
    known("phi3", "phi3", false, phi3),
    known("olmo2", "olmo3", false, olmo),
    known("gpt-oss", "gpt_oss", false, gpt_oss),
];

impl Architecture {
    /// `metadata` holds the first file's keys.
    pub(super) fn of(metadata: &JsonFile) -> Result<&'static Self> {
        const KIND: &str = "general.type";
        if metadata.get::<String>(KIND)?.is_some_and(|kind| kind != "model") {
            return Err(metadata.unsupported(KIND).help("give the file of the language model itself"));
        }
        if let Some(key) = metadata.keys().find(|key| key.contains("hadamard")) {
            let what = format_args!("its weights are rotated ({key:.100}), which is not supported");
            return Err(metadata.error(ErrorKind::Unsupported, what).help("use another file of the model"));
        }
        let name: String = metadata.require(ARCHITECTURE)?;
        ARCHITECTURES.iter().find(|known| known.name == name).ok_or_else(|| {
            let known = Vec::from_iter(ARCHITECTURES.iter().map(|known| known.name)).join(", ");
            metadata.unsupported(ARCHITECTURE).help(format!("use a model that is one of {known}"))
        })
    }
}

/// Mistral and Mixtral have this name too.
fn llama(this: &mut Translation<'_>) -> Result<()> {
    if this.has_experts()? {
        this.set("model_type", "mixtral");
    }
    Ok(())
}

fn mistral3(this: &mut Translation<'_>) -> Result<()> {
    if let Some(beta) = this.own.get::<f32>("attention.temperature_scale")? {
        this.set("model_type", "ministral3");
        this.config["rope_parameters"]["llama_4_scaling_beta"] = beta.into();
    }
    Ok(())
}

fn smollm3(this: &mut Translation<'_>) -> Result<()> {
    const KEY: &str = "attention.rope_pattern";
    if this.own.has(KEY) {
        this.set("no_rope_layers", Value::from_iter(this.per_layer::<bool>(KEY)?.into_iter().map(u8::from)));
    }
    Ok(())
}

fn granite(this: &mut Translation<'_>) -> Result<()> {
    /// Despite its name, it says whether there is RoPE.
    const TURNS: &str = "rope.scaling.finetuned";
    if this.own.get(TURNS)? == Some(false) {
        return Err(this.own.unsupported(TURNS).help("use a Granite model that has RoPE"));
    }
    let experts = this.config.remove("num_experts");
    this.set("num_local_experts", experts);
    this.set("attention_multiplier", (this.head_size()? as f32).powf(-0.5));
    this.copy(&[
        ["attention.scale", "attention_multiplier"],
        ["embedding_scale", "embedding_multiplier"],
        ["residual_scale", "residual_multiplier"],
        ["logit_scale", "logits_scaling"],
    ])
}

fn qwen3_moe(this: &mut Translation<'_>) -> Result<()> {
    this.set("norm_topk_prob", true);
    Ok(())
}

fn qwen3_5(this: &mut Translation<'_>) -> Result<()> {
    const RECURRENT: &str = "attention.recurrent_layers";
    if this.own.has(RECURRENT) {
        this.set_layer_types(&this.per_layer(RECURRENT)?, "linear_attention");
    }
    this.copy(&[["full_attention_interval"; 2]])?;
    this.set("linear_value_head_dim", this.count("ssm.inner_size")? / this.count("ssm.time_step_rank")?);
    this.require(&[
        ["ssm.group_count", "linear_num_key_heads"],
        ["ssm.time_step_rank", "linear_num_value_heads"],
        ["ssm.state_size", "linear_key_head_dim"],
        ["ssm.conv_kernel", "linear_conv_kernel_dim"],
    ])
}

fn gemma3(this: &mut Translation<'_>) -> Result<()> {
    /// The 27B model alone scales its queries by another number than their size.
    const LAYERS_OF_27B: usize = 62;
    let scalar = match this.layers {
        LAYERS_OF_27B => this.count("embedding_length")? / this.count("attention.head_count")?,
        _ => this.head_size()?,
    };
    this.set("query_pre_attn_scalar", scalar);
    this.windows(6)?;
    this.split_ropes(10_000.0)
}

fn gemma4(this: &mut Translation<'_>) -> Result<()> {
    let (slides, kv_heads) = (this.windows(6)?, this.per_layer::<u32>(KV_HEADS)?);
    let (widths, head_size) = (this.per_layer::<u32>("feed_forward_length")?, this.head_size()?);
    this.set("intermediate_size", widths[0]);
    this.set("use_double_wide_mlp", widths.last() != widths.first());
    this.set("num_key_value_heads", kv_heads[slides.iter().position(|&slides| slides).unwrap_or(0)]);
    let full = Vec::from_iter((0..this.layers).filter(|&layer| !slides[layer]));
    let heads = |layer: usize| json!({ "head_dim": head_size, "num_key_value_heads": kv_heads[layer] });
    this.set("per_layer_config", Map::from_iter(full.iter().map(|&layer| (layer.to_string(), heads(layer)))));
    let has =
        |tensor| full.first().is_some_and(|layer| this.tensors.has(&format!("blk.{layer}.{tensor}.weight")));
    this.set("attention_k_eq_v", has("attn_k") && !has("attn_v"));
    this.set("enable_moe_block", this.has_experts()?);
    this.set("vocab_size_per_layer_input", this.config["vocab_size"].clone());
    this.require(&[
        ["attention.key_length_swa", "head_dim"],
        ["embedding_length_per_layer_input", "hidden_size_per_layer_input"],
    ])?;
    this.copy(&[
        ["attention.shared_kv_layers", "num_kv_shared_layers"],
        ["expert_used_count", "top_k_experts"],
    ])?;

    // The pairs that stand still have a factor of 1e30.
    let turning = this.factors(ROPE_FACTORS[0])?.map(|all| all.iter().take_while(|&&by| by == 1.0).count());
    let share = turning.map_or(0.25, |pairs| (2.0 * pairs as f64 / head_size as f64).next_up().min(1.0));
    let base = this.own.positive("rope.freq_base", None)?;
    this.set(
        "rope_parameters",
        json!({ "rope_type": "proportional", "partial_rotary_factor": share, "rope_theta": base }),
    );
    this.split_ropes(10_000.0)
}

fn phi3(this: &mut Translation<'_>) -> Result<()> {
    this.copy(&[["rope.scaling.original_context_length", ORIGINAL]])
}

/// OLMo 2 is OLMo 3 with no window.
fn olmo(this: &mut Translation<'_>) -> Result<()> {
    this.windows(4)?;
    this.split_ropes(this.own.positive("rope.freq_base", None)?)
}

fn gpt_oss(this: &mut Translation<'_>) -> Result<()> {
    // The first files of the model are older than the key.
    let truncate = &mut this.config["rope_parameters"]["truncate"];
    *truncate = (*truncate == true).into();
    this.windows(2).map(drop)
}
