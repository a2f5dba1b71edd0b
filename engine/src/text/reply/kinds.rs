//! The kinds of value that tools' parameters take. Where a format writes strings without quotes, only the schema tells
//! the string `5` from the number.

use std::collections::{HashMap, HashSet};

use serde_json::Value;

use super::repair::{WORDS, as_json};

/// References and alternatives are followed this deep. What lies deeper may be any value.
const MAX_DEPTH: usize = 32;
const INTEGER_REGEX: &str = "-?(0|[1-9][0-9]*)";

/// A set of JSON's types.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(in crate::text) struct Kinds(u8);

impl Kinds {
    const NONE: Self = Self(0);
    const NULL: Self = Self(1);
    const BOOLEAN: Self = Self(2);
    const INTEGER: Self = Self(4);
    const FRACTION: Self = Self(8);
    pub(in crate::text) const STRING: Self = Self(16);
    pub(in crate::text) const ARRAY: Self = Self(32);
    pub(in crate::text) const OBJECT: Self = Self(64);
    pub(super) const ANY: Self = Self(127);
    /// No type: an `enum` has a string such as `None`, so Python's words are strings.
    const LISTS_A_WORD: Self = Self(128);

    pub(in crate::text) fn has(self, kind: Self) -> bool {
        self.0 & kind.0 != 0
    }

    fn or(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }

    fn and(self, other: Self) -> Self {
        Self(self.0 & other.0 | self.or(other).0 & Self::LISTS_A_WORD.0)
    }

    /// Tools that are written by hand often have Python's names.
    fn named(name: &Value) -> Self {
        match name.as_str().unwrap_or_default().to_ascii_lowercase().as_str() {
            "null" => Self::NULL,
            "boolean" | "bool" => Self::BOOLEAN,
            "integer" | "int" => Self::INTEGER,
            "number" | "float" => Self::INTEGER.or(Self::FRACTION),
            "string" | "str" => Self::STRING,
            "array" | "list" => Self::ARRAY,
            "object" | "dict" => Self::OBJECT,
            _ => Self::ANY,
        }
    }

    fn of_constant(value: &Value) -> Self {
        match value {
            Value::String(text) if WORDS.iter().any(|[_, word]| word == text) => {
                Self::STRING.or(Self::LISTS_A_WORD)
            }
            Value::String(_) => Self::STRING,
            Value::Number(number) if number.is_f64() => Self::INTEGER.or(Self::FRACTION),
            Value::Number(_) => Self::INTEGER,
            Value::Null => Self::NULL,
            Value::Bool(_) => Self::BOOLEAN,
            Value::Array(_) => Self::ARRAY,
            Value::Object(_) => Self::OBJECT,
        }
    }

    fn words(self) -> impl Iterator<Item = &'static str> {
        let spellings = if self.has(Self::LISTS_A_WORD) { 1 } else { 2 };
        let words = WORDS.into_iter().zip([Self::NULL, Self::BOOLEAN, Self::BOOLEAN]);
        words
            .filter(move |&(_, kind)| self.has(kind))
            .flat_map(move |(word, _)| word.into_iter().take(spellings))
    }

    /// Whether `text` may grow into something else than a string, given that it might without its last character.
    pub(super) fn may_start_other(self, text: &str) -> bool {
        match text.chars().next() {
            Some('{') => self.has(Self::OBJECT),
            Some('[') => self.has(Self::ARRAY),
            Some('-' | '0'..='9') => {
                self.has(Self::INTEGER)
                    && text.ends_with(|last: char| last.is_ascii_digit() || "+-.eE".contains(last))
            }
            _ => self.words().any(|word| word.starts_with(text)),
        }
    }

    /// The JSON of a text that [`Self::may_start_other`] all along, unless it is a string after all.
    pub(super) fn other(self, text: &str) -> Option<&str> {
        let is_other = match text.chars().next()? {
            '{' | '[' => true,
            '-' | '0'..='9' => self.has(Self::FRACTION) || !text.contains(['.', 'e', 'E']),
            _ => self.words().any(|word| word == text),
        };
        as_json(text).filter(|_| is_other)
    }

    /// Regular expressions that cover all for which [`Self::other`] has a value, and match no other scalar.
    pub(in crate::text) fn other_regexes(self) -> impl Iterator<Item = String> {
        let regexes = [
            (Self::INTEGER, INTEGER_REGEX.into()),
            (Self::FRACTION, format!(r"{INTEGER_REGEX}(\.[0-9]+)?([eE][+-]?[0-9]+)?")),
            (Self::ARRAY, r"\[(?s:.*)".into()),
            (Self::OBJECT, r"\{(?s:.*)".into()),
        ];
        let regexes = regexes.into_iter().filter_map(move |(kind, regex)| self.has(kind).then_some(regex));
        regexes.chain(self.words().map(String::from))
    }
}

