//! The product of some rows with a matrix of weights, in any encoding.
//!
//! The input is first laid out in tiles. A task is a band of tiles by a few panels of the matrix,
//! and goes through the columns a slab at a time, so that the band's slab stays in the second-level
//! cache. While the tiles multiply one panel's slab they prefetch what comes next. With few rows
//! that prefetch is the bound, at the memory's bandwidth; with many it is the multiply-add rate.

#[cfg(target_arch = "x86_64")]
pub(crate) mod amx;
mod epilogue;
pub(crate) mod grouped;
pub(crate) mod handover;
pub(crate) mod tile;

use std::array::from_fn;
use std::ops::Range;

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use everyarch_backend_api::{Form, Result};

pub(crate) use self::epilogue::Epilogue;
use self::grouped::{Groups, InputRows};
use self::handover::Tiling;
use self::tile::{Ahead, LOW_ROWS, MOST_ROWS, STREAMS, Tile, Woven};
use crate::format::{Format, Left, Square};
use crate::host::Reading;
use crate::memory::Disjoint;
use crate::simd::{LANES, Lanes, Portable, Simd};
use crate::threads::{ThreadPool, for_each_row};
use crate::weights::{DenseMatrix, PanelGrid};

/// With [`SLAB_STEPS`], this keeps 256 KiB of the input in the cache.
pub(crate) const BAND_ROWS: usize = 128;
/// AMX uses weights so fast that it needs more rows to wait for them.
pub(crate) const MOST_BAND_ROWS: usize = 256;
/// Multiply-adds that each sum takes from a slab.
const SLAB_STEPS: usize = 512;
/// The columns in a slab on AMX. Each takes a vector of scratch memory if the weights are quantised.
pub(crate) const AMX_SLAB_COLUMNS: usize = 4096;
const TASK_PANELS: usize = 8;
/// How far ahead of one stream a low tile prefetches if it multiplies weights as they are stored. That leads the
/// processor's own prefetcher.
const NEAR_BYTES: usize = 2048;
/// How far any other does, to hide the memory's latency by itself. Even one row needs this if it widens or
/// unpacks its weights: on Zen 4 it takes up to two thirds longer with [`NEAR_BYTES`].
pub(crate) const FAR_BYTES: usize = 8192;

/// Vectors of scratch memory on each thread, for inputs up to `columns` wide: a task's sums, and a
/// tile of the input, whose column takes a vector at most.
pub(crate) fn scratch(columns: usize) -> usize {
    (TASK_PANELS * 2 * MOST_BAND_ROWS + MOST_ROWS).saturating_add(columns)
}

/// A matrix in panels, dense or quantised.
pub(crate) trait Panels: Sized + Sync {
    /// What a tile of the input is made of. A row of it is no larger than the row in f32.
    type Left: Pod + Send + Sync;

    /// The most rows in a tile, and in a band.
    fn most_rows<S: Simd>(&self) -> (usize, usize);

    fn grid(&self) -> &PanelGrid;

    /// One row of the matrix as it was declared.
    fn values(&self, row: usize) -> impl Iterator<Item = f32>;

    /// How many [`Self::Left`] hold a row of the input.
    fn row_len(&self) -> usize;

    /// Makes one tile from some rows of the input.
    fn lay_out<S: Simd>(&self, s: S, input: InputRows<'_>, tile: &mut [Self::Left]);

    /// Computes and stores the results of a band of rows in some panels.
    fn task<S: Simd>(
        op: &Matmul<'_, Self>,
        s: S,
        input: &Tiled<'_, Self::Left>,
        band: &Range<usize>,
        panels: &Range<usize>,
        scratch: &mut [Lanes],
        out: &Disjoint<'_, f32>,
    );
}

impl<F: Format> Panels for DenseMatrix<'_, F> {
    type Left = F::Left;

    fn most_rows<S: Simd>(&self) -> (usize, usize) {
        (S::TILE_ROWS, BAND_ROWS)
    }

    #[inline(always)]
    fn grid(&self) -> &PanelGrid {
        &self.grid
    }

    fn values(&self, row: usize) -> impl Iterator<Item = f32> {
        self.row(row)
    }

