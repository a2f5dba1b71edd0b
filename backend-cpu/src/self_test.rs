//! Tries AMX on a few cases of the conformance suite before it serves, since it depends on the kernel and on any
//! hypervisor to keep its registers.

use everyarch_backend_api::conformance::SelfTests;
use everyarch_backend_api::{Backend, DType, KvGroup, ProgramBuilder, Result, Rope};

/// Whether dense products and attention in bf16 are right, with a warning if not.
pub(crate) fn passes(backend: &dyn Backend) -> Result<bool> {
    const HEAD_SIZE: usize = 64;
    let p = ProgramBuilder::new(DType::BF16);
    let kv = p.kv_group(KvGroup::new(1, 1, 1, Rope::new(vec![1.0; HEAD_SIZE / 2]))).layer(0);
    let x = p.rms_norm(p.embed(p.matrix(1, HEAD_SIZE)), p.gain(HEAD_SIZE), 1e-5);
    let _ = p.attention(p.rope_and_cache(p.linear(x, p.matrix(3 * HEAD_SIZE, HEAD_SIZE)), kv));
    let faults = SelfTests::default().faults(backend, &p.finish()?, false)?;
    for fault in &faults {
        tracing::warn!(
            "SELF-TEST FAILED with AMX: {}, so AVX-512 will serve, which is right but slower\n  \
             help: please report this message, with the versions of the kernel and of any hypervisor",
            fault.detail,
        );
    }
    Ok(faults.is_empty())
}
