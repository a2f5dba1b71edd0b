//! The emulator's times mean nothing, so where a test needs a winner it slows the others down.

use std::fs;

use everyarch_backend_api::{Settings, Weights};

use super::{PROMPT, assert_close, invariant, on};
use crate::rig::{self, FAULT};
use crate::trace::take_launches;

const SECONDS: &str = "EVERYARCH_TUNE_SECONDS";
const MERGE: &str = "EVERYARCH_ATTENTION_MERGE";
const PROMPT_KEY: &str = "linear float16 70x512x128 16-bit gated";

#[test]
fn the_fastest_variant_is_cached_and_serves_later_starts_untimed() {
    // A separate merge might win by chance, and add launches.
    on("a100", &[(FAULT, "slow:linear_tile_small,slow:linear_tile_medium"), (MERGE, "fused")], |host| {
        let wanted = host.start(Settings::default()).logits(PROMPT);
        let untimed = take_launches().unwrap().len();
        assert!(host.cache_files().is_empty());

        rig::set(SECONDS, "600");
        host.start(Settings::default());
        let winners = host.winners();
        assert_eq!(winners[PROMPT_KEY], "tile_large/1");
        assert!(winners.contains_key("attention 2q2kv64 float16 96 keys fused"), "{winners:?}");

        take_launches().unwrap();
        let mut model = host.start(Settings::default());
        assert_close(&model.logits(PROMPT), &wanted);
        assert!(model.has_run("tile_large"));
        assert_eq!(take_launches().unwrap().len(), untimed);
    });
}

#[test]
fn a_winner_does_not_serve_a_step_that_would_leave_its_tiles_half_empty() {
    on("a100", &[(FAULT, "slow:linear_tile_small"), (SECONDS, "600")], |host| {
        let (backend, programs) = (host.open(), host.programs(&rig::llama(2, 128, 512, 8)));
        let limits = rig::limits(256, 256, 16);
        let mut runner =
            backend.prepare(&programs[0], Weights::Random, &limits, Settings::default()).unwrap();
        let winner = host.winners()["linear float16 256x512x128 16-bit gated"].clone();
        assert!(winner.starts_with("tile_large") || winner.starts_with("tile_huge"), "{winner}");
        take_launches().unwrap();
        rig::step(&mut runner, &limits, 0, 129).unwrap();
        let mut tiled = Vec::from_iter(take_launches().unwrap().into_iter().map(|launch| launch.kernel));
        tiled.retain(|kernel| kernel.starts_with("linear_tile"));
        // Gate-and-up is a layer's third product.
        assert_eq!(tiled[2], "linear_tile_medium_f16");
    });
}

#[test]
fn a_damaged_cache_is_rebuilt_and_one_that_cannot_be_written_is_no_error() {
    on("2080ti", &[(SECONDS, "600")], |host| {
        host.start(invariant());
        let (file, keys) = (host.cache_files().remove(0), Vec::from_iter(host.winners().into_keys()));
        let sound = fs::read_to_string(&file).unwrap();
        for (damaged, is_reported) in [
            (sound[..sound.len() / 2].to_owned(), true),
            (sound.replace("\"version\": 1", "\"version\": 2"), true),
            // Too many parts for this K, and not those that the batch-invariant setting needs.
            (sound.replace("/1\"", "/8\""), false),
        ] {
            assert_ne!(damaged, sound);
            fs::write(&file, damaged).unwrap();
            host.take_log();
            host.start(invariant());
            assert_eq!(host.take_log().contains("will be rebuilt"), is_reported);
            assert!(
                host.winners().keys().eq(&keys)
                    && host.winners().values().all(|winner| winner.ends_with("/1"))
            );
        }

        // Nobody can make a folder under a file, not even root.
        rig::set("EVERYARCH_CACHE_DIR", &file);
        host.start(invariant()).logits(PROMPT);
        let log = host.take_log();
        assert!(log.contains("cannot be written") && !log.contains("WARN"), "{log}");
    });
}

