//! Products of codes with activations in 16-bit fixed point.
//!
//! Each segment of a row is counted in a unit of its own: the power of two that gives its largest
//! magnitude 15 bits. A bf16 down to a 64th of that largest is exact, as is an f16 down to an eighth.
//!
//! A segment's sum fits 32 bits, and is exact. Any way to compute it therefore gives the same bits, even
//! one that wraps around on its way.

mod segment;

use bytemuck::{Pod, Zeroable, cast, cast_mut};

use self::segment::Segment;
use super::codes::{BOTH_HALVES, Decoder, STEPS};
use super::prefetch::Prefetcher;
use super::product::Products;
use super::scales::Scaling;
use super::tile::ScaledTile;
use super::{Offset, QuantisedLayout, SLAB_COLUMNS};
use crate::matmul::grouped::InputRows;
use crate::peaks::vector_burst;
use crate::simd::{LANES, Lanes, Simd};

/// With `WINOGRAD`, two rows in three use Winograd's inner product, which trades half of the
/// multiplications for twice as many additions:
///
/// `x₀w₀ + x₁w₁ = (x₀ + w₁)(x₁ + w₀) - x₀x₁ - w₀w₁`
///
/// The last two terms are summed once for each row and once for each output. That mix fills a core with
/// four vector pipes of which two multiply, as AMD's have.
pub(super) struct Integers<const WINOGRAD: bool>;

/// Two terms in each word, which is one step.
type Terms = [u32; STEPS];
/// The largest magnitude of a term, which leaves room to add a code to it.
const LARGEST: u32 = (1 << 15) - (1 << 8);
const _: () = assert!(LARGEST as usize * u8::MAX as usize * SLAB_COLUMNS <= i32::MAX as usize);
// Codes of 5 bits, which are raised by 5, are only in segments of up to 32 columns.
const _: () = assert!(LARGEST as usize * (31 << 5) * 32 <= i32::MAX as usize);

/// What is known of one segment of a row. It takes the place of one [`Terms`].
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Summary {
    /// NaN if any term is not finite. The second is for [raised](Decoder::RAISE) codes.
    units: [f32; 2],
    /// Less the sum of the terms, times any centre: what a sum of packed codes starts from. The second is raised.
    starts: [i32; 2],
    /// Less the sum of the values, which meets a minimum.
    minus_total: f32,
    /// Less the sum of `x₀x₁`, where `x₁` is 8 terms after `x₀`.
    minus_cross: i32,
    unused: [u32; 2],
}

/// The unit for terms whose largest magnitude has these bits, and its inverse.
#[inline(always)]
fn unit_for(largest: u32) -> (f32, f32) {
    const FRACTION: u32 = f32::MANTISSA_DIGITS - 1;
    // A magnitude that would pass `LARGEST` carries into the next exponent.
    let carry = ((1 << 15) - LARGEST) << (FRACTION - 14);
    // The least unit is still normal for raised codes.
    let exponent = ((largest + carry) >> FRACTION).clamp(20, 255) - 14;
    let unit =
        if f32::from_bits(largest).is_finite() { f32::from_bits(exponent << FRACTION) } else { f32::NAN };
    (unit, f32::from_bits((254 - exponent) << FRACTION))
}

#[inline(always)]
fn splat_bits<S: Simd>(s: S, bits: impl Pod) -> S::Vector {
    s.splat(cast(bits))
}

impl<const WINOGRAD: bool> Products for Integers<WINOGRAD> {
    type Left = Terms;

    const STEP: usize = 2;
    const SUMMARY: usize = 1;
    const MOST_ROWS: usize = 12;

    fn burst<S: Simd>(s: S) -> usize {
        // A product of constants would be worked out once.
        vector_burst(
            s,
            Self::STEP,
            #[inline(always)]
            |factors, sum| s.dot_i16(sum, factors, sum),
        )
    }

    #[inline(always)]
    fn lay_out<S: Simd>(s: S, layout: &QuantisedLayout, input: InputRows<'_>, tile: &mut [Terms]) {
        let (rows, raise) = (input.len(), layout.coding.raise());
        let centre = match layout.offset {
            Offset::Centre(centre) => centre.into(),
            Offset::Zero => 1,
            Offset::Minimum => 0,
        };
        let lowering = layout.coding.lowering(1);
        let (segments, vectors) = (layout.shapes[0].segments, layout.slab / LANES);
        for row in 0..rows {
            for (slab, values) in input.get(row).chunks(layout.slab).enumerate() {
                let mut summary = slab * (segments + vectors) * rows + row;
                let mut at = summary + layout.place(slab).1.segments * rows;
                for values in values.chunks(layout.segment) {
                    let mut largest = s.splat(0.0);
                    s.each_vector(
                        values,
                        #[inline(always)]
                        |_, values| largest = s.max_i32(largest, s.field(values, 0, u32::MAX >> 1, 0)),
                    );
                    let largest = cast::<_, [u32; LANES]>(s.lanes(largest)).into_iter().fold(0, u32::max);
                    let (unit, inverse) = unit_for(largest);
                    let (mut sums, mut crosses) = (s.splat(0.0), s.splat(0.0));
                    s.each_vector(
                        values,
                        #[inline(always)]
                        |_, values| {
                            let terms = s.round_to_i32(s.mul(values, s.splat(inverse)));
                            tile[at] = cast(s.narrow_to_i16(terms));
                            at += rows;
                            sums = s.add_i32(sums, terms);
                            if WINOGRAD {
                                crosses = s.add_i32(crosses, s.mul_i32(terms, s.swap::<8>(terms)));
                            }
                        },
                    );
                    let [sums, crosses]: [[i32; LANES]; 2] = cast([s.lanes(sums), s.lanes(crosses)]);
                    let minus_sum = -sums.into_iter().sum::<i32>();
                    *cast_mut(&mut tile[summary]) = Summary {
                        units: [unit, unit * lowering],
                        starts: [minus_sum * centre, (minus_sum * centre) << raise],
                        minus_total: minus_sum as f32 * unit,
                        minus_cross: crosses[..STEPS]
                            .iter()
                            .copied()
                            .fold(0, i32::wrapping_add)
                            .wrapping_neg(),
                        unused: [0; 2],
                    };
                    summary += rows;
                }
            }
        }
    }

