//! Every kernel that ships runs in the conformance suite, on tiny shapes under the emulator.

use std::collections::BTreeSet;
use std::fs;

use serde_json::Value;

use crate::{Run, command};

fn names(kernels: &Value) -> impl Iterator<Item = String> {
    kernels.as_object().unwrap().keys().cloned()
}

/// The kernels that a passing run of some cases launched.
fn launched(cards: &[&str], settings: &[(&str, &str)], cases: &str) -> BTreeSet<String> {
    let folder = tempfile::tempdir().unwrap();
    let report = folder.path().join("report");
    let variables = [settings, &[("EVERYARCH_EMULATOR_REPORT", report.to_str().unwrap())]].concat();
    let check = command(&format!("check --json -tp {} {cases}", cards.len()), &[]);
    let outcome = Run::emulated(&cards.join(","), &variables, &check).json();
    assert_eq!((&outcome["ok"], &outcome["skipped"]), (&true.into(), &0.into()));

    let report: Value = serde_json::from_slice(&fs::read(report).unwrap()).unwrap();
    names(&report["kernels"])
        .filter(|name| !name.starts_with("nccl") && !name.starts_with("cublas"))
        .collect()
}

/// The kernels in a folder of images.
fn shipped(folder: &str) -> BTreeSet<String> {
    let files = fs::read_dir(format!("{}/../{folder}", env!("CARGO_MANIFEST_DIR"))).unwrap();
    let manifests: Vec<Value> = (files.map(|file| file.unwrap().path()))
        .filter(|file| file.extension().is_some_and(|end| end == "json"))
        .map(|file| serde_json::from_slice(&fs::read(file).unwrap()).unwrap())
        .collect();
    manifests.iter().flat_map(|manifest| names(&manifest["kernels"])).collect()
}

fn every_kernel_passes(card: &str, backend: &str) {
    let shipped = shipped(&format!("backend-{backend}/images")).into_iter();
    let mut ran = launched(&[card], &[], "--scale tiny");
    // The batch-invariant kernels for an int8 cache of the rarer heads, and the plain ones for the rarer experts.
    ran.extend(launched(&[card], &[], "--scale full --filter past-64-2q1kv,plain-b32-everything"));
    // NCCL brings the kernels that pack its messages. Without it, a decode step's sums can take two rounds.
    ran.extend(launched(&[card, card], &[("EVERYARCH_EMULATOR_NCCL", "1")], "--scale tiny"));
    ran.extend(launched(&[card, card], &[], "--scale full --filter no-custom-sharded"));
    // These run only where tuning picks them.
    for choice in ["tile_huge/1"].into_iter().chain((backend != "rocm").then_some("blas")) {
        let settings = [("EVERYARCH_LINEAR", choice), ("EVERYARCH_EMULATOR_CUBLAS", "1")];
        ran.extend(launched(&[card], &settings, "--scale tiny --filter gated-130x40"));
    }
    let separate = [("EVERYARCH_ATTENTION_MERGE", "separate")];
    ran.extend(launched(&[card], &separate, "--scale tiny --filter brief-2q1kv"));
    // `random_matrix` only makes the inputs that the tuner times kernels on, and `check` does not tune.
    let has_use = |name: &String| {
        !name.starts_with("random_matrix") && (backend != "rocm" || !name.starts_with("linear_finish"))
    };
    let shipped = shipped.filter(has_use).collect();
    assert_eq!(Vec::from_iter(ran.symmetric_difference(&shipped)), [""; 0], "shipped or run, but not both");
}

#[test]
#[ignore = "slow: run by ci/full"]
fn every_ampere_kernel_passes() {
    every_kernel_passes("a100", "cuda");
}

#[test]
fn every_kernel_that_only_hopper_has_passes() {
    // The self-test runs them all.
    let ran =
        launched(&["h100"], &[("EVERYARCH_LINEAR", "wgmma_large/1")], "--scale tiny --filter gated-130x40");
    let shipped = shipped("backend-cuda/images-sm_90a");
    assert!(!shipped.is_empty() && ran.is_superset(&shipped), "{ran:?}");
}

#[test]
fn every_turing_kernel_passes() {
    every_kernel_passes("2080ti", "sm75");
}

#[test]
#[ignore = "slow: run by ci/full"]
fn every_gfx90a_kernel_passes() {
    every_kernel_passes("mi210", "rocm");
}
