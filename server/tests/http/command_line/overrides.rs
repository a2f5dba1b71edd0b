//! The flags that change what a model's files say.

use serde_json::json;

use super::{fails, start};
use crate::scripted_model::ScriptedModel;
use crate::server::COMPLETIONS;

#[test]
fn the_config_is_changed_by_json_or_by_dotted_keys() {
    let lines = [
        r#"--hf-overrides {"max_position_embeddings":100} --rope-scaling {"rope_type":"linear","factor":3}"#,
        "--hf_overrides.max_position_embeddings 100 --hf-overrides.rope_scaling.rope_type=linear \
         --hf-overrides.rope_scaling.factor 3",
    ];
    for line in lines {
        let server = start(ScriptedModel::new(), &format!("MODEL {line}"));
        assert_eq!(server.get("/server_info")["max_model_len"], 300);
    }
}

#[test]
fn the_models_sampling_is_dropped_and_its_end_tokens_stay() {
    let server = start(ScriptedModel::new(), "MODEL --generation-config vllm");
    // The model's own temperature is 0. At 1, a token follows the script four times in five.
    let reply = server.post(COMPLETIONS, json!({"prompt": "a", "n": 8, "seed": 1}));
    let choices = reply["choices"].as_array().unwrap();
    assert!(choices.iter().any(|choice| choice["text"] != choices[0]["text"]));
    assert_eq!(server.complete(json!({"prompt": "X", "temperature": 0}))["text"], "YZ");
}

#[test]
fn a_reply_ends_at_the_eos_token_of_the_models_tokenizer_or_of_another() {
    let [own, plain, other] = std::array::from_fn(|_| ScriptedModel::new());
    for model in [&own, &other] {
        model.write("tokenizer_config.json", r#"{"eos_token": "e"}"#);
    }
    for server in [start(own, "MODEL"), start(plain, &format!("MODEL --tokenizer {}", other.path()))] {
        let choice = server.complete(json!({"prompt": "a"}));
        assert_eq!([&choice["text"], &choice["finish_reason"]], ["bcd", "stop"]);
    }
}

#[test]
fn an_overridden_length_caps_every_reply() {
    let server = start(ScriptedModel::new(), r#"MODEL --override-generation-config {"max_new_tokens":3}"#);
    assert_eq!(server.complete(json!({"prompt": "a", "max_tokens": 9}))["text"], "bcd");
}

#[test]
fn a_bad_override_is_blamed_on_its_flag() {
    let model = ScriptedModel::new();
    let cases = [
        ("--hf-overrides", "{'a': 1}", "JSON object"),
        ("--hf-overrides", r#"{"rope_scaling": {"rope_type": "spiral"}}"#, "spiral"),
        ("--override-generation-config", r#"{"top_p": 2}"#, "top_p is 2"),
        ("--override-generation-config", r#"{"temprature": 1}"#, "temperature, top_k"),
        ("--generation-config", "./absent", "generation_config.json"),
    ];
    for (flag, value, words) in cases {
        fails(&[model.path(), flag, value], &[flag, words]);
    }
}
