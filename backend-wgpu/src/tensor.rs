//! Matrices that are split by rows over as many buffers as the binding limit demands.

use std::ops::Range;

use everyarch_backend_api::{Bytes, Result};

use crate::gpu::Gpu;
use crate::refusals::rows_that_fit;

/// How a matrix is split.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Split {
    pub(crate) rows: usize,
    /// Bytes in a row, with its padding.
    pub(crate) row_bytes: usize,
    /// Rows in every part but the last.
    pub(crate) part_rows: usize,
}

impl Split {
    /// The largest parts of at most `limit` bytes. `what` names a row, in case not one fits.
    pub(crate) fn new(what: &str, rows: usize, row_bytes: usize, limit: usize) -> Result<Self> {
        Ok(Self { rows, row_bytes, part_rows: rows_that_fit(what, row_bytes, limit)? })
    }

    pub(crate) fn bytes(self) -> Bytes {
        Bytes(self.row_bytes as u64) * self.rows
    }

    pub(crate) fn parts(self) -> impl ExactSizeIterator<Item = Range<usize>> {
        (0..self.rows).step_by(self.part_rows).map(move |start| start..self.rows.min(start + self.part_rows))
    }

    pub(crate) fn allocate(self, gpu: &Gpu) -> Result<Tensor> {
        let part = |rows: Range<usize>| Ok(Part { buffer: gpu.storage(rows.len() * self.row_bytes)?, rows });
        Ok(Tensor { split: self, parts: self.parts().map(part).collect::<Result<_>>()? })
    }
}

/// Some consecutive rows.
pub(crate) struct Part {
    pub(crate) rows: Range<usize>,
    pub(crate) buffer: wgpu::Buffer,
}

impl Part {
    /// Those of its rows that are among the matrix's first `rows`.
    pub(crate) fn within(&self, rows: usize) -> Range<usize> {
        self.rows.start.min(rows)..self.rows.end.min(rows)
    }
}

pub(crate) struct Tensor {
    pub(crate) split: Split,
    pub(crate) parts: Vec<Part>,
}

impl Tensor {
    /// The buffer that holds a row, and the row's offset in it.
    fn locate(&self, row: usize) -> (&wgpu::Buffer, u64) {
        let Split { row_bytes, part_rows, .. } = self.split;
        (&self.parts[row / part_rows].buffer, (row % part_rows * row_bytes) as u64)
    }

    /// Records the copy of one row to a tensor of the same width.
    pub(crate) fn copy_row(&self, encoder: &mut wgpu::CommandEncoder, row: usize, to: &Self, to_row: usize) {
        let ((source, start), (target, offset)) = (self.locate(row), to.locate(to_row));
        encoder.copy_buffer_to_buffer(source, start, target, offset, self.split.row_bytes as u64);
    }

    /// Sets rows from `first` on, within one part, ahead of the next submission.
    pub(crate) fn write(&self, gpu: &Gpu, first: usize, bytes: &[u8]) {
        let (buffer, offset) = self.locate(first);
        gpu.queue.write_buffer(buffer, offset, bytes);
    }
}
