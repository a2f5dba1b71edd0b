//! The handle that callers hold, and the thread behind it.

mod budget;
mod callers;
mod generation;
mod guides;
mod host_memory;
mod latencies;
mod memory;
mod options;
mod sizing;
mod start;
mod status;
mod step_loop;
#[cfg(test)]
mod tests;
mod trace;
mod warm_up;
mod watchdog;

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;
use std::time::Duration;

use everyarch_backend_api::{Error, ErrorKind, Peaks, Program, Result};
use tokio::sync::watch;

use self::callers::Callers;
pub use self::generation::Generation;
pub use self::latencies::{Histogram, Latencies};
pub use self::options::EngineOptions;
pub use self::sizing::Sizing;
pub use self::status::{EngineInfo, Hold, Kernels, Stats};
use self::step_loop::{Command, Submission};
use self::trace::Recorder;
pub use self::trace::{Trace, TracedStep, Tracing};
use crate::request::Rules;
use crate::scheduler::RequestId;
use crate::{CostModel, Request, RequestError};

/// How often a caller who waits for the engine's thread looks whether that has hung.
const PATIENCE: Duration = Duration::from_millis(2);
/// How long a failed engine gets to free its device.
const LAST_WAIT: Duration = Duration::from_secs(2);

/// A model running on a device. Clones share it, and it stops when the last clone and the last
/// [`Generation`] are dropped.
#[derive(Clone, Debug)]
pub struct Engine(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    info: EngineInfo,
    programs: Vec<Program>,
    rules: Rules,
    seed: u64,
    submitted: AtomicU64,
    commands: mpsc::Sender<Command>,
    stats: watch::Receiver<Stats>,
    callers: Arc<Callers>,
    thread: JoinHandle<()>,
}

impl Engine {
    /// Checks a request and queues it. It never blocks.
    pub fn submit(&self, request: Request) -> std::result::Result<Generation, RequestError> {
        Ok(self.submit_all([request])?.remove(0))
    }

    /// Queues all of the requests between two steps, or none of them if one is refused. Equal
    /// prompts are computed once, and share their blocks.
    pub fn submit_all(
        &self,
        requests: impl IntoIterator<Item = Request>,
    ) -> std::result::Result<Vec<Generation>, RequestError> {
        let mut submissions = Vec::new();
        for mut request in requests {
            let (number, guidance) =
                (self.0.submitted.fetch_add(1, Ordering::Relaxed), guides::Guidance::of(&request));
            request.prompt.shrink_to_fit();
            // Rotated, so that neighbouring engine seeds do not give the same requests' seeds, shifted.
            let request = self.0.rules.check(request, self.0.seed.rotate_left(32) ^ !number)?;
            submissions.push(Submission { id: RequestId(number), request, guidance });
        }
        let lengths: Vec<_> = submissions.iter().map(|one| (one.id, one.request.prompt.len())).collect();
        let receivers = self.0.callers.open(&lengths)?;
        self.send(Command::Submit(submissions));
        let generation = |((id, _), receiver)| Generation::new(id, self.clone(), receiver);
        Ok(lengths.into_iter().zip(receivers).map(generation).collect())
    }

    /// What was decided at start-up.
    pub fn info(&self) -> &EngineInfo {
        &self.0.info
    }

    /// Each rank's ops.
    pub fn programs(&self) -> &[Program] {
        &self.0.programs
    }

    /// The load as of the latest step. It never waits for the device.
    pub fn stats(&self) -> Stats {
        let stats = *self.0.stats.borrow();
        match self.0.has_failed() {
            true => Stats { running: 0, waiting: 0, kv_tokens: 0, held_by: None, ..stats },
            false => stats,
        }
    }

    /// How long requests have waited. It never waits for the device.
    pub fn latencies(&self) -> Latencies {
        self.0.callers.latencies()
    }

    /// Which kernels have run. It blocks for up to a step.
    pub fn kernels(&self) -> Result<Kernels> {
        self.ask(Command::Kernels)
    }

    /// The time of a step, as fitted to those that have run. It blocks for up to a step.
    pub fn cost(&self) -> Result<CostModel> {
        self.ask(Command::Cost)
    }

    /// Measures the device's rates between two steps, which holds up every request meanwhile.
    pub fn peaks(&self) -> Result<Peaks> {
        self.ask(Command::Peaks)?
    }

    /// Times the ops of the next steps, up to `max_steps` of them. Those steps are slower.
    pub fn trace(&self, max_steps: usize) -> Tracing {
        let (recorder, tracing) = Recorder::new(max_steps);
        self.send(Command::Trace(recorder));
        tracing
    }

    /// Forgets the prefixes that are cached now, before any request that is submitted after this.
    pub fn reset_prefix_cache(&self) {
        self.send(Command::ResetPrefixCache);
    }

    /// The error that stopped the engine, if one has. From then on every request ends with it.
    pub fn failure(&self) -> Option<Error> {
        self.0.callers.failure.borrow().clone()
    }

    /// Waits until an error or a hung step stops the engine, which may be never.
    pub async fn failed(&self) -> Error {
        let _ = self.0.callers.failure.subscribe().wait_for(Option::is_some).await;
        self.cause_of_failure()
    }

    fn cause_of_failure(&self) -> Error {
        self.failure().unwrap_or_else(|| Error::new(ErrorKind::Device, "the engine has stopped"))
    }

    fn cancel(&self, id: RequestId) {
        self.0.callers.close(id);
        self.send(Command::Cancel(id));
    }

    fn ask<T>(&self, question: fn(mpsc::Sender<T>) -> Command) -> Result<T> {
        let (reply, answer) = mpsc::channel();
        self.send(question(reply));
        loop {
            match answer.recv_timeout(PATIENCE) {
                Ok(answer) => return Ok(answer),
                Err(mpsc::RecvTimeoutError::Timeout) if !self.0.has_failed() => {}
                Err(_) => return Err(self.cause_of_failure()),
            }
        }
    }

    /// A failed engine drops the command, and whoever waits for its answer finds the cause.
    fn send(&self, command: Command) {
        let _ = self.0.commands.send(command);
    }
}

impl Shared {
    fn has_failed(&self) -> bool {
        self.callers.failure.borrow().is_some()
    }
}

impl Drop for Shared {
    /// Waits for the thread, so that the device's memory is free again when this returns. One that hangs
    /// on a failed device is left behind.
    fn drop(&mut self) {
        let _ = self.commands.send(Command::Stop);
        let mut left = LAST_WAIT;
        while !self.thread.is_finished() && !left.is_zero() {
            std::thread::sleep(PATIENCE);
            if self.has_failed() {
                left = left.saturating_sub(PATIENCE);
            }
        }
    }
}
