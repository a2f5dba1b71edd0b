//! A checkpoint's JSON files, with errors that name the file and the key.

use std::fmt::Display;
use std::path::Path;
use std::sync::LazyLock;

use everyarch_backend_api::{Error, ErrorKind, Result};
use fancy_regex::{Captures, Regex};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

/// How the text stand-in for a large file starts, in a clone made without Git LFS.
pub(super) const LFS_POINTER: &[u8] = b"version https://git-lfs.";

/// The error for a file that is [`LFS_POINTER`] and no more.
pub(super) fn lfs_pointer(path: &Path) -> Error {
    Error::new(ErrorKind::Weights, format!("{} is a Git LFS pointer, not the file itself", path.display()))
        .help("run `git lfs install && git lfs pull` in that folder, or give the model's hub name")
}

/// The error for a file that cannot be opened or read.
pub(super) fn unreadable(path: &Path, error: &std::io::Error) -> Error {
    Error::new(ErrorKind::Weights, format!("cannot read {}: {error}", path.display()))
}

/// The error for a file whose contents are wrong.
pub(super) fn damaged(path: &Path, what: impl Display) -> Error {
    // In the hub cache the path is a link, and deleting only that would bring the same bytes back.
    let target = path.canonicalize().unwrap_or_else(|_| path.into());
    let file = if path.is_symlink() { target.display().to_string() } else { "it".into() };
    Error::new(ErrorKind::Weights, format!("{} {what}", path.display()))
        .help(format!("delete {file} and download it again, or correct it"))
}

/// An object as Python's `json` writes it. `NaN` and `Infinity` become strings, so that they are an error
/// only under a key that is read.
pub(crate) fn parse_object(text: &str) -> serde_json::Result<Map<String, Value>> {
    static WORDS: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r#""(?:[^"\\]|\\.)*"|(NaN|-?Infinity)"#).expect("the pattern is valid"));
    let quoted = |found: &Captures<'_>| match found.get(1) {
        Some(word) => format!("{:?}", word.as_str()),
        None => found[0].to_owned(),
    };
    serde_json::from_str(text).or_else(|_| serde_json::from_str(&WORDS.replace_all(text, quoted)))
}

/// A file's top-level object, or one inside it.
#[derive(Clone, Debug)]
pub(crate) struct JsonFile {
    path: String,
    /// The keys that lead to this object, each followed by a dot.
    prefix: String,
    fields: Map<String, Value>,
}

impl JsonFile {
    pub(crate) fn read(path: &Path) -> Result<Self> {
        let bytes = std::fs::read(path).map_err(|error| unreadable(path, &error))?;
        if bytes.starts_with(LFS_POINTER) {
            return Err(lfs_pointer(path));
        }
        let text = str::from_utf8(&bytes).map_err(|_| damaged(path, "is not UTF-8 text"))?;
        let fields = parse_object(text.trim_start_matches('\u{feff}'))
            .map_err(|error| damaged(path, format_args!("is not a JSON object: {error}")))?;
        Ok(Self { path: path.display().to_string(), prefix: String::new(), fields })
    }

    /// An object that came from `origin`, such as a flag.
    pub(crate) fn given(origin: &str, fields: Map<String, Value>) -> Self {
        Self { path: origin.into(), prefix: String::new(), fields }
    }

    /// Applies `--hf-overrides`, which errors then name beside the file.
    pub(crate) fn apply_overrides(&mut self, overrides: &Map<String, Value>) {
        if !overrides.is_empty() {
            self.path += " with --hf-overrides";
            super::overrides::apply(&mut self.fields, overrides.clone());
        }
    }

    /// Gives the keys that are left out their `defaults`. A `null` stays, except in place of an object.
    pub(crate) fn fill(&mut self, defaults: &Value) {
        for (key, default) in defaults.as_object().into_iter().flatten() {
            if self.fields.get(key).is_none_or(|own| own.is_null() && default.is_object()) {
                self.fields.insert(key.clone(), default.clone());
            }
        }
    }

    /// This object, with the keys that it leaves out taken from `other`.
    pub(crate) fn or(mut self, other: Self) -> Self {
        self.fill(&Value::Object(other.fields));
        self
    }

    pub(crate) fn keys(&self) -> impl Iterator<Item = &str> {
        self.fields.keys().map(String::as_str)
    }

