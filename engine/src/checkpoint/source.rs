//! Where a checkpoint's files are: a folder, or a folder of the hub cache that is filled on demand.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use everyarch_backend_api::{Error, ErrorKind, Result};

use super::hub::{self, Repository};
use super::{CheckpointOptions, JsonFile, LoadFormat, json, shards};

const CONFIG: &str = "config.json";
pub(super) const GENERATION_CONFIG: &str = "generation_config.json";
pub(super) const QUANTIZE_CONFIG: &str = "quantize_config.json";
pub(super) const AWQ_CONFIG: &str = "quant_config.json";
const TOKENIZER: &str = "tokenizer.json";
const SENTENCEPIECE: &str = "tokenizer.model";
const TEKKEN: &str = "tekken.json";
const MERGES: &str = "merges.txt";
const TOKENIZER_CONFIG: &str = "tokenizer_config.json";
/// All that is read apart from the config, the weights and the tokenizer. A model may lack any of them.
const SETTINGS_FILES: [&str; 3] = [GENERATION_CONFIG, QUANTIZE_CONFIG, AWQ_CONFIG];
/// The vocabulary comes last here and below, so a download that was cut short leaves no tokenizer that loads.
const TOKENIZER_FILES: [&str; 8] = [
    TOKENIZER_CONFIG,
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "additional_chat_templates/tool_use.jinja",
    "chat_template.json",
    "processor_config.json",
    TOKENIZER,
];
/// Read only by a model that lacks [`TOKENIZER`].
const OLDER_TOKENIZER_FILES: [&str; 4] = [SENTENCEPIECE, TEKKEN, "vocab.json", MERGES];

/// A folder that has `config.json`.
#[derive(Debug)]
pub(crate) struct Source {
    folder: PathBuf,
    hub: Option<Repository>,
}

impl Source {
    pub(crate) fn open(model: &str, options: &CheckpointOptions) -> Result<Self> {
        let path = Path::new(model);
        let refuse = |what: &str, help: &str| {
            Err(Error::new(ErrorKind::Weights, format!("{model:?} {what}")).help(help))
        };
        if path.join(CONFIG).exists() && !model.is_empty() {
            Ok(Self { folder: path.into(), hub: None })
        } else if path.is_dir() {
            refuse("has no config.json", "give the folder that holds the model's config.json and weights")
        } else if path.exists() {
            refuse("is a file", "give the folder that holds the model's config.json and weights")
        } else if hub::is_name(model) {
            let repository = Repository::open(model, CONFIG, options)?;
            Ok(Self { folder: repository.snapshot(), hub: Some(repository) })
        } else {
            refuse(
                "is not a folder",
                "check the path, or give a hub name such as HuggingFaceTB/SmolLM2-360M-Instruct",
            )
        }
    }

    /// A source with no files. An empty path would be the working folder.
    pub(crate) fn empty() -> Self {
        Self { folder: "/dev/null".into(), hub: None }
    }

    pub(crate) fn folder(&self) -> &Path {
        &self.folder
    }

    pub(crate) fn config(&self) -> Result<JsonFile> {
        JsonFile::read(&self.folder.join(CONFIG))
    }

    /// A file's path, downloading it if need be, or `None` if the model has no such file.
    pub(super) fn file(&self, name: &str) -> Result<Option<PathBuf>> {
        let path = self.folder.join(name);
        if let Some(hub) = &self.hub {
            hub.fetch(name)?;
        }
        Ok(path.exists().then_some(path))
    }

    /// The names in the folder now.
    pub(super) fn present(&self) -> Result<BTreeSet<String>> {
        let entries = self.folder.read_dir().map_err(|error| json::unreadable(&self.folder, &error))?;
        Ok(entries.flatten().filter_map(|entry| entry.file_name().into_string().ok()).collect())
    }

    /// The names of the model's files on the hub. A user's own folder has none there.
    pub(super) fn published(&self) -> Result<BTreeSet<String>> {
        self.hub.as_ref().map_or_else(|| Ok(BTreeSet::new()), Repository::list)
    }

    /// Brings the tokenizer and the other small files into the folder.
    pub(crate) fn fetch_small_files(&self, load_format: LoadFormat) -> Result<()> {
        let Some(hub) = &self.hub else { return Ok(()) };
        // Weights are fetched last.
        match fetch_with_tokenizer(hub, &SETTINGS_FILES, shards::are_present(self)) {
            Err(error) if load_format == LoadFormat::Dummy => {
                tracing::warn!("going on with the files that are cached: {}", error.message);
                Ok(())
            }
            outcome => outcome,
        }
    }

    /// Brings the small files into the folder, but for the tokenizer's.
    pub(crate) fn fetch_settings(&self) -> Result<()> {
        self.hub.as_ref().map_or(Ok(()), |hub| hub.fetch_optional(SETTINGS_FILES, shards::are_present(self)))
    }

    /// Whether the folder is the user's own, rather than the hub cache's.
    pub(super) fn is_local(&self) -> bool {
        self.hub.is_none()
    }
}

/// The folder that holds the files of the tokenizer `name`, which need not have a model beside it.
pub(crate) fn tokenizer_folder(name: &str, options: &CheckpointOptions) -> Result<PathBuf> {
    if Path::new(name).is_dir() {
        return Ok(name.into());
    }
    if Path::new(name).exists() || !hub::is_name(name) {
        return Err(Error::new(ErrorKind::Weights, format!("the tokenizer {name:?} is not a folder"))
            .help("give the folder that holds tokenizer.json or tokenizer.model, or a hub name"));
    }
    let hub = Repository::open(name, TOKENIZER_CONFIG, options)?;
    // The config's `model_type` says which class of tokenizer it is, where nothing else does.
    fetch_with_tokenizer(&hub, &[CONFIG], true)?;
    Ok(hub.snapshot())
}

/// Fetches what is missing of `files`, and then of the tokenizer's.
fn fetch_with_tokenizer(hub: &Repository, files: &[&str], has_the_rest: bool) -> Result<()> {
    let has = |name: &str| hub.snapshot().join(name).exists();
    let looks_whole = has_the_rest && [TOKENIZER, SENTENCEPIECE, TEKKEN, MERGES].into_iter().any(has);
    let older = OLDER_TOKENIZER_FILES.iter().filter(|_| !has(TOKENIZER));
    hub.fetch_optional(files.iter().chain(&TOKENIZER_FILES).chain(older).copied(), looks_whole)
}
