//! Finds the language model among a checkpoint's tensors, under each of the prefixes that are published.

use std::collections::{BTreeMap, BTreeSet};

use super::tensor::Tensor;

/// The module that turns tokens into rows.
pub(crate) const EMBEDDING: &str = "model.embed_tokens";
/// The module that turns rows into logits.
pub(crate) const HEAD: &str = "lm_head";

/// What the decoder's tensors may start with. The first that a checkpoint uses is its prefix.
const PREFIXES: [&str; 6] = [
    "model.language_model.model.",
    "model.language_model.",
    "language_model.model.",
    "language_model.",
    "model.",
    "",
];

/// Whether a module looks tokens up.
pub(super) fn is_table(module: &str) -> bool {
    module.starts_with(EMBEDDING)
}

/// Every name that a module may have in a checkpoint.
pub(super) fn published(module: &str) -> Vec<String> {
    let local = module.strip_prefix("model.").unwrap_or(module);
    PREFIXES.map(|prefix| format!("{prefix}{local}")).into()
}

/// The tensors of the decoder and its head, under the names that they have in a model with only text.
pub(super) fn language_model(tensors: BTreeMap<String, Tensor>) -> BTreeMap<String, Tensor> {
    let is_used = |prefix: &&str| {
        tensors.keys().any(|name| name.strip_prefix(prefix).is_some_and(|rest| rest.starts_with("layers.")))
    };
    let prefix = PREFIXES.into_iter().find(is_used).unwrap_or("model.");
    let (mut own, mut others, mut skipped) = (BTreeMap::new(), BTreeSet::new(), 0);
    for (name, tensor) in tensors {
        let local = name.trim_start_matches("model.").trim_start_matches("language_model.");
        let module = local.split('.').next().unwrap_or_default();
        // With no prefix, only the module's name tells the decoder from a value head or a draft head.
        let is_inside = !prefix.is_empty() || matches!(module, "embed_tokens" | "layers" | "norm");
        let key = match name.strip_prefix(prefix) {
            _ if module == HEAD => local.to_owned(),
            Some(rest) if is_inside => format!("model.{rest}"),
            _ => {
                others.insert(module.to_owned());
                skipped += 1;
                continue;
            }
        };
        own.insert(key, tensor);
    }
    if skipped > 0 {
        let others = Vec::from_iter(others).join(", ");
        tracing::warn!(
            "serving only the language model: skipping {skipped} tensors of {:.200}",
            others.escape_debug().to_string()
        );
    }
    own
}
