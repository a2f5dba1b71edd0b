//! Launch lines of vLLM and SGLang, with only their first words changed.

use std::fs;
use std::process::Command;

use safetensors::SafeTensors;
use safetensors::tensor::TensorView;
use serde_json::{Value, json};

use super::{fails, start, words};
use crate::scripted_model::ScriptedModel;
use crate::server::{Server, everyarch, text};

/// The scripted model, with a layer that eight ranks can share. It still adds nothing.
fn eight_headed() -> ScriptedModel {
    let model = ScriptedModel::new();
    let read = |name| fs::read(format!("{}/{name}", model.path())).unwrap();
    let mut config: Value = serde_json::from_slice(&read("config.json")).unwrap();
    for (key, size) in [("num_attention_heads", 8), ("num_key_value_heads", 8), ("intermediate_size", 512)] {
        config[key] = size.into();
    }
    let (file, zeros) = (read("model.safetensors"), vec![0; 512 * 512 * 2]);
    let mut tensors = SafeTensors::deserialize(&file).unwrap().tensors();
    for (_, tensor) in tensors.iter_mut().filter(|(name, _)| name.contains("_proj")) {
        *tensor = TensorView::new(tensor.dtype(), vec![512, 512], &zeros).unwrap();
    }
    model.write("model.safetensors", safetensors::serialize(tensors, None).unwrap());
    model.write("config.json", config.to_string());
    model
}

/// What a user typed, with `MODEL` for the model.
struct Line {
    words: &'static str,
    /// The user's cards, as the emulator names them.
    cards: &'static str,
    /// What `/server_info` must then say.
    settings: &'static [(&'static str, f64)],
    needless: &'static [&'static str],
}

const LINES: [Line; 4] = [
    Line {
        words: "--model MODEL --tensor-parallel-size 8 --max-model-len 8192 --trust-remote-code \
                --disable-custom-all-reduce --enable-prefix-caching --tokenizer-mode slow --enforce-eager \
                --gpu-memory-utilization 0.9 --port 8861",
        cards: "l20,l20,l20,l20,l20,l20,l20,l20",
        settings: &[("tensor_parallel_size", 8.0), ("max_model_len", 8192.0)],
        needless: &["--trust-remote-code", "--tokenizer-mode"],
    },
    Line {
        words: "MODEL --max-model-len=16384 --max-num-batch-tokens=2048 --max-num-seqs=128 -tp 2 \
                --disable-log-requests",
        cards: "a100,a100",
        settings: &[("tensor_parallel_size", 2.0), ("max_model_len", 16384.0), ("max_num_seqs", 128.0)],
        needless: &["--disable-log-requests"],
    },
    Line {
        words: "--model-path MODEL --enable-torch-compile --disable-radix-cache --schedule-conservativeness 0.3",
        cards: "a100",
        settings: &[("tensor_parallel_size", 1.0)],
        needless: &["--enable-torch-compile", "--schedule-conservativeness"],
    },
    Line {
        words: "--model-path MODEL --tensor-parallel-size 2 --context-length 4096 --max-prefill-tokens 32768 \
                --mem-fraction-static 0.80",
        cards: "2080ti-22g,2080ti-22g",
        settings: &[
            ("tensor_parallel_size", 2.0),
            ("max_model_len", 4096.0),
            ("gpu_memory_utilization", 0.8),
        ],
        needless: &[],
    },
];

impl Line {
    fn assert_is_served_by(&self, server: &Server) {
        let (info, log) = (server.get("/server_info"), server.log());
        assert!(
            self.settings.iter().all(|&(key, value)| info[key].as_f64() == Some(value)),
            "{}: {info}",
            self.words
        );
        assert_eq!(server.complete(json!({"prompt": "x"}))["text"], "yz", "{}", self.words);
        assert_eq!(log.matches(" is not needed: ").count(), self.needless.len(), "{log}");
        assert!(self.needless.iter().all(|flag| log.contains(flag)), "{log}");
    }
}

#[test]
fn lines_that_users_of_other_servers_typed_start_a_server_on_the_cpu() {
    for line in LINES {
        line.assert_is_served_by(&start(eight_headed(), line.words));
    }
}

#[test]
#[ignore = "slow: up to eight emulated cards warm up at full size"]
fn lines_that_users_of_other_servers_typed_start_a_server_on_their_cards() {
    for line in LINES {
        let model = eight_headed();
        let mut command = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../ci/emulate"));
        command.env_remove("CUDA_VISIBLE_DEVICES").env_remove("VLLM_API_KEY");
        command.args([line.cards, "--", env!("CARGO_BIN_EXE_everyarch")]).args(words(&model, line.words));
        let mut server = Server::run_on_any_device(model, command);
        assert!(text(&server.get("/server_info")["device"]).contains("(emulated)"));
        line.assert_is_served_by(&server);
        server.signal("TERM");
        assert!(server.exit_status().success(), "{}", server.log());
    }
}

