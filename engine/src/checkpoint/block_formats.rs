//! Which block format holds some columns of another, or several formats at once, without changing a value.

use everyarch_backend_api::GROUP_ALIGNMENT;
use everyarch_backend_api::blocks::{BlockFormat, Codes};

use super::Picks;
use super::grouping::gcd;

/// The format of `columns` of a matrix in `format`, which has smaller blocks if they start inside one. It is
/// `None` if they start inside a group.
pub(super) fn cut(format: BlockFormat, columns: &Picks) -> Option<BlockFormat> {
    // Every run has moved by a multiple of this, and all but the first begin at one.
    let stride = columns.runs().iter().enumerate().fold(0, |stride, (index, (at, run))| {
        gcd(gcd(stride, run.start.abs_diff(*at)), if index == 0 { 0 } else { *at })
    });
    let block = if format.block == BlockFormat::WHOLE_ROW { format.block } else { gcd(format.block, stride) };
    let keeps_groups = format.factors.is_none_or(|factors| stride.is_multiple_of(factors.group()));
    (keeps_groups && block.is_multiple_of(GROUP_ALIGNMENT)).then_some(BlockFormat { block, ..format })
}

/// The narrowest format that holds every value of both, if there is one.
///
/// Centred codes count from a minimum of half their range, as `s * f * (q - 32) = s * f * q - (32 * s) * f`.
/// Non-linear codes become the bytes that they stand for, and a format with no factors has factors of one.
pub(super) fn cover(a: BlockFormat, b: BlockFormat) -> Option<BlockFormat> {
    let block = match (a.block, b.block) {
        (BlockFormat::WHOLE_ROW, block) | (block, BlockFormat::WHOLE_ROW) => block,
        (a, b) => gcd(a, b),
    };
    if (a.codes, a.factors) == (b.codes, b.factors) {
        return Some(BlockFormat { block, ..a });
    }
    if !a.has_f16_scales() || !b.has_f16_scales() {
        return None;
    }
    let bits = |codes: Codes| if codes == Codes::NonLinear { 8 } else { codes.bits() };
    let bits = bits(a.codes).max(bits(b.codes));
    let codes = match a.codes == b.codes {
        true => a.codes,
        false if a.has_minima() || b.has_minima() => Codes::FromMinimum(bits),
        false => Codes::Centred(bits),
    };
    let factors = a.factors.into_iter().chain(b.factors).min_by_key(|factors| factors.group());
    Some(BlockFormat { codes, factors, block })
}
