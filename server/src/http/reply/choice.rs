//! One choice of a reply: the engine's updates as text, cut at the first stop.

use std::sync::Arc;
use std::time::Instant;

use axum::http::StatusCode;
use everyarch_backend_api::{Error, ErrorKind};
use everyarch_engine::text::{Part, ReplyReader};
use everyarch_engine::{FinishReason, Generation, Logprobs, TokenId};
use serde::Serialize;
use utoipa::ToSchema;

use super::splitter::{Aside, Splitter};
use crate::http::Model;
use crate::http::error::{ApiError, excerpt};
use crate::http::request::Encoded;
use crate::http::request::sampling::Settings;

/// Part of a choice: what one token added, or several such parts joined.
#[derive(Default)]
pub(crate) struct Piece {
    pub(crate) index: usize,
    /// In a choice's first piece.
    pub(crate) prompt: Option<Arc<Encoded>>,
    /// In the first piece, if asked for: each prompt token but the first.
    pub(crate) prompt_logprobs: Vec<Logprobs>,
    /// In the first piece: the prompt tokens that came from the prefix cache.
    pub(crate) cached_tokens: usize,
    pub(crate) text: String,
    pub(crate) aside: Aside,
    pub(crate) tokens: Vec<TokenId>,
    /// If asked for: each token's, with the number of characters before that token.
    pub(crate) logprobs: Vec<(usize, Logprobs)>,
    /// In the last piece, like `ended`.
    pub(crate) finish: Option<Finish>,
    pub(crate) ended: Option<Instant>,
}

pub(crate) enum Finish {
    Length,
    /// The last token is one of the model's end tokens.
    End,
    Stop(Stop),
    ToolCalls,
}

/// One of the caller's stops.
#[derive(Clone, Serialize, ToSchema)]
#[serde(untagged)]
#[schema(as = StopReason)]
pub(crate) enum Stop {
    Text(String),
    Token(u32),
}

impl Piece {
    pub(crate) fn append(&mut self, next: Self) {
        if next.prompt.is_some() {
            *self = next;
            return;
        }
        self.text.push_str(&next.text);
        self.tokens.extend(next.tokens);
        self.logprobs.extend(next.logprobs);
        self.aside.append(next.aside);
        (self.finish, self.ended) = (next.finish, next.ended);
    }
}

pub(crate) struct Choice {
    index: usize,
    model: Arc<Model>,
    prompt_tokens: usize,
    /// Dropped when the choice ends, which after a stop string cancels it in the engine.
    generation: Option<Generation>,
    /// Until the first piece takes it.
    prompt: Option<Arc<Encoded>>,
    /// A model without a tokenizer has none, and its replies have no text.
    reader: Option<ReplyReader>,
    splitter: Splitter,
    include_stop: bool,
    min_tokens: usize,
    generated: usize,
    /// Characters in the echo.
    echoed: usize,
}

impl Choice {
    pub(crate) fn new(
        index: usize,
        generation: Generation,
        prompt: &Arc<Encoded>,
        model: &Arc<Model>,
        settings: &Settings,
    ) -> Self {
        let splitting = &settings.splitting;
        let reader = model.text.tokenizer.as_ref().map(|tokenizer| {
            let before = if splitting.starts_a_text { &[][..] } else { &prompt.tokens };
            let decoder = tokenizer.decoder(before, settings.skip_special_tokens);
            ReplyReader::new(decoder, splitting.parser.clone(), &settings.stops)
        });
        Self {
            index,
            model: Arc::clone(model),
            prompt_tokens: prompt.tokens.len(),
            generation: Some(generation),
            prompt: Some(Arc::clone(prompt)),
            reader,
            splitter: Splitter::new(splitting),
            include_stop: settings.include_stop,
            min_tokens: settings.request.min_tokens,
            generated: 0,
            echoed: prompt.echo.as_ref().map_or(0, |echo| echo.text.chars().count()),
        }
    }

