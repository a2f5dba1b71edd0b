//! The two rates that bound a device, and how they are known.

use std::fmt;
use std::time::{Duration, Instant};

use everyarch_backend_api::{DeviceInfo, Peaks, Result};
use everyarch_engine::Engine;
use serde::Serialize;

use crate::datasheet::Card;
use crate::setup::is_emulated;

const MEASURING: Duration = Duration::from_millis(500);

/// What one rank can do in a second.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Rates {
    pub(crate) source: &'static str,
    pub(crate) bytes_per_second: f64,
    pub(crate) operations_per_second: Option<f64>,
}

impl Rates {
    /// The datasheet's, or else the best that `measure` gives in about half a second.
    pub(crate) fn of(device: &DeviceInfo, measure: impl Fn() -> Result<Peaks>) -> Result<Self> {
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
    pub(crate) fn for_other_products(
        self,
        device: &DeviceInfo,
        measure: impl Fn() -> Result<Peaks>,
    ) -> Result<Self> {
        match device.backend == "cpu" {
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
            None if device.backend == "wgpu" || is_emulated(device) => None,
            None => engine.peaks().ok().map(Self::measured).into_iter().chain(earlier).reduce(Self::max),
        }
    }

    fn measured(Peaks { bandwidth, arithmetic }: Peaks) -> Self {
        Self { source: "measured", bytes_per_second: bandwidth, operations_per_second: arithmetic }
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

    pub(crate) fn of_card(card: &Card) -> Self {
        let (bytes_per_second, operations) = (card.gb_per_second * 1e9, card.tflops * 1e12);
        Self { source: "datasheet", bytes_per_second, operations_per_second: Some(operations) }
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
