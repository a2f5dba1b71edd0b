//! Each level of the CPU backend. Rust's own harness would count a test that this processor cannot run as a pass,
//! so here each says what it needs, and is reported as ignored where that is lacking.

#[cfg(all(target_arch = "x86_64", target_os = "linux"))]
mod amx;
#[cfg(all(target_arch = "x86_64", target_os = "linux"))]
mod amx_model;
mod integers;
#[path = "../layer/mod.rs"]
mod layer;
mod results;
mod two_caches;

use everyarch_backend_api::conformance::{Scale, failures};
use everyarch_backend_api::{Backend, DType};
use everyarch_backend_cpu::{Level, Options, open_with};
use libtest_mimic::{Arguments, Completion, Trial};

use self::layer::{ENCODINGS, compressed_model};

/// A test that runs only if nothing is `lacking`.
fn trial(name: String, lacking: Option<String>, test: impl FnOnce() + Send + 'static) -> Trial {
    Trial::ignorable_test(name, move || {
        if let Some(reason) = lacking {
            return Ok(Completion::ignored_with(reason));
        }
        test();
        Ok(Completion::Completed)
    })
}

fn at_level(level: Level, name: &str, test: impl FnOnce(Level) + Send + 'static) -> Trial {
    let lacking = (!level.is_available()).then(|| format!("this processor has no {level}"));
    trial(format!("{}::{name}", format!("{level:?}").to_lowercase()), lacking, move || test(level))
}

fn open(level: Level, threads: usize) -> Box<dyn Backend> {
    let backend = open_with(Options::default().level(level).threads(threads)).unwrap();
    // AMX gives way to another level if it fails its self-test.
    assert!(backend.info().detail.starts_with(&format!("{level},")), "{}", backend.info().detail);
    backend
}

fn conforms(level: Level, scale: Scale, filter: Option<&str>) {
    // An odd number of threads, so that no work divides evenly.
    assert_eq!(failures(&*open(level, 3), scale, filter), [""; 0]);
}

fn has_both_peaks(level: Level) {
    let backend = open(level, 1);
    for (dtype, encoding) in
        [(DType::BF16, 0), (DType::BF16, 1), (DType::F16, 1), (DType::F16, 6), (DType::F32, 0)]
    {
        let peaks = backend.peaks_for(&compressed_model(dtype, ENCODINGS[encoding])).unwrap();
        // A loop that the compiler had removed would seem faster than any core.
        let is_a_rate = |rate: f64| rate > 0.0 && rate < 2e13;
        assert!(is_a_rate(peaks.bandwidth) && peaks.arithmetic.is_some_and(is_a_rate), "{peaks:?}");
    }
}

fn main() {
    use Level::{Amx, Avx2, Avx512, Avx512Bf16, Avx512Vnni, Portable};
    let mut trials = vec![at_level(Avx512Vnni, "conforms_where_it_differs_from_avx512", |level| {
        conforms(level, Scale::Tiny, Some("linear-int,linear-q,linear-nvfp4"));
    })];
    for level in [Amx, Avx512Bf16, Avx2, Avx512, Portable] {
        // Between them, the first three have both kinds of product and both shapes of tile. ci/full runs the rest.
        let is_slow = matches!(level, Avx512 | Portable);
        let full = at_level(level, "conforms_in_every_variant", |level| conforms(level, Scale::Full, None));
        trials.push(full.with_ignored_flag(is_slow));
        trials
            .extend(is_slow.then(|| at_level(level, "conforms", |level| conforms(level, Scale::Tiny, None))));
    }
    for &level in Level::ALL {
        trials.extend([
            at_level(level, "has_both_peaks_for_every_kind_of_product", has_both_peaks),
            at_level(level, "neither_threads_nor_chunks_change_a_bit", results::compare_threads_and_chunks),
            at_level(level, "cuts_change_no_bit_with_two_caches_and_a_second_reader", |level| {
                two_caches::compare_cuts(&*open(level, 3))
            }),
            at_level(level, "the_largest_sums_of_a_segment_do_not_overflow", integers::check_largest_sums),
            at_level(
                level,
                "an_activation_that_is_not_finite_spoils_its_own_row_alone",
                integers::check_not_finite,
            ),
        ]);
    }
    trials.extend([Amx, Avx512Bf16].map(|level| {
        at_level(level, "handing_over_tiles_changes_no_bit", |level| {
            results::compare_handovers(level, |threads| open(level, threads));
        })
    }));
    trials.extend(
        [Avx512Bf16, Avx512Vnni, Avx512]
            .map(|level| at_level(level, "gives_the_bits_of_avx2", results::compare_with_avx2)),
    );
    #[cfg(all(target_arch = "x86_64", target_os = "linux"))]
    trials.extend(amx::trials());
    libtest_mimic::run(&Arguments::from_args(), trials).exit()
}
