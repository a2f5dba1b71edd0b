//! A load, run through the engine's own scheduler on virtual time.

use std::collections::VecDeque;
use std::fmt;

use everyarch_backend_api::{Error, ErrorKind, Limits, Program, Result, STEPS_IN_FLIGHT};
use everyarch_engine::{Cost, EngineOptions, KvPool, Simulation};
use serde::Serialize;

use super::deployment::Speeds;
use crate::statistics::{Summary, figure, grouped};
use crate::workloads::{Arrival, Load};

/// Seconds in which a server takes one request in, after the one before it. So the first of a crowd has a
/// step to itself, and a client answers the end of a reply too late for the step that is planned just then.
const INTAKE: f64 = 1e-4;

/// What `bench serve` would report, under its names.
#[derive(Debug, Serialize)]
pub(super) struct Prediction {
    /// Where the steps' times come from: `assumed` efficiencies, or steps that were `measured` here.
    step_times: &'static str,
    num_prompts: usize,
    request_rate: Option<f64>,
    max_concurrency: Option<usize>,
    completed: usize,
    /// They came when the queue was full.
    refused: usize,
    duration: f64,
    request_throughput: f64,
    output_throughput: f64,
    total_token_throughput: f64,
    ttft_ms: Option<Summary>,
    tpot_ms: Option<Summary>,
    itl_ms: Option<Summary>,
    e2el_ms: Option<Summary>,
    most_running: usize,
    most_waiting: usize,
    most_kv_share: f64,
    preemptions: u64,
}

/// A request that was taken, and its times in seconds.
struct RequestTimes {
    arrival: Arrival,
    sent: f64,
    first: Option<f64>,
    last: f64,
}

/// The client and the device, around the scheduler.
struct Simulator<'a> {
    scheduler: Simulation,
    due: &'a [Arrival],
    now: f64,
    /// Since when each of the client's free client_slots for a request has been free.
    client_slots: VecDeque<f64>,
    /// When the server last took a request in.
    taken: f64,
    /// When each step in flight will end.
    step_ends: VecDeque<f64>,
    requests: Vec<RequestTimes>,
    gaps: Vec<f64>,
    refused: usize,
    /// The most running, waiting, and tokens in the pool.
    most: [usize; 3],
}

impl Simulator<'_> {
    /// When the next request is sent, and when the engine has it, unless it waits for a place.
    fn next(&self) -> Option<(f64, f64)> {
        let sent = self.due.first()?.at.max(*self.client_slots.front()?);
        Some((sent, sent.max(self.taken) + INTAKE))
    }

    fn submit_due(&mut self, max_queued: usize) -> Result<()> {
        while let Some((sent, taken)) = self.next().filter(|&(_, taken)| taken <= self.now) {
            let arrival = self.due[0];
            (self.due, self.taken) = (&self.due[1..], taken);
            self.client_slots.pop_front();
            if self.scheduler.stats().waiting >= max_queued {
                self.refused += 1;
                self.client_slots.push_back(taken);
                continue;
            }
            let added = self.scheduler.add(arrival.input_len, arrival.output_len);
            added.map_err(|error| Error::new(ErrorKind::Invalid, error.message))?;
            self.requests.push(RequestTimes { arrival, sent, first: None, last: 0.0 });
        }
        Ok(())
    }

    fn plan(&mut self, cost: &dyn Cost) -> bool {
        let Some(work) = self.scheduler.plan(cost) else { return false };
        self.step_ends.push_back(self.step_ends.back().unwrap_or(&self.now) + cost.seconds(&work));
        let stats = self.scheduler.stats();
        for (most, now) in self.most.iter_mut().zip([stats.running, stats.waiting, stats.kv_tokens]) {
            *most = now.max(*most);
        }
        true
    }

    fn finish_step(&mut self) {
        self.now = self.step_ends.pop_front().unwrap_or(self.now);
        for (request, is_last) in self.scheduler.commit() {
            let times = &mut self.requests[request];
            match times.first {
                Some(_) => self.gaps.push(self.now - times.last),
                None => times.first = Some(self.now),
            }
            times.last = self.now;
            self.client_slots.extend(is_last.then_some(self.now));
        }
    }

    /// As the engine's loop does, it plans a step while the one before it runs.
    fn finish(&mut self, max_queued: usize, cost: &dyn Cost) -> Result<()> {
        loop {
            self.submit_due(max_queued)?;
            let planned = self.plan(cost);
            if self.step_ends.len() == STEPS_IN_FLIGHT || (!planned && !self.step_ends.is_empty()) {
                self.finish_step();
            } else if !planned {
                let Some((_, taken)) = self.next() else { return Ok(()) };
                self.now = taken;
            }
        }
    }
}

