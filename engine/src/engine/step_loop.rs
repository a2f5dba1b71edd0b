//! The thread that owns the device: it takes commands, keeps two steps in flight, and hands out tokens.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use everyarch_backend_api::{
    Backend, DType, Error, ErrorKind, Masks, Peaks, Result, Runner, STEPS_IN_FLIGHT, Step, StepResult,
};
use tokio::sync::watch;

use super::callers::Callers;
use super::guides::{Guidance, Guides};
use super::host_memory::{self, HostMemory};
use super::trace::Recorder;
use super::watchdog::Watchdog;
use super::{Kernels, Stats};
use crate::request::ValidRequest;
use crate::scheduler::{Event, NotFinite, RequestId, Scheduler};
use crate::{Cost, CostModel, Update, Work};

/// The most commands that are obeyed between two steps, so that a flood of arrivals stalls no stream.
const COMMANDS_PER_STEP: usize = 2048;
/// Nothing is queued behind a step that takes longer, in seconds. The device then waits for the host for a
/// small share of its time, and whoever arrives meanwhile gets into the very next step.
const LONE_STEP: f64 = 0.15;

pub(super) enum Command {
    Submit(Vec<Submission>),
    Cancel(RequestId),
    Kernels(mpsc::Sender<Kernels>),
    Cost(mpsc::Sender<CostModel>),
    Peaks(mpsc::Sender<Result<Peaks>>),
    Trace(Recorder),
    ResetPrefixCache,
    /// A mask is done, or it is time to look at the host's memory.
    Wake,
    Stop,
}

pub(super) struct Submission {
    pub(super) id: RequestId,
    pub(super) request: ValidRequest,
    pub(super) guidance: Option<Box<Guidance>>,
}

/// What the loop is given.
pub(super) struct Parts {
    // Dropped before the runner, so that callers who wait for an answer are let go even if freeing the
    // device hangs.
    pub(super) inbox: mpsc::Receiver<Command>,
    pub(super) runner: Runner,
    pub(super) backend: Box<dyn Backend>,
    pub(super) scheduler: Scheduler,
    /// Where the KV pool is not allocated up front.
    pub(super) host_memory: Option<HostMemory>,
    pub(super) cost: CostModel,
    pub(super) guides: Guides,
    pub(super) watchdog: Watchdog,
    pub(super) callers: Arc<Callers>,
    pub(super) stats: watch::Sender<Stats>,
}

/// A step that the device has been given.
struct Flight {
    work: Work,
    given: Instant,
}

pub(super) struct StepLoop {
    parts: Parts,
    flights: VecDeque<Flight>,
    recorders: Vec<Recorder>,
    /// Answered once no step is in flight.
    peaks_wanted: Vec<mpsc::Sender<Result<Peaks>>>,
    /// When the last step's results came.
    landed: Instant,
    /// Time with a step in flight, and the part of it spent waiting for the device.
    busy: Duration,
    waited: Duration,
    step: Step,
    masks: Masks,
    results: StepResult,
    events: Vec<Event>,
}

impl StepLoop {
    pub(super) fn new(parts: Parts) -> Self {
        let (flights, recorders, peaks_wanted, busy, waited) = Default::default();
        let (step, masks, results, events) = Default::default();
        let landed = Instant::now();
        Self { parts, flights, recorders, peaks_wanted, landed, busy, waited, step, masks, results, events }
    }

    /// Serves until it is stopped or fails.
    pub(super) fn run(mut self) {
        let outcome = catch_unwind(AssertUnwindSafe(|| self.serve())).unwrap_or_else(|panic| {
            let text =
                panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
            Err(Error::new(
                ErrorKind::Device,
                format!("the engine panicked: {}", text.unwrap_or("no message")),
            ))
        });
        // Freeing a device in trouble can hang too.
        self.parts.watchdog.expect(0.0);
        if let Err(error) = outcome {
            self.parts.callers.fail(error);
        }
    }

