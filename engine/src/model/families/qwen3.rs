//! Qwen3's dense models: a norm on each query and key head.

use everyarch_backend_api::Result;

use super::{Attention, Family, windows};
use crate::checkpoint::JsonFile;

pub(super) const FAMILY: Family = Family {
    architecture: "Qwen3ForCausalLM",
    model_type: "qwen3",
    vocabulary: 151_936,
    intermediate_size: 22_016,
    kv_heads: Some(32),
    positions: 32_768,
    head_dim: Some(128),
    attention,
};

fn attention(config: &JsonFile, layers: usize) -> Result<Attention> {
    let bias = config.get("attention_bias")?.unwrap_or(false);
    Ok(Attention {
        qkv_bias: bias,
        out_bias: bias,
        head_norms: true,
        windows: windows::switched(config, layers)?,
    })
}
