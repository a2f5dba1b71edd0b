//! Mistral: Llama with a sliding window, which later versions set to `null`.

use everyarch_backend_api::Result;

use super::{Attention, Family, windows};
use crate::checkpoint::JsonFile;

pub(super) const FAMILY: Family = Family {
    architecture: "MistralForCausalLM",
    model_type: "mistral",
    vocabulary: 32_000,
    intermediate_size: 14_336,
    kv_heads: Some(8),
    positions: 131_072,
    head_dim: None,
    attention,
};

fn attention(config: &JsonFile, layers: usize) -> Result<Attention> {
    config.refuse_set(&["attention_bias"], "use a Mistral model without it")?;
    let windows = windows::by_layer(config, layers, windows::size(config)?, 0)?;
    Ok(Attention { qkv_bias: false, out_bias: false, head_norms: false, windows })
}
