use serde_json::json;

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
    // All layers take 151 ms, but the last one's MLP runs only on the last token.
    assert_near(
        &plan["ttft_floor_ms"],
        151.0 - 1023.0 * 2.0 * 3.0 * 8192.0 * 24_576.0 / (8.0 * 119.5e9),
        0.004,
    );
    assert_near(&plan["tpot_floor_ms"], 21.0, 0.003);
    // A request takes whole blocks of 16 tokens.
    assert_eq!(number(&plan["concurrent_requests"]), (number(&plan["kv_tokens"]) / 1088.0).floor());
    assert!(plan["fits"] == true && plan["prediction"].is_null() && plan["version"] == 1, "{plan}");
    assert!(number(&plan["predicted"]["tpot_ms"]) > 21.0 && number(&plan["predicted"]["ttft_ms"]) > 151.0);
}

#[test]
fn floors_and_ceilings_are_those_worked_out_for_the_presets() {
    let plan = |flags: &str| ModelFolder::small().json(&format!("plan --workload {flags}"));
    let pair = plan("a100-pair --input-len 6700 --num-prompts 1");
    assert_near(
        &pair["ttft_floor_ms"],
        746.0 - 6699.0 * 2.0 * 3.0 * 5120.0 * 25_600.0 / (2.0 * 312e9),
        0.001,
    );
    assert_near(&pair["tpot_floor_ms"], 16.1, 0.003);
    for (flags, ceiling) in
        [("a100 --max-total-tokens 59000", 2900.0), ("2080ti --max-total-tokens 26000", 1100.0)]
    {
        assert_near(
            &plan(&format!("{flags} --num-prompts 300"))["throughput_ceiling"],
            ceiling,
            50.0 / ceiling,
        );
    }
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
    for name in ["l20", "a100-pair", "mi210", "a100", "2080ti"] {
        let plan = ModelFolder::small().json(&format!("plan --workload {name} --num-prompts 300"));
        assert!(plan["fits"] == true && plan["prediction"]["completed"] == 300, "{plan}");
        assert!(
            number(&plan["prediction"]["output_throughput"]) < number(&plan["throughput_ceiling"]),
            "{plan}"
        );
    }
}

#[test]
fn an_absent_card_has_the_pool_that_its_backend_gives() {
    for (name, cards, device) in [
        ("a100", "a100", "cuda"),
        ("mi210", "mi210", "rocm"),
        ("2080ti", "2080ti-22g,2080ti-22g", "sm75 -tp 2"),
    ] {
        let run = format!("plan --workload {name} --num-prompts 1");
        let variables = &[("EVERYARCH_EMULATOR_NCCL", "1")];
        let present = ModelFolder { cards, variables, ..ModelFolder::small() }
            .json(&format!("{run} --device {device}"));
        assert_near(&ModelFolder::small().json(&run)["kv_tokens"], number(&present["kv_tokens"]), 0.02);
        assert_eq!(present["prediction"]["step_times"], "assumed");
    }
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
    model.write("cards.json", &card(0.0));
    model.assert_refused(run, &["cards.json", "gb_per_second of Next is 0"]);
}

#[test]
fn what_cannot_be_planned_is_refused_with_the_way_out() {
    let model = large();
    model.assert_refused("plan . --gpu l21", &["no card \"l21\"", "a100-80g, h100, l20", "--cards"]);
    model.assert_refused("plan . --gpu l20 -tp 7", &["-tp"]);
    model.assert_refused("plan . --gpu l20 -tp 8 --link nvlink", &["use --link pcie4"]);
    model.assert_refused("plan . --gpu l20 --device cpu", &["leave one of them out"]);
    model.assert_refused("plan . --gpu l20 --input-len 32768", &["make 32896", "the context is 32768"]);
    model.assert_refused("plan . --gpu l20 --input-len 30000 --num-prompts 60000", &["lower --num-prompts"]);
    model.assert_refused("plan . --gpu l20 --request-rate 0", &["requests a second"]);
    model.assert_refused("plan --workload l40", &["a100-pair"]);
}
