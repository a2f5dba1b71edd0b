//! cuBLAS as a competitor. The stand-in is native code, so it beats any emulated kernel unless it is slowed.

use std::ops::Range;

use everyarch_backend_api::conformance::{Scale, cases};
use everyarch_backend_api::ops::Epilogue;
use everyarch_backend_api::sampling::noise;
use everyarch_backend_api::{
    Activation, DType, Precision, Probe, ProgramBuilder, Result, Rows, Settings, WeightId, WeightReader,
    Weights,
};

use super::{Host, PROMPT, assert_close, invariant, on};
use crate::rig::{self, FAULT};

const OFFERED: (&str, &str) = ("EVERYARCH_EMULATOR_CUBLAS", "1");
const FORCED: (&str, &str) = ("EVERYARCH_LINEAR", "blas");
const SECONDS: &str = "EVERYARCH_TUNE_SECONDS";
const TITLE: &str = "cuBLAS 12.2.5";
const KEY: &str = "linear float16 70x512x128 16-bit gated with cuBLAS 12.2.5";

/// Tunes a model, which must then give the logits that it gave untuned. Says whether cuBLAS served it.
fn serves_after_tuning(host: &Host) -> bool {
    let wanted = host.start(Settings::default()).logits(PROMPT);
    rig::set(SECONDS, "600");
    let mut model = host.start(Settings::default());
    assert_close(&model.logits(PROMPT), &wanted);
    model.has_run(TITLE)
}

fn assert_passed_over(fault: &str, words: &str) {
    on("l20", &[OFFERED, (FAULT, fault)], |host| {
        assert!(!serves_after_tuning(host));
        let log = host.take_log();
        assert!(log.contains("WARN") && log.contains(TITLE) && log.contains(words), "{log}");
    });
}

#[test]
fn it_serves_the_large_products_that_it_wins_but_never_the_batch_invariant_setting() {
    on("a100", &[OFFERED, (FAULT, "slow:linear_tile")], |host| {
        assert!(serves_after_tuning(host));
        let winners = host.winners();
        assert_eq!(winners[KEY], "blas");
        assert!(winners.iter().all(|(key, winner)| (winner == "blas") == key.contains(TITLE)), "{winners:?}");

        rig::set(SECONDS, "0");
        let served = |settings| {
            let mut model = host.start(settings);
            model.logits(PROMPT);
            model.has_run(TITLE)
        };
        assert!(served(Settings::default()));
        rig::set("EVERYARCH_LINEAR", "blas");
        assert!(!served(invariant()));
    });
}

#[test]
fn it_serves_each_of_two_ranks() {
    on("a100,a100", &[OFFERED], |host| {
        let wanted = host.start(Settings::default()).logits(PROMPT);
        rig::set("EVERYARCH_LINEAR", "blas");
        let mut model = host.start(Settings::default());
        assert_close(&model.logits(PROMPT), &wanted);
        assert!(model.has_run(TITLE));
    });
}

#[test]
fn it_passes_the_conformance_cases_with_every_epilogue() {
    on("a100", &[OFFERED, FORCED], |host| {
        for case in ["bias-35x24", "gated-130x40", "full-33x67", "from-wide-128x70", "beyond-f16-40"] {
            let kernels = host.pass(&format!("linear/f16/{case},linear/bf16/{case}"));
            assert_eq!(kernels, [TITLE; 2], "{case}");
        }
    });
}

/// `count` values between -1 and 1.
fn scatter(seed: usize, count: usize) -> Vec<f32> {
    (0..count as u32).map(|at| noise([seed as u32, 0], at) as i32 as f32 / i32::MAX as f32).collect()
}

struct Scattered;

impl WeightReader for Scattered {
    fn read(&self, weight: WeightId, _: Range<usize>, dtype: DType, out: &mut [u8]) -> Result<()> {
        dtype.encode(&scatter(weight.index(), out.len() / dtype.size()), out);
        Ok(())
    }
}

