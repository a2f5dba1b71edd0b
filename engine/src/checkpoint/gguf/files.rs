//! Which of a folder's or a repository's files are meant.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use everyarch_backend_api::{Error, ErrorKind, Result};

use super::header::MAGIC;

const EXTENSION: &str = ".gguf";
/// Unsloth's mark before the type of a file whose tensors have types of its own choosing.
const DYNAMIC: &str = "ud-";

/// Whether `path` is a file that is named or starts as GGUF. Ollama's have no extension.
pub(crate) fn is_file(path: &Path) -> bool {
    let starts_so = || {
        let mut start = [0; 4];
        File::open(path).and_then(|mut file| file.read_exact(&mut start)).is_ok() && start == MAGIC
    };
    path.is_file() && (stem(&path.to_string_lossy()).is_some() || starts_so())
}

fn stem(name: &str) -> Option<&str> {
    let (stem, end) = name.split_at_checked(name.len().checked_sub(EXTENSION.len())?)?;
    end.eq_ignore_ascii_case(EXTENSION).then_some(stem)
}

/// Of a name such as `model-00002-of-00003.gguf`: `model`, and the number of parts.
fn split(name: &str) -> Option<(&str, u16)> {
    let (rest, count) = stem(name)?.rsplit_once("-of-")?;
    let (model, index) = rest.rsplit_once('-')?;
    let number = |digits: &str| digits.parse::<u16>().ok().filter(|&number| digits.len() == 5 && number > 0);
    number(index).and(number(count)).map(|count| (model, count))
}

/// The names of all the parts of the model that has a file of this name.
pub(super) fn parts(name: &str) -> Vec<String> {
    let Some((model, count)) = split(name) else { return vec![name.into()] };
    let extension = &name[name.len() - EXTENSION.len()..];
    (1..=count).map(|index| format!("{model}-{index:05}-of-{count:05}{extension}")).collect()
}

/// The models among some files: each one's name without the folder and the endings, and one of its files.
fn models(files: &BTreeSet<String>) -> Vec<(String, &str)> {
    let mut seen = BTreeSet::new();
    let named = files.iter().filter_map(|file| {
        let path = split(file).map(|(model, _)| model).or_else(|| stem(file))?;
        let name = path.rsplit('/').next()?.to_ascii_lowercase();
        // These go with a model: a tower for images, a draft head, and statistics for quantising.
        let is_companion = name.contains("mmproj") || name.starts_with("mtp-") || name.starts_with("imatrix");
        (!is_companion && seen.insert(path)).then_some((name, file.as_str()))
    });
    named.collect()
}

/// Whether any of `files` is a model's.
pub(in crate::checkpoint) fn has_model(files: &BTreeSet<String>) -> bool {
    !models(files).is_empty()
}

/// The files that `tag` names: by their whole name, or by the type that it ends with.
pub(super) fn tagged<'a>(files: &'a BTreeSet<String>, tag: &str) -> Vec<&'a str> {
    if let Some(file) = files.get(tag) {
        return vec![file];
    }
    let tag = tag.to_ascii_lowercase();
    let has_tag = |name: &str| {
        name.strip_suffix(&tag).is_some_and(|before| {
            let is_dynamic = before.strip_suffix(DYNAMIC).is_some_and(starts_word);
            starts_word(before) && !is_dynamic
        })
    };
    models(files).into_iter().filter(|(name, _)| has_tag(name)).map(|(_, file)| file).collect()
}

/// Whether a type could start after `before`, as in `Q4_0`, but not in `IQ4_NL` or `BF16`.
fn starts_word(before: &str) -> bool {
    before.is_empty() || before.ends_with(['-', '.', '_'])
}

/// A file of the one model that `tag` names among those of `place`, or with no tag of its only one.
pub(super) fn choose<'a>(place: &str, files: &'a BTreeSet<String>, tag: Option<&str>) -> Result<&'a str> {
    let all: Vec<_> = models(files).into_iter().map(|(_, file)| file).collect();
    let mut found = tag.map_or_else(|| all.clone(), |tag| tagged(files, tag));
    if let (Some(tag), true) = (tag, found.is_empty()) {
        found = tagged(files, &format!("{DYNAMIC}{tag}"));
    }
    let which = tag.map(|tag| format!(" for {tag}")).unwrap_or_default();
    let (message, offered) = match found[..] {
        [only] => return Ok(only),
        [] => (format!("{place} has no GGUF file{which}"), all),
        _ => (format!("{place} has several GGUF files{which}"), found),
    };
    let help = match offered.is_empty() {
        true => "check the name, or leave out the colon and the type".into(),
        false => format!(
            "give {place}:TYPE, such as Q4_K_M, or {place}:FILE. It has {:.2000}",
            offered.join(", ").escape_debug().to_string()
        ),
    };
    Err(Error::new(ErrorKind::Weights, message).help(help))
}
