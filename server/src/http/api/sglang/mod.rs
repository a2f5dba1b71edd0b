//! `POST /generate`, SGLang's own route.

mod each;
mod output;

use std::sync::Arc;

use axum::response::Response;
use serde::Deserialize;
use serde_json::value::RawValue;
use utoipa::ToSchema;

use self::each::{Each, Place, check_length};
use self::output::{GenerateReply, Outputs, Scoring, View};
use crate::http::body::{Body, whole};
use crate::http::error::{ApiError, at_most};
use crate::http::middleware::request_id;
use crate::http::openapi::all_of;
use crate::http::reply::Api;
use crate::http::reply::choice::Piece;
use crate::http::reply::usage::Usage;
use crate::http::request::prompt::{Prompt, Prompts};
use crate::http::request::sampling::Settings;
use crate::http::request::{Delivery, Encoded, GenerationRequest, Job, constraint, sampling, unsupported};
use crate::http::{Model, Ready, reply};

const PARAMS: &str = "sampling_params";
/// SGLang's default.
const DEFAULT_MAX_TOKENS: usize = 128;
const MAX_RID_BYTES: usize = 256;
/// A batch may repeat a schema for each of its prompts.
const MAX_PARAMS_BYTES: usize = 4 << 20;

#[derive(Deserialize, ToSchema)]
struct GenerateRequest {
    /// A prompt or a batch. Give either this or `input_ids`.
    text: Option<Prompts>,
    input_ids: Option<Prompts>,
    #[schema(value_type = Option<Each<SamplingParams>>)]
    sampling_params: Option<Box<RawValue>>,
    stream: Option<bool>,
    /// Comes back as `meta_info.id`.
    rid: Option<Each<String>>,
    return_logprob: Option<Each<bool>>,
    /// Where the prompt's logprobs begin; -1 for none.
    logprob_start_len: Option<Each<i64>>,
    top_logprobs_num: Option<Each<usize>>,
    return_text_in_logprobs: Option<bool>,
    return_prompt_token_ids: Option<bool>,
    cache_salt: Option<Each<String>>,
    extra_key: Option<Each<String>>,
}

#[derive(Deserialize, ToSchema)]
struct Lengths {
    #[serde(default, deserialize_with = "whole")]
    max_new_tokens: Option<usize>,
    #[serde(default, deserialize_with = "whole")]
    min_new_tokens: Option<usize>,
    /// OpenAI's and vLLM's names for the two.
    #[serde(default, alias = "max_completion_tokens", deserialize_with = "whole")]
    max_tokens: Option<usize>,
    #[serde(default, deserialize_with = "whole")]
    min_tokens: Option<usize>,
}

all_of!(SamplingParams: Lengths, sampling::Fields, constraint::Fields);

/// Continues a prompt or a batch, as SGLang does.
#[utoipa::path(
    method(post, put),
    path = "/generate",
    operation_id = "generate",
    request_body(content = GenerateRequest, example = json!({"text": "Hi", "sampling_params": {"max_new_tokens": 8}})),
    responses((
        status = OK,
        description = "The reply, or with `stream` an event for each token that has all of its output so far.",
        content((GenerateReply = "application/json"), ("text/event-stream")),
    )),
)]
pub(crate) async fn handle(Ready(model): Ready, body: Body) -> Result<Response, ApiError> {
    reply::respond::<Outputs>(model, body).await
}

impl Api for Outputs {
    const CUMULATIVE: bool = true;

