//! Streams: queues whose work runs only when somebody waits for it.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::thread;
use std::time::Duration;

use serde_json::{Value, json};

use crate::capture::Capture;
use crate::context::Device;
use crate::counters::trace_call;
use crate::graph::Step;
use crate::progress::pauses;
use crate::work::{self, Work};
use crate::{AddressSpace, CaptureMode, Code, Context, Error, Faults, Graph, Kernel, Result, lock, signal};

/// With more than this staged on the host, a stream runs its work early, as a driver's would.
const MOST_STAGED: usize = 64 << 20;
/// Uploads up to this size remember their pinned source, to name the bug if it changes.
const MOST_REMEMBERED: usize = 1 << 20;

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Default,
    Blocking,
    NonBlocking,
}

#[derive(Default)]
struct Queue {
    work: VecDeque<Arc<Work>>,
    staged_bytes: usize,
    /// Whether some thread is running the piece that came before these.
    is_running: bool,
}

/// An ordered queue of work on one card.
pub struct Stream {
    pub(crate) device: Arc<Device>,
    kind: Kind,
    queue: Mutex<Queue>,
    /// Notified when a piece of work has ended.
    advanced: Condvar,
    /// The threads that are running its work, or will when their turn comes.
    waiters: AtomicUsize,
    submitted: AtomicU64,
    finished: AtomicU64,
    pub(crate) capture: Mutex<Option<Arc<Capture>>>,
    is_destroyed: AtomicBool,
}

/// A point in a stream: everything that had been queued at some moment.
#[derive(Clone)]
pub(crate) struct Mark {
    stream: Arc<Stream>,
    count: u64,
}

impl Mark {
    /// For a trace: which stream, and how much comes before.
    fn place(&self) -> Value {
        json!([Arc::as_ptr(&self.stream).addr(), self.count])
    }

    pub(crate) fn is_reached(&self) -> bool {
        self.stream.finished.load(Ordering::Acquire) >= self.count
    }

    /// Runs the work up to the mark, and none after it.
    pub(crate) fn reach(&self) -> Result {
        self.stream.waiters.fetch_add(1, Ordering::Relaxed);
        let outcome = self.run();
        self.stream.waiters.fetch_sub(1, Ordering::Relaxed);
        outcome
    }

    /// A failure is sticky, and is returned by a later call as it would be on a card.
    pub(crate) fn reach_in_background(self) {
        // If the host has no thread to spare, the work stays queued.
        let _ = thread::Builder::new().spawn(move || self.reach());
    }

    /// Runs the work for a call that must not block: it returns as soon as any work waits for other work.
    pub(crate) fn hurry(&self) {
        let (stream, before) = (&self.stream, pauses());
        let is_pending = || !self.is_reached() && stream.device.check().is_ok();
        loop {
            // A caller that polls must not pile up threads behind work that is stuck.
            if is_pending() && stream.is_idle() {
                self.clone().reach_in_background();
            }
            let queue = lock(&stream.queue);
            if !is_pending() || pauses() != before {
                return;
            }
            drop(stream.advanced.wait_timeout(queue, Duration::from_millis(1)));
        }
    }

    fn run(&self) -> Result {
        let stream = &self.stream;
        let mut queue = lock(&stream.queue);
        loop {
            stream.device.check()?;
            if self.is_reached() {
                return Ok(());
            }
            if queue.is_running {
                queue = stream.advanced.wait(queue).unwrap_or_else(PoisonError::into_inner);
            } else if let Some(work) = queue.work.pop_front() {
                (queue.staged_bytes, queue.is_running) = (queue.staged_bytes - work.staged_bytes(), true);
                // The work may wait for what another thread has yet to queue here.
                drop(queue);
                let outcome = work.run(&stream.device);
                drop(work);
                match outcome {
                    Ok(()) => _ = stream.finished.fetch_add(1, Ordering::Release),
                    Err(error) => stream.device.kill(error),
                }
                signal();
                queue = lock(&stream.queue);
                queue.is_running = false;
                stream.advanced.notify_all();
            }
        }
    }
}

impl Stream {
    pub(crate) fn new_default(device: &Arc<Device>) -> Arc<Self> {
        Self::register(device, Kind::Default)
    }

    pub(crate) fn new(device: &Arc<Device>, is_blocking: bool) -> Arc<Self> {
        Self::register(device, if is_blocking { Kind::Blocking } else { Kind::NonBlocking })
    }

    fn register(device: &Arc<Device>, kind: Kind) -> Arc<Self> {
        let stream = Arc::new(Self {
            device: Arc::clone(device),
            kind,
            queue: Mutex::default(),
            advanced: Condvar::new(),
            waiters: AtomicUsize::new(0),
            submitted: AtomicU64::new(0),
            finished: AtomicU64::new(0),
            capture: Mutex::default(),
            is_destroyed: AtomicBool::new(false),
        });
        let mut streams = lock(&device.streams);
        streams.retain(|old| !(old.is_destroyed.load(Ordering::Relaxed) && old.mark().is_reached()));
        streams.push(Arc::clone(&stream));
        stream
    }

