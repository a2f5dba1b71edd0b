//! Hopper's own products as competitors. Where a test needs them to win, it slows the other tiles down.

use everyarch_backend_api::{Settings, Weights};

use super::{Host, PROMPT, assert_close, invariant, on};
use crate::rig::{self, FAULT};

const LINEAR: &str = "EVERYARCH_LINEAR";
const FORCED: (&str, &str) = (LINEAR, "wgmma_large/1");
const SECONDS: &str = "EVERYARCH_TUNE_SECONDS";
const SWITCH: &str = "EVERYARCH_WGMMA";
const KEY: &str = "linear float16 70x512x128 16-bit gated with wgmma";

#[test]
fn wgmma_serves_only_once_it_has_won_and_then_from_the_cache() {
    on("h100", &[(FAULT, "slow:linear_tile")], |host| {
        let mut untuned = host.start(Settings::default());
        let wanted = untuned.logits(PROMPT);
        assert!(!untuned.has_run("wgmma"));
        drop(untuned);

        // Too short for any contest but that of the favourites, which is not cached.
        for seconds in ["0.000001", "600", "0"] {
            rig::set(SECONDS, seconds);
            let mut model = host.start(Settings::default());
            assert_close(&model.logits(PROMPT), &wanted);
            assert!(model.has_run("wgmma"), "{seconds}");
        }
        assert!(host.winners()[KEY].starts_with("wgmma"));

        rig::set(SWITCH, "off");
        let mut model = host.start(Settings::default());
        assert_close(&model.logits(PROMPT), &wanted);
        assert!(!model.has_run("wgmma") && !host.take_log().contains("WARN"));
    });
}

#[test]
fn both_tiles_pass_the_conformance_cases_whole_and_split() {
    on("h100", &[], |host| {
        for choice in ["wgmma_small/1", "wgmma_small/8", "wgmma_large/1", "wgmma_large/3"] {
            rig::set(LINEAR, choice);
            let kernels =
                host.pass("linear/f16/bias,linear/bf16/gated,linear/f16/from-wide,linear/f16/model");
            let (name, _) = choice.split_once('/').unwrap();
            assert!(kernels.len() >= 12 && kernels.iter().all(|kernel| kernel.contains(name)), "{kernels:?}");
        }
    });
}

#[test]
fn the_batch_invariant_setting_does_without_wgmma() {
    on("h100", &[FORCED], |host| {
        let mut model = host.start(invariant());
        model.logits(PROMPT);
        assert!(!model.has_run("wgmma"));
    });
}

/// Even when it is forced, a failed self-test leaves a model with the bits that the other kernels give.
fn assert_serves_without(host: &Host, words: &str) {
    let mut model = host.start(Settings::default());
    let (logits, log) = (model.logits(PROMPT), host.take_log());
    assert!(model.has_run("linear_tile") && !model.has_run("wgmma") && !model.has_run("plain"));
    assert!(log.contains("the wgmma kernels failed their self-test") && log.contains(words), "{log}");
    drop(model);
    rig::set(LINEAR, "");
    rig::set(SWITCH, "off");
    assert_eq!(host.start(Settings::default()).logits(PROMPT), logits);
}

#[test]
fn a_model_serves_without_wgmma_if_its_image_does_not_load() {
    on("h100", &[FORCED, (FAULT, "image:wgmma")], |host| assert_serves_without(host, "cuModuleLoadData"));
}

#[test]
fn a_model_serves_without_wgmma_if_one_of_its_kernels_is_wrong() {
    on("h100", &[FORCED, (FAULT, "matrix:wgmma_large")], |host| assert_serves_without(host, "mismatch"));
}

#[test]
fn a_copy_that_never_arrives_gives_nans_and_no_hang() {
    on("h100", &[FORCED, (FAULT, "copy:lost")], |host| assert_serves_without(host, "NaN"));
}

fn refusal(host: &Host) -> String {
    let (backend, programs) = (host.open(), host.programs(&rig::llama(1, 128, 512, 8)));
    let limits = rig::limits(PROMPT, 16, 1);
    backend.prepare(&programs[0], Weights::Random, &limits, Settings::default()).err().unwrap().to_string()
}

#[test]
fn a_self_test_that_kills_the_context_says_how_to_start_without_it() {
    on("h100", &[(FAULT, "launch:1")], |host| {
        let error = refusal(host);
        assert!(error.contains("EVERYARCH_WGMMA=off"), "{error}");
    });
}

#[test]
fn forcing_wgmma_on_another_card_is_refused() {
    on("5090", &[FORCED], |host| assert!(refusal(host).contains("has no wgmma kernels")));
}
