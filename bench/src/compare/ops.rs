//! Which ops account for the change in a step's time.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::noise::{Change, Verdict};
use crate::untrusted::printable;

/// An op is named if it makes this much of its step's change.
const LEAST_SHARE: f64 = 0.1;
/// From this much it is named however its own time varies, as a collective's does with its waits.
const MAIN_SHARE: f64 = 0.5;

/// One kind of step, as a benchmark saved it.
#[derive(Default, Deserialize)]
pub(super) struct Step {
    kind: String,
    sequences: Option<u64>,
    tokens: Option<u64>,
    kv_len: Option<u64>,
    #[serde(default)]
    pub(super) kernels: Vec<String>,
    total: Line,
    ops: Vec<Line>,
}

#[derive(Default, Deserialize)]
pub(super) struct Line {
    name: String,
    microseconds: f64,
    #[serde(default)]
    samples: Vec<f64>,
}

impl Line {
    fn ms(&self) -> Vec<f64> {
        let samples = if self.samples.is_empty() { &[self.microseconds][..] } else { &self.samples };
        samples.iter().map(|microseconds| microseconds / 1e3).collect()
    }
}

impl Step {
    /// From the summed times of so many steps of every kind.
    pub(super) fn mean_of(steps: u32, mut ops: Vec<Line>) -> Self {
        ops.iter_mut().for_each(|op| op.microseconds /= f64::from(steps));
        let microseconds = ops.iter().map(|op| op.microseconds).sum();
        let total = Line { microseconds, ..Line::default() };
        Self { kind: "the mean step".into(), total, ops, ..Self::default() }
    }

    pub(super) fn name(&self) -> String {
        let kind = printable(&self.kind);
        match (self.sequences, self.tokens, self.kv_len) {
            (Some(batch), _, Some(cached @ 1..)) => format!("{kind}, batch {batch}, {cached} cached"),
            (_, Some(tokens), _) => format!("{kind}, {tokens} tokens"),
            _ => kind,
        }
    }

    pub(super) fn total_ms(&self) -> Vec<f64> {
        self.total.ms()
    }

    /// Lines of one name, which differ in their rows, are summed run by run.
    fn ops_ms(&self) -> BTreeMap<&str, Vec<f64>> {
        let mut ops = BTreeMap::<_, Vec<_>>::new();
        for line in &self.ops {
            let add = |sums: &mut Vec<f64>| sums.iter_mut().zip(line.ms()).for_each(|(sum, ms)| *sum += ms);
            ops.entry(line.name.as_str()).and_modify(add).or_insert_with(|| line.ms());
        }
        ops
    }
}

/// A step whose time changed, in milliseconds.
#[derive(Serialize)]
pub(super) struct Attribution {
    pub(super) name: String,
    #[serde(flatten)]
    pub(super) change: Change,
    pub(super) verdict: Verdict,
    /// Those that stand out, the most to blame first.
    pub(super) ops: Vec<Op>,
}

#[derive(Serialize)]
pub(super) struct Op {
    pub(super) name: String,
    /// `None` where the step has no such op.
    pub(super) old: Option<f64>,
    pub(super) new: Option<f64>,
    /// Its part of the step's change, which is negative if it went the other way.
    pub(super) share: f64,
}

impl Attribution {
    /// One for each step that both results have.
    pub(super) fn between(old: &[Step], new: &[Step], threshold: f64, risk: f64) -> Vec<Self> {
        let compare = |before: &Step| {
            let after = new.iter().find(|after| after.name() == before.name())?;
            let change = Change::of_repeats(&before.total_ms(), &after.total_ms(), risk / old.len() as f64)?;
            // A step only explains a verdict, so any change that is sure counts.
            let verdict = change.verdict(if change.interval.is_some() { 0.0 } else { threshold });
            let ops = if verdict.is_change() {
                blame(before, after, change.new - change.old, risk)
            } else {
                vec![]
            };
            Some(Self { name: before.name(), change, verdict, ops })
        };
        old.iter().filter_map(compare).collect()
    }
}

fn blame(before: &Step, after: &Step, growth: f64, risk: f64) -> Vec<Op> {
    let (before, after) = (before.ops_ms(), after.ops_ms());
    let names: BTreeSet<_> = before.keys().chain(after.keys()).collect();
    let op = |name: &&str| {
        let (old, new) = (before.get(name), after.get(name));
        // An op that only one side has is set against itself, for the sake of its typical time.
        let change = Change::of_repeats(old.or(new)?, new.or(old)?, risk)?;
        let is_noise = old.is_some() && new.is_some() && change.verdict(0.0) == Verdict::Noise;
        let (old, new) = (old.and(Some(change.old)), new.and(Some(change.new)));
        let share = (new.unwrap_or(0.0) - old.unwrap_or(0.0)) / growth;
        let stands_out = share >= MAIN_SHARE || (!is_noise && share.abs() >= LEAST_SHARE);
        stands_out.then(|| Op { name: printable(name), old, new, share })
    };
    let mut ops: Vec<_> = names.into_iter().filter_map(op).collect();
    ops.sort_by(|a, b| b.share.total_cmp(&a.share));
    ops
}