#[test]
fn its_sums_are_finished_as_our_kernels_finish_theirs() {
    const ROWS: usize = 40;
    on("a100", &[OFFERED], |host| {
        let p = ProgramBuilder::new(DType::F16);
        let input = p.input(Rows::Tokens, 48, Precision::Model);
        let outs = [
            Epilogue { scale: 0.7, ..Epilogue::NONE },
            Epilogue { activation: Activation::SoftCap(3.0), ..Epilogue::NONE },
            Epilogue { bias: Some(p.bias(24)), scale: 0.7, ..Epilogue::gated(Activation::Gelu) },
        ]
        .map(|epilogue| p.linear_with(input, p.matrix(24, 48), epilogue, Precision::Full));
        let (program, limits) = (p.finish().unwrap(), rig::limits(ROWS, ROWS, 1));
        let [ours, theirs] = ["", "blas"].map(|choice| {
            rig::set("EVERYARCH_LINEAR", choice);
            let mut runner = host
                .open()
                .prepare(&program, Weights::Stored(&Scattered), &limits, Settings::default())
                .unwrap();
            Probe(&mut runner).write(input, &scatter(9, ROWS * 48)).unwrap();
            rig::step(&mut runner, &limits, 0, ROWS).unwrap();
            assert!(runner.kernels().iter().all(|used| (used.kernel == TITLE) == (choice == "blas")));
            outs.map(|out| Probe(&mut runner).read(out, ROWS).unwrap()).concat()
        });
        assert_close(&theirs, &ours);
    });
}

#[test]
fn a_wrong_result_cannot_win() {
    assert_passed_over("matrix:cublas", "disagrees");
}

#[test]
fn a_library_that_does_not_start_is_passed_over() {
    assert_passed_over("cublas:init", "cublasCreate");
}

#[test]
fn a_refused_product_is_left_to_our_kernels() {
    assert_passed_over("cublas:refuse", "not supported");
}

#[test]
fn a_library_that_cannot_be_captured_is_passed_over() {
    assert_passed_over("cublas:no-capture", "failed to launch");
}

#[test]
fn a_named_file_that_is_no_library_is_a_warning() {
    on("a100", &[("EVERYARCH_CUBLAS", "/dev/null")], |host| {
        let mut model = host.start(Settings::default());
        model.logits(PROMPT);
        assert!(!model.has_run(TITLE) && host.take_log().contains("did not load"));
    });
}

#[test]
fn asking_for_it_where_it_is_not_loaded_fails_the_case() {
    on("a100", &[FORCED], |host| assert_product_fails(host, "cuBLAS is not loaded"));
}

#[test]
fn asking_for_it_where_it_does_not_start_fails_the_case() {
    on("a100", &[OFFERED, FORCED, (FAULT, "cublas:init")], |host| assert_product_fails(host, "Plain"));
}

fn assert_product_fails(host: &Host, words: &str) {
    let case = cases(&[DType::F16], Scale::Tiny).into_iter().find(|case| case.matches("full-33x67")).unwrap();
    let outcome = case.run(&*host.open(), Settings::default());
    assert!(outcome.is_failure() && outcome.to_string().contains(words), "{outcome}");
}

#[test]
fn the_one_that_pip_installed_is_found() {
    on("a100", &[FORCED], |host| {
        host.install_wheel("nvidia/cublas/lib/libcublas.so.12");
        rig::set("EVERYARCH_CUBLAS", "");
        assert_eq!(host.pass("linear/f16/full-33x67"), [TITLE]);
    });
}

#[test]
fn it_is_tried_for_prompts_even_after_the_time_has_run_out() {
    on("a100", &[OFFERED, (FAULT, "slow:linear_tile"), (SECONDS, "0.000001")], |host| {
        let mut model = host.start(Settings::default());
        model.logits(PROMPT);
        assert!(model.has_run(TITLE));
        assert!(host.cache_files().is_empty(), "a contest of two was kept as if all had run");
    });
}

/// It loses, so the first rank closes its session just as the second starts to time its own kernels.
#[test]
fn its_session_is_not_closed_during_the_capture_of_another_rank_on_the_card() {
    on("a100,a100", &[OFFERED, (FAULT, "slow:cublasDestroy,cublas:refuse"), (SECONDS, "600")], |host| {
        // With a cache, the second rank would have nothing left to time.
        rig::set("EVERYARCH_CACHE_DIR", "/dev/null");
        let backend = everyarch_backend_cuda::open_ranks(&[0, 0]).unwrap();
        assert!(
            host.start_on(&*backend, Settings::default())
                .logits(PROMPT)
                .iter()
                .all(|logit| logit.is_finite())
        );
    });
}
