//! `config.json`: a model's shape. Whatever would change its answers and is not implemented is
//! refused by name.

use everyarch_backend_api::{DType, ErrorKind, Result};

use super::json::JsonFile;
use super::rope_config;
use crate::model::families::{Attention, Family};
use crate::model::rope::RopeConfig;

/// Three times as many as Llama 3.1 405B has.
const MAX_INPUTS: usize = 1 << 26;

/// The most positions that a context can have: past 2^24, f32 cannot tell neighbours apart.
pub(crate) const MAX_POSITIONS: usize = 1 << 24;

/// A model's shape, under the names that `config.json` uses.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct ModelConfig {
    /// How many token ids there are.
    pub vocab_size: usize,
    /// The width of the residual stream.
    pub hidden_size: usize,
    /// The width of the MLP.
    pub intermediate_size: usize,
    /// How many layers there are.
    pub num_hidden_layers: usize,
    /// Query heads.
    pub num_attention_heads: usize,
    /// Key and value heads.
    pub num_key_value_heads: usize,
    /// Elements in a head.
    pub head_dim: usize,
    /// The longest context that the model is meant for, with its RoPE scaling counted.
    pub context: usize,
    /// What the norms add to the mean square.
    pub rms_norm_eps: f32,
    /// Whether the embedding table is also the output matrix.
    pub tie_word_embeddings: bool,
    /// The format that the checkpoint says it has.
    pub dtype: Option<DType>,
    pub(crate) rope: RopeConfig,
    pub(crate) attention: Attention,
}

impl ModelConfig {
    pub(super) fn parse(file: &JsonFile) -> Result<Self> {
        let experts = ["num_experts", "num_local_experts", "n_routed_experts"];
        file.refuse_set(&experts, "use a dense model, not a mixture of experts")?;
        let family = Family::of(file)?;
        refuse_other_features(file)?;

        // A size that is left out is that of the family's first model of about 7B.
        let size = |key, default, limit| file.size(key, Some(default).filter(|_| !file.is_null(key)), limit);
        let hidden_size = size("hidden_size", 4096, 1 << 17)?;
        let heads = size("num_attention_heads", 32, 1 << 10)?;
        let usual = family
            .kv_heads
            .filter(|&usual| heads.is_multiple_of(usual) && !file.is_null("num_key_value_heads"));
        let kv_heads = file.size("num_key_value_heads", usual.or(Some(heads)), heads)?;
        if !heads.is_multiple_of(kv_heads) {
            return Err(
                file.invalid("num_key_value_heads", format!("a divisor of the {heads} attention heads"))
            );
        }
        let implied = family.head_dim.or(hidden_size.is_multiple_of(heads).then_some(hidden_size / heads));
        if implied.is_none() && file.get::<u64>("head_dim")?.is_none() {
            return Err(file.invalid("hidden_size", format!("a multiple of the {heads} attention heads")));
        }
        let head_dim = file.size("head_dim", implied, 1 << 12)?;
        if !head_dim.is_multiple_of(2) {
            return Err(
                file.error(ErrorKind::Weights, format!("the head size is {head_dim}, but must be even"))
            );
        }

        let positions = file.size("max_position_embeddings", Some(family.positions), MAX_POSITIONS)?;
        let rope = rope_config::parse(file, positions, head_dim)?;
        let layers = size("num_hidden_layers", 32, 1 << 10)?;
        let intermediate_size = size("intermediate_size", family.intermediate_size, 1 << 20)?;
        // Planning a quantised model takes time for each input of each matrix.
        let inputs = layers * (5 * hidden_size + heads * head_dim + intermediate_size);
        if inputs > MAX_INPUTS {
            let message =
                format!("the layers' matrices have {inputs} inputs in all, and the most is {MAX_INPUTS}");
            return Err(file.error(ErrorKind::Unsupported, message).help("check the sizes in this file"));
        }
        Ok(Self {
            vocab_size: size("vocab_size", family.vocabulary, 1 << 22)?,
            hidden_size,
            intermediate_size,
            num_hidden_layers: layers,
            num_attention_heads: heads,
            num_key_value_heads: kv_heads,
            head_dim,
            context: rope.context(positions).min(MAX_POSITIONS),
            rms_norm_eps: file.positive("rms_norm_eps", Some(1e-6))?,
            tie_word_embeddings: file.get("tie_word_embeddings")?.unwrap_or(false),
            dtype: dtype(file)?,
            rope,
            attention: (family.attention)(file, layers)?,
        })
    }
}

fn refuse_other_features(file: &JsonFile) -> Result<()> {
    if !matches!(file.get::<String>("hidden_act")?.as_deref(), None | Some("silu" | "swish")) {
        return Err(file.unsupported("hidden_act").help("use a model whose activation is silu"));
    }
    if file.get("is_causal")? == Some(false) {
        return Err(file.unsupported("is_causal").help("use a model that generates text"));
    }
    let features = [
        "mlp_bias",
        "rope_interleaved",
        "use_mrope",
        "no_rope_layers",
        "clip_qkv",
        "attn_logit_softcapping",
        "final_logit_softcapping",
        "attention_chunk_size",
        "dual_chunk_attention_config",
        "use_bidirectional_attention",
        "per_layer_config",
        "compression_config",
        "quantization",
    ];
    file.refuse_set(&features, "use a model without it")
}

fn dtype(file: &JsonFile) -> Result<Option<DType>> {
    let key = if file.get::<String>("dtype")?.is_some() { "dtype" } else { "torch_dtype" };
    let name = file.get::<String>(key)?.map(|name| name.to_ascii_lowercase());
    match name.as_deref().map(|name| name.trim_start_matches("torch.")) {
        None | Some("auto") => Ok(None),
        Some("float16" | "half") => Ok(Some(DType::F16)),
        Some("bfloat16") => Ok(Some(DType::BF16)),
        Some("float32" | "float") => Ok(Some(DType::F32)),
        Some(_) => Err(file.unsupported(key).help("use a bfloat16, float16 or float32 checkpoint")),
    }
}
