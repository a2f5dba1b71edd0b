//! One task of a `Linear` on AMX.
//!
//! A tile goes through a panel's slab in runs of 32 columns. The matrix unit works beside the vector pipes, so all
//! else is spread over those runs: prefetching the next slab, expanding quantised weights, and the epilogue of the
//! tile before.

mod sweep;

use std::ops::Range;

use bytemuck::cast_slice;
use sweep::{LEAD, Sweep};

use super::epilogue::Writer;
use super::grouped::InputRows;
use super::{
    AMX_SLAB_COLUMNS, BAND_ROWS, MOST_BAND_ROWS, Matmul, Panels, Tiled, even_part, lay_out_terms, parts,
};
use crate::format::{Format, Left, Pairs};
use crate::host::PAGE_STREAMS;
use crate::memory::{Disjoint, carve};
use crate::simd::{Amx, LANES, Lanes, Simd};
use crate::weights::{DenseMatrix, PanelGrid};

/// What a band of the input may take of the second-level cache, which has 2 MiB wherever there is AMX. A band of
/// long rows takes more, since it has at least [`BAND_ROWS`].
const BAND_BYTES: usize = 512 << 10;

/// 32 columns of a panel in bf16, with the steps of its sides woven together.
pub(crate) type Run = [Lanes; Amx::TERMS];

/// Weights that come in runs.
pub(crate) trait Runs: Sync {
    /// Whether [`Self::expansion`] makes them.
    const EXPANDS: bool;

    fn grid(&self) -> &PanelGrid;

    /// See [`Panels::values`].
    fn values(&self, row: usize) -> impl Iterator<Item = f32>;

    /// What is stored from one run of a panel on. It is empty after the last panel.
    fn stored(&self, panel: usize, run: usize) -> &[Lanes];

    /// What makes each of the [`Amx::GAPS`] parts of a run of the `panel` that is stored there.
    #[inline(always)]
    fn expansion<S: Simd>(&self, _: S, _panel: &[Lanes], _run: usize) -> impl Fn(usize, &mut Run) {
        |_, _| {}
    }
}

impl<F: Format> Runs for DenseMatrix<'_, F> {
    const EXPANDS: bool = false;

    #[inline(always)]
    fn grid(&self) -> &PanelGrid {
        &self.grid
    }

    fn values(&self, row: usize) -> impl Iterator<Item = f32> {
        self.row(row)
    }

    #[inline(always)]
    fn stored(&self, panel: usize, run: usize) -> &[Lanes] {
        cast_slice(&self.squares[panel * self.grid.squares_per_panel() + 4 * run..])
    }
}

/// A matrix that AMX multiplies.
pub(crate) struct OnAmx<M>(pub(crate) M);

impl<M: Runs> Panels for OnAmx<M> {
    type Left = Pairs<true>;

    fn most_rows<S: Simd>(&self) -> (usize, usize) {
        let row_bytes = self.row_len() * size_of::<Self::Left>();
        (Amx::ROWS, (BAND_BYTES / row_bytes).clamp(BAND_ROWS, MOST_BAND_ROWS))
    }

    #[inline(always)]
    fn grid(&self) -> &PanelGrid {
        self.0.grid()
    }

    fn values(&self, row: usize) -> impl Iterator<Item = f32> {
        self.0.values(row)
    }

    #[inline(always)]
    fn row_len(&self) -> usize {
        Self::Left::row_len(self.grid().columns.div_ceil(LANES))
    }

    #[inline(always)]
    fn lay_out<S: Simd>(&self, s: S, input: InputRows<'_>, tile: &mut [Self::Left]) {
        lay_out_terms(s, input, tile);
    }

