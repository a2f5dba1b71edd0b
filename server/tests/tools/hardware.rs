//! `ci/hardware`, and the bundle that carries it.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;

use crate::{BINARY, Run};

const SCRIPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../ci/hardware");

/// A folder for a run's results, and for the stand-in programs that it is given.
struct Machine(TempDir);

impl Machine {
    /// Its Python has no packages, whatever this host has installed.
    fn new() -> Self {
        let machine = Self(tempfile::tempdir().unwrap());
        machine.program("python", r#"exec python3 -S "$@""#);
        machine
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn program(&self, name: &str, body: &str) -> PathBuf {
        let path = self.path(name);
        fs::write(&path, format!("#!/bin/sh\n{body}\n")).unwrap();
        fs::set_permissions(&path, fs::Permissions::from_mode(0o755)).unwrap();
        path
    }

    /// The binary, but for commands that start with `word`, which run `body` first.
    fn binary_with(&self, word: &str, body: &str) -> PathBuf {
        self.program("everyarch", &format!("if [ \"$1\" = {word} ]; then {body}; fi\nexec '{BINARY}' \"$@\""))
    }

    fn command(&self, script: impl AsRef<Path>, line: &str) -> Command {
        let mut command = Command::new("env");
        for (name, file) in [("OUT", "results"), ("PYTHON", "python")] {
            command.arg(format!("{name}={}", self.path(file).display()));
        }
        command.arg(script.as_ref()).args(line.split(' '));
        command
    }

    fn run(&self, binary: impl AsRef<Path>, line: &str) -> Run {
        Run::of(self.command(SCRIPT, line).arg("--binary").arg(binary.as_ref()))
    }

    fn emulated(&self, cards: &str, variables: &[(&str, &str)], line: &str) -> Run {
        Run::emulated(cards, variables, self.command(SCRIPT, line).args(["--binary", BINARY]))
    }

    /// A file of the archive.
    fn log(&self, name: &str) -> String {
        let mut tar = Command::new("tar");
        Run::of(tar.arg("-xzOf").arg(self.path("results/logs.tar.gz")).arg(format!("logs/{name}")))
            .text()
            .into()
    }
}

fn row<'a>(run: &'a Run, step: &str) -> &'a str {
    let row = run.stdout().lines().find(|line| line.split(' ').next() == Some(step));
    row.unwrap_or_else(|| panic!("no {step} in {}{}", run.stdout(), run.stderr()))
}

#[track_caller]
fn assert_results(run: &Run, wanted: &[(&str, &str)]) {
    for &(step, result) in wanted {
        assert_eq!(row(run, step).split_whitespace().nth(1), Some(result), "{step} in {}", run.stdout());
    }
    let is_success = wanted.iter().all(|(_, result)| ["ok", "skipped"].contains(result));
    assert_eq!(run.0.status.code(), Some(i32::from(!is_success)), "{}", run.stdout());
}

#[test]
fn the_limits_of_each_part_add_up_to_less_than_ten_minutes() {
    let run = Run::of(Command::new(SCRIPT).arg("--list"));
    assert!(run.text().starts_with("first ") && run.text().lines().count() == 6, "{}", run.text());
    for line in run.text().lines() {
        let (part, steps) = line.split_once(" s: ").unwrap();
        let seconds = |word: &str| word.rsplit([' ', ':']).next().unwrap().parse::<u32>().unwrap();
        assert!((steps.split(' ').map(seconds).sum::<u32>()..590).contains(&seconds(part)), "{line}");
    }
}

#[test]
fn the_bundle_serves_a_checkpoint_on_a_card_with_no_package_and_says_what_it_skipped() {
    let machine = Machine::new();
    let bundle = machine.path("bundle.tar.gz");
    Run::of(
        Command::new(SCRIPT.replace("/ci/hardware", "/ci/bundle")).args(["--binary", BINARY]).arg(&bundle),
    )
    .text();
    Run::of(Command::new("tar").arg("-xzf").arg(bundle).current_dir(&machine.0)).text();
    let command =
        machine.command(machine.path("everyarch-hardware/hardware"), "--small --filter embed first");
    let run = Run::emulated("2080ti", &[], &command);
    assert_results(&run, &[("check-tiny", "ok"), ("serve", "ok"), ("transformers", "skipped")]);
    assert!(row(&run, "serve").contains("tuned sm75 kernels served float16 to plain HTTP"), "{}", run.text());
    assert!(row(&run, "transformers").contains("has no transformers"), "{}", run.text());
    assert!(row(&run, "bench-latency").contains("to the first token"), "{}", run.text());
    assert!(run.text().contains("these times are not the speed of any card"), "{}", run.text());
}

#[test]
fn plain_kernels_do_not_pass_for_tuned_ones() {
    let fault = [("EVERYARCH_EMULATOR_FAULT", "matrix:attention")];
    let run = Machine::new().emulated("t4", &fault, "--small --filter embed first");
    assert_results(&run, &[("serve", "FAILED"), ("bench-latency", "FAILED")]);
    assert!(row(&run, "serve").contains("plain kernels served"), "{}", run.stdout());
}

