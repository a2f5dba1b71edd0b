//! [`Backend`](everyarch_backend_api::Backend) for any GPU that runs the kernels of `kernels/ops`,
//! written once over a [`Driver`]: memory, launches, graphs, collectives, the self-test and tuning.
//!
//! This crate never knows a vendor, a model or a request.

mod abi;
mod attention_plan;
mod backend;
mod blas;
mod driver;
mod kernels;
mod launcher;
mod libraries;
mod linear_launch;
mod linear_plan;
mod links;
mod packing;
mod pci;
mod plans;
mod ranks;
mod regrouping;
mod resources;
mod runner;
mod self_test;
mod storage;
mod tuning;
mod upload;
mod weights;

pub use backend::Card;
pub use blas::{BlasLibrary, Gemm};
pub use driver::{DevicePointer, Driver, Handle};
pub use kernels::{KernelShape, OpImages};
pub use libraries::{find_library, python_package_folders};
pub use links::CollectiveLibrary;
pub use pci::{PciCard, pci_cards};
pub use ranks::open_ranks;
