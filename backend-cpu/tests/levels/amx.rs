//! The AMX level on a processor that lacks it, over a model of its instructions.

use std::arch::x86_64::__cpuid_count;

use everyarch_backend_api::Backend;
use everyarch_backend_api::conformance::{Scale, failures};
use everyarch_backend_cpu::{Level, Options, open_with};
use libtest_mimic::Trial;

use crate::amx_model::{self, FAULTY, PRODUCTS};
use crate::results::compare_handovers;

pub(crate) fn trials() -> [Trial; 4] {
    const AMX_TILE: u32 = 1 << 24;
    let lacking = (!Level::Avx512Bf16.is_available() || __cpuid_count(7, 0).edx & AMX_TILE != 0)
        .then(|| "the model needs a processor with AVX-512 BF16 and without AMX".to_owned());
    let trial = |name, test: fn()| crate::trial(format!("modelled_amx::{name}"), lacking.clone(), test);
    [
        trial("conforms_in_products", || ["linear/bf16", "linear-int4/bf16"].into_iter().for_each(conforms)),
        trial("gives_way_to_avx512_if_it_fails_the_self_test", gives_way),
        // These are slow, so ci/full runs them.
        trial("conforms_in_every_case_of_bf16", || conforms("/bf16/")).with_ignored_flag(true),
        trial("handing_over_tiles_changes_no_bit", || compare_handovers(Level::Amx, open_modelled))
            .with_ignored_flag(true),
    ]
}

fn open_modelled(threads: usize) -> Box<dyn Backend> {
    amx_model::install();
    // SAFETY: the model is installed.
    open_with(unsafe { Options::default().trapped_amx() }.threads(threads)).unwrap()
}

fn conforms(filter: &str) {
    let backend = open_modelled(2);
    assert_eq!(backend.info().detail, "AMX, 2 threads");
    let before = PRODUCTS.get();
    assert_eq!(failures(&*backend, Scale::Tiny, Some(filter)), [""; 0]);
    assert!(PRODUCTS.get() > before);
}

fn gives_way() {
    FAULTY.set(true);
    let backend = open_modelled(1);
    // This thread goes on to other tests.
    FAULTY.set(false);
    assert_eq!(backend.info().detail, "AVX-512 VNNI, 1 thread");
    let before = PRODUCTS.get();
    assert_eq!(failures(&*backend, Scale::Tiny, Some("linear/bf16")), [""; 0]);
    assert_eq!(PRODUCTS.get(), before);
}
