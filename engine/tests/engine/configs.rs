//! `config.json` and `generation_config.json`.

use std::fs;

use everyarch_backend_api::{Op, Program};
use everyarch_engine::{
    Checkpoint, CheckpointOptions, DType, EngineOptions, GenerationSource, LoadFormat, Result,
};
use serde_json::{Value, json};

use crate::assert_says;
use crate::device::Device;
use crate::folder::Folder;

fn open(changes: Value) -> Result<Checkpoint> {
    Folder::new(changes).open(LoadFormat::Auto)
}

fn program(changes: Value) -> Program {
    open(changes).unwrap().programs(DType::BF16, 1, &EngineOptions::default()).unwrap().remove(0)
}

#[test]
fn what_is_not_implemented_or_makes_no_sense_is_refused_by_name() {
    let cases = [
        (json!({ "architectures": ["GPT2LMHeadModel"] }), r#"["GPT2LMHeadModel"], which is not supported"#),
        (json!({ "architectures": null, "model_type": "bert" }), r#"model_type is "bert""#),
        (json!({ "architectures": ["Qwen3ForCausalLM"], "num_experts": 128 }), "num_experts is 128"),
        (json!({ "dual_chunk_attention_config": { "chunk_size": 8 } }), "dual_chunk_attention_config is"),
        (json!({ "layer_types": ["linear_attention"] }), "linear_attention"),
        (json!({ "layer_types": ["sliding_attention"] }), "while the sliding window is off"),
        (json!({ "layer_types": [] }), "a list of 1"),
        (json!({ "rope_parameters": { "full_attention": { "rope_theta": 1 } } }), "full_attention is"),
        (json!({ "hidden_act": "xielu" }), r#"hidden_act is "xielu""#),
        (
            json!({ "architectures": ["MistralForCausalLM"], "attention_bias": true }),
            "attention_bias is true",
        ),
        (json!({ "architectures": ["Qwen2ForCausalLM"], "mlp_bias": true }), "mlp_bias is true"),
        (json!({ "sliding_window": 16 }), "sliding_window is 16"),
        (json!({ "torch_dtype": "float8_e4m3fn" }), "torch_dtype"),
        (json!({ "rope_scaling": { "type": "su", "factor": 2 } }), r#"rope_scaling.type is "su""#),
        (
            json!({ "rope_parameters": { "rope_type": "longrope", "short_factor": [1] } }),
            "must be 2 positive numbers",
        ),
        (json!({ "rope_parameters": { "partial_rotary_factor": 0.5 } }), "partial_rotary_factor is 0.5"),
        (json!({ "rope_scaling": { "rope_type": "linear" } }), "rope_scaling.factor is missing"),
        (json!({ "rope_theta": -1 }), "rope_theta is -1, but must be a positive number"),
        (json!({ "num_hidden_layers": 1024, "intermediate_size": 1 << 20 }), "inputs in all"),
        (json!({ "hidden_size": null }), "hidden_size is missing"),
        (json!({ "hidden_size": "8" }), r#"hidden_size is "8", but must be a whole number"#),
        (json!({ "hidden_size": 6 }), "the head size is 3"),
        (json!({ "num_attention_heads": 0 }), "num_attention_heads is 0"),
        (json!({ "num_attention_heads": 4, "num_key_value_heads": 3 }), "a divisor of the 4 attention heads"),
        (json!({ "num_hidden_layers": 1e12 }), "num_hidden_layers is 1000000000000"),
        (json!({ "vocab_size": u64::MAX }), "vocab_size is 18446744073709551615"),
        (json!({ "eos_token_id": "</s>" }), "eos_token_id: expected a token id"),
    ];
    for (changes, fault) in cases {
        assert_says(open(changes).unwrap_err(), &["config.json", fault]);
    }
}

#[test]
fn a_quantisation_that_is_not_implemented_is_refused_by_name() {
    let compressed = |key: &str, value: Value| json!({ "quant_method": "compressed-tensors", key: value });
    let weights =
        |it: Value| compressed("config_groups", json!({ "a": { "targets": ["Linear"], "weights": it } }));
    let rotation = json!({ "config_groups": { "r": { "apply": [{ "location": "input" }] } } });
    let cases = [
        (json!({ "quant_method": "fp8", "fmt": "e5m2" }), r#"fmt is "e5m2""#),
        (json!({ "quant_method": "fp8", "weight_block_size": [128, 0] }), "weight_block_size is [128,0]"),
        (json!({ "quant_method": "modelopt", "quant_algo": "W4A8_AWQ" }), r#"quant_algo is "W4A8_AWQ""#),
        (
            json!({ "quant_method": "modelopt", "quant_algo": "MIXED_PRECISION" }),
            "quantized_layers is missing",
        ),
        (compressed("format", json!("marlin-24")), r#"format is "marlin-24""#),
        (compressed("sparsity_config", json!({ "format": "sparse-bitmask" })), "sparsity_config.format is"),
        (compressed("transform_config", rotation), "transform_config is"),
        (weights(json!({ "num_bits": 3 })), "config_groups.a.weights.num_bits is 3"),
        (weights(json!({ "num_bits": 4, "group_size": 16 })), "group_size is 16"),
        (weights(json!({ "type": "codebook" })), r#"type is "codebook""#),
        (weights(json!({ "strategy": "token" })), r#"strategy is "token""#),
        (json!({ "quant_method": "bitsandbytes", "load_in_4bit": true }), "bitsandbytes"),
        (json!({ "load_in_8bit": true }), "load_in_8bit is true"),
        (json!({ "quant_method": "gptq" }), "bits is missing"),
        (json!({ "quant_method": "gptq", "bits": 3 }), "bits is 3"),
        (json!({ "quant_method": "gptq", "bits": 4, "group_size": 16 }), "group_size is 16"),
        (json!({ "quant_method": "gptq", "bits": 4, "group_size": 0 }), "group_size is 0"),
        (json!({ "quant_method": "gptq", "bits": 4, "checkpoint_format": "marlin" }), r#""marlin""#),
        (json!({ "quant_method": "awq", "bits": 8 }), "bits is 8"),
        (json!({ "quant_method": "awq", "bits": 4, "version": "gemv" }), r#"version is "gemv""#),
        (json!({ "quant_method": "awq", "bits": 4, "zero_point": false }), "zero_point is false"),
    ];
    for (settings, fault) in cases {
        let error = open(json!({ "quantization_config": settings })).unwrap_err();
        assert_says(error, &["config.json: quantization_config.", fault]);
    }
}

#[test]
fn each_family_gives_windows_to_the_layers_that_transformers_does() {
    let (full, sliding) = ("full_attention", "sliding_attention");
    let cases = [
        ("Mistral", json!({}), [Some(4096); 3]),
        ("Mistral", json!({ "sliding_window": 9 }), [Some(9); 3]),
        ("Mistral", json!({ "sliding_window": null }), [None; 3]),
        ("Qwen2", json!({ "sliding_window": 9, "max_window_layers": 1 }), [None; 3]),
        ("Qwen2", json!({ "sliding_window": 9, "use_sliding_window": true }), [None; 3]),
        (
            "Qwen2",
            json!({ "sliding_window": 9, "use_sliding_window": true, "max_window_layers": 1 }),
            [None, Some(9), Some(9)],
        ),
        (
            "Qwen3",
            json!({ "sliding_window": 9, "use_sliding_window": true, "layer_types": [sliding, full, sliding] }),
            [Some(9), None, Some(9)],
        ),
    ];
    for (family, mut changes, expected) in cases {
        changes["architectures"] = json!([format!("{family}ForCausalLM")]);
        changes["num_hidden_layers"] = json!(3);
        let program = program(changes.clone());
        let window = |op: &Op| match *op {
            Op::Attention(op) => Some(program.kv_group(op.kv).window),
            _ => None,
        };
        assert_eq!(program.ops().iter().filter_map(window).collect::<Vec<_>>(), expected, "{changes}");
        assert_eq!(program.kv_groups().iter().map(|group| group.layers).sum::<usize>(), 3);
    }
}

#[test]
fn yarn_stretches_the_context_that_the_model_was_trained_for() {
    let yarn = json!({ "rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32_768 });
    let checkpoint = open(json!({ "max_position_embeddings": 40_960, "rope_scaling": yarn })).unwrap();
    assert_eq!(checkpoint.config().context, 131_072);
}

#[test]
fn dynamic_rope_and_longrope_have_the_context_that_the_config_gives() {
    let longrope = |long| json!({ "type": "longrope", "short_factor": [1, 2], "long_factor": long, "original_max_position_embeddings": 16 });
    for (scaling, short_context) in [
        (json!({ "type": "dynamic", "factor": 2 }), None),
        (longrope([1, 4]), Some(16)),
        (longrope([1, 2]), None),
    ] {
        let changes = json!({ "rope_scaling": scaling });
        assert_eq!(open(changes.clone()).unwrap().config().context, 64);
        assert_eq!(program(changes).short_context(), short_context);
    }
}

#[test]
fn sizes_that_are_left_out_are_those_of_transformers_config_class() {
    for (family, expected) in [
        ("llama", [32_000, 11_008, 32]),
        ("mistral", [32_000, 14_336, 8]),
        ("qwen2", [151_936, 22_016, 32]),
        ("qwen3", [151_936, 22_016, 32]),
    ] {
        let checkpoint =
            Checkpoint::from_config(family, &json!({ "model_type": family }), &CheckpointOptions::default())
                .unwrap();
        let config = checkpoint.config();
        assert_eq!([config.vocab_size, config.intermediate_size, config.num_key_value_heads], expected);
        assert_eq!(
            [config.hidden_size, config.num_hidden_layers, config.num_attention_heads],
            [4096, 32, 32]
        );
    }
}

fn nested(model_type: &str, text: Value, overrides: Value) -> Result<Checkpoint> {
    let mut options = CheckpointOptions::default();
    options.config_overrides = overrides.as_object().cloned().unwrap_or_default();
    let config = json!({ "model_type": model_type, "eos_token_id": 106, "text_config": text });
    Checkpoint::from_config("config.json", &config, &options)
}

#[test]
fn a_text_config_takes_its_own_familys_defaults_and_adds_its_end_tokens() {
    let text = json!({ "eos_token_id": 1, "rope_scaling": { "rope_type": "linear", "factor": 8 } });
    let gemma = nested("gemma3", text, Value::Null).unwrap();
    let config = gemma.config();
    assert_eq!([config.vocab_size, config.head_dim, config.context], [262_208, 256, 131_072]);
    assert_eq!((config.tie_word_embeddings, &gemma.generation().end_tokens[..]), (true, &[1, 106][..]));
    for (model_type, layers) in [(Value::Null, 32), (json!("mistral"), 32), (json!("ministral3"), 34)] {
        let mistral = nested("mistral3", json!({ "model_type": model_type }), Value::Null).unwrap();
        assert_eq!(mistral.config().num_hidden_layers, layers);
    }
}

#[test]
fn overrides_reach_a_text_config_from_either_level_and_keep_what_they_do_not_name() {
    let text = |theta| {
        let full = json!({ "rope_type": "proportional", "partial_rotary_factor": 0.5, "rope_theta": theta });
        json!({ "num_hidden_layers": 2, "rope_parameters": { "full_attention": full } })
    };
    let expected = nested("gemma4", text(7e5), Value::Null).unwrap();
    assert_ne!(nested("gemma4", text(1e6), Value::Null).unwrap().config(), expected.config());
    for overrides in [json!({ "rope_theta": 7e5 }), json!({ "text_config": { "rope_theta": 7e5 } })] {
        assert_eq!(nested("gemma4", text(1e6), overrides).unwrap().config(), expected.config());
    }
}

#[test]
fn a_text_config_that_cannot_run_is_refused_by_name() {
    let cases = [
        ("gemma4", json!({ "enable_moe_block": true }), "text_config.num_experts is missing"),
        ("gemma4", json!({ "use_bidirectional_attention": "all" }), "use_bidirectional_attention is"),
        (
            "gemma4",
            json!({ "num_kv_shared_layers": 26 }),
            "layer 5 shares its KV cache, but no earlier layer",
        ),
        ("gemma4", json!({ "global_head_dim": 33 }), "the head size is 33"),
        (
            "gemma4",
            json!({ "attention_k_eq_v": true, "num_global_key_value_heads": 3 }),
            "a divisor of the 8",
        ),
        ("gemma4", json!({ "per_layer_config": { "05": { "skip": ["mlp"] } } }), "per_layer_config.05.skip"),
        ("gemma4", json!({ "vocab_size_per_layer_input": 9 }), "the same as vocab_size"),
        ("gemma3", json!({ "attn_logit_softcapping": 50 }), "attn_logit_softcapping is 50"),
        ("gemma3", json!({ "sliding_window": null }), "text_config.sliding_window is missing"),
        ("gemma3", json!({ "rope_parameters": { "rope_theta": 5 } }), "an object for full_attention"),
        ("gemma3", Value::Null, "text_config is missing"),
        ("mistral3", json!({ "model_type": "mistral4" }), r#"text_config.model_type is "mistral4""#),
    ];
    for (model_type, text, fault) in cases {
        assert_says(nested(model_type, text, Value::Null).unwrap_err(), &["config.json", fault]);
    }
}

#[test]
fn ranks_must_suit_the_kv_heads_of_every_type_of_layer() {
    let text = json!({
        "num_attention_heads": 12, "num_key_value_heads": 6, "attention_k_eq_v": true,
        "num_global_key_value_heads": 4,
    });
    let error = nested("gemma4", text, Value::Null).unwrap().config().check_ranks(3).unwrap_err();
    assert_says(error, &["12 attention heads and 4 or 6 KV heads", "one of 1, 2, 12"]);
}

#[test]
fn pythons_infinity_is_an_error_only_under_a_key_that_is_read() {
    let folder = Folder::new(json!({ "note": "\" NaN" }));
    let text = fs::read_to_string(folder.path("config.json")).unwrap();
    folder.write("config.json", text.replacen('{', r#"{"limit": [-Infinity, NaN],"#, 1));
    assert_eq!(folder.open(LoadFormat::Auto).unwrap().config().vocab_size, 2000);
    folder.write("config.json", text.replacen('{', r#"{"rope_theta": Infinity,"#, 1));
    assert_says(folder.open(LoadFormat::Auto).unwrap_err(), &["rope_theta is \"Infinity\""]);
}

#[test]
fn an_eos_token_that_only_the_tokenizer_names_ends_replies() {
    let folder = Folder::new(json!({}));
    folder.write("tokenizer.model", include_bytes!("../data/tokenizer.model"));
    folder.write("added_tokens.json", r#"{"<|im_start|>": 400, "<|im_end|>": 401}"#);
    folder.write("tokenizer_config.json", r#"{"eos_token": "<|im_end|>", "model_max_length": Infinity}"#);
    let mut checkpoint = folder.open(LoadFormat::Auto).unwrap();
    assert_eq!(checkpoint.generation().end_tokens, [7, 401]);
    for token in [3, 401, 2000] {
        checkpoint.end_replies_at(token);
    }
    assert_eq!(checkpoint.generation().end_tokens, [3, 7, 401]);
}

#[test]
fn both_generations_of_transformers_spell_the_same_model() {
    let old = json!({ "torch_dtype": "float16", "rope_theta": 5e5, "rope_scaling": { "type": "linear", "factor": 2 } });
    let rope = json!({ "rope_type": "linear", "factor": 2.0, "rope_theta": 500_000 });
    let new = open(json!({ "torch_dtype": null, "dtype": "float16", "rope_parameters": rope })).unwrap();
    assert_eq!(open(old).unwrap().config(), new.config());
    assert_eq!((new.config().dtype, new.config().context), (Some(DType::F16), 128));
}

#[test]
fn an_override_of_rope_in_either_spelling_keeps_what_it_does_not_name() {
    let linear = |factor| json!({ "rope_type": "linear", "factor": factor });
    let old = json!({ "rope_theta": 5e5, "rope_scaling": linear(2) });
    let new = json!({ "rope_parameters": { "rope_type": "linear", "factor": 2, "rope_theta": 5e5 } });
    let cases = [
        (json!({ "rope_scaling": linear(4) }), 5e5, linear(4)),
        (json!({ "rope_parameters": linear(4) }), 5e5, linear(4)),
        (json!({ "rope_scaling": null }), 5e5, Value::Null),
        (json!({ "rope_theta": 1e6 }), 1e6, linear(2)),
    ];
    for (overrides, theta, scaling) in cases {
        let expected = open(json!({ "rope_theta": theta, "rope_scaling": scaling })).unwrap();
        let mut options = CheckpointOptions::default();
        options.config_overrides = overrides.as_object().unwrap().clone();
        for own in [&old, &new] {
            let folder = Folder::new(own.clone());
            let changed = Checkpoint::open(folder.path("").to_str().unwrap(), &options).unwrap();
            assert_eq!(changed.config(), expected.config(), "{own} with {overrides}");
        }
    }
}

#[test]
fn a_config_of_any_name_opens_without_its_neighbours() {
    let folder = Folder::new(json!({}));
    let expected = folder.open(LoadFormat::Auto).unwrap();
    fs::rename(folder.path("config.json"), folder.path("tiny.json")).unwrap();
    folder.write("quantize_config.json", r#"{"bits": 4}"#);
    let path = folder.path("tiny.json");
    let alone = Checkpoint::open_config(path.to_str().unwrap(), &CheckpointOptions::default()).unwrap();
    assert_eq!((alone.config(), alone.quantization()), (expected.config(), None));
    assert_eq!(alone.load_format(), LoadFormat::Dummy);
}

#[test]
fn another_folders_generation_config_replaces_the_models_and_overrides_come_last() {
    let (model, other) = (Folder::new(json!({})), Folder::new(json!({})));
    model.write("generation_config.json", r#"{"eos_token_id": 3, "top_k": 20}"#);
    other.write("generation_config.json", r#"{"temperature": 0.6, "top_p": 0.5, "max_new_tokens": 9}"#);
    let mut options = CheckpointOptions::default();
    options.generation_source = GenerationSource::Folder(other.path(""));
    options.generation_overrides.insert("top_p".into(), json!(0.9));
    let checkpoint = Checkpoint::open(model.path("").to_str().unwrap(), &options).unwrap();
    let (defaults, request) = (checkpoint.generation(), checkpoint.generation().request(vec![1]));
    assert_eq!((request.temperature, request.top_k, request.top_p), (0.6, 0, 0.9));
    assert_eq!((&defaults.end_tokens[..], defaults.token_limit), (&[3, 7][..], Some(9)));
}

#[test]
fn a_config_saved_on_windows_reads_the_same() {
    let folder = Folder::new(json!({}));
    let clean = folder.open(LoadFormat::Auto).unwrap();
    let text = fs::read_to_string(folder.path("config.json")).unwrap();
    folder.write("config.json", format!("\u{feff}{}\r\n\r\n", text.replace('\n', "\r\n")));
    assert_eq!(folder.open(LoadFormat::Auto).unwrap().config(), clean.config());
    folder.write("config.json", b"\xff\xfe{\0}\0");
    assert_says(folder.open(LoadFormat::Auto).unwrap_err(), &["config.json is not UTF-8"]);
    folder.write("config.json", &text[..40]);
    assert_says(folder.open(LoadFormat::Auto).unwrap_err(), &["config.json is not a JSON object", "line 3"]);
}

#[test]
fn generation_defaults_come_from_their_own_file_and_end_tokens_from_both() {
    let folder = Folder::new(json!({}));
    assert_eq!(folder.open(LoadFormat::Auto).unwrap().generation().end_tokens, [7]);
    folder
        .write("generation_config.json", r#"{"eos_token_id": [9, 3, -1], "temperature": 0.6, "top_k": 20}"#);
    let checkpoint = folder.open(LoadFormat::Auto).unwrap();
    let request = checkpoint.generation().request(vec![1]);
    assert_eq!(checkpoint.generation().end_tokens, [3, 7, 9]);
    assert_eq!((request.temperature, request.top_k, request.top_p), (0.6, 20, 1.0));
    folder.write("generation_config.json", r#"{"top_p": 7}"#);
    assert_says(folder.open(LoadFormat::Auto).unwrap_err(), &["generation_config.json: top_p is 7"]);
}

#[test]
fn the_format_follows_the_checkpoint_as_far_as_the_device_can() {
    let (modern, mut turing) = (Device::new(), Device::new());
    turing.info.dtypes = &[DType::F16];
    for (stored, on_modern) in [("bfloat16", DType::BF16), ("float16", DType::F16), ("float32", DType::BF16)]
    {
        let checkpoint = open(json!({ "torch_dtype": stored })).unwrap();
        assert_eq!(checkpoint.dtype(None, &modern).unwrap(), on_modern);
        assert_eq!(checkpoint.dtype(None, &turing).unwrap(), DType::F16);
        let refused = checkpoint.dtype(Some(DType::BF16), &turing).unwrap_err();
        assert_says(refused, &["Card cannot run bfloat16", "--dtype float16"]);
    }
}