    fn row_len(&self) -> usize {
        self.grid.columns.div_ceil(LANES)
    }

    #[inline(always)]
    fn lay_out<S: Simd>(&self, s: S, input: InputRows<'_>, tile: &mut [F::Left]) {
        lay_out_terms(s, input, tile);
    }

    #[inline(always)]
    fn task<S: Simd>(
        op: &Matmul<'_, Self>,
        s: S,
        input: &Tiled<'_, F::Left>,
        band: &Range<usize>,
        panels: &Range<usize>,
        scratch: &mut [Lanes],
        out: &Disjoint<'_, f32>,
    ) {
        // One tile is bound by the memory, so it reads each panel to its end before it starts the next.
        for panels in parts(panels.clone(), if band.len() <= input.height { 1 } else { TASK_PANELS }) {
            op.multiply(s, input, band, &panels, scratch, out);
        }
    }
}

/// Puts rows as [`Tile::left`] wants them.
#[inline(always)]
pub(crate) fn lay_out_terms<S: Simd, L: Left>(s: S, input: InputRows<'_>, tile: &mut [L]) {
    let rows = input.len();
    for row in 0..rows {
        let values = input.get(row);
        s.each_vector(
            values,
            #[inline(always)]
            |vector, values| tile[L::place(vector, (row, rows))] = L::new(s, values),
        );
        L::pad(tile, values.len().div_ceil(LANES), (row, rows));
    }
}

/// Where and how a `Linear` runs.
pub(crate) struct Workplace<'a> {
    pub(crate) form: Form,
    pub(crate) batch_invariant: bool,
    pub(crate) pool: &'a mut ThreadPool,
    /// Holds the input with its rows padded to whole vectors.
    pub(crate) workspace: &'a mut [Lanes],
}

/// The operands of one product.
pub(crate) struct Matmul<'a, M> {
    /// At least one row.
    pub(crate) input: &'a [f32],
    pub(crate) matrix: M,
    pub(crate) epilogue: Epilogue<'a>,
    pub(crate) reading: Reading,
    /// Whether its writer has [handed over](handover) `input` in tiles.
    pub(crate) is_tiled: bool,
    /// The tiles in which to hand the results to their reader.
    pub(crate) tiling: Option<Tiling>,
    /// Which rows meet which matrix, if it is a stack. Such a product has no tiles handed over.
    pub(crate) groups: Option<Groups<'a>>,
}

/// The input in tiles of `height` rows, or fewer in the last.
pub(crate) struct Tiled<'a, L> {
    pub(crate) values: &'a [L],
    pub(crate) height: usize,
    pub(crate) row_len: usize,
}

/// The size of each part, when `total` is cut evenly into the fewest parts of at most `most`.
pub(crate) fn even_part(total: usize, most: usize) -> usize {
    total.div_ceil(total.div_ceil(most))
}

/// The panels in a task, out of `all` the bands' panels. More use a band's slab more often and interrupt the
/// reading less, but a thread needs several tasks to finish with the rest.
fn task_panels(all: usize, pool: &ThreadPool) -> usize {
    (all / (16 * pool.threads())).clamp(1, TASK_PANELS)
}

/// Tells the pool how the tasks of one band will read a matrix of so many `panels`.
pub(crate) fn forecast(pool: &ThreadPool, matrix: &[u8], panels: usize) {
    let task_panels = task_panels(panels, pool);
    pool.forecast().set(matrix.as_ptr(), panels.div_ceil(task_panels), matrix.len() / panels * task_panels);
}

/// `range` in consecutive parts of `len`, or less in the last.
#[inline(always)]
pub(crate) fn parts(range: Range<usize>, len: usize) -> impl Iterator<Item = Range<usize>> {
    let end = range.end;
    range.step_by(len).map(move |start| start..end.min(start + len))
}

impl<'a, M> Matmul<'a, M> {
    /// The same product with another view of its matrix.
    pub(crate) fn map<N>(self, view: impl FnOnce(M) -> N) -> Matmul<'a, N> {
        let Self { input, matrix, epilogue, reading, is_tiled, tiling, groups } = self;
        Matmul { input, matrix: view(matrix), epilogue, reading, is_tiled, tiling, groups }
    }
}

