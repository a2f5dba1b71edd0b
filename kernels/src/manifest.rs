//! The record that is committed beside each source's images: where they came from, and what is in them.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::{Error, Result, Target, at};

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub(crate) struct Manifest {
    pub(crate) source_hash: String,
    pub(crate) compilers: String,
    /// The SHA-256 of each image, before compression.
    pub(crate) images: BTreeMap<String, String>,
    pub(crate) kernels: BTreeMap<String, Kernel>,
}

/// A kernel's `Launch`, and what the compilers reported: the worst over its machines.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
pub(crate) struct Kernel {
    pub(crate) threads: u32,
    /// Asked for at launch.
    pub(crate) shared_bytes: u32,
    pub(crate) rows: u32,
    pub(crate) columns: u32,
    pub(crate) is_tuned: bool,
    pub(crate) static_shared_bytes: u32,
    pub(crate) registers: u32,
    /// Bytes of a thread's spilled registers and stack.
    pub(crate) spilled_bytes: u32,
    pub(crate) matrix_instructions: u32,
}

impl Manifest {
    /// The committed one, unless there is none or the source has changed since.
    pub(crate) fn current(target: &Target, source: &str) -> Result<Option<Self>> {
        let path = target.images().join(format!("{source}.json"));
        if !path.exists() {
            return Ok(None);
        }
        let manifest: Self = serde_json::from_slice(&at(&path, fs::read(&path))?).map_err(|error| {
            Error(format!("{}: {error}\n  help: delete it, and run `{REFRESH}`", path.display()))
        })?;
        Ok((manifest.source_hash == target.source_hash(&target.file_of(source))?).then_some(manifest))
    }

    pub(crate) fn write(&self, folder: &Path, source: &str) -> Result<()> {
        let path = folder.join(format!("{source}.json"));
        let text = serde_json::to_string_pretty(self).map_err(|error| Error(error.to_string()))?;
        at(&path, fs::write(&path, text + "\n"))
    }
}

/// The command that rebuilds the committed images.
pub(crate) const REFRESH: &str = "cargo run --release -p everyarch-kernels -- refresh";
