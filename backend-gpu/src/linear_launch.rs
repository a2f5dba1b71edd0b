//! Queues a product: on one of our kernels, or on a vendor's library.

use std::collections::HashSet;

use everyarch_backend_api::{DType, Result, WeightKind};

use crate::abi::{self, stride_of};
use crate::blas::Blas;
use crate::launcher::Launcher;
use crate::linear_plan::{Choice, LinearOp, LinearPlan, Product};
use crate::packing::Slab;
use crate::storage::row_bytes;
use crate::{DevicePointer, Gemm};

impl Launcher<'_> {
    pub(crate) fn linear(&mut self, op: LinearOp, rows: usize) -> Result<()> {
        let (planner, product) = (&self.plans.linear, op.product(self.program, rows));
        match rows {
            0 => Ok(()),
            _ if planner.is_plain() => self.on_kernel(op, product, planner.plain_plan(product)),
            _ => self.linear_as(op, rows, planner.choose(product)),
        }
    }

    /// Runs each shape that a library serves once, so that it loads its kernels now and not in a capture.
    pub(crate) fn warm_library(&mut self) -> Result<()> {
        let mut warm = HashSet::new();
        for op in LinearOp::all(self.program) {
            let product = op.product(self.program, self.rows(op.out));
            if product.rows > 0
                && warm.insert(product)
                && self.plans.linear.choose(product) == Choice::Library
            {
                self.linear_as(op, product.rows, Choice::Library)?;
            }
        }
        Ok(())
    }

    /// `choice` must be one that the planner gave for this product.
    pub(crate) fn linear_as(&mut self, op: LinearOp, rows: usize, choice: Choice) -> Result<()> {
        let product = op.product(self.program, rows);
        match (choice, &self.storage.blas) {
            (Choice::Kernel(variant, splits), _) => {
                self.on_kernel(op, product, self.plans.linear.plan(product, variant, splits))
            }
            (Choice::Library, Some(blas)) => self.on_library(op, product, blas),
            (Choice::Library, None) => unreachable!("a library is chosen only while it has a session"),
        }
    }

    /// For up to `most` rows from `first` on, with K in one part.
    fn band(&self, op: LinearOp, product: Product, first: usize, most: usize) -> abi::Linear {
        let (source, target) = (self.program.shape(op.input), self.program.shape(op.out));
        let slab = match self.program.weight(op.weight).kind {
            WeightKind::Matrix(everyarch_backend_api::Encoding::Integer(packing)) => {
                Some(Slab::new(packing, source.width))
            }
            _ => None,
        };
        abi::Linear {
            input: self.buffer(op.input).plus(first * row_bytes(source)),
            weight: self.weight(op.weight),
            bias: if let Some(bias) = op.epilogue.bias { self.weight(bias) } else { DevicePointer(0) },
            out: self.buffer(op.out).plus(first * row_bytes(target)),
            partials: self.storage.scratch.partials.pointer(),
            counters: self.storage.scratch.counters.pointer(),
            rows: most.min(product.rows - first) as u32,
            columns: product.columns as u32,
            steps: product.steps() as u32,
            row_tiles: 1,
            splits: 1,
            gated: product.gated.into(),
            out_is_f32: product.out_is_f32.into(),
            sum_scale: self.plans.scale_of(source.precision).recip(),
            out_scale: self.plans.scale_of(target.precision),
            slab_chunks: slab.map_or(0, |slab| slab.bytes / 16) as u32,
            code_chunks: slab.map_or(0, |slab| slab.code_bytes / 16) as u32,
            groups_per_step: slab.map_or(0, |slab| slab.groups_per_step()),
        }
    }

    fn on_kernel(&mut self, op: LinearOp, product: Product, plan: LinearPlan) -> Result<()> {
        for first in (0..product.rows).step_by(plan.launch_rows) {
            let band = self.band(op, product, first, plan.launch_rows);
            let row_tiles = (band.rows as usize).div_ceil(plan.kernel.rows());
            let arguments = abi::Linear { row_tiles: row_tiles as u32, splits: plan.splits as u32, ..band };
            self.launch(&plan.kernel, [row_tiles, plan.column_tiles, plan.splits], &arguments)?;
        }
        Ok(())
    }

    /// The library has no epilogue of ours. So that each result is still rounded once, it then leaves f32 sums
    /// for a kernel to finish.
    fn on_library(&mut self, op: LinearOp, product: Product, blas: &Blas) -> Result<()> {
        let (dtype, finish) = (self.program.dtype(), &self.plans.finish_product);
        let band_rows = if product.has_epilogue() { Blas::band_rows(product) } else { product.rows };
        for first in (0..product.rows).step_by(band_rows) {
            let band = self.band(op, product, first, band_rows);
            let (rows, columns, sums) = (band.rows as usize, product.weight_rows(), blas.sums.pointer());
            let whole = Gemm {
                input: band.input,
                weight: band.weight,
                out: band.out,
                rows,
                columns,
                depth: stride_of(product.depth),
                out_stride: stride_of(columns),
                dtype,
                out_dtype: if product.out_is_f32 { DType::F32 } else { dtype },
                scale: band.sum_scale * band.out_scale,
            };
            let sums_only =
                Gemm { out: sums, out_stride: columns, out_dtype: DType::F32, scale: 1.0, ..whole };
            self.queue.count_library_call();
            // SAFETY: as in `launch`, and a band's sums fit their buffer.
            unsafe { blas.multiply(if product.has_epilogue() { &sums_only } else { &whole }) }?;
            if product.has_epilogue() {
                let grid = [rows, product.columns.div_ceil(finish.columns()), 1];
                self.launch(finish, grid, &abi::Linear { partials: sums, ..band })?;
            }
        }
        Ok(())
    }
}
