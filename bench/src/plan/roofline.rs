//! The time of a step on a device that has not been measured: its floors, at assumed shares of the rates.

use everyarch_backend_api::{Op, Program, Rows, SlotId, Step};
use everyarch_engine::{Cost, Work};
use serde::Serialize;

use crate::amount::Amount;
use crate::datasheet::Link;
use crate::floors::{Demand, Floors};
use crate::kernels;

/// How near to a device's rates the kernels are assumed to come.
#[derive(Clone, Copy, Debug, Serialize)]
#[non_exhaustive]
pub struct Efficiencies {
    /// The share of the bandwidth, for weights, KV and activations.
    pub bandwidth: f64,
    /// The share of the matrix rate, for products.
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

/// What one rank sends to the others.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Traffic {
    pub(super) collectives: usize,
    bytes_per_token: f64,
    bytes_per_output: f64,
}

impl Traffic {
    pub(super) fn of(program: &Program) -> Self {
        let (ranks, mut traffic) = (program.rank().count as f64, Self::default());
        for op in program.ops() {
            // A sum is a reduce-scatter and an all-gather of 16-bit terms. A gather is exact.
            let (buffer, copies, element) = match *op {
                Op::AllReduce(op) => (program.shape(op.values), 2.0 * (ranks - 1.0) / ranks, 2.0),
                Op::AllGather(op) => (program.shape(op.input), ranks - 1.0, 4.0),
                _ => continue,
            };
            traffic.collectives += 1;
            *match buffer.rows {
                Rows::Tokens => &mut traffic.bytes_per_token,
                Rows::Outputs => &mut traffic.bytes_per_output,
            } += copies * element * buffer.width as f64;
        }
        traffic
    }

    /// Seconds at the link's full rate.
    pub(super) fn floor(&self, amount: Amount, link: &Link) -> f64 {
        (amount.tokens * self.bytes_per_token + amount.outputs * self.bytes_per_output)
            / (link.gb_per_second * 1e9)
    }
}

pub(super) struct Roofline {
    floors: Floors,
    operations_per_second: f64,
    assumed: Efficiencies,
    ops: usize,
    /// What the norms, the rotation and the like move.
    activation_bytes_per_token: f64,
    traffic: Traffic,
    link: Option<Link>,
}

impl Roofline {
    /// `None` if the device's matrix rate is not known.
    pub(super) fn new(
        floors: &Floors,
        program: &Program,
        link: Option<Link>,
        assumed: Efficiencies,
    ) -> Option<Self> {
        let mut token = Step::default();
        token.push_sequence(SlotId(0), 0, &[0], []);
        let is_priced_apart = |op: &Op| {
            matches!(
                op,
                Op::Linear { .. } | Op::Attention { .. } | Op::AllReduce { .. } | Op::AllGather { .. }
            )
        };
        let others = program.ops().iter().filter(|op| !is_priced_apart(op));
        Some(Self {
            floors: floors.clone(),
            operations_per_second: floors.rates.operations_per_second?,
            assumed,
            ops: program.ops().len(),
            activation_bytes_per_token: others
                .map(|op| kernels::Cost::of(op, program, &token).bytes as f64)
                .sum(),
            traffic: Traffic::of(program),
            link,
        })
    }

    /// The part of [`Self::time`] in which ranks exchange values.
    pub(super) fn communication(&self, amount: Amount) -> f64 {
        let latency =
            amount.steps * self.traffic.collectives as f64 * self.assumed.microseconds_per_collective;
        self.link
            .as_ref()
            .map_or(0.0, |link| latency / 1e6 + self.traffic.floor(amount, link) / self.assumed.link)
    }

    /// In seconds.
    pub(super) fn time(&self, amount: Amount) -> f64 {
        let bandwidth = self.floors.rates.bytes_per_second * self.assumed.bandwidth;
        let slower = |Demand { bytes, operations }, share: f64| {
            (bytes / bandwidth).max(operations / (self.operations_per_second * share))
        };
        slower(self.floors.products(amount), self.assumed.matrix)
            + slower(self.floors.attention(amount), self.assumed.attention)
            + amount.tokens * self.activation_bytes_per_token / bandwidth
            + amount.steps * self.ops as f64 * self.assumed.microseconds_per_op / 1e6
            + self.communication(amount)
    }
}

impl Cost for Roofline {
    fn seconds(&self, work: &Work) -> f64 {
        self.time(Amount::of(work, 1))
    }
}
