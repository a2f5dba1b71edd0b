//! The formats in [blocks](crate::Encoding::Blocks) that the cases of every op go through.

use crate::Encoding;
use crate::blocks::{BlockFormat, Codes, Factors};
use crate::conformance::Scale;

pub(super) const FP8: BlockFormat = BlockFormat::fp8(128);

/// Those with the most users, which between them have every kind of part.
pub(super) const COMMON: [BlockFormat; 4] = [FP8, BlockFormat::NVFP4, BlockFormat::Q4_K, BlockFormat::Q6_K];

/// What holds the members of a fused product whose formats differ, and what ranks leave of a K-quant's block.
const DERIVED: [BlockFormat; 8] = [
    BlockFormat { codes: Codes::FromMinimum(6), ..BlockFormat::Q6_K },
    BlockFormat { codes: Codes::FromMinimum(8), ..BlockFormat::Q8_0 },
    BlockFormat { codes: Codes::FromMinimum(8), factors: Some(Factors::Integer16), block: 32 },
    BlockFormat { block: 32, ..BlockFormat::Q4_K },
    BlockFormat { block: 64, ..BlockFormat::Q6_K },
    BlockFormat { block: 128, ..BlockFormat::Q5_K },
    BlockFormat::fp8(32),
    BlockFormat::fp8(BlockFormat::WHOLE_ROW),
];

/// The formats of files, and those that are derived from them.
pub(super) fn all() -> impl Iterator<Item = BlockFormat> {
    [FP8].into_iter().chain(BlockFormat::NAMED).chain(DERIVED)
}

/// `Tiny` for the common formats, and `Full` for the others.
pub(super) fn scale_of(format: BlockFormat) -> Scale {
    if COMMON.contains(&format) { Scale::Tiny } else { Scale::Full }
}

/// What tells an encoding from others of its name, as the start of a case's detail.
pub(super) fn variant(encoding: Encoding) -> String {
    let format = match encoding {
        Encoding::Dense | Encoding::W8A8 => return String::new(),
        Encoding::Integer(packing) => return format!("g{}-", packing.group),
        Encoding::Blocks(format) => format,
    };
    let minima = if format.factors.is_some() && format.has_minima() { "min-" } else { "" };
    let group = format.factors.map_or(String::new(), |factors| format!("g{}-", factors.group()));
    match format.block {
        BlockFormat::WHOLE_ROW => format!("{group}row-"),
        block => format!("{minima}{group}b{block}-"),
    }
}
