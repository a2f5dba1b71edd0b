//! Persistent threads that run numbered tasks together with the caller.
//!
//! Each thread is dealt a run of consecutive tasks, so that it streams through consecutive memory,
//! and then takes from the far end of the others' runs. A job ends when its tasks are done, whoever
//! did them: a worker that is asleep or descheduled holds up nothing but a task that it has begun.

mod forecast;
mod rows;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use crossbeam_utils::CachePadded;
use everyarch_backend_api::{Error, ErrorKind, Result};

use self::forecast::{Forecast, Warmer};
pub(crate) use self::rows::for_each_row;
use crate::host;
use crate::memory::Region;
use crate::simd::Lanes;

/// Long enough for another thread to end a task of a prompt. On a virtual machine a wake takes up to 100 µs.
const SPIN: Duration = Duration::from_micros(500);

/// Runs one task, given its number, whether its thread has just joined the job, and the thread's
/// scratch memory.
type Job<'a> = &'a (dyn Fn(usize, bool, &mut [Lanes]) + Sync);

/// One pool's share of the processor.
#[derive(Clone, Copy)]
pub(crate) struct Threads {
    pub(crate) count: usize,
    spin: Duration,
}

impl Threads {
    /// An equal share of `threads` for each of `pools`, and at least one.
    pub(crate) fn shared(threads: usize, pools: usize) -> Self {
        let count = (threads / pools).max(1);
        // With more threads than cores, one that spins keeps a core from one that has work.
        Self { count, spin: if count * pools <= host::cores() { SPIN } else { Duration::ZERO } }
    }
}

pub(crate) struct ThreadPool {
    shared: Arc<Shared>,
    workers: Vec<JoinHandle<()>>,
    scratch: Region<Lanes>,
    warmer: Warmer,
}

/// What changes with every job has cache lines of its own, since each trip between cores can take 150 ns.
#[derive(Default)]
struct Shared {
    /// One for each thread; the caller's is first.
    runs: Box<[CachePadded<Run>]>,
    notice: CachePadded<Notice>,
    unfinished: CachePadded<AtomicUsize>,
    closing: AtomicBool,
    posted: Signal,
    finished: Signal,
    /// Whether `panic` holds anything.
    panicked: AtomicBool,
    panic: Mutex<Option<String>>,
}

/// What the caller writes for waiting workers.
#[derive(Default)]
struct Notice {
    /// Points to a [`Job`] on the caller's stack while `unfinished` is above zero.
    job: AtomicPtr<()>,
    jobs_posted: AtomicUsize,
    forecast: Forecast,
}

/// Unclaimed tasks: the first in the low half, and one past the last in the high half.
#[derive(Default)]
struct Run(AtomicU64);

impl Run {
    const BACK: u64 = 1 << 32;

    fn claim(&self, own: bool) -> Option<usize> {
        let shorten = |run: u64| {
            (run % Self::BACK < run / Self::BACK).then(|| if own { run + 1 } else { run - Self::BACK })
        };
        let run = self.0.try_update(Acquire, Relaxed, shorten).ok()?;
        Some(if own { run % Self::BACK } else { run / Self::BACK - 1 } as usize)
    }
}

/// Where the run that is dealt to one of `threads` starts.
fn first_task(thread: usize, threads: usize, tasks: usize) -> usize {
    (tasks as u64 * thread as u64).div_ceil(threads as u64) as usize
}

/// A wait that spins briefly and then sleeps. Its condition must be written and read with `SeqCst`,
/// so that either the sleeper sees the change or the notifier sees the sleeper.
#[derive(Default)]
pub(crate) struct Signal {
    spin: Duration,
    sleepers: AtomicUsize,
    mutex: Mutex<()>,
    condvar: Condvar,
}

impl Signal {
    pub(crate) fn new(threads: Threads) -> Self {
        Self { spin: threads.spin, ..Self::default() }
    }

    pub(crate) fn wait_until(&self, mut ready: impl FnMut() -> bool) {
        let start = Instant::now();
        while start.elapsed() < self.spin {
            for _ in 0..16 {
                if ready() {
                    return;
                }
                std::hint::spin_loop();
            }
        }
        self.sleepers.fetch_add(1, SeqCst);
        drop(self.condvar.wait_while(lock(&self.mutex), |()| !ready()));
        self.sleepers.fetch_sub(1, SeqCst);
    }

