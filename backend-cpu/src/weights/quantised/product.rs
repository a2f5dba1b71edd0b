//! One task of a `Linear` whose matrix is quantised.
//!
//! A tile sums the input times `code - zero` over a segment, and adds that sum times the scale to a total in memory.
//! Any minimum meets the sum of the input, so no weight is rounded. The [`Products`] are of integers or of floats.
//!
//! A few rows unpack each word in registers as they read it, and are bound by the memory or by the
//! unpacking. More rows unpack a slab of a panel once for all their tiles, and are bound by the
//! multiply-add rate. Both give the same bits.

use std::marker::PhantomData;
use std::ops::Range;

use bytemuck::{Pod, cast_slice_mut};

use super::codes::Decoder;
use super::prefetch::Prefetcher;
use super::scales::Scaling;
use super::tile::{PackedTile, ScaledTile, packed_rows};
use super::{QuantisedLayout, QuantisedMatrix, SLAB_COLUMNS};
use crate::matmul::grouped::InputRows;
use crate::matmul::{BAND_ROWS, Matmul, Panels, Tiled, parts};
use crate::memory::{Disjoint, carve};
use crate::simd::{LANES, Lanes, Simd};
use crate::weights::PanelGrid;

/// Vectors in the scalings of a slab of the shortest segments.
const SCALINGS: usize = SLAB_COLUMNS / LANES * size_of::<Scaling>() / size_of::<Lanes>();

/// Vectors of scratch memory on each thread beyond a dense `Linear`'s: an unpacked slab.
pub(crate) const SCRATCH: usize = SCALINGS + 2 * SLAB_COLUMNS;

/// The arithmetic in which codes meet activations.
pub(super) trait Products: Sync {
    /// 16 terms of one row of the input.
    type Left: Pod + Send + Sync;

    /// Terms in a lane of an unpacked word.
    const STEP: usize;
    /// How many [`Self::Left`] summarise each segment of a row.
    const SUMMARY: usize;
    const MOST_ROWS: usize;

    /// See [`Multiplier::burst`].
    fn burst<S: Simd>(s: S) -> usize;

    /// See [`Panels::lay_out`].
    fn lay_out<S: Simd>(s: S, layout: &QuantisedLayout, input: InputRows<'_>, tile: &mut [Self::Left]);

    /// Writes a slab's `words` to `out`, less their zeros and with one step in each.
    fn unpack<S: Simd, D: Decoder>(
        s: S,
        layout: &QuantisedLayout,
        words: &[Lanes],
        scalings: &mut [Scaling],
        out: &mut [Lanes],
    );

    /// Adds to a tile's totals, `SIDES` sides at a time.
    fn add_packed<S: Simd, D: Decoder, const ROWS: usize, const SIDES: usize>(
        s: S,
        tile: &mut ScaledTile<'_, Self::Left>,
        ahead: Prefetcher,
    );

    /// The same from unpacked words. See [`ScaledTile::multiply`].
    fn add_unpacked<S: Simd, const ROWS: usize, const SIDES: usize>(
        s: S,
        tile: &mut ScaledTile<'_, Self::Left>,
        ahead: (*const Lanes, usize),
    );
}

/// A quantised matrix that is multiplied by `P`.
pub(super) struct Quantised<'a, P>(pub(super) QuantisedMatrix<'a>, pub(super) PhantomData<P>);

impl<P: Products> Quantised<'_, P> {
    /// How many [`Products::Left`] hold a row's first `columns`.
    #[inline(always)]
    fn left_len(&self, columns: usize) -> usize {
        columns.div_ceil(LANES) + P::SUMMARY * columns.div_ceil(self.0.layout.segment)
    }
}

impl<P: Products> Panels for Quantised<'_, P> {
    type Left = P::Left;

    fn most_rows<S: Simd>(&self) -> (usize, usize) {
        (S::TILE_ROWS.min(P::MOST_ROWS), BAND_ROWS)
    }

    #[inline(always)]
    fn grid(&self) -> &PanelGrid {
        &self.0.layout.grid
    }

    fn values(&self, row: usize) -> impl Iterator<Item = f32> {
        self.0.row(row)
    }

    fn row_len(&self) -> usize {
        self.left_len(self.grid().columns)
    }

    #[inline(always)]
    fn lay_out<S: Simd>(&self, s: S, input: InputRows<'_>, tile: &mut [P::Left]) {
        P::lay_out(s, self.0.layout, input, tile);
    }

    /// The totals are by panel, then tile, side and row.
    #[inline(always)]
    fn task<S: Simd>(
        op: &Matmul<'_, Self>,
        s: S,
        input: &Tiled<'_, P::Left>,
        band: &Range<usize>,
        panels: &Range<usize>,
        mut scratch: &mut [Lanes],
        out: &Disjoint<'_, f32>,
    ) {
        let totals = carve(&mut scratch, panels.len() * 2 * band.len());
        totals.fill([0.0; LANES]);
        let scalings = cast_slice_mut(carve(&mut scratch, SCALINGS));
        if band.len()
            <= input.height.min(with_decoder!(op.matrix.0.layout.coding, D => packed_rows::<S, P, D>()))
        {
            op.multiply_packed(s, input, band, panels, (totals, scalings), out);
        } else {
            op.multiply_slabs(s, input, band, panels, (totals, scalings, scratch), out);
        }
    }
}

