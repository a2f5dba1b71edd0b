//! What sets each family apart from the shared decoder, and where its config says so.

mod llama;
mod mistral;
mod qwen2;
mod qwen3;
mod windows;

use everyarch_backend_api::Result;

use crate::checkpoint::JsonFile;

const FAMILIES: [Family; 4] = [llama::FAMILY, mistral::FAMILY, qwen2::FAMILY, qwen3::FAMILY];

/// A class of transformers. Its defaults are those of its config class.
#[derive(Clone, Copy)]
pub(crate) struct Family {
    architecture: &'static str,
    model_type: &'static str,
    /// The default `vocab_size`.
    pub(crate) vocabulary: usize,
    /// The default `intermediate_size`.
    pub(crate) intermediate_size: usize,
    /// The default `num_key_value_heads`, unless it is the number of attention heads.
    pub(crate) kv_heads: Option<usize>,
    /// The default `max_position_embeddings`.
    pub(crate) positions: usize,
    /// The default `head_dim`, unless it is the hidden size over the heads.
    pub(crate) head_dim: Option<usize>,
    /// Reads the config of a model with this many layers.
    pub(crate) attention: fn(&JsonFile, usize) -> Result<Attention>,
}

/// The form of a model's attention.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Attention {
    pub(crate) qkv_bias: bool,
    pub(crate) out_bias: bool,
    /// Whether each query and key head has an RMS norm.
    pub(crate) head_norms: bool,
    /// For each layer, how many keys a query sees, if not all.
    pub(crate) windows: Vec<Option<usize>>,
}

impl Family {
    pub(crate) fn of(config: &JsonFile) -> Result<Self> {
        let architectures: Vec<String> = config.get("architectures")?.unwrap_or_default();
        let (key, names) = match (architectures.is_empty(), config.get("model_type")?) {
            (false, _) => ("architectures", architectures),
            (true, Some(model_type)) => ("model_type", vec![model_type]),
            (true, None) => return Err(config.missing("architectures")),
        };
        let is_named = |family: &Self| {
            let own = if key == "model_type" { family.model_type } else { family.architecture };
            // The first Llama conversions spell it `LLaMAForCausalLM`.
            let headless = own.replace("ForCausalLM", "Model");
            names.iter().any(|name| name.eq_ignore_ascii_case(own) || *name == headless)
        };
        FAMILIES.into_iter().find(is_named).ok_or_else(|| {
            let known = FAMILIES.map(|family| family.architecture).join(", ");
            config.unsupported(key).help(format!("use a model that is one of {known}"))
        })
    }
}
