//! Llama 2 and 3, and the models that share their layout, such as Orca 2 and SmolLM2.

use everyarch_backend_api::Result;

use super::{Attention, Family};
use crate::checkpoint::JsonFile;

pub(super) const FAMILY: Family = Family {
    architecture: "LlamaForCausalLM",
    model_type: "llama",
    vocabulary: 32_000,
    intermediate_size: 11_008,
    kv_heads: None,
    positions: 2048,
    head_dim: None,
    attention,
};

fn attention(config: &JsonFile, layers: usize) -> Result<Attention> {
    if config.get("use_sliding_window")? != Some(false) {
        config.refuse_set(&["sliding_window"], "if the model has a window, name it MistralForCausalLM")?;
    }
    let bias = config.get("attention_bias")?.unwrap_or(false);
    let windows = super::windows::by_layer(config, layers, None, 0)?;
    Ok(Attention { qkv_bias: bias, out_bias: bias, head_norms: false, windows })
}