    fn serve(&mut self) -> Result<()> {
        let mut is_stuck = true;
        while self.take_commands(is_stuck) {
            self.recorders.retain(Recorder::is_recording);
            let is_traced = !self.recorders.is_empty();
            if self.flights.is_empty() {
                let Parts { backend, runner, .. } = &self.parts;
                self.peaks_wanted
                    .drain(..)
                    .for_each(|reply| drop(reply.send(backend.peaks_for(runner.program()))));
            }
            if let Parts { host_memory: Some(memory), backend, runner, scheduler, .. } = &mut self.parts {
                memory.tend(backend.as_ref(), runner, scheduler)?;
            }
            let must_drain =
                is_traced || !self.peaks_wanted.is_empty() || self.expected_seconds() > LONE_STEP;
            let planned = (!must_drain || self.flights.is_empty()) && self.plan();
            self.publish();
            if planned && is_traced && self.parts.scheduler.guided_draws().is_empty() {
                self.profile()?;
            } else if planned {
                self.launch()?;
            }
            let starved = if planned { None } else { self.parts.scheduler.starved() };
            let refusal = self.parts.host_memory.as_mut().and_then(|memory| memory.give_up(starved));
            is_stuck = !planned
                && self.flights.is_empty()
                && self.parts.guides.failed.is_empty()
                && refusal.is_none();
            refusal.into_iter().for_each(|(id, error)| self.fail(id, error));
            let may_wait =
                self.parts.scheduler.is_idle() || !self.parts.guides.is_empty() || starved.is_some();
            assert!(!is_stuck || may_wait, "requests wait, but none can run");
            if self.flights.len() == STEPS_IN_FLIGHT || (!planned && !self.flights.is_empty()) {
                self.land()?;
            }
        }
        // The device may be using memory that dropping the runner frees.
        self.parts.watchdog.expect(self.expected_seconds());
        self.flights.iter().try_for_each(|_| self.parts.runner.wait(&mut self.results))
    }

    fn plan(&mut self) -> bool {
        let Parts { scheduler, cost, guides, .. } = &mut self.parts;
        scheduler.plan(&mut self.step, cost, &mut |id, is_drawing| guides.may_draw(id, is_drawing))
    }

    fn expected_seconds(&self) -> f64 {
        self.flights.iter().map(|flight| self.parts.cost.seconds(&flight.work)).sum()
    }

    fn take_off(&mut self) {
        self.flights.push_back(Flight {
            work: Work::of(&self.step, self.parts.runner.program().window()),
            given: Instant::now(),
        });
        self.parts.watchdog.expect(self.expected_seconds());
    }

    /// Gives the device the step that was planned.
    fn launch(&mut self) -> Result<()> {
        self.take_off();
        self.parts.runner.forward(&self.step)?;
        self.masks.clear();
        if !self.parts.scheduler.guided_draws().is_empty() {
            // Its masks follow from the tokens of the step before it.
            if self.flights.len() > 1 {
                self.land()?;
            }
            let seconds = self.expected_seconds();
            let Parts { scheduler, guides, .. } = &mut self.parts;
            guides.masks(scheduler.guided_draws(), seconds, &mut self.masks);
            scheduler.hold(&self.masks.held);
        }
        self.parts.runner.sample(&self.masks)
    }

    /// Waits for the oldest step.
    fn land(&mut self) -> Result<()> {
        self.parts.watchdog.expect(self.expected_seconds());
        let asked = Instant::now();
        self.parts.runner.wait(&mut self.results)?;
        let (work, took) = self.commit(asked, &[]);
        // A redraw runs no layer, and would make steps look cheap.
        if work.tokens > 0 {
            self.parts.cost.observe(&work, took);
        }
        Ok(())
    }

    /// Runs the step that was planned by itself, timing its ops.
    fn profile(&mut self) -> Result<()> {
        self.take_off();
        let asked = Instant::now();
        let ops = self.parts.runner.profile(&self.step, &mut self.results)?;
        self.commit(asked, &ops);
        Ok(())
    }

