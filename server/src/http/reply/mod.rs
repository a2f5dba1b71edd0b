//! A request's choices on their way to the client, whole or as server-sent events. The response owns
//! them, so a client that leaves cancels them.

mod backlog;
pub(crate) mod choice;
pub(crate) mod splitter;
mod submission;
pub(crate) mod usage;

use std::convert::Infallible;
use std::sync::Arc;

use axum::Json;
use axum::http::header::{CACHE_CONTROL, CONTENT_TYPE};
use axum::response::{IntoResponse, Response};
use futures_util::future::BoxFuture;
use futures_util::{FutureExt, StreamExt, stream};
use serde::Serialize;

use self::backlog::{Backlog, Pieces};
use self::choice::Piece;
use self::usage::Usage;
use crate::http::body::Body;
use crate::http::error::ApiError;
use crate::http::request::{Delivery, GenerationRequest};
use crate::http::{Model, blocking, blocking_if};

/// One API's wire format: a translation from its body to the one request type, and from the one stream of
/// [`Piece`]s to its replies.
pub(crate) trait Api: Sized + Send + 'static {
    /// Whether each event of a stream repeats all of its choice so far.
    const CUMULATIVE: bool = false;

    /// Checks a body and tokenizes its prompts.
    fn read(model: Arc<Model>, body: &Body) -> Result<(Self, GenerationRequest), ApiError>;

    /// The whole reply, or an event of a stream: one piece, or none in the event that has the usage.
    fn write<'a>(&'a self, pieces: &'a [Piece], usage: Option<Usage>) -> impl Serialize;
}

/// Answers a request to generate.
pub(crate) async fn respond<S: Api>(model: Arc<Model>, body: Body) -> Result<Response, ApiError> {
    let (reader, context) = (Arc::clone(&model), model.engine.info().max_model_len);
    let (api, GenerationRequest { jobs, delivery }) = blocking(move || S::read(reader, &body)).await?;
    let keeps = S::CUMULATIVE || delivery == Delivery::Whole;
    let backlog = Backlog::of(&jobs, context)?;
    let (usage, server_stopped) = (Usage::of(&jobs), model.requests_ended().boxed());
    let choices = submission::submit(model, jobs).await?;
    let kept = choices.iter().filter(|_| keeps).map(|_| Piece::default()).collect();
    let pieces = stream::select_all(choices.into_iter().map(|choice| {
        stream::unfold(choice, |mut choice| async { Some((choice.next().await?, choice)) }).boxed()
    }));
    let pieces = backlog.bound(pieces.boxed(), keeps);
    let reply = Reply { api, pieces, kept, server_stopped, usage };
    match delivery {
        Delivery::Whole => reply.whole().await,
        Delivery::Stream { final_usage, running_usage } => Ok(reply.events(final_usage, running_usage)),
    }
}

/// A request that the engine has accepted.
struct Reply<S> {
    api: S,
    pieces: Pieces,
    /// Each choice so far, unless its pieces are sent one by one.
    kept: Vec<Piece>,
    server_stopped: BoxFuture<'static, ()>,
    usage: Usage,
}

impl<S: Api> Reply<S> {
    async fn next(&mut self) -> Result<Option<Piece>, ApiError> {
        let piece = tokio::select! {
            biased;
            () = &mut self.server_stopped => return Err(ApiError::unavailable("the server is shutting down")),
            piece = self.pieces.next() => piece.transpose()?,
        };
        Ok(piece.inspect(|piece| self.usage.count(piece)))
    }

    async fn whole(mut self) -> Result<Response, ApiError> {
        while let Some(piece) = self.next().await? {
            self.kept[piece.index].append(piece);
        }
        let large = are_large(&self.kept);
        blocking_if(large, move || Ok(Json(self.api.write(&self.kept, Some(self.usage))).into_response()))
            .await
    }

    /// One event for each token, and no comments: some clients count the first and choke on the second.
    fn events(self, final_usage: bool, running_usage: bool) -> Response {
        const DONE: &[u8] = b"data: [DONE]\n\n";
        let events = stream::unfold(Some(self), move |reply| async move {
            let mut reply = reply?;
            let last = match reply.next().await {
                Ok(Some(piece)) => match reply.chunk(piece, running_usage).await {
                    Ok((chunk, reply)) => return Some((chunk, Some(reply))),
                    Err(error) => event(&error),
                },
                Ok(None) if final_usage => event(&reply.api.write(&[], Some(reply.usage))),
                Ok(None) => Vec::new(),
                Err(error) => event(&error),
            };
            Some(([&last, DONE].concat(), None))
        });
        let headers = [(CONTENT_TYPE, "text/event-stream; charset=utf-8"), (CACHE_CONTROL, "no-cache")];
        (headers, axum::body::Body::from_stream(events.map(Ok::<_, Infallible>))).into_response()
    }

    async fn chunk(mut self, mut piece: Piece, with_usage: bool) -> Result<(Vec<u8>, Self), ApiError> {
        let index = piece.index;
        if let Some(kept) = self.kept.get_mut(index) {
            kept.append(piece);
            piece = std::mem::take(kept);
        }
        let pieces = [piece];
        blocking_if(are_large(&pieces), move || {
            let chunk = event(&self.api.write(&pieces, with_usage.then_some(self.usage)));
            if let (Some(kept), [piece]) = (self.kept.get_mut(index), pieces) {
                *kept = piece;
            }
            Ok((chunk, self))
        })
        .await
    }
}

/// Whether writing these out could keep other streams waiting.
fn are_large(pieces: &[Piece]) -> bool {
    let scored: usize = pieces.iter().map(|piece| piece.logprobs.len() + piece.prompt_logprobs.len()).sum();
    scored > 256 || pieces.iter().map(|piece| piece.tokens.len()).sum::<usize>() > 16_384
}

fn event(data: &impl Serialize) -> Vec<u8> {
    let mut event = Vec::with_capacity(512);
    event.extend_from_slice(b"data: ");
    serde_json::to_writer(&mut event, data).expect("the wire types have only strings and numbers as keys");
    event.extend_from_slice(b"\n\n");
    event
}
