//! A batch's time by op, in its prompts and in one of its decode steps.

use std::fmt;

use everyarch_backend_api::Program;
use everyarch_engine::cost::OpGroups;
use everyarch_engine::{Trace, TracedStep};
use serde::Serialize;

use super::Workload;
use crate::statistics::Samples;

#[derive(Debug, Serialize)]
pub(super) struct Breakdown(Vec<Part>);

/// All steps of a batch that hold some prompt, or the mean of the other steps.
#[derive(Debug, Serialize)]
struct Part {
    kind: &'static str,
    sequences: usize,
    tokens: usize,
    kv_len: usize,
    total: Line,
    ops: Vec<Line>,
}

#[derive(Debug, Serialize)]
struct Line {
    name: String,
    /// In one step.
    calls: usize,
    /// The median of `samples`, which has one for each batch.
    microseconds: f64,
    samples: Vec<f64>,
}

impl Line {
    fn new(name: &str, calls: usize, samples: Vec<f64>) -> Self {
        let microseconds = Samples::of(samples.iter().copied()).map_or(0.0, |samples| samples.median());
        Self { name: name.into(), calls, microseconds, samples }
    }
}

impl Breakdown {
    pub(super) fn new(program: &Program, workload: &Workload, batches: &[Trace]) -> Self {
        let groups = OpGroups::new(program);
        let part = |is_prefill: bool| {
            let times = |batch: &Trace| {
                let steps: Vec<&TracedStep> =
                    batch.steps.iter().filter(|step| step.is_prefill() == is_prefill).collect();
                let count = if is_prefill { 1.0 } else { steps.len() as f64 };
                (!steps.is_empty())
                    .then(|| groups.microseconds(steps).iter().map(|sum| sum / count).collect())
            };
            let runs: Vec<Vec<f64>> = batches.iter().filter_map(times).collect();
            let op =
                |(place, (name, calls))| Line::new(name, calls, runs.iter().map(|run| run[place]).collect());
            let (kind, sequences, tokens, kv_len) = match is_prefill {
                true => ("prefill", workload.batch_size, workload.batch_size * workload.input_len, 0),
                false => ("decode", workload.replies(), workload.replies(), workload.context()),
            };
            (!runs.is_empty()).then(|| Part {
                kind,
                sequences,
                tokens,
                kv_len,
                total: Line::new(
                    "all ops",
                    program.ops().len(),
                    runs.iter().map(|run| run.iter().sum()).collect(),
                ),
                ops: groups.iter().enumerate().map(op).collect(),
            })
        };
        Self([true, false].into_iter().filter_map(part).collect())
    }
}

impl fmt::Display for Breakdown {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some(first) = self.0.first() else { return Ok(()) };
        write!(f, "{:32}{:>6}", "time by op (ms)", "calls")?;
        for part in &self.0 {
            write!(f, "{:>22}", if part.kind == "prefill" { "prefill" } else { "one decode step" })?;
        }
        for (place, Line { name, calls, .. }) in first.ops.iter().chain([&first.total]).enumerate() {
            write!(f, "\n{name:32}{calls:>6}")?;
            for Part { ops, total, .. } in &self.0 {
                let time = ops.get(place).unwrap_or(total).microseconds;
                write!(f, "{:>14.3}{:>7.1}%", time / 1e3, 100.0 * time / total.microseconds.max(1e-9))?;
            }
        }
        writeln!(f, "\nOps are timed one by one in extra batches, without graphs.")
    }
}
