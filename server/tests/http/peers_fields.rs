//! Every request field of vLLM, SGLang and OpenAI, as `ci/fixtures/peer_interfaces.py` lists them from their sources.

use serde_json::{Value, json};

use crate::server::{CHAT, COMPLETIONS, Server, hello, with};

/// The fields that are ignored, because no answer depends on them.
const INERT: [&str; 7] = [
    // They label a request, or say how to log it.
    "user safety_identifier metadata store request_id rid session_id conversation_id custom_labels no_logs \
     log_metrics external_trace_header received_time",
    // They say where and when it is computed, and it is computed here in full.
    "priority service_tier background prediction prompt_cache_key prompt_cache_options prompt_cache_retention \
     routing_key routed_dp_rank disagg_prefill_dp_rank decode_tp_size bootstrap_host bootstrap_port \
     bootstrap_room bootstrap_pair_key kv_transfer_params ec_transfer_params kv_hints http_worker_ipc",
    // They group the same text into other events.
    "stream_interval stream_reasoning",
    // They act only with images, sound or video.
    "media_io_kwargs mm_processor_kwargs mm_payload return_mm_kwargs mm_hashes mm_content_hashes \
     mm_routing_labels images_config video_config use_audio_in_video doc_split_options max_dynamic_patch \
     min_dynamic_patch image_max_dynamic_patch video_max_dynamic_patch need_wait_for_mm_inputs \
     num_items_assigned encoder_urls encoder_handoff return_bytes",
    // They act only with a field that is refused, or report on what dense models on one server do not have.
    "length_penalty truncation_side return_flat_raw_top_logprobs_b64 return_flat_raw_sampling_mask \
     return_flat_raw_sampling_mask_b64 return_routed_experts routed_experts_start_len \
     routed_experts_prompt_start return_indexer_topk return_spec_tokens_details return_weight_versions \
     return_cached_tokens_details",
    // The peers overwrite them, or read them only on other routes.
    "is_normalized stop_str_max_len stop_regex_max_len return_token_offsets",
    // Decoding never adds a space of its own.
    "spaces_between_special_tokens",
];

/// A chat's prompt does not depend on these.
const INERT_IN_TOKENIZE: [&str; 2] = ["tool_choice", "response_format"];

#[test]
fn each_field_of_the_peers_is_read_or_refused_by_name_or_changes_no_answer() {
    let peers: Value = serde_json::from_str(include_str!("data/peers.json")).unwrap();
    let server = Server::start(&[]);
    let requests = [
        ("completion", COMPLETIONS, json!({"prompt": "x"})),
        ("chat", CHAT, hello()),
        ("generate", "/generate", json!({"text": "x"})),
        ("sampling_params", "/generate", json!({"text": "x"})),
        ("tokenize", "/tokenize", hello()),
        ("detokenize", "/detokenize", json!({"tokens": [1]})),
    ];
    let mut ignored = Vec::new();
    for (request, route, good) in requests {
        // SGLang reads this one without declaring it.
        let undeclared = (request == "chat").then_some("reasoning");
        for field in peers["fields"][request].as_str().unwrap().split(' ').chain(undeclared) {
            let is_inert = INERT.iter().flat_map(|names| names.split_whitespace()).any(|name| name == field)
                || (request == "tokenize" && INERT_IN_TOKENIZE.contains(&field));
            // No field takes both values, so one that is looked at is refused for either.
            let is_named = [json!([[["?"]]]), json!(-0.5)].into_iter().any(|value| {
                let change = json!({field: value});
                let change = if request == "sampling_params" { json!({request: change}) } else { change };
                let mut response = server.send(route, &with(&good, change));
                response.status() == 400 && response.body_mut().read_to_string().unwrap().contains(field)
            });
            if !is_inert && !is_named {
                ignored.push(format!("{field} in {request}"));
            }
        }
    }
    assert!(ignored.is_empty(), "{ignored:?}");
}

#[test]
fn a_field_that_is_lacking_is_refused_only_when_it_asks_for_something() {
    let server = Server::start(&[]);
    let cases = [
        ("logprob_token_ids", json!([]), json!([97])),
        ("repetition_detection", json!(null), json!({"max_pattern_size": 4, "min_count": 2})),
        ("custom_params", json!({}), json!({"thinking_budget": 5})),
        ("watermark", json!({"enabled": false}), json!({"enabled": true})),
        ("verbosity", json!("medium"), json!("low")),
        ("input_ids", json!(null), json!([97])),
    ];
    for (field, nothing, something) in cases {
        let reply = server.post(CHAT, with(&hello(), json!({field: nothing})));
        assert_eq!(reply["choices"][0]["message"]["content"], "wxyz");
        let error = server.refuses(CHAT, with(&hello(), json!({field: something})), field, "not support");
        assert_eq!(error["code"], "unsupported_parameter");
    }
}
