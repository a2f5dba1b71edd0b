//! The layouts and kernels of the levels that multiply bf16 in pairs, on any processor: portable code stands in for
//! AVX-512, and a model for AMX. `tests/levels` runs the real instructions, where the processor has them.

#[cfg(all(target_arch = "x86_64", target_os = "linux"))]
#[path = "../tests/levels/amx_model.rs"]
mod amx_model;
#[path = "../tests/levels/two_caches.rs"]
mod two_caches;

use everyarch_backend_api::Backend;
use everyarch_backend_api::conformance::{Scale, failures};

use crate::backend::boxed;
use crate::format::PairedBf16;
use crate::simd::Portable;
use crate::weights::quantised::{in_floats, in_integers};
use crate::{Level, Options};

fn with_pairs() -> Box<dyn Backend> {
    let (options, floats) = (Options::default().level(Level::Avx512Bf16).threads(2), in_floats(Portable));
    boxed::<PairedBf16<false>, _, _>(
        options,
        Portable,
        Portable,
        [floats, in_integers::<true>(Portable, Portable)],
    )
}

fn check(backend: &dyn Backend, scale: Scale) {
    assert_eq!(failures(backend, scale, Some("/bf16/")), [""; 0]);
    two_caches::compare_cuts(backend);
}

#[test]
fn pairs_of_bf16_conform_and_cuts_change_no_bit() {
    check(&*with_pairs(), Scale::Tiny);
}

#[test]
#[ignore = "slow: run by ci/full"]
fn pairs_of_bf16_conform_in_every_variant() {
    check(&*with_pairs(), Scale::Full);
}

#[test]
#[ignore = "slow: run by ci/full"]
#[cfg(all(target_arch = "x86_64", target_os = "linux"))]
fn amx_conforms_in_every_variant_and_cuts_change_no_bit() {
    use crate::simd::Amx;
    use crate::weights::quantised::on_amx;

    // Where the processor has the instructions, this asks to use them, and the model is never called.
    let is_modelled = Amx::detect().is_none();
    amx_model::install();
    let (options, floats) = (Options::default().level(Level::Amx).threads(1), in_floats(Portable));
    let multipliers = [floats.clone(), on_amx(Portable, floats)];
    check(&*boxed::<PairedBf16<true>, _, _>(options, Portable, Portable, multipliers), Scale::Full);
    assert_eq!(amx_model::PRODUCTS.get() > 0, is_modelled);
}
