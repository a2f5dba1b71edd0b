//! The RoPE settings of `config.json`.

use everyarch_backend_api::Result;
use serde_json::{Map, Value};

use super::{JsonFile, MAX_POSITIONS};
use crate::model::rope::{RopeConfig, RopeScaling};

const ORIGINAL: &str = "original_max_position_embeddings";
const OBJECTS: [&str; 2] = ["rope_scaling", "rope_parameters"];

/// transformers 4 writes `rope_theta` and `rope_scaling`, and transformers 5 puts both in
/// `rope_parameters`. Where a file has both objects, `rope_scaling` wins, as it does there.
pub(super) fn parse(file: &JsonFile, positions: usize, head_size: usize) -> Result<RopeConfig> {
    let objects = [file.object(OBJECTS[0])?, file.object(OBJECTS[1])?];
    let objects: Vec<_> = objects.into_iter().flatten().filter(|object| !object.is_empty()).collect();
    let mut theta = 10_000.0;
    for place in [file].into_iter().chain(objects.iter().rev()) {
        theta = place.positive("rope_theta", Some(theta))?;
        if place.get::<f64>("partial_rotary_factor")?.is_some_and(|share| share != 1.0) {
            return Err(place
                .unsupported("partial_rotary_factor")
                .help("use a model that rotates whole heads"));
        }
        place.refuse_set(
            &["full_attention", "sliding_attention", "mrope_section", "llama_4_scaling_beta"],
            "use a model that rotates every layer and position in the same way",
        )?;
    }
    let scaling = objects
        .first()
        .map_or(Ok(RopeScaling::None), |object| scaling(file, object, positions, head_size / 2))?;
    Ok(RopeConfig { theta, scaling })
}

/// Clears the way for `overrides`, which may be in the other generation's spelling: new scaling must
/// replace the old and keep its base, and a new base must not lose to the old.
pub(super) fn make_way(fields: &mut Map<String, Value>, overrides: &Map<String, Value>) {
    let rescaled = OBJECTS.iter().any(|&key| overrides.contains_key(key));
    for key in OBJECTS.into_iter().rev() {
        let object = fields.get_mut(key).and_then(Value::as_object_mut);
        if let Some(theta) =
            object.and_then(|object| object.remove("rope_theta")).filter(|theta| !theta.is_null())
        {
            fields.insert("rope_theta".into(), theta);
        }
        if rescaled {
            fields.remove(key);
        }
    }
}

fn scaling(file: &JsonFile, object: &JsonFile, positions: usize, pairs: usize) -> Result<RopeScaling> {
    let original_context = || {
        let inner = object.size(ORIGINAL, Some(positions), MAX_POSITIONS)?;
        file.size(ORIGINAL, Some(inner), MAX_POSITIONS)
    };
    let key = if object.get::<String>("rope_type")?.is_some() { "rope_type" } else { "type" };
    match object.get::<String>(key)?.map(|name| name.to_ascii_lowercase()).as_deref() {
        None if object.get::<f64>("factor")?.is_some() => Err(object.missing("rope_type")),
        // Dynamic scaling begins past `positions`. There a token's keys would depend on the length of its step.
        None | Some("default" | "dynamic") => Ok(RopeScaling::None),
        Some("proportional") => {
            let factors = vec![object.positive("factor", Some(1.0))?; pairs];
            Ok(RopeScaling::PerPair { factors, magnitude: 1.0, context: positions })
        }
        Some("longrope") => longrope(object, positions, original_context()?, pairs),
        Some("linear") => Ok(RopeScaling::Linear { factor: object.positive("factor", None)? }),
        Some("llama3") => {
            let low_freq_factor = object.positive("low_freq_factor", None)?;
            let high_freq_factor = object.positive("high_freq_factor", None)?;
            if high_freq_factor < low_freq_factor {
                return Err(object.invalid("high_freq_factor", "at least low_freq_factor"));
            }
            let (factor, original_context) = (object.positive("factor", None)?, original_context()?);
            Ok(RopeScaling::Llama3 { factor, low_freq_factor, high_freq_factor, original_context })
        }
        Some("yarn") => yarn(object, positions, original_context()?),
        Some(_) => Err(object.unsupported(key).help(
            "use a model whose RoPE type is default, linear, dynamic, llama3, yarn, longrope or proportional",
        )),
    }
}

/// Past the original context every position takes `long_factor`, cached ones too. So the context ends there,
/// unless the two lists are the same.
fn longrope(
    object: &JsonFile,
    positions: usize,
    original_context: usize,
    pairs: usize,
) -> Result<RopeScaling> {
    let [factors, long] = ["short_factor", "long_factor"].map(|key| {
        let factors: Vec<f32> = object.require(key)?;
        let is_sound =
            factors.len() == pairs && factors.iter().all(|&factor| factor.is_normal() && factor > 0.0);
        if is_sound { Ok(factors) } else { Err(object.invalid(key, format!("{pairs} positive numbers"))) }
    });
    let factors = factors?;
    let factor = object.positive("factor", Some(positions as f32 / original_context as f32))?;
    let magnitude = (1.0 + factor.max(1.0).log(original_context.max(2) as f32)).sqrt();
    Ok(RopeScaling::PerPair {
        context: if factors == long? { positions } else { original_context.min(positions) },
        magnitude: object.positive("attention_factor", Some(magnitude))?,
        factors,
    })
}

/// As in transformers, `attn_factor` and `extrapolation_factor` are not read.
fn yarn(object: &JsonFile, positions: usize, original_context: usize) -> Result<RopeScaling> {
    // As in transformers, a zero means the default.
    let optional = |key| match object.get::<f32>(key)? {
        None | Some(0.0) => Ok(None),
        Some(_) => object.positive(key, None).map(Some),
    };
    let implied = object.is_null("factor").then_some(positions as f32 / original_context as f32);
    let factor = object.positive("factor", implied)?;
    let growth = |weight: f32| 1.0 + 0.1 * weight * factor.max(1.0).ln();
    let magnitude = match (optional("mscale")?, optional("mscale_all_dim")?) {
        (Some(mscale), Some(all)) => growth(mscale) / growth(all),
        _ => growth(1.0),
    };
    Ok(RopeScaling::Yarn {
        factor,
        beta_slow: optional("beta_slow")?.unwrap_or(1.0),
        beta_fast: optional("beta_fast")?.unwrap_or(32.0),
        truncate: object.get("truncate")?.unwrap_or(true),
        magnitude: object.positive("attention_factor", Some(magnitude))?,
        original_context,
    })
}
