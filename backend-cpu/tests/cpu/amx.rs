//! The AMX level on a processor that lacks it, over a model of its instructions.

use std::arch::x86_64::__cpuid_count;

use everyarch_backend_api::Backend;
use everyarch_backend_api::conformance::{Scale, failures};
use everyarch_backend_cpu::{Level, Options, open_with};

use crate::amx_model::{self, FAULTY, PRODUCTS};
use crate::results::compare_handovers;

fn open_modelled(threads: usize) -> Option<Box<dyn Backend>> {
    const AMX_TILE: u32 = 1 << 24;
    if !Level::Avx512Bf16.is_available() || __cpuid_count(7, 0).edx & AMX_TILE != 0 {
        eprintln!("skipped: the model needs a processor with AVX-512 BF16 and without AMX");
        return None;
    }
    amx_model::install();
    // SAFETY: the model is installed.
    Some(open_with(unsafe { Options::default().trapped_amx() }.threads(threads)).unwrap())
}

fn conforms(filter: &str) {
    let Some(backend) = open_modelled(2) else { return };
    assert_eq!(backend.info().detail, "AMX, 2 threads");
    let before = PRODUCTS.get();
    assert_eq!(failures(&*backend, Scale::Tiny, Some(filter)), [""; 0]);
    assert!(PRODUCTS.get() > before);
}

#[test]
fn modelled_amx_conforms_in_products() {
    conforms("linear/bf16");
    conforms("linear-int4/bf16");
}

#[test]
#[ignore = "slow: run by ci/full"]
fn modelled_amx_conforms_in_every_case_of_bf16() {
    conforms("/bf16/");
}

#[test]
#[ignore = "slow: run by ci/full"]
fn handing_over_tiles_changes_no_bit_on_modelled_amx() {
    compare_handovers(Level::Amx, open_modelled);
}

#[test]
fn amx_that_fails_the_self_test_gives_way_to_avx512() {
    FAULTY.set(true);
    let Some(backend) = open_modelled(1) else { return };
    assert_eq!(backend.info().detail, "AVX-512 VNNI, 1 thread");
    let before = PRODUCTS.get();
    assert_eq!(failures(&*backend, Scale::Tiny, Some("linear/bf16")), [""; 0]);
    assert_eq!(PRODUCTS.get(), before);
}
