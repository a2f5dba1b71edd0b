//! From a folder or a hub name to a config and tensors.

mod config;
mod generation;
mod hub;
mod inventory;
mod json;
mod packed;
mod quantization;
mod reader;
mod rope_config;
mod safetensors_header;
mod shards;
mod source;
mod tensor;
mod torch;

use std::path::{Path, PathBuf};

use everyarch_backend_api::{Backend, DType, Encoding, Error, ErrorKind, Program, Result, TokenId};
use serde_json::{Map, Value};

pub(crate) use self::config::MAX_POSITIONS;
pub use self::config::ModelConfig;
pub use self::generation::{GenerationDefaults, GenerationSource};
use self::inventory::{Stored, Supposed};
pub(crate) use self::json::{JsonFile, parse_object};
use self::quantization::PackedFormat;
pub use self::quantization::Quantization;
pub(crate) use self::reader::StoredWeights;
use self::source::Source;
use crate::EngineOptions;
use crate::model::{self, Layout, Model};
use crate::text::Tokenizer;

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
    /// Top-level keys that replace those of `config.json`.
    pub config_overrides: Map<String, Value>,
    /// Where the default sampling settings come from.
    pub generation_source: GenerationSource,
    /// Sampling settings that replace those, under the names that `generation_config.json` uses.
    pub generation_overrides: Map<String, Value>,
}

/// A model whose config has been read and can be run. Its weights are fetched and read by
/// [`Engine::start`](crate::Engine::start).
#[derive(Debug)]
pub struct Checkpoint {
    name: String,
    source: Source,
    load_format: LoadFormat,
    config: ModelConfig,
    /// The weights' file or index, if `config.json` names it.
    weights_file: Option<String>,
    packed: Option<PackedFormat>,
    generation: GenerationDefaults,
}

impl Checkpoint {
    /// Opens a folder, or else a hub name such as `HuggingFaceTB/SmolLM2-360M-Instruct`. It blocks
    /// while it downloads the small files of a model that is not cached.
    pub fn open(model: &str, options: &CheckpointOptions) -> Result<Self> {
        let source = Source::open(model, options)?;
        let file = JsonFile::read(&source.folder().join(source::CONFIG))?;
        let fetch = |source: &Source| source.fetch_small_files(options.load_format);
        let mut this = Self::assemble(model, source, file, options, fetch)?;
        // The engine runs without a tokenizer. Whoever opens a damaged one is told what is wrong with it.
        if let Ok(Some(token)) = Tokenizer::end_token_in(this.folder()) {
            this.end_replies_at(token);
        }
        Ok(this)
    }

    /// Opens a model for its shape alone, with [`LoadFormat::Dummy`]. Besides a folder, `model` may be a
    /// config file of any name, or a hub name, of which no tokenizer is fetched.
    pub fn open_config(model: &str, options: &CheckpointOptions) -> Result<Self> {
        let (source, path) = if Path::new(model).is_file() {
            (Source::empty(), model.into())
        } else {
            let source = Source::open(model, options)?;
            let path = source.folder().join(source::CONFIG);
            (source, path)
        };
        let this = Self::assemble(model, source, JsonFile::read(&path)?, options, Source::fetch_settings)?;
        Ok(Self { load_format: LoadFormat::Dummy, ..this })
    }

    /// A model with no files, and [`LoadFormat::Dummy`]. `config` is what its `config.json` would hold.
    pub fn from_config(name: &str, config: &Value, options: &CheckpointOptions) -> Result<Self> {
        let file = JsonFile::given(name, config.as_object().cloned().unwrap_or_default());
        let this = Self::assemble(name, Source::empty(), file, options, |_| Ok(()))?;
        Ok(Self { load_format: LoadFormat::Dummy, ..this })
    }

    /// `fetch` brings the other small files, and only for a model that can be run.
    fn assemble(
        name: &str,
        source: Source,
        mut file: JsonFile,
        options: &CheckpointOptions,
        fetch: impl FnOnce(&Source) -> Result<()>,
    ) -> Result<Self> {
        if !options.config_overrides.is_empty() {
            let fields = file.changed_by("--hf-overrides");
            rope_config::make_way(fields, &options.config_overrides);
            fields.extend(options.config_overrides.clone());
        }
        let config = ModelConfig::parse(&file)?;
        fetch(&source)?;
        let packed = PackedFormat::read(&file, source.folder())?;
        let generation = GenerationDefaults::read(source.folder(), &file, config.vocab_size, options)?;
        let (load_format, weights_file) = (options.load_format, shards::named_by(&file)?);
        Ok(Self { name: name.into(), source, load_format, config, weights_file, packed, generation })
    }

    /// The local folder of a tokenizer that is kept apart from its model: `name` itself, or else the hub
    /// cache's folder for that name, into which only the tokenizer's files are fetched.
    pub fn tokenizer_folder(name: &str, options: &CheckpointOptions) -> Result<PathBuf> {
        source::tokenizer_folder(name, options)
    }

    /// The name or path, as it was given.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The local folder that holds `config.json`, and whichever of `tokenizer.json`,
    /// `tokenizer_config.json`, `special_tokens_map.json` and `chat_template.jinja` the model has.
    pub fn folder(&self) -> &Path {
        self.source.folder()
    }

