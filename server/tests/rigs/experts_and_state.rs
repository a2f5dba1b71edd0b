//! Models with experts or recurrent layers.

use everyarch_backend_api::Backend;
use everyarch_engine::{EngineOptions, Quantization};
use serde_json::{Value, json};

use super::unfilled::place;
use super::{assert_serves, on_rig, with};

/// Three of every four layers are recurrent.
fn qwen3_5(family: &str, [layers, hidden, heads, kv_heads, value_heads]: [usize; 5], mlp: Value) -> Value {
    let mut config = json!({
        "architectures": [format!("{family}ForCausalLM")], "dtype": "bfloat16", "num_hidden_layers": layers,
        "hidden_size": hidden, "num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": 256,
        "linear_num_key_heads": 16, "linear_num_value_heads": value_heads, "vocab_size": 248_320,
        "max_position_embeddings": CONTEXT,
    });
    config.as_object_mut().unwrap().extend(mlp.as_object().unwrap().clone());
    config
}

/// Of every Qwen3.5.
const CONTEXT: usize = 262_144;

fn qwen3_5_27b() -> Value {
    qwen3_5("Qwen3_5", [64, 5120, 24, 4, 48], json!({ "intermediate_size": 17_408 }))
}

fn qwen3_6_35b() -> Value {
    let experts = json!({
        "num_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
    });
    qwen3_5("Qwen3_5Moe", [40, 2048, 16, 2, 32], experts)
}

fn gpt_oss_120b() -> Value {
    json!({
        "architectures": ["GptOssForCausalLM"], "dtype": "bfloat16", "num_hidden_layers": 36, "hidden_size": 2880,
        "intermediate_size": 2880, "num_local_experts": 128, "num_experts_per_tok": 4, "num_attention_heads": 64,
        "num_key_value_heads": 8, "head_dim": 64, "sliding_window": 128, "vocab_size": 201_088,
        "max_position_embeddings": 131_072,
    })
}

/// The pool must hold one whole context.
#[track_caller]
fn assert_placed(
    backend: Box<dyn Backend>,
    model: &Value,
    rounding: Option<Quantization>,
    gigabytes: f64,
    context: usize,
) {
    let options: EngineOptions = with(|o| (o.quantization, o.max_model_len) = (rounding, Some(context)));
    assert_serves(&place(backend, model, &options).unwrap(), gigabytes, context, context);
}

#[test]
fn qwen3_5_27b_is_placed_on_an_a100_with_its_whole_context() {
    on_rig("a100", 1, |open| assert_placed(open(), &qwen3_5_27b(), None, 53.8, CONTEXT));
}

// In int8, the table and the head stay in 16 bits.
#[test]
fn qwen3_5_27b_in_int8_is_placed_on_an_mi210_with_its_whole_context() {
    on_rig("mi210", 1, |open| assert_placed(open(), &qwen3_5_27b(), Some(Quantization::Int8), 30.0, CONTEXT));
}

#[test]
fn qwen3_5_27b_in_int8_is_placed_on_two_2080_tis() {
    on_rig("2080ti-22g", 2, |open| {
        assert_placed(open(), &qwen3_5_27b(), Some(Quantization::Int8), 30.0, 131_072)
    });
}

#[test]
fn qwen3_5_27b_in_fp8_is_placed_on_two_2080_tis_with_175_000_tokens() {
    on_rig("2080ti-22g", 2, |open| {
        let mut model = qwen3_5_27b();
        model["quantization_config"] = json!({ "quant_method": "fp8", "weight_block_size": [128, 128] });
        let options = with(|o| {
            (o.quantization, o.memory_share, o.max_model_len) =
                (Some(Quantization::Fp8), 0.96, Some(175_000));
        });
        assert_serves(&place(open(), &model, &options).unwrap(), 27.4, 175_000, 175_000);
    });
}

#[test]
fn qwen3_6_35b_is_placed_on_an_a100_with_its_whole_context() {
    on_rig("a100", 1, |open| assert_placed(open(), &qwen3_6_35b(), None, 69.3, CONTEXT));
}

#[test]
fn qwen3_6_35b_in_int8_is_placed_on_two_2080_tis() {
    on_rig("2080ti-22g", 2, |open| {
        assert_placed(open(), &qwen3_6_35b(), Some(Quantization::Int8), 36.5, 131_072)
    });
}

#[test]
fn gpt_oss_120b_is_placed_on_four_a100s() {
    on_rig("a100", 4, |open| assert_placed(open(), &gpt_oss_120b(), None, 233.7, 131_072));
}

// 115.7 billion weights of 4.7 bits, beside the table and the head.
#[test]
fn gpt_oss_120b_in_int4_is_placed_on_one_a100() {
    on_rig("a100", 1, |open| assert_placed(open(), &gpt_oss_120b(), Some(Quantization::Int4), 68.9, 131_072));
}

#[test]
fn gpt_oss_120b_in_int4_is_placed_on_two_mi210s() {
    on_rig("mi210", 2, |open| {
        assert_placed(open(), &gpt_oss_120b(), Some(Quantization::Int4), 68.9, 131_072)
    });
}

/// Its blocks have the fewest regions, and none may pass 2^32 chunks.
#[test]
fn the_smallest_qwen3_5_fills_an_a100_with_its_pool() {
    on_rig("a100", 1, |open| {
        let mlp = json!({ "intermediate_size": 3584, "tie_word_embeddings": true });
        let placed = place(open(), &qwen3_5("Qwen3_5", [24, 1024, 8, 2, 16], mlp), &EngineOptions::default());
        assert_serves(&placed.unwrap(), 1.5, CONTEXT, 5_000_000);
    });
}