    /// Gives the stream up. Its queued work still runs.
    pub fn destroy(&self) {
        self.is_destroyed.store(true, Ordering::Relaxed);
        if let Some(capture) = self.capture() {
            capture.abandon();
        }
    }

    /// Notes a call with its place in the stream, and what it is `of`: a kernel's name, or an awaited place.
    fn trace(self: &Arc<Self>, call: &str, bytes: usize, of: impl FnOnce() -> Value) {
        let card = self.device.gpu.slot;
        trace_call(
            || json!({ "call": call, "bytes": bytes, "card": card, "place": self.mark().place(), "of": of() }),
        );
    }

    /// Makes later work wait for a point in another stream.
    pub(crate) fn wait_for(self: &Arc<Self>, mark: Mark) -> Result {
        if Faults::get()?.lost_waits {
            return Ok(());
        }
        self.trace("wait", 0, || mark.place());
        self.submit(Work::Wait(mark))
    }

    /// Queues a kernel.
    pub fn launch(self: &Arc<Self>, kernel: Box<dyn Kernel>) -> Result {
        self.trace("launch", 0, || kernel.name().into());
        self.submit(Work::Kernel(kernel))
    }

    /// Queues a graph.
    pub fn launch_graph(self: &Arc<Self>, graph: &Graph) -> Result {
        self.forbid_capture("launching a graph")?;
        if !Arc::ptr_eq(&self.device, &graph.devices[0]) {
            return Err(Error::violation(Code::INVALID_VALUE, "the graph was captured in another context"));
        }
        self.device.check()?;
        self.take_turn()?;
        self.trace("graph", 0, Value::default);
        if !Faults::get()?.is_idle() {
            graph.replay(self);
        }
        if Faults::get()?.eager {
            self.mark().hurry();
        }
        Ok(())
    }

    /// Queues a copy to the card. Pageable memory is read now; pinned memory is read when the copy runs.
    ///
    /// # Safety
    /// `from` must be readable for `size` bytes.
    pub unsafe fn upload(self: &Arc<Self>, to: u64, from: *const u8, size: usize) -> Result {
        if size == 0 {
            return Ok(());
        }
        self.trace("upload", size, Value::default);
        let space = AddressSpace::new(&self.device);
        let to = space.span(to, size)?;
        if space.pinned(from as u64).is_some() {
            let from = space.span(from as u64, size)?;
            let remember = size <= MOST_REMEMBERED && self.capture().is_none();
            let expected = if remember { Some(from.bytes()?.to_vec()) } else { None };
            return self.submit(Work::Copy { to, from, expected });
        }
        self.forbid_capture("a copy from pageable memory")?;
        // SAFETY: the caller vouches for the range.
        let bytes = unsafe { std::slice::from_raw_parts(from, size) }.to_vec();
        self.submit(Work::Staged { to, bytes })
    }

    /// Queues a copy to pinned memory, or makes one to pageable memory before returning.
    ///
    /// # Safety
    /// `to` must be writable for `size` bytes.
    pub unsafe fn download(self: &Arc<Self>, to: *mut u8, from: u64, size: usize) -> Result {
        if size == 0 {
            return Ok(());
        }
        self.trace("download", size, Value::default);
        let space = AddressSpace::new(&self.device);
        if space.pinned(to as u64).is_some() {
            return self.queue_copy(to as u64, from, size);
        }
        let from = space.span(from, size)?;
        self.forbid_capture("a copy to pageable memory")?;
        self.synchronize()?;
        // SAFETY: the caller vouches for the range.
        unsafe { work::read(&from, to) }
    }

    /// Queues a copy within what the card can address.
    pub fn copy(self: &Arc<Self>, to: u64, from: u64, size: usize) -> Result {
        if size == 0 {
            return Ok(());
        }
        self.trace("copy", size, Value::default);
        self.queue_copy(to, from, size)
    }

    fn queue_copy(self: &Arc<Self>, to: u64, from: u64, size: usize) -> Result {
        if to.abs_diff(from) < size as u64 {
            return Err(Error::violation(Code::INVALID_VALUE, "the two sides of a copy overlap"));
        }
        let space = AddressSpace::new(&self.device);
        let (to, from) = (space.span(to, size)?, space.span(from, size)?);
        to.allocation.is_device_target.store(true, Ordering::Relaxed);
        self.submit(Work::Copy { to, from, expected: None })
    }

    /// Queues a copy between two cards. It needs no peer access: without that it goes through the host.
    pub fn copy_between(self: &Arc<Self>, to: (&Context, u64), from: (&Context, u64), size: usize) -> Result {
        if size == 0 {
            return Ok(());
        }
        let [to, from] = [to, from].map(|(context, address)| context.address_space().span(address, size));
        self.submit(Work::Copy { to: to?, from: from?, expected: None })
    }

