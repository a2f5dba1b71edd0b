//! Matrices in the program's format.
//!
//! For every 16 columns a panel has one [`Square`] of each side, the two woven together step by step. It is
//! therefore read strictly from front to back, which is what the processor's own prefetcher follows. Columns past
//! the matrix's edge are zeros.

use bytemuck::{Zeroable, cast_slice_mut};
use everyarch_backend_api::sampling::{Sampling, noise};
use everyarch_backend_api::{Result, WeightId, Weights};

use super::PanelGrid;
use crate::format::{Format, Left, Square};
use crate::simd::{LANES, Lanes, Simd};

impl PanelGrid {
    /// A multiple of four, which AMX takes at once.
    pub(crate) fn squares_per_panel(&self) -> usize {
        4 * self.columns.div_ceil(2 * LANES)
    }
}

pub(crate) struct DenseMatrix<'a, F: Format> {
    pub(crate) grid: PanelGrid,
    pub(crate) squares: &'a [Square<F>],
}

impl<F: Format> DenseMatrix<'_, F> {
    /// The values of one row of the matrix as it was declared, a vector at a time, with any padding.
    #[inline(always)]
    pub(crate) fn row_vectors(&self, row: usize) -> impl Iterator<Item = Lanes> {
        let ((panel, side, lane), step) = (self.grid.locate(row), F::Left::STEP);
        let pairs = self.squares[panel * self.grid.squares_per_panel()..].as_chunks::<2>().0;
        let first = side * step * LANES + F::index(0, lane);
        pairs[..self.grid.columns.div_ceil(LANES)].iter().map(move |pair| {
            let woven = &pair.as_flattened().as_flattened()[first..][..2 * LANES * (LANES - step) + step];
            std::array::from_fn(|term| F::to_f32(woven[term / step * 2 * step * LANES + term % step]))
        })
    }

    /// The same, one by one.
    pub(crate) fn row(&self, row: usize) -> impl Iterator<Item = f32> {
        self.row_vectors(row).flatten().take(self.grid.columns)
    }
}

/// `scratch` holds one side of the panel, and `out` starts as zeros.
pub(super) fn load_panel<S: Simd, F: Format>(
    s: S,
    source: Weights<'_>,
    (weight, grid): (WeightId, &PanelGrid),
    panel: usize,
    scratch: &mut [F::Element],
    out: &mut [Square<F>],
) -> Result<()> {
    let columns = grid.columns;
    let values = &mut scratch[..LANES * columns];
    for side in 0..2 {
        let rows = grid.rows(panel, side);
        let (filled, padding) = values.split_at_mut(rows.len() * columns);
        padding.fill(Zeroable::zeroed());
        match source {
            _ if rows.is_empty() => continue,
            Weights::Stored(reader) => reader.read(weight, rows, F::DTYPE, cast_slice_mut(filled))?,
            Weights::Random => s.enter(
                #[inline(always)]
                || {
                    for (row, out) in rows.zip(filled.chunks_exact_mut(columns)) {
                        random_row::<S, F>(s, weight, row, out);
                    }
                },
            ),
        }
        s.enter(
            #[inline(always)]
            || {
                for (group, squares) in (0..columns.div_ceil(LANES)).zip(out.as_chunks_mut::<2>().0) {
                    let square = transpose::<F>(&values[group * LANES..], columns, columns - group * LANES);
                    let (step, woven) = (F::Left::STEP, squares.as_flattened_mut());
                    for (from, to) in square.chunks_exact(step).zip(woven.chunks_exact_mut(2 * step)) {
                        to[side * step..][..step].copy_from_slice(from);
                    }
                }
            },
        );
    }
    Ok(())
}

/// The square of the first 16 of `width` columns, in 16 rows that are `stride` apart.
#[inline(always)]
fn transpose<F: Format>(values: &[F::Element], stride: usize, width: usize) -> Square<F> {
    let mut square = Square::<F>::zeroed();
    for lane in 0..LANES {
        let (row, place) = (&values[lane * stride..], &mut square[F::place(lane)]);
        if width >= LANES {
            place.copy_from_slice(&row[..LANES]);
        } else {
            place[..width].copy_from_slice(&row[..width]);
        }
    }
    // Interleaving the top half's steps with the bottom's four times is a transposition made of shuffles.
    let step = F::Left::STEP;
    for _ in 0..4 {
        let before = square;
        let (top, bottom) = before.as_flattened().split_at(LANES * LANES / 2);
        for (i, both) in square.as_flattened_mut().chunks_exact_mut(2 * step).enumerate() {
            both[..step].copy_from_slice(&top[i * step..][..step]);
            both[step..].copy_from_slice(&bottom[i * step..][..step]);
        }
    }
    square
}

#[inline(always)]
fn random_row<S: Simd, F: Format>(s: S, weight: WeightId, row: usize, out: &mut [F::Element]) {
    let key = Sampling { seed: weight.index() as u64, ..Sampling::GREEDY }.key(row as u32);
    let scale = (3.0 / out.len() as f32).sqrt() / i32::MAX as f32;
    for (group, out) in out.chunks_mut(LANES).enumerate() {
        let mut values = [0.0; LANES];
        for (lane, value) in values.iter_mut().enumerate() {
            *value = noise(key, (group * LANES + lane) as u32) as i32 as f32 * scale;
        }
        let rounded = F::round(s, s.load(&values));
        match out.first_chunk_mut() {
            Some(whole) => *whole = rounded,
            None => out.copy_from_slice(&rounded[..out.len()]),
        }
    }
}
