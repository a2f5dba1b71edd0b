//! The shape and formats of one matmul, by which its kernel is chosen and its timing is kept.

use std::fmt;

use everyarch_backend_api::ops::Linear;
use everyarch_backend_api::{Activation, Precision, Program};

use crate::abi::ROW_ALIGNMENT;
use crate::device::Kernel;
use crate::lowering::stored_shape;
use crate::weights::{MatrixFormat, Stored};

/// A product takes the choice that was timed for the first of these that covers its rows, or for the last.
pub(super) const ROW_CLASSES: [usize; 9] = [1, 16, 32, 64, 128, 256, 512, 1024, 2048];

/// All that decides the best way to run a product.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Product {
    pub(super) rows: usize,
    /// Of the output. A gated product's weight has twice as many rows.
    pub(super) columns: usize,
    pub(super) depth: usize,
    pub(super) gated: bool,
    pub(super) biased: bool,
    pub(super) out_is_f32: bool,
    /// It has an activation, and is not gated.
    pub(super) activated: bool,
    pub(super) format: MatrixFormat,
}

impl Product {
    pub(super) fn of(program: &Program, op: Linear, rows: usize) -> Self {
        let (out, weight) = (stored_shape(program, op.out), program.weight(op.weight));
        Self {
            rows,
            columns: out.width,
            depth: weight.columns,
            gated: op.epilogue.gated,
            biased: op.epilogue.bias.is_some(),
            out_is_f32: out.precision == Precision::Full,
            activated: !op.epilogue.gated && op.epilogue.activation != Activation::Identity,
            format: Stored::of(weight, program.dtype()).format(),
        }
    }

    pub(super) fn steps(&self) -> usize {
        self.format.input_stride(self.depth) / ROW_ALIGNMENT as usize
    }

    pub(super) fn weight_rows(&self) -> usize {
        self.columns << u32::from(self.gated)
    }

    pub(super) fn has_epilogue(&self) -> bool {
        self.gated || self.biased || self.activated
    }

    /// Of a row of f32 sums, before the epilogue.
    pub(super) fn sum_row_bytes(&self) -> usize {
        4 * self.weight_rows()
    }

    pub(super) fn column_tiles(&self, kernel: &Kernel) -> usize {
        self.columns.div_ceil(kernel.columns() >> u32::from(self.gated))
    }

    pub(super) fn class(self) -> Self {
        let [.., most] = ROW_CLASSES;
        Self { rows: ROW_CLASSES.into_iter().find(|&rows| rows >= self.rows).unwrap_or(most), ..self }
    }
}

impl fmt::Display for Product {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{}x{}x{} {}-bit{}",
            self.rows,
            self.columns,
            self.depth,
            self.format.bits,
            self.format.mark()
        )?;
        let marks = [
            (self.gated, " gated"),
            (self.biased, " biased"),
            (self.activated, " activated"),
            (self.out_is_f32, " to f32"),
        ];
        marks.iter().filter(|mark| mark.0).try_for_each(|mark| f.write_str(mark.1))
    }
}
