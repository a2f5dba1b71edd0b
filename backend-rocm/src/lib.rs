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

use everyarch_backend_api::{Backend, Capabilities, DType, DeviceInfo, PlannedCards, Result};
use everyarch_backend_gpu::{Card, CollectiveLibrary, Driver, Images, unusable};

pub use discovery::probe;

const BACKEND: &str = "rocm";
const CAPABILITIES: Capabilities = Capabilities { flushes_f16: true, ..Capabilities::NATIVE_GPU };
/// The one architecture that has kernels.
const ARCHITECTURE: &str = "gfx90a";
const SOURCES: &[Images] = include!(concat!(env!("OUT_DIR"), "/images.rs"));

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

/// Cards that are not here, which say what a program would need on them. No driver is needed.
pub fn describe(cards: &PlannedCards) -> Result<Box<dyn Backend>> {
    if let Some(other) = cards.architecture.as_ref().filter(|&name| name != ARCHITECTURE) {
        let message = format!("{} is {other:?}, and the AMD kernels are for {ARCHITECTURE} only", cards.name);
        return Err(unusable(
            message,
            "such a card serves through Vulkan: on its machine, use --device wgpu",
        ));
    }
    everyarch_backend_gpu::describe(usual_card(&cards.name, String::new()), cards)
}

/// The card that plans start from, whose kernels have shapes and are never launched.
pub fn planned_card() -> Card {
    usual_card("", String::new())
}

/// With the sizes of an MI210.
fn usual_card(name: &str, detail: String) -> Card {
    let dtypes = &[DType::BF16, DType::F16];
    Card {
        info: DeviceInfo { backend: BACKEND, name: name.into(), detail, dtypes, capabilities: CAPABILITIES },
        multiprocessors: 104,
        shared_per_multiprocessor: 64 << 10,
        l2_bytes: L2_BYTES,
        sources: SOURCES,
        image: ARCHITECTURE,
        wide_scale: WIDE_SCALE,
    }
}

fn connect(index: usize) -> Result<(Arc<dyn Driver>, Card)> {
    let device = discovery::device(index)?;
    device.check_has_kernels()?;
    let (major, minor) = device.runtime;
    let detail =
        format!("{}, {} compute units, HIP {major}.{minor}", device.architecture, device.compute_units);
    let card = Card {
        multiprocessors: device.compute_units,
        shared_per_multiprocessor: device.shared_bytes,
        ..usual_card(&device.name, detail)
    };
    Ok((Arc::new(driver::HipDriver { hip: device.hip, device: device.index }), card))
}
