//! Qwen1.5, 2 and 2.5: a bias on queries, keys and values.

use everyarch_backend_api::Result;

use super::{Attention, Family, windows};
use crate::checkpoint::JsonFile;

pub(super) const FAMILY: Family = Family {
    architecture: "Qwen2ForCausalLM",
    model_type: "qwen2",
    vocabulary: 151_936,
    intermediate_size: 22_016,
    kv_heads: Some(32),
    positions: 32_768,
    head_dim: None,
    attention,
};

fn attention(config: &JsonFile, layers: usize) -> Result<Attention> {
    Ok(Attention {
        qkv_bias: true,
        out_bias: false,
        head_norms: false,
        windows: windows::switched(config, layers)?,
    })
}
