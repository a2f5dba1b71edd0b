//! `/tokenize` and `/detokenize`.

use axum::Json;
use axum::response::{IntoResponse, Response};
use everyarch_engine::TokenId;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::http::body::{Body, required};
use crate::http::error::{ApiError, at_most};
use crate::http::openapi::all_of;
use crate::http::request::messages::Conversation;
use crate::http::request::unsupported;
use crate::http::{Ready, blocking};

/// Clients count tokens to learn whether a text fits, so these are far above any context.
pub(crate) const MAX_TEXT_BYTES: usize = 4 << 20;
const MAX_TOKENS: usize = 1 << 20;

#[derive(Deserialize, ToSchema)]
struct Tokenize {
    model: Option<String>,
    prompt: Option<String>,
    add_special_tokens: Option<bool>,
}

#[derive(Serialize, ToSchema)]
struct Tokens {
    count: usize,
    max_model_len: usize,
    #[schema(value_type = Vec<u32>)]
    tokens: Vec<TokenId>,
}

all_of!(TokenizeRequest: Tokenize, Conversation);

/// The token ids of a `prompt`, or of `messages` with their generation prompt.
#[utoipa::path(
    post,
    path = "/tokenize",
    request_body(content = TokenizeRequest, example = json!({"prompt": "Hi"})),
    responses((status = OK, description = "The ids.", body = Tokens)),
)]
pub(crate) async fn tokenize(Ready(model): Ready, body: Body) -> Result<Response, ApiError> {
    blocking(move || {
        let (fields, conversation): (Tokenize, Conversation) = (body.fields()?, Conversation::read(&body)?);
        model.resolve(fields.model.as_deref())?;
        unsupported::refuse_among(&body, unsupported::IN_TOKENIZE)?;
        let tokenizer = |param, text: &str| {
            at_most(param, text.len(), MAX_TEXT_BYTES, "bytes").and(model.tokenizer(param))
        };
        let add_special = fields.add_special_tokens.unwrap_or(!conversation.is_given());
        let (param, tokens) = match (fields.prompt, conversation.is_given()) {
            (Some(text), false) => ("prompt", tokenizer("prompt", &text)?.encode(&text, add_special)),
            (None, true) => {
                let prompt = conversation.prompt(&model)?;
                ("messages", prompt.encode(tokenizer("messages", prompt.text())?, add_special))
            }
            _ => return Err(ApiError::invalid("prompt", "give either prompt or messages")),
        };
        let tokens = tokens.map_err(|error| ApiError::invalid(param, error.to_string()))?;
        let max_model_len = model.engine.info().max_model_len;
        Ok(Json(Tokens { count: tokens.len(), max_model_len, tokens }).into_response())
    })
    .await
}

#[derive(Deserialize, ToSchema)]
struct Detokenize {
    model: Option<String>,
    #[schema(value_type = Vec<u32>)]
    tokens: Option<Vec<TokenId>>,
    skip_special_tokens: Option<bool>,
}

#[derive(Serialize, ToSchema)]
struct Detokenized {
    prompt: String,
}

/// The text of token ids.
#[utoipa::path(
    post,
    path = "/detokenize",
    request_body = Detokenize,
    responses((status = OK, description = "The text.", body = Detokenized)),
)]
pub(crate) async fn detokenize(Ready(model): Ready, body: Body) -> Result<Response, ApiError> {
    blocking(move || {
        let fields: Detokenize = body.fields()?;
        model.resolve(fields.model.as_deref())?;
        let tokens = required("tokens", fields.tokens)?;
        at_most("tokens", tokens.len(), MAX_TOKENS, "ids")?;
        let vocabulary = model.engine.info().vocabulary;
        if let Some(token) = tokens.iter().find(|&&token| token as usize >= vocabulary) {
            let message = format!("tokens has token {token}, but the model's ids end at {}", vocabulary - 1);
            return Err(ApiError::invalid("tokens", message));
        }
        let prompt = model.tokenizer("tokens")?.decode(&tokens, fields.skip_special_tokens.unwrap_or(false));
        Ok(Json(Detokenized { prompt }).into_response())
    })
    .await
}
