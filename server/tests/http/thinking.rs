use serde_json::{Value, json};

use crate::scripted_model::ScriptedModel;
use crate::server::{CHAT, COMPLETIONS, Server, each, hello, with};

const THOUGHT: &[&str] = &["<think>", "\nLet me", " see.", "</think>", "\n\n", "Maybe"];
const QWEN3: &[&str] = &["--reasoning-parser", "qwen3"];
/// Like Qwen3's, it turns thinking off by closing an empty thought.
const TEMPLATE: &str = "{% for m in messages %}{{ m.reasoning_content }}|{% endfor %}\
    {% if enable_thinking is false %}<think></think>{% else %}{{ opening | default('>') }}{% endif %}";

fn parts(server: &Server, fields: Value) -> Value {
    let message = server.chat(with(&hello(), fields))["message"].take();
    assert_eq!(message["reasoning"], message["reasoning_content"]);
    json!([message["reasoning"], message["content"]])
}

#[test]
fn thinking_goes_in_both_fields_and_is_counted() {
    let server = Server::serving(ScriptedModel::saying(THOUGHT), QWEN3);
    assert_eq!(parts(&server, json!({})), json!(["Let me see.", "Maybe"]));
    assert_eq!(parts(&server, json!({"max_tokens": 2})), json!(["Let me", ""]));
    assert_eq!(parts(&server, json!({"include_reasoning": false})), json!([null, "Maybe"]));
    assert_eq!(parts(&server, json!({"separate_reasoning": false})), json!([null, THOUGHT.concat()]));
    assert_eq!(server.post(CHAT, hello())["usage"]["completion_tokens_details"]["reasoning_tokens"], 4);
    let deltas = each(&server.stream(CHAT, hello()), "/choices/0/delta/reasoning");
    assert_eq!(deltas, json!([null, "Let me", " see.", null, null, null, null]));
    assert_eq!(server.post(COMPLETIONS, json!({"prompt": ">"}))["choices"][0]["text"], THOUGHT.concat());
}

#[test]
fn template_shows_whether_the_model_thinks_and_whether_it_has_begun() {
    let server = Server::serving(ScriptedModel::saying(THOUGHT), &[]);
    assert_eq!(parts(&server, json!({})), json!([null, THOUGHT.concat()]));

    let server = Server::serving(ScriptedModel::saying(THOUGHT).with_template(TEMPLATE), &[]);
    assert_eq!(parts(&server, json!({})), json!(["Let me see.", "Maybe"]));
    let begun = json!({"chat_template_kwargs": {"opening": "<think>"}});
    assert_eq!(parts(&server, begun), json!(["Let me see.", "Maybe"]));
    for off in [
        json!({"chat_template_kwargs": {"enable_thinking": false}}),
        json!({"reasoning_effort": "none"}),
        json!({"reasoning_effort": "off"}),
        json!({"thinking": false}),
        json!({"thinking": {"type": "disabled"}}),
        json!({"reasoning": {"enabled": false}}),
    ] {
        assert_eq!(parts(&server, off), json!([null, "\n\nMaybe"]));
    }
    let messages = json!([{"role": "assistant", "reasoning": "Old"}, {"role": "assistant", "reasoning_content": "Older"}]);
    assert_eq!(server.prompt(&json!({"messages": messages})), "Old|Older|>");
    // Typed clients send each part with the other kinds' fields as null.
    let part = json!({"type": "thinking", "thinking": "Old", "text": null, "refusal": null});
    assert_eq!(server.prompt(&json!({"messages": [{"role": "assistant", "content": [part]}]})), "Old|>");
}

#[test]
fn grammar_applies_only_after_the_thinking() {
    let server = Server::serving(ScriptedModel::saying(THOUGHT), QWEN3);
    assert_eq!(parts(&server, json!({"guided_choice": ["No"]})), json!(["Let me see.", "No"]));
    let forced =
        json!({"tools": [{"function": {"name": "now"}}], "tool_choice": {"function": {"name": "now"}}});
    let message = server.chat(with(&hello(), forced))["message"].take();
    assert_eq!(
        [&message["reasoning"], &message["tool_calls"][0]["function"]["name"]],
        ["Let me see.", "now"]
    );
}

#[test]
fn budget_ends_the_thinking_and_the_answer_follows() {
    let phrases = ["<think>", "A", "B", "C", "D", "E", "F", "G"]
        .map(|text| format!("{text}{}", if text.len() == 1 { "." } else { "" }));
    let phrases = [&phrases.each_ref().map(String::as_str)[..], &THOUGHT[3..]].concat();
    let server = Server::serving(ScriptedModel::saying(&phrases), QWEN3);
    let budgeted = |budget, more| parts(&server, with(&json!({"thinking_token_budget": budget}), more));
    assert_eq!(budgeted(5, json!({"min_tokens": 2})), json!(["A.B.C.D.E.", "Maybe"]));
    assert_eq!(budgeted(0, json!({})), json!([null, "Maybe"]));
    assert_eq!(budgeted(1, json!({"guided_choice": ["No"]})), json!(["A.", "No"]));
    for enough in [-1, 7, 100] {
        assert_eq!(budgeted(enough, json!({})), json!(["A.B.C.D.E.F.G.", "Maybe"]));
    }
    assert_eq!(
        parts(&server, json!({"thinking": {"type": "enabled", "budget_tokens": 2}})),
        json!(["A.B.", "Maybe"])
    );
    for unlimited in [json!(true), json!({"type": "auto", "budget_tokens": -1})] {
        assert_eq!(parts(&server, json!({"thinking": unlimited})), json!(["A.B.C.D.E.F.G.", "Maybe"]));
    }
    let completion = server.complete(json!({"prompt": "<think>A.", "thinking_token_budget": 1}));
    assert_eq!(completion["text"], "B.</think>\n\nMaybe");

    server.refuses(CHAT, with(&hello(), json!({"thinking_token_budget": -2})), "thinking_token_budget", "-1");
    let unknown = with(&hello(), json!({"thinking_token_budget": 5}));
    Server::start(&[]).refuses(CHAT, unknown, "thinking_token_budget", "--reasoning-parser");
}

#[test]
fn message_that_is_continued_may_end_inside_its_thinking() {
    let server = Server::serving(ScriptedModel::saying(THOUGHT), QWEN3);
    let messages =
        json!([{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "<think>\nLet me"}]);
    assert_eq!(
        parts(&server, json!({"messages": messages, "continue_final_message": true})),
        json!([" see.", "Maybe"])
    );
}
