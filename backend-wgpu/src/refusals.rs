//! What this backend, or an adapter, cannot run.

use everyarch_backend_api::{Bytes, Capabilities, DeviceClass, Error, ErrorKind, Result};

pub(crate) const CAPABILITIES: Capabilities = Capabilities {
    class: DeviceClass::PortableGpu,
    tensor_parallel: false,
    flushes_f16: false,
    commits_on_use: false,
    step_tokens: 512,
};

pub(crate) fn tensor_parallelism() -> Error {
    Error::new(ErrorKind::Unsupported, "the wgpu backend does not support tensor parallelism")
        .help("drop -tp, or use a card with CUDA or ROCm, or --device cpu")
}

pub(crate) fn too_large(what: &str, bytes: usize, limit: usize) -> Error {
    let (bytes, limit) = (Bytes(bytes as u64), Bytes(limit as u64));
    Error::new(
        ErrorKind::Unsupported,
        format!("{what} needs {bytes}, but this Vulkan device binds at most {limit}"),
    )
}

/// How many of `what` a buffer of `limit` bytes holds: at least one.
pub(crate) fn rows_that_fit(what: &str, bytes: usize, limit: usize) -> Result<usize> {
    match limit / bytes {
        0 => Err(too_large(what, bytes, limit).help("use --device cpu")),
        rows => Ok(rows),
    }
}
