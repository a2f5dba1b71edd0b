//! Times by op, as shares of what the device could do.

use std::fmt;

use everyarch_backend_api::{Cost, Program, Step, Work};
use everyarch_engine::cost::Rates;
use serde::Serialize;

use crate::setup::Setup;
use crate::statistics::Summary;

/// The results. Its `Display` is a table for each step, and its fields are described in
/// `docs/reference/file-formats.md`.
#[derive(Debug, Serialize)]
pub struct Report {
    pub(super) benchmark: &'static str,
    #[serde(flatten)]
    pub(super) setup: Setup,
    #[serde(rename = "peaks")]
    pub(super) rates: Rates,
    pub(super) num_iters: usize,
    pub(super) batches_left_out: Vec<usize>,
    pub(super) steps: Vec<StepReport>,
}

#[derive(Debug, Serialize)]
pub(super) struct StepReport {
    kind: &'static str,
    sequences: usize,
    tokens: usize,
    kv_len: u32,
    kernels: Vec<String>,
    total: Line,
    ops: Vec<Line>,
}

/// Ops of one shape, together.
#[derive(Debug, Serialize)]
struct Line {
    name: String,
    rows: usize,
    calls: usize,
    /// The median of `samples`, which has their summed time in each run.
    microseconds: f64,
    samples: Vec<f64>,
    bytes: u64,
    operations: u64,
    bandwidth_share: f64,
    matrix_share: Option<f64>,
}

impl Line {
    /// `members` are positions in `costs` and in each of `runs`.
    fn new(
        name: &str,
        rows: usize,
        members: &[usize],
        costs: &[Cost],
        runs: &[Vec<f64>],
        rates: &Rates,
    ) -> Self {
        let times = runs.iter().map(|run| members.iter().map(|&op| run[op]).sum::<f64>());
        let seconds = Summary::of(times.clone()).map_or(0.0, |summary| summary.p50);
        let bytes = members.iter().map(|&op| costs[op].bytes()).sum();
        let operations = members.iter().map(|&op| costs[op].operations).sum();
        let int8 = members.iter().map(|&op| costs[op].int8_operations).sum();
        let share = |work: f64, rate: f64| work / rate / seconds;
        Self {
            name: name.into(),
            rows,
            calls: members.len(),
            microseconds: seconds * 1e6,
            samples: times.map(|seconds| seconds * 1e6).collect(),
            bytes: bytes as u64,
            operations: operations as u64,
            bandwidth_share: share(bytes, rates.bytes_per_second),
            matrix_share: rates
                .operations_per_second
                .filter(|_| operations > 0.0)
                .map(|rate| share(rates.as_16_bit(operations, int8), rate)),
        }
    }
}

impl StepReport {
    pub(super) fn new(
        kind: &'static str,
        program: &Program,
        step: &Step,
        kernels: Vec<String>,
        runs: &[Vec<f64>],
        rates: &Rates,
    ) -> Self {
        let work = Work::of(step, program.window());
        let costs: Vec<_> = program.ops().iter().map(|op| op.cost(program, &work)).collect();
        let mut groups: Vec<(String, usize, Vec<usize>)> = vec![];
        for (index, op) in program.ops().iter().enumerate() {
            let (name, rows) = (op.label(program), work.rows(program.shape(op.result()).rows) as usize);
            match groups.iter_mut().find(|group| group.0 == name && group.1 == rows) {
                Some(group) => group.2.push(index),
                None => groups.push((name, rows, vec![index])),
            }
        }
        let line = |name: &str, rows, members: &[usize]| Line::new(name, rows, members, &costs, runs, rates);
        Self {
            kind,
            sequences: step.sequences.len(),
            tokens: step.tokens.len(),
            kv_len: step.sequences[0].position,
            kernels,
            total: line("whole step", step.tokens.len(), &(0..costs.len()).collect::<Vec<_>>()),
            ops: groups.iter().map(|(name, rows, members)| line(name, *rows, members)).collect(),
        }
    }
}

fn percent(share: f64) -> String {
    if share.is_finite() { format!("{:.1}%", share * 100.0) } else { "-".into() }
}

impl fmt::Display for StepReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { kind, sequences, tokens, kv_len, total, .. } = self;
        let size = if *kv_len > 0 {
            format!("batch {sequences}, {kv_len} cached")
        } else {
            format!("{tokens} tokens")
        };
        write!(
            f,
            "{kind}, {size}: {:.3} ms, {} of bandwidth",
            total.microseconds / 1e3,
            percent(total.bandwidth_share)
        )?;
        if let Some(share) = total.matrix_share {
            write!(f, ", {} of peak FLOP/s", percent(share))?;
        }
        writeln!(f, "\n  kernels: {}", self.kernels.join(", "))?;
        writeln!(
            f,
            "  op                              rows calls     us each  of step  bandwidth  peak FLOP/s"
        )?;
        for Line { name, rows, calls, microseconds, bandwidth_share, matrix_share, .. } in &self.ops {
            let (each, of_step) = (microseconds / *calls as f64, percent(microseconds / total.microseconds));
            let (bandwidth, matrix) = (percent(*bandwidth_share), matrix_share.map_or("-".into(), percent));
            writeln!(
                f,
                "  {name:<30}{rows:>6}{calls:>6}{each:>12.1}{of_step:>9}{bandwidth:>11}{matrix:>13}"
            )?;
        }
        Ok(())
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(
            f,
            "{}Percentages are of {}. Times are medians of {} runs.",
            self.setup, self.rates, self.num_iters
        )?;
        for batch in &self.batches_left_out {
            writeln!(f, "Batch {batch} is skipped: its KV cache does not fit in the device's memory.")?;
        }
        self.steps.iter().try_for_each(|step| write!(f, "\n{step}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shares_come_from_the_median_run() {
        let cost = Cost { weight_bytes: 100.0, operations: 1000.0, ..Cost::default() };
        let rates = Rates {
            source: "",
            bytes_per_second: 100.0,
            operations_per_second: Some(2000.0),
            int8_speedup: 1.0,
        };
        let runs = [vec![1.0, 1.0], vec![3.0, 1.0], vec![90.0, 1.0]];
        let line = Line::new("", 1, &[0, 1], &[cost; 2], &runs, &rates);
        assert_eq!((line.microseconds, line.bandwidth_share, line.matrix_share), (4e6, 0.5, Some(0.25)));
    }
}
