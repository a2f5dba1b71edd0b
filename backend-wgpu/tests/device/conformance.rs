//! The conformance suite, with everything that the adapter offers and with less.
//! `EVERYARCH_CASES=linear/f16,sample` runs only the cases with those names.

use everyarch_backend_api::conformance::{Case, Outcome, Scale, cases};
use everyarch_backend_api::{Backend, Bytes, DType, ErrorKind, Settings};
use everyarch_backend_wgpu::Options;

use crate::open;

const EVERY_FORMAT: &[DType] = &[DType::F16, DType::BF16, DType::F32];

/// Compiling a format's kernels takes lavapipe seconds, so a quick test takes only the quantised cases that
/// `wanted` names, and those of `Embed`, which unpacks every format as the matmuls do.
fn quick(dtype: DType, wanted: &str) -> Vec<Case> {
    let is_quantised = |case: &Case| {
        ["linear-", "experts-", "attention-"].iter().any(|topic| case.name().starts_with(topic))
            || case.name().starts_with("model/") && case.matches("int4,int8,w8a8,q4_k,fp8,act-order")
    };
    let mut cases = cases(&[dtype], Scale::Tiny);
    cases.retain(|case| !is_quantised(case) || case.matches(wanted));
    cases
}

fn check(mut cases: Vec<Case>, run: impl Fn(&Case) -> Outcome) {
    let filter = std::env::var("EVERYARCH_CASES").ok();
    cases.retain(|case| filter.as_ref().is_none_or(|filter| case.matches(filter)));
    assert!(!cases.is_empty(), "no case matches {filter:?}");
    let failures = cases.iter().filter_map(|case| {
        let outcome = run(case);
        let line = format!("{}: {outcome}", case.name());
        eprintln!("{line}");
        (!matches!(outcome, Outcome::Passed { .. })).then_some(line)
    });
    assert_eq!(failures.collect::<Vec<_>>(), [""; 0]);
}

fn check_on(backend: &dyn Backend, cases: Vec<Case>) {
    check(cases, |case| case.run(backend, Settings::default()));
}

fn bare(options: &mut Options) {
    (options.f16, options.subgroups) = (false, false);
}

/// Runs each case at the first of `limits` that holds its widest row and its cache.
fn check_split(cases: Vec<Case>, limits: &[u64]) {
    let at = |&limit| open(|options| options.binding_limit = Some(Bytes(limit)));
    let backends: Vec<_> = limits.iter().map(at).collect();
    let too_small =
        |outcome: &Outcome| matches!(outcome, Outcome::Failed(error) if error.kind == ErrorKind::Unsupported);
    check(cases, |case| {
        let mut outcomes = backends.iter().map(|backend| case.run(&**backend, Settings::default()));
        outcomes.find(|outcome| !too_small(outcome)).unwrap_or(Outcome::Skipped("no limit holds it".into()))
    });
}

#[test]
fn tiny_cases_pass() {
    let wanted =
        "linear-int,linear-w8a8,linear-fp8,linear-nvfp4,linear-q6_k,int8/bf16/brief,not-finite,model/";
    check_on(&*open(|_| {}), quick(DType::BF16, wanted));
}

#[test]
fn tiny_cases_pass_without_f16_or_subgroups() {
    let backend = open(bare);
    let detail = &backend.info().detail;
    assert!(!detail.contains(", f16") && !detail.contains(", subgroups"), "{detail}");
    check_on(&*backend, quick(DType::F16, "linear-int4"));
}

#[test]
fn tiny_cases_pass_with_every_tensor_split() {
    check_split(
        quick(DType::F16, "-w8a8,-q4_k,int8/f16/brief-2q1kv64"),
        &[4 << 10, 32 << 10, 256 << 10, 1 << 20],
    );
}

#[test]
#[ignore = "slow: run by ci/full"]
fn full_cases_pass() {
    check_on(&*open(|_| {}), cases(EVERY_FORMAT, Scale::Full));
}

#[test]
#[ignore = "slow: run by ci/full"]
fn full_cases_pass_without_f16_or_subgroups() {
    check_on(&*open(bare), cases(&[DType::F16], Scale::Full));
}
