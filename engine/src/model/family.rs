//! What a family declares, and how a config chooses one.

use everyarch_backend_api::Result;
use serde_json::Value;

use super::config::Config;
use super::families::ALL;
use super::loader::Loader;
use crate::checkpoint::JsonFile;

/// A class of transformers, as `architectures` names it, and its `model_type`.
type Names = [&'static str; 2];

/// What each file of `families/` declares, as `FAMILY`.
#[derive(Debug)]
pub(super) struct Family {
    names: Names,
    /// A class that holds this model in `text_config`, beside towers for images or audio.
    multimodal: Option<Names>,
    /// The defaults of its config class, where they differ from Llama's.
    pub(super) defaults: fn() -> Value,
    /// Reads the family's own keys, and writes one rank's program.
    pub(super) build: fn(&Config, &Loader<'_>) -> Result<()>,
    /// Its activations pass 65,504 even if a checkpoint's weights are in f16.
    pub(super) overflows_f16: bool,
}

impl Family {
    pub(super) const fn new(
        architecture: &'static str,
        model_type: &'static str,
        defaults: fn() -> Value,
        build: fn(&Config, &Loader<'_>) -> Result<()>,
    ) -> Self {
        Self { names: [architecture, model_type], multimodal: None, defaults, build, overflows_f16: false }
    }

    pub(super) const fn nested_in(self, architecture: &'static str, model_type: &'static str) -> Self {
        Self { multimodal: Some([architecture, model_type]), ..self }
    }

    pub(super) const fn overflowing_f16(self) -> Self {
        Self { overflows_f16: true, ..self }
    }

    /// The family of a whole config, and whether its language model is described by `text`.
    pub(super) fn of(config: &JsonFile, text: Option<&JsonFile>) -> Result<(&'static Self, bool)> {
        let architectures: Vec<String> = config.get("architectures")?.unwrap_or_default();
        let (key, given) = match (architectures.is_empty(), config.get("model_type")?) {
            (false, _) => ("architectures", architectures),
            (true, Some(model_type)) => ("model_type", vec![model_type]),
            (true, None) => return Err(config.missing("architectures")),
        };
        let is_given = |names: Names| {
            let own = names[usize::from(key == "model_type")];
            let headless = own.replace("ForCausalLM", "Model");
            // The first Llama conversions spell it `LLaMAForCausalLM`.
            given.iter().any(|name| name.eq_ignore_ascii_case(own) || *name == headless)
        };
        let outer = ALL.iter().find(|family| family.multimodal.is_some_and(is_given));
        let Some(family) = outer.or_else(|| ALL.iter().find(|family| is_given(family.names))) else {
            let known = ALL.iter().flat_map(|family| [family.names].into_iter().chain(family.multimodal));
            let known = Vec::from_iter(known.map(|[architecture, _]| architecture)).join(", ");
            return Err(config.unsupported(key).help(format!("use a model that is one of {known}")));
        };
        let (Some([_, outer_type]), Some(text)) = (family.multimodal, text) else {
            return Ok((family, outer.is_some()));
        };
        // One class may hold language models of several families.
        match text.get::<String>("model_type")?.filter(|name| name != outer_type) {
            None => Ok((family, true)),
            Some(name) => match ALL.iter().find(|family| family.names[1] == name) {
                Some(family) => Ok((family, true)),
                None => {
                    Err(text.unsupported("model_type").help(format!("use a model with {}", family.names[1])))
                }
            },
        }
    }
}
