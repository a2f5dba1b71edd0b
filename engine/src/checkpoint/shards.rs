//! A checkpoint's weight files, of either format: which there are, and where each tensor lies in them.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::Read;
use std::os::unix::fs::FileExt;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use everyarch_backend_api::{Error, ErrorKind, Result};

use super::json::{self, JsonFile};
use super::source::{QUANTIZE_CONFIG, Source};
use super::tensor::Tensor;
use super::{LoadFormat, safetensors_header, torch};

/// An open file. It is read rather than mapped: page faults crawl on some file systems, and a
/// mapped file that is cut short kills the process.
#[derive(Debug)]
pub(super) struct Shard {
    pub(super) path: PathBuf,
    pub(super) file: File,
    /// In bytes.
    pub(super) size: u64,
}

impl Shard {
    pub(super) fn open(path: &Path) -> Result<Self> {
        let unreadable = |error| json::unreadable(path, &error);
        let file = File::open(path).map_err(unreadable)?;
        let size = file.metadata().map_err(unreadable)?.len();
        let mut start = Vec::new();
        (&file).take(json::LFS_POINTER.len() as u64).read_to_end(&mut start).map_err(unreadable)?;
        if start == json::LFS_POINTER {
            return Err(json::lfs_pointer(path));
        }
        Ok(Self { path: path.into(), file, size })
    }

    pub(super) fn read(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        self.file.read_exact_at(out, offset).map_err(|error| json::unreadable(&self.path, &error))
    }

    pub(super) fn require_size(&self, needed: u64) -> Result<()> {
        if self.size >= needed {
            return Ok(());
        }
        let what = format_args!("is cut short: it has {} bytes, but needs {needed}", self.size);
        Err(json::damaged(&self.path, what))
    }
}

struct Files {
    paths: Vec<PathBuf>,
    /// Whether an index says that they belong together.
    are_listed: bool,
}

impl Files {
    fn unlisted(paths: Vec<PathBuf>) -> Self {
        Self { paths, are_listed: false }
    }
}

/// A format of weight files.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Container {
    Safetensors,
    Torch,
}

impl Container {
    /// In order of preference.
    fn allowed_by(format: LoadFormat) -> &'static [Self] {
        match format {
            LoadFormat::Safetensors => &[Self::Safetensors],
            LoadFormat::Pt => &[Self::Torch],
            LoadFormat::Auto | LoadFormat::Dummy | LoadFormat::Gguf => &[Self::Safetensors, Self::Torch],
        }
    }

    /// What transformers calls a checkpoint of one file, and the index of one of several.
    fn names(self) -> [&'static str; 2] {
        match self {
            Self::Safetensors => ["model.safetensors", "model.safetensors.index.json"],
            Self::Torch => ["pytorch_model.bin", "pytorch_model.bin.index.json"],
        }
    }

    /// Whether the folder has all of a checkpoint in this format.
    fn is_in(self, folder: &Path) -> bool {
        let [single, index] = self.names().map(|name| folder.join(name));
        let listed = || JsonFile::read(&index).and_then(|index| shard_names(&index));
        single.exists() || listed().is_ok_and(|names| names.iter().all(|name| folder.join(name).exists()))
    }

    /// The checkpoint's files in this format, downloaded if need be, or none.
    fn files(self, source: &Source) -> Result<Files> {
        let (folder, [single, index]) = (source.folder(), self.names());
        let has = |name| folder.join(name).exists();
        // GPTQ's tools name their one file as they like. Any other repository's files are left alone.
        let any_name = self == Self::Safetensors && (source.is_local() || has(QUANTIZE_CONFIG));
        // What is here spares asking the hub. One file wins over an index, as in transformers.
        if any_name && !has(single) && !has(index) {
            let found = loose(source, source.present()?)?;
            if !found.is_empty() {
                return Ok(Files::unlisted(found));
            }
        }
        if (has(single) || !has(index))
            && let Some(path) = source.file(single)?
        {
            return Ok(Files::unlisted(vec![path]));
        }
        match source.file(index)? {
            Some(index) => listed(source, &JsonFile::read(&index)?),
            None if any_name => loose(source, source.published()?).map(Files::unlisted),
            None => Ok(Files::unlisted(Vec::new())),
        }
    }
}

/// As in transformers, a file's name tells its format, whichever index lists it.
fn tensors_in(path: &Path) -> Result<Vec<Tensor>> {
    let shard = Arc::new(Shard::open(path)?);
    if is_safetensors(path) { safetensors_header::read(&shard) } else { torch::read(&shard) }
}

/// Whether any weights have reached `source`'s folder. GGUF files do not count.
pub(super) fn are_present(source: &Source) -> bool {
    let is_usual = |name: &str| {
        Container::allowed_by(LoadFormat::Auto).iter().any(|container| container.names().contains(&name))
    };
    source.present().is_ok_and(|names| names.iter().any(|name| is_usual(name) || is_safetensors(name)))
}

