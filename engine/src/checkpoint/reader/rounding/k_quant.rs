//! Rounds to Q4_K or Q5_K, with the step and minimum of each group that give about the least weighted squared error.
//!
//! The eight groups of a block are the lanes of a vector, so the search needs no sum across lanes, and gives the same
//! bits on every processor.

use std::array::from_fn;

use everyarch_backend_api::DType;
use everyarch_backend_api::blocks::{BlockRows, SUPER_BLOCK};
use half::f16;
use multiversion::multiversion;

use super::{ROUNDER, nearest};

const GROUP: usize = 32;
const LANES: usize = SUPER_BLOCK / GROUP;

/// In each trial, a group's range reaches this many steps past the lowest code, and past the highest.
const MARGINS: [(f32, f32); 7] =
    [(0.0, 0.0), (0.4, 0.4), (-0.3, -0.3), (0.4, 0.0), (0.0, 0.4), (0.2, -0.3), (-0.3, 0.2)];

type Lanes = [f32; LANES];
/// By place in a group, and then by group.
pub(super) type Block = [Lanes; GROUP];

/// Columns past the end of the row are zeros.
#[inline(always)]
fn transposed(values: &[f32]) -> Block {
    let mut whole = [0.0; SUPER_BLOCK];
    whole[..values.len()].copy_from_slice(values);
    let mut block = [[0.0; LANES]; GROUP];
    for (place, lanes) in block.iter_mut().enumerate() {
        for (lane, value) in lanes.iter_mut().enumerate() {
            *value = whole[lane * GROUP + place];
        }
    }
    block
}

pub(super) fn by_block(row: &[f32]) -> Vec<Block> {
    row.chunks(SUPER_BLOCK).map(transposed).collect()
}

/// For each group, the line `mean + step * (code - mean_code)` through its values.
struct Lines {
    steps: Lanes,
    means: Lanes,
    mean_codes: Lanes,
    /// Of any value's magnitude.
    largest: f32,
}

#[inline(always)]
fn ratio(above: f32, below: f32) -> f32 {
    if below > 0.0 { above / below } else { 0.0 }
}

/// Each group's least and greatest value, and its weighted sums of one and of its values.
#[multiversion(targets("x86_64+avx2"))]
fn survey(values: &Block, weights: &Block) -> [Lanes; 4] {
    let (mut low, mut high, mut total, mut sum) = (values[0], values[0], [0.0; LANES], [0.0; LANES]);
    for (values, weights) in values.iter().zip(weights) {
        for lane in 0..LANES {
            low[lane] = if values[lane] < low[lane] { values[lane] } else { low[lane] };
            high[lane] = if values[lane] > high[lane] { values[lane] } else { high[lane] };
            total[lane] += weights[lane];
            sum[lane] += weights[lane] * values[lane];
        }
    }
    [low, high, total, sum]
}

/// Rounds `(value - mean) * slope + start` to a code. Gives each group's weighted sums of the codes, of their squares,
/// and of their products with `value - mean`. The compiler uses whole vectors only while this is a function of its own.
#[multiversion(targets("x86_64+avx2"))]
fn try_grid(values: &Block, weights: &Block, grid: &[Lanes; 3], top: f32) -> [Lanes; 3] {
    let [means, slopes, starts] = grid;
    let (mut codes, mut squares, mut products) = ([0.0; LANES], [0.0; LANES], [0.0; LANES]);
    for (values, weights) in values.iter().zip(weights) {
        for lane in 0..LANES {
            let value = values[lane] - means[lane];
            let code = nearest(value * slopes[lane] + starts[lane], top) - ROUNDER;
            let weighted = weights[lane] * code;
            codes[lane] += weighted;
            squares[lane] += weighted * code;
            products[lane] += weighted * value;
        }
    }
    [codes, squares, products]
}

