//! The settings of GPTQ and AWQ.

use std::fmt;

use everyarch_backend_api::{GROUP_ALIGNMENT, Result};
use serde::de::DeserializeOwned;

use super::WAY_OUT;
use super::modules::Modules;
use super::schemes::Scheme;
use crate::checkpoint::names::{self, HEAD};
use crate::checkpoint::{JsonFile, Quantization};

/// The layout of a packed module's tensors.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::checkpoint) enum Method {
    /// GPTQ's first format, which stores each zero less one.
    Gptq,
    /// The same from GPTQModel, which subtracts from a whole word at once, so that a 0 borrows from the next.
    GptqBorrowing,
    GptqV2,
    /// AWQ's GEMM layout.
    Awq,
}

/// The tensors have the last word: a module may be dense, or have other bits or groups.
#[derive(Clone, Debug)]
pub(in crate::checkpoint) struct PackedFormat {
    pub(in crate::checkpoint) method: Method,
    pub(in crate::checkpoint) bits: usize,
    /// Columns in a group, unless a row is one group.
    pub(in crate::checkpoint) group: Option<usize>,
    /// Whether a group's columns are scattered, so that `g_idx` is needed.
    pub(in crate::checkpoint) act_order: bool,
    packs_head: bool,
    exclusions: Modules,
}

impl PackedFormat {
    /// From the objects that hold settings, best first.
    pub(super) fn read(places: Vec<JsonFile>) -> Result<Option<Self>> {
        let mut places = Places(places);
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
        let exclusions = Modules::excluded(&places.any("modules_to_not_convert"), &places.any("dynamic"));
        Ok(Some(Self { method, bits, group, act_order, packs_head, exclusions }))
    }

    /// The one that `module` is said to have.
    pub(super) fn scheme(&self, module: &str) -> Option<Scheme> {
        let Self { bits, group, act_order, .. } = *self;
        let is_packed = if module == HEAD { self.packs_head } else { !names::is_table(module) };
        let scheme =
            Scheme::Integer { bits, block: group.map(|size| [1, size]), symmetric: false, act_order };
        (is_packed && !self.exclusions.contain(module)).then_some(scheme)
    }

    pub(super) fn quantization(&self) -> Quantization {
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
        let is_awq = self.choose(&["quant_method"], &methods, WAY_OUT)?;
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
