//! `config.json`: a model's shape. Whatever would change its answers and is not implemented is
//! refused by name.

use std::ops::Deref;

use everyarch_backend_api::{Activation, DType, ErrorKind, KvFormat, KvGroup, Op, Result, StateGroup};
use serde_json::{Value, json};

use super::family::Family;
use super::{Model, Placement};
use crate::checkpoint::{Expected, JsonFile, MAX_POSITIONS, TEXT_CONFIG};

/// Keys that change a model's answers. Each is refused if it is switched on, unless the family's defaults
/// name it.
const FEATURES: [&str; 17] = [
    "num_experts",
    "num_local_experts",
    "n_routed_experts",
    "enable_moe_block",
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

const LAYER_TYPES: &str = "layer_types";

/// A model's shape, under the names that `config.json` uses.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct ModelConfig {
    /// How many token ids there are.
    pub vocab_size: usize,
    /// The width of the residual stream.
    pub hidden_size: usize,
    /// The width of the MLP. Some families keep that of their experts under another key.
    pub intermediate_size: usize,
    /// How many layers there are.
    pub num_hidden_layers: usize,
    /// Query heads.
    pub num_attention_heads: usize,
    /// Key and value heads. In Gemma 4, those of the layers with a sliding window.
    pub num_key_value_heads: usize,
    /// Elements in a head. In Gemma 4, in those layers too.
    pub head_dim: usize,
    /// The longest context that the model is meant for, with its RoPE scaling counted.
    pub context: usize,
    /// What the norms add to the mean square.
    pub rms_norm_eps: f32,
    /// Whether the embedding table is also the output matrix.
    pub tie_word_embeddings: bool,
    /// The format that the checkpoint says it has.
    pub dtype: Option<DType>,
    /// Whether its activations are known to stay within the range of f16.
    pub(crate) fits_f16: bool,
    /// The shapes of its attention layers, on one rank.
    pub(super) kv_groups: Vec<KvGroup>,
    /// The same of its recurrent layers.
    pub(super) state: Option<StateGroup>,
    /// The least width of an MLP or an expert.
    pub(super) narrowest_mlp: usize,
}

/// The keys of a language model's config, with its family's defaults filled in.
#[derive(Debug)]
pub(crate) struct Config {
    file: JsonFile,
    pub(super) family: &'static Family,
    pub(super) shape: ModelConfig,
    /// `max_position_embeddings`.
    pub(super) positions: usize,
    /// Whether it is the `text_config` of a model that also takes images or audio.
    pub(super) is_nested: bool,
}

impl Deref for Config {
    type Target = JsonFile;

    fn deref(&self) -> &JsonFile {
        &self.file
    }
}

impl Config {
    /// Reads a whole `config.json`.
    pub(super) fn read(outer: &JsonFile) -> Result<Self> {
        let text = outer.object(TEXT_CONFIG)?;
        let (family, is_nested) = Family::of(outer, text.as_ref())?;
        let mut file =
            if is_nested { text.ok_or_else(|| outer.missing(TEXT_CONFIG))? } else { outer.clone() };
        let defaults = (family.defaults)();
        refuse_other_features(outer, &defaults)?;
        refuse_other_features(&file, &defaults)?;

        let (tied, has_kv_heads) = ("tie_word_embeddings", file.has("num_key_value_heads"));
        // The outer config decides, and ties the two unless the family has a default.
        let by_default = defaults[tied].as_bool().or(is_nested.then_some(true));
        let is_tied = outer.get(tied)?.or(file.get(tied)?).or(by_default);
        file.fill(&defaults);
        file.fill(&llama_defaults());

        let hidden_size = file.size("hidden_size", None, 1 << 17)?;
        let heads = file.size("num_attention_heads", None, 1 << 10)?;
        let implied = hidden_size.is_multiple_of(heads).then_some(hidden_size / heads);
        if implied.is_none() && !file.has("head_dim") {
            return Err(file.invalid("hidden_size", format!("a multiple of the {heads} attention heads")));
        }
        let positions = file.size("max_position_embeddings", None, MAX_POSITIONS)?;
        let dtype = dtype(outer)?.or(dtype(&file)?);
        let shape = ModelConfig {
            vocab_size: file.size("vocab_size", None, 1 << 22)?,
            hidden_size,
            intermediate_size: file.size("intermediate_size", None, 1 << 20)?,
            num_hidden_layers: file.size("num_hidden_layers", None, 1 << 10)?,
            num_attention_heads: heads,
            num_key_value_heads: match kv_heads(&file, "num_key_value_heads", heads, heads) {
                Err(_) if !has_kv_heads => heads,
                given => given?,
            },
            head_dim: head_size(&file, "head_dim", implied)?,
            context: positions,
            rms_norm_eps: file.positive("rms_norm_eps", Some(1e-6))?,
            tie_word_embeddings: is_tied.unwrap_or(file.flag(tied)?),
            dtype,
            fits_f16: dtype == Some(DType::F16) && !family.overflows_f16,
            kv_groups: Vec::new(),
            state: None,
            narrowest_mlp: 0,
        };
        let mut this = Self { file, family, shape, positions, is_nested };

        // The family reads its own keys as it builds. One build checks them, and shows its layers' shapes.
        let model = this.plain_model()?;
        this.shape.context = model.context.unwrap_or(positions);
        this.shape.kv_groups = model.program.kv_groups().to_vec();
        this.shape.state = model.program.state().copied();
        let experts = model.program.ops().iter().flat_map(|op| match op {
            Op::Experts(op) => [Some(op.mixture.routed), op.mixture.shared],
            _ => [None; 2],
        });
        let widths = experts.flatten().map(|mlps| mlps.width(&model.program));
        this.shape.narrowest_mlp = widths.fold(this.shape.intermediate_size, usize::min);
        Ok(this)
    }

