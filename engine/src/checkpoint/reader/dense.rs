//! Reads rows of a tensor of floats.

use std::sync::OnceLock;

use everyarch_backend_api::{DType, Result};

use super::chunks::Chunks;
use super::convert::{convert, overflow};
use super::rounding::Importance;
use crate::checkpoint::Picks;
use crate::checkpoint::tensor::{READ_BYTES, Tensor};

pub(super) struct DensePart {
    pub(super) tensor: Tensor,
    pub(super) dtype: DType,
    pub(super) rows: Picks,
    pub(super) columns: Picks,
    /// The whole tensor's columns.
    width: usize,
    /// Measured when the part is first rounded to blocks.
    pub(super) importance: OnceLock<Result<Importance>>,
}

impl DensePart {
    pub(super) fn new(tensor: Tensor, rows: Picks, columns: Picks) -> Result<Self> {
        let width = tensor.shape.get(1).copied().unwrap_or(1);
        Ok(Self { dtype: tensor.float_type()?, tensor, rows, columns, width, importance: OnceLock::new() })
    }

    /// Fills `out` with this part's rows from `first`, in `dtype`.
    pub(super) fn read(&self, chunks: &Chunks, first: usize, dtype: DType, out: &mut [u8]) -> Result<()> {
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
        let (mut source, runs, size) = (chunks.rows(&self.tensor), self.columns.runs(), self.dtype.size());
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

    pub(super) fn convert(&self, raw: &[u8], dtype: DType, out: &mut [u8]) -> Result<()> {
        if convert(self.dtype, raw, dtype, out) { Ok(()) } else { Err(overflow(&self.tensor.name, dtype)) }
    }
}
