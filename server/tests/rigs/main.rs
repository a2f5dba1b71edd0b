//! Each workload's model at its full size, planned and allocated on its emulated rig. The stand-in
//! drivers come from `cargo build --release --workspace`.

mod experts_and_state;
mod unfilled;

use std::process::Command;

use everyarch_backend_api::{BLOCK_TOKENS, Backend, Result};
use everyarch_engine::{DType, EngineOptions, KvFormat, Quantization};
use serde_json::{Value, json};

use self::unfilled::{Placed, place};

/// Set while a test runs under `ci/emulate`.
const INSIDE: &str = "EVERYARCH_TEST_RIG";

/// Runs the calling test again on a host with `count` of `card`, where `test` gets a way to open them.
fn on_rig(card: &str, count: usize, test: impl FnOnce(&dyn Fn() -> Box<dyn Backend>)) {
    if std::env::var_os(INSIDE).is_some() {
        let open: fn(&[usize]) -> Result<_> = match card {
            "mi210" => everyarch_backend_rocm::open_ranks,
            "2080ti-22g" => everyarch_backend_sm75::open_ranks,
            _ => everyarch_backend_cuda::open_ranks,
        };
        return test(&|| open(&Vec::from_iter(0..count)).unwrap());
    }
    let mut command = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../ci/emulate"));
    for name in ["CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"] {
        command.env_remove(name);
    }
    command.arg(vec![card; count].join(",")).arg("--").arg(std::env::current_exe().unwrap());
    command.args(["--exact", std::thread::current().name().unwrap(), "--nocapture"]).env(INSIDE, "1");
    let output = command.output().unwrap();
    let [stdout, stderr] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    assert!(output.status.success() && stdout.contains("1 passed"), "{stdout}\n{stderr}");
    eprint!("{stderr}");
}

fn config(family: &str, [layers, hidden, mlp, heads, kv_heads, vocabulary, context]: [usize; 7]) -> Value {
    json!({
        "architectures": [format!("{family}ForCausalLM")], "num_hidden_layers": layers, "hidden_size": hidden,
        "intermediate_size": mlp, "num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": 128,
        "vocab_size": vocabulary, "max_position_embeddings": context,
        "torch_dtype": if family == "Llama" { "float16" } else { "bfloat16" },
    })
}

fn llama_13b() -> Value {
    config("Llama", [40, 5120, 13_824, 40, 40, 32_000, 4096])
}

/// `gigabytes` is the size of the checkpoint, and `pool` the tokens that the workload holds at once.
#[track_caller]
fn assert_serves(placed: &Placed, gigabytes: f64, context: usize, pool: usize) {
    let Placed { weights, limits, .. } = placed;
    let tokens = limits.blocks * BLOCK_TOKENS;
    eprintln!("{weights} of weights over all ranks, and a pool of {tokens} tokens");
    assert!((0.98..1.08).contains(&(weights.0 as f64 / 1e9 / gigabytes)), "{weights}");
    assert!(limits.context == context && tokens >= pool, "{limits:?}");
    assert!(placed.largest_tensor <= u32::MAX as usize, "{} elements", placed.largest_tensor);
}

fn with(set: impl FnOnce(&mut EngineOptions)) -> EngineOptions {
    let mut options = EngineOptions::default();
    set(&mut options);
    options
}

/// Checks a workload with each format of the cache, the second of which must nearly double the pool.
#[track_caller]
fn assert_serves_13b(open: &dyn Fn() -> Box<dyn Backend>, model: &Value, gigabytes: f64, pool: usize) {
    let usual = place(open(), model, &EngineOptions::default()).unwrap();
    assert_serves(&usual, gigabytes, 4096, pool);
    let int8 = place(open(), model, &with(|o| o.kv_format = KvFormat::Int8)).unwrap();
    assert_serves(&int8, gigabytes, 4096, usual.limits.blocks * BLOCK_TOKENS * 19 / 10);
}

#[test]
fn qwen_72b_is_placed_on_eight_l20s() {
    on_rig("l20", 8, |open| {
        let model = config("Qwen2", [80, 8192, 24_576, 64, 64, 152_064, 32_768]);
        assert_serves(&place(open(), &model, &EngineOptions::default()).unwrap(), 144.6, 32_768, 1074);
    });
}

