//! Reads rows of a matrix of integers that its file keeps row by row, as codes or as the values that they stand for.

use std::ops::Range;
use std::sync::Arc;

use everyarch_backend_api::{DType, Packing, QuantisedRows, Result};

use super::chunks::Chunks;
use super::convert::overflow;
use super::recoding::largest;
use super::rows_of;
use super::selection::Selection;
use crate::checkpoint::integer_matrix::IntegerMatrix;

pub(super) struct IntegerPart {
    pub(super) matrix: Arc<IntegerMatrix>,
    pub(super) selection: Selection,
}

impl IntegerPart {
    /// Gives `visit` each of the part's `rows` that is not padding, whole and in the file's groups, with where it goes.
    fn each_row(
        &self,
        chunks: &Chunks,
        rows: Range<usize>,
        mut visit: impl FnMut(QuantisedRows<'_>, usize) -> Result<()>,
    ) -> Result<()> {
        let read = |tensor: &_, first, out: &mut [u8]| self.selection.read(chunks, tensor, first, out);
        for stretch in self.selection.stretches(rows) {
            let count = stretch.rows.len();
            let groups = count * self.matrix.grouping.groups;
            let (codes, zeros, scales) =
                (&mut vec![0; count * self.selection.width], &mut vec![0; groups], &mut vec![0.0; groups]);
            let mut all = QuantisedRows { codes, zeros, scales };
            self.matrix.decode(&read, stretch.rows, rows_of(&mut all, count, 0..count))?;
            stretch
                .moves
                .iter()
                .try_for_each(|&(row, at)| visit(rows_of(&mut all, count, row..row + 1), at))?;
        }
        Ok(())
    }

    /// Fills `out` with this part's rows from `first`. Each group of `packing` is within one of the file's, and
    /// `dtype` must hold the scales.
    pub(super) fn read_codes(
        &self,
        chunks: &Chunks,
        first: usize,
        (packing, dtype): (Packing, DType),
        mut out: QuantisedRows<'_>,
    ) -> Result<()> {
        let (columns, ids) = (&self.selection.columns, &self.matrix.grouping.ids);
        let count = out.codes.len() / columns.len();
        let groups: Vec<_> =
            self.selection.samples(packing.group).map(|column| ids[column] as usize).collect();
        for at in self.selection.padding(first..first + count) {
            let QuantisedRows { codes, zeros, scales } = rows_of(&mut out, count, at..at + 1);
            [codes, zeros].iter_mut().for_each(|part| part.fill(0));
            scales.fill(0.0);
        }
        self.each_row(chunks, first..first + count, |row, at| {
            let QuantisedRows { codes, zeros, scales } = rows_of(&mut out, count, at..at + 1);
            columns.take(row.codes, codes);
            for ((zero, scale), &group) in zeros.iter_mut().zip(scales).zip(&groups) {
                (*zero, *scale) = (row.zeros[group], row.scales[group]);
            }
            Ok(())
        })?;
        // A code at the end of the range is half of it from a symmetric zero.
        let fits = dtype.round(largest(out.scales) * (1 << (packing.bits - 1)) as f32).is_finite();
        if fits { Ok(()) } else { Err(overflow(&self.matrix.codes.name, dtype)) }
    }

    /// Fills `out` with this part's rows from `first`, in `dtype`.
    pub(super) fn read(&self, chunks: &Chunks, first: usize, dtype: DType, out: &mut [u8]) -> Result<()> {
        let mut all = vec![0.0; self.selection.width];
        let mut values = self.selection.values(&self.matrix.codes, dtype, out);
        self.each_row(chunks, first..first + values.rows(), |row, at| {
            for ((value, &code), &group) in
                all.iter_mut().zip(&*row.codes).zip(self.matrix.grouping.ids.iter())
            {
                *value =
                    (f32::from(code) - f32::from(row.zeros[group as usize])) * row.scales[group as usize];
            }
            values.store(at, &all)
        })
    }
}
