//! Which part of a reply a stop string applies to.

use serde_json::{Value, json};

use crate::scripted_model::ScriptedModel;
use crate::server::{Server, hello, with};

fn outcome(server: &Server, fields: Value) -> Value {
    let choice = server.chat(with(&hello(), fields));
    json!([
        choice["message"]["reasoning"],
        choice["message"]["content"],
        choice["finish_reason"],
        choice["stop_reason"]
    ])
}

#[test]
fn stop_string_that_is_a_special_token_fires() {
    let server = Server::serving(ScriptedModel::saying(&["One", "<|turn|>", "Two"]), &[]);
    let stopped = |stop| outcome(&server, json!({"stop": stop}));
    assert_eq!(stopped("<|turn|>"), json!([null, "One", "stop", "<|turn|>"]));
    assert_eq!(stopped("ne<|turn|>T"), json!([null, "O", "stop", "ne<|turn|>T"]));
    // The token stays hidden, and no part of its text stops the reply.
    for stop in ["<|turn|>Three", "turn"] {
        assert_eq!(stopped(stop), json!([null, "OneTwo", "stop", null]));
    }
    let kept = json!({"stop": "<|turn|>", "include_stop_str_in_output": true});
    assert_eq!(outcome(&server, kept)[1], "One<|turn|>");
    let choice = server.complete(json!({"prompt": "a", "stop": ["<s>"], "logit_bias": {"257": 100}}));
    assert_eq!([&choice["text"], &choice["finish_reason"], &choice["stop_reason"]], ["", "stop", "<s>"]);
}

#[test]
fn stop_string_applies_to_the_answer_and_not_the_thinking() {
    let phrases = ["<think>", "Task: add.", "</think>", "\n\n", "Four. ", "Task: next"];
    let server = Server::serving(ScriptedModel::saying(&phrases), &["--reasoning-parser", "qwen3"]);
    let stops = json!({"stop": ["Task:", "\n"]});
    assert_eq!(outcome(&server, stops.clone()), json!(["Task: add.", "Four. ", "stop", "Task:"]));
    let inline = with(&stops, json!({"separate_reasoning": false}));
    assert_eq!(outcome(&server, inline), json!([null, phrases[..5].concat(), "stop", "Task:"]));
    assert_eq!(outcome(&server, json!({"stop": "</think>"})), json!(["Task: add.", "", "stop", "</think>"]));
}

#[test]
fn stop_token_that_closes_the_thinking_makes_no_call_of_a_thought() {
    let thought = r#"<tool_call>{"name": "f"}</tool_call>"#;
    let flags = ["--reasoning-parser", "qwen3", "--tool-call-parser", "hermes"];
    let server = Server::serving(ScriptedModel::saying(&["<think>", thought, "</think>"]), &flags);
    let fields = json!({"tools": [{"function": {"name": "f"}}], "stop_token_ids": [262]});
    assert_eq!(outcome(&server, fields), json!([thought, "", "stop", 262]));
}

#[test]
fn call_is_whole_or_its_reason_says_that_it_was_cut() {
    let server = Server::start(&[]);
    let parameters = json!({"properties": {"text": {"const": "a STOP b"}}, "required": ["text"]});
    let forced = json!({"tools": [{"function": {"name": "f", "parameters": parameters}}], "tool_choice": "required",
                        "parallel_tool_calls": false, "logit_bias": {"32": -50, "10": -50}});
    let call = |fields| {
        let choice = server.chat(with(&with(&hello(), forced.clone()), fields));
        json!([choice["message"]["tool_calls"][0]["function"]["arguments"], choice["finish_reason"]])
    };
    for stop in ["STOP", "\n", "</tool_call>"] {
        assert_eq!(call(json!({"stop": stop})), json!([r#"{"text":"a STOP b"}"#, "tool_calls"]), "{stop}");
    }
    assert_eq!(call(json!({"stop_token_ids": [b'S']})), json!([r#"{"text":"a "#, "length"]));
    assert_eq!(call(json!({"stop": "<tool_call>"})), json!([null, "length"]));
}
