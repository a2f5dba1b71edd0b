//! `--config FILE`: flags as the keys of a YAML file, as vLLM and SGLang read it.

use std::fmt;
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use anyhow::{Context, anyhow, bail, ensure};
use serde::de::{Deserializer, IgnoredAny, MapAccess, Visitor};
use serde_json::{Map, Value};
use serde_saphyr::{NonFiniteFloatPolicy, UserMessageFormatter};

use super::given::Given;

const MAX_BYTES: u64 = 1 << 20;
/// It comes with text that was copied from a web page, and looks like a space.
const NO_BREAK_SPACE: char = '\u{a0}';

/// Only a command that `serves` needs the API keys to be whole.
pub(super) fn read(path: &Path, serves: bool) -> anyhow::Result<Vec<Given>> {
    let name = path.display();
    let text = File::open(path).and_then(|file| io::read_to_string(file.take(MAX_BYTES + 1)));
    let text = text.with_context(|| format!("cannot read --config {name}"))?;
    ensure!(
        text.len() as u64 <= MAX_BYTES,
        "--config {name} is over {MAX_BYTES} bytes, too much for a file of flags"
    );
    let settings = parse(&text).map_err(|error| {
        let help = match text.lines().position(|line| line.contains(NO_BREAK_SPACE)) {
            Some(index) => format!("line {} has a no-break space; type a plain one in its place", index + 1),
            None => "write YAML with one flag on each line, such as `max-model-len: 8192`".into(),
        };
        anyhow!("{name}: {}\n  help: {help}", error.render_with_formatter(&UserMessageFormatter))
    })?;
    ensure!(
        !settings.is_empty(),
        "--config {name} holds no flags\n  help: fill it in, or leave --config out"
    );
    if serves && let Some(fault) = settings.iter().find_map(|(key, values)| lost_api_key(&text, key, values))
    {
        bail!(
            "{name}: {fault}\n  help: give the key a line of its own, in quotes, as in `api-key: '#secret'`; \
             to serve without a key, delete the line"
        );
    }
    let given = |(key, values): (String, Vec<String>)| Given {
        name: key.trim_start_matches('-').to_ascii_lowercase().replace('_', "-"),
        values: values.into_iter().map(Into::into).collect(),
        file: Some(name.to_string()),
    };
    Ok(settings.into_iter().filter(|(_, values)| !values.is_empty()).map(given).collect())
}

/// How YAML has lost an API key that this setting was meant to give, or a part of one.
fn lost_api_key(text: &str, key: &str, values: &[String]) -> Option<String> {
    let names_one = |key: &str| key.to_ascii_lowercase().replace(['-', '_', ' '], "").contains("apikey");
    let objects = || values.iter().filter_map(|value| serde_json::from_str::<Map<String, Value>>(value).ok());
    // A comment has a space after its `#`.
    let is_cut = |value: &String| {
        let ends = text.match_indices(value.as_str()).map(|(start, _)| &text[start + value.len()..]);
        ends.filter(|rest| rest.starts_with([' ', '\t']))
            .filter_map(|rest| rest.trim_start_matches([' ', '\t']).strip_prefix('#'))
            .any(|comment| comment.starts_with(|first: char| !first.is_whitespace()))
    };
    let fault = if !names_one(key) {
        let holds_one = objects().any(|object| object.keys().any(|inner| names_one(inner)));
        holds_one.then_some("has the API key indented under it")?
    } else if values.is_empty() || values.iter().any(|value| value.trim().is_empty()) {
        "is empty, as YAML also reads a value that starts with #, ! or &"
    } else if values.iter().any(is_cut) {
        "is cut at its #, which starts a comment"
    } else {
        objects().next().map(|_| "is a mapping, not text")?
    };
    Some(format!("{key} {fault}"))
}

/// Each key's values. The first pass finds their shapes, and the second takes them as they were typed,
/// so that a revision such as `1e5` or a name such as `3.10` does not become a number.
fn parse(text: &str) -> Result<Vec<(String, Vec<String>)>, serde_saphyr::Error> {
    // A snippet would quote the lines around a mistake, and one may hold the API key.
    let options = || {
        serde_saphyr::options! { with_snippet: false, non_finite_float_policy: NonFiniteFloatPolicy::AsString }
    };
    let Some(shapes) = serde_saphyr::from_str_with_options(text, options())? else { return Ok(Vec::new()) };
    serde_saphyr::with_deserializer_from_str_with_options(text, options(), |file| {
        file.deserialize_map(AsTyped(shapes))
    })
}

struct AsTyped(Map<String, Value>);

impl<'de> Visitor<'de> for AsTyped {
    type Value = Vec<(String, Vec<String>)>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("flags and their values")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
        let mut settings = Vec::new();
        while let Some(key) = map.next_key::<String>()? {
            let values = match self.0.get(&key) {
                None | Some(Value::Null) => map.next_value().map(|IgnoredAny| Vec::new())?,
                Some(Value::Array(items)) if !items.iter().any(Value::is_object) => map.next_value()?,
                Some(Value::Array(_) | Value::Object(_)) => vec![map.next_value::<Value>()?.to_string()],
                Some(_) => vec![map.next_value()?],
            };
            settings.push((key, values));
        }
        Ok(settings)
    }
}
