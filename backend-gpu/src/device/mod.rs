//! A card as its driver and libraries show it, and owners for what they hand out. Nothing here knows a program.

mod blas;
mod discovery;
mod driver;
mod images;
mod libraries;
mod pci;
mod queue;
mod resources;

pub use self::blas::{BlasLibrary, Gemm};
pub use self::discovery::{Absence, Vendor, is_forbidden, no_permission, unusable};
pub use self::driver::{BoxedMatrix, DevicePointer, Driver, Handle, created};
pub(crate) use self::images::Modules;
pub use self::images::{Images, Kernel, KernelShape};
pub use self::libraries::{find_library, python_package_folders};
pub use self::pci::{PciCard, pci_cards};
pub(crate) use self::queue::{MAX_GRID, Noted, Queue, Tally};
pub(crate) use self::resources::{
    Allocation, Event, Graph, Mapped, Staging, Stream, StuckStream, between_captures, release,
};
