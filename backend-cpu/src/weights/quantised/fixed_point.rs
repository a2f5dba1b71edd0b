//! Products of codes with activations in 16-bit fixed point.
//!
//! Each segment of a row is counted in a unit of its own: the power of two that gives its largest
//! magnitude 15 bits. A bf16 down to a 64th of that largest is exact, as is an f16 down to an eighth.
//!
//! A segment's sum fits 32 bits, and is exact. Any way to compute it therefore gives the same bits, even
//! one that wraps around on its way.

use bytemuck::{Pod, Zeroable, cast, cast_mut, cast_ref};

use super::codes::{BOTH_HALVES, Decoder, STEPS};
use super::product::{Products, prefetch_words};
use super::scales::Scaling;
use super::tile::{ScaledTile, Segment};
use super::{Offset, QuantisedLayout, SLAB_COLUMNS};
use crate::host::Reading;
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
        for row in 0..rows {
            let mut at = row;
            for values in input.get(row).chunks(layout.segment) {
                let mut largest = s.splat(0.0);
                s.each_vector(
                    values,
                    #[inline(always)]
                    |_, values| largest = s.max_i32(largest, s.field(values, 0, u32::MAX >> 1, 0)),
                );
                let largest = cast::<_, [u32; LANES]>(s.lanes(largest)).into_iter().fold(0, u32::max);
                let ((unit, inverse), summary) = (unit_for(largest), at);
                let (mut sums, mut crosses) = (s.splat(0.0), s.splat(0.0));
                s.each_vector(
                    values,
                    #[inline(always)]
                    |_, values| {
                        let terms = s.round_to_i32(s.mul(values, s.splat(inverse)));
                        at += rows;
                        tile[at] = cast(s.narrow_to_i16(terms));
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
                    minus_cross: crosses[..STEPS].iter().copied().fold(0, i32::wrapping_add).wrapping_neg(),
                    unused: [0; 2],
                };
                at += rows;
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
        reading: Reading,
    ) {
        let (offset, table) = (tile.layout.offset, tile.layout.coding.entries(s));
        let segments = tile.segments::<ROWS>(Self::SUMMARY, D::BITS);
        let totals = tile.totals[..2 * ROWS].as_chunks_mut::<ROWS>().0;
        for segment in segments {
            unrolled!(first in 2 / SIDES, {
                let sums = segment.packed_sums::<S, D, SIDES>(s, first, (offset, table), reading);
                segment.add_sums(s, sums, first, (offset, D::RAISE > 0), totals);
            });
        }
    }

    #[inline(always)]
    fn add_unpacked<S: Simd, const ROWS: usize, const SIDES: usize>(
        s: S,
        tile: &mut ScaledTile<'_, Terms>,
        mut ahead: (*const Lanes, usize),
    ) {
        let (offset, segments) = (tile.layout.offset, tile.segments::<ROWS>(Self::SUMMARY, 2 * STEPS));
        let totals = tile.totals[..2 * ROWS].as_chunks_mut::<ROWS>().0;
        for segment in segments {
            for first in 0..2 / SIDES {
                let sums = segment.unpacked_sums::<S, SIDES, WINOGRAD>(s, first, &mut ahead);
                segment.add_sums(s, sums, first, (offset, false), totals);
            }
        }
    }
}

#[expect(clippy::needless_range_loop, reason = "loops to a constant are unrolled into registers")]
impl<const ROWS: usize> Segment<'_, Terms, ROWS> {
    #[inline(always)]
    fn summary(&self, row: usize) -> &Summary {
        cast_ref(&self.summaries[0][row])
    }

    /// Scales the sums of the sides from `first` on, of which side 1's may be `raised`, and adds them to their totals.
    #[inline(always)]
    fn add_sums<S: Simd, const SIDES: usize>(
        &self,
        s: S,
        mut sums: [[S::Vector; ROWS]; SIDES],
        first: usize,
        (offset, raised): (Offset, bool),
        totals: &mut [[Lanes; ROWS]],
    ) {
        for (side, sums) in (first..).zip(&mut sums) {
            let scales = s.load(&self.scaling.scales[side]);
            for row in 0..ROWS {
                let unit = s.splat(self.summary(row).units[if raised { side } else { 0 }]);
                sums[row] =
                    s.mul_add(s.mul(s.i32_to_f32(sums[row]), unit), scales, s.load(&totals[side][row]));
            }
        }
        if offset == Offset::Minimum {
            for (side, sums) in (first..).zip(&mut sums) {
                let minima = s.load(&self.scaling.offsets[side]);
                for row in 0..ROWS {
                    sums[row] = s.mul_add(s.splat(self.summary(row).minus_total), minima, sums[row]);
                }
            }
        }
        for (side, sums) in (first..).zip(&sums) {
            for row in 0..ROWS {
                totals[side][row] = s.lanes(sums[row]);
            }
        }
    }

    /// The sums of the sides from `first` on. Codes are multiplied as they are, and the zeros by the
    /// sums of the rows.
    #[inline(always)]
    fn packed_sums<S: Simd, D: Decoder, const SIDES: usize>(
        &self,
        s: S,
        first: usize,
        (offset, table): (Offset, S::Vector),
        reading: Reading,
    ) -> [[S::Vector; ROWS]; SIDES] {
        // With VNNI, few rows would wait for each sum before they could add to it. So odd steps have sums of their own.
        let two_chains = 4 * ROWS <= S::PAIRED_ROWS;
        let mut chains = [[[s.splat(0.0); ROWS]; SIDES]; 2];
        for side in 0..SIDES {
            for row in 0..ROWS {
                chains[0][side][row] = splat_bits(s, self.summary(row).starts[first + side]);
            }
        }
        if D::IS_COMMON && offset == Offset::Zero {
            for side in 0..SIDES {
                for sum in &mut chains[0][side] {
                    *sum = s.mul_i32(*sum, s.load(&self.scaling.offsets[first + side]));
                }
            }
        }
        for (words, left) in self.words.chunks_exact(D::BITS).zip(self.left) {
            unrolled!(step in STEPS, {
                if first == 0 {
                    prefetch_words::<S, D>(s, reading, words, step);
                }
                let (mut terms, sums) = ([table; SIDES], &mut chains[if two_chains { step % 2 } else { 0 }]);
                for side in 0..SIDES {
                    terms[side] = D::pair(s, words, table, (step, first + side), true);
                }
                for row in 0..ROWS {
                    let value = splat_bits(s, left[row].as_slice()[step]);
                    for side in 0..SIDES {
                        sums[side][row] = s.dot_i16(value, terms[side], sums[side][row]);
                    }
                }
            });
        }
        let [mut sums, odd] = chains;
        if two_chains {
            for side in 0..SIDES {
                for row in 0..ROWS {
                    sums[side][row] = s.add_i32(sums[side][row], odd[side][row]);
                }
            }
        }
        sums
    }

    /// The same from unpacked words, while it prefetches `ahead`.
    #[inline(always)]
    fn unpacked_sums<S: Simd, const SIDES: usize, const WINOGRAD: bool>(
        &self,
        s: S,
        first: usize,
        (ahead, lines): &mut (*const Lanes, usize),
    ) -> [[S::Vector; ROWS]; SIDES] {
        const FEW_LINES: usize = 3;
        let halved = |row: usize| WINOGRAD && row % 3 != 1;
        let mut sums = [[s.splat(0.0); ROWS]; SIDES];
        for row in 0..ROWS {
            for side in 0..SIDES {
                if halved(row) {
                    let crosses = splat_bits(s, self.summary(row).minus_cross);
                    sums[side][row] = s.add_i32(crosses, s.load(&self.scaling.crosses[first + side]));
                }
            }
        }
        for (words, left) in self.words.as_chunks::<{ 2 * STEPS }>().0.iter().zip(self.left) {
            if first == 0 {
                // Fetching a few lines twice costs less than a loop.
                match *lines {
                    ..=FEW_LINES => s.prefetch_all(*ahead, FEW_LINES),
                    lines => s.prefetch_all(*ahead, lines),
                }
                *ahead = ahead.wrapping_add(*lines);
            }
            if !WINOGRAD {
                for step in 0..STEPS {
                    let mut w = [s.splat(0.0); SIDES];
                    for side in 0..SIDES {
                        w[side] = s.load(&words[2 * step + first + side]);
                    }
                    for row in 0..ROWS {
                        for side in 0..SIDES {
                            sums[side][row] =
                                s.dot_i16(splat_bits(s, left[row][step]), w[side], sums[side][row]);
                        }
                    }
                }
                continue;
            }
            for step in 0..STEPS / 2 {
                let mut w = [[s.splat(0.0); 2]; SIDES];
                for side in 0..SIDES {
                    let at = 2 * step + first + side;
                    w[side] = [s.load(&words[at]), s.load(&words[at + STEPS])];
                }
                unrolled!(row in ROWS, {
                    let x = [splat_bits(s, left[row][step]), splat_bits(s, left[row][step + STEPS / 2])];
                    for (w, sums) in w.iter().zip(&mut sums) {
                        sums[row] = match halved(row) {
                            true => s.dot_i16(s.add_i16(x[0], w[1]), s.add_i16(x[1], w[0]), sums[row]),
                            false => s.dot_i16(x[1], w[1], s.dot_i16(x[0], w[0], sums[row])),
                        };
                    }
                });
            }
        }
        sums
    }
}
