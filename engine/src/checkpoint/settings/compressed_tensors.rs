//! The settings of compressed-tensors, which llm-compressor writes. What they say of activations and of the KV
//! cache is for other engines' kernels, and changes no weight.

use everyarch_backend_api::Result;
use serde_json::Value;

use super::modules::Modules;
use super::schemes::{Scheme, Schemes, checked_block};
use crate::checkpoint::{JsonFile, Quantization};

const FORMATS: [&str; 9] = [
    "dense",
    "float-quantized",
    "int-quantized",
    "mixed-precision",
    "mxfp4-pack-quantized",
    "mxfp8-quantized",
    "naive-quantized",
    "nvfp4-pack-quantized",
    "pack-quantized",
];
const SCHEMES: &str = "use a checkpoint whose weights are FP8, NVFP4, MXFP4, or integers of 4 or 8 bits";

pub(super) fn read(place: &JsonFile) -> Result<Schemes> {
    check_format(place, &FORMATS)?;
    if let Some(sparsity) = place.object("sparsity_config")? {
        check_format(&sparsity, &["dense"])?;
    }
    if place.get::<Value>("transform_config")?.is_some_and(|transforms| has_online_transform(&transforms)) {
        return Err(place
            .unsupported("transform_config")
            .help("use a checkpoint that does not rotate its activations as it runs"));
    }
    let ignored = Modules::listed(place.get::<Vec<String>>("ignore")?.unwrap_or_default());
    Schemes::new(Quantization::CompressedTensors, place, targets(place)?, ignored)
}

fn check_format(place: &JsonFile, known: &[&str]) -> Result<()> {
    match place.get::<String>("format")? {
        Some(format) if !known.contains(&format.as_str()) => Err(place.unsupported("format").help(SCHEMES)),
        _ => Ok(()),
    }
}

/// Whether any transform is of activations. Those of weights are already in the files.
fn has_online_transform(transforms: &Value) -> bool {
    let groups = transforms["config_groups"].as_object().into_iter().flat_map(|groups| groups.values());
    let mut uses = groups.filter_map(|group| group["apply"].as_array()).flatten();
    uses.any(|it| !it["location"].as_str().is_some_and(|location| location.starts_with("weight_")))
}

/// Each target of `config_groups` whose weights are quantised, with their scheme.
pub(super) fn targets(place: &JsonFile) -> Result<Vec<(Scheme, String)>> {
    let mut targets = Vec::new();
    let Some(groups) = place.object("config_groups")? else { return Ok(targets) };
    for name in groups.keys() {
        let Some(group) = groups.object(name)? else { continue };
        let Some(weights) = group.object("weights")? else { continue };
        check_format(&group, &FORMATS)?;
        let scheme = scheme(&weights)?;
        targets.extend(group.require::<Vec<String>>("targets")?.into_iter().map(|target| (scheme, target)));
    }
    Ok(targets)
}

fn scheme(weights: &JsonFile) -> Result<Scheme> {
    const GROUP: &str = "group_size";
    const BLOCK: &str = "block_structure";
    let refuse = |key| Err(weights.unsupported(key).help(SCHEMES));
    let text = |key| weights.get::<String>(key).map(|text| text.map(|text| text.to_ascii_lowercase()));
    let group = weights.get::<i32>(GROUP)?.filter(|&size| size != -1);
    let block = || match text("strategy")?.as_deref() {
        Some("tensor" | "channel") => Ok(None),
        None if group.is_none() && !weights.has(BLOCK) => Ok(None),
        Some("block") | None if weights.has(BLOCK) => {
            checked_block(weights, BLOCK, weights.require(BLOCK)?).map(Some)
        }
        Some("group") | None => checked_block(weights, GROUP, [1, weights.require(GROUP)?]).map(Some),
        _ => Err(weights.unsupported("strategy").help("use one by tensor, channel, group or block")),
    };
    let symmetric = weights.get("symmetric")? != Some(false);
    let bits = weights.get::<usize>("num_bits")?.unwrap_or(8);
    match (text("type")?.as_deref().unwrap_or("int"), bits, group) {
        ("int", 4 | 8, _) => {
            // With the other orders, only the order in which columns were rounded changes.
            let order = weights.get::<Value>("actorder")?.unwrap_or_default();
            let act_order = order == true || order == "group" || order == "dynamic";
            Ok(Scheme::Integer { bits, block: block()?, symmetric, act_order })
        }
        ("float", ..) if !symmetric => refuse("symmetric"),
        ("float", 8, _) => Ok(Scheme::Fp8 { block: block()? }),
        ("float", 4, Some(16)) => Ok(Scheme::Nvfp4),
        ("float", 4, Some(32)) => Ok(Scheme::Mxfp4),
        ("float", 4, _) => refuse(GROUP),
        ("int" | "float", ..) => refuse("num_bits"),
        _ => refuse("type"),
    }
}
