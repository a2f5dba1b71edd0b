//! Products of codes with f32 activations. Every sum takes its terms in order, however they are unpacked.

use std::sync::atomic::{Ordering, compiler_fence};

use super::product::{Products, ScaledTile, prefetch_pair};
use super::{IntegerLayout, ZERO_MASK, code_place};
use crate::matmul::grouped::InputRows;
use crate::matmul::lay_out_terms;
use crate::memory::carve;
use crate::peaks::dense_burst;
use crate::simd::{LANES, Lanes, Simd};

pub(super) struct Floats;

/// One column's code in each word, less its zero. Above 8 bits, the word is that already.
#[inline(always)]
fn difference<S: Simd, const BITS: usize>(
    s: S,
    words: S::Vector,
    zeros: S::Vector,
    column: usize,
) -> S::Vector {
    if BITS > 8 {
        return words;
    }
    // Bit `place` of the float `unit(place)` counts ones, so a code put there is added to it.
    let unit = |place: u32| (1 << (23 - place)) as f32;
    let (shift, place) = (code_place(BITS, column) / 16 * 16, code_place(BITS, column) % 16);
    let code = s.field(words, shift, u32::MAX >> (32 - BITS) << place, unit(place).to_bits());
    let zero = s.field(zeros, 0, ZERO_MASK, unit(0).to_bits());
    s.sub(code, s.sub(zero, s.splat(unit(0) - unit(place))))
}

impl Products for Floats {
    type Left = Lanes;

    const STEP: usize = 1;
    const SUMMARY: usize = 0;
    const MOST_ROWS: usize = 8;

    fn burst<S: Simd>(s: S) -> usize {
        dense_burst::<S, Lanes>(s)
    }

    #[inline(always)]
    fn lay_out<S: Simd>(s: S, _: &IntegerLayout, input: InputRows<'_>, tile: &mut [Lanes]) {
        lay_out_terms(s, input, tile);
    }

    #[inline(always)]
    fn unpack<S: Simd, const BITS: usize>(s: S, header: &[Lanes], words: &[Lanes], out: &mut &mut [Lanes]) {
        carve(out, header.len()).copy_from_slice(header);
        let (zeros, steps) = ([s.load(&header[0]), s.load(&header[1])], 32 / BITS);
        let unpacked = carve(out, words.len() * steps).chunks_exact_mut(2 * steps);
        for (words, unpacked) in words.as_chunks::<2>().0.iter().zip(unpacked) {
            unrolled!(step in 32 / BITS, {
                for side in 0..2 {
                    let terms = difference::<S, BITS>(s, s.load(&words[side]), zeros[side], step);
                    unpacked[2 * step + side] = s.lanes(terms);
                }
            });
        }
    }

    #[inline(always)]
    fn accumulate<S: Simd, const ROWS: usize, const SIDES: usize, const BITS: usize>(
        s: S,
        tile: &mut ScaledTile<'_, Lanes>,
    ) {
        let IntegerLayout { header, segment, scale_mask, .. } = *tile.layout;
        let (mut ahead, lines) = tile.ahead;
        let totals = tile.totals[..2 * ROWS].as_chunks_mut::<ROWS>().0;
        let lefts = tile.left.as_chunks::<ROWS>().0.chunks(segment / LANES);
        for (right, left) in tile.right.chunks(header + segment / LANES * BITS).zip(lefts) {
            let (zeros, scales, words) = (&right[..2], &right[header - 2..][..2], &right[header..]);
            if BITS <= 8 {
                prefetch_pair(s, tile.reading, zeros.as_ptr());
            }
            for first in 0..2 / SIDES {
                let mut sums = [[s.splat(0.0); ROWS]; SIDES];
                let mut zero = [s.splat(0.0); SIDES];
                for side in 0..SIDES {
                    zero[side] = s.load(&zeros[first + side]);
                }
                for (words, left) in words.as_chunks::<BITS>().0.iter().zip(left) {
                    if first == 0 && BITS > 8 {
                        s.prefetch_all(ahead, lines);
                        ahead = ahead.wrapping_add(lines);
                    }
                    for index in 0..BITS / 2 {
                        if first == 0 && BITS <= 8 {
                            // Loads and prefetches stay in the order of their addresses.
                            compiler_fence(Ordering::Acquire);
                            prefetch_pair(s, tile.reading, words[2 * index..].as_ptr());
                        }
                        let mut word = [s.splat(0.0); SIDES];
                        for side in 0..SIDES {
                            word[side] = s.load(&words[2 * index + first + side]);
                        }
                        unrolled!(step in 32 / BITS, {
                            let mut terms = word;
                            for side in 0..SIDES {
                                terms[side] = difference::<S, BITS>(s, word[side], zero[side], step);
                            }
                            for row in 0..ROWS {
                                let value = s.splat(left[row][index * (32 / BITS) + step]);
                                for side in 0..SIDES {
                                    sums[side][row] = s.mul_add(value, terms[side], sums[side][row]);
                                }
                            }
                        });
                    }
                }
                for (side, sums) in (first..).zip(&sums) {
                    let scale = s.field(s.load(&scales[side]), 0, scale_mask, 0);
                    for (total, &sum) in totals[side].iter_mut().zip(sums) {
                        *total = s.lanes(s.mul_add(sum, scale, s.load(total)));
                    }
                }
            }
        }
    }
}
