//! Moves some columns of a row in one block format into another that covers it, or turns a row into values.

use everyarch_backend_api::blocks::{BlockFormat, BlockRows, Codes, Factors};

use super::selection::Selection;
use crate::checkpoint::Picks;

/// The same for every row of a part.
pub(super) struct Recoding<'a> {
    from: BlockFormat,
    columns: &'a Picks,
    /// The file's group, and block, for each of the result's.
    groups: Vec<usize>,
    blocks: Vec<usize>,
    /// What is added to a code, or to the value of a non-linear one that does not stay so.
    shift: u8,
    expands: bool,
    /// The code that stands for zero, where centred codes come to count from a minimum.
    centre: f32,
}

impl<'a> Recoding<'a> {
    pub(super) fn new(from: BlockFormat, to: BlockFormat, selection: &'a Selection) -> Self {
        let sources = |own: usize, stored: usize| selection.samples(own).map(|at| at / stored).collect();
        let stored_group = from.factors.map_or(from.block, Factors::group);
        let groups = to.factors.map_or(Vec::new(), |factors| sources(factors.group(), stored_group));
        let expands = from.codes == Codes::NonLinear && to.codes != Codes::NonLinear;
        let half = |bits: usize| 1u8 << (bits - 1);
        let (shift, centre) = match (from.codes, to.codes) {
            _ if expands => (half(8), half(8)),
            (Codes::Centred(own), Codes::Centred(bits)) => (half(bits) - half(own), 0),
            (Codes::Centred(own), _) => (0, half(own)),
            _ => (0, 0),
        };
        let blocks = sources(to.block, from.block);
        Self { from, columns: &selection.columns, groups, blocks, shift, expands, centre: centre.into() }
    }

    /// Both are one row.
    pub(super) fn apply(&self, row: &BlockRows<'_>, out: BlockRows<'_>) {
        self.columns.take(row.codes, out.codes);
        if self.expands {
            out.codes.iter_mut().for_each(|code| *code = Codes::NonLinear.value(*code) as i8 as u8);
        }
        if self.shift != 0 {
            out.codes.iter_mut().for_each(|code| *code = code.wrapping_add(self.shift));
        }
        let (factors, scales, centre) = match self.from.has_minima() {
            true => (&row.minimum_factors, &row.minimum_scales, 1.0),
            false => (&row.factors, &row.scales, self.centre),
        };
        for (stored, out) in [(&row.factors, out.factors), (factors, out.minimum_factors)] {
            for (out, &group) in out.iter_mut().zip(&self.groups) {
                *out = stored.get(group).copied().unwrap_or(1);
            }
        }
        for (stored, times, out) in [(&row.scales, 1.0, out.scales), (scales, centre, out.minimum_scales)] {
            for (out, &block) in out.iter_mut().zip(&self.blocks) {
                *out = stored[block] * times;
            }
        }
    }
}

/// The value of each code of a format, looked up because [`BlockRows::elements`] is too slow for a whole model.
pub(super) struct Values {
    format: BlockFormat,
    codes: [f32; 256],
}

impl Values {
    pub(super) fn new(format: BlockFormat) -> Self {
        let codes = std::array::from_fn(|code| format.codes.value((code % (1 << format.codes.bits())) as u8));
        Self { format, codes }
    }

    /// Fills `out` with the elements of one row.
    pub(super) fn of(&self, row: &BlockRows<'_>, out: &mut [f32]) {
        let BlockFormat { factors, block, .. } = self.format;
        let size = factors.map_or(block, Factors::group);
        for (group, (codes, out)) in row.codes.chunks(size).zip(out.chunks_mut(size)).enumerate() {
            let scaled = |bytes: &[u8], scales: &[f32]| {
                factors.map_or(1.0, |factors| factors.value(bytes[group])) * scales[group * size / block]
            };
            let step = scaled(row.factors, row.scales);
            let minimum =
                if self.format.has_minima() { scaled(row.minimum_factors, row.minimum_scales) } else { 0.0 };
            for (out, &code) in out.iter_mut().zip(codes) {
                *out = self.codes[usize::from(code)] * step - minimum;
            }
        }
    }

    /// No element of `rows` has a larger magnitude.
    pub(super) fn bound(&self, rows: &BlockRows<'_>) -> f32 {
        let factor = match self.format.factors {
            None => 1.0,
            Some(Factors::E8m0) => Factors::E8m0.value(rows.factors.iter().copied().max().unwrap_or(0)),
            Some(Factors::E4m3) => 448.0,
            Some(Factors::Integer16 | Factors::Integer32) => 128.0,
        };
        factor * (largest(rows.scales) * largest(&self.codes) + largest(rows.minimum_scales))
    }
}

/// The largest magnitude, or a NaN if there is one.
pub(super) fn largest(values: &[f32]) -> f32 {
    f32::from_bits(values.iter().fold(0, |largest, value| value.abs().to_bits().max(largest)))
}
