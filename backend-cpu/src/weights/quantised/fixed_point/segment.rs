//! The exact sums of one segment of a tile, and their way into its totals.

use bytemuck::cast_ref;

use super::{Summary, Terms, splat_bits};
use crate::simd::{Lanes, Simd};
use crate::weights::quantised::Offset;
use crate::weights::quantised::codes::{Decoder, STEPS};
use crate::weights::quantised::prefetch::Prefetcher;
use crate::weights::quantised::scales::Scaling;
use crate::weights::quantised::tile::ScaledTile;

/// What is known of one segment of a tile's operands.
pub(super) struct Segment<'a, const ROWS: usize> {
    scaling: &'a Scaling,
    summaries: &'a [Terms; ROWS],
}

#[expect(clippy::needless_range_loop, reason = "loops to a constant are unrolled into registers")]
impl<'a, const ROWS: usize> Segment<'a, ROWS> {
    /// Those of a tile, and its terms.
    #[inline(always)]
    pub(super) fn all_of(
        tile: &ScaledTile<'a, Terms>,
    ) -> (impl Iterator<Item = Self> + Clone + use<'a, ROWS>, &'a [[Terms; ROWS]]) {
        let (summaries, terms) = tile.left.as_chunks().0.split_at(tile.scalings.len());
        (tile.scalings.iter().zip(summaries).map(|(scaling, summaries)| Self { scaling, summaries }), terms)
    }

    #[inline(always)]
    fn summary(&self, row: usize) -> &Summary {
        cast_ref(&self.summaries[row])
    }

    /// Scales the sums of the sides from `first` on, of which side 1's may be `raised`, and adds them to their totals.
    #[inline(always)]
    pub(super) fn add_sums<S: Simd, const SIDES: usize>(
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
                let sum = s.mul(s.i32_to_f32(s.settle(sums[row])), unit);
                sums[row] = s.settle(s.mul_add(sum, scales, s.load(&totals[side][row])));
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
    pub(super) fn packed_sums<S: Simd, D: Decoder, const SIDES: usize>(
        &self,
        s: S,
        operands: impl Iterator<Item = (&'a [Lanes], &'a [Terms; ROWS])>,
        first: usize,
        (offset, table): (Offset, S::Vector),
        ahead: &mut Prefetcher,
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
        for (words, left) in operands {
            unrolled!(step in STEPS, {
                if first == 0 {
                    ahead.step::<S, D>(s, step);
                }
                let (mut terms, sums) = ([table; SIDES], &mut chains[if two_chains { step % 2 } else { 0 }]);
                for side in 0..SIDES {
                    terms[side] = D::pair(s, words, table, (step, first + side), true);
                }
                for row in 0..ROWS {
                    let value = splat_bits(s, left[row].as_slice()[step]);
                    for side in 0..SIDES {
                        sums[side][row] = s.settle(s.dot_i16(value, terms[side], sums[side][row]));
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
    pub(super) fn unpacked_sums<S: Simd, const SIDES: usize, const WINOGRAD: bool>(
        &self,
        s: S,
        operands: impl Iterator<Item = (&'a [Lanes; 2 * STEPS], &'a [Terms; ROWS])>,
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
        for (words, left) in operands {
            if first == 0 {
                // Fetching a few lines twice costs less than a loop.
                match *lines {
                    ..=FEW_LINES => s.prefetch_all(*ahead, FEW_LINES),
                    lines => s.prefetch_all(*ahead, lines),
                }
                *ahead = ahead.wrapping_add(*lines);
            }
            if !WINOGRAD {
                unrolled!(step in STEPS, {
                    let mut w = [s.splat(0.0); SIDES];
                    for side in 0..SIDES {
                        w[side] = s.load(&words.as_slice()[2 * step + first + side]);
                    }
                    for row in 0..ROWS {
                        let value = splat_bits(s, left[row].as_slice()[step]);
                        for side in 0..SIDES {
                            sums[side][row] = s.settle(s.dot_i16(value, w[side], sums[side][row]));
                        }
                    }
                });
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
