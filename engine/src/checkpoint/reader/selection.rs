//! A part's rows and columns of a matrix that its file keeps row by row, and the few reads that fetch them.

use std::ops::Range;

use everyarch_backend_api::{DType, Result};

use super::chunks::Chunks;
use super::convert::{convert, overflow};
use super::recoding::largest;
use crate::checkpoint::Picks;
use crate::checkpoint::inventory::Spacing;
use crate::checkpoint::tensor::{READ_BYTES, Tensor};

pub(super) struct Selection {
    pub(super) rows: Picks,
    pub(super) spacing: Spacing,
    pub(super) columns: Picks,
    /// The whole matrix's columns.
    pub(super) width: usize,
}

/// Rows that are read together.
pub(super) struct Stretch {
    /// Of the file's matrix.
    pub(super) rows: Range<usize>,
    /// Where each wanted one is among those, and where it goes.
    pub(super) moves: Vec<(usize, usize)>,
}

impl Selection {
    fn has_whole_rows(&self) -> bool {
        self.columns == Picks::Run(0..self.width)
    }

    /// What holds the part's `rows`, but for padding. Each is at most one read long, unpacked.
    pub(super) fn stretches(&self, rows: Range<usize>) -> Vec<Stretch> {
        let Spacing { first, step } = self.spacing;
        let stored = |(at, row)| Some((first + step * self.rows.get(row)?, at));
        let mut wanted: Vec<_> = rows.enumerate().filter_map(stored).collect();
        wanted.sort_unstable();
        // Where gate and up alternate, reading both costs less than a read for each row.
        let near = wanted.chunk_by(|a, b| b.0 - a.0 <= 2);
        let stretch = |near: &[(usize, usize)]| Stretch {
            rows: near[0].0..near[near.len() - 1].0 + 1,
            moves: near.iter().map(|&(row, at)| (row - near[0].0, at)).collect(),
        };
        near.flat_map(|near| near.chunks((READ_BYTES / self.width / step).max(1))).map(stretch).collect()
    }

    /// Which of the part's `rows` are padding, counted from the first.
    pub(super) fn padding(&self, rows: Range<usize>) -> impl Iterator<Item = usize> {
        rows.enumerate().filter(|&(_, row)| self.rows.get(row).is_none()).map(|(at, _)| at)
    }

    /// A way to fill `out` with rows in `dtype`, whose values come from `source`. They start as zeros.
    pub(super) fn values<'a>(&'a self, source: &'a Tensor, dtype: DType, out: &'a mut [u8]) -> ValueRows<'a> {
        out.fill(0);
        ValueRows { columns: &self.columns, source, dtype, own: vec![0.0; self.columns.len()], out }
    }

    /// Where `stretch` goes, if all of it goes there as it is.
    pub(super) fn destination(&self, stretch: &Stretch) -> Option<Range<usize>> {
        let first = stretch.moves[0].1;
        let is_run = stretch.moves.iter().copied().eq((0..stretch.rows.len()).zip(first..));
        (is_run && self.has_whole_rows()).then(|| first..first + stretch.rows.len())
    }

    /// For each `stride` of the part's columns, one of the file's that is among them.
    pub(super) fn samples(&self, stride: usize) -> impl Iterator<Item = usize> {
        let count = self.columns.len();
        (0..count).step_by(stride).map(move |start| {
            (start..count.min(start + stride)).find_map(|at| self.columns.get(at)).unwrap_or(0)
        })
    }

    /// Fills `out` with a tensor's rows from `first`. Ranks that each want some columns of them share the read.
    pub(super) fn read(&self, chunks: &Chunks, tensor: &Tensor, first: usize, out: &mut [u8]) -> Result<()> {
        if self.has_whole_rows() || !chunks.are_shared() {
            return tensor.read(first * tensor.row_bytes(), out);
        }
        let mut source = chunks.rows(tensor);
        for (row, out) in (first..).zip(out.chunks_mut(tensor.row_bytes())) {
            out.copy_from_slice(source.get(row)?);
        }
        Ok(())
    }
}

pub(super) struct ValueRows<'a> {
    columns: &'a Picks,
    source: &'a Tensor,
    dtype: DType,
    own: Vec<f32>,
    out: &'a mut [u8],
}

impl ValueRows<'_> {
    pub(super) fn rows(&self) -> usize {
        self.out.len() / self.own.len() / self.dtype.size()
    }

    /// Sets row `at` to the part's columns of a whole row.
    pub(super) fn store(&mut self, at: usize, all: &[f32]) -> Result<()> {
        let (dtype, size) = (self.dtype, self.own.len() * self.dtype.size());
        self.columns.take(all, &mut self.own);
        convert(DType::F32, bytemuck::cast_slice(&self.own), dtype, &mut self.out[at * size..][..size]);
        if dtype.round(largest(&self.own)).is_finite() {
            Ok(())
        } else {
            Err(overflow(&self.source.name, dtype))
        }
    }
}
