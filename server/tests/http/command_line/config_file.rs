//! `--config FILE`.

use serde_json::json;

use super::{cached_tokens, fails, start};
use crate::scripted_model::ScriptedModel;

#[test]
fn a_config_file_gives_flags_however_it_was_saved() {
    let model = ScriptedModel::new();
    let text = format!(
        "\u{feff}# Flags\r\nmodel: {}\r\n\r\nMax_Model_Len: 1K\r\nserved-model-name: [3.10, 007]\r\n\
         enable-prefix-caching: False\r\ntrust-remote-code: yes\r\nenable-lora: false\r\nrevision:\r\n\
         override-generation-config:\r\n  max_new_tokens: 3\r\n",
        model.path()
    );
    let line = format!("--config {}", model.write("flags.yaml", text));
    let server = start(model, &line);
    assert_eq!(server.get("/server_info")["max_model_len"], 1024);
    let models = server.get("/v1/models");
    assert_eq!([&models["data"][0]["id"], &models["data"][1]["id"]], ["3.10", "007"]);
    assert_eq!(server.complete(json!({"prompt": "a"}))["text"], "bcd");
    assert_eq!(cached_tokens(&server), 0);
}

#[test]
fn the_command_line_wins_over_the_file_in_any_spelling() {
    let model = ScriptedModel::new();
    let text = "model-path: ./absent\ncontext-length: 512\nmax-num-seqs: 3\nserved-model-name: [a, b]\n\
                chunked-prefill-size: 64\ndisable-radix-cache: true\nport: 1";
    let file = model.write("flags.yml", text);
    let flags =
        "--max-model-len 1024 --max-num-batched-tokens 128 --enable-prefix-caching --served-model-name c";
    let server = start(model, &format!("serve MODEL {flags} --config={file}"));
    let info = server.get("/server_info");
    let keys = ["max_model_len", "max_num_batched_tokens", "max_num_seqs", "served_model_name"];
    assert_eq!(json!(keys.map(|key| &info[key])), json!([1024, 128, 3, "c"]));
    assert!(cached_tokens(&server) > 0);
}

#[test]
fn a_mistake_in_the_file_is_named_with_the_file() {
    let model = ScriptedModel::new();
    let cases: [(&str, &[&str]); 9] = [
        ("seed:\u{a0}1", &["line 1 has a no-break space"]),
        ("# Nothing yet", &["holds no flags"]),
        (
            "max-num-seqs: many\nenable-lora: true\ncolour: red",
            &["3 flags", "'many'", "enable-lora in", "colour in"],
        ),
        ("enforce-eager: perhaps", &["enforce-eager", "true, false"]),
        ("max-num-seqs: [1, 2]", &["max-num-seqs", "one value"]),
        ("config: other.yaml", &["cannot name another"]),
        ("seed: 1\nseed: 2", &["seed", "line 2"]),
        ("--max-num-seqs 3", &["help:"]),
        ("seed: [1", &["line", "help:"]),
    ];
    for (text, words) in cases {
        fails(
            &[model.path(), "--config", &model.write("flags.yaml", text)],
            &[words, &["flags.yaml"]].concat(),
        );
    }
    fails(&[model.path(), "--config", "absent.yaml"], &["absent.yaml", "No such file"]);
    fails(&[model.path(), "--config", "/dev/zero"], &["too much"]);
}

#[test]
fn an_api_key_that_yaml_would_lose_or_cut_is_refused() {
    let model = ScriptedModel::new();
    let cases = [
        ("api-key: #Xy7pq", "is empty"),
        ("api-key:", "is empty"),
        ("API_KEY: ~", "is empty"),
        ("--api-key: null", "is empty"),
        ("apikey: #Xy7pq", "is empty"),
        ("admin-api-key: #Xy7pq", "is empty"),
        ("api-key: ''", "is empty"),
        ("api-key: []", "is empty"),
        ("api-key: |", "is empty"),
        ("api-key: &Xy7pq", "is empty"),
        ("api-key: !Xy7pq", "help:"),
        ("api-key: *Xy7pq", "help:"),
        ("api-key:\n  - first\n  - #Xy7pq", "help:"),
        ("api-key: first #Xy7pq", "is cut"),
        ("api-key: {Xy7pq}", "mapping"),
        ("revision:\n  api-key: Xy7pq", "indented"),
    ];
    for (line, words) in cases {
        let file = model.write("flags.yaml", format!("seed: 1\n{line}\n"));
        let message = fails(&[model.path(), "--config", &file], &["flags.yaml", words]);
        assert!(!message.contains("Xy7pq"), "{message}");
    }
}

#[test]
fn an_api_key_may_hold_a_hash_sign_or_be_followed_by_a_comment() {
    let model = ScriptedModel::new();
    let file = model.write("flags.yaml", "api-key:\n  - '#Xy7pq' #old\n  - a#b # new\n  - 007\n");
    let server = start(model, &format!("MODEL --config {file}"));
    let status = |key| {
        let request =
            server.agent.get(server.url("/v1/models")).header("authorization", format!("Bearer {key}"));
        request.call().unwrap().status().as_u16()
    };
    assert_eq!(["#Xy7pq", "a#b", "007", "a"].map(status), [200, 200, 200, 401]);
}
