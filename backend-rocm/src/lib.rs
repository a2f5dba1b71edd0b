//! AMD's HIP runtime, loaded at run time, and the kernels for gfx90a (MI210 and MI250).
//!
//! This crate never knows a model or a request.

mod absence;
mod bindings;
mod discovery;
mod driver;
mod runtime;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use everyarch_backend_api::{Backend, Capabilities, DType, DeviceInfo, Result};
use everyarch_backend_gpu::{Card, CollectiveLibrary, Driver, OpImages};

pub use discovery::probe;

const BACKEND: &str = "rocm";
const CAPABILITIES: Capabilities = Capabilities { flushes_f16: true, ..Capabilities::NATIVE_GPU };
/// The one architecture that has kernels.
const ARCHITECTURE: &str = "gfx90a";
const OPS: &[OpImages] = include!(concat!(env!("OUT_DIR"), "/ops.rs"));

/// MFMA reads an f16 subnormal as zero, so this scale trades overflow, past 1.0e6, against the loss of
/// values below 9.8e-4.
const WIDE_SCALE: f32 = 1.0 / 16.0;

/// Of every gfx90a die.
const L2_BYTES: usize = 8 << 20;

/// Opens the card that HIP numbers `index`.
pub fn open(index: usize) -> Result<Box<dyn Backend>> {
    open_ranks(&[index])
}

/// Opens a rank on each of the cards that HIP numbers `indices`. An index may repeat.
pub fn open_ranks(indices: &[usize]) -> Result<Box<dyn Backend>> {
    let paths = || runtime::folders().map(|folder| folder.join("librccl.so.1")).collect();
    everyarch_backend_gpu::open_ranks(indices, CollectiveLibrary { name: "RCCL", paths }, connect)
}

fn connect(index: usize) -> Result<(Arc<dyn Driver>, Card)> {
    let device = discovery::device(index)?;
    device.check_has_kernels()?;
    let (major, minor) = device.runtime;
    let card = Card {
        info: DeviceInfo {
            backend: BACKEND,
            name: device.name.clone(),
            detail: format!(
                "{}, {} compute units, HIP {major}.{minor}",
                device.architecture, device.compute_units
            ),
            dtypes: &[DType::BF16, DType::F16],
            capabilities: CAPABILITIES,
        },
        multiprocessors: device.compute_units,
        shared_per_multiprocessor: device.shared_bytes,
        l2_bytes: L2_BYTES,
        ops: OPS,
        image: ARCHITECTURE,
        wide_scale: WIDE_SCALE,
    };
    Ok((Arc::new(driver::HipDriver::new(&device)), card))
}
