//! A tensor of scales or zeros, each for a block of a matrix's rows and columns.

use std::ops::Range;

use everyarch_backend_api::blocks::e8m0;
use everyarch_backend_api::{DType, Result};
use safetensors::Dtype;

use super::tensor::{ReadRows, Tensor};

/// The matrices in a module: one, or one for each expert.
#[derive(Clone, Copy)]
pub(super) struct Extent {
    pub(super) matrices: usize,
    pub(super) rows: usize,
    pub(super) columns: usize,
}

pub(super) struct Grid {
    /// With two dimensions.
    pub(super) tensor: Tensor,
    /// Rows that share one of the tensor's.
    block_rows: usize,
    /// Blocks start afresh after this many rows.
    matrix_rows: usize,
}

impl Grid {
    /// One element for each `block`, or without one for each row, for each matrix, or for all. Tools differ in the
    /// dimensions of 1 that they write, so those do not count.
    pub(super) fn new(tensor: &Tensor, extent: Extent, block: Option<[usize; 2]>) -> Result<Self> {
        let Extent { matrices, rows, columns } = extent;
        let squeezed = |shape: &[usize]| Vec::from_iter(shape.iter().copied().filter(|&size| size != 1));
        // The rows of a block, the rows after which blocks start afresh, and the blocks in a row.
        let choices = match block {
            Some([height, width]) => vec![[height, rows, columns.div_ceil(width)]],
            None => vec![[1, rows, 1], [rows, rows, 1], [matrices * rows, matrices * rows, 1]],
        };
        let shape = |&[height, period, width]: &[usize; 3]| {
            [matrices * rows / period, period.div_ceil(height), width]
        };
        let Some(choice) = choices.iter().find(|it| squeezed(&shape(it)) == squeezed(&tensor.shape)) else {
            let wanted = &shape(&choices[0])[usize::from(matrices == 1)..];
            return Err(tensor.damaged(format_args!(
                "has the shape {:?}, but the quantisation settings make it {wanted:?} for {rows} rows and {columns} columns",
                tensor.shape
            )));
        };
        let [count, height, _] = shape(choice);
        Ok(Self { tensor: tensor.with_rows(count * height)?, block_rows: choice[0], matrix_rows: choice[1] })
    }

    /// The same for scales, which are floats or powers of two.
    pub(super) fn of_scales(tensor: &Tensor, extent: Extent, block: Option<[usize; 2]>) -> Result<Self> {
        tensor.require_dtype(&[Dtype::F32, Dtype::BF16, Dtype::F16, Dtype::F8_E8M0, Dtype::U8])?;
        Self::new(tensor, extent, block)
    }

    /// Gives `visit` the bytes that belong to each of a matrix's `rows`, and that row's place in its block.
    pub(super) fn each_row(
        &self,
        read: &ReadRows<'_>,
        rows: Range<usize>,
        mut visit: impl FnMut(usize, &[u8], usize),
    ) -> Result<()> {
        let Self { ref tensor, block_rows, matrix_rows } = *self;
        let own = |row: usize| {
            row / matrix_rows * matrix_rows.div_ceil(block_rows) + row % matrix_rows / block_rows
        };
        let (first, size) = (own(rows.start), tensor.row_bytes());
        let mut bytes = vec![0; (own(rows.end - 1) + 1 - first) * size];
        read(tensor, first, &mut bytes)?;
        for (index, row) in rows.enumerate() {
            visit(index, &bytes[(own(row) - first) * size..][..size], row % matrix_rows % block_rows);
        }
        Ok(())
    }

    /// Fills `out` with the scales of each of `rows`, which must be finite.
    pub(super) fn scales(&self, read: &ReadRows<'_>, rows: Range<usize>, out: &mut [f32]) -> Result<()> {
        let width = self.tensor.shape[1];
        let dtype: Option<DType> =
            (self.tensor.dtype.bitsize() > 8).then(|| self.tensor.float_type()).transpose()?;
        self.each_row(read, rows, |index, bytes, _| {
            let out = &mut out[index * width..][..width];
            match dtype {
                Some(dtype) => dtype.decode(bytes, out),
                None => {
                    let power = |byte| if byte == u8::MAX { f32::NAN } else { e8m0(byte) };
                    out.iter_mut().zip(bytes).for_each(|(out, &byte)| *out = power(byte));
                }
            }
        })?;
        self.tensor.require_finite_scales(out)
    }
}
