//! A model's files, together with the family that can run them.

use std::path::{Path, PathBuf};

use everyarch_backend_api::{Backend, DType, Encoding, Error, ErrorKind, Program, Result, TokenId};
use serde_json::Value;

use super::config::Config;
use super::{Model, ModelConfig, Placement};
use crate::checkpoint::gguf::{self, Gguf};
use crate::checkpoint::{self, Expected, JsonFile, Settings, Source, Stored, StoredWeights};
use crate::text::{self, Tokenizer};
use crate::{CheckpointOptions, EngineOptions, GenerationDefaults, LoadFormat, Quantization};

/// A model whose config has been read and can be run. Its weights are fetched and read by
/// [`Engine::start`](crate::Engine::start).
#[derive(Debug)]
pub struct Checkpoint {
    name: String,
    source: Source,
    load_format: LoadFormat,
    /// All of `config.json`, with any overrides.
    json: JsonFile,
    config: Config,
    packed: Option<Settings>,
    generation: GenerationDefaults,
    tokenizer: Option<Tokenizer>,
    /// Of a GGUF model, whose headers list them.
    tensors: Option<Stored>,
    options: CheckpointOptions,
}

impl Checkpoint {
    /// Opens a folder or a GGUF file, or else a hub name such as `HuggingFaceTB/SmolLM2-360M-Instruct`. An ending
    /// such as `:Q4_K_M` chooses among the GGUF files of a folder or a hub name. It blocks while it downloads the
    /// small files of a model that is not cached.
    pub fn open(model: &str, options: &CheckpointOptions) -> Result<Self> {
        let source = Source::open(model, options)?;
        let mut this = Self::new(model, source.config()?, source, Some(options.load_format), options)?;
        // The engine runs without a tokenizer. Whoever opens a damaged one is told what is wrong with it.
        this.tokenizer = Tokenizer::open(this.folder()).unwrap_or_default();
        if let Some(token) = this.tokenizer.as_ref().and_then(Tokenizer::end_token) {
            this.end_replies_at(token);
        }
        Ok(this)
    }

    /// Opens a model for its shape alone, with [`LoadFormat::Dummy`]. Besides what [`Self::open`] takes,
    /// `model` may be a config file of any name. No tokenizer is fetched.
    pub fn open_config(model: &str, options: &CheckpointOptions) -> Result<Self> {
        if Path::new(model).is_file() && !gguf::is_file(model.as_ref()) {
            return Self::new(model, JsonFile::read(model.as_ref())?, Source::empty(), None, options);
        }
        let source = Source::open(model, options)?;
        Self::new(model, source.config()?, source, None, options)
    }

    /// A model with no files, and [`LoadFormat::Dummy`]. `config` is what its `config.json` would hold.
    pub fn from_config(name: &str, config: &Value, options: &CheckpointOptions) -> Result<Self> {
        let json = JsonFile::given(name, config.as_object().cloned().unwrap_or_default());
        Self::new(name, json, Source::empty(), None, options)
    }

    /// With no `load_format`, only the model's shape is wanted: no weights, and no tokenizer.
    fn new(
        name: &str,
        mut json: JsonFile,
        source: Source,
        load_format: Option<LoadFormat>,
        options: &CheckpointOptions,
    ) -> Result<Self> {
        json.apply_overrides(&options.config_overrides);
        // First, so that a model that cannot be run costs no other download.
        let config = Config::read(&json)?;
        match load_format {
            Some(format) => source.fetch_small_files(format)?,
            None => source.fetch_settings()?,
        }
        let packed = Settings::read(&json, source.folder())?;
        let generation = GenerationDefaults::read(source.folder(), &json, config.shape.vocab_size, options)?;
        let load_format = load_format.unwrap_or(LoadFormat::Dummy);
        let may_skip = !options.config_overrides.is_empty();
        let tensors = source
            .gguf()
            .map(|gguf| gguf.stored(&config, &config.plain_model()?.recipes, may_skip))
            .transpose()?;
        let (name, options) = (name.into(), options.clone());
        Ok(Self {
            name,
            source,
            load_format,
            json,
            config,
            packed,
            generation,
            tokenizer: None,
            tensors,
            options,
        })
    }

    /// The local folder of a tokenizer that is kept apart from its model: `name` itself, or else the hub
    /// cache's folder for that name, into which only the tokenizer's files are fetched. For GGUF it is a file.
    pub fn tokenizer_folder(name: &str, options: &CheckpointOptions) -> Result<PathBuf> {
        checkpoint::tokenizer_folder(name, options)
    }

    /// The name or path, as it was given.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The local folder that holds `config.json`, and whichever of `tokenizer.json`,
    /// `tokenizer_config.json`, `special_tokens_map.json` and `chat_template.jinja` the model has. For GGUF it is
    /// the file that holds all of these, which [`Tokenizer`] and [`ChatTemplate`](text::ChatTemplate) take alike.
    pub fn folder(&self) -> &Path {
        self.source.folder()
    }

    /// The model's tokenizer, as [`Tokenizer::open`] gives it for [`Self::folder`], without reading it again.
    pub fn tokenizer(&self) -> std::result::Result<Option<Tokenizer>, text::Error> {
        if self.tokenizer.is_some() { Ok(self.tokenizer.clone()) } else { Tokenizer::open(self.folder()) }
    }