    pub(crate) fn notify(&self) {
        if self.sleepers.load(SeqCst) > 0 {
            drop(lock(&self.mutex));
            self.condvar.notify_all();
        }
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Shared {
    /// Runs tasks until none is left to claim.
    fn work(&self, thread: usize, scratch: &mut [Lanes]) {
        let mut done = 0;
        for owner in (thread..self.runs.len()).chain(0..thread) {
            while let Some(task) = self.runs[owner].claim(owner == thread) {
                // SAFETY: the job was stored before its tasks were dealt, and `ThreadPool::run` keeps it
                // alive until this task is subtracted from `unfinished`.
                let job = unsafe { *self.notice.job.load(Relaxed).cast::<Job<'_>>() };
                // The job cannot end before `done` is subtracted, so all these tasks are its own.
                self.attempt(job, task, done == 0, scratch);
                done += 1;
            }
        }
        if done > 0 && self.unfinished.fetch_sub(done, SeqCst) == done {
            self.finished.notify();
        }
    }

    fn attempt(&self, job: Job<'_>, task: usize, joined: bool, scratch: &mut [Lanes]) {
        if let Err(payload) = catch_unwind(AssertUnwindSafe(|| job(task, joined, scratch))) {
            let text = payload.downcast_ref::<String>().map(String::as_str);
            let text = text.or(payload.downcast_ref::<&str>().copied()).unwrap_or("no message");
            lock(&self.panic).get_or_insert_with(|| text.to_owned());
            self.panicked.store(true, Relaxed);
        }
    }

    fn serve(&self, thread: usize, scratch: &mut [Lanes]) {
        let (mut seen, mut warmer) = (0, Warmer::new(thread, self.runs.len()));
        loop {
            warmer.follow(&self.notice.forecast);
            self.posted.wait_until(|| {
                warmer.advance();
                self.notice.jobs_posted.load(SeqCst) != seen || self.closing.load(SeqCst)
            });
            if self.closing.load(SeqCst) {
                return;
            }
            seen = self.notice.jobs_posted.load(SeqCst);
            self.work(thread, scratch);
        }
    }
}

impl ThreadPool {
    /// Starts a worker for each thread but the caller. Each of them all gets `scratch` vectors of its own.
    pub(crate) fn new(share: Threads, scratch: usize) -> Result<Self> {
        let threads = share.count;
        let shared = Arc::new(Shared {
            runs: (0..threads).map(|_| CachePadded::default()).collect(),
            posted: Signal::new(share),
            finished: Signal::new(share),
            ..Shared::default()
        });
        let mut pool = Self {
            shared,
            workers: Vec::new(),
            scratch: Region::new(scratch)?,
            warmer: Warmer::new(0, threads),
        };
        for thread in 1..threads {
            let (shared, mut scratch) = (Arc::clone(&pool.shared), Region::new(scratch)?);
            let builder = thread::Builder::new().name(format!("cpu-{thread}"));
            let worker = builder.spawn(move || shared.serve(thread, &mut scratch)).map_err(|error| {
                Error::new(ErrorKind::Device, format!("cannot start thread {thread} of {threads}: {error}"))
                    .help("ask for fewer with EVERYARCH_CPU_THREADS")
            })?;
            pool.workers.push(worker);
        }
        Ok(pool)
    }

    pub(crate) fn threads(&self) -> usize {
        self.shared.runs.len()
    }

    /// What a later job will read, so that waiting threads can fetch their runs of it.
    pub(crate) fn forecast(&self) -> &Forecast {
        &self.shared.notice.forecast
    }

    /// Calls `job` once for each of `0..tasks`, and returns when all have ended.
    pub(crate) fn run(&mut self, tasks: usize, job: impl Fn(usize, &mut [Lanes]) + Sync) -> Result<()> {
        self.run_job(tasks, &|task, _, scratch| job(task, scratch))
    }

    /// The same, where each thread first calls `prepare` to fill its scratch memory for its tasks.
    pub(crate) fn run_prepared(
        &mut self,
        tasks: usize,
        prepare: impl Fn(&mut [Lanes]) + Sync,
        job: impl Fn(usize, &mut [Lanes]) + Sync,
    ) -> Result<()> {
        self.run_job(tasks, &|task, joined, scratch| {
            if joined {
                prepare(scratch);
            }
            job(task, scratch);
        })
    }

    fn run_job(&mut self, tasks: usize, job: Job<'_>) -> Result<()> {
        let shared = &*self.shared;
        match tasks {
            0 => {}
            1 => shared.attempt(job, 0, true, &mut self.scratch),
            _ => {
                assert!((tasks as u64) < Run::BACK);
                shared.notice.job.store((&raw const job).cast_mut().cast(), Relaxed);
                shared.unfinished.store(tasks, Relaxed);
                let edge = |thread| first_task(thread, shared.runs.len(), tasks) as u64;
                for (thread, run) in shared.runs.iter().enumerate() {
                    run.0.store(edge(thread) + edge(thread + 1) * Run::BACK, Release);
                }
                shared.notice.jobs_posted.fetch_add(1, SeqCst);
                shared.posted.notify();
                shared.work(0, &mut self.scratch);
                self.warmer.follow(&shared.notice.forecast);
                shared.finished.wait_until(|| {
                    self.warmer.advance();
                    shared.unfinished.load(SeqCst) == 0
                });
            }
        }
        if !shared.panicked.load(Relaxed) {
            return Ok(());
        }
        shared.panicked.store(false, Relaxed);
        let text = lock(&shared.panic).take().unwrap_or_default();
        Err(Error::new(ErrorKind::Device, format!("a CPU kernel panicked: {text}"))
            .help("this is a bug in everyarch; please report it"))
    }
}

impl Drop for ThreadPool {
    fn drop(&mut self) {
        self.shared.closing.store(true, SeqCst);
        self.shared.posted.notify();
        for worker in self.workers.drain(..) {
            // A task's panic was caught and reported by `run`.
            let _ = worker.join();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;

    use super::*;

    fn wait_for(condition: impl Fn() -> bool) {
        while !condition() {
            thread::sleep(Duration::from_millis(1));
        }
    }

    #[test]
    fn every_task_runs_exactly_once() {
        for threads in [1, 2, 7] {
            let mut pool = ThreadPool::new(Threads::shared(threads, 1), 0).unwrap();
            for tasks in (0..40).cycle().take(2000) {
                let runs: Vec<_> = (0..tasks).map(|_| AtomicUsize::new(0)).collect();
                pool.run(tasks, |task, _| _ = runs[task].fetch_add(1, Relaxed)).unwrap();
                assert!(runs.iter().all(|count| count.load(Relaxed) == 1), "{threads} threads: {runs:?}");
            }
        }
    }

    #[test]
    fn no_task_sees_scratch_that_was_prepared_for_another_job() {
        let mut pool = ThreadPool::new(Threads::shared(2, 1), 1).unwrap();
        for job in 1..20_000 {
            let prepare = |scratch: &mut [Lanes]| scratch[0][0] = job as f32;
            pool.run_prepared(job % 9, prepare, |_, scratch| assert_eq!(scratch[0][0], job as f32)).unwrap();
        }
    }

    #[test]
    fn idle_workers_sleep_and_wake_with_scratch_of_their_own() {
        let mut pool = ThreadPool::new(Threads::shared(4, 1), 1).unwrap();
        for _ in 0..3 {
            wait_for(|| pool.shared.posted.sleepers.load(SeqCst) == 3);
            let all_at_work = Barrier::new(4);
            let job = |task: usize, scratch: &mut [Lanes]| {
                scratch[0][0] = task as f32;
                all_at_work.wait();
                assert_eq!(scratch[0][0], task as f32);
            };
            pool.run(4, job).unwrap();
        }
    }

    #[test]
    fn the_tasks_of_a_stalled_thread_are_taken_by_the_others() {
        let mut pool = ThreadPool::new(Threads::shared(2, 1), 0).unwrap();
        for stalled in [0, 50] {
            let done = AtomicUsize::new(0);
            let job = |task: usize, _: &mut [Lanes]| {
                // The first task of a run: the rest of that run can only be done by the other thread.
                if task == stalled {
                    wait_for(|| done.load(SeqCst) == 99);
                }
                done.fetch_add(1, SeqCst);
            };
            pool.run(100, job).unwrap();
            assert_eq!(done.load(SeqCst), 100);
        }
    }

    #[test]
    fn a_panic_on_any_thread_is_an_error_and_the_pool_goes_on() {
        let mut pool = ThreadPool::new(Threads::shared(3, 1), 0).unwrap();
        for faulty in 0..3 {
            let all_at_work = Barrier::new(3);
            let job = |task: usize, _: &mut [Lanes]| {
                all_at_work.wait();
                assert!(task != faulty, "task {task} broke");
            };
            let error = pool.run(3, job).unwrap_err();
            assert_eq!(error.kind, ErrorKind::Device);
            assert!(error.message.contains(&format!("task {faulty} broke")), "{error}");
        }
        assert!(pool.run(1, |_, _| panic!("alone")).unwrap_err().message.contains("alone"));
        pool.run(9, |_, _| {}).unwrap();
    }
}
