//! Makes one runner of several, each on its own thread, so that none waits for another's launches.

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::JoinHandle;
use std::time::Duration;

use crate::{BlockId, BufferId, Error, ErrorKind, Form, KernelUse, Masks, Result, Runner, Sampled, Step};

/// One runner over `runners`, which are in rank order.
///
/// When a rank fails, `abort` is called once, and must end any wait of the others for it. The error
/// that is reported is the first. Ranks that draw different tokens have failed too.
pub fn join_ranks(
    runners: Vec<Box<dyn Runner>>,
    abort: impl Fn() + Send + 'static,
) -> Result<Box<dyn Runner>> {
    let (answer, answers) = sync_channel(runners.len());
    let mut ranks = Ranks { workers: vec![], answers, abort: Box::new(abort), failure: None };
    for (index, runner) in runners.into_iter().enumerate() {
        let (jobs, inbox) = sync_channel::<Job>(1);
        let (step, masks) = Default::default();
        let desk = Arc::new(Mutex::new(Desk { runner, step, masks, results: vec![], times: vec![] }));
        let (own, answer) = (desk.clone(), answer.clone());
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
        ranks.workers.push(Worker { jobs, desk, thread });
    }
    Ok(Box::new(ranks))
}

/// A rank's runner, with the arguments and results of its jobs.
struct Desk {
    runner: Box<dyn Runner>,
    step: Step,
    masks: Masks,
    results: Vec<Sampled>,
    times: Vec<Duration>,
}

type Job = fn(&mut Desk) -> Result<()>;

struct Worker {
    jobs: SyncSender<Job>,
    desk: Arc<Mutex<Desk>>,
    thread: JoinHandle<()>,
}

/// A panic has been reported as an error by the time that anybody finds the lock poisoned.
fn lock(desk: &Mutex<Desk>) -> MutexGuard<'_, Desk> {
    desk.lock().unwrap_or_else(PoisonError::into_inner)
}

struct Ranks {
    workers: Vec<Worker>,
    answers: Receiver<(usize, Result<()>)>,
    abort: Box<dyn Fn() + Send>,
    failure: Option<Error>,
}

impl Ranks {
    fn desks(&self) -> impl Iterator<Item = MutexGuard<'_, Desk>> {
        self.workers.iter().map(|worker| lock(&worker.desk))
    }

    fn first(&self) -> MutexGuard<'_, Desk> {
        lock(&self.workers[0].desk)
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
        let mut refusal = None;
        if self.failure.is_none() {
            let started = self.workers.iter().filter(|worker| worker.jobs.send(job).is_ok()).count();
            for _ in 0..started {
                match self.answers.recv() {
                    // Every rank checks a step by the same rules, before it queues anything.
                    Ok((_, Err(error))) if error.kind == ErrorKind::Invalid => refusal = Some(error),
                    Ok((rank, Err(error))) => self.fail(rank, error),
                    Ok((_, Ok(()))) | Err(_) => {}
                }
            }
        }
        self.failure.clone().or(refusal).map_or(Ok(()), Err)
    }
}

impl Runner for Ranks {
    fn forward(&mut self, step: &Step) -> Result<()> {
        self.desks().for_each(|mut desk| desk.step.copy_from(step));
        self.everywhere(|desk| desk.runner.forward(&desk.step))
    }

    fn mask(&mut self, masks: &Masks) -> Result<()> {
        for mut desk in self.desks() {
            desk.masks.outputs.clone_from(&masks.outputs);
            desk.masks.words.clone_from(&masks.words);
        }
        self.everywhere(|desk| desk.runner.mask(&desk.masks))
    }

    fn sample(&mut self) -> Result<()> {
        self.everywhere(|desk| desk.runner.sample())
    }

    fn wait(&mut self, results: &mut Vec<Sampled>) -> Result<()> {
        self.everywhere(|desk| desk.runner.wait(&mut desk.results))?;
        results.clone_from(&self.first().results);
        // Each rank feeds itself its own draws, so one that differs would spoil every later sum.
        let token = |sampled: &Sampled| sampled.token;
        let stray =
            self.desks().position(|desk| !desk.results.iter().map(token).eq(results.iter().map(token)));
        if let Some(rank) = stray {
            let error = Error::new(ErrorKind::Device, "it drew other tokens than rank 0");
            self.fail(rank, error.help("run `everyarch check` with the same -tp"));
        }
        self.failure.clone().map_or(Ok(()), Err)
    }

    fn profile(&mut self, step: &Step, results: &mut Vec<Sampled>) -> Result<Vec<Duration>> {
        self.desks().for_each(|mut desk| desk.step.copy_from(step));
        self.everywhere(|desk| {
            desk.runner.profile(&desk.step, &mut desk.results).map(|times| desk.times = times)
        })?;
        results.clone_from(&self.first().results);
        Ok(self.first().times.clone())
    }

    fn discard(&mut self, blocks: Range<BlockId>) {
        self.desks().for_each(|mut desk| desk.runner.discard(blocks.clone()));
    }

    fn write(&mut self, buffer: BufferId, values: &[f32]) -> Result<()> {
        self.desks().try_for_each(|mut desk| desk.runner.write(buffer, values))
    }

    fn read(&mut self, buffer: BufferId, rows: usize) -> Result<Vec<f32>> {
        self.first().runner.read(buffer, rows)
    }

    fn form(&self) -> Form {
        if self.desks().all(|desk| desk.runner.form() == Form::Tuned) { Form::Tuned } else { Form::Plain }
    }

    fn kernels(&self) -> Vec<KernelUse> {
        let mut all: Vec<KernelUse> = vec![];
        for used in self.desks().flat_map(|desk| desk.runner.kernels()) {
            match all.iter_mut().find(|known| known.kernel == used.kernel) {
                Some(known) => known.launches += used.launches,
                None => all.push(used),
            }
        }
        all
    }

    fn graph_replays(&self) -> Option<u64> {
        self.first().runner.graph_replays()
    }

    fn collectives(&self) -> Option<String> {
        self.first().runner.collectives()
    }
}

impl Drop for Ranks {
    /// Each runner is dropped on its own thread, because one may wait for another's queued work.
    fn drop(&mut self) {
        let threads: Vec<_> = self
            .workers
            .drain(..)
            .map(|Worker { jobs, desk, thread }| {
                drop((desk, jobs));
                thread
            })
            .collect();
        for thread in threads {
            let _ = thread.join();
        }
    }
}
