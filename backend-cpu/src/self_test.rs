//! Tries a few cases of the conformance suite before a level serves. AMX depends on the kernel and on any hypervisor
//! to keep its registers, and the portable code runs on processors that nobody has tested.

use everyarch_backend_api::conformance::SelfTests;
use everyarch_backend_api::{Backend, DType, Form, KvGroup, Program, ProgramBuilder, Result, Rope};

/// Whether dense products and attention in bf16 are right, with a warning if not.
pub(crate) fn amx_passes(backend: &dyn Backend) -> Result<bool> {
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

/// The tuned form, unless a kernel that `program` would use is wrong on `untested`.
pub(crate) fn trusted_form(tests: &SelfTests, untested: &dyn Backend, program: &Program) -> Result<Form> {
    // The batch-invariant setting changes no portable kernel.
    let faults = tests.faults(untested, program, false)?;
    for fault in &faults {
        tracing::warn!(
            "SELF-TEST FAILED: {}, so the plain kernels will serve, which are right but much slower\n  \
             help: run `everyarch check`, and report its output with the processor's name",
            fault.detail,
        );
    }
    Ok(if faults.is_empty() { Form::Tuned } else { Form::Plain })
}
