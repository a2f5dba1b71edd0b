//! A vendor's library of matrix products, which may compete with our own kernels.

use std::sync::Arc;

use everyarch_backend_api::{Bytes, DType, Limits, Program, Result};

use crate::linear_plan::{LinearOp, Product};
use crate::resources::{Allocation, Stream, between_captures, release};
use crate::{DevicePointer, Handle};

/// What NVIDIA recommends for its largest cards. With a workspace of ours, a call allocates nothing.
const WORKSPACE_BYTES: usize = 32 << 20;
/// The most f32 sums that wait for their epilogue. A larger product goes in bands of rows.
const MOST_SUMS_BYTES: usize = 128 << 20;
/// What is left for the library's own kernels and tables.
const RESERVE: Bytes = Bytes(256 << 20);

/// `out = scale * input * transpose(weight)`, with every matrix row-major and every sum in f32.
#[derive(Clone, Copy, Debug)]
pub struct Gemm {
    /// `rows` x `depth`.
    pub input: DevicePointer,
    /// `columns` x `depth`.
    pub weight: DevicePointer,
    /// `rows` x `columns`. What it holds beforehand is not read.
    pub out: DevicePointer,
    /// Of the input and the output.
    pub rows: usize,
    /// Of the output.
    pub columns: usize,
    /// The length of a row of the input and of the weight.
    pub depth: usize,
    /// Elements from one row of the output to the next.
    pub out_stride: usize,
    /// The format of the input and the weight.
    pub dtype: DType,
    /// The same, or f32.
    pub out_dtype: DType,
    /// What each sum is multiplied by before it is rounded.
    pub scale: f32,
}

/// A library that has been loaded.
///
/// # Safety
///
/// As for [`Driver`](crate::Driver), whose device must be current. One thread at a time uses a session.
#[expect(clippy::missing_safety_doc, reason = "the trait states the one contract")]
pub trait BlasLibrary: Sync {
    /// Its name and version.
    fn title(&self) -> &str;
    /// Starts a session.
    unsafe fn open(&self) -> Result<Handle>;
    /// Makes a session queue on `stream`, and lets it use `workspace` until it is closed.
    unsafe fn bind(
        &self,
        session: Handle,
        stream: Handle,
        workspace: DevicePointer,
        bytes: usize,
    ) -> Result<()>;
    /// Ends a session, and may synchronise the whole card.
    unsafe fn close(&self, session: Handle);
    /// Queues a product. A graph can capture it.
    unsafe fn multiply(&self, session: Handle, gemm: &Gemm) -> Result<()>;
}

/// One runner's session, and its memory.
pub(crate) struct Blas {
    pub(crate) library: &'static dyn BlasLibrary,
    session: Handle,
    stream: Arc<Stream>,
    pub(crate) sums: Allocation,
    workspace: Allocation,
}

fn sums_bytes(program: &Program, limits: &Limits) -> usize {
    let products = LinearOp::all(program).map(|op| op.product(program, limits.tokens));
    let of = |product: Product| (product.rows * product.sum_row_bytes()).min(MOST_SUMS_BYTES);
    products.filter(|product| product.bits == 16 && product.has_epilogue()).map(of).max().unwrap_or(0)
}

impl Blas {
    pub(crate) fn footprint(program: &Program, limits: &Limits) -> Bytes {
        RESERVE + Bytes((WORKSPACE_BYTES + sums_bytes(program, limits)) as u64)
    }

    pub(crate) fn open(
        library: &'static dyn BlasLibrary,
        stream: &Arc<Stream>,
        program: &Program,
        limits: &Limits,
    ) -> Result<Self> {
        let workspace = Allocation::new(stream, WORKSPACE_BYTES)?;
        let sums = Allocation::new(stream, sums_bytes(program, limits))?;
        stream.driver.make_current()?;
        // SAFETY: the device is current.
        let session = unsafe { library.open() }?;
        let blas = Self { library, session, stream: stream.clone(), sums, workspace };
        // SAFETY: the stream and the workspace are kept until the session has been closed.
        unsafe { library.bind(blas.session, stream.handle, blas.workspace.pointer(), WORKSPACE_BYTES) }?;
        Ok(blas)
    }

    /// The rows of each of the fewest equal bands whose sums fit.
    pub(crate) fn band_rows(product: Product) -> usize {
        product.rows.div_ceil(product.rows.div_ceil(MOST_SUMS_BYTES / product.sum_row_bytes()))
    }

    /// # Safety
    ///
    /// The matrices must be in memory of this card, which outlives the stream's work.
    pub(crate) unsafe fn multiply(&self, gemm: &Gemm) -> Result<()> {
        self.stream.driver.make_current()?;
        // SAFETY: the session is open, and the caller vouches for the rest.
        unsafe { self.library.multiply(self.session, gemm) }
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