impl Prediction {
    pub(super) fn new(
        load: &Load,
        arrivals: &[Arrival],
        program: &Program,
        limits: Limits,
        options: &EngineOptions,
        cost: &dyn Cost,
    ) -> Result<Self> {
        // No two requests share a prefix, so the hashing can be spared.
        let mut options = options.clone();
        options.prefix_cache = false;
        let (step_ends, requests, gaps) = Default::default();
        let scheduler = Simulation::for_program(program, limits, &options);
        let mut run = Simulator {
            scheduler,
            due: arrivals,
            now: 0.0,
            client_slots: vec![0.0; load.max_concurrency.unwrap_or(usize::MAX).min(arrivals.len())].into(),
            taken: 0.0,
            step_ends,
            requests,
            gaps,
            refused: 0,
            most: [0; 3],
        };
        run.finish(options.max_queued, cost)?;

        let summary = |time: fn(&RequestTimes) -> Option<f64>| {
            Summary::of(run.requests.iter().filter_map(time).map(|time| 1e3 * time))
        };
        let rate = |count: fn(&Arrival) -> usize| {
            run.requests.iter().map(|times| count(&times.arrival)).sum::<usize>() as f64 / run.now
        };
        Ok(Self {
            step_times: "assumed",
            num_prompts: load.num_prompts,
            request_rate: load.request_rate,
            max_concurrency: load.max_concurrency,
            completed: run.requests.len(),
            refused: run.refused,
            duration: run.now,
            request_throughput: rate(|_| 1),
            output_throughput: rate(|arrival| arrival.output_len),
            total_token_throughput: rate(|arrival| arrival.input_len + arrival.output_len),
            ttft_ms: summary(|times| Some(times.first? - times.sent)),
            tpot_ms: summary(|times| {
                let later = Some(times.arrival.output_len - 1).filter(|&later| later > 0)?;
                Some((times.last - times.first?) / later as f64)
            }),
            itl_ms: Summary::of(run.gaps.iter().map(|gap| 1e3 * gap)),
            e2el_ms: summary(|times| Some(times.last - times.sent)),
            most_running: run.most[0],
            most_waiting: run.most[1],
            most_kv_share: run.most[2] as f64 / KvPool::new(program.caches(), limits.blocks).tokens() as f64,
            preemptions: run.scheduler.stats().preemptions,
        })
    }

    pub(super) fn calibrated(self) -> Self {
        Self { step_times: "measured", ..self }
    }

    pub(super) fn is_calibrated(&self) -> bool {
        self.step_times == "measured"
    }

    pub(super) fn speeds(&self) -> Speeds {
        Speeds {
            ttft_ms: mean(self.ttft_ms),
            tpot_ms: mean(self.tpot_ms),
            output_throughput: self.output_throughput,
        }
    }

    pub(super) fn mean_e2el_ms(&self) -> f64 {
        mean(self.e2el_ms)
    }
}

fn mean(summary: Option<Summary>) -> f64 {
    summary.map_or(0.0, |summary| summary.mean)
}

