//! How the rows of a matrix, in any encoding, are cut into panels.
//!
//! A panel holds two sides of 16 rows each: 32 consecutive outputs, or the gate and the up of 16. Rows past the
//! matrix's edge are zeros. In a stack, each matrix starts a new panel, and panels and rows are numbered throughout.

use std::ops::Range;

use everyarch_backend_api::Program;

use super::MatrixId;
use crate::simd::LANES;

#[derive(Clone, Copy)]
pub(crate) struct PanelGrid {
    pub(crate) gated: bool,
    /// Results for each input row: half of one matrix's rows if it is gated.
    pub(crate) outputs: usize,
    pub(crate) columns: usize,
    matrices: usize,
}

impl PanelGrid {
    pub(super) fn new(program: &Program, MatrixId { weight, gated }: MatrixId) -> Self {
        let shape = program.weight(weight);
        let outputs = shape.rows / shape.matrices / if gated { 2 } else { 1 };
        Self { gated, outputs, columns: shape.columns, matrices: shape.matrices }
    }

    /// The panel, the side and the lane of one row as it was declared.
    pub(crate) fn locate(&self, row: usize) -> (usize, usize, usize) {
        let (first, row) = (row / self.matrix_rows() * self.matrix_panels(), row % self.matrix_rows());
        match self.gated {
            true => (first + row % self.outputs / LANES, row / self.outputs, row % self.outputs % LANES),
            false => (first + row / (2 * LANES), row / LANES % 2, row % LANES),
        }
    }

    pub(crate) fn outputs_per_panel(&self) -> usize {
        if self.gated { LANES } else { 2 * LANES }
    }

    pub(crate) fn matrix_rows(&self) -> usize {
        if self.gated { 2 * self.outputs } else { self.outputs }
    }

    pub(crate) fn matrix_panels(&self) -> usize {
        self.outputs.div_ceil(self.outputs_per_panel())
    }

    /// Those of the whole stack.
    pub(crate) fn panels(&self) -> usize {
        self.matrices * self.matrix_panels()
    }

    /// The first row of a panel's matrix, and the panel's first output.
    #[inline(always)]
    pub(crate) fn origin(&self, panel: usize) -> (usize, usize) {
        if self.matrices == 1 {
            return (0, panel * self.outputs_per_panel());
        }
        let each = self.matrix_panels();
        (panel / each * self.matrix_rows(), panel % each * self.outputs_per_panel())
    }

    /// The rows in one side of a panel.
    #[inline(always)]
    pub(crate) fn rows(&self, panel: usize, side: usize) -> Range<usize> {
        let (base, first) = self.origin(panel);
        let (base, first) =
            if self.gated { (base + side * self.outputs, first) } else { (base, first + side * LANES) };
        base + first.min(self.outputs)..base + (first + LANES).min(self.outputs)
    }
}
