//! The rounding of [`Encoding::W8A8`](crate::Encoding::W8A8), which is the same for a row of the weight and a row of
//! the input.
//!
//! A few channels of a real model's activations are hundreds of times the rest, and one scale for the row would round
//! the rest to zero. So each block of 128 columns is first rotated, which spreads every channel over all of them and
//! changes no dot product. A row then needs only one scale, and a matrix unit can sum all of it in integers.
//!
//! Every step is f32 arithmetic in a fixed order. A backend must arrive at the very same codes.

use std::ops::Range;

use crate::{DType, Result, WeightId, WeightReader};

/// Columns that are rotated together. A row is padded with zeros to a multiple of this.
pub const BLOCK: usize = 128;
/// With more, a sum of products of codes could overflow 32 bits.
pub const MAX_COLUMNS: usize = 1 << 17;
/// A row's scale over its peak. The root of [`BLOCK`] makes the transform a rotation.
pub const SCALE_PER_PEAK: f32 = 1.0 / (TOP * 8.0 * std::f32::consts::SQRT_2);

/// The code of a row's peak.
const TOP: f32 = 127.0;
/// The bits of 2⁻¹⁰⁰. No peak is taken to be smaller, so that [`TOP`] over it is finite.
const LEAST_PEAK: u32 = 27 << 23;
/// Adding this rounds to the nearest whole number, or the even one of two, and leaves it in the lowest bits.
const ROUNDER: f32 = 12_582_912.0;

/// The Rudin-Shapiro sequence. Without it, a block of values that are all alike would become a single outlier.
const SIGNS: [f32; BLOCK] = {
    let (mut signs, mut column) = ([1.0; BLOCK], 0);
    while column < BLOCK {
        if (column & (column >> 1)).count_ones() % 2 == 1 {
            signs[column] = -1.0;
        }
        column += 1;
    }
    signs
};

/// The codes in a row of so many `columns`.
pub fn padded(columns: usize) -> usize {
    columns.next_multiple_of(BLOCK)
}

/// The scale of [random](crate::Weights::Random) codes, which are uniform over all bytes.
pub fn random_scale(columns: usize) -> f32 {
    (3.0 / columns as f32).sqrt() / 128.0
}

/// The Walsh-Hadamard transform of up to a block of values, times their [`SIGNS`]. Columns that are 1 apart are
/// joined first, then 2, and so on up to 64.
#[inline(always)]
fn rotate(values: &[f32]) -> [f32; BLOCK] {
    let mut block = [0.0; BLOCK];
    for ((out, value), sign) in block.iter_mut().zip(values).zip(&SIGNS) {
        *out = value * sign;
    }
    // Each round moves the lowest bit of an index to the top, so that all rounds are one loop, which vectorises.
    for _ in 0..BLOCK.ilog2() {
        let before = block;
        let (sums, differences) = block.split_at_mut(BLOCK / 2);
        for ((sum, difference), &[low, high]) in sums.iter_mut().zip(differences).zip(before.as_chunks().0) {
            (*sum, *difference) = (low + high, low - high);
        }
    }
    block
}

/// Gives `store` the number and the codes of each block of a row, and returns their scale. That is not finite if any
/// value is not.
#[inline(always)]
pub fn round_row(values: &[f32], mut store: impl FnMut(usize, [i8; BLOCK])) -> f32 {
    // As integers, magnitudes are in order of size, and a NaN is the largest.
    let mut peak = LEAST_PEAK;
    for block in values.chunks(BLOCK) {
        for value in rotate(block) {
            peak = peak.max(value.abs().to_bits());
        }
    }
    let inverse = TOP / f32::from_bits(peak);
    for (index, block) in values.chunks(BLOCK).enumerate() {
        let mut codes = [0; BLOCK];
        for (code, value) in codes.iter_mut().zip(&rotate(block)) {
            *code = (value * inverse + ROUNDER).to_bits() as i8;
        }
        store(index, codes);
    }
    f32::from_bits(peak) * SCALE_PER_PEAK
}

/// A row's codes times their scale: what a product is defined to multiply.
pub fn rounded(values: &[f32]) -> Vec<f32> {
    let mut all = Vec::with_capacity(padded(values.len()));
    let scale = round_row(values, |_, codes| all.extend(codes));
    all.into_iter().map(|code| f32::from(code) * scale).collect()
}

/// Some `rows` of a weight with so many `columns`, as a backend needs them for [`round_row`].
pub fn read(reader: &dyn WeightReader, id: WeightId, rows: Range<usize>, columns: usize) -> Result<Vec<f32>> {
    let mut values = vec![0.0; rows.len() * columns];
    reader.read(id, rows, DType::F32, bytemuck::cast_slice_mut(&mut values))?;
    Ok(values)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::reference::dot;
    use crate::sampling::noise;

    fn row(seed: u32, columns: u32) -> Vec<f32> {
        (0..columns).map(|column| noise([seed, 7], column).cast_signed() as f32 / 2f32.powi(31)).collect()
    }

    #[test]
    fn a_rounded_row_is_within_half_a_step_of_its_product_with_a_hadamard_matrix() {
        let values = row(1, 300);
        let entry =
            |i: usize, j: usize| (-1f64).powi(((i & j).count_ones() + (j & (j >> 1)).count_ones()) as i32);
        let exact = values.chunks(128).flat_map(|block| {
            let term = move |i, (j, &value): (usize, &f32)| entry(i, j) * f64::from(value) / 128f64.sqrt();
            (0..128).map(move |i| block.iter().enumerate().map(|pair| term(i, pair)).sum::<f64>())
        });
        let (exact, got) = (exact.collect::<Vec<_>>(), rounded(&values));
        let step = exact.iter().fold(0.0, |peak, value| value.abs().max(peak)) / 127.0;
        assert_eq!(got.len(), 384);
        assert!(exact.iter().zip(got).all(|(exact, got)| (exact - f64::from(got)).abs() <= 0.501 * step));
    }

    #[test]
    fn an_outlier_channel_does_not_wipe_out_the_others() {
        // With no rotation, every other channel would round to zero, and the error would be the whole product.
        let mut input = row(0, 1024);
        input[77] = 300.0;
        let (mut errors, mut sizes) = (0.0, 0.0);
        for output in 1..200 {
            let mut weights = row(output, 1024);
            weights[77] = 0.0;
            let exact = dot(&input, &weights);
            errors += (dot(&rounded(&input), &rounded(&weights)) - exact).powi(2);
            sizes += exact.powi(2);
        }
        assert!((errors / sizes).sqrt() < 0.25, "{errors} of {sizes}");
    }

    #[test]
    fn zeros_stay_zeros_and_a_value_that_is_not_finite_spoils_the_scale() {
        assert_eq!(rounded(&[0.0; 5]), [0.0; BLOCK]);
        for value in [f32::NAN, f32::NEG_INFINITY] {
            assert!(!round_row(&[1.0, value], |_, _| ()).is_finite());
        }
    }
}
