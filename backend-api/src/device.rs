//! What a backend says about its device.

use crate::{Bytes, DType, Error};

/// What sort of device a backend drives.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DeviceClass {
    /// A GPU through its maker's driver, with kernels that were tuned for it.
    NativeGpu,
    /// Any GPU, through a portable API.
    PortableGpu,
    /// The host's processors. Their memory is the host's, which all ranks share.
    Cpu,
}

/// What a backend can do, so that nothing above it needs to know which one it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Capabilities {
    /// What it drives.
    pub class: DeviceClass,
    /// It can be opened for several ranks.
    pub tensor_parallel: bool,
    /// Its products read f16 subnormals as zero, which leaves f16 too little range for both the
    /// largest and the smallest activations of real models.
    pub flushes_f16: bool,
    /// A block takes memory only once it is written, and until [`Runner::discard`](crate::Runner::discard). The
    /// memory that was free at start-up may then be gone when a step needs it.
    pub commits_on_use: bool,
    /// Tokens in a step at which prompts run at full speed.
    pub step_tokens: usize,
}

impl Capabilities {
    /// Those of most cards that have a backend of their own.
    pub const NATIVE_GPU: Self = Self {
        class: DeviceClass::NativeGpu,
        tensor_parallel: true,
        flushes_f16: false,
        commits_on_use: false,
        step_tokens: 2048,
    };
}

/// An open device.
#[derive(Clone, Debug)]
pub struct DeviceInfo {
    /// Its name for users: `cuda`, `sm75`, `rocm`, `wgpu` or `cpu`.
    pub backend: &'static str,
    /// The maker's name for the device.
    pub name: String,
    /// What decided the kernels, such as `sm_80, 108 multiprocessors` or `AVX-512, 2 threads`.
    pub detail: String,
    /// The formats that a program may use here.
    pub dtypes: &'static [DType],
    /// What else it can do.
    pub capabilities: Capabilities,
}

/// A device's memory at one moment.
#[derive(Clone, Copy, Debug)]
pub struct Memory {
    /// All that this process could ever have.
    pub total: Bytes,
    /// What it could allocate now.
    pub free: Bytes,
}

/// The rates that bound any kernel, measured on the device.
#[derive(Clone, Copy, Debug)]
pub struct Peaks {
    /// Bytes a second from memory, past every cache.
    pub bandwidth: f64,
    /// Operations a second in the unit that `Linear` uses, where the backend can measure it.
    pub arithmetic: Option<f64>,
}

/// Equal cards that are not here, for a backend to say what a program would need on them.
#[derive(Clone, Debug)]
pub struct PlannedCards {
    /// The maker's name for them.
    pub name: String,
    /// Such as `sm_89` or `gfx90a`, if it differs from that of the backend's usual card.
    pub architecture: Option<String>,
    /// The memory of each.
    pub memory: Bytes,
    /// The multiprocessors of each, if they differ from those of the backend's usual card.
    pub multiprocessors: Option<usize>,
    /// How many there are.
    pub ranks: usize,
}

/// A device that a backend's `probe` saw, whether or not it can be used.
#[derive(Clone, Debug)]
pub struct Found {
    /// The backend that would serve it.
    pub backend: &'static str,
    /// What that backend can do.
    pub capabilities: Capabilities,
    /// The number that the backend's `open` takes; none if the driver could not list devices.
    pub index: Option<usize>,
    /// The maker's name for it, as far as it is known.
    pub name: String,
    /// Its memory, if the driver said.
    pub memory: Option<Bytes>,
    /// Whether it is a CPU posing as a GPU.
    pub software: bool,
    /// Why it cannot be used, with the fix.
    pub problem: Option<Error>,
}
