//! A row's factors and scales, as `kernels/ops/block_codes.h` takes them.
//!
//! The kernels unpack through f16, whose range is short. So each row is multiplied by a gain that takes its largest
//! elements to the top of that range, and the row's f32 scale divides its sums by the same.

use everyarch_backend_api::blocks::{BlockFormat, BlockRows, Codes, Factors};
use half::f16;

/// No element may pass twice this.
const TOP: f64 = 32_768.0;
/// What an e4m3 code and an e2m1 code stand for, over what their bits do in f16.
const E4M3_UNIT: f64 = 256.0;
const E2M1_UNIT: f64 = 16_384.0;
/// Takes the largest e4m3 factor to 57,344, and makes the smallest normal.
const E4M3_FACTOR_GAIN: f64 = 128.0;
/// The kernels' byte for an integer factor of zero.
const ZERO_FACTOR: u8 = 128;

/// One of [`BlockRows`].
pub(super) struct Row<'a> {
    pub(super) codes: &'a [u8],
    pub(super) factors: &'a [u8],
    scales: &'a [f32],
    minimum_factors: &'a [u8],
    minimum_scales: &'a [f32],
}

impl<'a> Row<'a> {
    pub(super) fn of(rows: &'a BlockRows<'_>, format: BlockFormat, columns: usize, row: usize) -> Self {
        let part = |each: usize| row * each..(row + 1) * each;
        let (groups, blocks, minima) =
            (format.groups(columns), format.blocks(columns), usize::from(format.has_minima()));
        Self {
            codes: &rows.codes[part(columns)],
            factors: &rows.factors[part(groups)],
            scales: &rows.scales[part(blocks)],
            minimum_factors: &rows.minimum_factors[part(groups * minima)],
            minimum_scales: &rows.minimum_scales[part(blocks * minima)],
        }
    }
}

/// The largest size among some numbers.
fn peak<'a>(numbers: impl IntoIterator<Item = &'a f32>) -> f64 {
    numbers.into_iter().map(|number| number.abs()).fold(0.0, f32::max).into()
}

/// The largest power of two that does not take `peak` past [`TOP`].
fn gain_for(peak: f64) -> f64 {
    if peak > 0.0 { (TOP / peak).log2().floor().exp2() } else { 1.0 }
}

fn gained(number: f32, gain: f64) -> f16 {
    f16::from_f32((f64::from(number) * gain) as f32)
}

/// All that follows a row's codes.
#[derive(Default)]
pub(super) struct RowWords {
    row_scale: f32,
    scales: Vec<u8>,
    factors: Vec<u8>,
}

impl RowWords {
    /// The kernels' codes have so many `bits`.
    pub(super) fn make(&mut self, format: BlockFormat, bits: usize, row: &Row<'_>) {
        self.scales.clear();
        self.factors.clear();
        self.row_scale = match (format.codes, format.factors) {
            (Codes::E4m3, _) => self.of_fp8(row),
            (Codes::E2m1, Some(factors)) => self.of_fp4(factors, row),
            _ => self.of_integers(bits, row),
        } as f32;
        self.scales.resize(self.scales.len().next_multiple_of(4), 0);
        let filler = if format.codes == Codes::E2m1 { 0 } else { ZERO_FACTOR };
        self.factors.resize(self.factors.len().next_multiple_of(4), filler);
    }

    pub(super) fn words(&self) -> impl Iterator<Item = [u8; 4]> {
        let rest = self.scales.as_chunks().0.iter().chain(self.factors.as_chunks().0);
        [self.row_scale.to_le_bytes()].into_iter().chain(rest.copied())
    }

    fn of_fp8(&mut self, row: &Row<'_>) -> f64 {
        let peak = peak(row.scales);
        // A row's only scale keeps all its digits in the row's own. A code is under 2 in f16.
        let is_single = peak > 0.0 && row.scales.iter().all(|&scale| scale == row.scales[0]);
        let gain = if is_single { TOP / peak } else { gain_for(peak) };
        self.scales.extend(row.scales.iter().flat_map(|&scale| gained(scale, gain / 2.0).to_le_bytes()));
        2.0 * E4M3_UNIT / gain
    }

    /// A power of two that is under 2^-32 of the row's largest becomes zero.
    fn of_fp4(&mut self, factors: Factors, row: &Row<'_>) -> f64 {
        let gain = if factors == Factors::E4m3 {
            E4M3_FACTOR_GAIN
        } else {
            // A group of zeros may have any factor.
            let groups = row.codes.chunks(factors.group()).zip(row.factors);
            let largest = groups
                .filter(|(codes, _)| codes.iter().any(|code| code & 7 != 0))
                .map(|group| *group.1)
                .max();
            gain_for(factors.value(largest.unwrap_or(127)).into())
        };
        let narrow =
            |&byte: &u8| (gained(factors.value(byte).abs(), gain).min(f16::MAX).to_bits() >> 7) as u8;
        self.factors.extend(row.factors.iter().map(narrow));
        f64::from(row.scales[0]) * E2M1_UNIT / gain
    }

    fn of_integers(&mut self, bits: usize, row: &Row<'_>) -> f64 {
        let gain = gain_for(peak(row.scales) * f64::from(1 << bits) + peak(row.minimum_scales)) / 128.0;
        // With no factors, the kernels take each for -128.
        let row_gain = if row.factors.is_empty() { -128.0 * gain } else { gain };
        for (block, &scale) in row.scales.iter().enumerate() {
            self.scales.extend(gained(scale, gain).to_le_bytes());
            self.scales.extend(
                row.minimum_scales
                    .get(block)
                    .into_iter()
                    .flat_map(|&scale| gained(-scale, gain).to_le_bytes()),
            );
        }
        for (group, factor) in row.factors.iter().enumerate() {
            self.factors.push(factor ^ ZERO_FACTOR);
            self.factors.extend(row.minimum_factors.get(group).map(|factor| factor ^ ZERO_FACTOR));
        }
        row_gain.recip()
    }
}