impl<P: Products> Matmul<'_, Quantised<'_, P>> {
    /// One low tile. It stores nothing until it has read every panel, because the memory idles meanwhile.
    #[inline(always)]
    fn multiply_packed<S: Simd>(
        &self,
        s: S,
        input: &Tiled<'_, P::Left>,
        rows: &Range<usize>,
        panels: &Range<usize>,
        (totals, scalings): (&mut [Lanes], &mut [Scaling]),
        out: &Disjoint<'_, f32>,
    ) {
        let (layout, reading) = (self.matrix.0.layout, self.reading);
        let left = &input.values[rows.start * input.row_len..rows.end * input.row_len];
        let slab_left = self.matrix.left_len(layout.slab);
        for (index, panel) in panels.clone().enumerate() {
            self.prefetch_results(s, rows.clone(), panel, out);
            let (panel, totals) =
                (self.matrix.0.panel(panel), &mut totals[index * 2 * rows.len()..][..2 * rows.len()]);
            PackedTile { layout, left, slab_left, panel, scalings, totals, reading }.multiply::<S, P>(s);
        }
        for (index, panel) in panels.clone().enumerate() {
            self.store(s, rows.clone(), panel, &mut totals[index * 2 * rows.len()..], out);
        }
    }

    #[inline(always)]
    fn multiply_slabs<S: Simd>(
        &self,
        s: S,
        input: &Tiled<'_, P::Left>,
        band: &Range<usize>,
        panels: &Range<usize>,
        (totals, scalings, unpacked): (&mut [Lanes], &mut [Scaling], &mut [Lanes]),
        out: &Disjoint<'_, f32>,
    ) {
        let QuantisedMatrix { layout, vectors } = self.matrix.0;
        let (panel_len, tiles) = (layout.panel_len(), band.len().div_ceil(input.height));
        let (lines, share) =
            (layout.slab_len().div_ceil(tiles * layout.slab / LANES), layout.slab_len() / tiles);
        let slab_left = self.matrix.left_len(layout.slab);
        for index in 0..layout.slabs {
            let (last, start) = (index + 1 == layout.slabs, layout.place(index).0);
            for (panel, totals) in panels.clone().zip(totals.chunks_exact_mut(2 * band.len())) {
                let next = match (panel + 1 < panels.end, last) {
                    (true, _) => (panel + 1) * panel_len + start,
                    (false, false) => panels.start * panel_len + start + layout.slab_len(),
                    (false, true) => panels.end * panel_len,
                };
                let slab = layout.slab(self.matrix.0.panel(panel), index);
                let scalings = layout.header.widen(s, &slab, scalings);
                let right = with_decoder!(layout.coding, D => unpack::<S, P, D>(s, layout, slab.words, scalings, unpacked));
                let each_tile = parts(band.clone(), input.height).zip(totals.chunks_mut(2 * input.height));
                for (tile, (rows, totals)) in each_tile.enumerate() {
                    if last {
                        self.prefetch_results(s, rows.clone(), panel, out);
                    }
                    let left = &input.values[rows.start * input.row_len + index * slab_left * rows.len()..];
                    let ahead = (vectors.as_ptr().wrapping_add(next + tile * share), lines);
                    ScaledTile { layout, left, right, scalings, totals }.multiply::<S, P>(s, ahead);
                    if last {
                        self.store(s, rows, panel, totals, out);
                    }
                }
            }
        }
    }
}

/// Unpacks a slab's `words` to the front of `out`.
#[inline(always)]
fn unpack<'a, S: Simd, P: Products, D: Decoder>(
    s: S,
    layout: &QuantisedLayout,
    words: &[Lanes],
    scalings: &mut [Scaling],
    out: &'a mut [Lanes],
) -> &'a [Lanes] {
    let out = &mut out[..words.len() / D::BITS * 2 * LANES / P::STEP];
    if const { packed_rows::<S, P, D>() == 0 } {
        unreachable!("8-bit floats are multiplied as floats");
    } else {
        s.enter(
            #[inline(always)]
            || P::unpack::<S, D>(s, layout, words, scalings, out),
        );
    }
    out
}