/// Every tensor of a checkpoint, by name. Only the headers have been read.
pub(super) fn open(
    source: &Source,
    format: LoadFormat,
    config: &JsonFile,
) -> Result<BTreeMap<String, Tensor>> {
    /// The file or index that a config says to load in place of the usual ones.
    const KEY: &str = "transformers_weights";
    let checked =
        |name: String| inside(&name).ok_or_else(|| config.invalid(KEY, "inside the model's folder"));
    let Files { paths, are_listed } = match config.get(KEY)?.map(checked).transpose()? {
        None => choose(source, Container::allowed_by(format))?,
        Some(name) => match source.file(&name)? {
            Some(index) if name.ends_with(".json") => listed(source, &JsonFile::read(&index)?)?,
            Some(path) => Files::unlisted(vec![path]),
            None => {
                let message =
                    format!("{} has no {name}, which its config.json names", source.folder().display());
                return Err(Error::new(ErrorKind::Weights, message).help("download that file too"));
            }
        },
    };
    let (mut tensors, mut repeated) = (BTreeMap::new(), None);
    for path in paths {
        for tensor in tensors_in(&path)? {
            if let Some(other) = tensors.insert(tensor.name.clone(), tensor) {
                let (name, first, second) = (&other.name, other.shard.path.display(), path.display());
                repeated.get_or_insert_with(|| format!("{name:?} is in both {first} and {second}"));
            }
        }
    }
    match repeated {
        Some(message) if are_listed => {
            tracing::warn!("{message}; as in transformers, the later shard counts")
        }
        Some(message) => {
            return Err(Error::new(ErrorKind::Weights, message).help("keep one set of weights in the folder"));
        }
        None => {}
    }
    Ok(tensors)
}

/// The files of one format alone. A format that is already here wins over a better one that is not.
fn choose(source: &Source, allowed: &[Container]) -> Result<Files> {
    let whole = allowed.iter().find(|container| container.is_in(source.folder()));
    for &container in whole.into_iter().chain(allowed) {
        let files = container.files(source)?;
        if !files.paths.is_empty() {
            return Ok(files);
        }
    }
    let names: Vec<_> = allowed.iter().flat_map(|container| container.names()).collect();
    let help = match allowed {
        [_] => "leave --load-format out, so that either format will do",
        _ => "add :Q4_K_M or another type for GGUF files, or use random weights with --load-format dummy",
    };
    let message = format!("{} has no {}", source.folder().display(), names.join(" or "));
    Err(Error::new(ErrorKind::Weights, message).help(help))
}

/// `name` in its shortest form, if it is a file inside the model's folder.
fn inside(name: &str) -> Option<String> {
    let parts = Path::new(name).components().filter(|&part| part != Component::CurDir);
    let parts = parts.map(|part| if let Component::Normal(part) = part { part.to_str() } else { None });
    Some(parts.collect::<Option<Vec<_>>>()?.join("/")).filter(|name| !name.is_empty())
}

fn shard_names(index: &JsonFile) -> Result<BTreeSet<String>> {
    let map = index.require::<BTreeMap<String, String>>("weight_map")?;
    if map.is_empty() {
        return Err(index.invalid("weight_map", "the file of each tensor"));
    }
    let outside = |name| {
        index.error(ErrorKind::Weights, format_args!("the shard {name:?} is not inside the model's folder"))
    };
    map.values().map(|name| inside(name).ok_or_else(|| outside(name))).collect()
}

fn listed(source: &Source, index: &JsonFile) -> Result<Files> {
    let missing = |name| {
        index
            .error(ErrorKind::Weights, format_args!("the shard {name:?} is missing"))
            .help("download that file too")
    };
    let names = shard_names(index)?;
    let paths = names.iter().map(|name| source.file(name)?.ok_or_else(|| missing(name.clone())));
    Ok(Files { paths: paths.collect::<Result<_>>()?, are_listed: true })
}

fn is_safetensors(name: impl AsRef<Path>) -> bool {
    name.as_ref().extension().is_some_and(|end| end.eq_ignore_ascii_case("safetensors"))
}

/// The safetensors files among `names`, for a checkpoint that has no index.
fn loose(source: &Source, mut names: BTreeSet<String>) -> Result<Vec<PathBuf>> {
    names.retain(|name| is_safetensors(name));
    let settings = source.folder().join(QUANTIZE_CONFIG);
    if settings.exists()
        && let Some(base) = JsonFile::read(&settings)?.get::<String>("model_file_base_name")?
        && let Some(named) = names.take(&format!("{base}.safetensors"))
    {
        names = [named].into();
    }
    if names.len() > 1 && !source.is_local() {
        let message = format!("the model has several weight files, and no index of them: {names:?}");
        return Err(Error::new(ErrorKind::Weights, message)
            .help("download the one that you want into a folder, with the model's small files"));
    }
    names.iter().filter_map(|name| source.file(name).transpose()).collect()
}
