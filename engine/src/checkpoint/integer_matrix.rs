//! A matrix of integers as compressed-tensors keeps it: row by row, and signed.
//!
//! In bytes it is plain. In 32-bit words, whose lowest bits come first, each field has half its range added, and a
//! word of zeros holds those of several rows.

use std::ops::Range;

use everyarch_backend_api::{QuantisedRows, Result};
use safetensors::Dtype;

use super::Grouping;
use super::grid::Grid;
use super::tensor::{ReadRows, Tensor};

pub(super) struct IntegerMatrix {
    /// Its rows and columns, after the number of matrices if it is a stack of experts.
    pub(super) shape: Vec<usize>,
    pub(super) grouping: Grouping,
    /// With a row for each row of every matrix.
    pub(super) codes: Tensor,
    pub(super) scales: Grid,
    /// Without them, it is symmetric.
    pub(super) zeros: Option<Grid>,
}

impl IntegerMatrix {
    /// Fills `out` with whole `rows`, in the file's groups.
    pub(super) fn decode(
        &self,
        read: &ReadRows<'_>,
        rows: Range<usize>,
        out: QuantisedRows<'_>,
    ) -> Result<()> {
        let Grouping { bits, groups, ref ids } = self.grouping;
        let half = 1u8 << (bits - 1);
        let unsigned = |tensor: &Tensor, bytes: &mut [u8]| {
            bytes.iter_mut().for_each(|byte| *byte = byte.wrapping_add(half));
            let fits = bytes.iter().all(|&byte| bits == 8 || byte < 16);
            if fits { Ok(()) } else { Err(tensor.damaged("has a value of more than 4 bits")) }
        };
        if self.codes.dtype == Dtype::I8 {
            read(&self.codes, rows.start, out.codes)?;
            unsigned(&self.codes, out.codes)?;
        } else {
            self.codes.read_codes(read, rows.start, (bits, ids.len()), out.codes)?;
        }
        self.scales.scales(read, rows.clone(), out.scales)?;
        let Some(zeros) = &self.zeros else {
            out.zeros.fill(half);
            return Ok(());
        };
        let are_plain = zeros.tensor.dtype == Dtype::I8;
        zeros.each_row(read, rows, |index, bytes, field| {
            let out = &mut out.zeros[index * groups..][..groups];
            if are_plain {
                return out.copy_from_slice(bytes);
            }
            for (out, &word) in out.iter_mut().zip(bytes.as_chunks().0) {
                *out = (u32::from_le_bytes(word) >> (field * bits) & ((1 << bits) - 1)) as u8;
            }
        })?;
        if are_plain { unsigned(&zeros.tensor, out.zeros) } else { Ok(()) }
    }
}
