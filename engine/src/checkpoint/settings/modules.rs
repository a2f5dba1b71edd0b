//! The sets of modules that a quantiser's settings name. They only size a model before its download, so an entry
//! that makes no sense is passed over.

use std::collections::HashSet;

use fancy_regex::{Regex, RegexBuilder};
use serde_json::Value;

use crate::checkpoint::names;

/// Patterns come from a file, so both their number and their work are bounded.
const MAX_PATTERNS: usize = 256;
const MAX_BACKTRACKING: usize = 1000;

#[derive(Clone, Debug, Default)]
pub(super) struct Modules {
    /// Whole names of modules, or of their classes in PyTorch.
    names: HashSet<String>,
    /// Starts of names.
    prefixes: Vec<String>,
    /// Pieces of names.
    pieces: Vec<String>,
    patterns: Vec<Regex>,
}

/// How a set names a module. Where several do, the earliest way counts.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Mention {
    Name,
    Pattern,
    Class,
}

impl Modules {
    /// From transformers' `modules_to_not_convert`, and GPTQModel's `dynamic`, whose keys exclude if they start
    /// with `-:`.
    pub(super) fn excluded(not_converted: &Value, dynamic: &Value) -> Self {
        let pieces = not_converted.as_array().into_iter().flatten().filter_map(Value::as_str);
        let keys = dynamic.as_object().into_iter().flat_map(|object| object.keys());
        // transformers also reads the first list as patterns, such as `model.layers.*.self_attn`.
        let wildcards = pieces.clone().filter(|piece| piece.contains('*'));
        let mut set = Self::default();
        keys.filter_map(|key| key.strip_prefix("-:")).chain(wildcards).for_each(|it| set.add_pattern(it));
        set.pieces = pieces.map(|piece| piece.replace("language_model.", "")).collect();
        set
    }

    /// From a list of names, classes, compressed-tensors' patterns after `re:`, and ModelOpt's with `*`.
    pub(super) fn listed<T: AsRef<str>>(entries: impl IntoIterator<Item = T>) -> Self {
        let mut set = Self::default();
        for entry in entries {
            let entry = entry.as_ref();
            match (entry.strip_prefix("re:"), entry.split_once('*')) {
                (Some(pattern), _) => set.add_pattern(pattern),
                (None, None) => _ = set.names.insert(entry.into()),
                (None, Some((prefix, ""))) => set.prefixes.push(prefix.into()),
                (None, Some(_)) => {
                    let pieces: Vec<_> = entry.split('*').map(fancy_regex::escape).collect();
                    set.add_pattern(&(pieces.join(".*") + "$"));
                }
            }
        }
        set
    }

    fn add_pattern(&mut self, pattern: &str) {
        if self.patterns.len() < MAX_PATTERNS {
            let mut builder = RegexBuilder::new(&format!("^(?:{pattern})"));
            self.patterns.extend(builder.backtrack_limit(MAX_BACKTRACKING).build());
        }
    }

    pub(super) fn mention(&self, module: &str) -> Option<Mention> {
        // Only whole names count: Mixtral's "gate" means the router, and no `gate_proj`.
        let has = |piece: &String| {
            let ends =
                |(at, _)| piece.ends_with('.') || !module[at + piece.len()..].starts_with(|c| c != '.');
            module.match_indices(piece.as_str()).any(ends)
        };
        let mut names = names::published(module);
        // In transformers, a layer's experts are one module.
        let layer = module.split_once(".experts.").map(|(layer, _)| format!("{layer}.experts"));
        names.extend(layer.iter().flat_map(|experts| names::published(experts)));
        let fits = |name: &String| {
            self.prefixes.iter().any(|prefix| name.starts_with(prefix))
                || self.patterns.iter().any(|pattern| pattern.is_match(name).unwrap_or(false))
        };
        if names.iter().any(|name| self.names.contains(name)) || self.pieces.iter().any(has) {
            Some(Mention::Name)
        } else if names.iter().any(fits) {
            Some(Mention::Pattern)
        } else {
            let class = if names::is_table(module) { "Embedding" } else { "Linear" };
            self.names.contains(class).then_some(Mention::Class)
        }
    }

    pub(super) fn contain(&self, module: &str) -> bool {
        self.mention(module).is_some()
    }
}
