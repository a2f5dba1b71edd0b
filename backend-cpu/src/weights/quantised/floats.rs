//! Products of codes with f32 activations. Every sum takes its terms in order, however they are unpacked.

use super::codes::{Decoder, STEPS};
use super::prefetch::Prefetcher;
use super::product::Products;
use super::scales::Scaling;
use super::tile::ScaledTile;
use super::{Offset, QuantisedLayout};
use crate::matmul::grouped::InputRows;
use crate::matmul::lay_out_terms;
use crate::peaks::dense_burst;
use crate::simd::{LANES, Lanes, Simd};

pub(super) struct Floats;

/// What makes one side's codes in a segment into terms: each less its zero, or where there are minima, the weight
/// itself. A row's terms have no room for the sums that minima would otherwise meet.
#[derive(Clone, Copy)]
struct Terms<S: Simd> {
    side: usize,
    table: S::Vector,
    slope: S::Vector,
    intercept: S::Vector,
}

impl<S: Simd> Terms<S> {
    #[inline(always)]
    fn new<D: Decoder>(s: S, layout: &QuantisedLayout, scaling: &Scaling, side: usize) -> Self {
        let (one, offsets) = (s.splat(1.0), s.load(&scaling.offsets[side]));
        let (slope, offset) = match layout.offset {
            Offset::Centre(centre) => (one, s.splat(centre.into())),
            Offset::Zero => (one, s.i32_to_f32(offsets)),
            Offset::Minimum => (s.load(&scaling.scales[side]), offsets),
        };
        let slope = s.mul(slope, s.splat(1.0 / (1 << (side * D::RAISE)) as f32));
        Self { side, table: layout.coding.entries(s), slope, intercept: s.sub(s.splat(0.0), offset) }
    }

    #[inline(always)]
    fn get<D: Decoder>(&self, s: S, words: &[Lanes], column: usize) -> S::Vector {
        let code = D::float(s, words, self.table, (column, self.side));
        if D::IS_INTEGER { s.mul_add(code, self.slope, self.intercept) } else { code }
    }
}

/// Adds one column's products.
#[inline(always)]
fn add_column<S: Simd, const ROWS: usize, const SIDES: usize>(
    s: S,
    (left, column): (&[Lanes; ROWS], usize),
    terms: [S::Vector; SIDES],
    sums: &mut [[S::Vector; ROWS]; SIDES],
) {
    for row in 0..ROWS {
        let value = s.splat(left[row][column]);
        for side in 0..SIDES {
            sums[side][row] = s.settle(s.mul_add(value, terms[side], sums[side][row]));
        }
    }
}

/// Scales the sums of the sides from `first` on, and adds them to their totals.
#[inline(always)]
fn add_sums<S: Simd, const ROWS: usize, const SIDES: usize>(
    s: S,
    (offset, scaling): (Offset, &Scaling),
    (sums, first): ([[S::Vector; ROWS]; SIDES], usize),
    totals: &mut [[Lanes; ROWS]],
) {
    for (side, sums) in (first..).zip(&sums) {
        let scale = if offset == Offset::Minimum { s.splat(1.0) } else { s.load(&scaling.scales[side]) };
        for (total, &sum) in totals[side].iter_mut().zip(sums) {
            *total = s.lanes(s.mul_add(sum, scale, s.load(total)));
        }
    }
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
    fn lay_out<S: Simd>(s: S, _: &QuantisedLayout, input: InputRows<'_>, tile: &mut [Lanes]) {
        lay_out_terms(s, input, tile);
    }

    #[inline(always)]
    fn unpack<S: Simd, D: Decoder>(
        s: S,
        layout: &QuantisedLayout,
        words: &[Lanes],
        scalings: &mut [Scaling],
        out: &mut [Lanes],
    ) {
        let mut each = words.chunks_exact(D::BITS).zip(out.as_chunks_mut::<{ 2 * LANES }>().0);
        for scaling in scalings {
            let sides = [Terms::new::<D>(s, layout, scaling, 0), Terms::new::<D>(s, layout, scaling, 1)];
            for (words, unpacked) in each.by_ref().take(layout.segment_vectors()) {
                unrolled!(step in STEPS, {
                    for place in 4 * step..4 * step + 4 {
                        unpacked[place] = s.lanes(sides[place % 2].get::<D>(s, words, place / 2));
                    }
                });
            }
        }
    }

    #[inline(always)]
    fn add_packed<S: Simd, D: Decoder, const ROWS: usize, const SIDES: usize>(
        s: S,
        tile: &mut ScaledTile<'_, Lanes>,
        mut ahead: Prefetcher,
    ) {
        let (layout, left) = (tile.layout, tile.left.as_chunks::<ROWS>().0);
        let totals = tile.totals[..2 * ROWS].as_chunks_mut::<ROWS>().0;
        unrolled!(first in 2 / SIDES, {
            let mut operands = tile.right.chunks_exact(D::BITS).zip(left);
            for scaling in tile.scalings {
                let mut sums = [[s.splat(0.0); ROWS]; SIDES];
                let mut sides = [Terms::new::<D>(s, layout, scaling, first); SIDES];
                sides[SIDES - 1] = Terms::new::<D>(s, layout, scaling, first + SIDES - 1);
                for (words, left) in operands.by_ref().take(layout.segment_vectors()) {
                    unrolled!(step in STEPS, {
                        if first == 0 {
                            ahead.step::<S, D>(s, step);
                        }
                        for column in 2 * step..2 * step + 2 {
                            let mut terms = [s.splat(0.0); SIDES];
                            for side in 0..SIDES {
                                terms[side] = sides[side].get::<D>(s, words, column);
                            }
                            add_column(s, (left, column), terms, &mut sums);
                        }
                    });
                }
                add_sums(s, (layout.offset, scaling), (sums, first), totals);
            }
        });
    }

    #[inline(always)]
    fn add_unpacked<S: Simd, const ROWS: usize, const SIDES: usize>(
        s: S,
        tile: &mut ScaledTile<'_, Lanes>,
        (mut ahead, lines): (*const Lanes, usize),
    ) {
        let (layout, left) = (tile.layout, tile.left.as_chunks::<ROWS>().0);
        let totals = tile.totals[..2 * ROWS].as_chunks_mut::<ROWS>().0;
        for first in 0..2 / SIDES {
            let mut operands = tile.right.as_chunks::<{ 2 * LANES }>().0.iter().zip(left);
            for scaling in tile.scalings {
                let mut sums = [[s.splat(0.0); ROWS]; SIDES];
                for (words, left) in operands.by_ref().take(layout.segment_vectors()) {
                    if first == 0 {
                        s.prefetch_all(ahead, lines);
                        ahead = ahead.wrapping_add(lines);
                    }
                    for column in 0..LANES {
                        let mut terms = [s.splat(0.0); SIDES];
                        for side in 0..SIDES {
                            terms[side] = s.load(&words[2 * column + first + side]);
                        }
                        add_column(s, (left, column), terms, &mut sums);
                    }
                }
                add_sums(s, (layout.offset, scaling), (sums, first), totals);
            }
        }
    }
}
