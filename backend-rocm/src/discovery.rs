//! Starts the runtime and lists its cards.

use std::ffi::CStr;

use everyarch_backend_api::{Bytes, Error, Found, Result};
use everyarch_backend_gpu::{Absence, PciCard, Vendor, pci_cards, unusable};

use crate::absence::Host;
use crate::bindings::{self, Hip};
use crate::runtime::{self, INSTALL, call, describe, lacks};
use crate::{ARCHITECTURE, BACKEND, CAPABILITIES};

const AMD: Vendor = Vendor { name: "AMD", backend: BACKEND, capabilities: CAPABILITIES, lacks_kernels };
const PCI_VENDOR: u16 = 0x1002;
/// The gfx90a chips, which Linux's amdgpu driver calls Aldebaran.
const PCI_DEVICES: [u16; 4] = [0x7408, 0x740c, 0x740f, 0x7410];
/// Major and minor.
const OLDEST_RUNTIME: (i32, i32) = (5, 7);
/// Where `gcnArchName` is in `hipDeviceProp_tR0600`.
const ROCM_6_ARCHITECTURE_OFFSET: usize = 1160;
const USE_WGPU: &str = "use --device wgpu, which serves other cards through Vulkan";

/// One card, as the runtime describes it.
pub(crate) struct Device {
    pub(crate) hip: &'static Hip,
    pub(crate) index: i32,
    pub(crate) name: String,
    /// Such as `gfx90a`, with no features.
    pub(crate) architecture: String,
    /// The HIP runtime's major and minor numbers.
    pub(crate) runtime: (i32, i32),
    pub(crate) memory: Bytes,
    pub(crate) compute_units: usize,
    /// A block can have all of a compute unit's.
    pub(crate) shared_bytes: usize,
}

fn text(bytes: &[u8]) -> String {
    CStr::from_bytes_until_nul(bytes).unwrap_or_default().to_string_lossy().into_owned()
}

pub(crate) fn architecture(hip: &Hip, index: i32) -> Result<String> {
    /// Room for either layout: they take 792 and 1,472 bytes.
    #[repr(align(8))]
    struct Properties([u8; 2048]);

    let mut properties = Properties([0; _]);
    let out = properties.0.as_mut_ptr().cast();
    // SAFETY: the buffer is large enough, and aligned.
    let offset = unsafe {
        if hip.hipGetDevicePropertiesR0600.is_ok() {
            call!(hip, hipGetDevicePropertiesR0600(out, index))?;
            ROCM_6_ARCHITECTURE_OFFSET
        } else {
            call!(hip, hipGetDeviceProperties(out, index))?;
            bindings::ROCM_5_ARCHITECTURE_OFFSET as usize
        }
    };
    // As in `gfx90a:sramecc+:xnack-`. The images suit every setting of the features.
    Ok(text(&properties.0[offset..]).split(':').next().unwrap_or_default().to_owned())
}

impl Device {
    fn query(hip: &'static Hip, index: i32) -> Result<Self> {
        let (mut name, mut memory, mut version) = ([0u8; 256], 0, 0);
        // SAFETY: the runtime has started, and each call writes to a local of the type that it takes.
        unsafe {
            call!(hip, hipDeviceGetName(name.as_mut_ptr().cast(), name.len() as i32 - 1, index))?;
            call!(hip, hipRuntimeGetVersion(&mut version))?;
            call!(hip, hipDeviceTotalMem(&mut memory, index))?;
        }
        let attribute = |attribute| {
            let mut value = 0;
            // SAFETY: as above.
            unsafe { call!(hip, hipDeviceGetAttribute(&mut value, attribute, index)) }
                .map(|()| value as usize)
        };
        let architecture = architecture(hip, index)?;
        Ok(Self {
            hip,
            index,
            // The name comes from libdrm's list of cards, which a host may lack.
            name: Some(text(&name)).filter(|name| !name.is_empty()).unwrap_or(format!("AMD {architecture}")),
            architecture,
            runtime: release(version),
            memory: Bytes(memory as u64),
            compute_units: attribute(bindings::ATTRIBUTE_COMPUTE_UNITS)?,
            shared_bytes: attribute(bindings::ATTRIBUTE_SHARED_PER_BLOCK)?,
        })
    }

