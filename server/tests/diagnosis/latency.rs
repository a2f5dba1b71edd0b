use crate::{ModelFolder, assert_near, assert_says, find, number};

const MI210_FLAGS: &str =
    "--input-len 512 --output-len 32 --batch-size 1 --n 1 --num-iters 2 --dtype bfloat16";

/// Its user timed 512 tokens in and 32 out in a context of 512, and got 79 ms for a run that needs 292.
#[test]
fn the_mi210_complaint_is_refused_with_a_fix_that_makes_every_token() {
    let model = ModelFolder::new(128, 4096);
    let run = format!("bench latency --model . --load-format dummy {MI210_FLAGS}");
    let diagnosis = ["make 544", "the context is 512", "or use --max-model-len 544\n"];
    model.assert_refused(&format!("{run} --max-model-len 512"), &diagnosis);
    model.assert_refused("bench latency --workload mi210 --max-model-len 512", &diagnosis);
    assert_eq!(model.json(&format!("{run} --max-model-len 544"))["output_tokens"], 2 * 32);
    // What follows the last layer's attention runs only on the prompt's last token.
    let skipped = 511.0 * 2.0 * 4096.0 * (4096.0 + 3.0 * 11_008.0) / 181e9;
    assert_near(&model.json("plan --workload mi210")["latency_floor_ms"], 292.0 - skipped, 0.002);
}

#[test]
fn the_fix_suits_what_set_the_context() {
    let (model, run) = (ModelFolder::small(), "bench latency . --load-format dummy --output-len 32");
    model.assert_refused(&format!("{run} --input-len 512"), &["544 with VLLM_ALLOW_LONG_MAX_MODEL_LEN=1"]);
    model.assert_refused(&format!("{run} --input-len 64 --max-total-tokens 80"), &["--max-total-tokens 96"]);
}

#[test]
fn floors_on_a_known_card_come_from_its_datasheet() {
    let model = ModelFolder { cards: "mi210", ..ModelFolder::new(128, 64) };
    let flags =
        "--input-len 10 --output-len 4 --batch-size 1 --num-iters 1 --num-iters-warmup 0 --enforce-eager";
    let report = model.json(&format!("bench latency . --load-format dummy --max-total-tokens 64 {flags}"));
    let layers = 2.0 * (4.0 + 3.0 * 2.0) * 128.0 * 128.0;
    // Only the last token goes through the last layer's output projection and MLP, and through the head.
    let matmuls = 2.0 * (layers * 10.0 - (1.0 + 3.0 * 2.0) * 128.0 * 128.0 * 9.0 + 256.0 * 128.0);
    let prompt = (matmuls + 2.0 * 2.0 * 128.0 * 10.0 * 11.0) / 181e9;
    let token = 2.0 * (layers + 256.0 * 128.0 + 12.0 * 2.0 * 2.0 * 128.0) / 1638e6;
    assert_near(&report["ttft_floor_ms"], prompt, 1e-9);
    assert_near(&report["tpot_floor_ms"], token, 1e-9);
    assert_near(&report["latency_floor_ms"], prompt + 3.0 * token, 1e-9);
    assert_eq!(report["flags"]["enforce_eager"], true);
    assert_says(&report["warning"].to_string(), &["emulated"]);
}

#[test]
fn every_reply_is_counted_and_time_is_divided_among_the_ops() {
    let run = "bench latency . --load-format dummy --input-len 20 --output-len 6 --batch-size 2 --n 3 --num-iters 2";
    let report = ModelFolder::small().json(run);
    assert_eq!((&report["benchmark"], &report["version"]), (&"latency".into(), &1.into()));
    assert_eq!(report["output_tokens"], 6 * 2 * 3 * 2);
    assert_eq!(report["tpots_ms"].as_array().unwrap().len(), 2);
    assert!(!report["kernels"].as_array().unwrap().is_empty());
    for kind in ["prefill", "decode"] {
        let step = find(&report["steps"], "kind", kind);
        let sum = step["ops"].as_array().unwrap().iter().map(|op| number(&op["samples"][1])).sum();
        assert_near(&step["total"]["samples"][1], sum, 1e-9);
        let qkv = find(&step["ops"], "name", "Linear 768x256");
        assert!(qkv["calls"] == 2 && number(&qkv["microseconds"]) > 0.0, "{qkv}");
    }
    assert_says(
        &ModelFolder::small().text(run),
        &["floor", "GB/s", "time by op", "Linear 768x256", "Attention"],
    );
}

#[test]
fn the_benchmarks_run_a_request_that_is_longer_than_its_window() {
    let model = ModelFolder::small();
    let config = serde_json::json!({
        "architectures": ["Qwen2ForCausalLM"], "model_type": "qwen2", "torch_dtype": "bfloat16", "vocab_size": 256,
        "num_hidden_layers": 3, "hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 2,
        "num_key_value_heads": 2, "use_sliding_window": true, "sliding_window": 40, "max_window_layers": 1,
    });
    model.write("config.json", &config.to_string());
    let kernels = model.json(
        "bench kernels . --load-format dummy --batch-sizes 2 --kv-len 999 --prompt-lens 100 --num-iters 1",
    );
    let [decode, prefill] = [0, 1].map(|step| {
        ["Attention", "Attention window 40"].map(|name| find(&kernels["steps"][step]["ops"], "name", name))
    });
    // A token's keys and values take 512 bytes in a layer, as do a query and its result.
    assert_eq!(decode.map(|op| number(&op["bytes"]) / 512.0), [2.0 * 1001.0, 2.0 * 2.0 * 41.0]);
    assert_eq!(prefill.map(|op| number(&op["operations"]) / 512.0), [5050.0, 2.0 * (820.0 + 60.0 * 40.0)]);

    let run =
        "bench latency . --load-format dummy --input-len 990 --output-len 20 --batch-size 1 --num-iters 1";
    let latency = model.json(&format!("{run} --num-iters-warmup 0 --max-total-tokens 512"));
    let bytes = 2.0 * (3.0 * 7.0 * 128.0 + 256.0) * 128.0 + 512.0 * (1000.0 + 2.0 * 40.0);
    assert_near(&latency["tpot_floor_ms"], 1e3 * bytes / number(&latency["peaks"]["bytes_per_second"]), 1e-9);
    assert_eq!(latency["output_tokens"], 20);
}

#[test]
fn a_preset_lends_its_lengths_to_another_model() {
    let report =
        ModelFolder::new(128, 2048).json("bench latency . --load-format dummy --workload l20 --num-iters 1");
    let fields = ["input_len", "output_len", "batch_size", "tensor_parallel_size"];
    assert_eq!(fields.map(|field| number(&report[field])), [1024.0, 50.0, 1.0, 1.0]);
}
