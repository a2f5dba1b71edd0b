//! Starts the driver and lists its cards, or says why a card that is present cannot be used.

use std::ffi::CStr;

use cudarc::driver::sys::{self, CUdevice_attribute as Attribute, CUresult};
use everyarch_backend_api::{Bytes, Capabilities, Found, Result};
use everyarch_backend_gpu::{Absence, Vendor, is_forbidden, no_permission, pci_cards, unusable};

use crate::Capability;
use crate::driver::{call, describe};

const NVIDIA: Vendor = Vendor {
    name: "NVIDIA",
    backend: "cuda",
    capabilities: Capabilities::NATIVE_GPU,
    lacks_kernels: |_| None,
};
const PCI_VENDOR: u16 = 0x10de;
/// The cubins come from CUDA 12.2, and every 12.x driver loads those.
const OLDEST_DRIVER: i32 = 12_000;
const INSTALL: &str = "install NVIDIA's driver, release 535 or newer";

/// One card, as the driver describes it.
pub(crate) struct Device {
    pub(crate) index: usize,
    pub(crate) handle: sys::CUdevice,
    pub(crate) name: String,
    pub(crate) capability: Capability,
    /// The release of CUDA that the driver offers, such as `12.2`.
    pub(crate) driver: String,
    pub(crate) memory: Bytes,
    pub(crate) l2_bytes: usize,
    pub(crate) multiprocessors: usize,
    pub(crate) shared_per_multiprocessor: usize,
}

impl Device {
    fn query(index: usize) -> Result<Self> {
        let (mut handle, mut name, mut memory, mut version) = (0, [0u8; 256], 0, 0);
        // SAFETY: the driver has started, and each call writes to a local of the type that it takes.
        unsafe {
            call!(cuDriverGetVersion(&mut version))?;
            call!(cuDeviceGet(&mut handle, index as i32))?;
            call!(cuDeviceGetName(name.as_mut_ptr().cast(), name.len() as i32 - 1, handle))?;
            call!(cuDeviceTotalMem_v2(&mut memory, handle))?;
        }
        let attribute = |attribute| {
            let mut value = 0;
            // SAFETY: as above.
            unsafe { call!(cuDeviceGetAttribute(&mut value, attribute, handle)) }.map(|()| value as u32)
        };
        Ok(Self {
            index,
            handle,
            name: CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned(),
            capability: Capability(
                attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?,
                attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?,
            ),
            driver: release(version),
            memory: Bytes(memory as u64),
            l2_bytes: attribute(Attribute::CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE)? as usize,
            multiprocessors: attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as usize,
            shared_per_multiprocessor: attribute(
                Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR,
            )? as usize,
        })
    }

    pub(crate) fn check_has_kernels(&self) -> Result<()> {
        let Self { index, name, capability, .. } = self;
        match *capability >= Capability::TURING {
            true => Ok(()),
            false => Err(unusable(
                format!(
                    "GPU {index} ({name}) is {capability}, and the NVIDIA kernels need {} or newer",
                    Capability::TURING
                ),
                "use --device wgpu, which serves older cards through Vulkan",
            )),
        }
    }
}

fn release(version: i32) -> String {
    format!("{}.{}", version / 1000, version % 1000 / 10)
}

/// Starts the driver, and counts its cards.
fn start() -> std::result::Result<usize, Absence> {
    // SAFETY: loading the driver runs only its own initialisers. cudarc panics if it is missing.
    if !unsafe { sys::is_culib_present() } {
        let help = format!("{INSTALL}; in a container, pass the GPU in, as with `docker run --gpus all`");
        return Err(Absence::Plausible(unusable(
            "NVIDIA's driver library, libcuda.so.1, was not found",
            help,
        )));
    }
    // SAFETY: the library is present, and has had this function in every release.
    let status = unsafe { sys::cuInit(0) };
    if status != CUresult::CUDA_SUCCESS {
        return Err(explain(status));
    }
    let (mut version, mut count) = (0, 0);
    // SAFETY: as above, and each writes to a local.
    unsafe { call!(cuDriverGetVersion(&mut version)).and_then(|()| call!(cuDeviceGetCount(&mut count))) }
        .map_err(Absence::Fault)?;
    if version < OLDEST_DRIVER {
        let message =
            format!("NVIDIA's driver is too old: it offers CUDA {}, and 12.0 is needed", release(version));
        return Err(Absence::Fault(unusable(message, INSTALL)));
    }
    if count == 0 { Err(explain(CUresult::CUDA_ERROR_NO_DEVICE)) } else { Ok(count as usize) }
}

fn explain(status: CUresult) -> Absence {
    const CONTROL_FILE: &str = "/dev/nvidiactl";
    if is_forbidden(CONTROL_FILE) {
        return Absence::Fault(no_permission(CONTROL_FILE));
    }
    let failed = |help: &str| unusable(format!("NVIDIA's driver did not start: {}", describe(status)), help);
    match (status, std::env::var("CUDA_VISIBLE_DEVICES")) {
        (CUresult::CUDA_ERROR_NO_DEVICE, Ok(visible)) => {
            let error = unusable(
                format!("CUDA_VISIBLE_DEVICES={visible:?} names no NVIDIA card"),
                "unset it, or list a card that `nvidia-smi -L` shows",
            );
            if matches!(visible.trim(), "" | "-1") { Absence::Hidden(error) } else { Absence::Fault(error) }
        }
        (CUresult::CUDA_ERROR_NO_DEVICE, Err(_)) => {
            Absence::Plausible(failed("check that `nvidia-smi` lists the card"))
        }
        // The stub has no message of its own to give.
        (CUresult::CUDA_ERROR_STUB_LIBRARY, _) => Absence::Plausible(unusable(
            "the libcuda that was found is the CUDA toolkit's stub, not the driver",
            "take the toolkit's stubs folder out of LD_LIBRARY_PATH",
        )),
        (
            CUresult::CUDA_ERROR_SYSTEM_DRIVER_MISMATCH | CUresult::CUDA_ERROR_COMPAT_NOT_SUPPORTED_ON_DEVICE,
            _,
        ) => Absence::Fault(failed(
            "the library and the kernel module are of different releases: reboot, or reinstall the driver",
        )),
        (CUresult::CUDA_ERROR_SYSTEM_NOT_READY, _) => {
            Absence::Fault(failed("on a machine with NVSwitch, start nvidia-fabricmanager"))
        }
        _ => Absence::Fault(failed("see what `nvidia-smi` and `dmesg` report")),
    }
}

pub(crate) fn device(index: usize) -> Result<Device> {
    let count = start()?;
    if index >= count {
        let message = format!("there is no NVIDIA GPU {index}: the driver shows {count}");
        return Err(unusable(
            message,
            "`everyarch devices` lists them; CUDA_VISIBLE_DEVICES hides and renumbers them",
        ));
    }
    Device::query(index)
}

/// Every NVIDIA card, with `sm75` as the backend of Turing's. It creates no context on any.
pub fn probe() -> Vec<Found> {
    let found = |index| match Device::query(index) {
        Ok(device) => {
            let card = NVIDIA.card(Some(index), device.check_has_kernels().err());
            let backend = if device.capability == Capability::TURING { "sm75" } else { "cuda" };
            Found { backend, name: device.name, memory: Some(device.memory), ..card }
        }
        Err(error) => NVIDIA.card(Some(index), Some(error)),
    };
    match start() {
        Ok(count) => (0..count).map(found).collect(),
        Err(absence) => NVIDIA.unlisted(absence, &pci_cards(PCI_VENDOR)),
    }
}
