//! From a folder or a hub name to a config, tensors and the tokenizer's files. It knows no model.

mod exclusions;
mod generation;
mod grouping;
mod hub;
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
mod shards;
mod source;
mod tensor;
mod torch;
mod view;

use std::path::{Path, PathBuf};

use everyarch_backend_api::Result;
use serde_json::{Map, Value};

pub use self::generation::{GenerationDefaults, GenerationSource};
pub(crate) use self::grouping::Grouping;
pub(crate) use self::inventory::{Expected, Inventory, Stored};
pub(crate) use self::json::{JsonFile, parse_object};
pub(crate) use self::picks::Picks;
pub(crate) use self::quantization::PackedFormat;
pub use self::quantization::Quantization;
pub(crate) use self::reader::StoredWeights;
pub(crate) use self::recipe::{Fused, Part, Recipe, Role};
use self::source::Source;
pub(crate) use self::source::tokenizer_folder;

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

/// A model's files, of which only the config has been read.
#[derive(Debug)]
pub(crate) struct ModelFiles {
    /// The name or path, as it was given.
    pub(crate) name: String,
    source: Source,
    pub(crate) load_format: LoadFormat,
    /// With any overrides.
    pub(crate) config: JsonFile,
    needs_tokenizer: bool,
}

impl ModelFiles {
    /// A folder, or else a hub name.
    pub(crate) fn open(model: &str, options: &CheckpointOptions) -> Result<Self> {
        let source = Source::open(model, options)?;
        let config = JsonFile::read(&source.folder().join(source::CONFIG))?;
        let this = Self::without_weights(model, source, config, options);
        Ok(Self { load_format: options.load_format, needs_tokenizer: true, ..this })
    }

    /// The same or a config file, with no weights and no tokenizer.
    pub(crate) fn open_config(model: &str, options: &CheckpointOptions) -> Result<Self> {
        if Path::new(model).is_file() {
            return Ok(Self::without_weights(
                model,
                Source::empty(),
                JsonFile::read(model.as_ref())?,
                options,
            ));
        }
        Ok(Self { load_format: LoadFormat::Dummy, needs_tokenizer: false, ..Self::open(model, options)? })
    }

    /// Nothing but what `config.json` would hold.
    pub(crate) fn from_config(name: &str, config: &Value, options: &CheckpointOptions) -> Self {
        let config = JsonFile::given(name, config.as_object().cloned().unwrap_or_default());
        Self::without_weights(name, Source::empty(), config, options)
    }

    fn without_weights(
        name: &str,
        source: Source,
        mut config: JsonFile,
        options: &CheckpointOptions,
    ) -> Self {
        if !options.config_overrides.is_empty() {
            overrides::apply(config.changed_by("--hf-overrides"), options.config_overrides.clone());
        }
        Self { name: name.into(), source, load_format: LoadFormat::Dummy, config, needs_tokenizer: false }
    }

    pub(crate) fn folder(&self) -> &Path {
        self.source.folder()
    }

    /// Brings all but the weights into the folder.
    pub(crate) fn fetch_small_files(&self) -> Result<()> {
        match self.needs_tokenizer {
            true => self.source.fetch_small_files(self.load_format),
            false => self.source.fetch_settings(),
        }
    }

    /// Fetches the weights, and reads their headers.
    pub(crate) fn tensors(&self, expected: Expected<'_>) -> Result<Stored> {
        let named = shards::named_by(&self.config)?;
        Stored::new(&self.name, shards::open(&self.source, self.load_format, named.as_deref())?, expected)
    }
}
