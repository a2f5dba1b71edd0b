//! Times the scheduler with 1,000 requests running, behind a long queue and one ten times as long, and with a
//! recurrent model whose states take most of the pool.
//!
//! ```sh
//! cargo run --release -p everyarch-engine --example planning
//! ```

use std::time::{Duration, Instant};

use everyarch_backend_api::{DType, KvGroup, Limits, Program, ProgramBuilder, Rope, StateGroup};
use everyarch_engine::{EngineOptions, RequestError, Simulation, Work};

const STEPS: usize = 2000;
/// Lengths are spread evenly from 1 to this, around the mean of a chat's.
const LONGEST: usize = 480;

fn cost(work: &Work) -> f64 {
    0.013 + 4e-5 * work.tokens as f64 + 1e-9 * work.pairs as f64
}

/// The caches of Qwen3.5-27B.
fn hybrid() -> Program {
    let p = ProgramBuilder::new(DType::BF16);
    p.kv_group(KvGroup::with_head_size(16, 24, 4, 256, Rope::new(vec![])));
    let shape =
        StateGroup { layers: 0, key_heads: 16, value_heads: 48, key_size: 128, value_size: 128, taps: 4 };
    (0..48).for_each(|_| _ = p.state_layer(shape));
    p.finish().expect("it has no op to be wrong")
}

/// A simulation whose queue is topped up after each step, with the times of its steps.
struct Run {
    caches: &'static str,
    simulation: Simulation,
    queued: usize,
    added: usize,
    running: usize,
    planning: Vec<Duration>,
    committing: Vec<Duration>,
}

impl Run {
    fn new(queued: usize, program: Option<&Program>) -> Self {
        // The pool is what limits how many run, so every step looks ahead at it.
        let limits = Limits { tokens: 2048, sequences: 2048, outputs: 2048, context: 4096, blocks: 27_000 };
        let options = EngineOptions::default();
        let (caches, simulation) = match program {
            Some(program) => ("KV and state", Simulation::for_program(program, limits, &options)),
            None => ("KV", Simulation::new(limits, &options)),
        };
        Self {
            caches,
            simulation,
            queued,
            added: 0,
            running: 0,
            planning: Vec::new(),
            committing: Vec::new(),
        }
    }

    fn step(&mut self, is_timed: bool) -> Result<(), RequestError> {
        for _ in self.simulation.stats().waiting..self.queued {
            self.added += 1;
            self.simulation.add(1 + self.added * 7919 % LONGEST, 1 + self.added * 104_729 % (LONGEST - 1))?;
        }
        let started = Instant::now();
        self.simulation.plan(&cost);
        let planned = Instant::now();
        self.simulation.commit().for_each(drop);
        if is_timed {
            self.committing.push(planned.elapsed());
            self.planning.push(planned - started);
            self.running += self.simulation.stats().running;
        }
        Ok(())
    }
}

fn main() -> Result<(), RequestError> {
    let mut runs = [Run::new(12_000, None), Run::new(120_000, None), Run::new(12_000, Some(&hybrid()))];
    // In turns, so that a noisy machine slows both alike.
    for round in 0..2 * STEPS / 100 {
        for run in &mut runs {
            (0..100).try_for_each(|_| run.step(round >= STEPS / 100))?;
        }
    }
    println!(
        "| caches | running | queued | plan, median | plan, p99 | commit, median |\n|---|---|---|---|---|---|"
    );
    for mut run in runs {
        run.planning.sort();
        run.committing.sort();
        let times = [run.planning[STEPS / 2], run.planning[STEPS * 99 / 100], run.committing[STEPS / 2]];
        let [median, p99, commit] = times.map(|time| time.as_micros());
        println!(
            "| {} | {} | {} | {median} µs | {p99} µs | {commit} µs |",
            run.caches,
            run.running / STEPS,
            run.queued
        );
    }
    Ok(())
}