#[test]
fn parts_that_are_run_one_by_one_leave_one_summary_and_one_archive() {
    let machine = Machine::new();
    machine.run(BINARY, "--small --filter embed,one-row check").text();
    let run = machine.run(BINARY, "--small speed");
    let results =
        [("check", "ok"), ("ranks-one-card", "ok"), ("ranks-two-cards", "skipped"), ("pytorch", "skipped")];
    assert_results(&run, &results);
    assert!(
        run.text().contains("== first: not run") && run.text().contains("% of bandwidth"),
        "{}",
        run.text()
    );
    for (weights, form) in [("int8", "int8 g128"), ("int4", "q4_k")] {
        for bench in ["latency", "kernels"] {
            let report = machine.log(&format!("speed/bench-{bench}-{weights}.out"));
            assert!(
                report.contains(&format!(", {form} weights")) && report.contains("int8 KV cache"),
                "{report}"
            );
        }
    }
    assert!(machine.log("check/check.xml").contains("<testcase"));
    assert_eq!(fs::read_to_string(machine.path("results/summary.txt")).unwrap(), run.text());
    assert_eq!(fs::read_dir(machine.path("results")).unwrap().count(), 2);
}

#[test]
fn a_rehearsal_of_the_targets_takes_every_row_and_judges_none() {
    let run = Machine::new().run(BINARY, "--small --targets");
    assert!(run.text().contains("0 met, 0 missed, 23 not judged"), "{}", run.text());
    for work in [
        "decode, Qwen3-32B",
        "decode, Qwen3.5-27B",
        "decode, Qwen3.6-35B-A3B",
        "rows and 4 bits",
        "at 4 bits",
        "decode attention",
        "our own",
        "first answer, tuned",
    ] {
        assert!(run.text().contains(work), "{}", run.text());
    }
}

#[test]
fn a_failed_step_fails_the_run_but_does_not_stop_it() {
    let run = Machine::new().run(BINARY, "--small --filter convolution check speed");
    assert_results(&run, &[("check", "FAILED"), ("ranks-one-card", "skipped"), ("bench-kernels-int4", "ok")]);
}

#[test]
fn a_timeout_kills_even_a_child_that_ignores_the_order_to_stop() {
    let machine = Machine::new();
    let lock = machine.path("card");
    let hold = format!("(trap '' TERM; exec flock '{}' sleep 600) & sleep 600", lock.display());
    let run = machine.run(machine.binary_with("check", &hold), "--device cpu --limit 3 check");
    assert_results(&run, &[("check", "TIMEOUT"), ("ranks-one-card", "TIMEOUT")]);
    assert!(lock.exists());
    Run::of(Command::new("flock").args(["--wait", "60"]).arg(lock).arg("true")).text();
}

#[test]
fn a_machine_whose_gpu_is_gone_does_not_pass_on_its_cpu() {
    let run = Machine::new().run(BINARY, "--filter embed");
    assert_results(&run, &[("devices", "FAILED")]);
    assert!(row(&run, "devices").contains("no GPU is usable"), "{}", run.stdout());
}

#[test]
fn a_sanitizer_that_refuses_the_device_is_a_skip_and_one_that_finds_an_error_or_says_nothing_fails() {
    let machine = Machine::new();
    for (body, result, words) in [
        ("echo '========= ERROR SUMMARY: 0 errors'", "ok", "0 errors"),
        ("echo '========= Error: Device not supported.'; exit 1", "skipped", "Device not supported"),
        ("echo '========= ERROR SUMMARY: 2 errors'; exit 1", "FAILED", "2 errors"),
        ("true", "FAILED", "no verdict"),
    ] {
        let sanitizer = machine.program("sanitizer", body);
        let run = machine.emulated(
            "h100",
            &[("COMPUTE_SANITIZER", sanitizer.to_str().unwrap())],
            "--small sanitizers",
        );
        assert_results(&run, &[("memcheck", result), ("racecheck", result)]);
        assert!(row(&run, "memcheck").contains(words), "{}", run.stdout());
    }
}

#[test]
fn the_row_for_cublas_is_ok_only_if_cublas_ran() {
    let offered = [("EVERYARCH_EMULATOR_CUBLAS", "1")];
    for (variables, cases, result, words) in [
        (&offered[..], "linear/f16/full-33x67", "ok", "1 passed"),
        (&offered, "embed/f16/1-", "skipped", "no case ran cuBLAS"),
        (&[], "linear/f16/full-33x67", "skipped", "cuBLAS is not loaded"),
    ] {
        let run = Machine::new().emulated("t4", variables, &format!("--small --filter {cases} variants"));
        assert_results(&run, &[("check-cublas", result), ("check-sm75", "skipped")]);
        assert!(row(&run, "check-cublas").contains(words), "{}", run.text());
    }
}

#[test]
fn a_newer_nvidia_card_also_runs_turings_kernels_and_the_ptx() {
    let machine = Machine::new();
    let run = machine.emulated(
        "h100,h100",
        &[],
        "--small --filter linear/f16/full-33x67,f16/one-row check variants",
    );
    let steps = ["check", "ranks-one-card", "ranks-two-cards", "check-huge-tile", "check-sm75", "check-ptx"];
    assert_results(&run, &steps.map(|step| (step, "ok")));
    assert_results(&run, &[("check-wgmma-small", "ok"), ("check-wgmma-large", "ok")]);
    for (log, image) in [
        ("check/check", "sm_90 kernels"),
        ("variants/check-sm75", "sm_75 PTX"),
        ("variants/check-ptx", "sm_80 PTX"),
    ] {
        let summary = machine.log(&format!("{log}.out"));
        assert!(summary.contains(image), "{summary}");
    }
}
