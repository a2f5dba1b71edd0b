//! Rounds weights to the nearest point of a grid that each group of them gets for itself.

use everyarch_backend_api::{DType, Packing, QuantisedRows};
use multiversion::multiversion;

use super::{ROUNDER, nearest};

const SIGN: u32 = 1 << 31;

/// Fills one row, and says whether `dtype` holds all its values.
#[multiversion(targets("x86_64+avx2"))]
pub(super) fn round_row(values: &[f32], packing: Packing, dtype: DType, out: QuantisedRows<'_>) -> bool {
    let top = ((1 << packing.bits) - 1) as f32;
    let mut largest = 0;
    let groups = values.chunks(packing.group).zip(out.codes.chunks_mut(packing.group));
    for ((values, codes), (zero, scale)) in groups.zip(out.zeros.iter_mut().zip(out.scales)) {
        // Both start at 0, because the zero point must be one of the codes. As integers, positive floats are in order
        // of size. So are negative ones without a sign, and they come after the rest.
        let high = f32::from_bits(
            values.iter().fold(0, |high, value| value.to_bits().cast_signed().max(high)) as u32,
        );
        let low = f32::from_bits(values.iter().fold(SIGN, |low, value| value.to_bits().max(low)));
        // A NaN is then larger than any number.
        largest = largest.max(high.to_bits()).max(low.to_bits() & !SIGN);

        // The whole range is covered: clipping it to the least squared error helps some models and hurts others.
        let grid = Grid::new(low, high, top, dtype);
        for (code, &value) in codes.iter_mut().zip(values) {
            *code = grid.code(value);
        }
        (*zero, *scale) = (grid.zero as u8, grid.scale);
    }
    dtype.round(f32::from_bits(largest)).is_finite()
}

/// The values `(code - zero) * scale`, for codes from 0 to `top`.
#[derive(Clone, Copy)]
struct Grid {
    scale: f32,
    inverse: f32,
    zero: f32,
    top: f32,
}

impl Grid {
    #[inline(always)]
    fn new(low: f32, high: f32, top: f32, dtype: DType) -> Self {
        // Rounded first, so that the codes suit the scale that the device will use.
        let scale = dtype.round(high / top - low / top);
        let inverse = if scale.is_normal() { scale.recip() } else { 0.0 };
        Self { scale, inverse, zero: ((-low * inverse).min(top) + ROUNDER) - ROUNDER, top }
    }

    #[inline(always)]
    fn code(self, value: f32) -> u8 {
        nearest(value * self.inverse + self.zero, self.top).to_bits() as u8
    }
}
