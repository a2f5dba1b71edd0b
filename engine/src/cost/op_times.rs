//! Steps that the engine has traced: their times by op, and a file that Perfetto opens.

use std::io::{self, Write};
use std::time::Duration;

use everyarch_backend_api::{Op, Program};
use serde_json::json;

use crate::TracedStep;

/// The most slices in a file, which keeps it under about 30 MB.
const MAX_SLICES: usize = 300_000;
/// A step's own slice takes about as many bytes as this many ops'.
const STEP_SLICES: usize = 2;

/// A program's ops, gathered by name and shape in the order that they first run.
#[derive(Debug)]
pub struct OpGroups {
    /// Each group's name, and how many ops it has.
    groups: Vec<(String, usize)>,
    /// Each op's group.
    places: Vec<usize>,
}

impl OpGroups {
    /// The groups of one rank's program.
    pub fn new(program: &Program) -> Self {
        let mut groups: Vec<(String, usize)> = Vec::new();
        let place = |op: &Op| {
            let name = op.label(program);
            let place = groups.iter().position(|group| group.0 == name).unwrap_or(groups.len());
            if place == groups.len() {
                groups.push((name, 0));
            }
            groups[place].1 += 1;
            place
        };
        Self { places: program.ops().iter().map(place).collect(), groups }
    }

    /// Each group's name, and its calls in a step.
    pub fn iter(&self) -> impl Iterator<Item = (&str, usize)> {
        self.groups.iter().map(|(name, calls)| (name.as_str(), *calls))
    }

    /// Each group's time over all of `steps`.
    pub fn microseconds<'a>(&self, steps: impl IntoIterator<Item = &'a TracedStep>) -> Vec<f64> {
        let mut sums = vec![0.0; self.groups.len()];
        for (&place, time) in steps.into_iter().flat_map(|step| self.places.iter().zip(&step.ops)) {
            sums[place] += 1e6 * time.as_secs_f64();
        }
        sums
    }

    /// How many steps a file may hold.
    pub fn max_steps(&self) -> usize {
        (MAX_SLICES / (self.places.len() + STEP_SLICES)).max(1)
    }

    /// Writes Chrome's JSON trace format, with a slice for each step and its ops inside it. Only the ops'
    /// lengths are known, so they lie end to end from the start of their step.
    pub fn write_trace(&self, steps: &[TracedStep], device: &str, mut out: impl Write) -> io::Result<()> {
        let name = json!({"ph": "M", "name": "process_name", "pid": 1, "args": {"name": device}});
        write!(out, "{{\"traceEvents\":[\n{name}")?;
        for traced @ TracedStep { start, duration, work, ops, .. } in steps {
            let mut step =
                slice(if traced.is_prefill() { "prefill step" } else { "decode step" }, *start, *duration, 2);
            step["args"] = json!({
                "tokens": work.tokens, "sequences": work.sequences, "outputs": work.outputs, "kv_tokens": work.kv_reads,
            });
            write!(out, ",\n{step}")?;
            // A device's clock may disagree with the host's, and a viewer drops a slice that outlasts its parent.
            let scale = duration.div_duration_f64(ops.iter().sum()).min(1.0);
            let mut at = *start;
            for (&place, time) in self.places.iter().zip(ops) {
                let time = Duration::from_nanos((time.as_nanos() as f64 * scale) as u64);
                write!(out, ",\n{}", slice(&self.groups[place].0, at, time, 4))?;
                at += time;
            }
        }
        writeln!(out, "\n]}}")?;
        out.flush()
    }
}

impl TracedStep {
    /// Whether any of its sequences has more than one token.
    pub fn is_prefill(&self) -> bool {
        self.work.tokens > self.work.sequences
    }
}

/// Times are decimal microseconds, so a slice ends some `spare` nanoseconds early, lest rounding make it overlap.
fn slice(name: &str, start: Duration, length: Duration, spare: u128) -> serde_json::Value {
    let [ts, dur] = [start.as_nanos(), length.as_nanos().saturating_sub(spare)].map(|time| time as f64 / 1e3);
    json!({"ph": "X", "name": name, "pid": 1, "tid": 1, "ts": ts, "dur": dur})
}

/// The time of `steps` in which ranks exchanged values or waited for each other, and the time of all their ops.
pub fn collective_time(program: &Program, steps: &[TracedStep]) -> [Duration; 2] {
    let times = || steps.iter().flat_map(|step| program.ops().iter().zip(&step.ops));
    let collectives = times().filter(|(op, _)| op.is_collective());
    [collectives.map(|(_, time)| time).sum(), times().map(|(_, time)| time).sum()]
}
