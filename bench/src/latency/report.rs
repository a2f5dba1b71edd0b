//! A latency benchmark's times, beside their floors.

use std::fmt;

use everyarch_engine::EngineInfo;
use everyarch_engine::cost::{Floors, Rates};
use serde::Serialize;
use serde_json::{Value, json};

use super::Workload;
use super::ops::Breakdown;
use crate::batch::Timing;
use crate::setup::Setup;
use crate::statistics::Summary;

/// The results. Its `Display` is a table, and its fields are described in `docs/reference/file-formats.md`.
#[derive(Debug, Serialize)]
pub struct Report {
    pub(super) benchmark: &'static str,
    #[serde(flatten)]
    pub(super) setup: Setup,
    pub(super) flags: Value,
    pub(super) kernels: Vec<String>,
    #[serde(flatten)]
    pub(super) workload: Workload,
    #[serde(flatten)]
    pub(super) times: Times,
    #[serde(flatten)]
    pub(super) floor: Floor,
    pub(super) steps: Breakdown,
}

#[derive(Debug, Serialize)]
pub(super) struct Times {
    output_tokens: usize,
    /// What kept some of a batch's requests from starting.
    held_by: Option<&'static str>,
    preemptions: u64,
    latencies_ms: Vec<f64>,
    ttfts_ms: Vec<f64>,
    tpots_ms: Vec<f64>,
    latency_ms: Option<Summary>,
    time_to_first_token_ms: Option<Summary>,
    time_per_output_token_ms: Option<Summary>,
    prompt_tokens_per_second: Option<Summary>,
    generation_tokens_per_second: Option<Summary>,
}

impl Times {
    pub(super) fn new(
        workload: &Workload,
        batches: &[Vec<Timing>],
        held_by: Option<&'static str>,
        preemptions: u64,
    ) -> Self {
        let requests = || batches.iter().flatten();
        let end = |batch: &Vec<Timing>| batch.iter().map(|timing| timing.last).fold(0.0, f64::max);
        let prompts_end = |batch: &Vec<Timing>| batch.iter().map(|timing| timing.first).fold(0.0, f64::max);
        let first_token =
            |batch: &Vec<Timing>| batch.iter().map(|timing| timing.first).fold(f64::MAX, f64::min);
        let prompt_tokens = (workload.batch_size * workload.input_len) as f64;
        let (replies, decodes) = (workload.replies() as f64, (workload.output_len - 1) as f64);
        let generation_rate = |batch| replies * decodes / (end(batch) - first_token(batch));
        let ttft = |timing: &Timing| 1e3 * timing.first;
        let tpot = |timing: &Timing| 1e3 * (timing.last - timing.first) / decodes;
        let means = |time: &dyn Fn(&Timing) -> f64| -> Vec<f64> {
            batches.iter().map(|batch| batch.iter().map(time).sum::<f64>() / replies).collect()
        };
        let latencies_ms: Vec<_> = batches.iter().map(|batch| 1e3 * end(batch)).collect();
        let has_decodes = workload.output_len > 1;
        Self {
            output_tokens: requests().map(|timing| timing.tokens).sum(),
            held_by,
            preemptions,
            latency_ms: Summary::of(latencies_ms.iter().copied()),
            latencies_ms,
            ttfts_ms: means(&ttft),
            tpots_ms: if has_decodes { means(&tpot) } else { vec![] },
            time_to_first_token_ms: Summary::of(requests().map(ttft)),
            time_per_output_token_ms: Summary::of(requests().map(tpot)).filter(|_| has_decodes),
            prompt_tokens_per_second: Summary::of(
                batches.iter().map(|batch| prompt_tokens / prompts_end(batch)),
            ),
            generation_tokens_per_second: Summary::of(batches.iter().map(generation_rate))
                .filter(|_| has_decodes),
        }
    }
}

/// The prompts one after another, and then steps with a token of every reply.
#[derive(Debug, Serialize)]
pub(super) struct Floor {
    peaks: Rates,
    latency_floor_ms: f64,
    /// The mean over the prompts, if the matrix rate is known.
    ttft_floor_ms: Option<f64>,
    tpot_floor_ms: f64,
}

impl Floor {
    pub(super) fn new(floors: &Floors, workload: &Workload) -> Self {
        let prompt = floors.prefill(workload.input_len).map(|seconds| 1e3 * seconds);
        let step = 1e3 * floors.decode(workload.replies(), workload.context());
        let (prompts, decodes) = (workload.batch_size as f64, (workload.output_len - 1) as f64);
        Self {
            peaks: floors.rates,
            latency_floor_ms: prompts * prompt.unwrap_or(0.0) + decodes * step,
            ttft_floor_ms: prompt.map(|each| each * (prompts + 1.0) / 2.0),
            tpot_floor_ms: step,
        }
    }
}

