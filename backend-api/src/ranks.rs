//! Makes one executor of several, each on its own thread, so that none waits for another's launches.

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::JoinHandle;
use std::time::Duration;

use crate::{
    BlockId, BufferId, Buffers, Error, ErrorKind, Executor, Form, KernelUse, Masks, Result, Sampled, Step,
};

/// One executor over `executors`, which are in rank order.
///
/// When a rank fails, `abort` is called once, and must end any wait of the others for it. The error
/// that is reported is the first. Ranks that draw different tokens have failed too.
pub fn join_ranks(
    executors: Vec<Box<dyn Executor>>,
    abort: impl Fn() + Send + 'static,
) -> Result<Box<dyn Executor>> {
    let (answer, answers) = sync_channel(executors.len());
    let mut ranks = Ranks { workers: vec![], answers, abort: Box::new(abort), failure: None };
    for (index, executor) in executors.into_iter().enumerate() {
        let (jobs, inbox) = sync_channel::<Job>(1);
        let (step, masks) = Default::default();
        let state = Arc::new(Mutex::new(RankState { executor, step, masks, results: vec![], times: vec![] }));
        let (own, answer) = (state.clone(), answer.clone());
        let serve = move || {
            for job in inbox {
                let outcome = catch_unwind(AssertUnwindSafe(|| job(&mut lock(&own))));
                let panicked = |_| Err(Error::new(ErrorKind::Device, "its thread panicked"));
                let _ = answer.send((index, outcome.unwrap_or_else(panicked)));
            }
        };
        let thread =
            std::thread::Builder::new().name(format!("rank {index}")).spawn(serve).map_err(|error| {
                Error::new(ErrorKind::Device, format!("cannot start a thread for rank {index}: {error}"))
            })?;
        ranks.workers.push(Worker { jobs, state, thread });
    }
    Ok(Box::new(ranks))
}

/// A rank's executor, with the arguments and results of its jobs.
struct RankState {
    executor: Box<dyn Executor>,
    step: Step,
    masks: Masks,
    results: Vec<Sampled>,
    times: Vec<Duration>,
}

type Job = fn(&mut RankState) -> Result<()>;

struct Worker {
    jobs: SyncSender<Job>,
    state: Arc<Mutex<RankState>>,
    thread: JoinHandle<()>,
}

/// A panic has been reported as an error by the time that anybody finds the lock poisoned.
fn lock(state: &Mutex<RankState>) -> MutexGuard<'_, RankState> {
    state.lock().unwrap_or_else(PoisonError::into_inner)
}

struct Ranks {
    workers: Vec<Worker>,
    answers: Receiver<(usize, Result<()>)>,
    abort: Box<dyn Fn() + Send>,
    failure: Option<Error>,
}

impl Ranks {
    fn states(&self) -> impl Iterator<Item = MutexGuard<'_, RankState>> {
        self.workers.iter().map(|worker| lock(&worker.state))
    }

    fn first(&self) -> MutexGuard<'_, RankState> {
        lock(&self.workers[0].state)
    }

    fn fail(&mut self, rank: usize, mut error: Error) {
        if self.failure.is_none() {
            error.message = format!("rank {rank} of {} failed: {}", self.workers.len(), error.message);
            self.failure = Some(error);
            (self.abort)();
        }
    }

    /// Runs a job on every rank at once, and waits for all.
    fn everywhere(&mut self, job: Job) -> Result<()> {
        if self.failure.is_none() {
            let started = self.workers.iter().filter(|worker| worker.jobs.send(job).is_ok()).count();
            for _ in 0..started {
                match self.answers.recv() {
                    Ok((rank, Err(error))) => self.fail(rank, error),
                    Ok((_, Ok(()))) | Err(_) => {}
                }
            }
        }
        self.failure.clone().map_or(Ok(()), Err)
    }
}

impl Executor for Ranks {
    fn forward(&mut self, step: &Step) -> Result<()> {
        self.states().for_each(|mut state| state.step.copy_from(step));
        self.everywhere(|state| state.executor.forward(&state.step))
    }

    fn sample(&mut self, masks: &Masks) -> Result<()> {
        self.states().for_each(|mut state| state.masks.copy_from(masks));
        self.everywhere(|state| state.executor.sample(&state.masks))
    }

    fn wait(&mut self, results: &mut Vec<Sampled>) -> Result<()> {
        self.everywhere(|state| state.executor.wait(&mut state.results))?;
        results.clone_from(&self.first().results);
        // Each rank feeds itself its own draws, so one that differs would spoil every later sum.
        let token = |sampled: &Sampled| sampled.token;
        let stray =
            self.states().position(|state| !state.results.iter().map(token).eq(results.iter().map(token)));
        if let Some(rank) = stray {
            let error = Error::new(ErrorKind::Device, "it drew other tokens than rank 0");
            self.fail(rank, error.help("run `everyarch check` with the same -tp"));
        }
        self.failure.clone().map_or(Ok(()), Err)
    }

    fn profile(&mut self, step: &Step, results: &mut Vec<Sampled>) -> Result<Vec<Duration>> {
        self.states().for_each(|mut state| state.step.copy_from(step));
        self.everywhere(|state| {
            state.executor.profile(&state.step, &mut state.results).map(|times| state.times = times)
        })?;
        results.clone_from(&self.first().results);
        Ok(self.first().times.clone())
    }

    fn discard(&mut self, blocks: Range<BlockId>) {
        self.states().for_each(|mut state| state.executor.discard(blocks.clone()));
    }

    fn buffers(&mut self) -> Option<&mut dyn Buffers> {
        Some(self)
    }

    fn form(&self) -> Form {
        if self.states().all(|state| state.executor.form() == Form::Tuned) {
            Form::Tuned
        } else {
            Form::Plain
        }
    }

    fn kernels(&self) -> Vec<KernelUse> {
        let mut all: Vec<KernelUse> = vec![];
        for used in self.states().flat_map(|state| state.executor.kernels()) {
            match all.iter_mut().find(|known| known.kernel == used.kernel) {
                Some(known) => known.launches += used.launches,
                None => all.push(used),
            }
        }
        all
    }

    fn graph_replays(&self) -> Option<u64> {
        self.first().executor.graph_replays()
    }

    fn collectives(&self) -> Option<String> {
        self.first().executor.collectives()
    }
}

fn buffers(state: &mut RankState) -> Result<&mut dyn Buffers> {
    state.executor.buffers().ok_or_else(|| Error::new(ErrorKind::Unsupported, "a rank has no buffers"))
}

impl Buffers for Ranks {
    fn write(&mut self, buffer: BufferId, values: &[f32]) -> Result<()> {
        self.states().try_for_each(|mut state| buffers(&mut state)?.write(buffer, values))
    }

    fn read(&mut self, buffer: BufferId, rows: usize) -> Result<Vec<f32>> {
        buffers(&mut self.first())?.read(buffer, rows)
    }
}

impl Drop for Ranks {
    /// Each executor is dropped on its own thread, because one may wait for another's queued work.
    fn drop(&mut self) {
        let threads: Vec<_> = self
            .workers
            .drain(..)
            .map(|Worker { jobs, state, thread }| {
                drop((state, jobs));
                thread
            })
            .collect();
        for thread in threads {
            let _ = thread.join();
        }
    }
}