    /// Queues setting a range to one byte.
    pub fn fill(self: &Arc<Self>, to: u64, value: u8, size: usize) -> Result {
        if size == 0 {
            return Ok(());
        }
        self.trace("fill", size, Value::default);
        let to = AddressSpace::new(&self.device).span(to, size)?;
        to.allocation.is_device_target.store(true, Ordering::Relaxed);
        self.submit(Work::Fill { to, value })
    }

    /// Runs everything that is queued.
    pub fn synchronize(self: &Arc<Self>) -> Result {
        self.forbid_capture("waiting for the stream")?;
        self.take_turn()?;
        self.mark().reach()
    }

    /// From now on, work is recorded instead of queued.
    pub fn begin_capture(self: &Arc<Self>, mode: CaptureMode) -> Result {
        if self.kind == Kind::Default {
            return Err(Error::violation(Code::CAPTURE_UNSUPPORTED, "the default stream cannot be captured"));
        }
        let mut capture = lock(&self.capture);
        if capture.is_some() {
            return Err(Error::violation(Code::ILLEGAL_STATE, "the stream is already being captured"));
        }
        *capture = Some(Capture::begin(mode, self));
        Ok(())
    }

    /// Ends the capture. It gives a graph unless an illegal call has invalidated it.
    pub fn end_capture(self: &Arc<Self>) -> Result<Graph> {
        let not_captured = || Error::violation(Code::ILLEGAL_STATE, "the stream is not being captured");
        self.capture().ok_or_else(not_captured)?.end(self)
    }

    /// Whether work is recorded instead of queued.
    pub fn is_capturing(&self) -> bool {
        self.capture().is_some()
    }

    /// Waits for an event that was recorded in a capture, and so becomes part of that capture.
    pub(crate) fn join(self: &Arc<Self>, capture: Arc<Capture>, record: usize) -> Result {
        if self.kind == Kind::Default {
            return Err(
                capture.invalidate(Code::CAPTURE_IMPLICIT, "the default stream cannot join a capture")
            );
        }
        let is_over = |_| Error::violation(Code::CAPTURED_EVENT, "the event's capture has ended or failed");
        capture.add(self, Step::Wait(record)).map_err(is_over)?;
        *lock(&self.capture) = Some(capture);
        Ok(())
    }

    /// Whether it has work that could run, and no thread to run it.
    pub(crate) fn is_idle(self: &Arc<Self>) -> bool {
        self.waiters.load(Ordering::Relaxed) == 0 && !self.mark().is_reached() && self.device.check().is_ok()
    }

    pub(crate) fn capture(&self) -> Option<Arc<Capture>> {
        lock(&self.capture).clone()
    }

    pub(crate) fn is_beside(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.device, &other.device)
    }

    pub(crate) fn mark(self: &Arc<Self>) -> Mark {
        Mark { stream: Arc::clone(self), count: self.submitted.load(Ordering::Acquire) }
    }

    pub(crate) fn submit(self: &Arc<Self>, work: Work) -> Result {
        self.device.check()?;
        if let Some(capture) = self.capture() {
            return capture.record(self, work);
        }
        if !matches!(work, Work::Timestamp(_) | Work::Wait(_)) && Faults::get()?.is_idle() {
            return Ok(());
        }
        self.take_turn()?;
        if self.push(Arc::new(work)) > MOST_STAGED || Faults::get()?.eager {
            self.mark().hurry();
        }
        Ok(())
    }

    /// Returns the bytes that are now staged.
    pub(crate) fn push(&self, work: Arc<Work>) -> usize {
        let mut queue = lock(&self.queue);
        queue.staged_bytes += work.staged_bytes();
        queue.work.push_back(work);
        self.submitted.fetch_add(1, Ordering::Release);
        queue.staged_bytes
    }

    /// The default stream waits for all blocking streams, and each of them waits for it.
    fn take_turn(&self) -> Result {
        let partner = match self.kind {
            Kind::Default => Kind::Blocking,
            Kind::Blocking => Kind::Default,
            Kind::NonBlocking => return Ok(()),
        };
        let streams = lock(&self.device.streams).clone();
        for other in streams.iter().filter(|other| other.kind == partner) {
            if let Some(capture) = other.capture() {
                let cause = "the default stream was used while a blocking stream is being captured";
                return Err(capture.invalidate(Code::CAPTURE_IMPLICIT, cause));
            }
            let mark = other.mark();
            if !mark.is_reached() {
                self.push(Arc::new(Work::Wait(mark)));
            }
        }
        Ok(())
    }

    fn forbid_capture(&self, what: &str) -> Result {
        self.capture().map_or(Ok(()), |capture| {
            Err(capture.invalidate(Code::CAPTURE_UNSUPPORTED, &format!("{what} is illegal during capture")))
        })
    }
}