    fn read(model: Arc<Model>, body: &Body) -> Result<(Self, GenerationRequest), ApiError> {
        let mut fields: GenerateRequest = body.fields()?;
        unsupported::refuse(body)?;
        let (param, prompts) = match (fields.text.take(), fields.input_ids.take()) {
            (Some(text), None) => ("text", text),
            (None, Some(ids)) => ("input_ids", ids),
            _ => return Err(ApiError::invalid("text", "give either text or input_ids")),
        };
        let count = prompts.each.len();
        let settings = fields.settings(&model, param, count)?;
        let n = Place { index: 0, count }.pick(PARAMS, &settings)?.n;
        prompts.check_size(param, n)?;
        let mut outputs = Self::new(Arc::clone(&model), prompts.is_list || n > 1);
        outputs.streamed = fields.stream == Some(true);
        outputs.names_tokens = fields.return_text_in_logprobs == Some(true);
        outputs.prompt_ids = fields.return_prompt_token_ids == Some(true);

        let mut jobs = Vec::new();
        for (index, prompt) in prompts.each.into_iter().enumerate() {
            let place = Place { index, count };
            let mut settings = place.pick(PARAMS, &settings)?.clone();
            if settings.n != n {
                return Err(ApiError::invalid("n", "n must be the same for every prompt of a batch"));
            }
            let salt = place.given("cache_salt", &fields.cache_salt)?;
            let key = place.given("extra_key", &fields.extra_key)?;
            settings.request.cache_salt = sampling::salt(salt.map(String::as_str), key.map(String::as_str))?;
            let scoring = fields.scoring(place)?;
            settings.request.logprobs = scoring.map(|scoring| scoring.top);
            settings.request.prompt_logprobs =
                scoring.and_then(|scoring| scoring.start.and(Some(scoring.top)));

            let rid = place.given("rid", &fields.rid)?;
            at_most("rid", rid.map_or(0, String::len), MAX_RID_BYTES, "bytes")?;
            let is_shared = n > 1 || (prompts.is_list && matches!(fields.rid, Some(Each::All(_))));
            for choice in index * n..(index + 1) * n {
                let id = match rid {
                    Some(rid) if is_shared => format!("{rid}_{choice}"),
                    Some(rid) => rid.clone(),
                    None => request_id::unique(),
                };
                outputs.views.push(View { id, scoring });
            }
            let tokens = match prompt {
                Prompt::Text(text) => model.encode(param, &text, true)?,
                Prompt::Tokens(tokens) => tokens,
            };
            let settings = settings.for_prompt(&model, &tokens)?;
            jobs.push(Job { prompt: Encoded { tokens, echo: None }, settings });
        }
        let stream = Delivery::Stream { final_usage: false, running_usage: false };
        let delivery = if outputs.streamed { stream } else { Delivery::Whole };
        Ok((outputs, GenerationRequest { jobs, delivery }))
    }

    fn write<'a>(&'a self, pieces: &'a [Piece], _: Option<Usage>) -> impl serde::Serialize {
        self.reply(pieces)
    }
}

impl GenerateRequest {
    fn settings(
        &self,
        model: &Model,
        prompt: &'static str,
        count: usize,
    ) -> Result<Each<Settings>, ApiError> {
        let read = |json: &str| {
            if !json.starts_with('{') {
                return Err(ApiError::invalid(
                    PARAMS,
                    format!("{PARAMS} must be an object, or a list of them"),
                ));
            }
            let params = Body::of(json);
            let (mut settings, lengths) = (Settings::read(model, &params)?, params.fields::<Lengths>()?);
            settings.request.max_tokens = lengths.max_new_tokens.or(lengths.max_tokens);
            settings.request.min_tokens = lengths.min_new_tokens.or(lengths.min_tokens).unwrap_or(0);
            settings.default_max_tokens = Some(DEFAULT_MAX_TOKENS);
            settings.names.extend([
                ("prompt", prompt),
                ("max_tokens", "max_new_tokens"),
                ("min_tokens", "min_new_tokens"),
                ("logprobs", "top_logprobs_num"),
                ("prompt_logprobs", "top_logprobs_num"),
            ]);
            Ok(settings)
        };
        let json = self.sampling_params.as_deref().map_or("{}", RawValue::get);
        at_most(PARAMS, json.len(), MAX_PARAMS_BYTES, "bytes")?;
        let Ok(list) = serde_json::from_str::<Vec<&RawValue>>(json) else { return read(json).map(Each::All) };
        check_length(PARAMS, list.len(), count)?;
        list.iter().map(|params| read(params.get())).collect::<Result<_, _>>().map(Each::List)
    }

    fn scoring(&self, place: Place) -> Result<Option<Scoring>, ApiError> {
        let wanted = place.given("return_logprob", &self.return_logprob)? == Some(&true);
        let start = place.given("logprob_start_len", &self.logprob_start_len)?;
        let top = place.given("top_logprobs_num", &self.top_logprobs_num)?;
        let start = start.and_then(|&start| start.try_into().ok());
        Ok(wanted.then_some(Scoring { start, top: top.copied().unwrap_or(0) }))
    }
}
