//! vLLM's figures, by its definitions. Only requests that succeeded count.

use std::str::FromStr;

use super::request::Outcome;
use super::traffic::Traffic;
use crate::statistics::Samples;

/// One of the times that are measured for each request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Latency {
    /// From sending to the first token.
    Ttft,
    /// From the first token to the last, over the tokens between.
    Tpot,
    /// Each gap between two chunks.
    Itl,
    /// From sending to the last token.
    E2el,
}

impl FromStr for Latency {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        let named = Self::ALL.into_iter().find(|latency| latency.key().eq_ignore_ascii_case(name.trim()));
        named.ok_or("the metrics are ttft, tpot, itl and e2el")
    }
}

impl Latency {
    pub(super) const ALL: [Self; 4] = [Self::Ttft, Self::Tpot, Self::Itl, Self::E2el];

    pub(super) fn key(self) -> &'static str {
        ["ttft", "tpot", "itl", "e2el"][self as usize]
    }

    pub(super) fn title(self) -> &'static str {
        match self {
            Self::Ttft => "Time to First Token",
            Self::Tpot => "Time per Output Token (excl. 1st token)",
            Self::Itl => "Inter-token Latency",
            Self::E2el => "End-to-end Latency",
        }
    }

    /// One request's milliseconds. Of its gaps, the longest stands for all.
    pub(super) fn of(self, outcome: &Outcome) -> Option<f64> {
        let later_tokens = outcome.output_tokens().saturating_sub(1);
        let seconds = match self {
            Self::Ttft => Some(outcome.first() - outcome.sent),
            Self::Tpot => {
                (later_tokens > 0).then(|| (outcome.last() - outcome.first()) / later_tokens as f64)
            }
            Self::Itl => outcome.gaps().map(|(_, gap)| gap).reduce(f64::max),
            Self::E2el => Some(outcome.last() - outcome.sent),
        };
        seconds.map(|seconds| 1e3 * seconds)
    }
}

pub(super) struct Metrics {
    pub(super) completed: usize,
    pub(super) failed: usize,
    pub(super) input_tokens: usize,
    pub(super) output_tokens: usize,
    /// Requests that met every bound, if there are any bounds.
    pub(super) good: Option<usize>,
    /// The most chunks in one whole second.
    pub(super) peak_output_rate: usize,
    /// The most requests that were open in one whole second, which may be more than were open at once.
    pub(super) peak_requests: usize,
    latencies: [Option<Samples>; 4],
}

impl Metrics {
    pub(super) fn of(traffic: &Traffic, bounds: &[(Latency, f64)]) -> Self {
        let done = traffic.done();
        let origin = done.clone().map(|outcome| outcome.sent).fold(f64::MAX, f64::min);
        let second = |time: f64| (time - origin) as usize;
        let [mut chunks, mut open] = [(); 2].map(|()| vec![0; traffic.duration as usize + 2]);
        for outcome in done.clone() {
            outcome.chunks.iter().for_each(|&time| chunks[second(time)] += 1);
            open[second(outcome.sent)..=second(outcome.last())].iter_mut().for_each(|count| *count += 1);
        }
        let is_good = |outcome: &&Outcome| {
            bounds.iter().all(|(latency, most)| latency.of(outcome).is_none_or(|ms| ms <= *most))
        };
        Self {
            completed: done.clone().count(),
            failed: traffic.failures().count(),
            input_tokens: done.clone().map(Outcome::input_tokens).sum(),
            output_tokens: done.clone().map(Outcome::output_tokens).sum(),
            good: (!bounds.is_empty()).then(|| done.clone().filter(is_good).count()),
            peak_output_rate: chunks.into_iter().max().unwrap_or(0),
            peak_requests: open.into_iter().max().unwrap_or(0),
            latencies: Latency::ALL.map(|latency| match latency {
                Latency::Itl => Samples::of(done.clone().flat_map(Outcome::gaps).map(|(_, gap)| 1e3 * gap)),
                _ => Samples::of(done.clone().filter_map(|outcome| latency.of(outcome))),
            }),
        }
    }

    /// In milliseconds.
    pub(super) fn samples(&self, latency: Latency) -> Option<&Samples> {
        self.latencies[latency as usize].as_ref()
    }

    /// The seconds above which a gap is a stall. A few milliseconds are the network's, or the client's.
    pub(super) fn stall(&self) -> f64 {
        self.samples(Latency::Itl)
            .map_or(f64::MAX, |gaps| (3.0 * gaps.median()).max(gaps.median() + 20.0) / 1e3)
    }
}

#[cfg(test)]
mod tests {
    use super::super::request::{Status, Usage};
    use super::*;

    #[test]
    fn figures_follow_vllms_definitions() {
        let usage = |prompt, completion| {
            Some(Usage {
                prompt_tokens: Some(prompt),
                completion_tokens: Some(completion),
                ..Usage::default()
            })
        };
        let done = |sent, chunks: &[f64], usage| Outcome {
            status: Status::Done,
            sent,
            chunks: chunks.into(),
            usage,
            ..Outcome::default()
        };
        let outcomes = vec![
            // Three chunks hold five tokens.
            done(0.0, &[0.25, 0.5, 1.25], usage(10, 5)),
            done(1.5, &[2.0], usage(20, 1)),
            Outcome { status: Status::Failed("reset".into()), ..done(0.0, &[0.5, 0.75], usage(40, 2)) },
        ];
        let traffic = Traffic { outcomes, planned: 3, duration: 2.0 };
        let metrics = Metrics::of(&traffic, &[(Latency::Tpot, 200.0), (Latency::Ttft, 500.0)]);
        let sorted = |latency| metrics.samples(latency).unwrap().sorted();
        assert_eq!(
            [metrics.completed, metrics.failed, metrics.input_tokens, metrics.output_tokens],
            [2, 1, 30, 6]
        );
        assert_eq!(sorted(Latency::Ttft), [250.0, 500.0]);
        assert_eq!(sorted(Latency::Tpot), [250.0]);
        assert_eq!(sorted(Latency::Itl), [250.0, 750.0]);
        assert_eq!(sorted(Latency::E2el), [500.0, 1250.0]);
        assert_eq!((metrics.good, metrics.peak_output_rate, metrics.peak_requests), (Some(1), 2, 2));
    }
}
