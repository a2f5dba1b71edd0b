//! The `config.json` that a file's metadata stands for.

use everyarch_backend_api::{ErrorKind, Result};
use serde_json::{Map, Value, json};

use super::families::Architecture;
use super::header::Header;
use super::listing::Listing;
use crate::checkpoint::JsonFile;

const WINDOW_PATTERN: &str = "attention.sliding_window_pattern";
pub(super) const KV_HEADS: &str = "attention.head_count_kv";
pub(super) const ORIGINAL: &str = "original_max_position_embeddings";
const MAX_LAYERS: usize = 1 << 10;
/// What divides each of RoPE's frequencies: in Llama 3.1 and Gemma 4, and in Phi's short and long sequences.
pub(super) const ROPE_FACTORS: [&str; 3] =
    ["rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight"];

/// Keys under the architecture's name, and the config's keys that take their values as they are.
const REQUIRED: [[&str; 2]; 3] = [
    ["context_length", "max_position_embeddings"],
    ["embedding_length", "hidden_size"],
    ["attention.layer_norm_rms_epsilon", "rms_norm_eps"],
];
const OPTIONAL: [[&str; 2]; 11] = [
    ["feed_forward_length", "intermediate_size"],
    [KV_HEADS, "num_key_value_heads"],
    ["expert_count", "num_experts"],
    ["expert_used_count", "num_experts_per_tok"],
    ["expert_feed_forward_length", "moe_intermediate_size"],
    ["expert_shared_feed_forward_length", "shared_expert_intermediate_size"],
    ["hidden_activation", "hidden_act"],
    ["attention.causal", "is_causal"],
    ["attention.clamp_kqv", "clip_qkv"],
    ["attn_logit_softcapping", "attn_logit_softcapping"],
    ["final_logit_softcapping", "final_logit_softcapping"],
];
/// The same under `general.sampling`.
const SAMPLING: [[&str; 2]; 5] = [
    ["temp", "temperature"],
    ["top_k", "top_k"],
    ["top_p", "top_p"],
    ["min_p", "min_p"],
    ["penalty_repeat", "repetition_penalty"],
];

/// Without `has_data`, RoPE's factors cannot be read and are left out. They do not change the model's shape.
pub(super) fn translate(
    architecture: &Architecture,
    origin: &str,
    header: &Header,
    tensors: &Listing,
    has_data: bool,
) -> Result<Map<String, Value>> {
    let own = header.fields.iter().filter_map(|(key, value)| {
        Some((key.strip_prefix(architecture.name)?.strip_prefix('.')?.to_owned(), value.clone()))
    });
    let nested =
        JsonFile::given(origin, Map::from_iter([(architecture.name.into(), Map::from_iter(own).into())]));
    let own = nested.object(architecture.name)?.expect("it was just made");
    // A draft head counts among the blocks.
    let drafts = own.get("nextn_predict_layers")?.unwrap_or(0);
    let layers = own.size("block_count", None, MAX_LAYERS)?.saturating_sub(drafts).max(1);

    let mut this = Translation { own, tensors, has_data, layers, config: Map::new() };
    this.set("model_type", architecture.model_type);
    this.sizes()?;
    this.set("rope_parameters", this.rope()?);
    (architecture.finish)(&mut this)?;
    this.set("eos_token_id", end_tokens(header, architecture.name));
    for [key, setting] in SAMPLING {
        this.set(setting, header.fields.get(&format!("general.sampling.{key}")).cloned());
    }
    Ok(this.config)
}

/// A file names one end token, of the several in `generation_config.json`. The others are known by their texts.
fn end_tokens(header: &Header, architecture: &str) -> Vec<u64> {
    const TEXTS: &str = "<|endoftext|> <|end_of_text|> <|eot_id|> <|eom_id|> <|im_end|> <|end|> <|return|> <|call|> \
        <eos> <end_of_turn> <turn|> <|tool_response>";
    const NORMAL: i32 = 1;
    let named = ["eos", "eot", "eom"]
        .map(|role| header.fields.get(&format!("tokenizer.ggml.{role}_token_id"))?.as_u64());
    // In Harmony, that token ends a message, and more may follow.
    let ends = |text: &str| {
        TEXTS.split(' ').any(|known| known == text) && (text, architecture) != ("<|end|>", "gpt-oss")
    };
    let tokens = header.vocabulary.tokens.iter().zip(&header.vocabulary.kinds).zip(0..);
    let known = tokens.filter(|&((text, &kind), _)| kind != NORMAL && ends(text)).map(|(_, id)| id);
    named.into_iter().flatten().chain(known).collect()
}

