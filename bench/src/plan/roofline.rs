//! The time of a step on a device that has not been measured: its floors, at assumed shares of the rates.

use std::cell::RefCell;
use std::collections::HashMap;

use everyarch_backend_api::Program;
use everyarch_engine::cost::{Floors, Link, Steps, Totals};
use everyarch_engine::{Cost, Work};
use serde::Serialize;

/// How near to a device's rates the kernels are assumed to come.
#[derive(Clone, Copy, Debug, Serialize)]
#[non_exhaustive]
pub struct Efficiencies {
    /// The share of the bandwidth, for weights, KV and activations.
    pub bandwidth: f64,
    /// The share of peak FLOP/s, for matmuls.
    pub matrix: f64,
    pub(super) attention: f64,
    pub(super) link: f64,
    pub(super) microseconds_per_op: f64,
    pub(super) microseconds_per_collective: f64,
}

impl Default for Efficiencies {
    fn default() -> Self {
        Self {
            bandwidth: 0.8,
            matrix: 0.65,
            attention: 0.5,
            link: 0.75,
            microseconds_per_op: 3.0,
            microseconds_per_collective: 7.0,
        }
    }
}

pub(super) fn collectives(program: &Program) -> usize {
    program.ops().iter().filter(|op| op.is_collective()).count()
}

/// Seconds at the link's full rate.
pub(super) fn link_floor(totals: &Totals, link: &Link) -> f64 {
    totals.link_bytes / (link.gb_per_second * 1e9)
}

pub(super) struct Roofline {
    floors: Floors,
    operations_per_second: f64,
    assumed: Efficiencies,
    ops: usize,
    collectives: usize,
    link: Option<Link>,
    attention_slopes: [Totals; 2],
    /// By a step's tokens, sequences and outputs: its totals with no context. A simulation prices millions of
    /// steps that differ only in their contexts.
    known: RefCell<HashMap<[u64; 3], Totals>>,
}

impl Roofline {
    /// `None` if the device's peak FLOP/s is not known.
    pub(super) fn new(
        floors: &Floors,
        program: &Program,
        link: Option<Link>,
        assumed: Efficiencies,
    ) -> Option<Self> {
        Some(Self {
            floors: floors.clone(),
            operations_per_second: floors.rates.operations_per_second?,
            assumed,
            ops: program.ops().len(),
            collectives: collectives(program),
            link,
            attention_slopes: floors.cost.attention_slopes(),
            known: RefCell::default(),
        })
    }

    /// The part of [`Self::time`] in which ranks exchange values.
    pub(super) fn communication(&self, steps: f64, totals: &Totals) -> f64 {
        let latency = steps * self.collectives as f64 * self.assumed.microseconds_per_collective / 1e6;
        self.link.as_ref().map_or(0.0, |link| latency + link_floor(totals, link) / self.assumed.link)
    }

    /// In seconds.
    pub(super) fn time(&self, steps: Steps) -> f64 {
        self.time_of(steps.count, &self.floors.cost.totals(steps))
    }

    fn time_of(&self, steps: f64, totals: &Totals) -> f64 {
        let assumed = &self.assumed;
        let reading = |bytes: f64| bytes / (self.floors.rates.bytes_per_second * assumed.bandwidth);
        let computing = |operations: f64, share: f64| operations / (self.operations_per_second * share);
        reading(totals.weight_bytes).max(computing(totals.matmul_operations, assumed.matrix))
            + reading(totals.cache_bytes + totals.state_bytes)
                .max(computing(totals.attention_operations, assumed.attention))
            + reading(totals.elementwise_bytes)
            + steps * self.ops as f64 * assumed.microseconds_per_op / 1e6
            + self.communication(steps, totals)
    }
}

impl Cost for Roofline {
    fn seconds(&self, work: &Work) -> f64 {
        let key = [work.tokens, work.sequences, work.outputs];
        let mut totals = *self.known.borrow_mut().entry(key).or_insert_with(|| {
            let mut rows = Work::default();
            [rows.tokens, rows.sequences, rows.outputs] = key;
            self.floors.cost.totals(Steps::one(rows))
        });
        let contexts = [(work.kv_reads, work.pairs), (work.window_reads, work.window_pairs)];
        for (slope, (reads, pairs)) in self.attention_slopes.iter().zip(contexts) {
            totals.cache_bytes += slope.cache_bytes * reads as f64;
            totals.attention_operations += slope.attention_operations * pairs as f64;
        }
        self.time_of(1.0, &totals)
    }
}

#[cfg(test)]
mod tests {
    use everyarch_engine::cost::{Card, Rates};
    use everyarch_engine::{Checkpoint, CheckpointOptions, DType, EngineOptions};

    use super::*;

    #[test]
    fn a_remembered_step_costs_what_its_ops_do_in_any_context() {
        let config = serde_json::json!({
            "model_type": "qwen2", "vocab_size": 256, "num_hidden_layers": 3, "hidden_size": 128, "intermediate_size": 128,
            "num_attention_heads": 2, "num_key_value_heads": 2, "use_sliding_window": true, "sliding_window": 40, "max_window_layers": 1,
        });
        let checkpoint = Checkpoint::from_config("model", &config, &CheckpointOptions::default()).unwrap();
        let programs = checkpoint.programs(DType::F16, 2, &EngineOptions::default()).unwrap();
        let card = &Card::built_in()[0];
        let floors = Floors::new(&programs, Rates::of_card(card));
        let roofline =
            Roofline::new(&floors, &programs[0], card.links.first().cloned(), Efficiencies::default())
                .unwrap();
        for (context, tokens) in [(0, 1), (9000, 1), (10, 500), (9000, 500)] {
            let work = Work::sequence(context, tokens, 1, Some(40));
            assert!(
                (roofline.seconds(&work) / roofline.time(Steps::one(work)) - 1.0).abs() < 1e-12,
                "{work:?}"
            );
        }
    }
}
