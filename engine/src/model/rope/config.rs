//! The RoPE settings of `config.json`.

use everyarch_backend_api::{QueryGrowth, Result};

use super::{RopeConfig, RopeScaling};
use crate::checkpoint::{JsonFile, MAX_POSITIONS};
use crate::model::config::Config;

const ORIGINAL: &str = "original_max_position_embeddings";
const THETA: &str = "rope_theta";
const SHARE: &str = "partial_rotary_factor";
const GROWTH: &str = "llama_4_scaling_beta";
const SCALING: &str = "rope_scaling";
const PARAMETERS: &str = "rope_parameters";
const LAYER_TYPES: [&str; 2] = ["full_attention", "sliding_attention"];

/// How a family's RoPE differs from Llama's.
#[derive(Clone, Copy, Default)]
pub(crate) struct RopeOptions {
    /// It reads `partial_rotary_factor`.
    pub(crate) partial: bool,
    /// Neighbouring elements turn together.
    pub(crate) interleaved: bool,
    /// It reads `llama_4_scaling_beta`.
    pub(crate) query_growth: bool,
    /// It has three axes for images, by `mrope_section`. For text they coincide, and make the usual RoPE.
    pub(crate) multimodal: bool,
    /// Its other names for the type `longrope`.
    pub(crate) longrope_names: &'static [&'static str],
}

/// A RoPE for each type of layer.
pub(crate) struct LayerRopes([RopeConfig; 2]);

impl LayerRopes {
    /// That of a layer with this window.
    pub(crate) fn of(&self, window: Option<usize>) -> &RopeConfig {
        &self.0[usize::from(window.is_some())]
    }
}

impl Config {
    /// Llama's RoPE, for every layer.
    pub(crate) fn rope(&self) -> Result<RopeConfig> {
        self.rope_with(RopeOptions::default())
    }

    /// transformers 4 writes `rope_theta` and `rope_scaling`, and transformers 5 puts both in
    /// `rope_parameters`. Where a file has both objects, `rope_scaling` wins, as it does there.
    pub(crate) fn rope_with(&self, options: RopeOptions) -> Result<RopeConfig> {
        let objects = [self.object(SCALING)?, self.object(PARAMETERS)?];
        let objects: Vec<_> = objects.into_iter().flatten().filter(|object| !object.is_empty()).collect();
        let mut rope = self.read_rope(&objects, self.positive(THETA, Some(10_000.0))?, options)?;
        // As vLLM reads it, `max_position_embeddings` is from before linear scaling.
        if let RopeScaling::Linear { factor } = rope.scaling {
            rope.context = scaled(self.positions, factor);
        }
        Ok(rope)
    }

    /// The entries of `rope_parameters` for each type of layer. In transformers 4's spelling, `rope_theta` and
    /// `rope_scaling` are for the full layers, and the sliding ones have `sliding_theta` and no scaling.
    pub(crate) fn layer_ropes(&self, sliding_theta: f32) -> Result<LayerRopes> {
        let parameters = self.object(PARAMETERS)?;
        if parameters.iter().flat_map(JsonFile::keys).any(|key| ["rope_type", "type", THETA].contains(&key)) {
            return Err(
                self.invalid(PARAMETERS, "an object for full_attention and one for sliding_attention")
            );
        }
        let [full, sliding] =
            LAYER_TYPES.map(|key| parameters.as_ref().map_or(Ok(None), |all| all.object(key)));
        let full = self.object(SCALING)?.into_iter().chain(full?).reduce(JsonFile::or);
        let read =
            |object: Option<_>, theta| self.read_rope(object.as_slice(), theta, RopeOptions::default());
        Ok(LayerRopes([read(full, self.positive(THETA, Some(10_000.0))?)?, read(sliding?, sliding_theta)?]))
    }

