//! The settings of NVIDIA's ModelOpt: in `config.json`, in `hf_quant_config.json`, or in both.

use everyarch_backend_api::Result;

use super::compressed_tensors;
use super::modules::Modules;
use super::schemes::{Scheme, Schemes};
use crate::checkpoint::{JsonFile, Quantization};

const ALGORITHM: &str = "quant_algo";
const LAYERS: &str = "quantized_layers";

/// `file` counts only if `place` names no format.
pub(super) fn read(place: &JsonFile, file: Option<JsonFile>) -> Result<Schemes> {
    let place = &place.object("quantization")?.unwrap_or_else(|| place.clone());
    let algorithm = place.get::<String>(ALGORITHM)?.filter(|name| name != "MIXED_PRECISION");
    let targets = match (place.object(LAYERS)?, algorithm, file) {
        (Some(layers), ..) => {
            let target = |name: &str| {
                let layer = layers.object(name)?.ok_or_else(|| layers.missing(name))?;
                Ok((scheme(&layer)?, name.to_owned()))
            };
            layers.keys().map(target).collect::<Result<_>>()?
        }
        (None, Some(_), _) => vec![(scheme(place)?, "Linear".into())],
        (None, None, Some(file)) => return read(&file, None),
        (None, None, None) if place.has(ALGORITHM) && !place.has("config_groups") => {
            return Err(place.missing(LAYERS));
        }
        (None, None, None) => compressed_tensors::targets(place)?,
    };
    let list = |key| place.get::<Vec<String>>(key).map(Option::unwrap_or_default);
    let ignored = Modules::listed([list("ignore")?, list("exclude_modules")?].concat());
    Schemes::new(Quantization::ModelOpt, place, targets, ignored)
}

/// The weights' format under `quant_algo`. The names that share one differ in how activations may be rounded.
fn scheme(place: &JsonFile) -> Result<Scheme> {
    Ok(match place.require::<String>(ALGORITHM)?.to_ascii_uppercase().as_str() {
        "FP8" | "FP8_PER_CHANNEL_PER_TOKEN" => Scheme::Fp8 { block: None },
        "FP8_PB_WO" => Scheme::Fp8 { block: Some([128, 128]) },
        "MXFP8" => Scheme::Fp8 { block: Some([1, 32]) },
        "MXFP4" | "W4A16_MXFP4" | "W4A8_MXFP4_FP8" => Scheme::Mxfp4,
        "NVFP4" | "W4A16_NVFP4" | "W4A8_NVFP4_FP8" => match place.get::<usize>("group_size")? {
            None | Some(16) => Scheme::Nvfp4,
            Some(_) => return Err(place.unsupported("group_size").help("use NVFP4 in groups of 16")),
        },
        _ => return Err(place.unsupported(ALGORITHM).help("use a checkpoint in FP8, NVFP4 or MXFP4")),
    })
}