impl<M: Panels> Matmul<'_, M> {
    pub(crate) fn run<S: Simd>(&self, s: S, at: Workplace<'_>, out: &mut [f32]) -> Result<()> {
        let Workplace { form, pool, workspace, .. } = at;
        if form == Form::Plain {
            return self.run_plain(pool, out);
        }
        let out = Disjoint::new(out);
        if let Some(groups) = self.groups {
            return self.run_grouped(s, pool, groups, &out);
        }
        let (rows, panels) = (self.input.len() / self.matrix.grid().columns, self.matrix.grid().panels());
        let (tile_rows, band_rows) = self.matrix.most_rows::<S>();
        let height = even_part(rows, tile_rows);
        if rows == height && !self.is_tiled {
            return self.run_one_tile(s, pool, rows, &out);
        }

        let row_len = self.matrix.row_len();
        let values: &[M::Left] = if self.is_tiled {
            cast_slice(&self.input[..self.input.len() / 2])
        } else {
            let workspace: &mut [M::Left] = cast_slice_mut(workspace);
            let tiles = Disjoint::new(workspace);
            pool.run(rows.div_ceil(height), |tile, _| {
                let rows = tile * height..rows.min((tile + 1) * height);
                // SAFETY: each task has the part of its own rows.
                let tile = unsafe { tiles.part(rows.start * row_len, rows.len() * row_len) };
                self.lay_out(s, rows, tile);
            })?;
            workspace
        };

        let input = Tiled { values, height, row_len };
        let band_rows = height * even_part(rows.div_ceil(height), band_rows / height);
        let bands = rows.div_ceil(band_rows);
        let task_panels = task_panels(bands * panels, pool);
        let groups = panels.div_ceil(task_panels);
        pool.run(bands * groups, |task, sums| {
            let (first_row, first_panel) = (task / groups * band_rows, task % groups * task_panels);
            let band = first_row..rows.min(first_row + band_rows);
            self.run_task(
                s,
                &input,
                &band,
                &(first_panel..panels.min(first_panel + task_panels)),
                sums,
                &out,
            );
        })
    }

    /// Scalar, and as short as its definition.
    fn run_plain(&self, pool: &mut ThreadPool, out: &mut [f32]) -> Result<()> {
        let (grid, Epilogue { bias, scale, activation, limit }) = (self.matrix.grid(), self.epilogue);
        for_each_row(Portable, pool, out, grid.outputs, |row, out, _| {
            let input = self.input_rows(row..row + 1).get(0);
            let first = self.groups.map_or(0, |groups| groups.matrix_of(row)) * grid.matrix_rows();
            let unit = |output: usize| {
                let sum: f32 = input.iter().zip(self.matrix.values(output)).map(|(a, b)| a * b).sum();
                (sum + bias.map_or(0.0, |bias| bias[output])) * scale
            };
            for (output, out) in (first..).zip(out) {
                let (gate, up) = (unit(output), if grid.gated { unit(grid.outputs + output) } else { 1.0 });
                let clamped =
                    |limit: f32| (gate.clamp(f32::NEG_INFINITY, limit), up.clamp(-limit, limit) + 1.0);
                let (gate, up) = limit.map_or((gate, up), clamped);
                *out = activation.reference(gate.into()) as f32 * up;
            }
        })
    }

    /// Each thread lays out its own copy of the input, which is quicker than waiting for another's.
    fn run_one_tile<S: Simd>(
        &self,
        s: S,
        pool: &mut ThreadPool,
        rows: usize,
        out: &Disjoint<'_, f32>,
    ) -> Result<()> {
        let row_len = self.matrix.row_len();
        let panels = self.matrix.grid().panels();
        let task_panels = task_panels(panels, pool);
        pool.run_prepared(
            panels.div_ceil(task_panels),
            |scratch| self.lay_out(s, 0..rows, &mut cast_slice_mut(scratch)[..rows * row_len]),
            |task, scratch| {
                let (tile, sums) = scratch
                    .split_at_mut((rows * row_len * size_of::<M::Left>()).div_ceil(size_of::<Lanes>()));
                let input = Tiled { values: cast_slice(tile), height: rows, row_len };
                let panels = task * task_panels..panels.min((task + 1) * task_panels);
                self.run_task(s, &input, &(0..rows), &panels, sums, out);
            },
        )
    }

    fn lay_out<S: Simd>(&self, s: S, rows: Range<usize>, tile: &mut [M::Left]) {
        s.enter(
            #[inline(always)]
            || {
                let input = self.input_rows(rows);
                // Another core wrote it, and asking for a whole row at once overlaps the misses.
                s.prefetch_all(input.get(0).as_ptr(), input.get(0).len());
                self.matrix.lay_out(s, input, tile);
            },
        );
    }

    #[inline(never)]
    fn run_task<S: Simd>(
        &self,
        s: S,
        input: &Tiled<'_, M::Left>,
        band: &Range<usize>,
        panels: &Range<usize>,
        sums: &mut [Lanes],
        out: &Disjoint<'_, f32>,
    ) {
        s.enter(
            #[inline(always)]
            || M::task(self, s, input, band, panels, sums, out),
        );
    }
}