    /// Whether a key is `true`.
    pub(crate) fn flag(&self, key: &str) -> Result<bool> {
        Ok(self.get(key)? == Some(true))
    }

    /// A key's value. `null` means unset.
    pub(crate) fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        let Some(value) = self.fields.get(key) else { return Ok(None) };
        serde::Deserialize::deserialize(value)
            .map_err(|error| self.error(ErrorKind::Weights, format_args!("{}{key}: {error}", self.prefix)))
    }

    /// A key's value, which must be there.
    pub(crate) fn require<T: DeserializeOwned>(&self, key: &str) -> Result<T> {
        self.get(key)?.ok_or_else(|| self.missing(key))
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.fields.is_empty()
    }

    /// Whether a key has a value other than `null`.
    pub(crate) fn has(&self, key: &str) -> bool {
        self.fields.get(key).is_some_and(|value| !value.is_null())
    }

    /// Whether a key is there as `null`, for the few where that differs from leaving it out.
    pub(crate) fn is_null(&self, key: &str) -> bool {
        self.fields.get(key).is_some_and(Value::is_null)
    }

    /// A count from 1 to `limit`. The limits are far above any real model's, and keep products in range.
    pub(crate) fn size(&self, key: &str, default: Option<usize>, limit: usize) -> Result<usize> {
        let is_count = |value: f64| value.fract() == 0.0 && (1.0..=limit as f64).contains(&value);
        match self.get::<f64>(key) {
            Ok(Some(value)) if is_count(value) => Ok(value as usize),
            Ok(None) => default.ok_or_else(|| self.missing(key)),
            _ => Err(self.invalid(key, format!("a whole number from 1 to {limit}"))),
        }
    }

    pub(crate) fn positive(&self, key: &str, default: Option<f32>) -> Result<f32> {
        match self.get::<f32>(key) {
            Ok(Some(value)) if value.is_normal() && value > 0.0 => Ok(value),
            Ok(None) => default.ok_or_else(|| self.missing(key)),
            _ => Err(self.invalid(key, "a positive number")),
        }
    }

    pub(crate) fn positive_if_set(&self, key: &str) -> Result<Option<f32>> {
        self.has(key).then(|| self.positive(key, None)).transpose()
    }

    /// Refuses the first of `keys` that is switched on: anything but `null`, `false`, 0 or an empty value.
    pub(crate) fn refuse_set(&self, keys: &[&str], help: &str) -> Result<()> {
        let is_set = |key: &&&str| match self.fields.get(**key) {
            None | Some(Value::Null) => false,
            Some(Value::Bool(value)) => *value,
            Some(Value::Number(value)) => value.as_f64() != Some(0.0),
            Some(Value::String(value)) => !value.is_empty(),
            Some(Value::Array(value)) => !value.is_empty(),
            Some(Value::Object(value)) => !value.is_empty(),
        };
        keys.iter().find(is_set).map_or(Ok(()), |key| Err(self.unsupported(key).help(help)))
    }

    /// The object under a key.
    pub(crate) fn object(&self, key: &str) -> Result<Option<Self>> {
        let inner =
            |fields| Self { path: self.path.clone(), prefix: format!("{}{key}.", self.prefix), fields };
        Ok(self.get(key)?.map(inner))
    }

    pub(crate) fn missing(&self, key: &str) -> Error {
        self.error(ErrorKind::Weights, format_args!("{}{key} is missing", self.prefix))
    }

    /// The error for a value that makes no sense.
    pub(crate) fn invalid(&self, key: &str, wanted: impl Display) -> Error {
        self.error(ErrorKind::Weights, format_args!("{}, but must be {wanted}", self.quote(key)))
    }

    /// The error for a value that asks for something that is not implemented.
    pub(crate) fn unsupported(&self, key: &str) -> Error {
        self.error(ErrorKind::Unsupported, format_args!("{}, which is not supported", self.quote(key)))
    }

    pub(crate) fn error(&self, kind: ErrorKind, what: impl Display) -> Error {
        Error::new(kind, format!("{}: {what}", self.path))
    }

    fn quote(&self, key: &str) -> String {
        format!("{}{key} is {:.200}", self.prefix, self.fields.get(key).unwrap_or(&Value::Null).to_string())
    }
}
