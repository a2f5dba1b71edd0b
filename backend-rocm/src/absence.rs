//! Says why HIP lists no card, and what to do about it.

use std::fs;
use std::path::{Path, PathBuf};

use everyarch_backend_gpu::{Absence, is_forbidden, no_permission, unusable};

use crate::bindings::{ERROR_INVALID_DEVICE, ERROR_NO_DEVICE};

const COMPUTE_FILE: &str = "/dev/kfd";
/// HIP obeys this one too, unless its own is set.
const CUDA_FILTER: &str = "CUDA_VISIBLE_DEVICES";
const FILTERS: [&str; 3] = ["ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", CUDA_FILTER];

/// What the runtime depends on. Its own status is the same whichever of these is wrong.
#[derive(Default)]
pub(crate) struct Host {
    /// The variables that hide cards and are set, with their values.
    filters: Vec<(&'static str, String)>,
    /// A device file that the runtime needs and this user may not open.
    forbidden: Option<PathBuf>,
    lacks_device_files: bool,
}

impl Host {
    pub(crate) fn inspect() -> Self {
        let render_nodes: Vec<_> = (fs::read_dir("/dev/dri").into_iter().flatten().flatten())
            .filter(|entry| entry.file_name().as_encoded_bytes().starts_with(b"renderD"))
            .map(|entry| entry.path())
            .collect();
        Self {
            filters: FILTERS.iter().filter_map(|&name| Some((name, std::env::var(name).ok()?))).collect(),
            lacks_device_files: !Path::new(COMPUTE_FILE).exists() || render_nodes.is_empty(),
            forbidden: [COMPUTE_FILE.into()].into_iter().chain(render_nodes).find(|path| is_forbidden(path)),
        }
    }

    /// `failure` is the runtime's own description of `status`.
    pub(crate) fn explain(&self, status: u32, failure: &str) -> Absence {
        let failed = |help: &str| unusable(format!("the HIP runtime did not start: {failure}"), help);
        // ROCm 5 gives the second when the layer below it does not start.
        if !matches!(status, ERROR_NO_DEVICE | ERROR_INVALID_DEVICE) && self.forbidden.is_none() {
            return Absence::Fault(failed("see what `rocminfo` and `dmesg` report"));
        }
        let filtered = |(name, value): &(&str, String)| {
            unusable(
                format!("{name}={value:?} names no AMD card"),
                "unset it, or list a card that `rocm-smi` shows",
            )
        };
        let own_filter = self.filters.iter().find(|(name, _)| *name != CUDA_FILTER);
        if let Some(filter) = self.filters.iter().find(|(_, value)| matches!(value.trim(), "" | "-1")) {
            Absence::Hidden(filtered(filter))
        } else if let Some(path) = &self.forbidden {
            Absence::Plausible(no_permission(path.display()))
        } else if let Some(filter) = own_filter {
            Absence::Fault(filtered(filter))
        } else if self.lacks_device_files {
            Absence::Plausible(unusable(
                format!("the HIP runtime found no card: {COMPUTE_FILE} or /dev/dri/renderD* is missing"),
                "load the amdgpu kernel module; in a container, pass the GPU in, as with \
                 `docker run --device /dev/kfd --device /dev/dri`",
            ))
        } else {
            // On a host with both makers' cards, CUDA's variable may be meant for NVIDIA's alone.
            Absence::Plausible(
                self.filters.first().map_or_else(|| failed("check that `rocminfo` lists the card"), filtered),
            )
        }
    }
}

#[cfg(test)]
mod tests {
    use everyarch_backend_api::Error;

    use super::*;

    fn filtered(name: &'static str, value: &str) -> Absence {
        Host { filters: vec![(name, value.into())], ..Host::default() }.explain(ERROR_NO_DEVICE, "")
    }

    #[test]
    fn a_forbidden_device_file_is_named_with_its_fix() {
        for file in [COMPUTE_FILE, "/dev/dri/renderD128"] {
            let host = Host { forbidden: Some(file.into()), ..Host::default() };
            let error = Error::from(host.explain(ERROR_NO_DEVICE, ""));
            assert_eq!(error.message, format!("this user has no permission on {file}"));
            assert!(error.help.unwrap().contains(&format!("ls -l {file}")));
        }
    }

    #[test]
    fn a_container_without_the_device_files_is_told_how_to_pass_them_in() {
        let host = Host { lacks_device_files: true, ..Host::default() };
        assert!(Error::from(host.explain(ERROR_NO_DEVICE, "")).help.unwrap().contains("--device /dev/kfd"));
    }

    #[test]
    fn hiding_every_card_is_no_fault_but_naming_a_missing_one_is() {
        assert!(matches!(filtered("HIP_VISIBLE_DEVICES", "-1"), Absence::Hidden(_)));
        assert!(matches!(filtered("ROCR_VISIBLE_DEVICES", ""), Absence::Hidden(_)));
        let Absence::Fault(error) = filtered("HIP_VISIBLE_DEVICES", "3") else { panic!() };
        assert_eq!(error.message, "HIP_VISIBLE_DEVICES=\"3\" names no AMD card");
    }

    #[test]
    fn cudas_variable_does_not_prove_that_there_is_an_amd_card() {
        let Absence::Plausible(error) = filtered(CUDA_FILTER, "1") else { panic!() };
        assert!(error.message.contains(CUDA_FILTER));
    }
}