    /// The whole model in f32, from the config alone.
    pub(super) fn plain_model(&self) -> Result<Model> {
        let placement = Placement {
            dtype: DType::F32,
            ranks: 1,
            rounding: None,
            w8a8: false,
            rounds_tables: false,
            kv_format: KvFormat::Model,
        };
        super::shard(self, &Expected { settings: None, tied: self.shape.tie_word_embeddings }, placement, 0)
    }

    /// The function that `key` names, by transformers' names.
    pub(super) fn activation(&self, key: &str) -> Result<Activation> {
        Ok(match self.get::<String>(key)?.as_deref() {
            None | Some("silu" | "swish") => Activation::Silu,
            Some("gelu" | "gelu_python") => Activation::Gelu,
            Some("gelu_pytorch_tanh" | "gelu_python_tanh" | "gelu_new" | "gelu_fast" | "gelu_accurate") => {
                Activation::GeluTanh
            }
            Some("quick_gelu") => Activation::QuickGelu,
            Some("relu") => Activation::Relu,
            Some("relu2") => Activation::ReluSquared,
            Some("sigmoid") => Activation::Sigmoid,
            Some("linear") => Activation::Identity,
            Some(_) => {
                let help =
                    "use a model whose activation is silu, a form of gelu, relu, relu2, sigmoid or linear";
                return Err(self.unsupported(key).help(help));
            }
        })
    }

    /// The name under which a setting that has two is given. Its default is under `key`.
    pub(super) fn alias_or<'a>(&self, alias: &'a str, key: &'a str) -> &'a str {
        if self.has(alias) { alias } else { key }
    }

    /// `sliding_window`, unless it is off.
    pub(super) fn window(&self) -> Result<Option<usize>> {
        self.has("sliding_window").then(|| self.size("sliding_window", None, MAX_POSITIONS)).transpose()
    }

    /// Each layer's window: `window` for those that `layer_types` names, or without that list for those whose
    /// index `slides`.
    pub(super) fn windows(
        &self,
        window: Option<usize>,
        slides: impl Fn(usize) -> bool,
    ) -> Result<Vec<Option<usize>>> {
        let off = || match self.has(LAYER_TYPES) {
            true => self.invalid(LAYER_TYPES, "all full_attention while the sliding window is off"),
            false => self.missing("sliding_window"),
        };
        let sliding = self.layers_of_type("sliding_attention", slides)?;
        sliding.into_iter().map(|slides| slides.then(|| window.ok_or_else(off)).transpose()).collect()
    }

    /// Whether each layer is of the type `name`, in place of full attention: by `layer_types`, or without that
    /// list by its index.
    pub(super) fn layers_of_type(&self, name: &str, by_index: impl Fn(usize) -> bool) -> Result<Vec<bool>> {
        let layers = self.shape.num_hidden_layers;
        let Some(types) = self.get::<Vec<String>>(LAYER_TYPES)? else {
            return Ok((0..layers).map(by_index).collect());
        };
        if types.len() != layers {
            return Err(self.invalid(LAYER_TYPES, format!("a list of {layers}, one for each layer")));
        }
        match types.iter().find(|&own| own != name && own != "full_attention") {
            Some(other) => {
                Err(self.unsupported(LAYER_TYPES).help(format!("use a model without {other:?} layers")))
            }
            None => Ok(types.iter().map(|own| own == name).collect()),
        }
    }
}

/// What every family has, unless its own defaults say otherwise.
fn llama_defaults() -> Value {
    json!({
        "vocab_size": 32_000, "hidden_size": 4096, "intermediate_size": 11_008, "num_hidden_layers": 32,
        "num_attention_heads": 32, "max_position_embeddings": 2048,
    })
}

/// A number of KV heads that `heads` query heads can share.
pub(super) fn kv_heads(file: &JsonFile, key: &str, default: usize, heads: usize) -> Result<usize> {
    match file.size(key, Some(default), heads)? {
        kv_heads if heads.is_multiple_of(kv_heads) => Ok(kv_heads),
        _ => Err(file.invalid(key, format!("a divisor of the {heads} attention heads"))),
    }
}

pub(super) fn head_size(file: &JsonFile, key: &str, default: Option<usize>) -> Result<usize> {
    match file.size(key, default, 1 << 12)? {
        size if size.is_multiple_of(2) => Ok(size),
        size => Err(file.error(ErrorKind::Weights, format!("the head size is {size}, but must be even"))),
    }
}

fn refuse_other_features(file: &JsonFile, defaults: &Value) -> Result<()> {
    if file.get("is_causal")? == Some(false) {
        return Err(file.unsupported("is_causal").help("use a model that generates text"));
    }
    let others: Vec<_> = FEATURES.into_iter().filter(|key| defaults.get(key).is_none()).collect();
    file.refuse_set(&others, "use a model without it")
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