/// Each trial rounds to a grid, and then fits a line to those codes by weighted least squares.
#[inline(always)]
fn search(values: &Block, weights: &Block, top: f32) -> Lines {
    let [low, high, total, sum] = survey(values, weights);
    let means: Lanes = from_fn(|lane| ratio(sum[lane], total[lane]));
    let [mut explained, mut steps, mut mean_codes] = [[0.0; LANES]; 3];
    for (below, above) in MARGINS {
        let slopes: Lanes = from_fn(|lane| ratio(top + below + above, high[lane] - low[lane]));
        let starts: Lanes = from_fn(|lane| (means[lane] - low[lane]) * slopes[lane] - below);
        let [codes, squares, products] = try_grid(values, weights, &[means, slopes, starts], top);
        for lane in 0..LANES {
            let mean_code = ratio(codes[lane], total[lane]);
            let step = ratio(products[lane], squares[lane] - codes[lane] * mean_code);
            let is_better = step * products[lane] > explained[lane];
            explained[lane] = if is_better { step * products[lane] } else { explained[lane] };
            steps[lane] = if is_better { step } else { steps[lane] };
            mean_codes[lane] = if is_better { mean_code } else { mean_codes[lane] };
        }
    }
    // A NaN is lost in comparisons, but not in a mean.
    Lines { steps, means, mean_codes, largest: largest(&[largest(&low), largest(&high), largest(&means)]) }
}

/// The largest magnitude, or else a NaN.
#[inline(always)]
fn largest(values: &[f32]) -> f32 {
    f32::from_bits(values.iter().fold(0, |most, value| value.abs().to_bits().max(most)))
}

/// Writes `wanted` as bytes times one f16, and returns what they then stand for.
#[inline(always)]
fn share_scale(wanted: Lanes, factors: &mut [u8], scale: &mut f32) -> Lanes {
    // Rounded up, since a subnormal has few digits and no factor may pass 127.
    let least = largest(&wanted) / 127.0;
    let near = f16::from_f32(least);
    *scale = f16::from_bits(near.to_bits().saturating_add(u16::from(near.to_f32() < least))).to_f32();
    let whole: Lanes =
        from_fn(|lane| nearest(ratio(wanted[lane], *scale) + 127.0, 254.0) - (ROUNDER + 127.0));
    factors.iter_mut().zip(whole).for_each(|(factor, whole)| *factor = (whole as i8).cast_unsigned());
    from_fn(|lane| whole[lane] * *scale)
}

/// Fills one row with codes of so many `bits`, and says whether `dtype` and the format hold all its values.
#[multiversion(targets("x86_64+avx2"))]
pub(super) fn round_row(
    values: &[f32],
    importance: &[Block],
    bits: usize,
    dtype: DType,
    out: BlockRows<'_>,
) -> bool {
    let (top, mut most) = (((1 << bits) - 1) as f32, 0.0);
    let factors = out.factors.chunks_mut(LANES).zip(out.minimum_factors.chunks_mut(LANES));
    let blocks = values.chunks(SUPER_BLOCK).zip(out.codes.chunks_mut(SUPER_BLOCK));
    for (block, ((values, codes), (factors, minimum_factors))) in blocks.zip(factors).enumerate() {
        let lines = search(&transposed(values), &importance[block], top);
        most = largest(&[most, lines.largest]);
        let steps = share_scale(lines.steps, factors, &mut out.scales[block]);
        // The minimum makes up for the step's rounding.
        let minima = from_fn(|lane| steps[lane] * lines.mean_codes[lane] - lines.means[lane]);
        let minima = share_scale(minima, minimum_factors, &mut out.minimum_scales[block]);
        for (lane, (values, codes)) in values.chunks(GROUP).zip(codes.chunks_mut(GROUP)).enumerate() {
            let (slope, minimum) = (ratio(1.0, steps[lane]), minima[lane]);
            let code = |value: f32| nearest((value + minimum) * slope, top).to_bits() as u8;
            match (values.first_chunk::<GROUP>(), codes.first_chunk_mut::<GROUP>()) {
                (Some(values), Some(codes)) => *codes = from_fn(|place| code(values[place])),
                _ => codes.iter_mut().zip(values).for_each(|(out, &value)| *out = code(value)),
            }
        }
    }
    dtype.round(most).is_finite() && largest(&[largest(out.scales), largest(out.minimum_scales)]).is_finite()
}
