//! [`Backend`](everyarch_backend_api::Backend) for any GPU that runs the kernels of `kernels/ops`,
//! written once over a [`Driver`]: memory, launches, graphs, collectives, the self-test and tuning.
//!
//! At load, each op's file in `ops` turns it into a launch, with the help of `lowering`. `executor` then only
//! uploads each step and queues those launches, or a graph of them.
//!
//! This crate never knows a vendor, a model or a request.

mod abi;
mod activation;
mod backend;
mod device;
mod environment;
mod executor;
mod kv_cache;
mod links;
mod lowering;
mod ops;
mod tuning;
mod upload;
mod weights;

pub use backend::{Card, describe, open_ranks};
pub use device::{
    Absence, BlasLibrary, BoxedMatrix, DevicePointer, Driver, Gemm, Handle, Images, Kernel, KernelShape,
    PciCard, Vendor, created, find_library, is_forbidden, no_permission, pci_cards, python_package_folders,
    unusable,
};
pub use environment::setting;
pub use links::CollectiveLibrary;
pub use ops::linear::{LinearWork, linear_work};