#[test]
fn each_card_has_its_own_cache_and_a_start_that_runs_out_of_time_leaves_the_rest_to_the_next() {
    on("a100", &[(FAULT, "slow:attention_decode_h64"), (SECONDS, "2")], |host| {
        host.start(Settings::default());
        assert!(host.winners().keys().all(|key| key.starts_with("attention")), "{:?}", host.winners());
        rig::set(SECONDS, "600");
        host.start(Settings::default());
        assert!(host.winners().contains_key(PROMPT_KEY));

        rig::set("EVERYARCH_CUDA_IMAGE", "ptx");
        host.start(invariant());
        assert_eq!(host.cache_files().len(), 2);
    });
}

#[test]
fn tuning_changes_no_bit_in_the_batch_invariant_setting() {
    on("mi210", &[(FAULT, "slow:linear_tile_small,slow:linear_tile_medium")], |host| {
        let wanted = host.start(invariant()).logits(PROMPT);
        rig::set(SECONDS, "600");
        let mut model = host.start(invariant());
        assert_eq!([model.logits(PROMPT), model.logits(PROMPT / 2)], [wanted.clone(), wanted]);
        assert!(model.has_run("tile_large") && !model.has_run("stream"));
    });
}

#[test]
fn a_fast_variant_that_is_wrong_does_not_win() {
    // The self-test does not run the largest tile, which needs more than 128 rows to compete.
    on(
        "a100",
        &[(FAULT, "matrix:tile_huge,slow:tile_small,slow:tile_medium,slow:tile_large"), (SECONDS, "600")],
        |host| {
            let (backend, programs) = (host.open(), host.programs(&rig::llama(2, 128, 512, 8)));
            backend.prepare(&programs[0], Weights::Random, &rig::limits(130, 16, 1), invariant()).unwrap();
            assert!(host.take_log().contains("tile_huge/1 will not serve the product 130x512x128"));
            assert!(host.winners().values().all(|winner| !winner.contains("huge")), "{:?}", host.winners());
        },
    );
}

#[test]
fn every_variant_passes_the_conformance_cases_that_it_can_serve() {
    on("t4", &[], |host| {
        for (choice, filter) in [
            ("stream_narrow/7", "full-3x40,from-wide-16x"),
            ("stream_wide/5", "full-3x40,gated-2x19"),
            ("stream_tall/8", "full-3x40,gated-20x24"),
            ("tile_small/3", "full-3x40,gated-130x40"),
            ("tile_short/auto", "full-3x40,gated-130x40"),
            ("tile_medium/3", "full-3x40,gated-130x40,linear/f16/invariant-gated"),
            ("tile_large/6", "full-3x40,gated-20x24"),
            ("tile_huge/2", "full-3x40,gated-130x40,linear/f16/invariant-gated"),
        ] {
            rig::set("EVERYARCH_LINEAR", choice);
            let (kernels, (name, _)) = (host.pass(filter), choice.split_once('/').unwrap());
            assert!(kernels.len() >= 6 && kernels.iter().all(|kernel| kernel.contains(name)), "{kernels:?}");
        }
    });
}

#[test]
fn a_separate_merge_wins_where_the_fused_one_is_slow() {
    on("mi210", &[(FAULT, "slow:attention_decode_h64"), (SECONDS, "600")], |host| {
        host.start(Settings::default());
        let winners = host.winners();
        assert!(winners["attention 2q2kv64 float16 96 keys"].ends_with(" separate"), "{winners:?}");
    });
}

#[test]
fn a_separate_merge_passes_the_conformance_cases_that_split_a_context() {
    on("t4", &[(MERGE, "separate")], |host| {
        let kernels = host.pass("attention/f16/long-3q1kv64,attention-int8/f16/window-66-replayed");
        for name in ["attention_merge_h64_f16", "attention_merge_h64_int8_f16"] {
            assert!(kernels.iter().any(|kernel| kernel == name), "{kernels:?}");
        }
    });
}

#[test]
fn a_misspelt_setting_is_refused_with_the_choices() {
    on("a100", &[], |_| {
        for (name, value, words) in
            [(SECONDS, "-1", "seconds from 0"), ("EVERYARCH_LINEAR", "tile_large/9", "tile_huge")]
        {
            rig::set(name, value);
            let error = rig::open(rig::card("a100").unwrap(), 1).err().unwrap().to_string();
            assert!(error.contains(name) && error.contains(words), "{error}");
            rig::set(name, "");
        }
    });
}
