//! A product whose rows are in groups, each of which meets one matrix of a stack.
//!
//! All the groups are one job. A task is a band of one group by a few panels, as in any product, so a band of one row
//! streams its matrix and a higher one runs on tiles. A thread gathers a band straight into tiles in its own scratch
//! memory, where they stay for its next tasks, since those are consecutive. No gathered copy passes between cores.

use std::ops::Range;

use bytemuck::{cast, cast_slice_mut};
use everyarch_backend_api::Result;

use super::{BAND_ROWS, Matmul, Panels, Tiled, even_part, parts, task_panels};
use crate::memory::{Disjoint, carve};
use crate::simd::{LANES, Lanes, Simd};
use crate::threads::ThreadPool;

/// Some rows of the result, which meet one matrix.
pub(crate) struct Band {
    matrix: usize,
    rows: Range<usize>,
}

impl Band {
    /// Cuts a group's `rows`, of which it has some, evenly.
    pub(crate) fn all_of(matrix: usize, rows: Range<usize>) -> impl Iterator<Item = Self> {
        parts(rows.clone(), even_part(rows.len(), BAND_ROWS)).map(move |rows| Self { matrix, rows })
    }

    /// The most that `groups` have, with so many `rows` in all.
    pub(crate) fn most(groups: usize, rows: usize) -> usize {
        groups + rows / BAND_ROWS
    }
}

/// Vectors of scratch memory on each thread beyond any product's: a band of rows of so many `columns`, and its number.
pub(crate) fn scratch(columns: usize, rows: usize) -> usize {
    1 + rows.min(BAND_ROWS) * columns.div_ceil(LANES)
}

#[derive(Clone, Copy)]
pub(crate) struct Groups<'a> {
    /// They cover the rows of the result in order.
    pub(crate) bands: &'a [Band],
    /// For each row of the result its row of the input, unless they are the same.
    pub(crate) sources: Option<&'a [u32]>,
}

impl Groups<'_> {
    pub(super) fn matrix_of(self, row: usize) -> usize {
        self.bands[self.bands.partition_point(|band| band.rows.end <= row)].matrix
    }
}

/// The rows of the input that one tile is made from.
#[derive(Clone, Copy)]
pub(crate) struct InputRows<'a> {
    values: &'a [f32],
    columns: usize,
    sources: Option<&'a [u32]>,
    first: usize,
    len: usize,
}

impl<'a> InputRows<'a> {
    #[inline(always)]
    pub(crate) fn len(self) -> usize {
        self.len
    }

    #[inline(always)]
    pub(crate) fn get(self, index: usize) -> &'a [f32] {
        let row = self.sources.map_or(self.first + index, |sources| sources[self.first + index] as usize);
        &self.values[row * self.columns..][..self.columns]
    }
}

impl<M> Matmul<'_, M> {
    /// How many rows of so many `columns` share a read of their weights, on average.
    pub(crate) fn mean_rows(&self, columns: usize) -> usize {
        self.groups.map_or(self.input.len() / columns, |Groups { bands, .. }| {
            bands[bands.len() - 1].rows.end / bands.len()
        })
    }
}

impl<M: Panels> Matmul<'_, M> {
    /// What some `rows` of the result are computed from.
    #[inline(always)]
    pub(super) fn input_rows(&self, rows: Range<usize>) -> InputRows<'_> {
        let (columns, sources) = (self.matrix.grid().columns, self.groups.and_then(|groups| groups.sources));
        InputRows { values: self.input, columns, sources, first: rows.start, len: rows.len() }
    }

    pub(super) fn run_grouped<S: Simd>(
        &self,
        s: S,
        pool: &mut ThreadPool,
        Groups { bands, .. }: Groups<'_>,
        out: &Disjoint<'_, f32>,
    ) -> Result<()> {
        let (grid, row_len) = (self.matrix.grid(), self.matrix.row_len());
        let panels = grid.matrix_panels();
        let task_panels = even_part(panels, task_panels(bands.len() * panels, pool));
        let band_tasks = panels.div_ceil(task_panels);
        // Scratch memory starts with the number of the band that it holds.
        let forget = |scratch: &mut [Lanes]| scratch[0][0] = cast(u32::MAX);
        pool.run_prepared(bands.len() * band_tasks, forget, |task, mut scratch| {
            let (band, first) = (task / band_tasks, task % band_tasks * task_panels);
            let Band { matrix, rows } = &bands[band];
            let held = std::mem::replace(&mut carve(&mut scratch, 1)[0][0], cast(band as u32));
            let vectors = (rows.len() * row_len * size_of::<M::Left>()).div_ceil(size_of::<Lanes>());
            let values: &mut [M::Left] = cast_slice_mut(carve(&mut scratch, vectors));
            let height = even_part(rows.len(), self.matrix.most_rows::<S>().0);
            if held.to_bits() != band as u32 {
                for tile in parts(rows.clone(), height) {
                    let place = &mut values[(tile.start - rows.start) * row_len..][..tile.len() * row_len];
                    self.lay_out(s, tile, place);
                }
            }
            let own = matrix * panels + first..matrix * panels + panels.min(first + task_panels);
            let (input, out) = (Tiled { values, height, row_len }, out.after(rows.start * grid.outputs));
            self.run_task(s, &input, &(0..rows.len()), &own, scratch, &out);
        })
    }
}
