//! The environment variables that the hub's clients share, read as huggingface_hub reads them.

use std::path::PathBuf;
use std::time::Duration;
use std::{env, fs};

use everyarch_backend_api::{Error, ErrorKind, Result};
use reqwest::Url;
use reqwest::header::HeaderValue;

pub(super) const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);
/// Some set a timeout of many years to mean none, and a deadline that far off can overflow.
const LONGEST_TIMEOUT: Duration = Duration::from_secs(24 * 3600);

/// The first of `names` that is set and not blank.
fn variable(names: &[&str]) -> Option<String> {
    names
        .iter()
        .filter_map(|name| env::var(name).ok())
        .map(|text| text.trim().to_owned())
        .find(|text| !text.is_empty())
}

fn is_on(names: &[&str]) -> bool {
    variable(names)
        .is_some_and(|value| ["1", "on", "yes", "true"].iter().any(|yes| value.eq_ignore_ascii_case(yes)))
}

/// No shell expands the `~` in a unit file or a container's settings.
fn path(names: &[&str]) -> Option<PathBuf> {
    let path = PathBuf::from(variable(names)?);
    Some(
        path.strip_prefix("~")
            .ok()
            .zip(env::home_dir())
            .map_or_else(|| path.clone(), |(rest, home)| home.join(rest)),
    )
}

fn home() -> PathBuf {
    let user = || env::home_dir().unwrap_or_else(env::temp_dir).join(".cache");
    path(&["HF_HOME"]).unwrap_or_else(|| path(&["XDG_CACHE_HOME"]).unwrap_or_else(user).join("huggingface"))
}

pub(super) fn cache_folder() -> PathBuf {
    path(&["HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"]).unwrap_or_else(|| home().join("hub"))
}

pub(super) fn is_offline() -> bool {
    is_on(&["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"])
}

pub(super) fn hides_progress() -> bool {
    is_on(&["HF_HUB_DISABLE_PROGRESS_BARS"])
}

pub(super) fn endpoint() -> Result<Url> {
    let text = variable(&["HF_ENDPOINT"]).unwrap_or_else(|| "https://huggingface.co".into());
    // The value is not quoted, since it may hold a password.
    Url::parse(&text).ok().filter(|url| ["http", "https"].contains(&url.scheme())).ok_or_else(|| {
        Error::new(ErrorKind::Invalid, "HF_ENDPOINT is not an http:// or https:// address")
            .help("give it as https://mirror.example, or unset it")
    })
}

/// The `Authorization` header, from a variable or else from the file that `hf auth login` writes.
pub(super) fn authorization() -> Result<Option<HeaderValue>> {
    let stored = || fs::read_to_string(path(&["HF_TOKEN_PATH"]).unwrap_or_else(|| home().join("token"))).ok();
    let token = variable(&["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"]).or_else(stored).unwrap_or_default();
    let token = token.trim_start_matches('\u{feff}').trim();
    if token.is_empty() || is_on(&["HF_HUB_DISABLE_IMPLICIT_TOKEN"]) {
        return Ok(None);
    }
    let mut header = HeaderValue::try_from(format!("Bearer {token}")).map_err(|_| {
        Error::new(ErrorKind::Invalid, "the hub token has a line break or a control character in it")
            .help("set HF_TOKEN to the token alone")
    })?;
    header.set_sensitive(true);
    Ok(Some(header))
}

pub(super) fn timeout(name: &str) -> Result<Duration> {
    let Some(text) = variable(&[name]) else { return Ok(DEFAULT_TIMEOUT) };
    match text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok()) {
        Some(Duration::ZERO) => Ok(DEFAULT_TIMEOUT),
        Some(timeout) => Ok(timeout.min(LONGEST_TIMEOUT)),
        None => Err(Error::new(ErrorKind::Invalid, format!("{name} is {text:?}"))
            .help("give it in seconds, or unset it")),
    }
}
