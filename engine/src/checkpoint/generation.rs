//! `generation_config.json`: how the model's makers mean it to be sampled.

use std::path::{Path, PathBuf};

use everyarch_backend_api::{ErrorKind, Result, TokenId};
use serde::Deserialize;

use super::json::JsonFile;
use super::source::GENERATION_CONFIG;
use super::{CheckpointOptions, MAX_POSITIONS, TEXT_CONFIG};
use crate::Request;

const OVERRIDES: &str = "--override-generation-config";
const SETTINGS: [&str; 8] = [
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
    "max_new_tokens",
];

/// Where the default sampling settings come from. The model's own end tokens always apply.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum GenerationSource {
    /// The model's own files.
    #[default]
    Model,
    /// Nowhere: they are those of [`Request::new`].
    Neutral,
    /// The `generation_config.json` of another folder.
    Folder(PathBuf),
}

/// A model's end tokens, and the sampling settings that it suggests.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct GenerationDefaults {
    /// The tokens that end an answer: `eos_token_id` of `generation_config.json` and of `config.json`,
    /// and the tokenizer's `eos_token`.
    pub end_tokens: Vec<TokenId>,
    /// See [`Request::temperature`].
    pub temperature: Option<f32>,
    /// See [`Request::top_k`].
    pub top_k: Option<u32>,
    /// See [`Request::top_p`].
    pub top_p: Option<f32>,
    /// See [`Request::min_p`].
    pub min_p: Option<f32>,
    /// See [`Request::repetition_penalty`].
    pub repetition_penalty: Option<f32>,
    /// See [`Request::presence_penalty`].
    pub presence_penalty: Option<f32>,
    /// See [`Request::frequency_penalty`].
    pub frequency_penalty: Option<f32>,
    /// A default for [`Request::max_tokens`]. [`Self::request`] leaves it out, since it may not fit
    /// the context.
    pub max_new_tokens: Option<usize>,
    /// A cap on every reply. As in vLLM, it is a `max_new_tokens` that did not come from the model.
    pub token_limit: Option<usize>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a token id or a list of them")]
enum Ids {
    One(i64),
    Many(Vec<i64>),
}

impl GenerationDefaults {
    /// A request with the model's suggested sampling settings.
    pub fn request(&self, prompt: Vec<TokenId>) -> Request {
        let plain = Request::new(prompt);
        Request {
            temperature: self.temperature.unwrap_or(plain.temperature),
            top_k: self.top_k.unwrap_or(plain.top_k),
            top_p: self.top_p.unwrap_or(plain.top_p),
            min_p: self.min_p.unwrap_or(plain.min_p),
            repetition_penalty: self.repetition_penalty.unwrap_or(plain.repetition_penalty),
            presence_penalty: self.presence_penalty.unwrap_or(plain.presence_penalty),
            frequency_penalty: self.frequency_penalty.unwrap_or(plain.frequency_penalty),
            ..plain
        }
    }

    /// Reads the folder's file, or `config` if there is none, as transformers does, and applies `options`.
    pub(crate) fn read(
        folder: &Path,
        config: &JsonFile,
        vocabulary: usize,
        options: &CheckpointOptions,
    ) -> Result<Self> {
        let path = folder.join(GENERATION_CONFIG);
        let own = path.exists().then(|| JsonFile::read(&path)).transpose()?;
        let own = own.as_ref().unwrap_or(config);

        let mut this = Self::default();
        this.take_end_tokens(own, vocabulary)?;
        for config in [config].into_iter().chain(&config.object(TEXT_CONFIG)?) {
            this.take_end_tokens(config, vocabulary)?;
        }
        match &options.generation_source {
            GenerationSource::Model => this.take_settings(own)?,
            GenerationSource::Neutral => {}
            GenerationSource::Folder(other) => {
                let file = JsonFile::read(&other.join(GENERATION_CONFIG))?;
                this.take_end_tokens(&file, vocabulary)?;
                this.take_settings(&file)?;
                this.token_limit = this.max_new_tokens;
            }
        }
        let overrides = JsonFile::given(OVERRIDES, options.generation_overrides.clone());
        if let Some(key) = options.generation_overrides.keys().find(|key| !SETTINGS.contains(&key.as_str())) {
            let error = overrides.error(ErrorKind::Unsupported, format_args!("{key} cannot be set"));
            return Err(error.help(format!("give any of {}", SETTINGS.join(", "))));
        }
        this.take_settings(&overrides)?;
        if overrides.has("max_new_tokens") {
            this.token_limit = Some(overrides.size("max_new_tokens", None, MAX_POSITIONS)?);
        }
        Ok(this)
    }

    fn take_end_tokens(&mut self, file: &JsonFile, vocabulary: usize) -> Result<()> {
        let ids = match file.get("eos_token_id")? {
            Some(Ids::One(id)) => vec![id],
            Some(Ids::Many(ids)) => ids,
            None => Vec::new(),
        };
        // An id outside the vocabulary, such as -1 for "none", can never be drawn.
        self.add_end_tokens(ids.into_iter().filter_map(|id| TokenId::try_from(id).ok()), vocabulary);
        Ok(())
    }

    pub(crate) fn add_end_tokens(&mut self, ids: impl IntoIterator<Item = TokenId>, vocabulary: usize) {
        self.end_tokens.extend(ids.into_iter().filter(|&id| (id as usize) < vocabulary));
        self.end_tokens.sort_unstable();
        self.end_tokens.dedup();
    }

    /// Replaces the settings that `file` has.
    fn take_settings(&mut self, file: &JsonFile) -> Result<()> {
        let take = |setting: &mut Option<f32>, key, wanted, holds: fn(f32) -> bool| {
            match file.get(key)? {
                Some(value) if !holds(value) => return Err(file.invalid(key, wanted)),
                value => *setting = value.or(*setting),
            }
            Ok(())
        };
        let is_penalty = |value| (-2.0..=2.0).contains(&value);
        take(&mut self.temperature, "temperature", "0 or more", |value| value >= 0.0 && value.is_finite())?;
        take(&mut self.top_p, "top_p", "above 0 and at most 1", |value| value > 0.0 && value <= 1.0)?;
        take(&mut self.min_p, "min_p", "from 0 to 1", |value| (0.0..=1.0).contains(&value))?;
        take(&mut self.repetition_penalty, "repetition_penalty", "above 0", |value| {
            value > 0.0 && value.is_finite()
        })?;
        take(&mut self.presence_penalty, "presence_penalty", "from -2 to 2", is_penalty)?;
        take(&mut self.frequency_penalty, "frequency_penalty", "from -2 to 2", is_penalty)?;
        self.top_k = file.get::<i64>("top_k")?.map(|k| k.try_into().unwrap_or(0)).or(self.top_k);
        self.max_new_tokens = file.get("max_new_tokens")?.or(self.max_new_tokens);
        Ok(())
    }
}
