use serde_json::{Value, json};

use crate::scripted_model::{BOS, logprob};
use crate::server::{CHAT, COMPLETIONS, Server, digits, each, hello, list, with};

/// The whole logits behind a list of logprobs.
pub(crate) fn logits(logprobs: &Value) -> Value {
    let logit =
        |value: f64| (0..=8).find(|&logit| (logprob(logit.into()) - value).abs() < 1e-4).expect("a logit");
    list(logprobs).iter().map(|value| value.as_f64().map(logit)).collect()
}

#[test]
fn echo_scores_the_prompt_also_with_nothing_generated() {
    let server = Server::start(&[]);
    let request = json!({"prompt": "a~é1", "echo": true, "logprobs": 1, "max_tokens": 1});
    let choice = server.complete(request.clone());
    let scores = &choice["logprobs"];
    assert_eq!(choice["text"], "a~é12");
    assert_eq!(scores["tokens"], json!(["<s>", "a", "~", r"bytes:\xc3", r"bytes:\xa9", "1", "2"]));
    assert_eq!(scores["text_offset"], json!([0, 0, 1, 2, 2, 3, 4]));
    assert_eq!(logits(&scores["token_logprobs"]), json!([null, 8, 6, 0, 0, 0, 8]));
    // Evaluation harnesses compare a position's two numbers for equality, to learn whether its token
    // was the likeliest.
    let (chosen, top) = (&scores["token_logprobs"], list(&scores["top_logprobs"]));
    assert_eq!(top[..3], [json!(null), json!({"a": chosen[1]}), json!({"b": top[2]["b"], "~": chosen[2]})]);
    assert_eq!(logits(&json!([top[2]["b"]])), json!([8]));

    let reply =
        server.post(COMPLETIONS, with(&request, json!({"prompt": [[BOS, 97, 98], [97]], "max_tokens": 0})));
    assert_eq!(each(list(&reply["choices"]), "/text"), json!(["<s>ab", "a"]));
    assert_eq!(reply["choices"][0]["logprobs"]["text_offset"], json!([0, 3, 4]));
    assert_eq!(logits(&reply["choices"][0]["logprobs"]["token_logprobs"]), json!([null, 8, 8]));
    assert_eq!(reply["choices"][1]["logprobs"]["token_logprobs"], json!([null]));
    assert_eq!(reply["usage"]["completion_tokens"], 0);
}

#[test]
fn logprobs_are_the_models_own_before_bias_and_temperature() {
    let request =
        json!({"prompt": "a", "logprobs": 0, "max_tokens": 2, "temperature": 0.5, "logit_bias": {"48": 100}});
    let server = Server::start(&[]);
    let choice = server.complete(request.clone());
    assert_eq!(choice["text"], "00");
    assert_eq!(logits(&choice["logprobs"]["token_logprobs"]), json!([0, 0]));
    assert_eq!(
        each(&server.stream(COMPLETIONS, request), "/choices/0/logprobs/text_offset"),
        json!([[0], [1]])
    );
}

#[test]
fn tokens_can_be_named_by_their_ids() {
    let server = Server::start(&[]);
    let by_id = json!({"return_tokens_as_token_ids": true, "max_tokens": 1});
    let scores = server.complete(with(&by_id, json!({"prompt": "a", "logprobs": 2})))["logprobs"].take();
    assert_eq!(scores["tokens"], json!(["token_id:98"]));
    assert!(scores["top_logprobs"][0].as_object().unwrap().keys().eq(["token_id:98", "token_id:126"]));
    let chat = server.post(CHAT, with(&with(&hello(), by_id), json!({"logprobs": true})));
    let token = &chat["choices"][0]["logprobs"]["content"][0];
    assert_eq!((&token["token"], &token["bytes"]), (&json!("token_id:119"), &json!([b'w'])));
}

#[test]
fn prompt_logprobs_cover_a_prompt_of_several_blocks_and_chunks_twice_alike() {
    let server = Server::start(&["--max-num-batched-tokens", "32"]);
    let request = json!({"prompt": digits(300), "max_tokens": 1, "prompt_logprobs": 1});
    let scores = server.complete(request.clone())["prompt_logprobs"].take();
    assert_eq!((list(&scores).len(), &scores[0]), (301, &Value::Null));
    assert_eq!(logits(&json!([scores[1]["48"]["logprob"], scores[1]["97"]["logprob"]])), json!([0, 8]));
    assert_eq!((&scores[300]["57"]["rank"], &scores[300]["57"]["decoded_token"]), (&json!(1), &json!("9")));
    assert_eq!(server.complete(request)["prompt_logprobs"], scores);
}

#[test]
fn chat_logprobs_have_bytes_and_ordered_alternatives() {
    let server = Server::start(&[]);
    let fields = json!({"logprobs": true, "top_logprobs": 2, "chat_template_kwargs": {"opening": "#"}, "max_tokens": 2});
    let request = with(&hello(), fields);
    let content = server.post(CHAT, request.clone())["choices"][0]["logprobs"]["content"].take();
    assert_eq!(each(list(&content), "/bytes"), json!([[0xe4, 0xb8], [0x96]]));
    assert_eq!(logits(&each(list(&content), "/logprob")), json!([8, 8]));
    let alternatives = list(&content[0]["top_logprobs"]);
    assert_eq!(each(alternatives, "/token"), json!([r"bytes:\xe4\xb8", "~"]));
    assert_eq!(logits(&each(alternatives, "/logprob")), json!([8, 6]));
    assert_eq!(each(&server.stream(CHAT, request), "/choices/0/logprobs/content/0"), content);
}

#[test]
fn chat_with_no_length_is_served_though_the_whole_context_would_pass_the_limit_on_logprobs() {
    let server = Server::start(&[]);
    let request = with(&hello(), json!({"logprobs": true, "top_logprobs": 20, "n": 2}));
    let reply = server.post(CHAT, request.clone());
    assert_eq!(each(list(&reply["choices"]), "/message/content"), json!(["wxyz", "wxyz"]));
    assert_eq!(each(list(&reply["choices"]), "/finish_reason"), json!(["stop", "stop"]));
    assert_eq!(list(&reply["choices"][1]["logprobs"]["content"][3]["top_logprobs"]).len(), 20);
    assert_eq!(server.stream(CHAT, request).len(), 10);
}

#[test]
#[ignore = "slow: it generates 200,000 tokens"]
fn chat_that_never_ends_is_an_error_once_it_holds_the_limit_of_logprobs() {
    let server = Server::start(&[]);
    let endless =
        json!({"logprobs": true, "top_logprobs": 20, "n": 128, "chat_template_kwargs": {"opening": "0"}});
    server.refuses(CHAT, with(&hello(), endless), "top_logprobs", "held 4194304 logprobs");
    server.wait_for_load(0, 0);
}