#[test]
fn qwen3_32b_is_placed_on_two_a100s() {
    on_rig("a100", 2, |open| {
        let model = config("Qwen3", [64, 5120, 25_600, 64, 8, 151_936, 40_960]);
        assert_serves(&place(open(), &model, &EngineOptions::default()).unwrap(), 65.5, 40_960, 2 * 10_831);
    });
}

#[test]
fn llama_7b_is_placed_on_an_mi210_in_bfloat16() {
    on_rig("mi210", 1, |open| {
        let model = config("Llama", [32, 4096, 11_008, 32, 32, 32_000, 4096]);
        assert_serves(
            &place(open(), &model, &with(|o| o.dtype = Some(DType::BF16))).unwrap(),
            13.5,
            4096,
            544,
        );
    });
}

#[test]
fn llama_13b_is_placed_on_an_a100() {
    on_rig("a100", 1, |open| assert_serves_13b(open, &llama_13b(), 26.0, 59_000));
}

#[test]
fn orca_13b_in_gptq_is_placed_on_two_2080_tis() {
    on_rig("2080ti-22g", 2, |open| {
        let mut model = llama_13b();
        model["vocab_size"] = json!(32_003);
        model["quantization_config"] =
            json!({ "quant_method": "gptq", "bits": 8, "group_size": 128, "desc_act": true, "sym": true });
        assert_serves_13b(open, &model, 13.7, 26_000);
    });
}

#[test]
fn llama_13b_fits_one_2080_ti_in_a_way_that_its_refusal_offers() {
    on_rig("2080ti-22g", 1, |open| {
        let refusal = place(open(), &llama_13b(), &EngineOptions::default()).unwrap_err().to_string();
        eprintln!("{refusal}");
        for words in ["for its weights", "2 cards with -tp 2 (13.", "--quantization int8 (1", "int4 ("] {
            assert!(refusal.contains(words), "{refusal}");
        }
        let rounded = place(open(), &llama_13b(), &with(|o| o.quantization = Some(Quantization::Int8)));
        assert_serves(&rounded.unwrap(), 13.7, 4096, 4096);
    });
}

fn gemma4_31b() -> Value {
    let text = json!({
        "num_hidden_layers": 60, "hidden_size": 5376, "intermediate_size": 21_504, "num_attention_heads": 32,
        "num_key_value_heads": 16, "num_global_key_value_heads": 4, "attention_k_eq_v": true,
        "hidden_size_per_layer_input": 0, "sliding_window": 1024, "max_position_embeddings": 262_144,
        "final_logit_softcapping": 30,
    });
    json!({ "architectures": ["Gemma4ForConditionalGeneration"], "dtype": "bfloat16", "text_config": text })
}

/// If its 50 windowed layers kept every token, one whole context would take 236 GB.
fn assert_serves_gemma4_31b(open: &dyn Fn() -> Box<dyn Backend>) {
    let placed = place(open(), &gemma4_31b(), &EngineOptions::default()).unwrap();
    assert_serves(&placed, 61.4, 262_144, 262_144);
}

#[test]
fn gemma4_31b_is_placed_on_two_a100s_with_its_whole_context() {
    on_rig("a100", 2, assert_serves_gemma4_31b);
}

#[test]
fn gemma4_31b_is_placed_on_two_mi210s_with_its_whole_context() {
    on_rig("mi210", 2, assert_serves_gemma4_31b);
}

#[test]
fn gemma4_31b_in_int4_is_placed_on_two_2080_tis() {
    on_rig("2080ti-22g", 2, |open| {
        let options = with(|o| (o.quantization, o.max_model_len) = (Some(Quantization::Int4), Some(65_536)));
        // 29.3 billion weights of 4.6 bits, and the table in 8 bits twice: by columns, and by rows as the head.
        assert_serves(&place(open(), &gemma4_31b(), &options).unwrap(), 20.0, 65_536, 65_536);
    });
}

#[test]
fn gemma4_e4b_with_its_per_layer_table_is_placed_on_one_2080_ti() {
    on_rig("2080ti-22g", 1, |open| {
        let model = json!({
            "model_type": "gemma4_text", "num_hidden_layers": 42, "hidden_size": 2560, "intermediate_size": 10_240,
            "num_key_value_heads": 2, "num_kv_shared_layers": 18,
        });
        assert_serves(&place(open(), &model, &EngineOptions::default()).unwrap(), 14.9, 131_072, 131_072);
    });
}
