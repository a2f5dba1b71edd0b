//! `POST /v1/chat/completions`.

use std::sync::Arc;

use axum::response::Response;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{AboutPrompt, ChoiceHead, Envelope, Head};
use crate::http::api::logprobs::ChatLogprobs;
use crate::http::api::openai;
use crate::http::body::{Body, whole};
use crate::http::error::ApiError;
use crate::http::openapi::all_of;
use crate::http::reply::Api;
use crate::http::reply::choice::Piece;
use crate::http::reply::splitter::{Aside, ToolCall};
use crate::http::reply::usage::Usage;
use crate::http::request::messages::Conversation;
use crate::http::request::turn::ChatTurn;
use crate::http::request::{Delivery, GenerationRequest, constraint, sampling, thinking, tools, unsupported};
use crate::http::{Model, Ready, reply};

#[derive(Deserialize, ToSchema)]
struct Fields {
    logprobs: Option<bool>,
    #[schema(maximum = 20)]
    #[serde(default, deserialize_with = "whole")]
    top_logprobs: Option<usize>,
    /// Not supported in a chat.
    echo: Option<bool>,
    /// False by default, since the template writes its own.
    add_special_tokens: Option<bool>,
    /// If false, the model's thinking is left out of the reply.
    include_reasoning: Option<bool>,
    /// If false, the model's thinking stays in the content.
    separate_reasoning: Option<bool>,
}

all_of!(ChatRequest: Conversation, Fields, thinking::Fields, tools::Fields, openai::Fields, sampling::Fields, constraint::Fields; requires "messages");

/// Answers a conversation, through the model's chat template.
#[utoipa::path(
    post,
    path = "/v1/chat/completions",
    operation_id = "chat",
    request_body(content = ChatRequest, example = json!({"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 8})),
    responses((
        status = OK,
        description = "The reply, or with `stream` an event of the same shape for each token.",
        content((ChatReply = "application/json"), ("text/event-stream")),
    )),
)]
pub(crate) async fn handle(Ready(model): Ready, body: Body) -> Result<Response, ApiError> {
    reply::respond::<Chat>(model, body).await
}

struct Chat {
    envelope: Envelope,
    logprobs: bool,
}

#[derive(Serialize, ToSchema)]
struct ChatReply<'a> {
    #[serde(flatten)]
    head: Head<'a>,
    choices: Vec<ChatChoice<'a>>,
    #[serde(flatten)]
    prompt: AboutPrompt<'a>,
}

#[derive(Serialize, ToSchema)]
struct ChatChoice<'a> {
    #[serde(flatten)]
    head: ChoiceHead<'a>,
    #[serde(skip_serializing_if = "Option::is_none")]
    message: Option<Answer<'a>>,
    /// In a stream, in place of `message`.
    #[serde(skip_serializing_if = "Option::is_none")]
    delta: Option<Answer<'a>>,
    logprobs: Option<ChatLogprobs<'a>>,
}

#[derive(Clone, Copy, Serialize, ToSchema)]
struct Answer<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    role: Option<&'static str>,
    /// Null where there are only tool calls, or in an event, only thinking.
    content: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    reasoning: Option<&'a str>,
    /// The same as `reasoning`.
    #[serde(skip_serializing_if = "Option::is_none")]
    reasoning_content: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    tool_calls: Option<&'a [ToolCall]>,
}

impl Api for Chat {
    fn read(model: Arc<Model>, body: &Body) -> Result<(Self, GenerationRequest), ApiError> {
        let (envelope, mut settings) = Envelope::read(&model, body)?;
        settings.names.extend([("prompt", "messages"), ("logprobs", "top_logprobs")]);
        let fields: Fields = body.fields()?;
        if fields.echo == Some(true) {
            return Err(unsupported::error("echo", "echo in a chat"));
        }
        if settings.request.max_tokens == Some(0) {
            let param = settings.name_of("max_tokens");
            return Err(ApiError::invalid(param, format!("{param} must be at least 1 in a chat")));
        }
        settings.request.logprobs = match (fields.logprobs, fields.top_logprobs.unwrap_or(0)) {
            (Some(true), top) => Some(top),
            (_, 0) => None,
            _ => return Err(ApiError::invalid("top_logprobs", "top_logprobs needs logprobs to be true")),
        };
        let logprobs = settings.request.logprobs.is_some();
        let turn = ChatTurn {
            conversation: Conversation::read(body)?,
            tools: tools::Fields::read(body)?,
            shows_reasoning: fields.include_reasoning != Some(false),
            separates_reasoning: fields.separate_reasoning != Some(false),
            // The template has written BOS if the model wants one, and the tokenizer would add a second.
            add_special_tokens: fields.add_special_tokens.unwrap_or(false),
        };
        let request =
            GenerationRequest { jobs: vec![turn.job(&model, settings)?], delivery: envelope.delivery };
        Ok((Self { envelope, logprobs }, request))
    }

    fn write<'a>(&'a self, pieces: &'a [Piece], usage: Option<Usage>) -> impl Serialize {
        let (envelope, streamed) = (&self.envelope, self.envelope.delivery != Delivery::Whole);
        let choices = pieces.iter().map(|piece| {
            let answer = Answer::new(piece, streamed);
            ChatChoice {
                head: envelope.choice(piece),
                message: (!streamed).then_some(answer),
                delta: streamed.then_some(answer),
                logprobs: self.logprobs.then(|| envelope.speller().chat(piece)),
            }
        });
        let object = if streamed { "chat.completion.chunk" } else { "chat.completion" };
        ChatReply {
            head: envelope.head("chatcmpl", object, usage),
            choices: choices.collect(),
            prompt: pieces.first().map(|piece| envelope.about_prompt(piece)).unwrap_or_default(),
        }
    }
}

impl<'a> Answer<'a> {
    fn new(piece: &'a Piece, streamed: bool) -> Self {
        let Aside { reasoning, calls, .. } = &piece.aside;
        let reasoning = Some(reasoning.as_str()).filter(|text| !text.is_empty());
        let tool_calls = Some(&calls[..]).filter(|calls| !calls.is_empty());
        let is_otherwise_busy = tool_calls.is_some() || (streamed && reasoning.is_some());
        Self {
            // The role rides with the first token: a chunk of its own would be timed as a token.
            role: piece.prompt.is_some().then_some("assistant"),
            content: Some(piece.text.as_str()).filter(|text| !(text.is_empty() && is_otherwise_busy)),
            reasoning,
            reasoning_content: reasoning,
            tool_calls,
        }
    }
}
