//! Matrices in [W8A8](everyarch_backend_api::Encoding::W8A8): how they are packed, and their product.
//!
//! A matrix has the same panels as a dense one. A panel is its scales and then words of codes. Each is two vectors, one
//! for each side, with a 32-bit lane for each of the side's rows. A lane of a word has four consecutive codes, each plus
//! [`OFFSET`], because VNNI multiplies unsigned bytes by signed ones.
//!
//! A tile keeps its sums in registers over a whole panel. A few rows are bound by the memory, and more by the dot products.

use std::ops::Range;

use bytemuck::{cast, cast_slice_mut};
use everyarch_backend_api::sampling::{Sampling, noise};
use everyarch_backend_api::w8a8::{self, BLOCK};
use everyarch_backend_api::{Form, Result, WeightId, Weights};

use super::PanelGrid;
use super::quantised::prefetch_pair;
use crate::host::Reading;
use crate::matmul::grouped::InputRows;
use crate::matmul::{BAND_ROWS, Matmul, Panels, Tiled, Workplace, parts};
use crate::memory::Disjoint;
use crate::peaks::vector_burst;
use crate::simd::{LANES, Lanes, Simd};

const OFFSET: u8 = 128;
/// Codes in a lane.
const STEP: usize = 4;
/// With their sums, the two sides and one row's codes, these fill AVX-512's registers.
const MOST_ROWS: usize = 12;

/// Vectors in a panel.
pub(super) fn panel_len(grid: &PanelGrid) -> usize {
    2 * (1 + w8a8::padded(grid.columns) / STEP)
}

/// `out` starts as zeros, which give the rows past the matrix's edge a scale of zero.
pub(super) fn load_panel<S: Simd>(
    s: S,
    source: Weights<'_>,
    (weight, grid): (WeightId, &PanelGrid),
    panel: usize,
    out: &mut [Lanes],
) -> Result<()> {
    let (scales, words) = out.split_at_mut(2);
    let words: &mut [[[[u8; STEP]; LANES]; 2]] = cast_slice_mut(words);
    for (side, scales) in scales.iter_mut().enumerate() {
        let rows = grid.rows(panel, side);
        match source {
            _ if rows.is_empty() => {}
            Weights::Stored(reader) => {
                let values = w8a8::read(reader, weight, rows, grid.columns)?;
                for (lane, row) in values.chunks(grid.columns).enumerate() {
                    let store = |block: usize, codes: [i8; BLOCK]| {
                        let codes: [u32; BLOCK / STEP] = cast(codes);
                        for (word, codes) in words[block * BLOCK / STEP..].iter_mut().zip(codes) {
                            word[side][lane] = cast(codes ^ u32::from_ne_bytes([OFFSET; STEP]));
                        }
                    };
                    scales[lane] = s.enter(
                        #[inline(always)]
                        || w8a8::round_row(row, store),
                    );
                }
            }
            Weights::Random => {
                for (lane, row) in rows.enumerate() {
                    let key = Sampling { seed: weight.index() as u64, ..Sampling::GREEDY }.key(row as u32);
                    for (index, word) in words.iter_mut().enumerate() {
                        word[side][lane] = cast(noise(key, index as u32));
                    }
                    scales[lane] = w8a8::random_scale(grid.columns);
                }
            }
        }
    }
    Ok(())
}

#[derive(Clone, Copy)]
pub(crate) struct W8A8Matrix<'a> {
    pub(super) grid: PanelGrid,
    pub(super) vectors: &'a [Lanes],
}

impl W8A8Matrix<'_> {
    #[inline(always)]
    fn panel(&self, panel: usize) -> &[[Lanes; 2]] {
        let len = panel_len(&self.grid);
        self.vectors[panel * len..][..len].as_chunks().0
    }
}

pub(super) fn multiply<S: Simd>(
    s: S,
    at: Workplace<'_>,
    op: Matmul<'_, W8A8Matrix<'_>>,
    out: &mut [f32],
) -> Result<()> {
    if at.form != Form::Plain {
        return op.run(s, at, out);
    }
    // The plain form multiplies the values that the codes stand for.
    let (columns, padded) = (op.matrix.grid.columns, w8a8::padded(op.matrix.grid.columns));
    let input = &mut at.workspace.as_flattened_mut()[..op.input.len() / columns * padded];
    for (row, rounded) in op.input.chunks(columns).zip(input.chunks_mut(padded)) {
        let blocks = rounded.as_chunks_mut().0;
        let scale = w8a8::round_row(row, |block, codes| blocks[block] = codes.map(f32::from));
        rounded.iter_mut().for_each(|code| *code *= scale);
    }
    let mut op = Matmul { input: &*input, ..op };
    op.matrix.grid.columns = padded;
    op.run(s, Workplace { workspace: &mut [], ..at }, out)
}

/// A burst of its products, for [`crate::peaks::measure`].
pub(super) fn burst<S: Simd>(s: S) -> usize {
    vector_burst(
        s,
        STEP,
        #[inline(always)]
        // A product that did not depend on the sum would be lifted out of the loop.
        |factors, sum| s.dot_i8(factors, sum, sum),
    )
}

