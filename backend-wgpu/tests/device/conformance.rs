//! The conformance suite, with everything that the adapter offers and with less.
//! `EVERYARCH_CASES=linear/f16,sample` runs only the cases with those names.

use everyarch_backend_api::conformance::{Case, Outcome, Scale, cases};
use everyarch_backend_api::{Backend, Bytes, DType, ErrorKind, Settings};
use everyarch_backend_wgpu::Options;

use crate::open;

const EVERY_FORMAT: &[DType] = &[DType::F16, DType::BF16, DType::F32];

fn check(dtypes: &[DType], scale: Scale, run: impl Fn(&Case) -> Outcome) {
    let filter = std::env::var("EVERYARCH_CASES").ok();
    let mut cases = cases(dtypes, scale);
    cases.retain(|case| filter.as_ref().is_none_or(|filter| case.matches(filter)));
    assert!(!cases.is_empty(), "no case matches {filter:?}");
    let failures = cases.iter().filter_map(|case| {
        let outcome = run(case);
        let line = format!("{}: {outcome}", case.name());
        eprintln!("{line}");
        let is_packed = ["int4", "int8", "w8a8", "act-order"].iter().any(|part| case.matches(part));
        let is_right = match outcome {
            Outcome::Passed { .. } => !is_packed,
            Outcome::Unsupported(reason) => {
                is_packed && reason.starts_with("the wgpu backend does not support")
            }
            _ => false,
        };
        (!is_right).then_some(line)
    });
    assert_eq!(failures.collect::<Vec<_>>(), [""; 0]);
}

fn check_on(backend: &dyn Backend, dtypes: &[DType], scale: Scale) {
    check(dtypes, scale, |case| case.run(backend, Settings::default()));
}

fn bare(options: &mut Options) {
    (options.f16, options.subgroups) = (false, false);
}

/// Runs each case at the first of `limits` that holds its widest row and its cache.
fn check_split(dtypes: &[DType], scale: Scale, limits: &[u64]) {
    let at = |&limit| open(|options| options.binding_limit = Some(Bytes(limit)));
    let backends: Vec<_> = limits.iter().map(at).collect();
    let too_small =
        |outcome: &Outcome| matches!(outcome, Outcome::Failed(error) if error.kind == ErrorKind::Unsupported);
    check(dtypes, scale, |case| {
        let mut outcomes = backends.iter().map(|backend| case.run(&**backend, Settings::default()));
        outcomes.find(|outcome| !too_small(outcome)).unwrap_or(Outcome::Skipped("no limit holds it".into()))
    });
}

#[test]
fn tiny_cases_pass() {
    check_on(&*open(|_| {}), &[DType::BF16], Scale::Tiny);
}

#[test]
fn tiny_cases_pass_without_f16_or_subgroups() {
    let backend = open(bare);
    let detail = &backend.info().detail;
    assert!(!detail.contains(", f16") && !detail.contains(", subgroups"), "{detail}");
    check_on(&*backend, &[DType::F16], Scale::Tiny);
}

#[test]
fn tiny_cases_pass_with_every_tensor_split() {
    check_split(&[DType::F16], Scale::Tiny, &[4 << 10, 32 << 10, 256 << 10, 1 << 20]);
}

#[test]
#[ignore = "slow: run by ci/full"]
fn full_cases_pass() {
    check_on(&*open(|_| {}), EVERY_FORMAT, Scale::Full);
}

#[test]
#[ignore = "slow: run by ci/full"]
fn full_cases_pass_without_f16_or_subgroups() {
    check_on(&*open(bare), &[DType::F16], Scale::Full);
}