impl fmt::Display for Prediction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let count = |count: usize| grouped(count as f64);
        write!(f, "Prediction for {} requests", count(self.num_prompts))?;
        match (self.request_rate, self.max_concurrency) {
            (None, None) => write!(f, " at once")?,
            (Some(rate), None) => write!(f, " at {rate} requests/s")?,
            (None, Some(most)) => write!(f, ", {most} at a time")?,
            (Some(rate), Some(most)) => write!(f, " at {rate} requests/s, and at most {most} at a time")?,
        }
        writeln!(f, ", from simulating the scheduler with {} step times:", self.step_times)?;
        let [duration, requests, output, total] =
            [self.duration, self.request_throughput, self.output_throughput, self.total_token_throughput]
                .map(figure);
        writeln!(
            f,
            "{output} output tokens/s ({total} total tokens/s), {requests} requests/s, {duration} s in all"
        )?;
        writeln!(
            f,
            "At most {} running and {} waiting, with the KV cache up to {:.0}% full and {} preemptions",
            count(self.most_running),
            count(self.most_waiting),
            100.0 * self.most_kv_share,
            grouped(self.preemptions as f64)
        )?;
        if self.refused > 0 {
            writeln!(
                f,
                "{} would be refused with HTTP 429: raise --max-queued-requests",
                count(self.refused)
            )?;
        }
        writeln!(f, "{:34}{:>12}{:>12}{:>12}{:>12}{:>12}", "", "mean", "p50", "p90", "p99", "max")?;
        for (name, summary) in [
            ("time to first token (ms)", self.ttft_ms),
            ("time per output token (ms)", self.tpot_ms),
            ("inter-token latency (ms)", self.itl_ms),
            ("end-to-end latency (ms)", self.e2el_ms),
        ] {
            if let Some(Summary { mean, p50, p90, p99, max, .. }) = summary {
                let cells = [mean, p50, p90, p99, max].map(|value| format!("{:>12}", figure(value)));
                writeln!(f, "{name:34}{}", cells.concat())?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use everyarch_backend_api::{DType, KvGroup, ProgramBuilder, Rope, Work};

    use super::*;
    use crate::workloads::Lengths;

    /// Every step takes 10 ms, and the pool has `blocks`.
    fn predict(load: Load, blocks: usize, set: impl FnOnce(&mut EngineOptions)) -> Prediction {
        let limits = Limits { tokens: 512, sequences: 64, outputs: 64, context: 32, blocks };
        let mut options = EngineOptions::default();
        set(&mut options);
        let builder = ProgramBuilder::new(DType::F16);
        builder.kv_group(KvGroup::new(1, 1, 1, Rope::new(vec![1.0])));
        let program = builder.finish().unwrap();
        Prediction::new(&load, &load.arrivals(0), &program, limits, &options, &|_: &Work| 0.01).unwrap()
    }

    fn load(count: usize) -> Load {
        Load::new(Lengths::fixed(22), Lengths::fixed(10), count)
    }

    #[track_caller]
    fn assert_near(got: f64, wanted: f64) {
        assert!((got / wanted - 1.0).abs() < 1e-6, "{got} is not {wanted}");
    }

    #[test]
    fn a_client_that_waits_its_turn_starts_its_clock_then() {
        let prediction = predict(Load { max_concurrency: Some(1), ..load(5) }, 100, |_| ());
        assert_near(prediction.duration, 0.5005);
        assert_near(prediction.ttft_ms.unwrap().max, 10.1);
        assert_near(prediction.speeds().tpot_ms, 10.0);
        assert_near(prediction.total_token_throughput, 160.0 / 0.5005);
    }

    #[test]
    fn a_pool_for_two_makes_the_rest_wait() {
        let (roomy, tight) = (predict(load(8), 100, |_| ()), predict(load(8), 4, |_| ()));
        // The first request has two steps planned before the others come.
        assert_near(roomy.duration, 0.1201);
        assert_eq!(
            (roomy.most_running, tight.most_running, tight.most_waiting, tight.completed),
            (8, 2, 6, 8)
        );
        assert!((0.399..0.47).contains(&tight.duration), "{tight}");
    }

    #[test]
    fn a_server_that_keeps_up_ends_one_request_after_the_last_arrival() {
        let spaced = Load { request_rate: Some(2.0), burstiness: Some(f64::INFINITY), ..load(10) };
        let prediction = predict(spaced, 100, |_| ());
        assert_near(prediction.duration, 5.1001);
        assert_near(prediction.mean_e2el_ms(), 100.1);
    }

    #[test]
    fn requests_past_the_queues_limit_are_refused() {
        let prediction = predict(load(50), 4, |options| options.max_queued = 20);
        assert_eq!((prediction.completed, prediction.refused), (21, 29));
    }
}