impl Panels for W8A8Matrix<'_> {
    /// A tile has a summary of each row, and then for every 64 codes those of each row. A summary is the row's scale,
    /// and what takes [`OFFSET`] out of its sums.
    type Left = Lanes;

    fn most_rows<S: Simd>(&self) -> (usize, usize) {
        (S::PAIRED_ROWS.min(MOST_ROWS), BAND_ROWS)
    }

    #[inline(always)]
    fn grid(&self) -> &PanelGrid {
        &self.grid
    }

    fn values(&self, row: usize) -> impl Iterator<Item = f32> {
        let (panel, side, lane) = self.grid.locate(row);
        let panel = self.panel(panel);
        let codes = panel[1..].iter().flat_map(move |word| cast::<_, [u8; STEP]>(word[side][lane]));
        codes.map(move |code| (f32::from(code) - f32::from(OFFSET)) * panel[0][side][lane])
    }

    fn row_len(&self) -> usize {
        1 + w8a8::padded(self.grid.columns) / (STEP * LANES)
    }

    #[inline(always)]
    fn lay_out<S: Simd>(&self, _: S, input: InputRows<'_>, tile: &mut [Lanes]) {
        let rows = input.len();
        for row in 0..rows {
            let mut sum = 0;
            let scale = w8a8::round_row(
                input.get(row),
                #[inline(always)]
                |block, codes| {
                    for code in codes {
                        sum += i32::from(code);
                    }
                    let vectors: [Lanes; BLOCK / (STEP * LANES)] = cast(codes);
                    for (index, vector) in (block * vectors.len()..).zip(vectors) {
                        tile[(1 + index) * rows + row] = vector;
                    }
                },
            );
            tile[row] = [0.0; LANES];
            (tile[row][0], tile[row][1]) = (scale, cast(-sum * i32::from(OFFSET)));
        }
    }

    #[inline(always)]
    fn task<S: Simd>(
        op: &Matmul<'_, Self>,
        s: S,
        input: &Tiled<'_, Lanes>,
        band: &Range<usize>,
        panels: &Range<usize>,
        scratch: &mut [Lanes],
        out: &Disjoint<'_, f32>,
    ) {
        for panel in panels.clone() {
            for rows in parts(band.clone(), input.height) {
                op.prefetch_results(s, rows.clone(), panel, out);
                let left = &input.values[rows.start * input.row_len..rows.end * input.row_len];
                // Later tiles find the panel in the cache.
                let reading = (rows.start == band.start).then_some(op.reading);
                let totals = &mut scratch[..2 * rows.len()];
                Tile { left, right: op.matrix.panel(panel), reading, totals }.multiply(s);
                op.store(s, rows, panel, scratch, out);
            }
        }
    }
}

/// The operands of `totals[side][row][lane] = scales * Σ left[row][term] * code`.
struct Tile<'a> {
    left: &'a [Lanes],
    right: &'a [[Lanes; 2]],
    /// How to prefetch, if at all.
    reading: Option<Reading>,
    totals: &'a mut [Lanes],
}

impl Tile<'_> {
    #[inline(never)]
    fn multiply<S: Simd>(&mut self, s: S) {
        macro_rules! by_height {
            ($($rows:literal)*) => {$(
                if const { $rows <= S::PAIRED_ROWS } && self.totals.len() == 2 * $rows {
                    return s.enter(
                        #[inline(always)]
                        || self.multiply_rows::<S, $rows>(s),
                    );
                }
            )*};
        }
        by_height!(1 2 3 4 5 6 7 8 9 10 11 12);
        unreachable!("a tile of {} sums", self.totals.len());
    }

    #[inline(always)]
    fn multiply_rows<S: Simd, const ROWS: usize>(&mut self, s: S) {
        let (summaries, codes) = self.left.split_at(ROWS);
        let (codes, (scales, words)) = (codes.as_chunks::<ROWS>().0, self.right.split_at(1));
        let mut sums = [[s.splat(0.0); 2]; ROWS];
        unrolled!(row in ROWS, {
            sums[row] = [s.splat(summaries[row][1]); 2];
        });
        for (codes, words) in codes.iter().zip(words.as_chunks::<LANES>().0) {
            for (index, word) in words.iter().enumerate() {
                if let Some(reading) = self.reading {
                    prefetch_pair(s, reading, word.as_ptr().addr());
                }
                let sides = [s.load(&word[0]), s.load(&word[1])];
                unrolled!(row in ROWS, {
                    let codes = s.splat(codes[row][index]);
                    sums[row] = [s.dot_i8(sides[0], codes, sums[row][0]), s.dot_i8(sides[1], codes, sums[row][1])];
                });
            }
        }
        unrolled!(row in ROWS, {
            for side in 0..2 {
                let scale = s.mul(s.splat(summaries[row][0]), s.load(&scales[0][side]));
                self.totals[side * ROWS + row] = s.lanes(s.mul(s.i32_to_f32(sums[row][side]), scale));
            }
        });
    }
}
