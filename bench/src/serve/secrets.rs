//! Keeps keys and passwords out of results, pages and messages, which people pass around.

use std::sync::LazyLock;

use regex::{Captures, Regex};
use reqwest::Url;
use serde_json::{Map, Value};

use super::Options;

const MASK: &str = "***";
/// A shorter value is too likely to be an ordinary word of a message.
const SHORTEST_SECRET: usize = 6;
const SECRET_ENDINGS: [&str; 14] = [
    "key",
    "keys",
    "password",
    "passwd",
    "secret",
    "secrets",
    "token",
    "auth",
    "authorization",
    "bearer",
    "cookie",
    "credential",
    "credentials",
    "salt",
];
/// The fields of a request whose text says how it is answered. Under any other name, text may be a key.
const TEXT_FIELDS: [&str; 16] = [
    "bad_words",
    "chat_template",
    "chat_template_kwargs",
    "ebnf",
    "grammar",
    "guided_choice",
    "guided_json",
    "json_schema",
    "model",
    "reasoning_effort",
    "regex",
    "response_format",
    "stop",
    "structured_outputs",
    "tool_choice",
    "tools",
];

fn is_secret_name(name: &str) -> bool {
    let name = name.to_lowercase();
    SECRET_ENDINGS.iter().any(|ending| name.ends_with(ending))
}

/// Every string in `value`.
fn texts(value: &Value) -> Vec<&str> {
    match value {
        Value::String(text) => vec![text],
        Value::Array(items) => items.iter().flat_map(texts).collect(),
        Value::Object(fields) => fields.values().flat_map(texts).collect(),
        _ => Vec::new(),
    }
}

/// Whether a field of `--extra-body` must not be saved.
fn is_private(name: &str, value: &Value) -> bool {
    !TEXT_FIELDS.contains(&name) && !texts(value).is_empty()
}

/// The values that a run sends and must not show. A server may quote them in an error.
#[derive(Clone)]
pub struct Secrets(Vec<String>);

impl Secrets {
    /// Those in the headers, the address and the body.
    pub(super) fn of(Options { target, body, .. }: &Options) -> Self {
        // The last word of `Bearer KEY`.
        let headers = target.headers.iter().filter_map(|(_, value)| value.split_whitespace().last());
        let private =
            body.iter().filter(|(name, value)| is_private(name, value)).flat_map(|(_, value)| texts(value));
        let mut values: Vec<String> = headers.chain(private).map(Into::into).collect();
        if let Ok(url) = Url::parse(&target.base_url) {
            values.push(url.password().unwrap_or(url.username()).into());
            values.extend(url.query_pairs().map(|(_, value)| value.into()));
        }
        values.retain(|value| value.len() >= SHORTEST_SECRET);
        values.sort_by_key(|value| std::cmp::Reverse(value.len()));
        Self(values)
    }

    /// `text` without these values, a URL's password and query, or what follows a name such as `api_key=`.
    pub(super) fn hide(&self, text: &str) -> String {
        static PATTERNS: LazyLock<[Regex; 3]> = LazyLock::new(|| {
            let name = format!(r"[\w-]*(?:{})", SECRET_ENDINGS.join("|"));
            [
                r"(://)[^/\s]*(@)".to_owned(),
                r#"(://[^\s?]*\?)[^\s"']+()"#.to_owned(),
                format!(r#"(?i)((?:--{name}\s+|\b{name}\s*=\s*|["']{name}["']\s*:\s*)["']?(?:bearer )?)[^\s"',)}}]+()"#),
            ]
            .map(|pattern| Regex::new(&pattern).expect("it is valid"))
        });
        let mut text = text.to_owned();
        for secret in &self.0 {
            text = text.replace(secret, MASK);
            // A long message has been cut, perhaps in the middle of one.
            let mut starts = (SHORTEST_SECRET..secret.len()).rev().filter_map(|length| secret.get(..length));
            if let Some(rest) = starts.find_map(|start| text.strip_suffix(start)) {
                text = format!("{rest}{MASK}");
            }
        }
        let mask = |found: &Captures| format!("{}{MASK}{}", &found[1], &found[2]);
        PATTERNS.iter().fold(text, |text, pattern| pattern.replace_all(&text, mask).into_owned())
    }

    /// Drops the fields that are named like a secret, at any depth, and hides secrets in the others.
    pub fn remove_from(&self, fields: &mut Map<String, Value>) {
        // A switch or a count, such as `return_token`, is no secret. A number can be a password.
        let may_be_secret = |name: &str, value: &Value| {
            !(value.is_boolean() || (value.is_number() && name.ends_with("token")))
        };
        fields.retain(|name, value| !(is_secret_name(name) && may_be_secret(name, value)));
        fields.values_mut().for_each(|value| self.clean(value));
    }

    fn clean(&self, value: &mut Value) {
        match value {
            Value::String(text) => *text = self.hide(text),
            Value::Object(fields) => self.remove_from(fields),
            Value::Array(items) => {
                // A command line, as `["--api-key", "KEY"]`.
                let mut is_secret = false;
                for item in items {
                    let is_flag = item.as_str().is_some_and(|word| word.starts_with("--"));
                    if is_flag {
                        is_secret = item.as_str().is_some_and(is_secret_name);
                    }
                    if is_secret && !is_flag { *item = MASK.into() } else { self.clean(item) }
                }
            }
            _ => {}
        }
    }

    /// The fields of a request that may be saved.
    pub(super) fn public_body(&self, body: &Map<String, Value>) -> Map<String, Value> {
        let mut body = body.clone();
        body.retain(|name, value| !is_private(name, value));
        self.remove_from(&mut body);
        body
    }
}
