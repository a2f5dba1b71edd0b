//! Reads the emulator's trace of this process.

use std::fs;

use anyhow::{Context, Result};
use serde::Deserialize;

pub(crate) const VARIABLE: &str = "EVERYARCH_EMULATOR_TRACE";

/// What a launch read from one allocation.
#[derive(Clone, Copy, Debug, Deserialize)]
pub(crate) struct Reads {
    pub(crate) bursts: f64,
    pub(crate) fetched: f64,
    pub(crate) used: f64,
    pub(crate) wide: f64,
    pub(crate) lines: f64,
}

#[derive(Debug, Deserialize)]
pub(crate) struct Launch {
    pub(crate) kernel: String,
    pub(crate) busy_blocks: u32,
    pub(crate) bank_conflicts: u64,
    pub(crate) bytes_written: f64,
    pub(crate) reads: Vec<Reads>,
}

/// The lines since the last call that have the field `kind`.
pub(crate) fn take_lines(kind: &str) -> Result<Vec<serde_json::Value>> {
    let path = std::env::var_os(VARIABLE).with_context(|| format!("{VARIABLE} is not set"))?;
    fs::File::options().create(true).append(true).open(&path)?;
    let text = fs::read_to_string(&path)?;
    fs::write(&path, "")?;
    let mut lines = text.lines().map(serde_json::from_str).collect::<Result<Vec<serde_json::Value>, _>>()?;
    lines.retain(|line| line.get(kind).is_some());
    Ok(lines)
}

/// The kernels that have run since the last call.
pub(crate) fn take_launches() -> Result<Vec<Launch>> {
    Ok(serde_json::from_value(take_lines("kernel")?.into())?)
}
