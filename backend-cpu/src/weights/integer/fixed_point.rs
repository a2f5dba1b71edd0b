//! Products of codes with activations in 16-bit fixed point.
//!
//! Each segment of a row is counted in a unit of its own: the power of two that gives its largest
//! magnitude 15 bits. A bf16 down to a 64th of that largest is exact, as is an f16 down to an eighth.
//!
//! A segment's sum fits 32 bits, and is exact. Any way to compute it therefore gives the same bits, even
//! one that wraps around on its way.

use std::sync::atomic::{Ordering, compiler_fence};

use bytemuck::{Pod, Zeroable, cast, cast_mut, cast_slice};

use super::product::{Products, ScaledTile, prefetch_pair};
use super::{IntegerLayout, MAX_SEGMENT_COLUMNS, ZERO_MASK};
use crate::host::Reading;
use crate::matmul::grouped::InputRows;
use crate::memory::carve;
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
const STEPS: usize = LANES / 2;
/// Multiplies the low half of a word into both.
const BOTH_HALVES: u32 = 0x0001_0001;
/// The largest magnitude of a term, which leaves room to add a code to it.
const LARGEST: u32 = (1 << 15) - (1 << 8);
const _: () = assert!(LARGEST as usize * u8::MAX as usize * MAX_SEGMENT_COLUMNS <= i32::MAX as usize);

/// What is known of one segment of a row. It takes the place of one [`Terms`].
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Summary {
    /// NaN if any term is not finite.
    unit: f32,
    minus_sum: i32,
    /// Less the sum of `x₀x₁`, where `x₁` is 8 terms after `x₀`.
    minus_cross: i32,
    unused: [u32; 5],
}

/// The unit for terms whose largest magnitude has these bits, and its inverse.
#[inline(always)]
fn unit_for(largest: u32) -> (f32, f32) {
    const FRACTION: u32 = f32::MANTISSA_DIGITS - 1;
    // A magnitude that would pass `LARGEST` carries into the next exponent.
    let carry = ((1 << 15) - LARGEST) << (FRACTION - 14);
    let exponent = ((largest + carry) >> FRACTION).clamp(15, 255) - 14;
    let unit =
        if f32::from_bits(largest).is_finite() { f32::from_bits(exponent << FRACTION) } else { f32::NAN };
    (unit, f32::from_bits((254 - exponent) << FRACTION))
}

#[inline(always)]
fn splat_bits<S: Simd>(s: S, bits: impl Pod) -> S::Vector {
    s.splat(cast(bits))
}

/// The codes of one step of each word, `raised` by some bits.
#[inline(always)]
fn codes<S: Simd, const BITS: usize>(s: S, words: S::Vector, step: usize, raised: usize) -> S::Vector {
    s.field(
        words,
        (step * BITS - raised) as u32,
        (u32::MAX >> (32 - BITS) << raised).wrapping_mul(BOTH_HALVES),
        0,
    )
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
    fn lay_out<S: Simd>(s: S, layout: &IntegerLayout, input: InputRows<'_>, tile: &mut [Terms]) {
        let rows = input.len();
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
                *cast_mut(&mut tile[summary]) = Summary {
                    unit,
                    minus_sum: sums.into_iter().fold(0, i32::wrapping_add).wrapping_neg(),
                    minus_cross: crosses[..STEPS].iter().copied().fold(0, i32::wrapping_add).wrapping_neg(),
                    unused: [0; 5],
                };
                at += rows;
            }
        }
    }

    /// The header becomes each side's scales, and then less its sums of `w₀w₁`.
    #[inline(always)]
    fn unpack<S: Simd, const BITS: usize>(s: S, header: &[Lanes], words: &[Lanes], out: &mut &mut [Lanes]) {
        let words = words.as_chunks::<BITS>().0;
        let new_header = carve(out, 4);
        let unpacked = carve(out, words.len() * 2 * STEPS).as_chunks_mut::<{ 2 * STEPS }>().0;
        let (mut minus_zeros, mut crosses) = ([s.splat(0.0); 2], [[s.splat(0.0); 2]; 2]);
        for side in 0..2 {
            let header = s.load(&header[side]);
            let minus_zero = s.mul_i32(s.field(header, 0, ZERO_MASK, 0), splat_bits(s, -1));
            minus_zeros[side] = s.mul_i32(s.field(minus_zero, 0, 0xffff, 0), splat_bits(s, BOTH_HALVES));
            new_header[side] = s.lanes(s.field(header, 0, !ZERO_MASK, 0));
        }
        for (words, unpacked) in words.iter().zip(unpacked) {
            unrolled!(step in STEPS / 2, {
                for side in 0..2 {
                    let mut both = [s.splat(0.0); 2];
                    for (half, terms) in both.iter_mut().enumerate() {
                        let step = step + half * STEPS / 2;
                        let word = s.load(&words[2 * (step / (16 / BITS)) + side]);
                        *terms = s.add_i16(codes::<S, BITS>(s, word, step % (16 / BITS), 0), minus_zeros[side]);
                        unpacked[2 * step + side] = s.lanes(*terms);
                    }
                    if WINOGRAD {
                        crosses[side][step % 2] = s.dot_i16(both[0], both[1], crosses[side][step % 2]);
                    }
                }
            });
        }
        for (side, [even, odd]) in crosses.into_iter().enumerate() {
            new_header[2 + side] = s.lanes(s.mul_i32(s.add_i32(even, odd), splat_bits(s, -1)));
        }
    }

    #[inline(always)]
    fn accumulate<S: Simd, const ROWS: usize, const SIDES: usize, const BITS: usize>(
        s: S,
        tile: &mut ScaledTile<'_, Terms>,
    ) {
        let (header, vectors) = (if BITS > 8 { 4 } else { 2 }, tile.layout.segment / LANES);
        let mut ahead = tile.ahead;
        let totals = tile.totals[..2 * ROWS].as_chunks_mut::<ROWS>().0;
        let mut lefts = tile.left.as_chunks::<ROWS>().0.chunks(1 + vectors);
        for right in tile.right.chunks(header + vectors * BITS) {
            // `zip` would divide to learn both lengths.
            let Some(left) = lefts.next() else { break };
            let (header, words) = right.split_at(header);
            let summaries: &[Summary] = cast_slice(&left[0]);
            let segment = Segment { header, words, summaries, left: &left[1..] };
            for first in 0..2 / SIDES {
                let sums = match BITS {
                    ..=8 => segment.packed_sums::<S, SIDES, BITS>(s, first, tile.reading),
                    _ => segment.unpacked_sums::<S, SIDES, WINOGRAD>(s, first, &mut ahead),
                };
                let mut scales = [s.splat(0.0); SIDES];
                for side in 0..SIDES {
                    scales[side] = s.field(s.load(&header[first + side]), 0, !ZERO_MASK, 0);
                }
                for row in 0..ROWS {
                    let unit = s.splat(summaries[row].unit);
                    for side in 0..SIDES {
                        let (sum, total) = (s.i32_to_f32(sums[side][row]), &mut totals[first + side][row]);
                        *total = s.lanes(s.mul_add(s.mul(sum, unit), scales[side], s.load(total)));
                    }
                }
            }
        }
    }
}

