use serde_json::json;

use crate::server::Server;
use crate::{ModelFolder, assert_near, assert_says, find, number};

/// Qwen1.5-72B's shape.
fn large() -> ModelFolder {
    let config = json!({
        "architectures": ["Qwen2ForCausalLM"], "model_type": "qwen2", "torch_dtype": "bfloat16",
        "num_hidden_layers": 80, "hidden_size": 8192, "intermediate_size": 24576, "num_attention_heads": 64,
        "num_key_value_heads": 64, "vocab_size": 152064, "max_position_embeddings": 32768,
    });
    let model = ModelFolder::small();
    model.write("config.json", &config.to_string());
    model
}

#[test]
fn a_config_and_a_cards_name_give_the_floors_and_the_pool() {
    let plan = large().json("plan . --gpu l20 -tp 8 --input-len 1024 --output-len 50");
    assert_eq!(plan["kv_bytes_per_token"], 80 * 2 * 64 * 128 * 2);
    // All layers take 151 ms, but what follows the last one's attention runs only on the last token.
    assert_near(
        &plan["ttft_floor_ms"],
        151.0 - 1023.0 * 2.0 * 8192.0 * (8192.0 + 3.0 * 24_576.0) / (8.0 * 119.5e9),
        0.004,
    );
    assert_near(&plan["tpot_floor_ms"], 21.0, 0.003);
    // A request takes whole blocks of 16 tokens.
    assert_eq!(number(&plan["concurrent_requests"]), (number(&plan["kv_tokens"]) / 1088.0).floor());
    assert!(plan["fits"] == true && plan["prediction"].is_null() && plan["version"] == 1, "{plan}");
    assert!(number(&plan["predicted"]["tpot_ms"]) > 21.0 && number(&plan["predicted"]["ttft_ms"]) > 151.0);
}

