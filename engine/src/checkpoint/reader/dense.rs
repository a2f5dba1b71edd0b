//! Reads rows of a tensor of floats, as they are or rounded.

use everyarch_backend_api::{DType, Packing, QuantisedRows, Result};
use rayon::prelude::*;

use super::blocks::Blocks;
use super::convert::{convert, overflow};
use super::{rounding, rows_of};
use crate::checkpoint::Picks;
use crate::checkpoint::tensor::{READ_BYTES, Tensor};

pub(super) struct DensePart {
    tensor: Tensor,
    dtype: DType,
    rows: Picks,
    columns: Picks,
    /// The whole tensor's columns.
    width: usize,
}

impl DensePart {
    pub(super) fn new(tensor: Tensor, rows: Picks, columns: Picks) -> Result<Self> {
        let width = tensor.shape.get(1).copied().unwrap_or(1);
        Ok(Self { dtype: tensor.float_type()?, tensor, rows, columns, width })
    }

    /// Fills `out` with this part's rows from `first`, in `dtype`.
    pub(super) fn read(&self, blocks: &Blocks, first: usize, dtype: DType, out: &mut [u8]) -> Result<()> {
        let row_bytes = self.columns.len() * dtype.size();
        let rows = self.rows.slice(first..first + out.len() / row_bytes);
        if matches!(rows, Picks::List(_)) || matches!(self.columns, Picks::List(_)) {
            out.fill(0);
        }
        if self.columns == Picks::Run(0..self.width) && self.tensor.strides.is_none() {
            return rows.runs().into_iter().try_for_each(|(at, run)| {
                self.read_whole_rows(run.start, dtype, &mut out[at * row_bytes..][..run.len() * row_bytes])
            });
        }
        let (mut source, runs, size) = (blocks.rows(&self.tensor), self.columns.runs(), self.dtype.size());
        for (row, out) in rows.iter().zip(out.chunks_mut(row_bytes)) {
            let Some(row) = row else { continue };
            let raw = source.get(row)?;
            for (at, run) in &runs {
                let out = &mut out[at * dtype.size()..][..run.len() * dtype.size()];
                self.convert(&raw[run.start * size..run.end * size], dtype, out)?;
            }
        }
        Ok(())
    }

    fn read_whole_rows(&self, first: usize, dtype: DType, out: &mut [u8]) -> Result<()> {
        let (size, start) = (self.dtype.size(), first * self.width * self.dtype.size());
        if dtype == self.dtype {
            return self.tensor.read(start, out);
        }
        let mut raw = vec![0; (out.len() / dtype.size() * size).min(READ_BYTES)];
        for (piece, out) in out.chunks_mut(READ_BYTES / size * dtype.size()).enumerate() {
            let raw = &mut raw[..out.len() / dtype.size() * size];
            self.tensor.read(start + piece * READ_BYTES, raw)?;
            self.convert(raw, dtype, out)?;
        }
        Ok(())
    }

    fn convert(&self, raw: &[u8], dtype: DType, out: &mut [u8]) -> Result<()> {
        if convert(self.dtype, raw, dtype, out) { Ok(()) } else { Err(overflow(&self.tensor.name, dtype)) }
    }

    /// Fills `out` with this part's rows from `first`, rounded to `packing` with scales that `dtype` holds.
    pub(super) fn round(
        &self,
        blocks: &Blocks,
        first: usize,
        (packing, dtype): (Packing, DType),
        mut out: QuantisedRows<'_>,
    ) -> Result<()> {
        /// Fewer are rounded on the caller's thread: a backend that reads so few has threads of its own.
        const ROWS_IN_A_JOB: usize = 32;
        let (columns, groups) = (self.columns.len(), packing.groups(self.columns.len()));
        let (count, row_bytes) = (out.codes.len() / columns, columns * self.dtype.size());
        let piece_rows = (READ_BYTES / row_bytes).clamp(1, count);
        let mut raw = vec![0; piece_rows * row_bytes];
        for start in (0..count).step_by(piece_rows) {
            let piece = start..count.min(start + piece_rows);
            let raw = &mut raw[..piece.len() * row_bytes];
            self.read(blocks, first + start, self.dtype, raw)?;
            let QuantisedRows { codes, zeros, scales } = rows_of(&mut out, count, piece);
            let rows = (
                raw.par_chunks(row_bytes),
                codes.par_chunks_mut(columns),
                zeros.par_chunks_mut(groups),
                scales.par_chunks_mut(groups),
            );
            rows.into_par_iter().with_min_len(ROWS_IN_A_JOB).try_for_each_init(
                || vec![0f32; columns],
                |values, (raw, codes, zeros, scales)| {
                    self.convert(raw, DType::F32, bytemuck::cast_slice_mut(values))?;
                    let fits =
                        rounding::round_row(values, packing, dtype, QuantisedRows { codes, zeros, scales });
                    if fits { Ok(()) } else { Err(overflow(&self.tensor.name, dtype)) }
                },
            )?;
        }
        Ok(())
    }
}