#[test]
fn each_common_flag_that_is_not_needed_gets_one_line_in_the_log() {
    let flags = "--trust-remote-code --tokenizer-mode auto --enable-torch-compile --disable-log-requests \
                 --schedule-conservativeness 1 --enable-chunked-prefill --swap-space 4 --block-size 32 \
                 --distributed-executor-backend mp --page-size 1 --enable-metrics --attention-backend fa3 \
                 --enable-p2p-check --disable-log-stats --uvicorn-log-level warning \
                 --pipeline-parallel-size 1 --pp-size 1 --data-parallel-size 1 --dp 1";
    let log = start(ScriptedModel::new(), &format!("MODEL {flags}")).log();
    for flag in flags.split(' ').filter_map(|word| word.strip_prefix("--")) {
        assert_eq!(log.matches(&format!("-{flag} is not needed: ")).count(), 1, "{flag}: {log}");
    }
}

#[test]
fn a_flag_may_be_cut_short_while_it_starts_only_one() {
    let server = start(ScriptedModel::new(), "--context-len 512 --mem-frac=0.5 --trust-remote MODEL");
    let info = server.get("/server_info");
    assert_eq!(json!([info["max_model_len"], info["gpu_memory_utilization"]]), json!([512, 0.5]));
    fails(&["--max-num", "3"], &["--max-num is not a flag"]);
    fails(&["--enable-lor"], &["--enable-lora is not supported"]);
}

#[test]
fn a_flag_that_is_not_needed_takes_its_values_and_leaves_the_model() {
    let line = "--swap_space 4 -O3 -pp 1 --data-parallel-size=1 --no-enable-lora --no-enable-chunked-prefill \
                -cc.mode 3 --cuda-graph-bs 1 2 4 MODEL --trust-remote-code";
    let server = start(ScriptedModel::new(), line);
    assert_eq!(server.get("/v1/models")["data"][0]["id"], server.model.path());
    assert_eq!(server.log().matches(" is not needed: ").count(), 9);
}

#[test]
fn every_flag_that_cannot_be_used_is_reported_at_once() {
    let flags = "./absent --enable-lora --lora-modules a=b c=d -pp 2 --quantization hqq --kv-cache-dtype=fp4 \
                 --ssl-keyfile key.pem --max-model-length 9 --trust-remote-code --block-size";
    let said = [
        "8 flags cannot be used",
        "--enable-lora is not supported: merge",
        "--lora-modules",
        "-pp can only be 1",
        "give int8, int4",
        "give auto, int8 or fp8",
        "--ssl-keyfile",
        "the nearest is '--max-model-len'",
        "--block-size needs a value",
    ];
    fails(&flags.split(' ').collect::<Vec<_>>(), &said);
}

#[test]
fn a_refusal_does_not_repeat_a_secret() {
    let output = everyarch(&["--hf-token", "hf_secret", "--admin-api-key=secret"]).output().unwrap();
    let stderr = String::from_utf8(output.stderr).unwrap();
    assert!(stderr.contains("HF_TOKEN") && !stderr.contains("secret"), "{stderr}");
}

#[test]
fn a_mistyped_command_is_not_taken_for_a_model() {
    let stderr = String::from_utf8(everyarch(&["srve"]).output().unwrap().stderr).unwrap();
    assert!(stderr.contains("unrecognized subcommand") && stderr.contains("'serve'"), "{stderr}");
}

#[test]
fn a_switch_takes_no_value_and_a_count_only_its_own() {
    for flags in
        ["--speculative-disable-mqa-scorer", "--speculative-adaptive", "-pp 1", "--tokenizer-mode hf"]
    {
        let server = start(ScriptedModel::new(), &format!("serve {flags} MODEL"));
        assert_eq!(server.get("/v1/models")["data"][0]["id"], server.model.path());
    }
    fails(&["--speculative-unheard-of", "./absent"], &["--speculative-unheard-of is not a flag"]);
}

#[test]
fn a_flag_that_mostly_tunes_speed_is_refused_with_a_value_that_changes_answers() {
    for (flag, value) in [
        ("--tokenizer-mode", "mistral"),
        ("--guided-decoding-backend", "xgrammar:disable-any-whitespace"),
        ("--speculative-accept-threshold-acc", "0.5"),
        ("--speculative-config", r#"{"method": "ngram", "rejection_sample_method": "fly"}"#),
        ("-ac.use_non_causal", "true"),
    ] {
        fails(&["./absent", flag, value], &[flag]);
    }
}
