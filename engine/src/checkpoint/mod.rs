//! From a folder or a hub name to a config, tensors and the tokenizer's files. It knows no model.

mod block_formats;
mod block_matrix;
mod contents;
mod generation;
pub(crate) mod gguf;
mod grid;
mod grouping;
mod hub;
mod integer_matrix;
mod inventory;
mod json;
mod names;
mod overrides;
mod packed;
mod picks;
mod quantization;
mod reader;
mod recipe;
mod safetensors_header;
mod scaled;
mod settings;
mod shards;
mod source;
mod storage;
mod tensor;
mod torch;
mod view;

use std::path::PathBuf;

use serde_json::{Map, Value};

pub use self::generation::{GenerationDefaults, GenerationSource};
pub(crate) use self::grouping::Grouping;
pub(crate) use self::inventory::{Expected, Inventory, Stored};
pub(crate) use self::json::{JsonFile, parse_object};
pub(crate) use self::picks::Picks;
pub use self::quantization::Quantization;
pub(crate) use self::quantization::Rounding;
pub(crate) use self::reader::StoredWeights;
pub(crate) use self::recipe::{Fused, Part, Recipe, Role};
pub(crate) use self::settings::Settings;
pub(crate) use self::source::{Source, tokenizer_folder};
pub(crate) use self::storage::Storage;

/// The most positions that a context can have: past 2^24, f32 cannot tell neighbours apart.
pub(crate) const MAX_POSITIONS: usize = 1 << 24;

/// Where a model that also takes images or audio keeps its language model's config.
pub(crate) const TEXT_CONFIG: &str = "text_config";

/// Where the weights come from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum LoadFormat {
    /// Whatever the checkpoint has.
    #[default]
    Auto,
    /// `model.safetensors`, or the shards that `model.safetensors.index.json` lists.
    Safetensors,
    /// `pytorch_model.bin`, or the shards that `pytorch_model.bin.index.json` lists.
    Pt,
    /// Random values made on the device. Only `config.json` is needed.
    Dummy,
    /// A GGUF file, even if the folder has other weights.
    Gguf,
}

/// How to find a checkpoint.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct CheckpointOptions {
    /// A branch, tag or commit on the hub; `main` by default.
    pub revision: Option<String>,
    /// The hub cache to use in place of the one that `HF_HUB_CACHE` or `HF_HOME` names.
    pub download_dir: Option<PathBuf>,
    /// Where the weights come from.
    pub load_format: LoadFormat,
    /// Shows downloads on standard error.
    pub progress: bool,
    /// Keys that replace those of `config.json`, and of its `text_config` if it has one.
    pub config_overrides: Map<String, Value>,
    /// Where the default sampling settings come from.
    pub generation_source: GenerationSource,
    /// Sampling settings that replace those, under the names that `generation_config.json` uses.
    pub generation_overrides: Map<String, Value>,
}
