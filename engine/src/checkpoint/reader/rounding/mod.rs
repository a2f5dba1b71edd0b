//! Rounds a tensor of floats as it loads: to 8-bit [integers](uniform), or to [K-quants](k_quant).

mod importance;
mod k_quant;
mod uniform;

use everyarch_backend_api::blocks::{BlockFormat, BlockRows};
use everyarch_backend_api::{DType, Packing, QuantisedRows, Result};
use rayon::prelude::*;

pub(super) use self::importance::Importance;
use super::chunks::Chunks;
use super::convert::overflow;
use super::dense::DensePart;
use crate::checkpoint::tensor::READ_BYTES;

/// Adding this to a small number rounds it to a whole one, and leaves that in the lowest bits.
const ROUNDER: f32 = (1 << 23) as f32;

/// Fewer are rounded on the caller's thread: a backend that reads so few has threads of its own.
const ROWS_IN_A_JOB: usize = 32;

/// The nearest whole number from 0 to `top`, plus [`ROUNDER`]. A NaN gives 0.
#[inline(always)]
fn nearest(place: f32, top: f32) -> f32 {
    let place = if place > 0.0 { place } else { 0.0 };
    (if place < top { place } else { top }) + ROUNDER
}

impl DensePart {
    /// Fills `out` with this part's rows from `first`, rounded to `packing` with scales that `dtype` holds.
    pub(super) fn round(
        &self,
        chunks: &Chunks,
        first: usize,
        (packing, dtype): (Packing, DType),
        QuantisedRows { codes, zeros, scales }: QuantisedRows<'_>,
    ) -> Result<()> {
        let (columns, groups) = (self.columns.len(), packing.groups(self.columns.len()));
        let rows = codes.chunks_mut(columns).zip(zeros.chunks_mut(groups).zip(scales.chunks_mut(groups)));
        self.round_each(chunks, first, dtype, rows, |values, (codes, (zeros, scales))| {
            uniform::round_row(values, packing, dtype, QuantisedRows { codes, zeros, scales })
        })
    }

    /// The same for a `format` that has minima and an integer factor for every 32 columns.
    pub(super) fn round_to_blocks(
        &self,
        chunks: &Chunks,
        first: usize,
        (format, dtype): (BlockFormat, DType),
        BlockRows { codes, factors, scales, minimum_factors, minimum_scales }: BlockRows<'_>,
    ) -> Result<()> {
        let columns = self.columns.len();
        let importance =
            self.importance.get_or_init(|| self.measure(chunks)).as_ref().map_err(Clone::clone)?;
        let importance = k_quant::by_block(&importance.of_each(columns));
        let (groups, blocks) = (format.groups(columns), format.blocks(columns));
        let factors = factors.chunks_mut(groups).zip(minimum_factors.chunks_mut(groups));
        let scales = scales.chunks_mut(blocks).zip(minimum_scales.chunks_mut(blocks));
        let rows = codes.chunks_mut(columns).zip(factors.zip(scales));
        self.round_each(chunks, first, dtype, rows, |values, (codes, parts)| {
            let ((factors, minimum_factors), (scales, minimum_scales)) = parts;
            let out = BlockRows { codes, factors, scales, minimum_factors, minimum_scales };
            k_quant::round_row(values, &importance, format.codes.bits(), dtype, out)
        })
    }

    /// Gives `round` each row's values with its place in `out`. It says whether `dtype` holds them.
    fn round_each<Out: Send>(
        &self,
        chunks: &Chunks,
        first: usize,
        dtype: DType,
        mut out: impl ExactSizeIterator<Item = Out>,
        round: impl Fn(&[f32], Out) -> bool + Sync,
    ) -> Result<()> {
        self.pieces(chunks, first..first + out.len(), |raw, row_bytes| {
            let places: Vec<_> = out.by_ref().take(raw.len() / row_bytes).collect();
            raw.par_chunks(row_bytes).zip(places).with_min_len(ROWS_IN_A_JOB).try_for_each_init(
                || vec![0f32; self.columns.len()],
                |values, (raw, place)| {
                    self.convert(raw, DType::F32, bytemuck::cast_slice_mut(values))?;
                    if round(values, place) { Ok(()) } else { Err(overflow(&self.tensor.name, dtype)) }
                },
            )
        })
    }

    /// Reads the whole part, on this thread alone: others may be waiting for it inside the thread pool.
    fn measure(&self, chunks: &Chunks) -> Result<Importance> {
        let (mut squares, mut values) = (vec![0f32; self.columns.len()], vec![0f32; self.columns.len()]);
        self.pieces(chunks, 0..self.rows.len(), |raw, row_bytes| {
            raw.chunks(row_bytes).try_for_each(|raw| {
                self.convert(raw, DType::F32, bytemuck::cast_slice_mut(&mut values))?;
                squares.iter_mut().zip(&values).for_each(|(sum, value)| *sum += value * value);
                Ok(())
            })
        })?;
        Ok(Importance::new(&squares))
    }

    /// Gives `take` the bytes of `rows` as they are stored, a bounded number at a time, and the bytes in a row.
    fn pieces(
        &self,
        chunks: &Chunks,
        rows: std::ops::Range<usize>,
        mut take: impl FnMut(&[u8], usize) -> Result<()>,
    ) -> Result<()> {
        let row_bytes = self.columns.len() * self.dtype.size();
        let piece_rows = (READ_BYTES / row_bytes).min(rows.len()).max(1);
        let mut raw = vec![0; piece_rows * row_bytes];
        rows.clone().step_by(piece_rows).try_for_each(|start| {
            let raw = &mut raw[..piece_rows.min(rows.end - start) * row_bytes];
            self.read(chunks, start, self.dtype, raw)?;
            take(raw, row_bytes)
        })
    }
}