    /// One piece for each token, even if it adds no text.
    pub(crate) async fn next(&mut self) -> Option<Result<Piece, ApiError>> {
        let update = match self.generation.as_mut()?.recv().await? {
            Ok(update) => update,
            Err(error) => return Some(Err(failure(&error))),
        };
        let prompt = self.prompt.take();
        let echo = prompt.as_ref().and_then(|prompt| prompt.echo.as_ref());
        let mut text = echo.map(|echo| echo.text.clone()).unwrap_or_default();
        let offset = self.echoed + self.reader.as_ref().map_or(0, ReplyReader::characters);
        self.generated += usize::from(update.token.is_some());
        let aside = self.read(update.token, update.finish, &mut text);
        let finish = self.finish(update.token, update.finish);
        if let Some(finish) = &finish {
            self.model.outcomes.record(matches!(finish, Finish::Length), self.prompt_tokens, self.generated);
            self.generation = None;
        }
        Some(Ok(Piece {
            index: self.index,
            prompt,
            prompt_logprobs: update.prompt_logprobs.unwrap_or_default(),
            cached_tokens: update.cached_tokens.unwrap_or(0),
            text,
            aside,
            tokens: Vec::from_iter(update.token),
            logprobs: Vec::from_iter(update.logprobs.map(|logprobs| (offset, logprobs))),
            ended: finish.as_ref().map(|_| Instant::now()),
            finish,
        }))
    }

    fn read(&mut self, token: Option<TokenId>, reason: Option<FinishReason>, text: &mut String) -> Aside {
        let (mut aside, mut parts) = (Aside::default(), Vec::new());
        let Some(reader) = &mut self.reader else { return aside };
        let is_stop = matches!(reason, Some(FinishReason::End | FinishReason::StopToken));
        let was_thinking = reader.parser().is_thinking();
        if let Some(token) = token.filter(|_| !is_stop || self.include_stop) {
            reader.push(token, self.generated > self.min_tokens, &mut parts);
        }
        aside.reasoning_tokens = usize::from(was_thinking || reader.parser().is_thinking());
        if reason.is_some() {
            reader.finish(reason == Some(FinishReason::End), &mut parts);
        }
        if self.splitter.calls.forced && !was_thinking && (reason.is_some() || reader.stop().is_some()) {
            // What was held back of a forced call is its markup, cut short.
            parts.retain(|part| !matches!(part, Part::Content(_)));
        }
        self.splitter.split(parts, text, &mut aside);
        aside
    }

    fn finish(&self, token: Option<TokenId>, reason: Option<FinishReason>) -> Option<Finish> {
        let finish = match (self.reader.as_ref().and_then(ReplyReader::stop), reason, token) {
            _ if self.splitter.is_full => return Some(Finish::ToolCalls),
            (Some(stop), ..) => Finish::Stop(Stop::Text(stop.to_owned())),
            (_, None, _) => return None,
            (_, Some(FinishReason::End), _) => Finish::End,
            (_, Some(FinishReason::StopToken), Some(token)) => Finish::Stop(Stop::Token(token)),
            _ => return Some(Finish::Length),
        };
        Some(match self.reader.as_ref().map(ReplyReader::parser) {
            // Clients know no other reason that says a call is not whole.
            Some(parser) if parser.is_in_arguments() => Finish::Length,
            Some(parser) if parser.calls() > 0 => Finish::ToolCalls,
            _ if self.splitter.calls.forced => Finish::Length,
            _ => finish,
        })
    }
}

/// An error that ended a running request.
fn failure(error: &Error) -> ApiError {
    let message = error.to_string().replace("\n  help:", ";");
    match error.kind {
        // A grammar may show only as it runs that it is too costly.
        ErrorKind::Unsupported => ApiError::new(StatusCode::BAD_REQUEST, excerpt(&message)),
        ErrorKind::OutOfMemory => ApiError::unavailable(message),
        _ => ApiError::internal(message),
    }
}
