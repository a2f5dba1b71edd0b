//! Finds HIP's library, and turns its status codes into errors.

use std::ffi::CStr;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use everyarch_backend_api::{Error, ErrorKind, Result};
use everyarch_backend_gpu::unusable;

use crate::bindings::{self, Hip};

const LIBRARY: &str = "libamdhip64.so";
pub(crate) const INSTALL: &str = "install ROCm's HIP runtime, release 5.7 or newer";

/// Calls a function of the runtime, and names it in any error.
macro_rules! call {
    ($hip:expr, $function:ident($($argument:expr),*)) => {{
        let (hip, name) = ($hip, stringify!($function));
        match hip.$function {
            Ok(function) => $crate::runtime::check(hip, name, function($($argument),*)),
            Err(_) => Err($crate::runtime::lacks(name)),
        }
    }};
}
pub(crate) use call;

pub(crate) fn lacks(function: &str) -> Error {
    unusable(format!("the HIP runtime is too old: it has no {function}"), INSTALL)
}

pub(crate) fn describe(hip: &Hip, status: u32) -> String {
    // SAFETY: the function takes any number, and gives a static C string.
    let text = hip.hipGetErrorString.as_ref().map(|function| unsafe { CStr::from_ptr(function(status)) });
    match text {
        Ok(text) => format!("{} (error {status})", text.to_string_lossy()),
        Err(_) => format!("error {status}"),
    }
}

pub(crate) fn check(hip: &Hip, function: &str, status: u32) -> Result<()> {
    let (kind, help) = match status {
        bindings::SUCCESS => return Ok(()),
        bindings::ERROR_OUT_OF_MEMORY => (
            ErrorKind::OutOfMemory,
            "see what else `rocm-smi --showpids` shows on the card, or lower --gpu-memory-utilization",
        ),
        _ => (ErrorKind::Device, "run `everyarch check`, and look for amdgpu lines in `dmesg`"),
    };
    let message = format!("the HIP runtime failed in {function}: {}", describe(hip, status));
    Err(Error::new(kind, message).help(help))
}

/// Where ROCm's libraries may be. The empty folder stands for the loader's own search, which ROCm's installer
/// does not extend.
pub(crate) fn folders() -> impl Iterator<Item = PathBuf> {
    let roots = std::env::var_os("ROCM_PATH").map(PathBuf::from).into_iter().chain(["/opt/rocm".into()]);
    [PathBuf::new()].into_iter().chain(roots.map(|root| root.join("lib")))
}

/// The process's runtime. It is never unloaded, because it starts threads of its own.
pub(crate) fn hip() -> Result<&'static Hip> {
    static HIP: LazyLock<Result<Hip>> = LazyLock::new(|| load(folders()));
    HIP.as_ref().map_err(Error::clone)
}

/// Only development packages have the name with no version.
pub(crate) fn load(folders: impl IntoIterator<Item = PathBuf>) -> Result<Hip> {
    let versioned = (5..=9).rev().map(|major| format!("{LIBRARY}.{major}"));
    let names: Vec<_> = [LIBRARY.to_owned()].into_iter().chain(versioned).collect();
    let mut broken = None;
    for path in folders.into_iter().flat_map(|folder| names.iter().map(move |name| folder.join(name))) {
        // SAFETY: loading the runtime runs only its own initialisers.
        match unsafe { Hip::new(&path) } {
            Ok(hip) => return Ok(hip),
            Err(error) if is_absent(&path, &error.to_string()) => {}
            Err(error) => _ = broken.get_or_insert(format!("{} did not load: {error}", path.display())),
        }
    }
    Err(match broken {
        Some(message) => unusable(message, "reinstall ROCm, or add its lib folder to LD_LIBRARY_PATH"),
        None => unusable(
            format!("the HIP runtime, {LIBRARY}, was not found"),
            format!("{INSTALL}; if it is not in /opt/rocm, set ROCM_PATH"),
        ),
    })
}

/// The loader's complaint starts with the file that it could not open: the library, or one that it needs.
fn is_absent(path: &Path, complaint: &str) -> bool {
    !path.exists() && complaint.starts_with(&format!("{}: ", path.display()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_missing_library_and_a_damaged_one_get_different_advice() {
        let folder = tempfile::tempdir().unwrap();
        let failure = || load([folder.path().to_owned()]).err().unwrap().to_string();
        assert!(failure().contains("was not found") && failure().contains("ROCM_PATH"), "{}", failure());
        std::fs::write(folder.path().join("libamdhip64.so.6"), "cut short").unwrap();
        assert!(failure().contains("libamdhip64.so.6 did not load"), "{}", failure());
    }

    #[test]
    fn a_missing_dependency_is_not_taken_for_a_missing_runtime() {
        let complaint = |file| format!("{file}: cannot open shared object file: No such file or directory");
        assert!(is_absent(Path::new(LIBRARY), &complaint(LIBRARY)));
        assert!(!is_absent(Path::new(LIBRARY), &complaint("libhsa-runtime64.so.1")));
    }
}
