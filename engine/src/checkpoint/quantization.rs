//! How a checkpoint says that it is quantised, and what a caller may ask for instead.

use std::fmt;
use std::path::Path;

use everyarch_backend_api::{GROUP_ALIGNMENT, Packing, Result};
use serde::de::DeserializeOwned;

use super::JsonFile;
use super::exclusions::Exclusions;
use super::source::{AWQ_CONFIG, QUANTIZE_CONFIG};

const WAY_OUT: &str = "use a GPTQ or AWQ checkpoint, or the 16-bit one with --quantization int8";

/// The form of the layers' matrices on the device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Quantization {
    /// Rounds a 16-bit checkpoint to 8 bits as it loads.
    Int8,
    /// Rounds a 16-bit checkpoint to 4 bits as it loads.
    Int4,
    /// Rounds any checkpoint to 8 bits as it loads, and activations too, so that matmuls run in integers.
    W8A8,
    /// Insists that the checkpoint is GPTQ, which is found without being asked for.
    Gptq,
    /// Insists that the checkpoint is AWQ, which is found without being asked for.
    Awq,
}

impl Quantization {
    /// What a 16-bit checkpoint is rounded to: in W8A8, only its experts.
    pub(crate) fn rounding(self) -> Option<Packing> {
        match self {
            Self::Int8 | Self::W8A8 => Some(Packing { bits: 8, group: 128 }),
            Self::Int4 => Some(Packing { bits: 4, group: 64 }),
            Self::Gptq | Self::Awq => None,
        }
    }
}

impl fmt::Display for Quantization {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Int8 => "int8",
            Self::Int4 => "int4",
            Self::W8A8 => "w8a8",
            Self::Gptq => "gptq",
            Self::Awq => "awq",
        })
    }
}

/// The layout of a packed module's tensors.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Method {
    /// GPTQ's first format, which stores each zero less one.
    Gptq,
    /// The same from GPTQModel, which subtracts from a whole word at once, so that a 0 borrows from the next.
    GptqBorrowing,
    GptqV2,
    /// AWQ's GEMM layout.
    Awq,
}

/// A quantised checkpoint's settings. The tensors have the last word: a module may be dense, or have
/// other bits or groups.
#[derive(Clone, Debug)]
pub(crate) struct PackedFormat {
    pub(super) method: Method,
    pub(super) bits: usize,
    /// Columns in a group, unless a row is one group.
    pub(super) group: Option<usize>,
    /// Whether a group's columns are scattered, so that `g_idx` is needed.
    pub(super) act_order: bool,
    pub(super) packs_head: bool,
    pub(super) exclusions: Exclusions,
}

impl PackedFormat {
    /// From `config.json`, and for what that leaves out from the quantiser's own file in `folder`.
    pub(crate) fn read(config: &JsonFile, folder: &Path) -> Result<Option<Self>> {
        let mut places = Places(config.object("quantization_config")?.into_iter().collect());
        for path in [QUANTIZE_CONFIG, AWQ_CONFIG].map(|name| folder.join(name)) {
            if path.exists() {
                places.0.push(JsonFile::read(&path)?);
            }
        }
        places.0.retain(|place| !place.is_empty());
        if places.0.is_empty() {
            return Ok(None);
        }
        let method = places.method()?;

        let (place, key) = places.find(&["bits", "w_bit"]);
        let bits = place.require::<u8>(key)?.into();
        if bits != 4 && (bits != 8 || method == Method::Awq) {
            return Err(place.unsupported(key).help("use GPTQ at 4 or 8 bits, or AWQ at 4"));
        }
        let (place, key) = places.find(&["group_size", "q_group_size"]);
        let group = match place.get::<i32>(key)?.unwrap_or(128) {
            -1 => None,
            size @ 1.. if (size as usize).is_multiple_of(GROUP_ALIGNMENT) => Some(size as usize),
            _ => {
                return Err(place
                    .unsupported(key)
                    .help("use a checkpoint whose groups are 32, 64, 128 or -1"));
            }
        };
        // With static groups, act-order only changes the order in which columns were rounded.
        let act_order =
            places.get(&["desc_act"])? == Some(true) && places.get(&["static_groups"])? != Some(true);
        let packs_head = places.get(&["lm_head"])? == Some(true);
        let exclusions = Exclusions::new(&places.any("modules_to_not_convert"), &places.any("dynamic"));
        Ok(Some(Self { method, bits, group, act_order, packs_head, exclusions }))
    }

