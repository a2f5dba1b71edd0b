//! A vendor's library of matrix products, which may compete with our own kernels.

use everyarch_backend_api::{DType, Result};

use super::{DevicePointer, Handle};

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