    #[inline(always)]
    fn task<S: Simd>(
        op: &Matmul<'_, Self>,
        s: S,
        input: &Tiled<'_, Self::Left>,
        band: &Range<usize>,
        panels: &Range<usize>,
        mut scratch: &mut [Lanes],
        out: &Disjoint<'_, f32>,
    ) {
        let (matrix, runs, tiles) = (&op.matrix.0, input.row_len / 2, band.len().div_ceil(input.height));
        let room = carve(&mut scratch, if M::EXPANDS { AMX_SLAB_COLUMNS } else { 0 }).as_chunks_mut().0;
        // One tile needs each run only once, and a short ring stays in the first-level cache.
        let expanded = if M::EXPANDS && tiles == 1 { &mut room[..2 * LEAD] } else { room };
        let (places, mut turn) = (Disjoint::new(scratch), 0);
        let mut finishing = Finishing { writer: op.writer(panels.start, out), rows: 0..0, sums: &[] };
        for slab in parts(0..runs, even_part(runs, AMX_SLAB_COLUMNS / Amx::TERMS)) {
            let last = slab.end == runs;
            for (index, panel) in panels.clone().enumerate() {
                let next = match (panel + 1 < panels.end, last) {
                    (true, _) => matrix.stored(panel + 1, slab.start),
                    (false, false) => matrix.stored(panels.start, slab.end),
                    (false, true) => matrix.stored(panels.end, 0),
                };
                let after = if last { matrix.stored(panel + 1, 0) } else { matrix.stored(panel, slab.end) };
                let len = matrix.stored(panel, slab.start).len() - after.len();
                let mut ahead = Ahead::new(next, len, tiles * slab.len());
                let (writer, share) = (op.writer(panel, out), Amx::ROWS.div_ceil(slab.len()));
                for rows in parts(band.clone(), input.height) {
                    // Sums that need not wait for another slab take turns at two places, which stay in the cache.
                    turn ^= Amx::ROWS;
                    let place =
                        if slab.len() == runs { turn } else { index * band.len() + rows.start - band.start };
                    // SAFETY: only the sums of the tile before are still read, and they have another place.
                    let sums = unsafe { places.part(2 * place, 2 * rows.len()) };
                    let left =
                        cast_slice(&input.values[rows.start * input.row_len..rows.end * input.row_len]);
                    let mut unfetched = if last { rows.clone() } else { 0..0 };
                    Sweep {
                        matrix,
                        panel,
                        slab: slab.clone(),
                        left,
                        expanded,
                        is_first: rows.start == band.start,
                    }
                    .multiply(
                        s,
                        sums,
                        #[inline(always)]
                        || {
                            ahead.advance(s);
                            for _ in 0..share {
                                if let Some(row) = unfetched.next() {
                                    writer.prefetch(s, row);
                                }
                                finishing.advance(s);
                            }
                        },
                    );
                    if last {
                        finishing = Finishing { writer, rows, sums };
                    }
                }
            }
        }
        while !finishing.rows.is_empty() {
            finishing.advance(s);
        }
    }
}

/// Prefetches a slab evenly over some runs, at several places in turn.
struct Ahead {
    next: *const Lanes,
    /// Vectors from each place to the next.
    stream: usize,
    /// Vectors that each place is behind, times `runs`.
    owed: usize,
    runs: usize,
}

impl Ahead {
    #[inline(always)]
    fn new(start: &[Lanes], len: usize, runs: usize) -> Self {
        Self { next: start.as_ptr(), stream: len.div_ceil(PAGE_STREAMS), owed: 0, runs }
    }

    #[inline(always)]
    fn advance<S: Simd>(&mut self, s: S) {
        self.owed += self.stream;
        while self.owed >= self.runs {
            for stream in 0..PAGE_STREAMS {
                s.prefetch(self.next.wrapping_add(stream * self.stream).cast());
            }
            (self.next, self.owed) = (self.next.wrapping_add(1), self.owed - self.runs);
        }
    }
}

/// The rows of a tile that are yet to be stored.
struct Finishing<'a> {
    writer: Writer<'a>,
    rows: Range<usize>,
    /// Those of the whole tile, by side and then by row.
    sums: &'a [Lanes],
}

impl Finishing<'_> {
    #[inline(always)]
    fn advance<S: Simd>(&mut self, s: S) {
        let (height, left) = (self.sums.len() / 2, self.rows.len());
        if let Some(row) = self.rows.next() {
            self.writer.finish(
                s,
                row,
                [s.load(&self.sums[height - left]), s.load(&self.sums[2 * height - left])],
            );
        }
    }
}
