//! OpenAI's API, and what its completions and chats share on the wire.

pub(super) mod chat;
pub(super) mod completions;

use std::sync::Arc;

use everyarch_engine::TokenId;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::logprobs::{PromptLogprobs, PromptToken, Speller};
use crate::http::Model;
use crate::http::body::{Body, whole};
use crate::http::error::ApiError;
use crate::http::middleware::request_id;
use crate::http::model::unix_time;
use crate::http::reply::choice::{Finish, Piece, Stop};
use crate::http::reply::usage::Usage;
use crate::http::request::sampling::Settings;
use crate::http::request::{Delivery, sampling, unsupported};

#[derive(Deserialize, ToSchema)]
pub(crate) struct Fields {
    /// A served name, or a path with the same last part.
    model: Option<String>,
    #[serde(default, deserialize_with = "whole")]
    max_tokens: Option<usize>,
    /// Wins over `max_tokens`.
    #[serde(default, deserialize_with = "whole")]
    max_completion_tokens: Option<usize>,
    #[serde(default, deserialize_with = "whole")]
    min_tokens: Option<usize>,
    /// At most `n`.
    #[serde(default, deserialize_with = "whole")]
    best_of: Option<usize>,
    /// Scores the prompt, with this many alternatives. Not in a stream.
    #[schema(maximum = 20)]
    #[serde(default, deserialize_with = "whole")]
    prompt_logprobs: Option<usize>,
    return_token_ids: Option<bool>,
    /// Names the tokens in logprobs like `token_id:42`.
    return_tokens_as_token_ids: Option<bool>,
    /// Only requests with the same salt share cached prefixes.
    #[schema(min_length = 1)]
    cache_salt: Option<String>,
    /// SGLang's second salt.
    extra_key: Option<String>,
    stream: Option<bool>,
    stream_options: Option<StreamOptions>,
}

#[derive(Default, Deserialize, ToSchema)]
#[serde(expecting = "an object")]
struct StreamOptions {
    /// Adds a last event with no choices and the usage.
    include_usage: Option<bool>,
    /// With `include_usage`, puts the usage so far in every event.
    continuous_usage_stats: Option<bool>,
}

/// What a reply needs besides its choices.
pub(crate) struct Envelope {
    model: Arc<Model>,
    /// Without the route's prefix.
    unique: String,
    created: u64,
    /// The alternatives that the `prompt_logprobs` field asks for. An echo may need others.
    pub(crate) prompt_logprobs: Option<usize>,
    token_ids: bool,
    names_by_id: bool,
    pub(crate) delivery: Delivery,
}

#[derive(Serialize, ToSchema)]
#[schema(as = ReplyHead)]
pub(crate) struct Head<'a> {
    id: String,
    object: &'static str,
    created: u64,
    model: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    usage: Option<Usage>,
}

#[derive(Serialize, ToSchema)]
pub(crate) struct ChoiceHead<'a> {
    /// Choice `i` of prompt `p` has `p * n + i`.
    index: usize,
    /// `stop`, `length` or `tool_calls`; null until a stream's choice ends.
    finish_reason: Option<&'static str>,
    /// Which of the caller's stops ended the choice.
    stop_reason: Option<&'a Stop>,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<Vec<u32>>)]
    token_ids: Option<&'a [TokenId]>,
}

#[derive(Default, Serialize, ToSchema)]
pub(crate) struct AboutPrompt<'a> {
    /// For each token but the first, its own score and its alternatives', by id.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<Vec<Option<BTreeMap<String, PromptToken>>>>)]
    prompt_logprobs: Option<PromptLogprobs>,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<Vec<u32>>)]
    prompt_token_ids: Option<&'a [TokenId]>,
}

impl Envelope {
    pub(crate) fn read(model: &Arc<Model>, body: &Body) -> Result<(Self, Settings), ApiError> {
        let fields: Fields = body.fields()?;
        model.resolve(fields.model.as_deref())?;
        let mut settings = Settings::read(model, body)?;
        if fields.best_of.is_some_and(|best_of| best_of > settings.n) {
            return Err(unsupported::error("best_of", "best_of above n"));
        }
        let options = fields.stream_options.unwrap_or_default();
        let final_usage = options.include_usage == Some(true);
        let running_usage = final_usage && options.continuous_usage_stats == Some(true);
        let delivery = match (fields.stream, fields.prompt_logprobs) {
            (Some(true), None) => Delivery::Stream { final_usage, running_usage },
            (Some(true), _) => {
                return Err(unsupported::error("prompt_logprobs", "prompt_logprobs in a stream"));
            }
            _ => Delivery::Whole,
        };
        if fields.max_completion_tokens.is_some() {
            settings.names.insert("max_tokens", "max_completion_tokens");
        }
        settings.request.max_tokens = fields.max_completion_tokens.or(fields.max_tokens);
        settings.request.min_tokens = fields.min_tokens.unwrap_or(0);
        settings.request.prompt_logprobs = fields.prompt_logprobs;
        settings.request.cache_salt =
            sampling::salt(fields.cache_salt.as_deref(), fields.extra_key.as_deref())?;
        let envelope = Self {
            model: Arc::clone(model),
            unique: request_id::unique(),
            created: unix_time(),
            prompt_logprobs: fields.prompt_logprobs,
            // With no tokenizer, the ids are all that there is to show.
            token_ids: fields.return_token_ids.unwrap_or(model.text.tokenizer.is_none()),
            names_by_id: fields.return_tokens_as_token_ids == Some(true),
            delivery,
        };
        Ok((envelope, settings))
    }

    pub(crate) fn speller(&self) -> Speller<'_> {
        Speller { tokenizer: self.model.text.tokenizer.as_ref(), by_id: self.names_by_id }
    }

    pub(crate) fn head(&self, id_prefix: &str, object: &'static str, usage: Option<Usage>) -> Head<'_> {
        let id = format!("{id_prefix}-{}", self.unique);
        Head { id, object, created: self.created, model: self.model.name(), usage }
    }

    pub(crate) fn choice<'a>(&self, piece: &'a Piece) -> ChoiceHead<'a> {
        let (finish_reason, stop_reason) = match &piece.finish {
            None => (None, None),
            Some(Finish::Length) => (Some("length"), None),
            Some(Finish::End) => (Some("stop"), None),
            Some(Finish::Stop(stop)) => (Some("stop"), Some(stop)),
            Some(Finish::ToolCalls) => (Some("tool_calls"), None),
        };
        let token_ids = self.token_ids.then_some(&piece.tokens[..]);
        ChoiceHead { index: piece.index, finish_reason, stop_reason, token_ids }
    }

    /// Empty but for a choice's first piece.
    pub(crate) fn about_prompt<'a>(&self, piece: &'a Piece) -> AboutPrompt<'a> {
        let Some(prompt) = &piece.prompt else { return AboutPrompt::default() };
        AboutPrompt {
            prompt_logprobs: self
                .prompt_logprobs
                .map(|top| Speller { by_id: false, ..self.speller() }.prompt(&piece.prompt_logprobs, top)),
            prompt_token_ids: self.token_ids.then_some(&prompt.tokens),
        }
    }
}
