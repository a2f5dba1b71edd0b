//! Where a checkpoint's files are: a folder, a folder of the hub cache that is filled on demand, or GGUF files.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use everyarch_backend_api::{Error, ErrorKind, Result};

use super::gguf::{self, Gguf};
use super::hub::{self, Repository};
use super::{CheckpointOptions, JsonFile, LoadFormat, json, shards};

const CONFIG: &str = "config.json";
pub(super) const GENERATION_CONFIG: &str = "generation_config.json";
pub(super) const QUANTIZE_CONFIG: &str = "quantize_config.json";
pub(super) const AWQ_CONFIG: &str = "quant_config.json";
pub(super) const MODEL_OPT_CONFIG: &str = "hf_quant_config.json";
const TOKENIZER: &str = "tokenizer.json";
const SENTENCEPIECE: &str = "tokenizer.model";
const TEKKEN: &str = "tekken.json";
const MERGES: &str = "merges.txt";
const TOKENIZER_CONFIG: &str = "tokenizer_config.json";
/// All that is read apart from the config, the weights and the tokenizer. A model may lack any of them.
const SETTINGS_FILES: [&str; 4] = [GENERATION_CONFIG, QUANTIZE_CONFIG, AWQ_CONFIG, MODEL_OPT_CONFIG];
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

/// A folder that has `config.json`, or a GGUF model.
#[derive(Debug)]
pub(crate) struct Source {
    /// For GGUF, the file that has the metadata.
    folder: PathBuf,
    hub: Option<Repository>,
    gguf: Option<(gguf::Files, Gguf)>,
}

impl Source {
    pub(crate) fn open(model: &str, options: &CheckpointOptions) -> Result<Self> {
        if let Some(files) = gguf_files(model, options)? {
            return Self::of_gguf(files);
        }
        let path = Path::new(model);
        let refuse = |what: &str, help: &str| {
            Err(Error::new(ErrorKind::Weights, format!("{model:?} {what}")).help(help))
        };
        let whole = "give a GGUF file, or the folder that holds the model's config.json and weights";
        if options.load_format == LoadFormat::Gguf {
            refuse("is not a GGUF file", "give one, or a hub name and a type, such as OWNER/NAME:Q4_K_M")
        } else if path.join(CONFIG).exists() && !model.is_empty() {
            Ok(Self::local(path))
        } else if path.is_dir() {
            refuse("has no config.json", whole)
        } else if path.exists() {
            refuse("is a file, but not GGUF", whole)
        } else if is_hub_name(model) {
            let repository = Repository::open(model, CONFIG, options)?;
            Ok(Self { folder: repository.snapshot(), hub: Some(repository), gguf: None })
        } else {
            refuse(
                "is not a folder or a file",
                "check the path, or give a hub name such as HuggingFaceTB/SmolLM2-360M-Instruct",
            )
        }
    }

    fn local(folder: &Path) -> Self {
        Self { folder: folder.into(), hub: None, gguf: None }
    }

    fn of_gguf(files: gguf::Files) -> Result<Self> {
        let gguf = Gguf::open(&files)?;
        Ok(Self { folder: files.first().into(), hub: None, gguf: Some((files, gguf)) })
    }

    /// A source with no files. An empty path would be the working folder.
    pub(crate) fn empty() -> Self {
        Self::local("/dev/null".as_ref())
    }

    pub(crate) fn folder(&self) -> &Path {
        &self.folder
    }

    pub(crate) fn config(&self) -> Result<JsonFile> {
        self.gguf().map_or_else(|| JsonFile::read(&self.folder.join(CONFIG)), |gguf| Ok(gguf.config()))
    }

    pub(crate) fn gguf(&self) -> Option<&Gguf> {
        self.gguf.as_ref().map(|(_, gguf)| gguf)
    }

    /// For a GGUF model of which only headers have been fetched, its whole files.
    pub(crate) fn fetch_gguf(&self) -> Result<Option<Self>> {
        let Some((files, _)) = &self.gguf else { return Ok(None) };
        files.fetch_rest()?.map(Self::of_gguf).transpose()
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

/// A mistyped `models/llama.gguf` has the form of one too.
fn is_hub_name(name: &str) -> bool {
    hub::is_name(name) && !name.ends_with(".gguf")
}

/// The GGUF files that `model` means, if any: a file, `FOLDER:TYPE`, `HUB_NAME:TYPE`, or a folder with no other
/// weights.
fn gguf_files(model: &str, options: &CheckpointOptions) -> Result<Option<gguf::Files>> {
    let path = Path::new(model);
    if path.is_dir() {
        let folder = Source::local(path);
        let Ok(present) = folder.present() else { return Ok(None) };
        let is_wanted = match options.load_format {
            LoadFormat::Auto | LoadFormat::Dummy => {
                !(present.contains(CONFIG) && shards::are_present(&folder))
            }
            other => other == LoadFormat::Gguf,
        };
        let is_meant = is_wanted && gguf::has_model(&present);
        return is_meant.then(|| gguf::Files::in_folder(model, &present, None)).transpose();
    }
    match model.rsplit_once(':').filter(|(_, tag)| !tag.is_empty() && !path.exists()) {
        Some((folder, tag)) if Path::new(folder).is_dir() => {
            gguf::Files::in_folder(folder, &Source::local(folder.as_ref()).present()?, Some(tag)).map(Some)
        }
        Some((name, tag)) if hub::is_name(name) && !tag.starts_with('/') => {
            gguf::Files::on_hub(name, tag, options).map(Some)
        }
        _ => Ok(gguf::is_file(path).then(|| gguf::Files::beside(path))),
    }
}

/// The folder or the GGUF file that holds the tokenizer `name`, which need not have a model beside it.
pub(crate) fn tokenizer_folder(name: &str, options: &CheckpointOptions) -> Result<PathBuf> {
    if has_tokenizer(Path::new(name)) && !name.is_empty() {
        return Ok(name.into());
    } else if let Some(files) = gguf_files(name, options)? {
        return Ok(files.first().into());
    } else if Path::new(name).is_dir() {
        return Ok(name.into());
    } else if Path::new(name).exists() || !is_hub_name(name) {
        return Err(Error::new(ErrorKind::Weights, format!("the tokenizer {name:?} is not a folder")).help(
            "give the folder that holds tokenizer.json or tokenizer.model, a GGUF file or a hub name",
        ));
    }
    let hub = Repository::open(name, TOKENIZER_CONFIG, options)?;
    // The config's `model_type` says which class of tokenizer it is, where nothing else does.
    fetch_with_tokenizer(&hub, &[CONFIG], true)?;
    Ok(hub.snapshot())
}

fn has_tokenizer(folder: &Path) -> bool {
    [TOKENIZER, SENTENCEPIECE, TEKKEN, MERGES].iter().any(|name| folder.join(name).exists())
}

/// Fetches what is missing of `files`, and then of the tokenizer's.
fn fetch_with_tokenizer(hub: &Repository, files: &[&str], has_the_rest: bool) -> Result<()> {
    let looks_whole = has_the_rest && has_tokenizer(&hub.snapshot());
    let older = OLDER_TOKENIZER_FILES.iter().filter(|_| !hub.snapshot().join(TOKENIZER).exists());
    hub.fetch_optional(files.iter().chain(&TOKENIZER_FILES).chain(older).copied(), looks_whole)
}
