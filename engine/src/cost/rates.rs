//! The two rates that bound a device, and how they are known.

use std::fmt;
use std::time::{Duration, Instant};

use everyarch_backend_api::{DeviceClass, DeviceInfo, Peaks, Result};
use serde::Serialize;

use super::{Card, Totals};
use crate::Engine;

const MEASURING: Duration = Duration::from_millis(500);

/// Whether a device is an emulator's, whose times say nothing of the card that it stands for.
pub fn is_emulated(device: &DeviceInfo) -> bool {
    device.name.to_lowercase().contains("emulated")
}

/// What one rank can do in a second.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Rates {
    /// `datasheet` or `measured`.
    pub source: &'static str,
    /// From memory.
    pub bytes_per_second: f64,
    /// In matmuls, if that is known.
    pub operations_per_second: Option<f64>,
    /// How many times as fast it is on 8-bit integers. A measured rate is already that of the model's format.
    pub int8_speedup: f64,
}

impl Rates {
    /// The datasheet's, or else the best that `measure` gives in about half a second.
    pub fn of(device: &DeviceInfo, measure: impl Fn() -> Result<Peaks>) -> Result<Self> {
        if let Some(card) = Card::installed(&device.name) {
            return Ok(Self::of_card(card));
        }
        let (start, mut best) = (Instant::now(), Self::measured(measure()?));
        while start.elapsed() < MEASURING {
            best = best.max(Self::measured(measure()?));
        }
        Ok(best)
    }

    /// The same bandwidth, and the arithmetic rate of weights in another format. Only a CPU's depends on that.
    pub fn for_other_weights(self, device: &DeviceInfo, measure: impl Fn() -> Result<Peaks>) -> Result<Self> {
        match device.capabilities.class == DeviceClass::Cpu {
            true => Ok(Self { bytes_per_second: self.bytes_per_second, ..Self::of(device, measure)? }),
            false => Ok(self),
        }
    }

    /// The datasheet's, or else the better of `earlier` and a measurement, which holds the engine up for some
    /// tens of milliseconds. `None` where that would take longer.
    pub fn in_service(engine: &Engine, earlier: Option<Self>) -> Option<Self> {
        let device = &engine.info().device;
        match Card::installed(&device.name) {
            Some(card) => Some(Self::of_card(card)),
            None if device.capabilities.class == DeviceClass::PortableGpu || is_emulated(device) => None,
            None => engine.peaks().ok().map(Self::measured).into_iter().chain(earlier).reduce(Self::max),
        }
    }

    fn measured(Peaks { bandwidth, arithmetic }: Peaks) -> Self {
        Self {
            source: "measured",
            bytes_per_second: bandwidth,
            operations_per_second: arithmetic,
            int8_speedup: 1.0,
        }
    }

    /// Other work can only lower a measurement.
    fn max(self, other: Self) -> Self {
        let operations = self.operations_per_second.zip(other.operations_per_second);
        Self {
            bytes_per_second: self.bytes_per_second.max(other.bytes_per_second),
            operations_per_second: operations.map(|(one, other)| one.max(other)),
            ..self
        }
    }

    /// A datasheet's.
    pub fn of_card(card: &Card) -> Self {
        let (bytes_per_second, operations) = (card.gb_per_second * 1e9, card.tflops * 1e12);
        let int8_speedup = card.int8_tops.map_or(1.0, |tops| tops / card.tflops);
        Self { source: "datasheet", bytes_per_second, operations_per_second: Some(operations), int8_speedup }
    }

    /// The 16-bit operations that take as long as `operations`, of which `int8` are on 8-bit integers.
    pub fn as_16_bit(&self, operations: f64, int8: f64) -> f64 {
        operations - int8 + int8 / self.int8_speedup
    }

    /// The same for the matmuls of some steps.
    pub fn matmul_operations(&self, totals: &Totals) -> f64 {
        self.as_16_bit(totals.matmul_operations, totals.int8_operations)
    }
}

impl fmt::Display for Rates {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the {} {:.1} GB/s", self.source, self.bytes_per_second / 1e9)?;
        match self.operations_per_second {
            Some(rate @ 1e13..) => write!(f, " and {:.1} TFLOP/s", rate / 1e12),
            Some(rate) => write!(f, " and {:.3} TFLOP/s", rate / 1e12),
            None => Ok(()),
        }
    }
}