    pub(crate) fn quantization(&self) -> Quantization {
        if self.method == Method::Awq { Quantization::Awq } else { Quantization::Gptq }
    }
}

impl fmt::Display for PackedFormat {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}-bit", self.quantization(), self.bits)?;
        self.group.map_or(Ok(()), |group| write!(f, " g{group}"))?;
        f.write_str(if self.act_order { " act-order" } else { "" })
    }
}

/// The objects that hold settings, best first. There is at least one.
struct Places(Vec<JsonFile>);

impl Places {
    /// Where a setting is, under any of its names, or else where it should be.
    fn find(&self, names: &[&'static str]) -> (&JsonFile, &'static str) {
        let mut pairs = self.0.iter().flat_map(|place| names.iter().map(move |&name| (place, name)));
        pairs.find(|(place, name)| place.has(name)).unwrap_or((&self.0[0], names[0]))
    }

    fn get<T: DeserializeOwned>(&self, names: &[&'static str]) -> Result<Option<T>> {
        let (place, key) = self.find(names);
        place.get(key)
    }

    /// A setting of any type, or `null`.
    fn any(&self, name: &'static str) -> serde_json::Value {
        self.get(&[name]).ok().flatten().unwrap_or_default()
    }

    /// A setting that must be one of `choices`, in any case, and by default is the first.
    fn choose<T: Copy>(&self, names: &[&'static str], choices: &[(&str, T)], help: &str) -> Result<T> {
        let (place, key) = self.find(names);
        let name = place.get::<String>(key)?.unwrap_or_else(|| choices[0].0.into());
        let found = choices.iter().find(|(choice, _)| choice.eq_ignore_ascii_case(&name));
        found.map(|&(_, value)| value).ok_or_else(|| place.unsupported(key).help(help))
    }

    /// `meta.quantizer` is a name with its version, or a list of them.
    fn is_from_gptqmodel(&self) -> bool {
        self.any("meta")["quantizer"].to_string().to_ascii_lowercase().contains("gptqmodel")
    }

    fn method(&self) -> Result<Method> {
        // The quantisers' own files do not name them, but only AWQ's has `w_bit`.
        let mut methods = [("gptq", false), ("awq", true)];
        if self.find(&["bits", "w_bit"]).1 == "w_bit" {
            methods.reverse();
        }
        // Methods such as `modelopt` do not say which format they hold.
        let help = format!("FP8, NVFP4, MXFP4 and compressed-tensors weights cannot be read: {WAY_OUT}");
        let is_awq = self.choose(&["quant_method"], &methods, &help)?;
        for place in &self.0 {
            let others = ["load_in_4bit", "load_in_8bit", "is_marlin_format", "adapter", "rotation"];
            place.refuse_set(&others, WAY_OUT)?;
        }
        self.choose(&["pack_dtype"], &[("int32", ())], "use a checkpoint that is packed in int32")?;
        if !is_awq {
            let first = if self.is_from_gptqmodel() { Method::GptqBorrowing } else { Method::Gptq };
            let formats = [("gptq", first), ("gptq_v2", Method::GptqV2)];
            return self.choose(
                &["checkpoint_format", "format"],
                &formats,
                "use one in the gptq or gptq_v2 format",
            );
        }
        let (place, key) = self.find(&["zero_point"]);
        if place.get(key)? == Some(false) {
            return Err(place.unsupported(key).help("use an AWQ checkpoint with zero points"));
        }
        let names = ["version", "checkpoint_format", "format"];
        self.choose(&names, &[("gemm", Method::Awq)], "use an AWQ checkpoint in the GEMM layout")
    }
}
