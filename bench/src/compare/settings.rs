//! What two results were measured with, and where that differs.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use serde::Serialize;
use serde_json::{Map, Value};

use crate::untrusted::printable;

/// Values in words, by names such as `server.version`.
pub(crate) type Settings = BTreeMap<String, String>;

/// Leaves out what is null.
pub(crate) fn flatten(fields: &Map<String, Value>) -> Settings {
    let words = |value: &Value| value.as_str().map_or_else(|| value.to_string(), String::from);
    let mut settings = Settings::new();
    for (name, value) in fields {
        let name = printable(name);
        match value {
            Value::Null => {}
            Value::Object(inner) => {
                settings
                    .extend(flatten(inner).into_iter().map(|(key, value)| (format!("{name}.{key}"), value)));
            }
            Value::Array(items) => {
                settings.insert(name, printable(&items.iter().map(words).collect::<Vec<_>>().join(", ")));
            }
            _ => drop(settings.insert(name, printable(&words(value)))),
        }
    }
    settings
}

#[derive(Serialize)]
pub(super) struct Difference {
    name: String,
    old: Option<String>,
    new: Option<String>,
}

impl Difference {
    pub(super) fn between(old: &Settings, new: &Settings) -> Vec<Self> {
        let names: BTreeSet<_> = old.keys().chain(new.keys()).collect();
        let both = |name: &String| Self {
            name: name.clone(),
            old: old.get(name).cloned(),
            new: new.get(name).cloned(),
        };
        names.into_iter().map(both).filter(|difference| difference.old != difference.new).collect()
    }
}

impl fmt::Display for Difference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [old, new] = [&self.old, &self.new].map(|value| value.as_deref().unwrap_or("(none)"));
        if !self.name.starts_with("kernels") {
            return write!(f, "{}: {old} -> {new}", self.name);
        }
        // A GPU runs dozens, and most stay the same.
        let only = |these: &str, others: &str| {
            let own = these.split(", ").filter(|kernel| others.split(", ").all(|other| other != *kernel));
            own.map(String::from).reduce(|list, next| list + ", " + &next).unwrap_or("(no other)".into())
        };
        write!(f, "{}: {} -> {}", self.name, only(old, new), only(new, old))
    }
}
