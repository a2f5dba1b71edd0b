//! The modules that a quantised checkpoint's settings say were left in 16 bits. This only sizes a model before
//! its download, so an entry that makes no sense is passed over.

use fancy_regex::{Regex, RegexBuilder};
use serde_json::Value;

/// Patterns come from a file, so both their number and their work are bounded.
const MAX_PATTERNS: usize = 256;
const MAX_BACKTRACKING: usize = 1000;

#[derive(Clone, Debug, Default)]
pub(super) struct Exclusions {
    /// Pieces of names.
    pieces: Vec<String>,
    patterns: Vec<Regex>,
}

impl Exclusions {
    /// From AWQ's `modules_to_not_convert`, and GPTQModel's `dynamic`, whose keys exclude if they start with `-:`.
    pub(super) fn new(not_converted: &Value, dynamic: &Value) -> Self {
        let pieces = not_converted.as_array().into_iter().flatten().filter_map(Value::as_str);
        let keys = dynamic.as_object().into_iter().flat_map(|object| object.keys());
        // transformers also reads the first list as patterns, such as `model.layers.*.self_attn`.
        let wildcards = pieces.clone().filter(|piece| piece.contains('*'));
        let compile = |pattern| {
            RegexBuilder::new(&format!("^(?:{pattern})")).backtrack_limit(MAX_BACKTRACKING).build().ok()
        };
        Self {
            pieces: pieces.map(|piece| piece.replace("language_model.", "")).collect(),
            patterns: keys
                .filter_map(|key| key.strip_prefix("-:"))
                .chain(wildcards)
                .take(MAX_PATTERNS)
                .filter_map(compile)
                .collect(),
        }
    }

    pub(super) fn contain(&self, module: &str) -> bool {
        // Only whole names count: Mixtral's "gate" means the router, and no `gate_proj`.
        let has = |piece: &String| {
            let ends =
                |(at, _)| piece.ends_with('.') || !module[at + piece.len()..].starts_with(|c| c != '.');
            module.match_indices(piece.as_str()).any(ends)
        };
        let names = [module.to_owned(), module.replacen("model.", "model.language_model.", 1)];
        let matches = |pattern: &Regex| names.iter().any(|name| pattern.is_match(name).unwrap_or(false));
        self.pieces.iter().any(has) || self.patterns.iter().any(matches)
    }
}
