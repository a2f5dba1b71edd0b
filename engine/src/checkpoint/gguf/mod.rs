//! A model in llama.cpp's format, presented as the config and the tensors that transformers would have.

mod config;
mod families;
mod files;
mod header;
mod listing;
mod names;
mod tensors;
#[cfg(test)]
mod tests;
mod types;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use everyarch_backend_api::{Error, ErrorKind, Result};
use serde_json::{Map, Value};

use self::families::Architecture;
pub(super) use self::files::has_model;
pub(crate) use self::files::is_file;
pub(crate) use self::header::{Header, Vocabulary, quoted};
use self::listing::Listing;
use super::hub::Repository;
use super::json::{damaged, unreadable};
use super::shards::Shard;
use super::{CheckpointOptions, JsonFile, Recipe, Stored};

/// A model's file, or the parts of its split one.
#[derive(Debug)]
pub(crate) struct Files {
    /// In order.
    paths: Vec<PathBuf>,
    /// Where only headers have been fetched: the files' repository, and their names there.
    remote: Option<(Repository, Vec<String>)>,
}

impl Files {
    /// All the parts of the model that has this file.
    pub(super) fn beside(path: &Path) -> Self {
        let paths = match path.file_name().and_then(|name| name.to_str()) {
            Some(name) => files::parts(name).iter().map(|part| path.with_file_name(part)).collect(),
            None => vec![path.into()],
        };
        Self { paths, remote: None }
    }

    /// The model that `tag` names among a folder's files, or with no tag its only one.
    pub(super) fn in_folder(folder: &str, present: &BTreeSet<String>, tag: Option<&str>) -> Result<Self> {
        Ok(Self::beside(&Path::new(folder).join(files::choose(folder, present, tag)?)))
    }

    /// The same on the hub. Of files that are not cached, only the headers are fetched.
    pub(super) fn on_hub(name: &str, tag: &str, options: &CheckpointOptions) -> Result<Self> {
        let is_among = |cached: &BTreeSet<String>| files::tagged(cached, tag).len() == 1;
        let choose = |all: &BTreeSet<String>| files::choose(name, all, Some(tag)).map(str::to_owned);
        let (hub, file) = Repository::open_one_of(name, is_among, choose, options)?;
        let names = files::parts(&file);
        if names.iter().all(|name| hub.snapshot().join(name).exists()) {
            return Self::download(&hub, &names);
        }
        let paths = names.iter().map(|name| hub.fetch_start(name, |file| drop(Header::read(file))));
        Ok(Self { paths: paths.collect::<Result<_>>()?, remote: Some((hub, names)) })
    }

    fn download(hub: &Repository, names: &[String]) -> Result<Self> {
        let paths = names.iter().map(|name| hub.fetch(name).map(|()| hub.snapshot().join(name)));
        Ok(Self { paths: paths.collect::<Result<_>>()?, remote: None })
    }

    /// The whole files, if these are only their headers.
    pub(super) fn fetch_rest(&self) -> Result<Option<Self>> {
        let Some((hub, names)) = &self.remote else { return Ok(None) };
        let whole = Self::download(hub, names)?;
        // Only whole files have a hash, and the tokenizer has been read from a header.
        for (start, path) in self.paths.iter().zip(&whole.paths) {
            let bytes = std::fs::read(start).map_err(|error| unreadable(start, &error))?;
            let mut own = vec![0; bytes.len()];
            if Shard::open(path)?.read(0, &mut own).is_err() || own != bytes {
                return Err(Error::new(ErrorKind::Weights, format!("{} arrived damaged", start.display()))
                    .help("start again: the whole file is now cached, and matches its hash"));
            }
        }
        Ok(Some(whole))
    }

    /// The part that has the metadata.
    pub(super) fn first(&self) -> &Path {
        &self.paths[0]
    }

    /// The header of a part, which must agree with its name.
    fn header(&self, index: usize) -> Result<Header> {
        let (path, count) = (&self.paths[index], self.paths.len());
        if !path.exists() {
            let message = format!("{} is missing: it is part {} of {count}", path.display(), index + 1);
            return Err(Error::new(ErrorKind::Weights, message).help("download every part into one folder"));
        }
        let header = Header::open(path).map_err(|fault| damaged(path, fault))?;
        let number = |key| header.fields.get(key).and_then(Value::as_u64).unwrap_or(0);
        let (own, of) = (number("split.no"), number("split.count").max(1));
        if (own, of) != (index as u64, count as u64) {
            let (path, own) = (path.display(), own.saturating_add(1));
            let message =
                format!("{path} is part {own} of {of}, but is named as part {} of {count}", index + 1);
            return Err(Error::new(ErrorKind::Weights, message)
                .help("keep the parts in one folder, under their names such as model-00001-of-00003.gguf"));
        }
        Ok(header)
    }
}

/// What the headers of a model's files say.
#[derive(Debug)]
pub(crate) struct Gguf {
    /// Of the first file.
    path: PathBuf,
    architecture: &'static Architecture,
    /// The layers, and any of a draft head.
    blocks: u64,
    config: Map<String, Value>,
    tensors: Listing,
}

impl Gguf {
    pub(super) fn open(files: &Files) -> Result<Self> {
        let (path, first, is_whole) = (files.first(), files.header(0)?, files.remote.is_none());
        let origin = path.display().to_string();
        let metadata = JsonFile::given(&origin, first.fields.clone());
        let architecture = Architecture::of(&metadata)?;

        let mut tensors = Listing::default();
        tensors.add(path, &first, is_whole)?;
        for (index, path) in files.paths.iter().enumerate().skip(1) {
            tensors.add(path, &files.header(index)?, is_whole)?;
        }
        let config = config::translate(architecture, &origin, &first, &tensors, is_whole)?;
        let blocks = metadata.require::<f64>(&format!("{}.block_count", architecture.name))? as u64;
        Ok(Self { path: path.into(), architecture, blocks, config, tensors })
    }

    /// In words, its types that are not floats, if any.
    pub(crate) fn quantised_types(&self) -> Option<String> {
        let names =
            Vec::from_iter(self.tensors.types().filter(|kind| kind.columns > 1).map(|kind| kind.name));
        (!names.is_empty()).then(|| format!("GGUF {}", names.join("+")))
    }

    /// What the model's `config.json` and `generation_config.json` would hold.
    pub(super) fn config(&self) -> JsonFile {
        JsonFile::given(&self.path.display().to_string(), self.config.clone())
    }

    /// The tensors, once each is seen to have the shape that `recipes` want. Those are one rank's, from `config`
    /// alone. A config with overrides `may_skip` some tensors.
    pub(crate) fn stored(&self, config: &JsonFile, recipes: &[Recipe], may_skip: bool) -> Result<Stored> {
        let contents = self.contents(config, recipes, may_skip)?;
        Stored::new(&self.path.display().to_string(), contents, config.flag("tie_word_embeddings")?)
    }
}
