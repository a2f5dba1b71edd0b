//! Receives bodies within a time and a memory budget, and lets only a few large ones be worked on at once.
//!
//! A large body waits its turn, and is never refused for want of room. A small one waits for nothing.

use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, BodyDataStream, Bytes, HttpBody};
use axum::extract::{Request, State};
use axum::http::StatusCode;
use axum::middleware::Next;
use axum::response::Response;
use futures_util::StreamExt;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::{Instant, timeout_at};

use crate::http::body::MAX_BYTES;
use crate::http::error::ApiError;

/// Up to here a body costs about what its connection does, and is tokenized in milliseconds.
const SMALL_BYTES: usize = 64 << 10;
/// Past here, tokenizing takes a tenth of a second or more, and several times the body's memory.
const HUGE_BYTES: usize = 1 << 20;
/// For all the bodies that are not small.
const BUDGET_BYTES: usize = 256 << 20;
/// How long a body that holds room may send nothing while others wait for room.
const PATIENCE_WHEN_FULL: Duration = Duration::from_secs(5);

/// How many threads can be busy with bodies that are not small. One of them is for huge bodies.
pub(crate) fn large_bodies_at_once() -> usize {
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    (cores / 4).clamp(1, 16) + 1
}

pub(super) struct Intake {
    patience: Duration,
    /// The budget but for `reserve`, in bytes. Bodies take it as they arrive.
    pool: Arc<Semaphore>,
    /// Room for all the rest of one body. Without it, bodies that had each taken a part of the pool could
    /// wait for one another for ever.
    reserve: Arc<Semaphore>,
    large_turns: Arc<Semaphore>,
    huge_turns: Arc<Semaphore>,
}

/// A body that keeps its share of the budget, and its turn, until the handler drops it. That may be
/// on a thread that goes on tokenizing after the client has left.
#[derive(Default)]
struct Held {
    bytes: Vec<u8>,
    pooled: Option<OwnedSemaphorePermit>,
    reserve: Option<OwnedSemaphorePermit>,
    turn: Option<OwnedSemaphorePermit>,
}

impl AsRef<[u8]> for Held {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

pub(super) async fn receive(
    State(intake): State<Arc<Intake>>,
    request: Request,
    next: Next,
) -> Result<Response, ApiError> {
    // No handler reads a safe method's body, or one that is declared to be too large.
    if request.method().is_safe() || request.body().size_hint().lower() > MAX_BYTES as u64 {
        return Ok(next.run(request).await);
    }
    let (head, body) = request.into_parts();
    let body = intake.read(body).await?;
    Ok(next.run(Request::from_parts(head, body.into())).await)
}

impl Intake {
    pub(super) fn new(patience: Duration) -> Self {
        let [pool, reserve, large_turns, huge_turns] =
            [BUDGET_BYTES - MAX_BYTES, 1, large_bodies_at_once() - 1, 1]
                .map(|permits| Arc::new(Semaphore::new(permits)));
        Self { patience, pool, reserve, large_turns, huge_turns }
    }

    /// Reads to the end, or until the body is over the limit.
    async fn read(&self, body: Body) -> Result<Bytes, ApiError> {
        let most = body.size_hint().exact().map_or(MAX_BYTES, |length| length as usize);
        let (mut chunks, mut held) = (body.into_data_stream(), Held::default());
        let mut deadline = Instant::now() + self.patience;
        while held.bytes.len() <= MAX_BYTES
            && let Some(chunk) = self.next_chunk(&mut chunks, deadline, held.is_large()).await?
        {
            let (was_large, arrived) = (held.is_large(), Instant::now());
            self.make_room(&mut held, chunk.len(), most).await;
            held.bytes.extend_from_slice(&chunk);
            // The wait for room is not the client's time, and a large body's rest gets time of its own.
            deadline = if held.is_large() == was_large { deadline } else { arrived + self.patience };
            deadline += arrived.elapsed();
        }
        if !held.is_large() {
            return Ok(held.bytes.into());
        }
        let turns = if held.bytes.len() > HUGE_BYTES { &self.huge_turns } else { &self.large_turns };
        held.turn = Some(acquire(turns, 1).await);
        Ok(Bytes::from_owner(held))
    }

    async fn next_chunk(
        &self,
        chunks: &mut BodyDataStream,
        deadline: Instant,
        holds_room: bool,
    ) -> Result<Option<Bytes>, ApiError> {
        let message = loop {
            match timeout_at(deadline.min(Instant::now() + PATIENCE_WHEN_FULL), chunks.next()).await {
                Ok(chunk) => {
                    return chunk.transpose().map_err(|error| {
                        ApiError::new(StatusCode::BAD_REQUEST, format!("the body is broken: {error}"))
                    });
                }
                Err(_) if Instant::now() >= deadline => {
                    break format!(
                        "the body did not arrive within {:?}; check its Content-Length, or raise --client-timeout",
                        self.patience
                    );
                }
                // The first body that waits is handed all that is left.
                Err(_) if holds_room && self.pool.available_permits() == 0 => {
                    break format!(
                        "the body stalled for {PATIENCE_WHEN_FULL:?} while others waited for its memory; send it again"
                    );
                }
                Err(_) => {}
            }
        };
        Err(ApiError::new(StatusCode::REQUEST_TIMEOUT, message))
    }

