//! Summaries of repeated measurements, and how their figures are printed.

use indicatif::HumanCount;
use serde::Serialize;

/// The nearest whole number, with commas between its thousands.
pub(crate) fn grouped(value: f64) -> String {
    HumanCount(value.round() as u64).to_string()
}

/// Three digits, or all of the whole part.
pub(crate) fn figure(value: f64) -> String {
    match value {
        100.0.. => grouped(value),
        10.0.. => format!("{value:.1}"),
        _ => format!("{value:.2}"),
    }
}

/// The mean and percentiles of some samples, in their own unit.
#[derive(Clone, Copy, Debug, Serialize)]
pub(crate) struct Summary {
    pub(crate) mean: f64,
    pub(crate) min: f64,
    pub(crate) p10: f64,
    pub(crate) p50: f64,
    pub(crate) p90: f64,
    pub(crate) p99: f64,
    pub(crate) max: f64,
}

impl Summary {
    /// `None` for no samples.
    pub(crate) fn of(samples: impl IntoIterator<Item = f64>) -> Option<Self> {
        let samples = Samples::of(samples)?;
        let [min, p10, p50, p90, p99, max] =
            [0.0, 10.0, 50.0, 90.0, 99.0, 100.0].map(|p| samples.percentile(p));
        Some(Self { mean: samples.mean(), min, p10, p50, p90, p99, max })
    }
}

/// One or more samples, in rising order.
#[derive(Clone, Debug)]
pub(crate) struct Samples(Vec<f64>);

impl Samples {
    pub(crate) fn of(samples: impl IntoIterator<Item = f64>) -> Option<Self> {
        let mut sorted: Vec<_> = samples.into_iter().collect();
        sorted.sort_by(f64::total_cmp);
        (!sorted.is_empty()).then_some(Self(sorted))
    }

    pub(crate) fn sorted(&self) -> &[f64] {
        &self.0
    }

    pub(crate) fn mean(&self) -> f64 {
        self.0.iter().sum::<f64>() / self.0.len() as f64
    }

    /// The root of the mean squared distance from the mean, as NumPy's `std` is.
    pub(crate) fn deviation(&self) -> f64 {
        let mean = self.mean();
        (self.0.iter().map(|sample| (sample - mean).powi(2)).sum::<f64>() / self.0.len() as f64).sqrt()
    }

    /// From 0 to 100. It interpolates between neighbours, as NumPy's does.
    pub(crate) fn percentile(&self, percent: f64) -> f64 {
        let rank = percent / 100.0 * (self.0.len() - 1) as f64;
        let (below, above) = (self.0[rank.floor() as usize], self.0[rank.ceil() as usize]);
        below + (above - below) * rank.fract()
    }

    pub(crate) fn median(&self) -> f64 {
        self.percentile(50.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentiles_interpolate() {
        let Summary { mean, min, p10, p50, p90, p99, max } = Summary::of([10.0, 1.0, 3.0, 2.0]).unwrap();
        let wanted = [4.0, 1.0, 1.3, 2.5, 7.9, 9.79, 10.0];
        for (got, wanted) in [mean, min, p10, p50, p90, p99, max].into_iter().zip(wanted) {
            assert!((got - wanted).abs() < 1e-9, "{got} is not {wanted}");
        }
        assert!(Summary::of([]).is_none());
    }
}
