//! `bench compare`. The files in `data/` are real results in format version 1, which must stay readable.

use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use crate::mock::MockServer;
use crate::run::{Run, compare};
use crate::server::{each, list};

const SERVE: &str = "serve-v1.json";
const LATENCY: &str = "latency-v1.json";
const KERNELS: &str = "kernels-v1.json";

fn saved(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/load/data").join(name)
}

fn against_bytes(name: &str, contents: impl AsRef<[u8]>, flags: &[&str]) -> Run {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, contents).unwrap();
    compare(&saved(name), file.path(), flags)
}

/// Compares a saved result with a changed copy.
fn against(name: &str, flags: &[&str], change: impl FnOnce(&mut Value)) -> Run {
    let mut result = serde_json::from_slice(&std::fs::read(saved(name)).unwrap()).unwrap();
    change(&mut result);
    against_bytes(name, result.to_string(), flags)
}

/// Changes each time, given its place.
fn adjust(times: &mut Value, change: impl Fn(usize, f64) -> f64) {
    *times = list(times).iter().enumerate().map(|(at, time)| change(at, time.as_f64().unwrap())).collect();
}

#[test]
fn results_of_version_1_are_read_even_as_powershell_saves_them() {
    for name in [SERVE, LATENCY] {
        let text = format!("\u{feff}{}", std::fs::read_to_string(saved(name)).unwrap().replace('\n', "\r\n"));
        let utf16: Vec<_> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
        let run = against_bytes(name, utf16, &[]);
        run.exits(0).says(&["No regression", "time per output token (ms)", "+0.0%", "No setting differs"]);
    }
}

#[test]
fn a_result_of_version_1_is_compared_op_by_op_with_a_new_one() {
    let folder = tempfile::tempdir().unwrap();
    let config = json!({
        "architectures": ["LlamaForCausalLM"], "model_type": "llama", "torch_dtype": "bfloat16", "vocab_size": 256,
        "num_hidden_layers": 2, "hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 2,
    });
    std::fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    let line = "bench kernels . --load-format dummy --device cpu --batch-sizes 2 --kv-len 16 --prompt-lens 48 --num-iters 3 --json";
    let mut command = std::process::Command::new(env!("CARGO_BIN_EXE_everyarch"));
    let new = command.args(line.split(' ')).current_dir(&folder).output().unwrap().stdout;
    let comparison = against_bytes(KERNELS, &new, &["--json"]).json();
    let names = json!(["decode, batch 2, 16 cached", "prefill, 48 tokens"]);
    assert_eq!(each(list(&comparison["steps"]), "/name"), names);
    let [old, new] = [std::fs::read(saved(KERNELS)).unwrap(), new].map(|text| {
        let result: Value = serde_json::from_slice(&text).unwrap();
        let ops = list(&result["steps"]).iter().map(|step| list(&step["ops"]));
        ops.flat_map(|ops| ["/name", "/calls", "/bytes", "/operations"].map(|key| each(ops, key)))
            .collect::<Vec<_>>()
    });
    assert_eq!(old, new);
}

#[test]
fn a_slower_op_is_named_beside_whatever_else_differs() {
    let upgrade = |result: &mut Value| {
        adjust(&mut result["tpots_ms"], |_, ms| 2.0 * ms);
        let steps = result["steps"].as_array_mut().unwrap();
        let decode = steps.iter_mut().find(|step| step["kind"] == "decode").unwrap();
        let delay = decode["total"]["microseconds"].as_f64().unwrap();
        adjust(&mut decode["total"]["samples"], |_, time| time + delay);
        let attention = decode["ops"].as_array_mut().unwrap().iter_mut().find(|op| op["name"] == "Attention");
        adjust(&mut attention.unwrap()["samples"], |_, time| time + delay);
        result["kernels"][0] = "attention_plain".into();
        (result["everyarch"], result["kernel_form"]) = ("9.9.9".into(), "plain".into());
    };
    against(LATENCY, &[], upgrade).exits(3).says(&[
        "REGRESSION: time per output token.",
        "+100.0%",
        "% of the change Attention:",
        "everyarch: 0.1.0 -> 9.9.9",
        "kernel_form: tuned -> plain",
        "kernels: attention_avx512bf16_bfloat16 -> attention_plain",
    ]);
    let comparison = against(LATENCY, &["--json"], upgrade).exits(3).json();
    let blamed: Value =
        list(&comparison["steps"]).iter().map(|step| each(list(&step["ops"]), "/name")).collect();
    assert_eq!(blamed, json!([[], ["Attention"]]));
}

#[test]
fn a_change_must_pass_both_the_noise_and_the_threshold() {
    let scaled = |flags: &[&str], factor: fn(usize) -> f64| {
        against(SERVE, flags, |result| adjust(&mut result["stretches"]["ttft_ms"], |at, ms| ms * factor(at)))
    };
    scaled(&[], |_| 1.08).exits(3).says(&["REGRESSION: time to first token.", "+8.0%"]);
    scaled(&["--threshold", "10%"], |_| 1.08).exits(0).says(&["may be under the threshold"]);
    scaled(&[], |at| [0.6, 1.8][at % 2]).exits(0).says(&["could hide a change of 5%: raise --num-prompts"]);
    scaled(&[], |_| 0.5).exits(0).says(&["No regression. Better: time to first token."]);
}

#[test]
fn lower_throughput_and_new_failures_are_regressions() {
    let slower =
        |result: &mut Value| adjust(&mut result["stretches"]["ms_per_output_token"], |_, ms| 2.0 * ms);
    against(SERVE, &[], slower).exits(3).says(&["REGRESSION: output tokens a second.", "-50.0%"]);
    against(SERVE, &[], |result| result["failed"] = 1.into())
        .exits(3)
        .says(&["REGRESSION: failed requests."]);
}

#[test]
fn the_throughput_that_is_compared_is_the_one_that_was_reported() {
    let run = MockServer::sound().load("--num-prompts 25 --max-concurrency 2");
    let comparison = compare(&run.result_file(), &run.result_file(), &["--json"]).exits(0).json();
    let ratio = comparison["measures"][0]["new"].as_f64().unwrap()
        / run.result()["output_throughput"].as_f64().unwrap();
    assert!((ratio - 1.0).abs() < 1e-9, "{comparison}");
}

#[test]
fn results_that_cannot_be_compared_are_refused_with_the_reason() {
    compare(&saved(SERVE), &saved(LATENCY), &[]).is_refused(&["bench serve and bench latency"]);
    compare(&saved(SERVE), &saved("missing.json"), &[]).is_refused(&["cannot read", "missing.json"]);
    against_bytes(SERVE, "{\"version\": 1", &[]).is_refused(&["is not one JSON value"]);
    for (field, value, words) in [
        ("version", json!(2), "format version 2, but this everyarch reads up to 1"),
        ("version", json!(null), "has no format version"),
        ("benchmark", json!(null), "does not say which benchmark"),
        ("input_len", json!(7), "different loads (input_len: 128 -> 7)"),
        ("latencies_ms", json!([1, "fast"]), "is damaged: latencies_ms[1]"),
        ("latencies_ms", json!([1, -1]), "is negative"),
    ] {
        against(LATENCY, &[], |result| result[field] = value).is_refused(&[words]);
    }
}
