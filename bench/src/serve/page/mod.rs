//! A result as one HTML page that needs no other file.

use everyarch_backend_api::Result;
use minijinja::Environment;
use minijinja::value::Serde;
use serde_json::{Value, json};

use super::invalid;
use super::metrics::Latency;
use super::report::Report;
use super::request::{Outcome, Status};
use super::server_info::Bottleneck;
use crate::compare::flatten;
use crate::statistics::figure;

/// The most points on a curve of percentiles.
const CURVE_POINTS: u32 = 200;
const COLUMNS: [f64; 4] = [50.0, 90.0, 99.0, 100.0];

impl Report {
    /// The page. Its name makes the template escape every value.
    pub fn to_html(&self) -> Result<String> {
        let result = self.to_json(false);
        let floors = self.server.floors(&self.traffic);
        let latencies = Latency::ALL.into_iter().filter_map(|latency| {
            let samples = self.metrics.samples(latency)?;
            let curve = (0..=CURVE_POINTS)
                .map(|at| samples.percentile(f64::from(100 * at) / f64::from(CURVE_POINTS)));
            Some(json!({
                "key": latency.key(),
                "title": TITLES[latency as usize],
                "mean": samples.mean(),
                "columns": COLUMNS.map(|percent| samples.percentile(percent)),
                "curve": curve.collect::<Vec<_>>(),
                "floor": floors.of(latency),
            }))
        });
        let stall = self.metrics.stall();
        let load = [
            "url",
            "num_prompts",
            "request_rate",
            "burstiness",
            "max_concurrency",
            "dataset",
            "seed",
            "body",
        ];
        let load: serde_json::Map<_, _> =
            load.into_iter().map(|key| (key.into(), result[key].clone())).collect();
        let context = json!({
            "date": self.date.strftime("%Y-%m-%d %H:%M %Z").to_string(),
            "load": flatten(&load),
            "server": flatten(&self.server.settings),
            "limit": self.server.limit.as_ref().map(Bottleneck::sentence),
            "floor_note": floors.note(&self.metrics),
            "data": {
                "duration": self.traffic.duration,
                "stall": (stall < f64::MAX).then_some(stall),
                "latencies": latencies.collect::<Vec<_>>(),
                "requests": self.traffic.outcomes.iter().map(|outcome| row(outcome, stall)).collect::<Vec<_>>(),
            },
            "result": result,
            "style": include_str!("style.css"),
            "script": include_str!("charts.js"),
        });
        let mut environment = Environment::new();
        environment.add_filter("figure", figure);
        environment
            .render_named_str("report.html", include_str!("report.html"), Serde(context))
            .map_err(|error| invalid(format!("cannot make the page: {error}")))
    }
}

const TITLES: [&str; 4] =
    ["Time to first token", "Time per output token", "Inter-token latency", "End-to-end latency"];

/// One request, in the order that `charts.js` reads, with times in seconds to a tenth of a millisecond.
fn row(outcome: &Outcome, stall: f64) -> Value {
    let short = |seconds: f64| (seconds * 1e4).round() / 1e4;
    let stalls = outcome.gaps().filter(|&(_, gap)| gap > stall).flat_map(<[f64; 2]>::from).map(short);
    let end = if outcome.status == Status::Done { outcome.last() } else { outcome.closed };
    let times = [outcome.due, outcome.sent, outcome.first(), end].map(short);
    json!([
        times,
        [outcome.input_tokens(), outcome.cached_tokens().unwrap_or(0), outcome.output_tokens()],
        stalls.collect::<Vec<_>>(),
        outcome.status.fault(),
        outcome.status == Status::Unfinished,
    ])
}
