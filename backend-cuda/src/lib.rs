//! NVIDIA's driver, loaded at run time, and the kernels for Ampere, Ada, Hopper and newer cards.
//!
//! This crate never knows a model or a request.

mod cublas;
mod discovery;
mod driver;
mod family;
mod wsl;

use everyarch_backend_api::{Backend, DType, PlannedCards, Result};

pub use discovery::probe;
pub use family::{Capability, Family};

const AMPERE_AND_NEWER: Family = Family {
    backend: "cuda",
    oldest: Capability::AMPERE,
    dtypes: &[DType::BF16, DType::F16],
    sources: include!(concat!(env!("OUT_DIR"), "/images.rs")),
    // A cubin serves later minor versions of its own generation, except on Tegra (8.7).
    cubin: |capability| match capability {
        Capability(8, 0 | 6 | 9) => Some("sm_80"),
        Capability(9, 0) => Some("sm_90"),
        _ => None,
    },
};

/// Opens the card that the driver numbers `index`.
pub fn open(index: usize) -> Result<Box<dyn Backend>> {
    open_ranks(&[index])
}

/// Opens a rank on each of the cards that the driver numbers `indices`. An index may repeat.
pub fn open_ranks(indices: &[usize]) -> Result<Box<dyn Backend>> {
    AMPERE_AND_NEWER.open_ranks(indices)
}

/// Cards that are not here, which say what a program would need on them. No driver is needed.
pub fn describe(cards: &PlannedCards) -> Result<Box<dyn Backend>> {
    AMPERE_AND_NEWER.describe(cards)
}

/// The card that plans start from, whose kernels have shapes and are never launched.
pub fn planned_card() -> everyarch_backend_gpu::Card {
    AMPERE_AND_NEWER.usual_card("", String::new())
}
