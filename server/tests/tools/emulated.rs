//! The choice of a device, and what becomes of a faulty one, through the vendors' drivers.

use serde_json::Value;

use crate::{Run, command, model};

const FAULT: &str = "EVERYARCH_EMULATOR_FAULT";
const ONE_CASE: &str = "check --scale tiny --filter embed/f16/1- --json";

fn run(cards: &str, variables: &[(&str, &str)], line: &str) -> Run {
    Run::emulated(cards, variables, &command(line, &[]))
}

/// Generates a few tokens through the engine, on the device that `auto` takes.
fn generate(card: &str, fault: &str) -> Run {
    generate_with(card, fault, "auto", "")
}

/// The same with a format of the cache, and more flags, each after a space.
fn generate_with(card: &str, fault: &str, cache: &str, flags: &str) -> Run {
    let line = format!(
        "bench latency --input-len 3 --output-len 3 --batch-size 1 --num-iters 1 --num-iters-warmup 0 \
         --max-num-seqs 1 --load-format dummy --json --kv-cache-dtype {cache}{flags} --model"
    );
    Run::emulated(card, &[(FAULT, fault)], &command(&line, &[model().path()]))
}

#[track_caller]
fn assert_holds(text: &Value, words: &str) {
    assert!(text.as_str().is_some_and(|text| text.contains(words)), "{text} lacks {words:?}");
}

#[test]
fn auto_takes_each_cards_own_backend() {
    for (card, backend, image) in [
        ("a100", "cuda", "sm_80 kernels"),
        ("l20", "cuda", "sm_80 kernels"),
        ("h100", "cuda", "sm_90 kernels"),
        ("5090", "cuda", "sm_80 PTX"),
        ("2080ti", "sm75", "sm_75 kernels"),
        ("t4", "sm75", "sm_75 kernels"),
        ("mi210", "rocm", "gfx90a"),
    ] {
        let device = &run(card, &[], ONE_CASE).json()["device"];
        assert_eq!(device["backend"], backend, "{card}");
        assert_holds(&device["detail"], image);
    }
}

#[test]
fn a_mixed_host_lists_every_card_and_why_it_is_passed_over() {
    let listing = run("p100,2080ti,a100,mi50,mi210", &[], "devices --json").json();
    let devices = listing["devices"].as_array().unwrap();
    let flags: Vec<_> = devices.iter().map(|device| &device["device"]).collect();
    assert_eq!(flags, ["cuda:0", "sm75:1", "cuda:2", "rocm:0", "rocm:1", "cpu"]);
    assert_eq!(listing["auto"], "cuda:2");
    for (position, usable, reason, help) in [
        (0, false, "sm_60", "--device wgpu"),
        (1, true, "cuda:2 has more memory", "--device sm75:1"),
        (3, false, "gfx906", "--device wgpu"),
        (4, true, "cuda:2 has more memory", "--device rocm:1"),
    ] {
        assert_eq!(devices[position]["usable"], usable);
        assert_holds(&devices[position]["reason"], reason);
        assert_holds(&devices[position]["help"], help);
    }
}

#[test]
fn each_card_of_a_mixed_host_can_be_named() {
    for (device, backend, name) in [
        ("cuda", "cuda", "A100"),
        ("sm75", "sm75", "2080 Ti"),
        ("sm75:1", "sm75", "A100"),
        ("rocm", "rocm", "MI210"),
    ] {
        let report = run("2080ti,a100,mi50,mi210", &[], &format!("{ONE_CASE} --device {device}")).json();
        assert_eq!(report["device"]["backend"], backend);
        assert_holds(&report["device"]["name"], name);
    }
    run("2080ti,a100", &[], "check --device cuda:0").assert_refused("use --device sm75:0");
    run("2080ti,a100", &[], "check --device cuda:2").assert_refused("sm75:0 (NVIDIA GeForce RTX 2080 Ti");
}

#[test]
fn visible_devices_choose_by_number_or_by_uuid() {
    for (cards, variable, list, name) in [
        ("2080ti,a100", "CUDA_VISIBLE_DEVICES", "1", "A100"),
        ("2080ti,a100", "CUDA_VISIBLE_DEVICES", "GPU-e1e1,0", "A100"),
        ("2080ti,a100", "CUDA_VISIBLE_DEVICES", "GPU-e1e1e1e1-e1e1-e1e1-e1e1-e1e1e1e1e1e1", "A100"),
        ("2080ti,a100", "CUDA_VISIBLE_DEVICES", "MIG-e1e1e1e1-e1e1-e1e1-e1e1-e1e1e1e1e1e1", "A100"),
        ("mi50,mi210", "HIP_VISIBLE_DEVICES", "1", "MI210"),
        ("mi50,mi210", "ROCR_VISIBLE_DEVICES", "GPU-e1e1e1e1e1e1e1e1", "MI210"),
    ] {
        let run = run(cards, &[(variable, list)], ONE_CASE);
        assert_holds(&run.json()["device"]["name"], name);
        assert!(!run.stderr().contains("skipping"), "{}", run.stderr());
    }
    let hidden = run("a100", &[("CUDA_VISIBLE_DEVICES", "")], ONE_CASE);
    assert_eq!(hidden.json()["device"]["backend"], "cpu");
}

