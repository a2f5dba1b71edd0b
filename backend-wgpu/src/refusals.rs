//! What this backend, or an adapter, cannot run.

use everyarch_backend_api::{
    Bytes, Capabilities, DeviceClass, Encoding, Error, ErrorKind, KvFormat, Program, Result,
};

pub(crate) const CAPABILITIES: Capabilities = Capabilities {
    class: DeviceClass::PortableGpu,
    tensor_parallel: false,
    integer_weights: false,
    int8_kv: false,
    flushes_f16: false,
    commits_on_use: false,
    step_tokens: 512,
};

fn unsupported(feature: &str, fix: &str) -> Error {
    Error::new(ErrorKind::Unsupported, format!("the wgpu backend does not support {feature}"))
        .help(format!("{fix}, or use a card with CUDA or ROCm, or --device cpu"))
}

pub(crate) fn tensor_parallelism() -> Error {
    unsupported("tensor parallelism", "drop -tp")
}

/// Names the first feature of `program` that is beyond the [`CAPABILITIES`].
pub(crate) fn check(program: &Program) -> Result<()> {
    let Capabilities { tensor_parallel, integer_weights, int8_kv, .. } = CAPABILITIES;
    let mut encodings = program.weights().filter_map(|(_, weight)| weight.encoding());
    if !tensor_parallel && program.rank().count > 1 {
        Err(tensor_parallelism())
    } else if !integer_weights && encodings.any(|encoding| encoding != Encoding::Dense) {
        let feature = "quantised weights (GPTQ, AWQ or --quantization)";
        Err(unsupported(feature, "load a 16-bit checkpoint without --quantization"))
    } else if !int8_kv && program.kv_groups().iter().any(|group| group.format == KvFormat::Int8) {
        Err(unsupported("an int8 KV cache", "drop --kv-cache-dtype int8"))
    } else {
        Ok(())
    }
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
