//! Fields of OpenAI's, vLLM's and SGLang's APIs that would change the answer and are not
//! implemented. Ignoring one would give a wrong answer that looks right.

use std::collections::HashMap;

use serde_json::value::RawValue;

use crate::http::body::Body;
use crate::http::error::ApiError;

/// Each field, with the values besides `null` that ask for nothing, as JSON without spaces.
type Fields = &'static [(&'static str, &'static [&'static str])];

const FIELDS: Fields = &[
    ("functions", &["[]"]),
    ("function_call", &[r#""none""#, r#""auto""#]),
    ("structural_tag", &[r#""""#]),
    ("suffix", &[r#""""#]),
    ("use_beam_search", &["false"]),
    ("beam_width", &["1"]),
    ("allowed_token_ids", &[]),
    ("bad_words", &["[]"]),
    ("stop_regex", &["[]"]),
    ("logits_processors", &["[]"]),
    ("custom_logit_processor", &[]),
    ("token_ids_logprob", &["[]"]),
    ("return_hidden_states", &["false"]),
    ("session_params", &[]),
    ("truncate_prompt_tokens", &[]),
    ("prompt_embeds", &[]),
    ("input_embeds", &[]),
    ("image_data", &["[]"]),
    ("video_data", &["[]"]),
    ("audio_data", &["[]"]),
    ("chat_template", &[]),
    ("lora_path", &[]),
    ("modalities", &[r#"["text"]"#]),
    ("audio", &[]),
    ("web_search_options", &[]),
    ("moderation", &[]),
    ("verbosity", &[r#""medium""#]),
    ("task", &[]),
    ("guided_whitespace_pattern", &[]),
    ("ebnf_full_assistant", &["false"]),
    ("stop_strs", &["[]"]),
    ("stop_regex_strs", &["[]"]),
    ("repetition_detection", &[]),
    ("watermarking", &["false"]),
    ("watermark", &["false", r#"{"enabled":false}"#]),
    ("vllm_xargs", &["{}"]),
    ("custom_params", &["{}"]),
    ("max_thinking_tokens", &[]),
    ("require_reasoning", &["false"]),
    ("lora_id", &[]),
    ("positional_embed_overrides", &[]),
    ("bidir_prefix_len", &["-1"]),
    ("decision_layout", &[]),
    ("multi_item_delimiter_indices", &[]),
    ("token_indices_to_pool", &[]),
    ("logprob_token_ids", &["[]"]),
    ("token_ids_logprob_rows", &["[]"]),
    ("sampling_logprobs_mode", &[]),
    ("return_sampling_mask", &["false"]),
    ("return_entropy", &["false"]),
    ("return_flat_raw_top_logprobs", &["false"]),
    ("return_flat_raw_output_top_logprobs", &["false"]),
    ("return_prompt_text", &["false"]),
    ("return_meta_info", &["false"]),
    ("return_input_ids_in_sglext", &["false"]),
    ("return_output_ids_in_sglext", &["false"]),
];

/// Those that `/generate` takes, and a chat does not.
const IN_A_CHAT: Fields = &[("input_ids", &[]), ("return_prompt_token_ids", &["false"])];

pub(crate) const IN_TOKENIZE: Fields = &[("chat_template", &[]), ("return_token_strs", &["false"])];

type Given<'a> = HashMap<String, Option<&'a RawValue>>;

/// Checks a body that asks to generate.
pub(crate) fn refuse(body: &Body) -> Result<(), ApiError> {
    let given: Given = body.fields()?;
    let in_a_chat = if given.contains_key("messages") { IN_A_CHAT } else { &[] };
    refuse_named(asked(&given, FIELDS).chain(asked(&given, in_a_chat)))
}

pub(crate) fn refuse_among(body: &Body, fields: Fields) -> Result<(), ApiError> {
    refuse_named(asked(&body.fields()?, fields))
}

fn asked(given: &Given, fields: Fields) -> impl Iterator<Item = &'static str> {
    let asks = |name: &str, harmless: &[&str]| {
        let Some(Some(value)) = given.get(name) else { return false };
        let compact = || value.get().bytes().filter(|byte| !byte.is_ascii_whitespace());
        !harmless.iter().any(|json| compact().eq(json.bytes()))
    };
    fields.iter().filter(move |(name, harmless)| asks(name, harmless)).map(|field| field.0)
}

/// Names every such field at once, so that one correction is enough.
pub(crate) fn refuse_named<'a>(names: impl Iterator<Item = &'a str>) -> Result<(), ApiError> {
    let names: Vec<_> = names.collect();
    match names.first() {
        Some(first) => Err(error(first, &names.join(", "))),
        None => Ok(()),
    }
}

pub(crate) fn error(param: &str, what: &str) -> ApiError {
    ApiError::invalid(param, format!("this server does not support {what}; leave that out of the request"))
        .code("unsupported_parameter")
}