#[test]
fn an_unusable_card_is_a_warning_for_auto_and_an_error_when_named() {
    for (card, device, variables, reason) in [
        ("a100", "cuda", &[(FAULT, "driver:11040")][..], "too old"),
        ("a100", "cuda", &[(FAULT, "init:803")], "reboot"),
        ("a100", "cuda", &[("CUDA_VISIBLE_DEVICES", "7")], "names no NVIDIA card"),
        ("p100", "cuda", &[], "sm_60"),
        ("mi50", "rocm", &[], "gfx906"),
    ] {
        let auto = run(card, variables, ONE_CASE);
        assert_eq!(auto.json()["device"]["backend"], "cpu");
        for words in ["skipping", reason, "help: "] {
            assert!(auto.stderr().contains(words), "{}", auto.stderr());
        }
        run(card, variables, &format!("{ONE_CASE} --device {device}")).assert_refused(reason);
    }
}

#[test]
fn a_driver_that_refuses_pinned_memory_still_serves() {
    let report = generate("2080ti", "no-pinned").json();
    assert_eq!((&report["output_tokens"], &report["kernel_form"]), (&3.into(), &"tuned".into()));
    assert_eq!(report["device"]["backend"], "sm75");
}

#[test]
fn a_wrong_tuned_kernel_gives_way_to_its_plain_form_loudly() {
    for (card, fault, op) in [("a100", "matrix:linear", "Linear"), ("t4", "matrix:attention", "Attention")] {
        let run = generate(card, fault);
        assert_eq!((&run.json()["output_tokens"], &run.json()["kernel_form"]), (&3.into(), &"plain".into()));
        assert_eq!(run.stderr().matches("SELF-TEST FAILED").count(), 1, "{}", run.stderr());
        assert!(run.stderr().contains(&format!("the tuned {op} kernel disagrees")), "{}", run.stderr());
    }
}

#[test]
fn the_self_test_catches_a_fault_in_each_tuned_kernel_that_a_model_uses() {
    let catches = |kernel: String, cache, flags| {
        let run = generate_with("2080ti", &format!("matrix:{kernel}_f16"), cache, flags);
        assert_eq!(run.json()["kernel_form"], "plain", "{kernel}");
    };
    for (layout, flags) in [("", ""), ("_int8", " -q int8"), ("_q4", " -q int4"), ("_w8a8", " -q w8a8")] {
        for variant in [
            "stream_narrow",
            "stream_wide",
            "stream_tall",
            "tile_small",
            "tile_short",
            "tile_medium",
            "tile_large",
        ] {
            catches(format!("linear_{variant}{layout}"), "auto", flags);
        }
    }
    for (layout, cache) in [("", "auto"), ("_int8", "int8")] {
        for phase in ["decode", "prefill"] {
            catches(format!("attention_{phase}_h64{layout}"), cache, "");
        }
    }
    let unused = generate("2080ti", "matrix:_int8,matrix:_int4,matrix:_q4,matrix:_h128");
    assert_eq!(unused.json()["kernel_form"], "tuned");
}

#[test]
fn ranks_take_cards_of_one_model_and_too_few_cards_is_an_error() {
    let line = "check -tp 2 --scale tiny --filter all-reduce/f16/one-row --json";
    let mixed = run("a100,2080ti,l20,l20", &[], line);
    assert_holds(&mixed.json()["device"]["name"], "L20");
    assert!(mixed.stderr().contains("using cuda:2,3 for 2 ranks"), "{}", mixed.stderr());
    assert_eq!(run("mi210", &[], &format!("{line} --device rocm:0,0")).json()["passed"], 1);
    run("a100", &[], line).assert_refused("-tp 2 needs 2 cards of one backend, but --device auto has 1");
    run("p100,p100", &[], line).assert_refused("is unusable");
    run("2080ti,a100", &[], line).assert_refused("--device sm75:0,1");
    assert_eq!(run("2080ti,a100", &[], &format!("{line} --device sm75:0,1")).json()["passed"], 1);
}

#[test]
fn check_fails_a_card_whose_tuned_kernel_is_wrong_in_every_report() {
    let folder = tempfile::tempdir().unwrap();
    let junit = folder.path().join("check.xml");
    let check =
        command("check --scale tiny --filter embed/f16/1-,linear/f16/full-3x --json --junit", &[&junit]);
    let run = Run::emulated("a100", &[(FAULT, "matrix:linear")], &check);
    assert_eq!(run.0.status.code(), Some(1), "{}", run.stderr());
    let report: Value = serde_json::from_str(run.stdout()).unwrap();
    assert_eq!(
        (&report["ok"], &report["passed"], &report["mismatches"]),
        (&false.into(), &1.into(), &1.into())
    );
    assert!(std::fs::read_to_string(junit).unwrap().contains(r#"failures="1""#));
}