    /// Grows a body's buffer for `more` bytes, by a quarter at least, but not past `most` unless it must.
    async fn make_room(&self, held: &mut Held, more: usize, most: usize) {
        let (needed, capacity) = (held.bytes.len() + more, held.bytes.capacity());
        if needed <= capacity {
            return;
        }
        let most = if needed <= SMALL_BYTES { most.min(SMALL_BYTES) } else { most };
        let grown = (capacity + capacity / 4).min(most).max(needed);
        if grown > SMALL_BYTES && held.reserve.is_none() {
            let taken = held.pooled.as_ref().map_or(0, OwnedSemaphorePermit::num_permits);
            tokio::select! {
                biased;
                mut share = acquire(&self.pool, grown - taken) => {
                    held.pooled.take().into_iter().for_each(|earlier| share.merge(earlier));
                    held.pooled = Some(share);
                }
                reserve = acquire(&self.reserve, 1) => held.reserve = Some(reserve),
            }
        }
        held.bytes.reserve_exact(grown - held.bytes.len());
    }
}

impl Held {
    fn is_large(&self) -> bool {
        self.bytes.len() > SMALL_BYTES
    }
}

async fn acquire(semaphore: &Arc<Semaphore>, permits: usize) -> OwnedSemaphorePermit {
    Arc::clone(semaphore).acquire_many_owned(permits as u32).await.expect("the semaphores are never closed")
}

#[cfg(test)]
mod tests {
    use futures_util::future::join_all;
    use futures_util::{FutureExt, stream};

    use super::*;

    /// The body, unless it has to wait.
    fn read_now(intake: &Intake, bytes: usize) -> Option<Bytes> {
        intake.read(vec![b' '; bytes].into()).now_or_never().map(Result::unwrap)
    }

    #[tokio::test]
    async fn a_huge_body_that_is_being_worked_on_holds_up_only_other_huge_ones() {
        let intake = Intake::new(Duration::from_secs(60));
        let huge = read_now(&intake, HUGE_BYTES + 1).unwrap();
        assert_eq!(read_now(&intake, HUGE_BYTES + 1), None);
        assert!(read_now(&intake, HUGE_BYTES).is_some() && read_now(&intake, SMALL_BYTES).is_some());
        drop(huge);
        assert!(read_now(&intake, HUGE_BYTES + 1).is_some());
    }

    #[tokio::test]
    async fn a_spent_budget_holds_up_large_bodies_and_no_small_one() {
        let intake = Intake::new(Duration::from_secs(60));
        let start = Bytes::from(vec![0; MAX_BYTES]);
        let unfinished = || {
            let start = stream::iter([Ok::<_, axum::Error>(start.clone())]);
            Box::pin(intake.read(Body::from_stream(start.chain(stream::pending()))))
        };
        let mut uploads: Vec<_> = (0..BUDGET_BYTES / MAX_BYTES).map(|_| unfinished()).collect();
        assert!(uploads.iter_mut().all(|upload| upload.now_or_never().is_none()));
        assert_eq!(read_now(&intake, SMALL_BYTES + 1), None);
        assert!(read_now(&intake, SMALL_BYTES).is_some());
        uploads.pop();
        assert!(read_now(&intake, SMALL_BYTES + 1).is_some());
    }

    #[tokio::test]
    async fn bodies_that_arrive_side_by_side_and_each_hold_a_part_of_the_budget_all_finish() {
        const CHUNK_BYTES: usize = 1 << 20;
        let (intake, chunk) = (Intake::new(Duration::from_secs(600)), Bytes::from(vec![0; CHUNK_BYTES]));
        let upload = async || {
            let chunks = stream::repeat(chunk.clone()).take(MAX_BYTES / CHUNK_BYTES).then(async |chunk| {
                tokio::task::yield_now().await;
                Ok::<_, axum::Error>(chunk)
            });
            intake.read(Body::from_stream(chunks)).await.unwrap().len()
        };
        let uploads = join_all((0..3 * BUDGET_BYTES / MAX_BYTES).map(|_| upload()));
        let lengths =
            timeout_at(Instant::now() + Duration::from_secs(120), uploads).await.expect("a deadlock");
        assert!(lengths.iter().all(|&length| length == MAX_BYTES));
        assert_eq!(intake.pool.available_permits(), BUDGET_BYTES - MAX_BYTES);
    }
}
