//! `POST /v1/completions`.

use std::sync::Arc;

use axum::response::Response;
use everyarch_engine::TokenId;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{AboutPrompt, ChoiceHead, Envelope, Head};
use crate::http::api::logprobs::CompletionLogprobs;
use crate::http::api::openai;
use crate::http::body::{Body, required, whole};
use crate::http::error::ApiError;
use crate::http::openapi::all_of;
use crate::http::reply::Api;
use crate::http::reply::choice::Piece;
use crate::http::reply::usage::Usage;
use crate::http::request::prompt::{Prompt, Prompts};
use crate::http::request::{Echo, Encoded, GenerationRequest, Job, constraint, sampling};
use crate::http::{Model, Ready, reply};

/// OpenAI's default for this route.
const DEFAULT_MAX_TOKENS: usize = 16;

#[derive(Deserialize, ToSchema)]
struct Fields {
    #[schema(value_type = Prompts)]
    prompt: Option<Prompts>,
    /// Puts the prompt before the text, and with `logprobs` scores it.
    echo: Option<bool>,
    /// Gives each token's logprob, with this many alternatives.
    #[schema(maximum = 20)]
    #[serde(default, deserialize_with = "whole")]
    logprobs: Option<usize>,
    add_special_tokens: Option<bool>,
}

all_of!(CompletionRequest: Fields, openai::Fields, sampling::Fields, constraint::Fields; requires "prompt");

/// Continues a prompt, or scores it.
#[utoipa::path(
    post,
    path = "/v1/completions",
    operation_id = "complete",
    request_body(content = CompletionRequest, example = json!({"prompt": "Hi", "max_tokens": 8})),
    responses((
        status = OK,
        description = "The reply, or with `stream` an event of the same shape for each token.",
        content((CompletionReply = "application/json"), ("text/event-stream")),
    )),
)]
pub(crate) async fn handle(Ready(model): Ready, body: Body) -> Result<Response, ApiError> {
    reply::respond::<Completion>(model, body).await
}

struct Completion {
    envelope: Envelope,
    logprobs: Option<usize>,
}

#[derive(Serialize, ToSchema)]
struct CompletionReply<'a> {
    #[serde(flatten)]
    head: Head<'a>,
    choices: Vec<CompletionChoice<'a>>,
}

#[derive(Serialize, ToSchema)]
struct CompletionChoice<'a> {
    #[serde(flatten)]
    head: ChoiceHead<'a>,
    text: &'a str,
    logprobs: Option<CompletionLogprobs>,
    #[serde(flatten)]
    prompt: AboutPrompt<'a>,
}

impl Api for Completion {
    fn read(model: Arc<Model>, body: &Body) -> Result<(Self, GenerationRequest), ApiError> {
        let (envelope, mut settings) = Envelope::read(&model, body)?;
        let mut fields: Fields = body.fields()?;
        let prompts = required("prompt", fields.prompt.take())?;
        prompts.check_size("prompt", settings.n)?;
        settings.default_max_tokens = Some(DEFAULT_MAX_TOKENS);
        settings.request.logprobs = fields.logprobs;
        if fields.echo == Some(true) {
            settings.request.prompt_logprobs = envelope.prompt_logprobs.max(fields.logprobs);
        }

        let context = model.engine.info().max_model_len;
        let mut jobs = Vec::new();
        for prompt in prompts.each {
            let prompt = fields.encode(&model, prompt)?;
            jobs.push(Job { settings: settings.for_prompt(&model, &prompt.tokens)?, prompt });
            // The engine will refuse this one, and the rest with it.
            if jobs.last().is_some_and(|job| job.prompt.tokens.len() > context) {
                break;
            }
        }
        let request = GenerationRequest { jobs, delivery: envelope.delivery };
        Ok((Self { envelope, logprobs: fields.logprobs }, request))
    }

    fn write<'a>(&'a self, pieces: &'a [Piece], usage: Option<Usage>) -> impl Serialize {
        let envelope = &self.envelope;
        let choices = pieces.iter().map(|piece| CompletionChoice {
            head: envelope.choice(piece),
            text: &piece.text,
            logprobs: self.logprobs.map(|top| envelope.speller().completion(piece, top)),
            prompt: envelope.about_prompt(piece),
        });
        CompletionReply { head: envelope.head("cmpl", "text_completion", usage), choices: choices.collect() }
    }
}

impl Fields {
    fn encode(&self, model: &Model, prompt: Prompt) -> Result<Encoded, ApiError> {
        let (echo, add_special) = (self.echo == Some(true), self.add_special_tokens.unwrap_or(true));
        let text = match prompt {
            Prompt::Tokens(tokens) => {
                return Ok(Encoded { echo: echo.then(|| echo_of(model, &tokens)), tokens });
            }
            Prompt::Text(text) => text,
        };
        let tokens = model.encode("prompt", &text, add_special)?;
        let mut offsets = Vec::new();
        // A prompt that is too long is about to be refused.
        if echo && self.logprobs.is_some() && tokens.len() <= model.engine.info().max_model_len {
            let found = model.tokenizer("prompt")?.offsets(&text, add_special);
            offsets = found.map_err(|error| ApiError::invalid("prompt", error.to_string()))?;
        }
        Ok(Encoded { tokens, echo: echo.then_some(Echo { text, offsets }) })
    }
}

/// The text of a prompt that came as ids, special tokens included.
fn echo_of(model: &Model, tokens: &[TokenId]) -> Echo {
    let tokens = &tokens[..tokens.len().min(model.engine.info().max_model_len)];
    let mut echo = Echo { text: String::new(), offsets: vec![0; tokens.len()] };
    let Some(tokenizer) = &model.text.tokenizer else { return echo };
    let (mut decoder, mut characters) = (tokenizer.decoder(&[], false), 0);
    for (&token, offset) in tokens.iter().zip(&mut echo.offsets) {
        *offset = characters;
        let start = echo.text.len();
        decoder.push(token, &mut echo.text);
        characters += echo.text[start..].chars().count();
    }
    decoder.finish(&mut echo.text);
    echo
}
