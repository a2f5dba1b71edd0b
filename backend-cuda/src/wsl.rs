//! Under WSL2 Windows decides what stays on the card, and the driver reports more than it will let stay.
//!
//! An allocation past that budget either fails at its first use, as at 88% of a card but not at 80% in
//! microsoft/WSL#41176, or moves to the host's memory with no error (#11050). So no probe can find the limit.

use std::sync::LazyLock;

use everyarch_backend_api::{Bytes, Memory};

/// One part in this many is left to Windows, so that the default share of 0.9 comes to 80% of the card.
const PARTS: u64 = 9;

/// NVIDIA's container toolkit tells WSL2 by this library too. Unlike the kernel's name, it speaks of the GPU.
static IS_WSL: LazyLock<bool> = LazyLock::new(|| {
    // SAFETY: loading it runs only its own initialisers, and where it exists the driver has loaded it already.
    let is_wsl = unsafe { libloading::Library::new("libdxcore.so") }.is_ok();
    if is_wsl {
        tracing::info!("under WSL2, 1/{PARTS} of each card's memory is left to Windows");
    }
    is_wsl
});

/// What a process can keep on a card, of the memory that the driver reports.
pub(crate) fn resident(Memory { total, free }: Memory) -> Memory {
    let reserve = if *IS_WSL { total.0 / PARTS } else { 0 };
    Memory { total: Bytes(total.0 - reserve), free: Bytes(free.0.saturating_sub(reserve)) }
}