#[test]
fn each_published_format_is_counted_at_its_own_bytes() {
    const LAYERS: f64 = 80.0 * 8192.0 * (4.0 * 8192.0 + 3.0 * 24_576.0);
    const TABLE_BYTES: f64 = 2.0 * 152_064.0 * 8192.0;
    let compressed = |format: &str, weights| {
        let group = json!({ "targets": ["Linear"], "weights": weights });
        json!({ "quant_method": "compressed-tensors", "format": format, "config_groups": { "group_0": group }, "ignore": ["lm_head"] })
    };
    let int4 =
        json!({ "type": "int", "num_bits": 4, "strategy": "group", "group_size": 128, "symmetric": true });
    let fp8 = json!({ "type": "float", "num_bits": 8, "strategy": "channel", "symmetric": true });
    for (settings, bits) in [
        (json!({ "quant_method": "fp8", "weight_block_size": [128, 128] }), 8.15),
        (json!({ "quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["lm_head"] }), 4.5),
        (compressed("pack-quantized", int4), 4.2),
        (compressed("float-quantized", fp8), 8.05),
    ] {
        let overrides = json!({ "quantization_config": settings });
        let plan = large()
            .json(&format!("plan . --gpu l20 -tp 8 --input-len 1 --output-len 2 --hf-overrides {overrides}"));
        let layers = LAYERS * bits / 8.0;
        // A card gives out whole pages of 2 MiB.
        let paged = |rows: f64| (rows * 8192.0 * bits / 8.0 / 2_097_152.0).ceil() * 2_097_152.0;
        let layer: f64 = [3072.0, 1024.0, 6144.0, 3072.0].map(paged).iter().sum();
        assert_near(&plan["weight_bytes_per_rank"], 80.0 * layer + 2.0 * TABLE_BYTES / 8.0, 0.01);
        assert_near(&plan["tpot_floor_ms"], (layers + TABLE_BYTES) / (8.0 * 864e6), 0.015);
    }
}

/// The flags are those with which the best fork of vLLM for these cards fits 180,000.
#[test]
fn qwen_27b_in_fp8_leaves_two_2080_tis_175_000_tokens_of_16_bit_kv() {
    let flags = "--quantization fp8 --gpu-memory-utilization 0.96 --num-prompts 1";
    let plan = ModelFolder::small().json(&format!("plan --workload 2080ti-27b {flags}"));
    assert!(plan["quantization"].as_str().unwrap().starts_with("fp8") && plan["kv_cache_dtype"] == "auto");
    assert!(number(&plan["kv_tokens"]) >= 175_000.0, "{plan}");
}

#[test]
fn floors_and_ceilings_are_those_worked_out_for_the_presets() {
    let plan = |flags: &str| ModelFolder::small().json(&format!("plan --workload {flags}"));
    let pair = plan("a100-pair --input-len 6700 --num-prompts 1");
    assert_near(
        &pair["ttft_floor_ms"],
        746.0 - 6699.0 * 2.0 * 5120.0 * (8192.0 + 3.0 * 25_600.0) / (2.0 * 312e9),
        0.001,
    );
    assert_near(&pair["tpot_floor_ms"], 16.1, 0.003);
    // The two chat workloads hold 450 and 400 tokens for each running request.
    for (flags, hundreds) in [
        ("a100 --max-total-tokens 59000 --input-len 305 --output-len 290", 29.0),
        ("2080ti --max-total-tokens 26000 --input-len 306 --output-len 188", 11.0),
    ] {
        let ceiling = number(&plan(&format!("{flags} --num-prompts 1"))["throughput_ceiling"]);
        assert_eq!((ceiling / 100.0).round(), hundreds, "{flags}");
    }
}

/// The figures are those of the reports behind the presets. Left out are runs with speculation or a cached prompt,
/// which do less work, and the 79 ms for `mi210`, whose context had room for one token of the 32.
#[test]
fn no_floor_is_slower_than_a_published_measurement() {
    let plan = |flags: &str| ModelFolder::small().json(&format!("plan --workload {flags}"));
    for (name, first_token_ms, token_ms) in [
        ("l20", Some(427.0), 39.0),
        ("a100-pair", Some(1310.0), 29.0),
        ("2080ti-27b", Some(4096e3 / 1695.0), 1e3 / 33.0),
        ("2080ti-moe", Some(4096e3 / 6690.0), 1e3 / 114.0),
        ("mi210-27b", None, 1e3 / 42.0),
    ] {
        let plan = plan(&format!("{name} --num-prompts 1"));
        assert!(first_token_ms.is_none_or(|measured| number(&plan["ttft_floor_ms"]) < measured), "{plan}");
        assert!(number(&plan["tpot_floor_ms"]) < token_ms, "{plan}");
    }
    for (flags, measured) in
        [("a100 --max-total-tokens 59000", 1622.0), ("2080ti --max-total-tokens 26000", 529.0)]
    {
        let plan = plan(&format!("{flags} --num-prompts 100"));
        assert!(number(&plan["throughput_ceiling"]) > measured, "{plan}");
    }
    // The best rates that were measured on an MI210: of a matrix-vector product, and of MFMA alone.
    let peaks = plan("mi210 --num-prompts 1")["peaks"].take();
    assert!(number(&peaks["bytes_per_second"]) > 1460e9 && number(&peaks["operations_per_second"]) > 151e12);
}

/// Gemma 4 31B's shape: five layers in six have a window.
fn gemma_4() -> ModelFolder {
    let mut layers = ["sliding_attention"; 6];
    layers[5] = "full_attention";
    let text = json!({
        "model_type": "gemma4_text", "num_hidden_layers": 60, "layer_types": layers.repeat(10), "sliding_window": 1024,
        "hidden_size": 5376, "intermediate_size": 21_504, "hidden_size_per_layer_input": 0, "vocab_size": 262_144,
        "num_attention_heads": 32, "num_key_value_heads": 16, "head_dim": 256, "attention_k_eq_v": true,
        "num_global_key_value_heads": 4, "global_head_dim": 512, "max_position_embeddings": 262_144,
    });
    let config = json!({
        "architectures": ["Gemma4ForConditionalGeneration"], "model_type": "gemma4", "dtype": "bfloat16", "text_config": text,
    });
    let model = ModelFolder::small();
    model.write("config.json", &config.to_string());
    model
}

#[test]
fn layers_with_a_window_read_and_keep_only_that_window() {
    let plan = gemma_4().json("plan . --gpu h100 -tp 2 --input-len 31000 --output-len 1000 --num-prompts 40");
    let (windowed, full) = (50.0 * 2.0 * 16.0 * 256.0 * 2.0, 10.0 * 2.0 * 4.0 * 512.0 * 2.0);
    assert_eq!(
        (number(&plan["kv_bytes_per_token"]), &plan["sliding_window"]),
        (windowed + full, &1024.into())
    );

    let (mlp, head) = (3.0 * 21_504.0 * 5376.0, 262_144.0 * 5376.0);
    let layers =
        5376.0 * (50.0 * (2.0 * 32.0 + 2.0 * 16.0) * 256.0 + 10.0 * (2.0 * 32.0 + 4.0) * 512.0) + 60.0 * mlp;
    let read = 2.0 * (layers + head) + windowed * 1024.0 + full * 31_500.0;
    assert_near(&plan["tpot_floor_ms"], read / (2.0 * 3350e6), 1e-9);
    let squares = |keys: f64| 31_000_f64.powi(2) - (31_000.0 - keys).powi(2);
    let attention = 2.0 * 32.0 * (50.0 * 256.0 * squares(1024.0) + 10.0 * 512.0 * squares(31_000.0));
    assert_near(
        &plan["ttft_floor_ms"],
        (2.0 * (layers - mlp - 32.0 * 512.0 * 5376.0) * 31_000.0 + attention) / (2.0 * 989e9),
        1e-4,
    );

    // A window lies across one block more than it fills.
    let request = windowed * (1024.0 + 16.0) + full * 32_000.0;
    let requests = (number(&plan["kv_tokens"]) * (windowed + full) / request).floor();
    assert!(
        plan["concurrent_requests"] == requests as u64
            && requests > 5.0 * number(&plan["kv_tokens"]) / 32_000.0,
        "{plan}"
    );
    assert_near(&plan["prediction"]["most_running"], requests, 0.15);
    assert!(number(&plan["prediction"]["output_throughput"]) < number(&plan["throughput_ceiling"]), "{plan}");
}

#[test]
fn a_token_reads_its_own_experts_and_its_state() {
    let config = json!({
        "architectures": ["Qwen3_5MoeForCausalLM"], "dtype": "bfloat16", "num_hidden_layers": 40, "hidden_size": 2048,
        "num_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 512, "vocab_size": 248_320,
        "shared_expert_intermediate_size": 512, "num_attention_heads": 16, "num_key_value_heads": 2, "head_dim": 256,
        "linear_num_key_heads": 16, "linear_num_value_heads": 32, "max_position_embeddings": 32_768,
    });
    let (model, run) = (ModelFolder::small(), "plan . --gpu a100-80g --input-len 4000 --output-len 192");
    model.write("config.json", &config.to_string());
    let plan = model.json(run);

    let (attention, delta_net) = (3.0 * 4096.0 + 2.0 * 512.0, 2.0 * 2048.0 + 3.0 * 4096.0 + 64.0);
    let experts = 9.0 * 3.0 * 512.0 + 257.0;
    let active = 2.0 * 2048.0 * (10.0 * attention + 30.0 * delta_net + 40.0 * experts + 248_320.0);
    assert_near(&plan["active_weight_bytes_per_rank"], active, 0.002);
    // The matrices, and the convolution's last three inputs.
    let state = 30.0 * 4.0 * (32.0 * 128.0 * 128.0 + 3.0 * 8192.0);
    assert_near(&plan["state_bytes_per_request"], state, 0.1);
    let token = 10.0 * 2.0 * 2.0 * 256.0 * 2.0;
    // Blocks hold either states or keys, so both are padded.
    assert_near(&plan["kv_bytes_per_token"], token, 0.1);
    assert_near(&plan["tpot_floor_ms"], (active + 2.0 * state + 4096.0 * token) / 2039e6, 0.003);

    let (state, token) = (number(&plan["state_bytes_per_request"]), number(&plan["kv_bytes_per_token"]));
    let requests = (number(&plan["kv_tokens"]) * token + state) / (4192.0 * token + state);
    assert_eq!(number(&plan["concurrent_requests"]), requests.floor());
    assert_says(&model.text(run), &["One token reads 5.9 GB", "of recurrent state"]);
    let dense = large().json("plan . --gpu l20 -tp 8");
    assert!(dense["active_weight_bytes_per_rank"].is_null() && dense["state_bytes_per_request"].is_null());
}

#[test]
fn a_model_that_does_not_fit_is_told_what_would() {
    let (model, run) = (large(), "plan config.json --gpu a100-80g -tp 1");
    let plan = model.json(run);
    assert!(plan["fits"] == false && plan["kv_tokens"] == 0, "{plan}");
    assert!(number(&plan["tpot_floor_ms"]) > 0.0);
    let advice = find(&plan["advice"], "change", "more ranks");
    let followed = model.json(&run.replace("-tp 1", advice["flags"].as_str().unwrap()));
    assert!(followed["fits"] == true && followed["kv_tokens"] == advice["kv_tokens"], "{followed}");
    assert_says(&model.text(run), &["It does not fit", "for its weights", "What would make it fit"]);
}

#[test]
fn advice_joins_two_changes_or_lifts_a_cap_where_that_makes_it_fit() {
    let model = large();
    let small_cards = model.json("plan . --gpu t4");
    assert_eq!(find(&small_cards["advice"], "change", "ranks, 8 bits")["flags"], "-tp 8 -q int8");
    let capped = model.json("plan . --gpu l20 -tp 8 --max-total-tokens 100");
    assert_eq!(capped["fits"], false);
    assert!(number(&find(&capped["advice"], "change", "no cap on KV")["kv_tokens"]) > 60_000.0);
}

#[test]
fn a_pool_that_cuts_the_context_says_so() {
    let (model, run) = (large(), "plan . --gpu a100-80g -tp 2");
    let (cut, whole) = (model.json(run), model.json("plan . --gpu a100-80g -tp 4"));
    assert!(whole["max_model_len"] == 32_768 && whole["context_warning"].is_null(), "{whole}");
    assert!(cut["fits"] == true && cut["max_model_len"] == cut["kv_tokens"], "{cut}");
    let says = format!("the context is {} tokens rather than the model's 32768", cut["kv_tokens"]);
    assert_says(cut["context_warning"].as_str().unwrap(), &[&says, "has room for a KV pool"]);
    assert_says(&model.text(run), &[&says]);
}

#[test]
fn each_change_gains_where_it_should() {
    let plan = large().json("plan . --gpu h100 -tp 4 --input-len 256 --output-len 256");
    let [ranks, cache, weights] =
        ["more ranks", "int8 KV", "8-bit weights"].map(|change| find(&plan["advice"], "change", change));
    assert_near(&cache["kv_tokens"], number(&plan["kv_tokens"]) * 256.0 / 130.0, 0.01);
    assert_near(&cache["gains"]["tpot"], 1.0, 0.02);
    assert!(number(&cache["gains"]["throughput"]) > 1.1, "{cache}");
    for faster in [ranks, weights] {
        assert!((1.4..2.0).contains(&number(&faster["gains"]["tpot"])), "{faster}");
    }
}

#[test]
fn a_prediction_pays_for_multiprocessors_that_no_tile_reaches() {
    let model = large();
    let plan = |multiprocessors: usize| {
        let card = json!({
            "name": "mine", "backend": "cuda", "memory_gib": 200, "gb_per_second": 8000, "tflops": 100,
            "multiprocessors": multiprocessors,
        });
        model.write("cards.json", &json!({"version": 1, "cards": [card]}).to_string());
        model.json("plan . --gpu mine --cards cards.json --input-len 512")
    };
    // One multiprocessor has no last wave, and 512 rows fill their tiles, so only the assumed share is lost.
    let (one, many) = (plan(1), plan(20_000));
    assert_near(&one["predicted"]["ttft_ms"], number(&one["ttft_floor_ms"]) / 0.65, 0.02);
    assert_eq!(one["ttft_floor_ms"], many["ttft_floor_ms"]);
    assert!(number(&many["predicted"]["ttft_ms"]) > 1.2 * number(&one["predicted"]["ttft_ms"]), "{many}");
}

#[test]
fn a_prompts_all_reduces_are_mostly_hidden_and_a_short_ones_are_not() {
    let plan = |tokens: usize| large().json(&format!("plan . --gpu l20 -tp 8 --input-len {tokens}"));
    let (long, short) = (plan(1024), plan(128));
    let waited = |plan: &serde_json::Value| {
        number(&plan["predicted_communication_ms"][0]) / (number(&plan["ttft_link_floor_ms"]) / 0.75)
    };
    assert!(waited(&long) < 0.3 && waited(&short) > 1.0, "{long}\n{short}");
    assert!(number(&long["predicted"]["ttft_ms"]) > number(&long["ttft_floor_ms"]) / 0.65, "{long}");
}

#[test]
fn w8a8_counts_at_the_cards_int8_rate_and_is_advised_where_that_is_higher() {
    let plan = |flags: &str| ModelFolder::small().json(&format!("plan --workload {flags} --num-prompts 1"));
    for (preset, speedup) in [("a100", 2.0), ("2080ti", 4.0), ("mi210", 1.0)] {
        let run = format!("{preset} --input-len 128");
        let (usual, w8a8) = (plan(&run), plan(&format!("{run} --quantization w8a8")));
        // Attention and the output head stay in 16 bits.
        assert_near(&w8a8["ttft_floor_ms"], number(&usual["ttft_floor_ms"]) / speedup, 0.02);
        let is_advised = usual["advice"].as_array().unwrap().iter().any(|advice| advice["change"] == "W8A8");
        assert_eq!(is_advised, speedup > 1.0, "{usual}");
    }
}

#[test]
fn a_load_is_predicted_and_said_to_be() {
    let (model, run) = (large(), "plan . --gpu h100 -tp 4 --input-len 512 --output-len 32 --num-prompts 200");
    let at = |rate: f64| model.json(&format!("{run} --request-rate {rate}"))["prediction"].take();
    let (easy, hard) = (at(1.0), at(1000.0));
    assert_near(&easy["output_throughput"], 32.0, 0.01);
    assert!(number(&hard["ttft_ms"]["p99"]) > 10.0 * number(&easy["ttft_ms"]["p99"]), "{hard}");
    assert_eq!((&hard["completed"], &hard["step_times"]), (&200.into(), &"assumed".into()));

    let alone = model.json(&format!("{run} --max-concurrency 1"));
    assert_near(&alone["prediction"]["tpot_ms"]["mean"], number(&alone["predicted"]["tpot_ms"]), 0.01);
    let text = model.text(&format!("{run} --bandwidth-efficiency 0.5"));
    assert_says(&text, &["Prediction for 200 requests", "not measurements", "50% of peak memory bandwidth"]);
}

#[test]
fn every_preset_fits_its_rig_and_is_predicted_below_its_ceiling() {
    for name in ["l20", "a100-pair", "mi210", "a100", "2080ti", "2080ti-27b", "2080ti-moe", "mi210-27b"] {
        let plan = ModelFolder::small().json(&format!("plan --workload {name} --num-prompts 300"));
        assert!(plan["fits"] == true && plan["prediction"]["completed"] == 300, "{plan}");
        assert!(
            number(&plan["prediction"]["output_throughput"]) < number(&plan["throughput_ceiling"]),
            "{plan}"
        );
    }
}

#[test]
fn a_cards_datasheet_gives_the_very_pool_that_the_card_does() {
    for (name, cards, device) in [
        ("a100", "a100", "cuda"),
        ("mi210", "mi210", "rocm"),
        ("2080ti", "2080ti-22g,2080ti-22g", "sm75 -tp 2"),
    ] {
        let run = format!("plan --workload {name} --num-prompts 1");
        let variables = &[("EVERYARCH_EMULATOR_NCCL", "1")];
        let present = ModelFolder { cards, variables, ..ModelFolder::small() }
            .json(&format!("{run} --device {device}"));
        assert_eq!(ModelFolder::small().json(&run)["kv_tokens"], present["kv_tokens"], "{name}");
        assert_eq!(present["prediction"]["step_times"], "assumed");
    }
}

#[test]
fn the_plan_for_an_a100_has_the_pool_of_a_server_on_one() {
    let flags = "--gpu-memory-utilization 0.01 --max-num-seqs 256 --enforce-eager";
    let model = ModelFolder { cards: "a100", ..ModelFolder::new(128, 8192) };
    let served = Server::start(&model, flags).info()["max_total_tokens"].take();
    let planned = ModelFolder { cards: "", ..model }.json(&format!("plan . --gpu a100-80g {flags}"));
    assert_eq!(planned["kv_tokens"], served);
    // Otherwise the requests' limits would have set it, and not the memory.
    assert!(number(&served) < 256.0 * 8192.0, "{served}");
}

#[test]
fn the_cpu_is_measured_for_its_prediction() {
    let plan = ModelFolder::small()
        .json("plan . --gpu cpu --input-len 16 --output-len 8 --num-prompts 6 --max-concurrency 2");
    assert_eq!(
        (&plan["peaks"]["source"], &plan["prediction"]["step_times"]),
        (&"measured".into(), &"measured".into())
    );
    let prediction = &plan["prediction"];
    assert_near(&prediction["duration"], 6.0 * 8.0 / number(&prediction["output_throughput"]), 1e-9);
    assert_eq!(prediction["most_running"], 2);
}

#[test]
fn a_users_file_adds_a_card() {
    let model = large();
    let card = |bandwidth: f64| {
        let card = json!({"name": "Next", "backend": "cuda", "memory_gib": 200, "gb_per_second": bandwidth, "tflops": 956});
        format!("\u{feff}{:#}", json!({"version": 1, "cards": [card]})).replace('\n', "\r\n")
    };
    let run = "plan . --gpu next --cards cards.json --input-len 1024 --output-len 50";
    model.write("cards.json", &card(8.0 * 864.0));
    assert_near(&model.json(run)["tpot_floor_ms"], 21.0, 0.003);
    model.assert_refused(&format!("{run} -tp 2"), &["Next has no link"]);
    model.write("cards.json", &card(1.0).replace("cuda", "wgpu"));
    model.assert_refused(run, &["has the backend \"wgpu\"", "one of cuda, sm75, rocm"]);
    model.write("cards.json", &card(0.0));
    model.assert_refused(run, &["cards.json", "gb_per_second of Next is 0"]);
}

#[test]
fn cards_are_known_by_the_names_that_people_use() {
    let model = ModelFolder::small();
    for (spelling, name, gb_per_second) in [
        ("a100", "a100-80g", 2039.0),
        ("A100-40GB", "a100-40g", 1555.0),
        ("A100-SXM4-40GB", "a100-40g", 1555.0),
        ("a100-sxm4-80gb", "a100-80g", 2039.0),
        ("t4-16gb", "t4", 320.0),
        ("h200-141gb", "h200", 4800.0),
        ("rtx-4090", "4090", 1008.0),
        ("GeForce_RTX_3090", "3090", 936.0),
        ("rtx5090-32gb", "5090", 1792.0),
        ("rtx-2080-ti", "2080ti", 616.0),
        ("nvidia-a10", "a10", 600.0),
        ("L4", "l4", 300.0),
        ("L40S", "l40s", 864.0),
        ("h200", "h200", 4800.0),
        ("amd-instinct-mi250", "mi250", 1638.0),
    ] {
        let plan = model.json(&format!("plan . --gpu {spelling} --input-len 100"));
        assert!(plan["gpu"] == name && plan["fits"] == true, "{spelling}: {plan}");
        assert_near(&plan["peaks"]["bytes_per_second"], gb_per_second * 1e9, 1e-9);
    }
    for other in ["l40", "rtx", "3090ti", "a10g", "h100-40g"] {
        model.assert_refused(
            &format!("plan . --gpu {other} --input-len 100"),
            &["there is no card", "mi250 or cpu"],
        );
    }
}

#[test]
fn a_card_that_no_kernels_serve_is_refused_with_the_reason() {
    let model = large();
    for name in ["v100", "Tesla-V100-16GB", "Tesla-V100-SXM2-32GB"] {
        model.assert_refused(&format!("plan . --gpu {name}"), &["is sm_70", "need sm_75", "--device wgpu"]);
    }
    for (backend, architecture, reason) in [
        ("cuda", "sm_75", "give it the backend sm75"),
        ("cuda", "ampere", "such as sm_80"),
        ("rocm", "gfx906", "for gfx90a only"),
    ] {
        let card = json!({
            "name": "mine", "backend": backend, "architecture": architecture,
            "memory_gib": 16, "gb_per_second": 900, "tflops": 100,
        });
        model.write("cards.json", &json!({"version": 1, "cards": [card]}).to_string());
        model.assert_refused("plan . --gpu mine --cards cards.json", &[architecture, reason]);
    }
}

#[test]
fn a_file_of_cards_with_every_field_of_the_first_release_is_read() {
    let model = large();
    model.write("cards.json", include_str!("cards-v1.json"));
    let plan = model.json("plan . --gpu mi210-pair --cards cards.json -tp 4");
    assert_eq!((&plan["link"]["name"], &plan["fits"]), (&"pcie4".into(), &true.into()));
    assert_eq!(plan["tpot_floor_ms"], model.json("plan . --gpu mi210 -tp 4")["tpot_floor_ms"]);
}

#[test]
fn what_cannot_be_planned_is_refused_with_the_way_out() {
    let model = large();
    model.assert_refused("plan . --gpu l21", &["no card \"l21\"", "a100-80g, h100, l20", "--cards"]);
    model.assert_refused("plan . --card l20", &["--cards l20 is not a file", "use --gpu"]);
    model.assert_refused("plan . --gpu l20 -tp 7", &["-tp"]);
    model.assert_refused("plan . --gpu l20 -tp 8 --link nvlink", &["use --link pcie4"]);
    model.assert_refused("plan . --gpu l20 --device cpu", &["leave one of them out"]);
    model.assert_refused("plan . --gpu l20 --input-len 32768", &["make 32896", "the context is 32768"]);
    model.assert_refused("plan . --gpu l20 --input-len 30000 --num-prompts 60000", &["lower --num-prompts"]);
    model.assert_refused("plan . --gpu l20 --request-rate 0", &["requests a second"]);
    model.assert_refused("plan --workload l40", &["a100-pair"]);
}
