//! A session with a vendor's library of matrix products, and the products that it serves.

use std::sync::Arc;

use everyarch_backend_api::{Bytes, DType, Form, OpKind, Result};

use super::Matmul;
use super::product::Product;
use crate::abi::{LinearArguments, stride_of};
use crate::device::{Allocation, BlasLibrary, Gemm, Handle, Kernel, Stream, between_captures, release};
use crate::lowering::Launcher;
use crate::weights::MatrixFormat;

/// What NVIDIA recommends for its largest cards. With a workspace of ours, a call allocates nothing.
const WORKSPACE_BYTES: usize = 32 << 20;
/// The most f32 sums that wait for their epilogue. A larger product goes in bands of rows.
const MOST_SUMS_BYTES: usize = 128 << 20;
/// What is left for the library's own kernels and tables.
const RESERVE: Bytes = Bytes(256 << 20);

/// One program's session, and its memory.
pub(super) struct Blas {
    pub(super) library: &'static dyn BlasLibrary,
    session: Handle,
    stream: Arc<Stream>,
    finish: Kernel,
    dtype: DType,
    sums: Allocation,
    workspace: Allocation,
}

/// The f32 sums of the largest band of any of these products.
pub(super) fn sums_bytes(products: impl Iterator<Item = Product>) -> usize {
    let finished = products.filter(|product| product.format == MatrixFormat::DENSE && product.has_epilogue());
    finished.map(|product| (product.rows * product.sum_row_bytes()).min(MOST_SUMS_BYTES)).max().unwrap_or(0)
}

impl Blas {
    pub(super) fn footprint(sums_bytes: usize) -> Bytes {
        RESERVE + Bytes((WORKSPACE_BYTES + sums_bytes) as u64)
    }

    pub(super) fn open(
        library: &'static dyn BlasLibrary,
        stream: &Arc<Stream>,
        finish: Kernel,
        dtype: DType,
        sums_bytes: usize,
    ) -> Result<Self> {
        let workspace = Allocation::new(stream, WORKSPACE_BYTES)?;
        let sums = Allocation::new(stream, sums_bytes)?;
        stream.driver.make_current()?;
        // SAFETY: the device is current.
        let session = unsafe { library.open() }?;
        let blas = Self { library, session, stream: stream.clone(), finish, dtype, sums, workspace };
        // SAFETY: the stream and the workspace are kept until the session has been closed.
        unsafe { library.bind(blas.session, stream.handle, blas.workspace.pointer(), WORKSPACE_BYTES) }?;
        Ok(blas)
    }

    /// The library has no epilogue of ours. So that each result is still rounded once, it then leaves f32 sums
    /// for a kernel to finish, in the fewest equal bands of rows that fit.
    pub(super) fn multiply(&self, launcher: &mut Launcher<'_>, matmul: &Matmul, rows: usize) -> Result<()> {
        let (product, dtype, sums) = (matmul.product, self.dtype, self.sums.pointer());
        let bands =
            if product.has_epilogue() { rows.div_ceil(MOST_SUMS_BYTES / product.sum_row_bytes()) } else { 1 };
        for band in matmul.bands(rows, rows.div_ceil(bands)) {
            let (rows, columns) = (band.rows as usize, product.weight_rows());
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
            launcher.queue.tally.count(self.library.title(), (OpKind::Linear, Form::Tuned), 1);
            self.stream.driver.make_current()?;
            // SAFETY: the session is open, the matrices are the program's, and a band's sums fit their buffer.
            unsafe {
                self.library.multiply(self.session, if product.has_epilogue() { &sums_only } else { &whole })
            }?;
            if product.has_epilogue() {
                let grid = [rows, product.columns.div_ceil(self.finish.columns()), 1];
                launcher.launch(&self.finish, grid, &LinearArguments { partials: sums, ..band })?;
            }
        }
        Ok(())
    }
}

impl Drop for Blas {
    fn drop(&mut self) {
        let _ = self.stream.synchronize();
        // SAFETY: no work of the session is left, and this is its last use.
        let close = || unsafe { self.library.close(self.session) };
        release(|| self.stream.driver.make_current().map(|()| between_captures(close)));
    }
}
