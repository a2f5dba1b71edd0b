//! The kernels for Turing (RTX 20 series, T4), on the same driver as newer NVIDIA cards.
//!
//! This crate never knows a model or a request. `everyarch_backend_cuda::probe` finds its cards.

use everyarch_backend_api::{Backend, DType, PlannedCards, Result};
use everyarch_backend_cuda::{Capability, Family};

const TURING: Family = Family {
    backend: "sm75",
    oldest: Capability::TURING,
    dtypes: &[DType::F16],
    sources: include!(concat!(env!("OUT_DIR"), "/images.rs")),
    cubin: |capability| (capability == Capability::TURING).then_some("sm_75"),
};

/// Opens the NVIDIA card that the driver numbers `index`. A newer one runs these kernels from PTX.
pub fn open(index: usize) -> Result<Box<dyn Backend>> {
    open_ranks(&[index])
}

/// Opens a rank on each of the cards that the driver numbers `indices`. An index may repeat.
pub fn open_ranks(indices: &[usize]) -> Result<Box<dyn Backend>> {
    TURING.open_ranks(indices)
}

/// Cards that are not here, which say what a program would need on them. No driver is needed.
pub fn describe(cards: &PlannedCards) -> Result<Box<dyn Backend>> {
    TURING.describe(cards)
}

/// The card that plans start from, whose kernels have shapes and are never launched.
pub fn planned_card() -> everyarch_backend_gpu::Card {
    TURING.usual_card("", String::new())
}
