use serde_json::{Value, json};

use crate::logprobs::logits;
use crate::scripted_model::{BOS, EOS};
use crate::server::{Server, digits, each, list, text, with};

const GENERATE: &str = "/generate";

#[test]
fn generate_has_sglangs_shape_and_default_length() {
    let server = Server::start(&[]);
    let mut reply = server.post(GENERATE, json!({"text": "x", "rid": "mine"}));
    assert!(reply["meta_info"]["e2e_latency"].take().as_f64() > Some(0.0));
    let meta_info = json!({
        "id": "mine", "finish_reason": {"type": "stop", "matched": EOS}, "e2e_latency": null,
        "prompt_tokens": 2, "completion_tokens": 3, "cached_tokens": 0,
    });
    assert_eq!(reply, json!({"text": "yz", "output_ids": [b'y', b'z', EOS], "meta_info": meta_info}));

    let reply = server.post(GENERATE, json!({"input_ids": [BOS, b'9']}));
    assert_eq!(reply["text"], digits(128));
    assert_eq!(reply["meta_info"]["finish_reason"], json!({"type": "length", "length": 128}));
}

#[test]
fn sampling_params_go_by_sglangs_names() {
    let server = Server::start(&[]);
    let run = |prompt, params| server.post(GENERATE, json!({"text": prompt, "sampling_params": params}));
    assert_eq!(run("y", json!({"min_new_tokens": 3, "max_new_tokens": 4}))["text"], "z~ab");
    assert_eq!(run("y", json!({"min_tokens": 3, "max_tokens": 4}))["text"], "z~ab");
    let stopped = run("2", json!({"stop": "56", "no_stop_trim": true}));
    assert_eq!([&stopped["text"], &stopped["meta_info"]["finish_reason"]["matched"]], ["3456", "56"]);
    let drawn =
        |seed| run("9", json!({"temperature": 5, "sampling_seed": seed, "ignore_eos": true}))["text"].take();
    assert!(drawn(1) == drawn(1) && drawn(1) != drawn(2));
    assert_eq!(
        run(
            "9",
            json!({"regex": "0[a-z]2?Q", "json_schema": "", "ebnf": null, "logit_bias": {"107": 1, "81": 1}})
        )["text"],
        "0kQ"
    );
}

#[test]
fn streamed_text_is_cumulative_with_what_sglangs_benchmark_sends() {
    let request = json!({
        "text": "x", "sampling_params": {"temperature": 0.0, "max_new_tokens": 4, "ignore_eos": true},
        "lora_path": null, "return_logprob": false, "return_routed_experts": false, "logprob_start_len": -1,
    });
    let events = Server::start(&[]).stream(GENERATE, request);
    assert_eq!(each(&events, "/text"), json!(["y", "yz", "yz", "yza"]));
    assert_eq!(each(&events, "/meta_info/completion_tokens"), json!([1, 2, 3, 4]));
    assert_eq!(each(&events, "/meta_info/prompt_tokens"), json!([2, 2, 2, 2]));
    assert_eq!(each(&events, "/meta_info/finish_reason/type"), json!([null, null, null, "length"]));
    assert_eq!(events[3]["output_ids"], json!([b'y', b'z', EOS, b'a']));
}

#[test]
fn batch_gives_a_list_and_each_prompt_may_have_its_own_settings() {
    let server = Server::start(&[]);
    let run = |request, pointer| each(list(&server.post(GENERATE, request)), pointer);
    assert_eq!(run(json!({"text": ["x"]}), "/text"), json!(["yz"]));
    assert_eq!(
        run(json!({"text": "x", "sampling_params": {"n": 2}, "rid": "r"}), "/meta_info/id"),
        json!(["r_0", "r_1"])
    );
    let params = json!([{"max_new_tokens": 1, "n": 2}, {"stop": "4", "n": 2}]);
    let batch = json!({"input_ids": [[b'a'], [b'0']], "sampling_params": params});
    assert_eq!(run(batch.clone(), "/text"), json!(["b", "b", "123", "123"]));

    let mut last = [const { Value::Null }; 4];
    for mut event in server.stream(GENERATE, batch) {
        last[event["index"].as_u64().unwrap() as usize] = event["text"].take();
    }
    assert_eq!(last, ["b", "b", "123", "123"]);
}

#[test]
fn logprobs_are_triples_that_begin_where_the_caller_says() {
    let server = Server::start(&[]);
    let request = json!({"text": "a~1", "sampling_params": {"max_new_tokens": 2}, "return_logprob": true});
    let meta_info = |fields| server.post(GENERATE, with(&request, fields))["meta_info"].take();
    let plain = meta_info(json!({}));
    let output = list(&plain["output_token_logprobs"]);
    assert_eq!((logits(&each(output, "/0")), each(output, "/1")), (json!([8, 8]), json!([b'2', b'3'])));
    assert_eq!((&plain["input_token_logprobs"], &output[0][2]), (&json!([]), &Value::Null));

    let full =
        meta_info(json!({"logprob_start_len": 1, "top_logprobs_num": 2, "return_text_in_logprobs": true}));
    let input = list(&full["input_token_logprobs"]);
    assert_eq!(
        (logits(&each(input, "/0")), each(input, "/2")),
        (json!([null, 6, 0]), json!(["a", "~", "1"]))
    );
    assert_eq!(each(list(&full["input_top_logprobs"]), "/0/2"), json!([null, "b", "a"]));
    assert_eq!(each(list(&full["output_top_logprobs"][1]), "/2"), json!(["3", "~"]));
    assert_eq!(meta_info(json!({"logprob_start_len": 99}))["input_token_logprobs"], json!([]));
}

#[test]
fn bad_generate_is_refused_in_its_own_names() {
    let server = Server::start(&["--max-model-len", "64"]);
    let cases = [
        (json!({"text": null}), "text", "either text or input_ids"),
        (json!({"input_ids": [1]}), "text", "either text or input_ids"),
        (json!({"text": null, "input_ids": []}), "input_ids", "empty"),
        (json!({"text": null, "input_ids": [999]}), "input_ids", "ids end at"),
        (json!({"text": "a".repeat(64)}), "text", "maximum context length"),
        (json!({"sampling_params": {"max_new_tokens": 63}}), "max_new_tokens", "lower max_new_tokens to 62"),
        (json!({"sampling_params": {"top_p": "all"}}), "top_p", "expected a number"),
        (json!({"sampling_params": {"stop_regex": "a"}}), "stop_regex", "does not support"),
        (json!({"sampling_params": 5}), "sampling_params", "must be an object"),
        (json!({"sampling_params": [{}, {}]}), "sampling_params", "2 values for 1 prompts"),
        (json!({"text": ["a", "b"], "sampling_params": [{}, {"n": 2}]}), "n", "the same for every prompt"),
        (json!({"return_logprob": []}), "return_logprob", "0 values"),
        (json!({"return_logprob": true, "top_logprobs_num": 21}), "top_logprobs_num", "at most 20"),
        (json!({"image_data": "a.png"}), "image_data", "does not support"),
        (json!({"rid": "r".repeat(257)}), "rid", "at most 256"),
    ];
    for (fields, param, words) in cases {
        server.refuses(GENERATE, with(&json!({"text": "x"}), fields), param, words);
    }
    assert_eq!(text(&server.post(GENERATE, json!({"text": "x"}))["text"]), "yz");
}
