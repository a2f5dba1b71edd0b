//! The thread that watches an engine, logs a status line under load, and keeps the same for `/server_info`.

mod bottleneck;
mod interval;

use std::collections::VecDeque;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use everyarch_backend_api::STEPS_IN_FLIGHT;
use everyarch_engine::cost::{FloorFormula, Rates, collective_time};
use everyarch_engine::{Engine, Stats, Tracing};

use self::bottleneck::{Bottleneck, Diagnosis};

const TICK: Duration = Duration::from_millis(500);
/// The ticks that a diagnosis covers, and between two status lines.
const INTERVAL: usize = 10;
/// A trace begins with the steps that are in flight, whose ops are not timed.
const TRACED_STEPS: usize = STEPS_IN_FLIGHT + 1;

struct State {
    diagnosis: Diagnosis,
    began: Instant,
    readings: VecDeque<(f64, Stats)>,
    /// The time of the collectives and of all ops, in traced steps. Older ones count for less.
    traced: [Duration; 2],
}

impl State {
    fn read(&self, engine: &Engine) -> (f64, Stats) {
        (self.began.elapsed().as_secs_f64(), engine.stats())
    }

    fn bottleneck(&self, engine: &Engine) -> Bottleneck {
        let readings: Vec<_> = self.readings.iter().copied().chain([self.read(engine)]).collect();
        let [collectives, all] = self.traced;
        self.diagnosis
            .bottleneck(&readings, if all.is_zero() { 0.0 } else { collectives.div_duration_f64(all) })
    }
}

/// Dropping it ends the thread.
pub(crate) struct Monitor {
    state: Arc<Mutex<State>>,
    thread: Option<(mpsc::Sender<()>, JoinHandle<()>)>,
}

fn lock(state: &Mutex<State>) -> MutexGuard<'_, State> {
    state.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Monitor {
    pub(crate) fn start(engine: &Engine) -> Self {
        let rates = Rates::in_service(engine, None);
        let state = Arc::new(Mutex::new(State {
            diagnosis: Diagnosis::new(engine.info(), engine.programs(), rates),
            began: Instant::now(),
            readings: [(0.0, engine.stats())].into(),
            traced: Default::default(),
        }));
        let ((stop, stopped), engine, shared) = (mpsc::channel(), engine.clone(), Arc::clone(&state));
        let thread = std::thread::Builder::new()
            .name("everyarch-status".into())
            .spawn(move || watch(&engine, &shared, &stopped, rates));
        let thread = thread.inspect_err(|error| tracing::warn!("there will be no status line: {error}"));
        Self { state, thread: thread.ok().map(|thread| (stop, thread)) }
    }

    pub(crate) fn floors(&self) -> Option<FloorFormula> {
        lock(&self.state).diagnosis.floors()
    }

    /// Over the last few seconds, up to this moment.
    pub(crate) fn bottleneck(&self, engine: &Engine) -> Bottleneck {
        lock(&self.state).bottleneck(engine)
    }
}

impl Drop for Monitor {
    /// Waits, so that the thread's handle on the engine is gone too.
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.thread.take() {
            drop(stop);
            let _ = thread.join();
        }
    }
}

fn watch(engine: &Engine, shared: &Mutex<State>, stopped: &mpsc::Receiver<()>, mut rates: Option<Rates>) {
    let (mut ticks, mut sample) = (0, None::<(Tracing, u64)>);
    while stopped.recv_timeout(TICK) == Err(RecvTimeoutError::Timeout) {
        let mut state = lock(shared);
        let (now, stats) = state.read(engine);
        if let Some((tracing, _)) = sample.take_if(|(_, last)| stats.steps > *last || stats.running == 0) {
            let times = collective_time(&engine.programs()[0], &tracing.finish().steps);
            state.traced = [0, 1].map(|kind| state.traced[kind] / 2 + times[kind]);
        }
        let bottleneck = state.bottleneck(engine);
        if state.readings.len() == INTERVAL {
            state.readings.pop_front();
        }
        state.readings.push_back((now, stats));
        // A log that blocks must not hold up `/server_info`.
        drop(state);

        // Other work may have disturbed the rates' first measurement, and now no request waits for another.
        if bottleneck.is_idle() && ticks > 2 * INTERVAL {
            rates = Rates::in_service(engine, rates);
            lock(shared).diagnosis = Diagnosis::new(engine.info(), engine.programs(), rates);
        }
        ticks = if bottleneck.is_idle() { 0 } else { ticks + 1 };
        // Only the device can tell how long its collectives take, so one step in each interval is traced.
        if ticks % INTERVAL == 1 && engine.info().ranks > 1 && stats.running > 0 {
            sample.get_or_insert_with(|| (engine.trace(TRACED_STEPS), stats.steps + TRACED_STEPS as u64));
        }
        if ticks > 0 && ticks % INTERVAL == 0 {
            tracing::info!("{bottleneck}");
        }
    }
}
