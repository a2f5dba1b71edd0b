//! What only the native backends run.

use everyarch_backend_api::{Encoding, Error, ErrorKind, KvFormat, Program, Result};

/// Names the first feature of `program` that there is no shader for.
pub(crate) fn check(program: &Program) -> Result<()> {
    let is_quantised =
        program.weights().any(|(_, weight)| matches!(weight.encoding(), Some(Encoding::Integer(_))));
    let (feature, fix) = if program.rank().count > 1 {
        ("tensor parallelism", "drop -tp")
    } else if is_quantised {
        ("quantised weights (GPTQ, AWQ or --quantization)", "load a 16-bit checkpoint without --quantization")
    } else if !program.orders().is_empty() {
        ("GatherColumns, which act-order GPTQ needs", "load a 16-bit checkpoint")
    } else if program.kv_groups().iter().any(|group| group.format == KvFormat::Int8) {
        ("an int8 KV cache", "drop --kv-cache-dtype int8")
    } else if program.caches().len() > 1 {
        ("two kinds of KV cache", "load another model")
    } else {
        return Ok(());
    };
    Err(Error::new(ErrorKind::Unsupported, format!("the wgpu backend does not support {feature}"))
        .help(format!("{fix}, or use a card with CUDA or ROCm, or --device cpu")))
}
