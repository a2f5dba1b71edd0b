//! One task of a `Linear` whose matrix is quantised.
//!
//! A tile sums the input times `code - zero` over a segment, and adds that sum times the scale to a
//! total in memory, so no weight is rounded. The [`Products`] are of integers or of floats.
//!
//! A few rows unpack each word in registers as they read it, and are bound by the memory or by the
//! unpacking. More rows unpack a slab of a panel once for all their tiles, and are bound by the
//! multiply-add rate. Both give the same bits.

use std::marker::PhantomData;
use std::ops::Range;

use bytemuck::Pod;
use everyarch_backend_api::GROUP_ALIGNMENT;

use super::{IntegerLayout, IntegerMatrix, MAX_SEGMENT_COLUMNS};
use crate::host::{PAGE_STREAMS, Reading};
use crate::matmul::grouped::InputRows;
use crate::matmul::{BAND_ROWS, FAR_BYTES, Matmul, Panels, Tiled, parts};
use crate::memory::{Disjoint, carve};
use crate::simd::{LANES, Lanes, Simd};
use crate::weights::PanelGrid;

/// The most columns in an unpacked slab, which as integers takes half of the first-level cache.
const SLAB_COLUMNS: usize = MAX_SEGMENT_COLUMNS;

/// Vectors of scratch memory on each thread beyond a dense `Linear`'s: a slab with its headers.
pub(crate) const SCRATCH: usize = 2 * SLAB_COLUMNS + 4 * (SLAB_COLUMNS / GROUP_ALIGNMENT);

/// The arithmetic in which codes meet activations.
pub(super) trait Products: Sync {
    /// 16 terms of one row of the input.
    type Left: Pod + Send + Sync;

    /// Terms in a lane of an unpacked word.
    const STEP: usize;
    /// How many [`Self::Left`] come before a row's terms in each segment.
    const SUMMARY: usize;
    const MOST_ROWS: usize;

    /// See [`Multiplier::burst`].
    fn burst<S: Simd>(s: S) -> usize;

    /// See [`Panels::lay_out`].
    fn lay_out<S: Simd>(s: S, layout: &IntegerLayout, input: InputRows<'_>, tile: &mut [Self::Left]);

    /// Moves one segment to the front of `out`, with one step in each word, and cuts it off.
    fn unpack<S: Simd, const BITS: usize>(s: S, header: &[Lanes], words: &[Lanes], out: &mut &mut [Lanes]);

    /// Adds to a tile's totals, `SIDES` sides at a time. Above 8 bits, the words are unpacked.
    fn accumulate<S: Simd, const ROWS: usize, const SIDES: usize, const BITS: usize>(
        s: S,
        tile: &mut ScaledTile<'_, Self::Left>,
    );
}

/// A quantised matrix that is multiplied by `P`.
pub(super) struct Quantised<'a, P>(pub(super) IntegerMatrix<'a>, pub(super) PhantomData<P>);

