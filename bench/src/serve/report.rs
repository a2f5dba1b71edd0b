//! A run's results, and vLLM's table of them.

use std::fmt;

use super::Options;
use super::metrics::{Latency, Metrics};
use super::server_info::ServerInfo;
use super::traffic::Traffic;
use super::warnings::{self, Failure, Warning};
use crate::untrusted::printable;

const SHOWN_CAUSES: usize = 10;

/// The results. Its `Display` is vLLM's table, with failures above it and warnings below.
pub struct Report {
    pub(super) options: Options,
    pub(super) model: String,
    pub(super) date: jiff::ZonedDateTime,
    pub(super) traffic: Traffic,
    pub(super) server: ServerInfo,
    pub(super) metrics: Metrics,
}

impl Report {
    pub(super) fn new(options: Options, model: String, traffic: Traffic, server: ServerInfo) -> Self {
        let metrics = Metrics::of(&traffic, &options.goodput);
        Self { options, model, date: jiff::ZonedDateTime::now(), traffic, server, metrics }
    }

    /// Whether Ctrl-C ended the run.
    pub fn was_interrupted(&self) -> bool {
        self.traffic.unfinished() > 0
    }

    /// How many requests succeeded.
    pub fn completed(&self) -> usize {
        self.metrics.completed
    }

    /// The share of prompt tokens that came from a prefix cache, if the server tells.
    pub(super) fn cached_share(&self) -> Option<f64> {
        let cached =
            self.traffic.done().filter_map(|done| done.cached_tokens()).reduce(|sum, next| sum + next);
        let by_usage = cached.map(|cached| cached as f64 / self.metrics.input_tokens.max(1) as f64);
        by_usage.or(self.server.cached_share)
    }

    pub(super) fn per_second(&self, count: usize) -> f64 {
        count as f64 / self.traffic.duration
    }

    fn write_failures(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (failed, sent) = (self.metrics.failed, self.traffic.outcomes.len());
        writeln!(f, "FAILED: {failed} of {sent} requests, which the figures below leave out")?;
        let failures = warnings::failures(&self.traffic);
        for Failure { count, cause } in failures.iter().take(SHOWN_CAUSES) {
            writeln!(f, "{count:>7}  {}", printable(cause))?;
        }
        match failures.iter().skip(SHOWN_CAUSES).map(|failure| failure.count).sum::<usize>() {
            0 => writeln!(f),
            others => writeln!(f, "{others:>7}  for other causes, which --save-result keeps\n"),
        }
    }

    /// The rows above the latencies, each with its decimal places.
    fn totals(&self) -> impl Iterator<Item = (&'static str, f64, usize)> {
        let (metrics, load) = (&self.metrics, &self.options.load);
        let count = |name, count: Option<usize>| count.map(|count| (name, count as f64, 0));
        let figure = |name, value: Option<f64>| value.map(|value| (name, value, 2));
        let rate = |name, count: Option<usize>| figure(name, count.map(|count| self.per_second(count)));
        let rows = [
            count("Successful requests:", Some(metrics.completed)),
            count("Failed requests:", Some(metrics.failed)),
            count("Maximum request concurrency:", load.max_concurrency),
            figure("Request rate configured (RPS):", load.request_rate),
            figure("Benchmark duration (s):", Some(self.traffic.duration)),
            count("Total input tokens:", Some(metrics.input_tokens)),
            count("Total generated tokens:", Some(metrics.output_tokens)),
            rate("Request throughput (req/s):", Some(metrics.completed)),
            rate("Request goodput (req/s):", metrics.good),
            rate("Output token throughput (tok/s):", Some(metrics.output_tokens)),
            figure("Peak output token throughput (tok/s):", Some(metrics.peak_output_rate as f64)),
            figure("Peak concurrent requests:", Some(metrics.peak_requests as f64)),
            rate("Total token throughput (tok/s):", Some(metrics.input_tokens + metrics.output_tokens)),
        ];
        rows.into_iter().flatten()
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.metrics.failed > 0 {
            self.write_failures(f)?;
        }
        writeln!(f, "{:=^50}", " Serving Benchmark Result ")?;
        self.totals().try_for_each(|(name, value, places)| writeln!(f, "{name:<40} {value:.places$}"))?;
        let floors = self.server.floors(&self.traffic);
        for latency in Latency::ALL.into_iter().filter(|latency| self.options.latencies.contains(latency)) {
            let Some(samples) = self.metrics.samples(latency) else { continue };
            writeln!(f, "{:-^50}", latency.title())?;
            let percentiles =
                self.options.percentiles.iter().map(|&p| (format!("P{p}"), samples.percentile(p)));
            let floor = floors.of(latency).map(|floor| ("Floor".into(), floor));
            let centres = [("Mean".into(), samples.mean()), ("Median".into(), samples.median())];
            for (name, ms) in centres.into_iter().chain(percentiles).chain(floor) {
                writeln!(f, "{:<40} {ms:.2}", format!("{name} {} (ms):", latency.key().to_uppercase()))?;
            }
        }
        writeln!(f, "{:=^50}", "")?;
        if let Some(note) = floors.note(&self.metrics) {
            writeln!(f, "{note}")?;
        }
        if let Some(limit) = &self.server.limit {
            writeln!(f, "{}", limit.sentence())?;
        }
        if let Some(path) = self.server.profile.as_ref().and_then(|profile| profile["path"].as_str()) {
            writeln!(f, "The server wrote its trace to {}.", printable(path))?;
        }
        warnings::warnings(self)
            .iter()
            .try_for_each(|Warning { message, .. }| writeln!(f, "\nWARNING: {message}"))
    }
}
