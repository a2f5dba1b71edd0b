//! everyarch on any Vulkan GPU: every op in WGSL, run through wgpu. It serves the cards that have no
//! native kernels, and never knows a model or a request.

mod activation;
mod adapters;
mod backend;
mod executor;
mod feed;
mod gpu;
mod kernel;
mod launch;
mod matmul;
mod memory;
mod memory_plan;
mod ops;
mod peaks;
mod pool;
mod profile;
mod refusals;
mod storage;
mod tensor;
mod weights;

pub use adapters::probe;
use everyarch_backend_api::{Backend, Bytes, Result};

/// Ways to use less than an adapter offers, so that one adapter can stand in for poorer ones.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Options {
    /// Use the f16 type where it is offered.
    pub f16: bool,
    /// Use subgroup operations where they are offered.
    pub subgroups: bool,
    /// Split tensors at this size, if it is below the adapter's own limit.
    pub binding_limit: Option<Bytes>,
}

impl Default for Options {
    fn default() -> Self {
        Self { f16: true, subgroups: true, binding_limit: None }
    }
}

/// Opens the adapter that [`probe`] listed at `index`.
pub fn open(index: usize) -> Result<Box<dyn Backend>> {
    open_with(index, Options::default())
}

/// Like [`open`], within `options`.
pub fn open_with(index: usize, options: Options) -> Result<Box<dyn Backend>> {
    Ok(Box::new(backend::WgpuBackend::open(adapters::select(index)?, options)?))
}
