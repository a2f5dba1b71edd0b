//! The time of a step on a device that has not been measured: its floors, at assumed shares of the rates.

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
        })
    }

    /// The part of [`Self::time`] in which ranks exchange values.
    pub(super) fn communication(&self, steps: f64, totals: &Totals) -> f64 {
        let latency = steps * self.collectives as f64 * self.assumed.microseconds_per_collective / 1e6;
        self.link.as_ref().map_or(0.0, |link| latency + link_floor(totals, link) / self.assumed.link)
    }

    /// In seconds.
    pub(super) fn time(&self, steps: Steps) -> f64 {
        let (totals, assumed) = (self.floors.cost.totals(steps), &self.assumed);
        let reading = |bytes: f64| bytes / (self.floors.rates.bytes_per_second * assumed.bandwidth);
        let computing = |operations: f64, share: f64| operations / (self.operations_per_second * share);
        reading(totals.weight_bytes).max(computing(totals.matmul_operations, assumed.matrix))
            + reading(totals.cache_bytes).max(computing(totals.attention_operations, assumed.attention))
            + reading(totals.elementwise_bytes)
            + steps.count * self.ops as f64 * assumed.microseconds_per_op / 1e6
            + self.communication(steps.count, &totals)
    }
}

impl Cost for Roofline {
    fn seconds(&self, work: &Work) -> f64 {
        self.time(Steps::one(*work))
    }
}