/// The kinds of one tool's parameters.
pub(in crate::text) struct Parameters {
    named: HashMap<String, Kinds>,
    pub(in crate::text) others: Kinds,
}

impl Parameters {
    pub(in crate::text) fn new(root: &Value) -> Self {
        let mut walk = Walk { root, known: HashMap::new() };
        let (mut named, mut others) = (HashMap::new(), Kinds::NONE);
        let (mut pending, mut seen) = (vec![root], HashSet::new());
        while let Some(schema) = pending.pop() {
            if !seen.insert(std::ptr::from_ref(schema)) {
                continue;
            }
            for (name, property) in schema["properties"].as_object().into_iter().flatten() {
                let kinds = named.entry(name.clone()).or_insert(Kinds::NONE);
                *kinds = kinds.or(walk.kinds(property, 0));
            }
            let patterns = schema["patternProperties"].as_object().into_iter().flat_map(|it| it.values());
            for property in patterns.chain(schema.get("additionalProperties")) {
                others = others.or(walk.kinds(property, 0));
            }
            pending.extend(walk.target(schema));
            pending.extend(
                ["allOf", "anyOf", "oneOf"].into_iter().filter_map(|key| schema[key].as_array()).flatten(),
            );
        }
        Self { named, others: if others == Kinds::NONE { Kinds::ANY } else { others } }
    }

    pub(in crate::text) fn kinds(&self, name: &str) -> Kinds {
        self.named.get(name).copied().unwrap_or(self.others)
    }
}

struct Walk<'a> {
    root: &'a Value,
    /// Each schema is read once, so a chain of definitions that each use the next twice takes no exponential time.
    known: HashMap<*const Value, Kinds>,
}

impl<'a> Walk<'a> {
    fn target(&self, schema: &Value) -> Option<&'a Value> {
        self.root.pointer(schema["$ref"].as_str()?.strip_prefix('#')?)
    }

    fn kinds(&mut self, schema: &'a Value, depth: usize) -> Kinds {
        if schema == false {
            return Kinds::NONE;
        }
        if let Some(kinds) = self.known.get(&std::ptr::from_ref(schema)) {
            return *kinds;
        }
        if depth > MAX_DEPTH {
            return Kinds::ANY;
        }
        self.known.insert(schema, Kinds::ANY);
        let union = |key: &str, read: &mut dyn FnMut(&'a Value) -> Kinds| {
            schema[key].as_array().map(|list| list.iter().map(read).fold(Kinds::NONE, Kinds::or))
        };
        let mut limits = vec![
            union("type", &mut Kinds::named).or(schema.get("type").map(Kinds::named)),
            union("enum", &mut Kinds::of_constant),
            schema.get("const").map(Kinds::of_constant),
        ];
        limits.extend(["anyOf", "oneOf"].map(|key| union(key, &mut |branch| self.kinds(branch, depth + 1))));
        let parts = schema["allOf"].as_array().into_iter().flatten().chain(self.target(schema));
        limits.extend(parts.map(|part| Some(self.kinds(part, depth + 1))));
        let kinds = limits.into_iter().flatten().fold(Kinds::ANY, Kinds::and);
        let kinds = if schema["nullable"] == true { kinds.or(Kinds::NULL) } else { kinds };
        self.known.insert(schema, kinds);
        kinds
    }
}
