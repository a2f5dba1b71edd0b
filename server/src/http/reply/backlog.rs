//! Bounds the logprobs that a reply holds: all of them until a whole reply is sent, and in a stream, those
//! that its client has yet to read.

use std::sync::Arc;

use everyarch_backend_api::MAX_TOP_LOGPROBS;
use futures_util::stream::{self, BoxStream};
use futures_util::{Stream, StreamExt};
use tokio::sync::{Semaphore, mpsc};

use super::choice::Piece;
use crate::http::error::ApiError;
use crate::http::request::Job;

/// Each takes about a hundred bytes.
const MAX_LOGPROBS: usize = 1 << 22;
/// What a piece takes by itself while it waits to be read, in logprobs.
const QUEUED_PIECE: usize = 5;

pub(crate) type Pieces = BoxStream<'static, Result<Piece, ApiError>>;

/// What a request's logprobs may come to.
pub(crate) struct Backlog {
    /// The field that asks for them.
    param: &'static str,
    may_overflow: bool,
}

impl Backlog {
    /// Refuses a request for more than the limit. A reply with no length of its own may run to the end of
    /// the context, but seldom does, so its logprobs are counted as they come.
    pub(crate) fn of(jobs: &[Job], context: usize) -> Result<Self, ApiError> {
        // Values beyond the engine's limits are left for it to name.
        let entries =
            |alternatives: Option<usize>| alternatives.map_or(0, |count| count.min(MAX_TOP_LOGPROBS) + 1);
        let (mut asked, mut most) = (0, 0);
        for Job { prompt, settings } in jobs {
            let (request, length) = (&settings.request, prompt.tokens.len().min(context));
            let count = |tokens: usize| {
                let generated = tokens.min(context - length);
                (length * entries(request.prompt_logprobs) + generated * entries(request.logprobs))
                    * settings.n
            };
            let longest = request.max_tokens.or(settings.default_max_tokens).unwrap_or(context);
            let is_chosen = request.max_tokens.is_some() || request.ignore_eos;
            asked += count(if is_chosen { longest } else { request.min_tokens });
            most += count(longest.max(request.min_tokens));
        }
        let param = jobs[0].settings.name_of("logprobs");
        if asked > MAX_LOGPROBS {
            let message = format!(
                "the reply could hold {asked} logprobs, and the most is {MAX_LOGPROBS}; ask for fewer choices, \
                 tokens or alternatives"
            );
            return Err(ApiError::invalid(param, message));
        }
        Ok(Self { param, may_overflow: most > MAX_LOGPROBS })
    }

    /// Ends `pieces` with an error if the limit is passed. `keeps` says that the reader holds on to them.
    pub(crate) fn bound(self, pieces: Pieces, keeps: bool) -> Pieces {
        if !self.may_overflow {
            return pieces;
        }
        let logprobs = |piece: &Piece| {
            let positions = piece.logprobs.iter().map(|(_, position)| position).chain(&piece.prompt_logprobs);
            positions.map(|position| position.top.len() + 1).sum()
        };
        let message = format!(
            "the reply was ended when it held {MAX_LOGPROBS} logprobs that its client had not been sent; ask for \
             fewer choices, tokens or alternatives, or read a stream as it comes"
        );
        read_ahead(pieces, MAX_LOGPROBS, logprobs, keeps, ApiError::invalid(self.param, message)).boxed()
    }
}

/// Takes `items` as they come, since the engine would queue them out of sight. Past `limit`, it drops
/// `items`, and the reader gets `overflow` after those that were taken.
fn read_ahead<T: Send + 'static, E: Send + 'static>(
    mut items: BoxStream<'static, Result<T, E>>,
    limit: usize,
    size: fn(&T) -> usize,
    keeps: bool,
    overflow: E,
) -> impl Stream<Item = Result<T, E>> {
    let (sender, receiver) = mpsc::unbounded_channel();
    let room = Arc::new(Semaphore::new(limit));
    tokio::spawn(async move {
        while let Some(item) = tokio::select! { item = items.next() => item, () = sender.closed() => None } {
            let size = item.as_ref().map_or(0, size);
            let Ok(mut share) = Arc::clone(&room).try_acquire_many_owned((size + QUEUED_PIECE) as u32) else {
                let _ = sender.send((Err(overflow), None));
                return;
            };
            if keeps && let Some(kept) = share.split(size) {
                kept.forget();
            }
            let _ = sender.send((item, Some(share)));
        }
    });
    stream::unfold(receiver, async |mut receiver| Some((receiver.recv().await?.0, receiver)))
}

#[cfg(test)]
mod tests {
    use super::*;

    const LIMIT: usize = 10 * (1 + QUEUED_PIECE);

    /// What a reader gets of 100 items that come one at a time, if it reads after each `burst` of them.
    async fn read(burst: usize, keeps: bool) -> (usize, Option<&'static str>) {
        let (sender, receiver) = mpsc::channel(1);
        let items =
            stream::unfold(receiver, async |mut receiver| Some((Ok(receiver.recv().await?), receiver)));
        let mut reader = read_ahead(items.boxed(), LIMIT, |()| 1, keeps, "full").boxed();
        for sent in (0..100).step_by(burst) {
            for _ in 0..burst {
                let _ = sender.send(()).await;
            }
            // Waits until the last has been taken.
            drop(sender.reserve().await);
            for index in sent..sent + burst {
                if let Err(error) = reader.next().await.unwrap() {
                    assert!(sender.is_closed() && reader.next().await.is_none());
                    return (index, Some(error));
                }
            }
        }
        drop(reader);
        sender.closed().await;
        (100, None)
    }

    #[tokio::test]
    async fn only_what_is_unread_or_kept_counts_and_an_overflow_is_an_error_that_cancels_the_rest() {
        assert_eq!(read(10, false).await, (100, None));
        assert_eq!(read(11, false).await, (10, Some("full")));
        assert_eq!(read(1, true).await, (LIMIT - QUEUED_PIECE, Some("full")));
    }
}
