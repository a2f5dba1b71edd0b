//! Stream capture, and the calls that it forbids.

use std::sync::{Arc, Mutex};
use std::thread::{self, ThreadId};
use std::time::{Duration, Instant};

use crate::graph::{Node, Step};
use crate::work::{DELAY, Work};
use crate::{Code, Context, Error, Faults, Graph, Result, Stream, lock};

/// Which threads may not make unsafe calls, such as allocating, while a capture lasts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CaptureMode {
    /// No thread may.
    Global,
    /// The capturing thread may not.
    ThreadLocal,
    /// Any thread may.
    Relaxed,
}

impl TryFrom<u32> for CaptureMode {
    type Error = Error;

    /// CUDA and HIP number the modes alike.
    fn try_from(number: u32) -> Result<Self> {
        let mode = [Self::Global, Self::ThreadLocal, Self::Relaxed].get(number as usize).copied();
        mode.ok_or_else(|| Error::violation(Code::INVALID_VALUE, format!("{number} is not a capture mode")))
    }
}

pub(crate) struct Capture {
    mode: CaptureMode,
    thread: ThreadId,
    /// The stream that began it, and those that have joined by waiting for one of its events.
    streams: Mutex<Vec<Arc<Stream>>>,
    /// `None` once the capture has been invalidated or has ended.
    nodes: Mutex<Option<Vec<Node>>>,
}

static ACTIVE: Mutex<Vec<Arc<Capture>>> = Mutex::new(Vec::new());

impl Capture {
    pub(crate) fn begin(mode: CaptureMode, origin: &Arc<Stream>) -> Arc<Self> {
        let (streams, nodes) = (Mutex::new(vec![Arc::clone(origin)]), Mutex::new(Some(Vec::new())));
        let capture = Arc::new(Self { mode, thread: thread::current().id(), streams, nodes });
        lock(&ACTIVE).push(Arc::clone(&capture));
        capture
    }

    pub(crate) fn record(&self, stream: &Arc<Stream>, work: Work) -> Result {
        self.add(stream, Step::Run(Arc::new(work))).map(drop)
    }

    /// Adds a step to a stream's branch, which is new if the stream has none yet. Returns the node's index.
    pub(crate) fn add(&self, stream: &Arc<Stream>, step: Step) -> Result<usize> {
        let mut nodes = lock(&self.nodes);
        let nodes = nodes.as_mut().ok_or(Error::refusal(Code::CAPTURE_INVALIDATED))?;
        let mut streams = lock(&self.streams);
        let branch = streams.iter().position(|known| Arc::ptr_eq(known, stream)).unwrap_or(streams.len());
        if branch == streams.len() {
            streams.push(Arc::clone(stream));
        }
        nodes.push(Node { branch, step });
        Ok(nodes.len() - 1)
    }

    pub(crate) fn invalidate(&self, code: Code, cause: &str) -> Error {
        *lock(&self.nodes) = None;
        Error::violation(code, cause)
    }

    /// Ends the capture for all of its streams, and gives them with their nodes.
    pub(crate) fn abandon(self: &Arc<Self>) -> (Vec<Arc<Stream>>, Option<Vec<Node>>) {
        lock(&ACTIVE).retain(|other| !Arc::ptr_eq(other, self));
        let nodes = lock(&self.nodes).take();
        let streams = std::mem::take(&mut *lock(&self.streams));
        streams.iter().for_each(|stream| *lock(&stream.capture) = None);
        (streams, nodes)
    }

    pub(crate) fn end(self: &Arc<Self>, on: &Arc<Stream>) -> Result<Graph> {
        if !lock(&self.streams).first().is_some_and(|origin| Arc::ptr_eq(origin, on)) {
            return Err(self.invalidate(Code::CAPTURE_UNMATCHED, "another stream began this capture"));
        }
        let (streams, nodes) = self.abandon();
        if self.mode != CaptureMode::Relaxed && self.thread != thread::current().id() {
            return Err(Error::violation(Code::CAPTURE_WRONG_THREAD, "another thread began this capture"));
        }
        let nodes = nodes.ok_or(Error::refusal(Code::CAPTURE_INVALIDATED))?;
        if !is_joined(&nodes, streams.len()) {
            let cause = "the stream that began the capture does not wait for all work on the others";
            return Err(Error::violation(Code::CAPTURE_UNJOINED, cause));
        }
        let devices = streams.iter().map(|stream| Arc::clone(&stream.device)).collect();
        Ok(Graph { nodes: nodes.into(), devices })
    }
}

/// Whether the end of the first branch depends on all work.
fn is_joined(nodes: &[Node], branches: usize) -> bool {
    // How many of the nodes come no later than the last that is awaited, in each branch.
    let mut awaited = vec![0; branches];
    awaited[0] = nodes.len();
    nodes.iter().enumerate().rev().all(|(index, node)| {
        let is_awaited = index < awaited[node.branch];
        if let (Step::Wait(record), true) = (&node.step, is_awaited) {
            let branch = nodes[*record].branch;
            awaited[branch] = awaited[branch].max(record + 1);
        }
        is_awaited || !matches!(node.step, Step::Run(_))
    })
}

impl Context {
    /// Guards a call that synchronises the whole card, which ruins a capture on it by any thread and in any
    /// mode. `slow:` stretches the call, so that a test need not be lucky to see that.
    pub fn forbid_captures_on_card(&self, call: &str) -> Result {
        let end = Instant::now() + if Faults::get()?.slows(call) { 5 * DELAY } else { Duration::ZERO };
        let is_here = |capture: &Arc<Capture>| {
            lock(&capture.streams).iter().any(|stream| Arc::ptr_eq(&stream.device, &self.device))
        };
        loop {
            let active = lock(&ACTIVE).clone();
            if let Some(capture) = active.into_iter().find(is_here) {
                let cause = format!("{call} synchronises the card during a capture on it");
                return Err(capture.invalidate(Code::CAPTURE_UNSUPPORTED, &cause));
            }
            if Instant::now() >= end {
                return Ok(());
            }
            thread::yield_now();
        }
    }
}

/// Guards a call that a graph could not replay. If a capture forbids it, both fail.
pub fn forbid_during_capture() -> Result {
    let forbids = |capture: &&Arc<Capture>| match capture.mode {
        CaptureMode::Global => true,
        CaptureMode::ThreadLocal => capture.thread == thread::current().id(),
        CaptureMode::Relaxed => false,
    };
    lock(&ACTIVE).iter().find(forbids).map_or(Ok(()), |capture| {
        Err(capture.invalidate(Code::CAPTURE_UNSUPPORTED, "this call is illegal during capture"))
    })
}
