//! Runs a program on the host's processor, with SIMD and threads. It never knows a model family or
//! a request.
//!
//! Each algorithm is written once over a vector of 16 floats, which AVX-512, AVX2 or portable code
//! supplies. No sum's order depends on the batch or on the threads, so results are batch invariant.
//! The exception is quantised weights on AMX, where that takes the batch-invariant setting.

#![cfg_attr(
    not(target_arch = "x86_64"),
    allow(dead_code, unused_imports, reason = "only x86-64 multiplies integers, or bf16 in pairs")
)]

#[macro_use]
mod simd;

mod backend;
mod block_pool;
mod executor;
mod format;
mod host;
mod links;
mod matmul;
mod memory;
#[cfg(test)]
mod modelled_levels;
mod ops;
mod options;
mod peaks;
mod self_test;
mod threads;
mod weights;

use everyarch_backend_api::{Backend, Capabilities, DeviceClass, Found, Result};

pub use backend::open_with;
pub use options::{Level, Options};

const BACKEND: &str = "cpu";
const CAPABILITIES: Capabilities = Capabilities {
    class: DeviceClass::Cpu,
    tensor_parallel: true,
    flushes_f16: false,
    commits_on_use: true,
    step_tokens: 512,
};

/// Opens the processor with its fastest instructions and every core that the process may use, unless
/// `EVERYARCH_CPU_LEVEL` or `EVERYARCH_CPU_THREADS` says otherwise.
pub fn open() -> Result<Box<dyn Backend>> {
    open_with(Options::from_environment()?)
}

/// The same for `count` ranks, which share the threads and the memory equally.
pub fn open_ranks(count: usize) -> Result<Box<dyn Backend>> {
    open_with(Options::from_environment()?.ranks(count))
}

/// The processor, as the one device of this backend.
pub fn probe() -> Vec<Found> {
    vec![Found {
        backend: BACKEND,
        capabilities: CAPABILITIES,
        index: Some(0),
        name: host::processor_name(),
        memory: Some(host::memory().total),
        software: false,
        problem: open().err(),
    }]
}