impl<F: Format> Matmul<'_, DenseMatrix<'_, F>> {
    /// `sums` carries a task's tiles from slab to slab, by panel, then tile, side and row.
    #[inline(always)]
    fn multiply<S: Simd>(
        &self,
        s: S,
        input: &Tiled<'_, F::Left>,
        band: &Range<usize>,
        panels: &Range<usize>,
        sums: &mut [Lanes],
        out: &Disjoint<'_, f32>,
    ) {
        let DenseMatrix { grid, squares } = self.matrix;
        let start = |panel: usize, vector: usize| panel * grid.squares_per_panel() + 2 * vector;
        let tiles = band.len().div_ceil(input.height);
        for slab in parts(0..input.row_len, even_part(input.row_len, SLAB_STEPS * F::Left::STEP / LANES)) {
            let last = slab.end == input.row_len;
            for (panel, sums) in panels.clone().zip(sums.chunks_exact_mut(2 * band.len())) {
                let right = &squares[start(panel, slab.start)..][..2 * slab.len()];
                let next = match (panel + 1 < panels.end, last) {
                    (true, _) => start(panel + 1, slab.start),
                    (false, false) => start(panels.start, slab.end),
                    (false, true) => start(panels.end, 0),
                };
                let next = squares.as_ptr().wrapping_add(next).cast::<u8>();
                let each_tile = parts(band.clone(), input.height).zip(sums.chunks_mut(2 * input.height));
                for (tile, (rows, sums)) in each_tile.enumerate() {
                    if last {
                        self.prefetch_results(s, rows.clone(), panel, out);
                    }
                    Tile {
                        rows: rows.len(),
                        terms: slab.len() * LANES,
                        left: &input.values[rows.start * input.row_len + slab.start * rows.len()..],
                        right: Woven::<F>(right.as_chunks().0),
                        sums,
                        resume: slab.start > 0,
                        ahead: self.ahead(right, next, band.len(), tile, tiles),
                    }
                    .multiply(s);
                    if last {
                        self.store(s, rows, panel, sums, out);
                    }
                }
            }
        }
    }

    /// What one of `tiles` prefetches while it multiplies `right`: its part of the `next` slab.
    #[inline(always)]
    fn ahead(&self, right: &[Square<F>], next: *const u8, rows: usize, tile: usize, tiles: usize) -> Ahead {
        match self.reading {
            // A slab further on would be a second stream.
            Reading::OneStream | Reading::TwoStreams if tiles == 1 => {
                let widens = F::Left::STEP * size_of::<F::Element>() < size_of::<f32>();
                let lead = if rows <= LOW_ROWS && !widens { NEAR_BYTES } else { FAR_BYTES };
                Ahead::in_line::<F>(right.as_ptr().cast::<u8>().wrapping_add(lead), 1)
            }
            Reading::OneStream | Reading::TwoStreams => {
                Ahead::in_line::<F>(next.wrapping_add(tile * size_of_val(right) / tiles), tiles)
            }
            Reading::ManyStreams => {
                let stream = size_of_val(right) / STREAMS;
                Ahead::new::<F>(from_fn(|i| next.wrapping_add(i * stream + tile * stream / tiles)), tiles)
            }
        }
    }
}