    /// Where the weights come from.
    pub fn load_format(&self) -> LoadFormat {
        self.load_format
    }

    /// The model's shape.
    pub fn config(&self) -> &ModelConfig {
        &self.config
    }

    /// The model's end tokens and default sampling settings.
    pub fn generation(&self) -> &GenerationDefaults {
        &self.generation
    }

    /// Adds to the model's end tokens, for a tokenizer that is kept apart from it.
    pub fn end_replies_at(&mut self, token: TokenId) {
        self.generation.add_end_tokens([token], self.config.vocab_size);
    }

    /// The format to run in on `backend`: `wanted`, or an error if the device lacks it. By default it
    /// is the checkpoint's own 16-bit format if the device has that in full, and else the other one.
    /// An f32 checkpoint runs in bf16 if it can.
    pub fn dtype(&self, wanted: Option<DType>, backend: &dyn Backend) -> Result<DType> {
        let device = backend.info();
        let choices = match (wanted, self.config.dtype) {
            (Some(wanted), _) => vec![wanted],
            (None, Some(DType::F16)) if !device.capabilities.flushes_f16 => {
                vec![DType::F16, DType::BF16, DType::F32]
            }
            (None, _) => vec![DType::BF16, DType::F16, DType::F32],
        };
        choices.iter().copied().find(|dtype| device.dtypes.contains(dtype)).ok_or_else(|| {
            let offered: Vec<_> = device.dtypes.iter().map(|dtype| format!("--dtype {dtype}")).collect();
            Error::new(ErrorKind::Unsupported, format!("{} cannot run {}", device.name, choices[0]))
                .help(format!("leave --dtype out, or use {}", offered.join(" or ")))
        })
    }

    /// The programs that an engine with these options would give `ranks` devices, for callers that drive
    /// a backend themselves. They follow from the config alone, as for [`LoadFormat::Dummy`].
    pub fn programs(&self, dtype: DType, ranks: usize, options: &EngineOptions) -> Result<Vec<Program>> {
        let shards = self.supposed_shards(self.layout(dtype, ranks, options)?)?;
        Ok(shards.into_iter().map(|shard| shard.program).collect())
    }

    /// [`Gptq`](Quantization::Gptq) or [`Awq`](Quantization::Awq), if the checkpoint is quantised.
    pub fn quantization(&self) -> Option<Quantization> {
        self.packed.as_ref().map(PackedFormat::quantization)
    }

    /// In words, how `program`'s matrices are quantised. A settings file alone does not make them so.
    pub(crate) fn describe(&self, layout: Layout, program: &Program) -> Option<String> {
        program.weights().find(|(_, weight)| matches!(weight.encoding(), Some(Encoding::Integer(_))))?;
        let rounded = layout.rounding.map(|packing| format!("int{} g{}", packing.bits, packing.group));
        rounded.or_else(|| self.packed.as_ref().map(PackedFormat::to_string))
    }

    pub(crate) fn layout(&self, dtype: DType, ranks: usize, options: &EngineOptions) -> Result<Layout> {
        let rounding = options.quantization.and_then(Quantization::rounding);
        if let Some(wanted) = options.quantization {
            let refuse = |is: &dyn std::fmt::Display| {
                Error::new(
                    ErrorKind::Invalid,
                    format!("--quantization is {wanted}, but {} is {is}", self.name),
                )
            };
            match &self.packed {
                Some(own) if own.quantization() != wanted => {
                    return Err(
                        refuse(own).help("leave --quantization out, and the checkpoint's own is used")
                    );
                }
                None if rounding.is_none() => {
                    return Err(refuse(&"not quantised").help(
                        "leave --quantization out, or round it at load with --quantization int8 or int4",
                    ));
                }
                _ => {}
            }
        }
        Ok(Layout { dtype, ranks, rounding, kv_format: options.kv_format })
    }

    fn supposed(&self) -> Supposed<'_> {
        Supposed { format: self.packed.as_ref(), tied: self.config.tie_word_embeddings }
    }

    /// Each rank's part of the model, as far as the config tells.
    pub(crate) fn supposed_shards(&self, layout: Layout) -> Result<Vec<Model>> {
        model::build(&self.config, &self.supposed(), layout)
    }

    /// Each rank's part of the model and its weights, after fetching their files and checking every shape.
    pub(crate) fn stored_shards(&self, layout: Layout) -> Result<(Vec<Model>, Vec<StoredWeights>)> {
        let tensors = shards::open(&self.source, self.load_format, self.weights_file.as_deref())?;
        let stored = Stored::new(&self.name, tensors, self.supposed())?;
        let shards = model::build(&self.config, &stored, layout)?;
        if let Some(module) = shards[0].widened.first() {
            tracing::warn!(
                "{} matrices, such as {module}, are kept in {}, because their neighbours are packed \
                 differently or the ranks cut their groups too finely",
                shards[0].widened.len(),
                layout.dtype
            );
        }
        let weights = StoredWeights::of(&stored, &shards)?;
        Ok((shards, weights))
    }
}
