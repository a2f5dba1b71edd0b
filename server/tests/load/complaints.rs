//! The complaints of the a100-pair, 2080ti and l20 workloads, at a small scale. Each effect is made many times
//! larger than a busy host's noise.

use std::process::Command;

use serde_json::json;

use crate::run::{Run, compare, load};
use crate::scripted_model::ScriptedModel;
use crate::server::{Server, everyarch, list, text};

/// The scripted model's tokenizer, with another shape for dummy weights.
fn model(layers: usize, hidden: usize) -> ScriptedModel {
    let model = ScriptedModel::new();
    let config = json!({
        "architectures": ["LlamaForCausalLM"], "model_type": "llama", "num_hidden_layers": layers,
        "hidden_size": hidden, "intermediate_size": 2 * hidden, "num_attention_heads": hidden / 64,
        "vocab_size": 260, "max_position_embeddings": 4096,
    });
    model.write("config.json", config.to_string());
    model
}

fn serve(flags: &str) -> Server {
    let model = model(4, 512);
    let mut command = everyarch(&["serve", model.path(), "--load-format", "dummy"]);
    // With more threads, a large host would end a run before the server had named its limit.
    command.args(flags.split(' ')).env("EVERYARCH_CPU_THREADS", "1");
    Server::run(model, command)
}

#[test]
fn a100_pair_a_prompt_that_freezes_the_other_stream_is_blamed_and_a_cached_rerun_is_flagged() {
    // As the user's server did, it reads a whole prompt in one step.
    let server = serve("--itl-target 600000 --max-num-batched-tokens 2048 --max-total-tokens 32768");
    let line = "--workload a100-pair --random-input-len 1500 --num-prompts 6";
    let first = load(&server.url(""), line);
    first.warns("stalls", "one request's prefill froze the others' streams");
    assert_eq!(first.warning("prefix_cache"), None);

    let again = load(&server.url(""), line);
    again.warns("prefix_cache", "The prefix cache served 99% of the prompt tokens");
    compare(&first.result_file(), &again.result_file(), &[]).says(&["WARNING, new: The prefix cache served"]);
}

#[test]
fn a_2080ti_that_cannot_keep_up_loses_no_request_and_the_wait_is_put_down_to_its_pool() {
    let server = serve("--max-total-tokens 256");
    let line = "--workload 2080ti --input-len 60 --output-len 60 --num-prompts 64 --request-rate 400";
    let run = load(&server.url(""), line);
    run.says(&["Successful requests: 64 Failed requests: 0", "int8 would fit"]);
    run.warns("queue", "The queue grew throughout, so latency reflects the run's length");
    assert_eq!(run.result()["limit"]["kind"], "kv_capacity");
}

#[test]
fn a_2080ti_that_drops_requests_has_them_counted_at_the_top() {
    let server = serve("--max-total-tokens 256 --max-queued-requests 4");
    let run = load(&server.url(""), "--input-len 60 --output-len 60 --num-prompts 40");
    let result = run.result();
    assert!(run.stdout.starts_with(&format!("FAILED: {} of 40", result["failed"])), "{}", run.stdout);
    assert!(text(&result["failures"][0]["cause"]).starts_with("HTTP 429"), "{result}");
    assert_eq!(result["total_output_tokens"], 60 * result["completed"].as_u64().unwrap());
}

#[test]
fn l20_a_slowdown_after_an_upgrade_is_traced_to_its_op_and_its_collective() {
    let model = model(1, 128);
    let latency = |name: &str, fault: &str| {
        let line = "bench latency --device cuda -tp 2 --load-format dummy --max-total-tokens 32 --max-num-seqs 1 \
                    --input-len 2 --output-len 2 --batch-size 1 --num-iters 7 --num-iters-warmup 0 --json";
        let mut command = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../ci/emulate"));
        command.args(["l20,l20", "--", env!("CARGO_BIN_EXE_everyarch")]).args(line.split_whitespace());
        command.args(["--model", model.path()]).env_remove("CUDA_VISIBLE_DEVICES");
        model.write(name, &Run::of(command.env("EVERYARCH_EMULATOR_FAULT", fault)).exits(0).stdout)
    };
    // The new driver has taken peer access away, and sums through the host are slow.
    let (old, new) = (latency("old.json", ""), latency("new.json", "no-peer,slow:all_reduce"));

    let run = compare(old.as_ref(), new.as_ref(), &[]);
    run.exits(3).says(&[
        "REGRESSION",
        "time per output token",
        "collectives: peer memory -> pinned host memory",
    ]);
    let comparison = compare(old.as_ref(), new.as_ref(), &["--json"]).json();
    let decode = list(&comparison["steps"]).iter().find(|step| text(&step["name"]).starts_with("decode"));
    assert_eq!(decode.unwrap()["ops"][0]["name"], "AllReduce", "{}", run.stdout);
}