/// The pool's size is left to the flag, since on a CPU it follows the free memory.
pub(super) fn flags(info: &EngineInfo) -> Value {
    let options = &info.options;
    json!({
        "max_model_len": info.max_model_len,
        "max_num_seqs": info.max_num_seqs,
        "max_num_batched_tokens": info.max_batched_tokens,
        "max_total_tokens": options.max_total_tokens,
        "gpu_memory_utilization": options.memory_share,
        "itl_target_ms": options.itl_target.map(|target| 1e3 * target.as_secs_f64()),
        "enable_prefix_caching": options.prefix_cache,
        "deterministic": options.batch_invariant,
        "enforce_eager": !options.graphs,
        "disable_custom_all_reduce": !options.custom_all_reduce,
    })
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { setup, times, floor, steps, .. } = self;
        let Workload { input_len, output_len, batch_size, n, num_iters, .. } = self.workload;
        let copies = if n > 1 { format!(" with n={n}") } else { String::new() };
        write!(f, "{setup}{input_len} tokens in, {output_len} out, batch {batch_size}{copies}, ")?;
        writeln!(f, "{num_iters} iterations: {} output tokens\n", times.output_tokens)?;
        writeln!(
            f,
            "{:27}{:>11}{:>11}{:>11}{:>11}{:>11}{:>11}",
            "", "floor", "mean", "p10", "p50", "p90", "p99"
        )?;
        for (name, floor, summary) in [
            ("end-to-end latency (ms)", Some(floor.latency_floor_ms), times.latency_ms),
            ("time to first token (ms)", floor.ttft_floor_ms, times.time_to_first_token_ms),
            ("time per output token (ms)", Some(floor.tpot_floor_ms), times.time_per_output_token_ms),
            ("prefill (tokens/s)", None, times.prompt_tokens_per_second),
            ("decode (tokens/s)", None, times.generation_tokens_per_second),
        ] {
            if let Some(Summary { mean, p10, p50, p90, p99, .. }) = summary {
                let floor = floor.map_or("-".into(), |floor| format!("{floor:.2}"));
                writeln!(f, "{name:27}{floor:>11}{mean:>11.2}{p10:>11.2}{p50:>11.2}{p90:>11.2}{p99:>11.2}")?;
            }
        }
        let share = floor.latency_floor_ms / times.latency_ms.map_or(f64::INFINITY, |summary| summary.p50);
        writeln!(f, "The floor is the least time possible at {}.", floor.peaks)?;
        writeln!(f, "The median run reaches {:.0}% of that speed.", 100.0 * share)?;
        if share > 1.0 {
            writeln!(f, "Either the weights fit in the processor's cache, or those rates are too low.")?;
        }
        if let Some(cause) = times.held_by.or((times.preemptions > 0).then_some("the KV pool")) {
            let count = times.preemptions;
            writeln!(
                f,
                "The batch is too large for {cause}: the times include queueing, and {count} preemptions."
            )?;
        }
        write!(f, "\n{steps}")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn times(output_len: usize, times: [(f64, f64); 2]) -> Times {
        let batch = times.map(|(first, last)| Timing { first, last, tokens: output_len }).into();
        Times::new(&Workload::new(100, output_len, 2), &[batch], None, 0)
    }

    #[test]
    fn the_first_token_counts_as_the_prompts_work() {
        let times = times(5, [(0.25, 1.75), (0.5, 2.25)]);
        let mean = |summary: Option<Summary>| summary.unwrap().mean;
        assert_eq!(times.output_tokens, 10);
        assert_eq!([times.latencies_ms, times.ttfts_ms, times.tpots_ms], [[2250.0], [375.0], [406.25]]);
        assert_eq!(mean(times.time_to_first_token_ms), 375.0);
        assert_eq!(mean(times.time_per_output_token_ms), (375.0 + 437.5) / 2.0);
        assert_eq!(mean(times.prompt_tokens_per_second), 400.0);
        assert_eq!(mean(times.generation_tokens_per_second), 4.0);
    }

    #[test]
    fn one_output_token_has_no_generation_rate() {
        let times = times(1, [(0.5, 0.5), (0.5, 0.5)]);
        assert!(times.prompt_tokens_per_second.is_some() && times.generation_tokens_per_second.is_none());
        assert!(times.tpots_ms.is_empty() && times.time_per_output_token_ms.is_none());
    }
}
