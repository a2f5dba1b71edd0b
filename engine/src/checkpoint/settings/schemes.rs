//! The ways in which a matrix can be quantised, and which modules a checkpoint's settings give each.

use std::fmt;
use std::sync::Arc;

use everyarch_backend_api::blocks::BlockFormat;
use everyarch_backend_api::{ErrorKind, GROUP_ALIGNMENT, Result};
use serde_json::Value;

use super::modules::Modules;
use crate::checkpoint::names::HEAD;
use crate::checkpoint::{Grouping, JsonFile, Quantization, Storage};

/// Each is tried on every module's tensors, and real checkpoints have two or three.
const MAX_SCHEMES: usize = 32;

/// A `block` is the rows and columns that share a scale. Without one, a row or a whole tensor does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::checkpoint) enum Scheme {
    Fp8 { block: Option<[usize; 2]> },
    Nvfp4,
    Mxfp4,
    Integer { bits: usize, block: Option<[usize; 2]>, symmetric: bool, act_order: bool },
}

impl Scheme {
    pub(in crate::checkpoint) fn storage(self, columns: usize) -> Storage {
        match self {
            Self::Fp8 { block } => {
                Storage::Blocks(BlockFormat::fp8(block.map_or(BlockFormat::WHOLE_ROW, |[_, width]| width)))
            }
            Self::Nvfp4 => Storage::Blocks(BlockFormat::NVFP4),
            Self::Mxfp4 => Storage::Blocks(BlockFormat::MXFP4),
            Self::Integer { bits, block, act_order, .. } => {
                let mut grouping =
                    Grouping::in_order(bits, columns, block.map_or(columns, |[_, width]| width));
                if act_order {
                    shuffle(Arc::make_mut(&mut grouping.ids));
                }
                Storage::Integer(grouping)
            }
        }
    }
}

/// Scatters groups as act-order does, and alike for stacked modules. The generator is Knuth's for MMIX.
fn shuffle(ids: &mut [u32]) {
    let mut state = 0u64;
    for last in (1..ids.len()).rev() {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        ids.swap(last, (((state >> 32) * (last as u64 + 1)) >> 32) as usize);
    }
}

impl fmt::Display for Scheme {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (name, block, act_order) = match *self {
            Self::Fp8 { block } => ("fp8".into(), block, false),
            Self::Nvfp4 => ("nvfp4".into(), None, false),
            Self::Mxfp4 => ("mxfp4".into(), None, false),
            Self::Integer { bits, block, act_order, .. } => (format!("int{bits}"), block, act_order),
        };
        match block {
            None => f.write_str(&name)?,
            Some([1, columns]) => write!(f, "{name} g{columns}")?,
            Some([rows, columns]) => write!(f, "{name} {rows}x{columns}")?,
        }
        f.write_str(if act_order { " act-order" } else { "" })
    }
}

/// Refuses a block, given under `key`, that backends cannot take.
pub(super) fn checked_block(place: &JsonFile, key: &str, block: [u32; 2]) -> Result<[usize; 2]> {
    match block.map(|size| size as usize) {
        [rows @ (1..), columns @ 1..BlockFormat::WHOLE_ROW] if columns.is_multiple_of(GROUP_ALIGNMENT) => {
            Ok([rows, columns])
        }
        _ => {
            Err(place.unsupported(key).help("use a checkpoint whose scales are for a multiple of 32 columns"))
        }
    }
}

/// The schemes of a checkpoint that is neither GPTQ nor AWQ, each with its modules.
#[derive(Clone, Debug)]
pub(in crate::checkpoint) struct Schemes {
    pub(super) quantization: Quantization,
    targets: Vec<(Scheme, Modules)>,
    ignored: Modules,
}

impl Schemes {
    /// `targets` are entries of a [list](Modules::listed), from the settings in `place`.
    pub(super) fn new(
        quantization: Quantization,
        place: &JsonFile,
        targets: Vec<(Scheme, String)>,
        ignored: Modules,
    ) -> Result<Self> {
        let mut lists: Vec<(Scheme, Vec<String>)> = Vec::new();
        for (scheme, target) in targets {
            match lists.iter().position(|(own, _)| *own == scheme) {
                Some(index) => lists[index].1.push(target),
                None if lists.len() < MAX_SCHEMES => lists.push((scheme, vec![target])),
                None => {
                    let message = format!("the weights are in more than {MAX_SCHEMES} formats");
                    return Err(place.error(ErrorKind::Unsupported, message).help(super::WAY_OUT));
                }
            }
        }
        let targets = lists.into_iter().map(|(scheme, list)| (scheme, Modules::listed(list))).collect();
        Ok(Self { quantization, targets, ignored })
    }

    /// From transformers' settings for FP8, or the older ones of AutoFP8 and FBGEMM.
    pub(super) fn fp8(place: &JsonFile) -> Result<Self> {
        const BLOCK: &str = "weight_block_size";
        if place.get::<String>("fmt")?.is_some_and(|format| format != "e4m3") {
            return Err(place.unsupported("fmt").help("use an FP8 checkpoint in e4m3"));
        }
        let block = place.get(BLOCK)?.map(|block| checked_block(place, BLOCK, block)).transpose()?;
        Ok(Self::everywhere(Quantization::Fp8, place, Scheme::Fp8 { block }, "Linear"))
    }

    /// From transformers' settings for gpt-oss.
    pub(super) fn mxfp4(place: &JsonFile) -> Self {
        Self::everywhere(Quantization::Mxfp4, place, Scheme::Mxfp4, "*.experts")
    }

    /// One scheme for `target`, but for the head and the modules that `place` leaves out.
    fn everywhere(quantization: Quantization, place: &JsonFile, scheme: Scheme, target: &str) -> Self {
        let list = |key| place.get::<Vec<Value>>(key).ok().flatten().unwrap_or_default();
        let left_out = [list("modules_to_not_convert"), list("ignored_layers"), vec![HEAD.into()]].concat();
        let ignored = Modules::excluded(&left_out.into(), &Value::Null);
        Self { quantization, targets: vec![(scheme, Modules::listed([target]))], ignored }
    }

    pub(in crate::checkpoint) fn all(&self) -> impl Iterator<Item = Scheme> {
        self.targets.iter().map(|(scheme, _)| *scheme)
    }

    /// The one that `module` is said to have.
    pub(super) fn of(&self, module: &str) -> Option<Scheme> {
        let mentions = self.targets.iter().filter_map(|(scheme, set)| Some((set.mention(module)?, *scheme)));
        let (_, scheme) = mentions.min_by_key(|(mention, _)| *mention)?;
        (!self.ignored.contain(module)).then_some(scheme)
    }
}

impl fmt::Display for Schemes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if !matches!(self.quantization, Quantization::Fp8 | Quantization::Mxfp4) {
            write!(f, "{} ", self.quantization)?;
        }
        f.write_str(&Vec::from_iter(self.all().map(|scheme| scheme.to_string())).join(" + "))
    }
}
