//! The stand-in driver, tested through its C interface.

#![cfg(all(target_os = "linux", target_arch = "x86_64"))]
#![allow(clippy::undocumented_unsafe_blocks, reason = "each is a driver call on locals or on a live handle")]

mod driver;
mod faults;
mod gemm;
mod harness;
mod hazards;
mod hopper;
mod images;
mod instructions;
mod matrix;
mod nccl;
mod peers;
mod planted;
mod script;
mod waits;
