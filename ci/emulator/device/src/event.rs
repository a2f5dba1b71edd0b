//! Events: points in a stream that the host or another stream can wait for.

use std::sync::{Arc, Mutex, OnceLock};
use std::time::Instant;

use crate::capture::Capture;
use crate::graph::Step;
use crate::stream::Mark;
use crate::work::Work;
use crate::{Code, Context, Error, Result, Stream, forbid_during_capture, lock};

#[derive(Clone)]
enum State {
    Fresh,
    Recorded { mark: Mark, time: Arc<OnceLock<Instant>>, was_polled: bool },
    Captured { capture: Arc<Capture>, node: usize },
}

/// A driver's event.
pub struct Event {
    /// Any stream of its context.
    home: Arc<Stream>,
    is_timed: bool,
    state: Mutex<State>,
}

impl Event {
    /// An event that stands for no work yet.
    pub fn new(context: &Context, is_timed: bool) -> Self {
        Self { home: context.default_stream(), is_timed, state: Mutex::new(State::Fresh) }
    }

    /// Makes the event stand for all that the stream holds now.
    pub fn record(&self, stream: &Arc<Stream>) -> Result {
        if !stream.is_beside(&self.home) {
            let cause = "the event and the stream belong to different contexts";
            return Err(Error::violation(Code::INVALID_HANDLE, cause));
        }
        let state = match stream.capture() {
            Some(capture) => State::Captured { node: capture.add(stream, Step::Record)?, capture },
            None => {
                let time = Arc::default();
                stream.submit(Work::Timestamp(Arc::clone(&time)))?;
                State::Recorded { mark: stream.mark(), time, was_polled: false }
            }
        };
        *lock(&self.state) = state;
        Ok(())
    }

    /// Runs the event's work.
    pub fn synchronize(&self) -> Result {
        forbid_during_capture()?;
        self.mark()?.map_or(Ok(()), |mark| mark.reach())
    }

    /// Fails with `NOT_READY` the first time that it is asked about unfinished work, and runs the work
    /// the second time. So a caller that polls gets on, and one that asks once learns nothing. Work that
    /// waits for other work goes on in the background.
    pub fn query(&self) -> Result {
        forbid_during_capture()?;
        let Some(mark) = self.mark()? else { return Ok(()) };
        let was_polled = match &mut *lock(&self.state) {
            State::Recorded { was_polled, .. } => std::mem::replace(was_polled, true),
            _ => false,
        };
        if was_polled {
            mark.hurry();
        }
        self.home.device.check()?;
        if mark.is_reached() { Ok(()) } else { Err(Error::refusal(Code::NOT_READY)) }
    }

    /// Makes a stream's later work wait for the event, which may be another card's.
    pub fn hold_back(&self, stream: &Arc<Stream>) -> Result {
        let state = lock(&self.state).clone();
        match (state, stream.capture()) {
            (State::Fresh, _) => Ok(()),
            (State::Recorded { mark, .. }, None) => stream.wait_for(mark),
            (State::Recorded { .. }, Some(capture)) => {
                Err(capture.invalidate(Code::CAPTURE_ISOLATION, "a capture cannot wait for work outside it"))
            }
            (State::Captured { capture: own, .. }, Some(other)) if !Arc::ptr_eq(&own, &other) => {
                Err(other.invalidate(Code::CAPTURE_MERGE, "the event belongs to another capture"))
            }
            (State::Captured { capture, node }, _) => stream.join(capture, node),
        }
    }

    /// The emulator's own wall time between two finished events. It says nothing about a card.
    pub fn milliseconds_since(&self, start: &Self) -> Result<f32> {
        let (start, end) = (start.time()?, self.time()?);
        let seconds = end.duration_since(start).as_secs_f32() - start.duration_since(end).as_secs_f32();
        Ok(seconds * 1e3)
    }

    fn time(&self) -> Result<Instant> {
        self.mark()?;
        match &*lock(&self.state) {
            State::Recorded { time, .. } if self.is_timed => {
                time.get().copied().ok_or(Error::refusal(Code::NOT_READY))
            }
            _ => Err(Error::violation(Code::INVALID_HANDLE, "the event is untimed or was never recorded")),
        }
    }

    fn mark(&self) -> Result<Option<Mark>> {
        match &*lock(&self.state) {
            State::Fresh => Ok(None),
            State::Recorded { mark, .. } => Ok(Some(mark.clone())),
            State::Captured { capture, .. } => {
                Err(capture.invalidate(Code::CAPTURED_EVENT, "the event was last recorded during a capture"))
            }
        }
    }
}
