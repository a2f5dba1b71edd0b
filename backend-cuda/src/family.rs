//! A set of kernels for some generations of card, and how a card is opened with it.

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;

use everyarch_backend_api::{Backend, Capabilities, DType, DeviceInfo, PlannedCards, Result};
use everyarch_backend_gpu::{
    Card, CollectiveLibrary, Driver, Images, python_package_folders, setting, unusable,
};

use crate::discovery;
use crate::driver::CudaDriver;

/// Set to `ptx`, it has the driver compile the embedded PTX even where a cubin fits.
const IMAGE_VARIABLE: &str = "EVERYARCH_CUDA_IMAGE";

/// Tensor cores take subnormals, so values can reach 1.6e7 and still be stored to within 8e-6.
const WIDE_SCALE: f32 = 1.0 / 256.0;

/// A compute capability: major and minor.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Capability(pub u32, pub u32);

impl Capability {
    /// The oldest that has kernels.
    pub const TURING: Self = Self(7, 5);
    pub(crate) const AMPERE: Self = Self(8, 0);

    /// From a name such as `sm_89`.
    fn named(name: &str) -> Option<Self> {
        let number: u32 = name.strip_prefix("sm_")?.parse().ok()?;
        Some(Self(number / 10, number % 10))
    }

    /// Bytes of shared memory in a multiprocessor, for a card that has no driver to ask.
    fn shared_bytes(self) -> usize {
        let kib = match self {
            Self(..=7, _) => 64,
            Self(8, 0 | 7) => 164,
            Self(9..=11, _) => 228,
            _ => 100,
        };
        kib << 10
    }
}

impl fmt::Display for Capability {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "sm_{}{}", self.0, self.1)
    }
}

/// One backend's kernels for NVIDIA cards.
pub struct Family {
    /// The backend's name.
    pub backend: &'static str,
    /// The oldest card that can run them.
    pub oldest: Capability,
    /// Their formats.
    pub dtypes: &'static [DType],
    /// Their images.
    pub sources: &'static [Images],
    /// The cubin for a card. Without one, the driver compiles the PTX.
    pub cubin: fn(Capability) -> Option<&'static str>,
}

impl Family {
    /// Opens a rank on each of the cards that the driver numbers `indices`. An index may repeat.
    pub fn open_ranks(&self, indices: &[usize]) -> Result<Box<dyn Backend>> {
        let paths = || {
            let wheels = python_package_folders().into_iter().map(|folder| folder.join("nvidia/nccl/lib"));
            [PathBuf::new()].into_iter().chain(wheels).map(|folder| folder.join("libnccl.so.2")).collect()
        };
        let library = CollectiveLibrary { name: "NCCL", paths };
        everyarch_backend_gpu::open_ranks(indices, library, |index| self.connect(index))
    }

    fn connect(&self, index: usize) -> Result<(Arc<dyn Driver>, Card)> {
        let device = discovery::device(index)?;
        let capability = device.capability;
        device.check_has_kernels()?;
        if capability < self.oldest {
            let message = format!(
                "GPU {index} ({}) is {capability}, and the {} backend needs {}",
                device.name, self.backend, self.oldest
            );
            return Err(unusable(message, format!("use --device sm75:{index}, or --device auto")));
        }
        let forced = setting(IMAGE_VARIABLE, "ptx", |text| (text == "ptx").then_some("ptx"))?;
        let image = forced.or((self.cubin)(capability)).unwrap_or("ptx");
        let code = match image {
            "ptx" => format!("{} PTX", self.oldest),
            cubin => format!("{cubin} kernels"),
        };
        let detail = format!(
            "{capability}, {} multiprocessors, {code}, CUDA {} driver",
            device.multiprocessors, device.driver
        );
        let card = Card {
            multiprocessors: device.multiprocessors,
            shared_per_multiprocessor: device.shared_per_multiprocessor,
            l2_bytes: device.l2_bytes,
            image,
            ..self.usual_card(&device.name, detail)
        };
        Ok((Arc::new(CudaDriver::retain(device.handle)?), card))
    }

    /// Cards that are not here, for planning. No driver is needed.
    pub fn describe(&self, cards: &PlannedCards) -> Result<Box<dyn Backend>> {
        let (name, usual) = (&cards.name, self.usual_card(&cards.name, String::new()));
        let Some(architecture) = &cards.architecture else {
            return everyarch_backend_gpu::describe(usual, cards);
        };
        let capability = Capability::named(architecture).ok_or_else(|| {
            let message = format!("the card {name:?} has the architecture {architecture:?}");
            unusable(message, format!("give it a compute capability, such as {}", self.oldest))
        })?;
        if capability < Capability::TURING {
            let message = format!(
                "{name} is {capability}, and the NVIDIA kernels need {} or newer for its tensor core instructions",
                Capability::TURING
            );
            return Err(unusable(
                message,
                "such a card serves through Vulkan: on its machine, use --device wgpu",
            ));
        }
        if capability < self.oldest {
            let message =
                format!("{name} is {capability}, and the {} backend needs {}", self.backend, self.oldest);
            return Err(unusable(message, "give it the backend sm75"));
        }
        let image = (self.cubin)(capability).unwrap_or("ptx");
        let card = Card { shared_per_multiprocessor: capability.shared_bytes(), image, ..usual };
        everyarch_backend_gpu::describe(card, cards)
    }

    /// With the sizes of an A100, or for Turing of a 2080 Ti.
    pub fn usual_card(&self, name: &str, detail: String) -> Card {
        let multiprocessors = if self.oldest == Capability::TURING { 68 } else { 108 };
        let (backend, dtypes, capabilities) = (self.backend, self.dtypes, Capabilities::NATIVE_GPU);
        Card {
            info: DeviceInfo { backend, name: name.into(), detail, dtypes, capabilities },
            multiprocessors,
            shared_per_multiprocessor: self.oldest.shared_bytes(),
            l2_bytes: 0,
            sources: self.sources,
            image: "ptx",
            wide_scale: WIDE_SCALE,
        }
    }
}