    /// Where the weights come from.
    pub fn load_format(&self) -> LoadFormat {
        self.load_format
    }

    /// The model's shape.
    pub fn config(&self) -> &ModelConfig {
        &self.config.shape
    }

    /// The model's end tokens and default sampling settings.
    pub fn generation(&self) -> &GenerationDefaults {
        &self.generation
    }

    /// Adds to the model's end tokens, for a tokenizer that is kept apart from it.
    pub fn end_replies_at(&mut self, token: TokenId) {
        self.generation.add_end_tokens([token], self.config.shape.vocab_size);
    }

    /// The format to run in on `backend`: `wanted`, or an error if the device lacks it. By default it
    /// is the checkpoint's own 16-bit format if the device has that in full, and else the other one.
    /// An f32 checkpoint runs in bf16 if it can.
    pub fn dtype(&self, wanted: Option<DType>, backend: &dyn Backend) -> Result<DType> {
        let device = backend.info();
        let choices = match (wanted, self.config.shape.dtype) {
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
        let shards = self.expected_shards(self.placement(dtype, ranks, options)?)?;
        Ok(shards.into_iter().map(|shard| shard.program).collect())
    }

    /// The checkpoint's own, if it is quantised.
    pub fn quantization(&self) -> Option<Quantization> {
        let gguf = self.source.gguf().and_then(Gguf::quantised_types).map(|_| Quantization::Gguf);
        gguf.or(self.packed.as_ref().map(Settings::quantization))
    }

    /// In words, how `program`'s matrices are quantised. A settings file alone does not make them so.
    pub(crate) fn describe(&self, placement: Placement, program: &Program) -> Option<String> {
        if placement.w8a8 {
            return Some(Quantization::W8A8.to_string());
        }
        program.weights().filter_map(|(_, weight)| weight.encoding()).find(|&own| own != Encoding::Dense)?;
        let rounded = placement.rounding.map(|rounding| rounding.to_string());
        rounded.or_else(|| self.own_format())
    }

    /// In words, how the files say that they are quantised.
    fn own_format(&self) -> Option<String> {
        self.source.gguf().and_then(Gguf::quantised_types).or(self.packed.as_ref().map(Settings::to_string))
    }

    pub(crate) fn placement(&self, dtype: DType, ranks: usize, options: &EngineOptions) -> Result<Placement> {
        let rounding =
            options.quantization.and_then(Quantization::rounding).filter(|_| self.quantization().is_none());
        let w8a8 = options.quantization == Some(Quantization::W8A8);
        if let Some(wanted) = options.quantization.filter(|_| !w8a8) {
            let refuse = |is: &dyn std::fmt::Display| {
                Error::new(
                    ErrorKind::Invalid,
                    format!("--quantization is {wanted}, but {} is {is}", self.name),
                )
            };
            match self.own_format() {
                _ if wanted == Quantization::Gguf && self.source.gguf().is_some() => {}
                Some(own) if self.quantization() != Some(wanted) => {
                    return Err(
                        refuse(&own).help("leave --quantization out, and the checkpoint's own is used")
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
        let rounds_tables = options.quantization.is_some_and(Quantization::rounds_tables);
        Ok(Placement { dtype, ranks, rounding, w8a8, rounds_tables, kv_format: options.kv_format })
    }

    fn expected(&self) -> Expected<'_> {
        Expected { settings: self.packed.as_ref(), tied: self.config.shape.tie_word_embeddings }
    }

    /// Each rank's part of the model, as far as the config or a GGUF header tells.
    pub(crate) fn expected_shards(&self, placement: Placement) -> Result<Vec<Model>> {
        match &self.tensors {
            Some(tensors) => super::build(&self.config, tensors, placement),
            None => super::build(&self.config, &self.expected(), placement),
        }
    }

    /// Each rank's part of the model and its weights, after fetching their files and checking every shape.
    pub(crate) fn stored_shards(&self, placement: Placement) -> Result<(Vec<Model>, Vec<StoredWeights>)> {
        if let Some(source) = self.source.fetch_gguf()? {
            // The config is read again, since RoPE's factors are among the tensors.
            let whole =
                Self::new(&self.name, source.config()?, source, Some(self.load_format), &self.options)?;
            return whole.stored_shards(placement);
        }
        let stored = match &self.tensors {
            Some(tensors) => tensors,
            None => &Stored::open(&self.name, &self.source, self.load_format, &self.json, self.expected())?,
        };
        let shards = super::build(&self.config, stored, placement)?;
        let recipes: Vec<_> = shards.iter().map(|shard| (&shard.program, &shard.recipes[..])).collect();
        let weights = StoredWeights::of(stored, &recipes)?;
        if let Some(widened @ [module, ..]) =
            shards.iter().map(|it| &it.widened[..]).max_by_key(|it| it.len())
        {
            tracing::warn!(
                "{} matrices, such as {module}, are kept in {}, because no encoding holds them with their \
                 neighbours, they are experts with act-order, or the ranks cut their groups too finely",
                widened.len(),
                placement.dtype
            );
        }
        Ok((shards, weights))
    }
}