    /// Hands out the oldest step's results, and gives its work and the gap that it made in a stream.
    fn commit(&mut self, asked: Instant, ops: &[Duration]) -> (Work, Duration) {
        let Flight { work, given } = self.flights.pop_front().expect("a step is in flight");
        let started = given.max(self.landed);
        self.landed = Instant::now();
        let took = self.landed - started;
        self.busy += took;
        self.waited += self.landed - asked;
        if work.tokens > 0 {
            self.recorders.iter_mut().for_each(|recorder| recorder.record(started, took, work, ops));
        }
        self.parts.scheduler.commit(&self.results, &mut self.events);
        self.publish();
        (work, took)
    }

    /// Obeys what has arrived, first sleeping until something has if `is_stuck`. Returns whether to go on.
    fn take_commands(&mut self, is_stuck: bool) -> bool {
        let Parts { inbox, runner, scheduler, host_memory, cost, guides, watchdog, .. } = &mut self.parts;
        let first = is_stuck.then(|| {
            watchdog.rest();
            // Memory that is held, or waited for, is looked after while nothing runs.
            let has_stake =
                host_memory.is_some() && (scheduler.resident_blocks() > 0 || !scheduler.is_idle());
            match inbox.recv_timeout(if has_stake { host_memory::PERIOD } else { Duration::MAX }) {
                Ok(command) => command,
                Err(mpsc::RecvTimeoutError::Timeout) => Command::Wake,
                Err(mpsc::RecvTimeoutError::Disconnected) => Command::Stop,
            }
        });
        for command in first.into_iter().chain(inbox.try_iter().take(COMMANDS_PER_STEP)) {
            match command {
                Command::Submit(submissions) => {
                    for Submission { id, request, guidance } in submissions {
                        guidance.into_iter().for_each(|guidance| guides.add(id, guidance));
                        scheduler.add(id, request, &mut self.events);
                    }
                }
                Command::Cancel(id) => {
                    guides.remove(id);
                    scheduler.cancel(id);
                }
                Command::Kernels(reply) => {
                    let _ =
                        reply.send(Kernels { used: runner.kernels(), graph_replays: runner.graph_replays() });
                }
                Command::Cost(reply) => drop(reply.send(cost.clone())),
                Command::Peaks(reply) => self.peaks_wanted.push(reply),
                Command::Trace(recorder) => self.recorders.push(recorder),
                Command::ResetPrefixCache => {
                    scheduler.reset_prefix_cache();
                    host_memory.iter_mut().for_each(HostMemory::flush);
                }
                Command::Wake => {}
                Command::Stop => return false,
            }
        }
        guides.collect();
        for (id, error) in std::mem::take(&mut guides.failed) {
            self.fail(id, error);
        }
        true
    }

    /// Ends one request with an error.
    fn fail(&mut self, id: RequestId, error: Error) {
        self.parts.guides.remove(id);
        self.parts.scheduler.cancel(id);
        self.parts.callers.deliver([(id, Err(error))].into_iter());
    }

    /// The counts go out first, so that a caller who has an update finds it counted.
    fn publish(&mut self) {
        let Parts { scheduler, guides, callers, stats, runner, .. } = &mut self.parts;
        stats.send_replace(Stats { busy: self.busy, host: self.busy - self.waited, ..scheduler.stats() });
        if self.events.is_empty() {
            return;
        }
        if !guides.is_empty() {
            for (id, outcome) in &self.events {
                match outcome {
                    Ok(Update { token, finish: None, .. }) => guides.advance(*id, *token),
                    _ => guides.remove(*id),
                }
            }
        }
        let (events, dtype) = (self.events.drain(..), runner.program().dtype());
        callers.deliver(events.map(|(id, outcome)| (id, outcome.map_err(|NotFinite| not_finite(dtype)))));
    }
}

fn not_finite(dtype: DType) -> Error {
    Error::new(ErrorKind::Invalid, format!("the model's logits for this request are not finite in {dtype}"))
        .help(match dtype {
            DType::F16 => "the model may overflow float16: use --dtype bfloat16, on a device that has it",
            DType::BF16 | DType::F32 => "check the checkpoint for damaged weights",
        })
}
