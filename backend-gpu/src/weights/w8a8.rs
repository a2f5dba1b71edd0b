//! Writes a W8A8 weight in the layout that `kernels/ops/linear_w8a8.cu` reads.

use std::ops::Range;

use everyarch_backend_api::{Result, WeightId, WeightReader, w8a8};
use rayon::prelude::*;

use super::packing::interleave;
use crate::abi;

/// Rows that are stored together.
pub(super) const W8A8_SLAB_ROWS: usize = abi::W8A8_SLAB_ROWS as usize;

/// The sizes of one slab.
#[derive(Clone, Copy)]
pub(super) struct W8A8Slab {
    columns: usize,
    pub(super) code_bytes: usize,
    pub(super) bytes: usize,
}

impl W8A8Slab {
    pub(super) fn new(columns: usize) -> Self {
        let code_bytes = W8A8_SLAB_ROWS * w8a8::padded(columns);
        Self { columns, code_bytes, bytes: code_bytes + W8A8_SLAB_ROWS * size_of::<f32>() }
    }

    /// Fills whole slabs, on every core: rotating a weight takes longer than reading it.
    pub(super) fn read(
        self,
        reader: &dyn WeightReader,
        (id, rows): (WeightId, Range<usize>),
        dense_slab_rows: usize,
        out: &mut [u8],
    ) -> Result<()> {
        out.par_chunks_mut(self.bytes).enumerate().try_for_each(|(index, slab)| {
            let first = rows.start + index * W8A8_SLAB_ROWS;
            let values = w8a8::read(reader, id, first..rows.end.min(first + W8A8_SLAB_ROWS), self.columns)?;
            slab.fill(0);
            let (codes, scales) = slab.split_at_mut(self.code_bytes);
            let places = codes.chunks_mut(w8a8::padded(self.columns)).zip(scales.as_chunks_mut().0);
            for (row, (codes, scale)) in values.chunks(self.columns).zip(places) {
                let blocks: &mut [[i8; w8a8::BLOCK]] = bytemuck::cast_slice_mut(codes);
                *scale = w8a8::round_row(row, |block, codes| blocks[block] = codes).to_le_bytes();
            }
            interleave(codes, w8a8::padded(self.columns), dense_slab_rows, &mut vec![]);
            Ok(())
        })
    }
}
