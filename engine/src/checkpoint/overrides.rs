//! `--hf-overrides`: keys that replace those of `config.json`.

use serde_json::{Map, Value};

use super::TEXT_CONFIG;

const THETA: &str = "rope_theta";
const PARAMETERS: &str = "rope_parameters";
const ROPE_OBJECTS: [&str; 2] = [PARAMETERS, "rope_scaling"];

/// Where the language model has a config of its own, it takes the overrides too, so that none is lost on the
/// outer one. As in vLLM, an override of that config changes only the keys that it names.
pub(super) fn apply(fields: &mut Map<String, Value>, mut overrides: Map<String, Value>) {
    if let Some(Value::Object(text)) = fields.get_mut(TEXT_CONFIG) {
        let mut inner = overrides.clone();
        inner.retain(|key, _| !["model_type", TEXT_CONFIG].contains(&key.as_str()));
        if let Some(Value::Object(own)) = overrides.get(TEXT_CONFIG) {
            inner.extend(own.clone());
            overrides.remove(TEXT_CONFIG);
        }
        apply(text, inner);
    }
    make_way_for_rope(fields, &overrides);
    fields.extend(overrides);
}

/// The overrides may be in the other generation's spelling: new scaling must replace the old and keep its
/// base, and a new base must not lose to the old.
fn make_way_for_rope(fields: &mut Map<String, Value>, overrides: &Map<String, Value>) {
    // With a RoPE for each type of layer, the old spelling describes the layers that see every token.
    if let Some(full) =
        fields.get_mut(PARAMETERS).and_then(|all| all.get_mut("full_attention")?.as_object_mut())
    {
        full.extend(overrides.get(THETA).map(|theta| (THETA.into(), theta.clone())));
        return;
    }
    let rescaled = ROPE_OBJECTS.iter().any(|&key| overrides.contains_key(key));
    for key in ROPE_OBJECTS {
        let object = fields.get_mut(key).and_then(Value::as_object_mut);
        if let Some(theta) = object.and_then(|object| object.remove(THETA)).filter(|theta| !theta.is_null()) {
            fields.insert(THETA.into(), theta);
        }
        if rescaled {
            fields.remove(key);
        }
    }
}