impl<P: Products> Quantised<'_, P> {
    /// How many [`Products::Left`] hold a row's first `vectors`.
    #[inline(always)]
    fn left_len(&self, vectors: usize) -> usize {
        vectors + P::SUMMARY * vectors.div_ceil(self.0.layout.segment / LANES)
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
        self.left_len(self.grid().columns.div_ceil(LANES))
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
        if band.len() <= input.height.min(const { direct_rows::<S>() }) {
            op.multiply_packed(s, input, band, panels, totals, out);
        } else {
            op.multiply_slabs(s, input, band, panels, (totals, scratch), out);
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
        totals: &mut [Lanes],
        out: &Disjoint<'_, f32>,
    ) {
        let IntegerMatrix { layout, vectors } = self.matrix.0;
        let left = &input.values[rows.start * input.row_len..rows.end * input.row_len];
        let (panel_len, bits, reading) = (layout.panel_len(), layout.bits, self.reading);
        for (index, panel) in panels.clone().enumerate() {
            self.prefetch_results(s, rows.clone(), panel, out);
            let right = &vectors[panel * panel_len..][..panel_len];
            let totals = &mut totals[index * 2 * rows.len()..][..2 * rows.len()];
            let ahead = (right.as_ptr(), 0);
            ScaledTile { layout, left, right, bits, totals, ahead, reading }.multiply::<S, P>(s);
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
        (totals, unpacked): (&mut [Lanes], &mut [Lanes]),
        out: &Disjoint<'_, f32>,
    ) {
        let IntegerMatrix { layout, vectors } = self.matrix.0;
        let (panel_len, tiles) = (layout.panel_len(), band.len().div_ceil(input.height));
        let lines = layout.segment_len().div_ceil(tiles * layout.segment / LANES);
        let (row_vectors, reading) = (layout.grid.columns.div_ceil(LANES), self.reading);
        for slab in parts(0..row_vectors, SLAB_COLUMNS / layout.segment * layout.segment / LANES) {
            let last = slab.end == row_vectors;
            let (start, end) = (layout.len_of(slab.start * LANES), layout.len_of(slab.end * LANES));
            let lefts = self.matrix.left_len(slab.start)..self.matrix.left_len(slab.end);
            let share = (end - start) / tiles;
            for (panel, totals) in panels.clone().zip(totals.chunks_exact_mut(2 * band.len())) {
                let next = match (panel + 1 < panels.end, last) {
                    (true, _) => (panel + 1) * panel_len + start,
                    (false, false) => panels.start * panel_len + end,
                    (false, true) => panels.end * panel_len,
                };
                let right = unpack::<S, P>(s, layout, &vectors[panel * panel_len..][start..end], unpacked);
                let each_tile = parts(band.clone(), input.height).zip(totals.chunks_mut(2 * input.height));
                for (tile, (rows, totals)) in each_tile.enumerate() {
                    if last {
                        self.prefetch_results(s, rows.clone(), panel, out);
                    }
                    let left = &input.values[rows.start * input.row_len..];
                    let left = &left[lefts.start * rows.len()..lefts.end * rows.len()];
                    let ahead = (vectors.as_ptr().wrapping_add(next + tile * share), lines);
                    ScaledTile { layout, left, right, bits: 32 / P::STEP, totals, ahead, reading }
                        .multiply::<S, P>(s);
                    if last {
                        self.store(s, rows, panel, totals, out);
                    }
                }
            }
        }
    }
}

/// The most rows whose sums leave registers to unpack in.
const fn direct_rows<S: Simd>() -> usize {
    S::TILE_ROWS / 2 + 1
}

/// Prefetches two vectors for the two that are read `at`, so that reading a run of memory fetches all of a later one.
#[inline(always)]
pub(crate) fn prefetch_pair<S: Simd>(s: S, reading: Reading, at: *const Lanes) {
    const PAIR: usize = 2 * size_of::<Lanes>();
    const PAGE: usize = 4096;
    const BLOCK: usize = PAGE_STREAMS * PAGE;
    let ahead = match reading {
        Reading::OneStream => at.wrapping_byte_add(FAR_BYTES),
        // Each page of the next block in turn.
        Reading::ManyStreams => at.map_addr(|at| {
            let pair = at % BLOCK / PAIR;
            (at / BLOCK + 1) * BLOCK + pair % PAGE_STREAMS * PAGE + pair / PAGE_STREAMS * PAIR
        }),
    };
    s.prefetch_all(ahead, 2);
}

/// Unpacks some segments to the front of `out`.
#[inline(always)]
fn unpack<'a, S: Simd, P: Products>(
    s: S,
    layout: &IntegerLayout,
    packed: &[Lanes],
    out: &'a mut [Lanes],
) -> &'a [Lanes] {
    let mut rest = &mut *out;
    for segment in packed.chunks(layout.segment_len()) {
        let (header, words) = segment.split_at(layout.header);
        match layout.bits {
            4 => P::unpack::<S, 4>(s, header, words, &mut rest),
            _ => P::unpack::<S, 8>(s, header, words, &mut rest),
        }
    }
    let unused = rest.len();
    &out[..out.len() - unused]
}

/// The operands of `totals[side][row][lane] += Σ scale * Σ left[row][term] * (code - zero)`.
pub(super) struct ScaledTile<'a, L> {
    pub(super) layout: &'a IntegerLayout,
    /// For each segment any summary of each row, and then for every 16 terms those of each row.
    pub(super) left: &'a [L],
    /// Segments, packed or unpacked.
    pub(super) right: &'a [Lanes],
    /// What a term takes in a lane of `right`.
    pub(super) bits: usize,
    pub(super) totals: &'a mut [Lanes],
    /// What to prefetch while `right` is unpacked: where, and how many lines for every 16 terms.
    pub(super) ahead: (*const Lanes, usize),
    /// How to prefetch while it is packed.
    pub(super) reading: Reading,
}

impl<L> ScaledTile<'_, L> {
    #[inline(never)]
    fn multiply<S: Simd, P: Products<Left = L>>(&mut self, s: S) {
        macro_rules! with {
            ($rows:literal, $bits:literal, $exists:expr) => {
                if const { $exists && $rows <= P::MOST_ROWS && $rows <= S::PAIRED_ROWS } {
                    if self.bits == $bits {
                        return s.enter(
                            #[inline(always)]
                            || P::accumulate::<S, $rows, 2, $bits>(s, self),
                        );
                    }
                } else if const { $exists && $rows <= P::MOST_ROWS && $rows <= S::TILE_ROWS } {
                    if self.bits == $bits {
                        return s.enter(
                            #[inline(always)]
                            || P::accumulate::<S, $rows, 1, $bits>(s, self),
                        );
                    }
                }
            };
        }
        macro_rules! by_height {
            ($($rows:literal)*) => {
                match self.totals.len() / 2 {
                    $($rows => {
                        with!($rows, 4, $rows <= direct_rows::<S>());
                        with!($rows, 8, $rows <= direct_rows::<S>());
                        with!($rows, 16, P::STEP == 2);
                        with!($rows, 32, P::STEP == 1);
                    })*
                    _ => {}
                }
            };
        }
        by_height!(1 2 3 4 5 6 7 8 9 10 11 12);
        unreachable!("a tile of {} sums and {} bits", self.totals.len(), self.bits);
    }
}
