//! Models with Gated DeltaNet layers: their configs, and what each rank holds.

use everyarch_engine::{LoadFormat, Quantization};
use serde_json::{Value, json};

use crate::assert_says;
use crate::experts::{matmuls, programs};
use crate::folder::Folder;

fn folder(mut changes: Value) -> Folder {
    changes["architectures"] = json!(["Qwen3_5ForCausalLM"]);
    Folder::new(changes)
}

#[test]
fn a_recurrent_layer_that_no_backend_has_is_refused_by_name() {
    let cases = [
        (
            json!({ "linear_key_head_dim": 256 }),
            "linear_key_head_dim is 256, but must be a whole number from 1 to 128",
        ),
        (json!({ "linear_conv_kernel_dim": 5 }), "linear_conv_kernel_dim is 5"),
        (json!({ "linear_num_value_heads": 0 }), "linear_num_value_heads is 0"),
        (json!({ "linear_num_key_heads": 5 }), "must be a divisor of the 32 value heads"),
        (json!({ "full_attention_interval": 0 }), "full_attention_interval is 0"),
        (
            json!({ "layer_types": ["sliding_attention"] }),
            r#"use a model without "sliding_attention" layers"#,
        ),
        (json!({ "hidden_act": "relu" }), r#"hidden_act is "relu""#),
        (json!({ "output_gate_type": "sigmoid" }), r#"output_gate_type is "sigmoid""#),
    ];
    for (changes, fault) in cases {
        assert_says(folder(changes).open(LoadFormat::Dummy).unwrap_err(), &["config.json", fault]);
    }
    // As in Qwen3.6-27B.
    folder(json!({ "output_gate_type": "swish" })).open(LoadFormat::Dummy).unwrap();
}

#[test]
fn a_split_must_suit_the_recurrent_heads_too() {
    let folder = folder(json!({ "linear_num_key_heads": 3, "linear_num_value_heads": 6 }));
    let error = folder.open(LoadFormat::Dummy).unwrap().config().check_ranks(2).unwrap_err();
    assert_says(error, &["6 value heads and 3 key heads", "one of 1"]);
}

#[test]
fn each_block_starts_with_one_matmul_unless_that_would_round_the_decay() {
    let config =
        json!({ "model_type": "qwen3_5_text", "num_hidden_layers": 2, "full_attention_interval": 2 });
    // A rank has half of the heads.
    let (qkvz, ba, gated_qkv) = ((2 * 8 + 2 * 16) * 128, 2 * 16, (2 * 8 + 2 * 2) * 256);
    let plain = matmuls(&programs(&config, 2, None)[1]);
    assert_eq!([plain[0], plain[4]], [(qkvz + ba, false), (gated_qkv, false)]);
    let rounded = matmuls(&programs(&config, 2, Some(Quantization::Int8))[1]);
    assert_eq!([rounded[0], rounded[1], rounded[5]], [(qkvz, true), (ba, false), (gated_qkv, true)]);
}