/// A config as it is being written.
pub(super) struct Translation<'a> {
    /// The keys under the architecture's name.
    pub(super) own: JsonFile,
    pub(super) tensors: &'a Listing,
    has_data: bool,
    pub(super) layers: usize,
    pub(super) config: Map<String, Value>,
}

impl Translation<'_> {
    pub(super) fn set(&mut self, key: &str, value: impl Into<Value>) {
        self.config.insert(key.into(), value.into());
    }

    /// Gives the config's keys the values of those of the file that are there.
    pub(super) fn copy(&mut self, keys: &[[&str; 2]]) -> Result<()> {
        copy(&self.own, keys, &mut self.config)
    }

    pub(super) fn require(&mut self, keys: &[[&str; 2]]) -> Result<()> {
        match keys.iter().find(|[key, _]| !self.own.has(key)) {
            Some([key, _]) => Err(self.own.missing(key)),
            None => self.copy(keys),
        }
    }

    pub(super) fn count(&self, key: &str) -> Result<usize> {
        self.own.size(key, None, 1 << 24)
    }

    pub(super) fn head_size(&self) -> Result<usize> {
        let implied = self.count("embedding_length")? / self.count("attention.head_count")?;
        self.own.size("attention.key_length", Some(implied.max(1)), 1 << 24)
    }

    fn any_layer_has(&self, tensor: &str) -> bool {
        (0..self.layers).any(|layer| self.tensors.has(&format!("blk.{layer}.{tensor}")))
    }

    /// A key that holds a value for each layer, or one for all.
    pub(super) fn per_layer<T: serde::de::DeserializeOwned + Clone>(&self, key: &str) -> Result<Vec<T>> {
        match self.own.get::<Vec<T>>(key) {
            Ok(Some(list)) if list.len() >= self.layers => Ok(list[..self.layers].into()),
            Ok(Some(_)) => {
                Err(self.own.invalid(key, format!("a list of {}, one for each layer", self.layers)))
            }
            _ => Ok(vec![self.own.require(key)?; self.layers]),
        }
    }

    fn sizes(&mut self) -> Result<()> {
        const TABLE: &str = "token_embd.weight";
        let heads = self.count("attention.head_count")?;
        self.set("num_attention_heads", heads);
        self.set("num_key_value_heads", heads);
        self.set("head_dim", self.head_size()?);
        self.set("num_hidden_layers", self.layers);
        self.require(&REQUIRED)?;
        self.copy(&OPTIONAL)?;
        let table = self.tensors.0.get(TABLE).ok_or_else(|| {
            self.own
                .error(ErrorKind::Weights, format_args!("it has no {TABLE}"))
                .help("use a model's whole file")
        })?;
        self.set("vocab_size", table.shape[0]);
        self.set("tie_word_embeddings", !self.tensors.has("output.weight"));
        self.set("attention_bias", self.any_layer_has("attn_output.bias"));
        self.set("mlp_bias", self.any_layer_has("ffn_down.bias"));
        self.set("dtype", self.tensors.dtype().map(|dtype| dtype.to_string()));
        self.set("sliding_window", self.window()?);
        Ok(())
    }

    fn window(&self) -> Result<Option<u64>> {
        Ok(self.own.get("attention.sliding_window")?.filter(|&window| window > 0))
    }

    /// Sets `layer_types`, and says which layers have the window. By default all do but the last of each `period`.
    pub(super) fn windows(&mut self, period: usize) -> Result<Vec<bool>> {
        let slides = match self.own.get::<Value>(WINDOW_PATTERN)? {
            _ if self.window()?.is_none() => vec![false; self.layers],
            Some(Value::Array(_)) => self.per_layer(WINDOW_PATTERN)?,
            _ => {
                let period = self.own.size(WINDOW_PATTERN, Some(period), MAX_LAYERS)?;
                (1..=self.layers).map(|number| number % period != 0).collect()
            }
        };
        self.set_layer_types(&slides, "sliding_attention");
        Ok(slides)
    }

    pub(super) fn set_layer_types(&mut self, are_other: &[bool], other: &str) {
        let types = are_other.iter().map(|&is_other| if is_other { other } else { "full_attention" });
        self.set("layer_types", Value::from_iter(types));
    }

    pub(super) fn factors(&self, name: &str) -> Result<Option<Vec<f32>>> {
        self.tensors.0.get(name).filter(|_| self.has_data).map(|tensor| tensor.floats(name)).transpose()
    }

    fn rope(&self) -> Result<Map<String, Value>> {
        const KIND: &str = "rope.scaling.type";
        let (own, mut rope) = (&self.own, Map::new());
        let head_size = self.head_size()?;
        let turning = own.size("rope.dimension_count", Some(head_size), head_size)?;
        // Upwards, so that the product with the head's size does not round down to the number before.
        let share = (turning as f64 / head_size as f64).next_up().min(1.0);
        rope.insert("partial_rotary_factor".into(), share.into());
        rope.insert("rope_theta".into(), own.positive("rope.freq_base", Some(10_000.0))?.into());
        copy(own, &[["rope.scaling.original_context_length", ORIGINAL]], &mut rope)?;

        let factor = own.get::<f32>("rope.scaling.factor")?.or(own.get("rope.scale_linear")?);
        let factor = factor.filter(|&factor| factor != 0.0 && factor != 1.0);
        let [all, short, long] = ROPE_FACTORS.map(|name| self.factors(name));
        let scaling = match (own.get::<String>(KIND)?.as_deref(), factor, all?, short?.zip(long?)) {
            (Some("none" | "longrope"), _, all, pair) | (None | Some("linear" | "yarn"), None, all, pair) => {
                match (all, pair) {
                    (_, Some((short, long))) => json!({
                        "rope_type": "longrope", "short_factor": short, "long_factor": long,
                        "attention_factor": own.positive("rope.scaling.attn_factor", Some(1.0))?,
                    }),
                    (Some(all), None) => json!({
                        "rope_type": "longrope", "short_factor": all, "long_factor": all, "attention_factor": 1,
                    }),
                    (None, None) => json!({ "rope_type": "default" }),
                }
            }
            (None | Some("linear"), Some(factor), None, None) => {
                json!({ "rope_type": "linear", "factor": factor })
            }
            (Some("yarn"), Some(factor), None, None) => json!({
                "rope_type": "yarn", "factor": factor, "truncate": own.get::<bool>("rope.scaling.yarn_truncate")?,
                "beta_fast": own.get::<f32>("rope.scaling.yarn_beta_fast")?,
                "beta_slow": own.get::<f32>("rope.scaling.yarn_beta_slow")?,
                "mscale": 1, "mscale_all_dim": own.get::<f32>("rope.scaling.yarn_log_multiplier")?,
                // The converter also puts `attn_factor` there, which is at most 1 and which transformers ignores.
                "attention_factor": own.get::<f32>("rope.scaling.yarn_attn_factor")?.filter(|&factor| factor > 1.0),
            }),
            _ => {
                return Err(own
                    .unsupported(KIND)
                    .help("use a file with one of linear, YaRN and tables of factors"));
            }
        };
        rope.extend(scaling.as_object().cloned().into_iter().flatten());
        Ok(rope)
    }

    /// Keeps the RoPE for the full layers, and gives those with a window a plain one.
    pub(super) fn split_ropes(&mut self, sliding_base: f32) -> Result<()> {
        let base = self.own.positive("rope.freq_base_swa", Some(sliding_base))?;
        let full = self.config["rope_parameters"].take();
        let sliding = json!({ "rope_type": "default", "rope_theta": base });
        self.set("rope_parameters", json!({ "full_attention": full, "sliding_attention": sliding }));
        Ok(())
    }

    pub(super) fn has_experts(&self) -> Result<bool> {
        Ok(self.own.get("expert_count")?.unwrap_or(0_u64) > 0)
    }
}

fn copy(file: &JsonFile, keys: &[[&str; 2]], config: &mut Map<String, Value>) -> Result<()> {
    for &[key, name] in keys {
        config.extend(file.get(key)?.map(|value| (name.into(), value)));
    }
    Ok(())
}