    /// A scaling's crosses become less each side's sums of `w₀w₁`.
    #[inline(always)]
    fn unpack<S: Simd, D: Decoder>(
        s: S,
        layout: &QuantisedLayout,
        words: &[Lanes],
        scalings: &mut [Scaling],
        out: &mut [Lanes],
    ) {
        let (table, vectors) = (layout.coding.entries(s), layout.segment / LANES);
        let mut each = words.chunks_exact(D::BITS).zip(out.as_chunks_mut::<{ 2 * STEPS }>().0);
        for scaling in scalings {
            let (mut minus_zeros, mut crosses) = ([s.splat(0.0); 2], [[s.splat(0.0); 2]; 2]);
            for (minus_zeros, zeros) in minus_zeros.iter_mut().zip(&scaling.offsets) {
                *minus_zeros = match layout.offset {
                    Offset::Centre(centre) => splat_bits(s, [-i16::from(centre); 2]),
                    Offset::Zero => {
                        let minus_zero = s.mul_i32(s.load(zeros), splat_bits(s, -1));
                        s.mul_i32(s.field(minus_zero, 0, 0xffff, 0), splat_bits(s, BOTH_HALVES))
                    }
                    Offset::Minimum => s.splat(0.0),
                };
            }
            for (words, unpacked) in each.by_ref().take(vectors) {
                unrolled!(step in STEPS / 2, {
                    for side in 0..2 {
                        let mut both = [s.splat(0.0); 2];
                        for (half, terms) in both.iter_mut().enumerate() {
                            let step = step + half * STEPS / 2;
                            *terms = s.add_i16(D::pair(s, words, table, (step, side), false), minus_zeros[side]);
                            unpacked[2 * step + side] = s.lanes(*terms);
                        }
                        if WINOGRAD {
                            crosses[side][step % 2] = s.dot_i16(both[0], both[1], crosses[side][step % 2]);
                        }
                    }
                });
            }
            if WINOGRAD {
                for (side, [even, odd]) in crosses.into_iter().enumerate() {
                    scaling.crosses[side] = s.lanes(s.mul_i32(s.add_i32(even, odd), splat_bits(s, -1)));
                }
            }
        }
    }

    #[inline(always)]
    fn add_packed<S: Simd, D: Decoder, const ROWS: usize, const SIDES: usize>(
        s: S,
        tile: &mut ScaledTile<'_, Terms>,
        mut ahead: Prefetcher,
    ) {
        let (offset, table, vectors) =
            (tile.layout.offset, tile.layout.coding.entries(s), tile.layout.segment_vectors());
        let (segments, left) = Segment::<ROWS>::all_of(tile);
        let totals = tile.totals[..2 * ROWS].as_chunks_mut::<ROWS>().0;
        unrolled!(first in 2 / SIDES, {
            let mut operands = tile.right.chunks_exact(D::BITS).zip(left);
            for segment in segments.clone() {
                let own = operands.by_ref().take(vectors);
                let sums = segment.packed_sums::<S, D, SIDES>(s, own, first, (offset, table), &mut ahead);
                segment.add_sums(s, sums, first, (offset, D::RAISE > 0), totals);
            }
        });
    }

    #[inline(always)]
    fn add_unpacked<S: Simd, const ROWS: usize, const SIDES: usize>(
        s: S,
        tile: &mut ScaledTile<'_, Terms>,
        mut ahead: (*const Lanes, usize),
    ) {
        let (offset, vectors) = (tile.layout.offset, tile.layout.segment_vectors());
        let (segments, left) = Segment::<ROWS>::all_of(tile);
        let totals = tile.totals[..2 * ROWS].as_chunks_mut::<ROWS>().0;
        for first in 0..2 / SIDES {
            let mut operands = tile.right.as_chunks().0.iter().zip(left);
            for segment in segments.clone() {
                let own = operands.by_ref().take(vectors);
                let sums = segment.unpacked_sums::<S, SIDES, WINOGRAD>(s, own, first, &mut ahead);
                segment.add_sums(s, sums, first, (offset, false), totals);
            }
        }
    }
}
