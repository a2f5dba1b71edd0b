//! How the rows of a matrix, in any encoding, are cut into panels.
//!
//! A panel holds two sides of 16 rows each: 32 consecutive outputs, or the gate and the up of 16. Rows past the
//! matrix's edge are zeros.

use std::ops::Range;

use everyarch_backend_api::Program;

use super::MatrixId;
use crate::simd::LANES;

#[derive(Clone, Copy)]
pub(crate) struct PanelGrid {
    pub(crate) gated: bool,
    /// Results for each input row: half of the matrix's rows if it is gated.
    pub(crate) outputs: usize,
    pub(crate) columns: usize,
}

impl PanelGrid {
    pub(super) fn new(program: &Program, MatrixId { weight, gated }: MatrixId) -> Self {
        let shape = program.weight(weight);
        Self { gated, outputs: if gated { shape.rows / 2 } else { shape.rows }, columns: shape.columns }
    }

    /// The panel, the side and the lane of one row of the matrix as it was declared.
    pub(crate) fn locate(&self, row: usize) -> (usize, usize, usize) {
        match self.gated {
            true => (row % self.outputs / LANES, row / self.outputs, row % self.outputs % LANES),
            false => (row / (2 * LANES), row / LANES % 2, row % LANES),
        }
    }

    pub(crate) fn outputs_per_panel(&self) -> usize {
        if self.gated { LANES } else { 2 * LANES }
    }

    pub(crate) fn panels(&self) -> usize {
        self.outputs.div_ceil(self.outputs_per_panel())
    }

    /// The matrix's rows in one side of a panel.
    #[inline(always)]
    pub(crate) fn rows(&self, panel: usize, side: usize) -> Range<usize> {
        let (base, first) =
            if self.gated { (side * self.outputs, panel * LANES) } else { (0, (2 * panel + side) * LANES) };
        base + first.min(self.outputs)..base + (first + LANES).min(self.outputs)
    }
}
