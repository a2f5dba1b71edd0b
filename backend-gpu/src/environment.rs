//! Reads settings from environment variables. An empty one counts as unset.

use std::ops::RangeInclusive;
use std::time::Duration;

use everyarch_backend_api::Result;

use crate::unusable;

/// What `parse` makes of a variable, trimmed and in lower case. If it refuses, the error asks for `wanted`.
pub fn setting<T>(name: &str, wanted: &str, parse: impl Fn(&str) -> Option<T>) -> Result<Option<T>> {
    let text = std::env::var_os(name).unwrap_or_default().to_string_lossy().trim().to_ascii_lowercase();
    let refusal = || unusable(format!("{name} is {text:?}"), format!("set it to {wanted}, or unset it"));
    if text.is_empty() { Ok(None) } else { parse(&text).map(Some).ok_or_else(refusal) }
}

pub(crate) fn seconds(name: &str, range: RangeInclusive<f64>) -> Result<Option<Duration>> {
    let wanted = format!("a number of seconds from {} to {}", range.start(), range.end());
    let parse = |text: &str| text.parse::<f64>().ok().filter(|seconds| range.contains(seconds));
    Ok(setting(name, &wanted, parse)?.map(Duration::from_secs_f64))
}