    /// The first of `objects` gives the scaling. The other settings come from the first that has them.
    fn read_rope(&self, objects: &[JsonFile], theta: f32, options: RopeOptions) -> Result<RopeConfig> {
        let holder = |key| objects.iter().find(|object| object.has(key));
        for object in objects {
            let help = "use a model that rotates every layer and position in the same way";
            object.refuse_set(&LAYER_TYPES, help)?;
            object.refuse_set(if options.multimodal { &[] } else { &["mrope_section"] }, help)?;
            object.refuse_set(if options.query_growth { &[] } else { &[GROWTH] }, help)?;
        }
        let place = holder(SHARE).unwrap_or(self);
        let mut rope = RopeConfig {
            theta: holder(THETA).map_or(Ok(theta), |object| object.positive(THETA, None))?,
            scaling: RopeScaling::None,
            share: place.get(SHARE)?.unwrap_or(1.0),
            interleaved: options.interleaved,
            query_growth: holder(GROWTH).map(|object| query_growth(self, object)).transpose()?,
            context: self.positions,
        };
        if !(0.0..=1.0).contains(&rope.share) {
            return Err(place.invalid(SHARE, "from 0 to 1"));
        }
        if let Some(object) = objects.first() {
            rope.scaling = scaling(self, object, rope.pairs(self.shape.head_dim), options)?;
        }
        if rope.share != 1.0 && !options.partial && !matches!(rope.scaling, RopeScaling::Proportional { .. })
        {
            return Err(place.unsupported(SHARE).help("use a model of this family that rotates whole heads"));
        }
        // As vLLM reads them, YaRN's own numbers replace `max_position_embeddings`.
        if let RopeScaling::Yarn { factor, original_context, .. } = rope.scaling {
            rope.context = scaled(original_context, factor);
        }
        Ok(rope)
    }
}

fn scaled(positions: usize, factor: f32) -> usize {
    ((positions as f64 * f64::from(factor)) as usize).clamp(1, MAX_POSITIONS)
}

fn original_context(config: &Config, object: &JsonFile) -> Result<usize> {
    let inner = object.size(ORIGINAL, Some(config.positions), MAX_POSITIONS)?;
    config.size(ORIGINAL, Some(inner), MAX_POSITIONS)
}

fn query_growth(config: &Config, object: &JsonFile) -> Result<QueryGrowth> {
    let beta: f32 = object.require(GROWTH)?;
    if !(beta.is_finite() && beta >= 0.0) {
        return Err(object.invalid(GROWTH, "0 or more"));
    }
    Ok(QueryGrowth { beta, period: original_context(config, object)? })
}

fn scaling(config: &Config, object: &JsonFile, pairs: usize, options: RopeOptions) -> Result<RopeScaling> {
    let (positions, original_context) = (config.positions, || original_context(config, object));
    let key = if object.get::<String>("rope_type")?.is_some() { "rope_type" } else { "type" };
    match object.get::<String>(key)?.map(|name| name.to_ascii_lowercase()).as_deref() {
        None if object.get::<f64>("factor")?.is_some() => Err(object.missing("rope_type")),
        // Dynamic scaling begins past `positions`. There a token's keys would depend on the length of its step.
        None | Some("default" | "dynamic") => Ok(RopeScaling::None),
        Some("proportional") => {
            Ok(RopeScaling::Proportional { factor: object.positive("factor", Some(1.0))? })
        }
        Some(name) if name == "longrope" || options.longrope_names.contains(&name) => {
            longrope(object, positions, original_context()?, pairs)
        }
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

fn longrope(
    object: &JsonFile,
    positions: usize,
    original_context: usize,
    pairs: usize,
) -> Result<RopeScaling> {
    let [short, long] = ["short_factor", "long_factor"].map(|key| {
        let factors: Vec<f32> = object.require(key)?;
        let is_sound =
            factors.len() == pairs && factors.iter().all(|&factor| factor.is_normal() && factor > 0.0);
        if is_sound { Ok(factors) } else { Err(object.invalid(key, format!("{pairs} positive numbers"))) }
    });
    let factor = object.positive("factor", Some(positions as f32 / original_context as f32))?;
    let magnitude = (1.0 + factor.max(1.0).log(original_context.max(2) as f32)).sqrt();
    Ok(RopeScaling::LongRope {
        short: short?,
        long: long?,
        magnitude: object.positive("attention_factor", Some(magnitude))?,
        original_context,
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
