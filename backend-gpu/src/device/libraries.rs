//! Finds the vendors' libraries that we can do without.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::Command;

/// The library that `variable` names, or none if that is `off`. Where it is unset, the first of `paths` that
/// loads. One that the user has named is missed loudly.
pub fn find_library<T>(
    name: &str,
    variable: &str,
    paths: impl FnOnce() -> Vec<PathBuf>,
    load: impl Fn(&Path) -> Result<T, libloading::Error>,
) -> Option<T> {
    let Some(path) = std::env::var_os(variable).filter(|path| !path.is_empty()) else {
        return paths().iter().find_map(|path| load(path).ok());
    };
    if path.eq_ignore_ascii_case("off") {
        return None;
    }
    let missed = |error: &_| {
        tracing::warn!(
            "{variable} is {path:?}, which did not load, so {name} will not be used: {error}\n  \
             help: name the library's file, set it to off, or unset it"
        );
    };
    load(path.as_ref()).inspect_err(missed).ok()
}

/// Where pip puts packages for the `python3` on the path. On a machine that was set up for PyTorch or vLLM,
/// those often hold the only copy of a vendor's library.
pub fn python_package_folders() -> Vec<PathBuf> {
    const SCRIPT: &str = "import os, sys; sys.stdout.buffer.write(b'\\0'.join(map(os.fsencode, sys.path)))";
    let Ok(output) = Command::new("python3").args(["-c", SCRIPT]).output() else { return vec![] };
    let folders = output.stdout.split(|&byte| byte == 0).map(|path| PathBuf::from(OsStr::from_bytes(path)));
    // The one relative entry is the current folder, from which no code is to be loaded.
    folders.filter(|folder| folder.is_absolute()).collect()
}