    pub(crate) fn check_has_kernels(&self) -> Result<()> {
        let Self { index, name, architecture, .. } = self;
        if architecture == ARCHITECTURE {
            return Ok(());
        }
        let message = format!(
            "GPU {index} ({name}) is {architecture}, and the AMD kernels are for {ARCHITECTURE} only"
        );
        Err(unusable(message, USE_WGPU))
    }
}

/// Starts the runtime, and counts its cards.
pub(crate) fn start(hip: &Hip) -> std::result::Result<i32, Absence> {
    let absent = |status| Host::inspect().explain(status, &describe(hip, status));
    let init = hip.hipInit.as_ref().map_err(|_| Absence::Fault(lacks("hipInit")))?;
    // SAFETY: it may be called any number of times, and takes no flags.
    let status = unsafe { init(0) };
    if status != bindings::SUCCESS {
        return Err(absent(status));
    }
    let (mut version, mut count) = (0, 0);
    // SAFETY: each writes to a local.
    unsafe {
        call!(hip, hipRuntimeGetVersion(&mut version)).map_err(Absence::Fault)?;
        call!(hip, hipGetDeviceCount(&mut count)).map_err(|_| absent(bindings::ERROR_NO_DEVICE))?;
    }
    let (major, minor) = release(version);
    if (major, minor) < OLDEST_RUNTIME {
        let (oldest_major, oldest_minor) = OLDEST_RUNTIME;
        let message = format!(
            "the HIP runtime is too old: it is {major}.{minor}, and {oldest_major}.{oldest_minor} is needed"
        );
        return Err(Absence::Fault(unusable(message, INSTALL)));
    }
    if count > 0 { Ok(count) } else { Err(absent(bindings::ERROR_NO_DEVICE)) }
}

/// The major and minor numbers in a `HIP_VERSION`.
pub(crate) fn release(version: i32) -> (i32, i32) {
    (version / 10_000_000, version / 100_000 % 100)
}

pub(crate) fn device(index: usize) -> Result<Device> {
    let hip = runtime::hip()?;
    let count = start(hip)?;
    if index >= count as usize {
        return Err(unusable(
            format!("there is no AMD GPU {index}: the HIP runtime shows {count}"),
            "`everyarch devices` lists them; HIP_VISIBLE_DEVICES and ROCR_VISIBLE_DEVICES hide and renumber them",
        ));
    }
    Device::query(hip, index as i32)
}

fn lacks_kernels(card: &PciCard) -> Option<Error> {
    let message = format!("chip {:#06x} is not {ARCHITECTURE}, which the AMD kernels are for", card.device);
    (!PCI_DEVICES.contains(&card.device)).then(|| unusable(message, USE_WGPU))
}

/// Every AMD card. It allocates nothing on any.
pub fn probe() -> Vec<Found> {
    let found = |hip, index| match Device::query(hip, index) {
        Ok(device) => {
            let card = AMD.card(Some(index as usize), device.check_has_kernels().err());
            Found { name: device.name, memory: Some(device.memory), ..card }
        }
        Err(error) => AMD.card(Some(index as usize), Some(error)),
    };
    match runtime::hip().map_err(Absence::Plausible).and_then(|hip| Ok((hip, start(hip)?))) {
        Ok((hip, count)) => (0..count).map(|index| found(hip, index)).collect(),
        Err(absence) => AMD.unlisted(absence, &pci_cards(PCI_VENDOR)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn without_a_runtime_an_mi210_is_sent_to_rocm_and_a_radeon_to_wgpu() {
        let bus = [("0000:03:00.0", 0x740f), ("0000:0c:00.0", 0x744c)]
            .map(|(address, device)| PciCard { address: address.into(), device });
        let found = AMD.unlisted(Absence::Plausible(unusable("not found", INSTALL)), &bus);
        let helps: Vec<_> = found.iter().map(|card| card.problem.clone().unwrap().help.unwrap()).collect();
        assert_eq!(helps, [INSTALL, USE_WGPU]);
        assert_eq!(found[0].name, "AMD GPU at 0000:03:00.0");
    }

    #[test]
    fn a_machine_with_no_card_reports_only_a_certain_fault() {
        assert!(AMD.unlisted(Absence::Plausible(unusable("not found", INSTALL)), &[]).is_empty());
        assert_eq!(AMD.unlisted(Absence::Fault(unusable("too old", INSTALL)), &[]).len(), 1);
    }
}