/// One segment of a tile's operands.
struct Segment<'a, const ROWS: usize> {
    header: &'a [Lanes],
    words: &'a [Lanes],
    summaries: &'a [Summary],
    left: &'a [[Terms; ROWS]],
}

#[expect(clippy::needless_range_loop, reason = "loops to a constant are unrolled into registers")]
impl<const ROWS: usize> Segment<'_, ROWS> {
    /// The sums of the sides from `first` on. Codes are multiplied as they are, and the zeros by the
    /// sums of the rows.
    #[inline(always)]
    fn packed_sums<S: Simd, const SIDES: usize, const BITS: usize>(
        &self,
        s: S,
        first: usize,
        reading: Reading,
    ) -> [[S::Vector; ROWS]; SIDES] {
        if first == 0 {
            prefetch_pair(s, reading, self.header.as_ptr());
        }
        // Few rows would wait for each sum before they could add to it, so odd steps have sums of their own.
        // Those count the upper 4-bit code of a byte 16 times, which saves the shift. They must not wrap
        // around, and are within the bound for 8-bit codes.
        let (two_chains, odd_shift) =
            (ROWS == 1 || 4 * ROWS <= S::PAIRED_ROWS, if BITS == 4 { 4 } else { 0 });
        let mut chains = [[[s.splat(0.0); ROWS]; SIDES]; 2];
        for side in 0..SIDES {
            let zeros = s.field(s.load(&self.header[first + side]), 0, ZERO_MASK, 0);
            for row in 0..ROWS {
                chains[0][side][row] = s.mul_i32(zeros, splat_bits(s, self.summaries[row].minus_sum));
            }
        }
        for (words, left) in self.words.as_chunks::<BITS>().0.iter().zip(self.left) {
            for index in 0..BITS / 2 {
                if first == 0 {
                    // Loads and prefetches stay in the order of their addresses.
                    compiler_fence(Ordering::Acquire);
                    prefetch_pair(s, reading, words[2 * index..].as_ptr());
                }
                let mut word = [s.splat(0.0); SIDES];
                for side in 0..SIDES {
                    word[side] = s.load(&words[2 * index + first + side]);
                }
                unrolled!(step in 16 / BITS, {
                    let chain = if two_chains { step % 2 } else { 0 };
                    let (mut terms, sums) = (word, &mut chains[chain]);
                    for side in 0..SIDES {
                        terms[side] = codes::<S, BITS>(s, word[side], step, chain * odd_shift);
                    }
                    for row in 0..ROWS {
                        let value = splat_bits(s, left[row][index * (16 / BITS) + step]);
                        for side in 0..SIDES {
                            sums[side][row] = s.dot_i16(value, terms[side], sums[side][row]);
                        }
                    }
                });
            }
        }
        let [mut sums, odd] = chains;
        if two_chains {
            for side in 0..SIDES {
                for row in 0..ROWS {
                    let odd = s.shift_down_i32(odd[side][row], odd_shift as u32);
                    sums[side][row] = s.add_i32(sums[side][row], odd);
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
                    let crosses = splat_bits(s, self.summaries[row].minus_cross);
                    sums[side][row] = s.add_i32(crosses, s.load(&self.header[2 + first + side]));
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
