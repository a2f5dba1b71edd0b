mod config_file;
mod launch_lines;
mod overrides;

use std::io::Read;
use std::net::TcpListener;
use std::process::{Command, Stdio};

use serde_json::json;

use crate::scripted_model::ScriptedModel;
use crate::server::{COMPLETIONS, Server, everyarch};

/// The words of a command line, in which `MODEL` stands for the model's folder.
fn words(model: &ScriptedModel, line: &str) -> Vec<String> {
    line.split_whitespace().map(|word| word.replace("MODEL", model.path())).collect()
}

fn start(model: ScriptedModel, line: &str) -> Server {
    let mut command = everyarch(&[]);
    command.args(words(&model, line));
    Server::run(model, command)
}

/// How much of a prompt comes from the prefix cache the second time.
fn cached_tokens(server: &Server) -> u64 {
    let request = json!({"prompt": "x".repeat(100), "max_tokens": 1});
    server.post(COMPLETIONS, request.clone());
    server.post(COMPLETIONS, request)["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap()
}

/// Checks that `serve` ends with one error that has each of `words`, and gives its log.
fn fails(flags: &[&str], words: &[&str]) -> String {
    let mut command = everyarch(&[&["serve", "--port", "0", "--device", "cpu"], flags].concat());
    let mut process = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    // Only a server that has started prints anything here, and it would never end.
    if process.stdout.take().unwrap().read(&mut [0]).unwrap() > 0 {
        process.kill().unwrap();
    }
    let output = process.wait_with_output().unwrap();
    let stderr = String::from_utf8(output.stderr).unwrap();
    assert!(matches!(output.status.code(), Some(1 | 2)), "{flags:?}: {stderr}");
    assert_eq!(stderr.lines().filter(|line| line.starts_with("error: ")).count(), 1, "{flags:?}: {stderr}");
    assert!(
        words.iter().all(|word| stderr.contains(word)) && !stderr.contains("panicked"),
        "{flags:?}: {stderr}"
    );
    stderr
}

#[test]
fn flags_are_taken_in_vllms_and_sglangs_spellings() {
    let spellings = [
        "--model MODEL --max_model_len=1K --max-num-seqs 9 --max-num-seqs 3 --max-total-tokens 2048 --dtype half \
         --max-num-batch-tokens=64 --gpu-memory-utilization 0.5 --enforce-eager --served_model_name=a_b",
        "--model-path MODEL --context-length 1024 --max-running-requests 3 --max_total_tokens 2K --dtype float16 \
         --max-prefill-tokens 64 --chunked-prefill-size -1 --max-num-batched-tokens 32k --mem-fraction-static .5 \
         --disable-cuda-graph --load-format safetensors --served-model-name a_b --host localhost",
    ];
    for flags in spellings {
        let server = start(ScriptedModel::new(), &format!("serve {flags}"));
        let info = server.get("/server_info");
        let limits = ["max_model_len", "max_num_seqs", "max_total_tokens", "max_num_batched_tokens"];
        assert_eq!(limits.map(|limit| &info[limit]), [1024, 3, 2048, 64]);
        assert_eq!([&info["dtype"], &info["served_model_name"]], ["float16", "a_b"]);
        assert_eq!(server.complete(json!({"prompt": "x"}))["text"], "yz");
    }
}

#[test]
fn the_engines_own_options_are_set_by_our_flags_or_by_sglangs() {
    let keys = ["itl_target_ms", "max_queued_requests", "step_timeout_s", "deterministic"];
    for flags in [
        "--itl-target 250 --max-queued-requests 7 --step-timeout 90 --deterministic",
        "--itl_target=250 --max-queued-requests=7 --watchdog-timeout 90 --enable-deterministic-inference",
    ] {
        let info = start(ScriptedModel::new(), &format!("MODEL {flags}")).get("/server_info");
        assert_eq!(json!(keys.map(|key| &info[key])), json!([250.0, 7, 90.0, true]));
    }
}

#[test]
fn prefix_cache_is_on_unless_the_last_flag_about_it_turns_it_off() {
    let cases = [
        ("", true),
        ("--no-enable-prefix-caching", false),
        ("--disable-radix-cache", false),
        ("--enable-prefix-caching=false", false),
        ("--enable-chunked-prefill True --enable-prefix-caching False", false),
        ("--no-enable-prefix-caching --enable_prefix_caching", true),
    ];
    for (flags, cached) in cases {
        assert_eq!(
            cached_tokens(&start(ScriptedModel::new(), &format!("MODEL {flags}"))) > 0,
            cached,
            "{flags}"
        );
    }
}

#[test]
fn help_is_grouped_and_gives_each_flag_one_line() {
    let help =
        String::from_utf8(everyarch(&["serve", "--enable-lora", "--help"]).output().unwrap().stdout).unwrap();
    assert!(["Model:", "Memory:", "Scheduling:", "HTTP:"].iter().all(|group| help.contains(group)), "{help}");
    assert!(help.lines().count() <= 70 && help.lines().all(|line| line.len() <= 160), "{help}");
}

#[test]
fn bash_completes_flags() {
    let script = r#"source <("$0" completions bash); COMP_WORDS=(everyarch serve --itl); COMP_CWORD=2
                    _everyarch everyarch --itl serve; echo "${COMPREPLY[*]}""#;
    let output = Command::new("bash").args(["-c", script, env!("CARGO_BIN_EXE_everyarch")]).output().unwrap();
    assert_eq!(String::from_utf8(output.stdout).unwrap(), "--itl-target\n");
}

#[test]
fn server_info_names_the_ranks_and_the_formats() {
    let keys = ["tensor_parallel_size", "quantization", "kv_cache_dtype", "collectives"];
    let usual = Server::start(&["--dtype", "float16", "--kv-cache-dtype", "float16"]).get("/server_info");
    assert_eq!(json!(keys.map(|key| &usual[key])), json!([1, null, "float16", null]));

    let model = ScriptedModel::new();
    let config = json!({
        "model_type": "llama", "vocab_size": 263, "hidden_size": 128, "intermediate_size": 128,
        "num_hidden_layers": 1, "num_attention_heads": 2,
    });
    model.write("config.json", config.to_string());
    let mut command = everyarch(&["serve", model.path()]);
    command.args(
        "--load-format dummy -tp 2 -q int4 --kv-cache-dtype int8 --disable-custom-all-reduce".split(' '),
    );
    let info = Server::run(model, command).get("/server_info");
    assert_eq!(json!(keys.map(|key| &info[key])[..3]), json!([2, "q4_k", "int8"]));
    assert!(info["collectives"].is_string());
}

#[test]
fn fp8_flags_give_int8_and_say_so_once() {
    let server = Server::start(&["--quantization", "fp8", "--kv-cache-dtype", "fp8_e5m2"]);
    let info = server.get("/server_info");
    assert_eq!(json!([info["quantization"], info["kv_cache_dtype"]]), json!(["int8 g128", "int8"]));
    for line in ["fp8 rounds the weights to int8", "fp8 keeps the KV cache in int8"] {
        assert_eq!(server.log().matches(line).count(), 1, "{line}");
    }
}

#[test]
fn seed_flag_makes_unseeded_requests_repeatable() {
    let request = json!({"prompt": "a", "temperature": 3, "ignore_eos": true});
    let drawn = |seed| Server::start(&["--seed", seed]).post(COMPLETIONS, request.clone())["choices"].take();
    let first = drawn("1");
    assert_eq!(first, drawn("1"));
    assert_ne!(first, drawn("2"));
}

#[test]
fn context_beyond_the_models_own_needs_the_variable_that_the_refusal_names() {
    let model = ScriptedModel::new();
    fails(&[model.path(), "--max-model-len", "140k"], &["131072", "VLLM_ALLOW_LONG_MAX_MODEL_LEN=1"]);
    let mut command = everyarch(&["serve", model.path(), "--max-model-len", "140k"]);
    command.env("VLLM_ALLOW_LONG_MAX_MODEL_LEN", "1");
    assert_eq!(Server::run(model, command).get("/server_info")["max_model_len"], 140_000);
}

#[test]
fn bad_flag_is_named() {
    let model = ScriptedModel::new();
    let cases: [(&[&str], &[&str]); 20] = [
        (&["--kv-cache-dtype", "float16"], &["runs in bfloat16", "--dtype float16"]),
        (&["--itl-target", "-5"], &["--itl-target", "milliseconds"]),
        (&["--step-timeout", "inf"], &["--step-timeout", "seconds"]),
        (&["--max-queued-requests", "0"], &["--max-queued-requests", "whole number"]),
        (&["--max-model-len", "0"], &["--max-model-len", "32k"]),
        (&["--max-num-seqs", "many"], &["--max-num-seqs", "whole number"]),
        (&["--gpu-memory-utilization", "90"], &["--gpu-memory-utilization", "at most 1"]),
        (&["--dtype", "fp8"], &["--dtype", "bfloat16"]),
        (&["--quantization", "bitsandbytes"], &["--quantization", "int4", "compressed-tensors"]),
        (&["--quantization", "modelopt_fp4"], &["--quantization is modelopt", "not quantised", "help:"]),
        (&["--quantization", "gptq_marlin"], &["--quantization is gptq", "not quantised", "help:"]),
        (&["--kv-cache-dtype", "fp4"], &["--kv-cache-dtype", "int8"]),
        (&["-tp", "0"], &["--tensor-parallel-size", "from 1 to"]),
        (&["-tp=2"], &["-tp 2 cannot split", "help:"]),
        (&["--tp_size", "3"], &["-tp 3 cannot split", "help:"]),
        (&["--device", "tpu"], &["--device", "cuda"]),
        (&["--max-model-length", "9"], &["--max-model-len'"]),
        (&["--model", "another"], &["--model", "cannot be used with"]),
        (&["--chat-template", "absent.jinja"], &["absent.jinja", "help:"]),
        (&["--max-model-len", "4096", "--max-total-tokens", "128"], &["4096", "128", "help:"]),
    ];
    for (flags, words) in cases {
        fails(&[&[model.path()], flags].concat(), words);
    }
    fails(&["--served-model-name", "name", model.path()], &["no model was given", "help:"]);
}

#[test]
fn taken_port_fails_before_the_model_is_looked_for() {
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = taken.local_addr().unwrap().port().to_string();
    fails(&["./no/such/model", "--port", &port], &[&port, "help:", "--port"]);
}

#[test]
fn missing_or_damaged_file_is_named() {
    fails(&["./no/such/model"], &["./no/such/model", "help:"]);
    for file in ["config.json", "tokenizer.json", "model.safetensors"] {
        let model = ScriptedModel::new();
        model.remove(file);
        fails(&[model.path()], &[file, "help:"]);
    }
    let files = ["config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"];
    for file in files.into_iter().chain(["chat_template.jinja", "model.safetensors"]) {
        let model = ScriptedModel::new();
        model.write(file, "{% cut short");
        fails(&[model.path()], &[file, "help:"]);
    }
}
