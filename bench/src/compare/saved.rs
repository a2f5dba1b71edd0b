//! Reads a saved result of any benchmark into one shape.

use std::path::Path;

use everyarch_backend_api::{Error, ErrorKind, Result};
use serde::Deserialize;
use serde_json::{Map, Value};

use super::noise::Change;
use super::ops::{Line, Step};
use super::settings::{Settings, flatten};
use crate::setup::FORMAT_VERSION;
use crate::untrusted::{printable, read_text};

const SOURCES: &str =
    "give a file from bench serve --save-result, bench latency --json or bench kernels --json";
/// What must be the same for two results to be compared.
const LOAD: [&str; 9] = [
    "num_prompts",
    "request_rate",
    "burstiness",
    "max_concurrency",
    "dataset",
    "input_len",
    "output_len",
    "batch_size",
    "n",
];
/// What may explain a difference.
const SETTINGS: [&str; 21] = [
    "everyarch",
    "model",
    "model_id",
    "dtype",
    "device",
    "driver",
    "quantization",
    "kv_cache_dtype",
    "tensor_parallel_size",
    "collectives",
    "kernel_form",
    "kernels",
    "flags",
    "preemptions",
    "server",
    "url",
    "seed",
    "body",
    "metadata",
    "total_input_tokens",
    "total_output_tokens",
];

#[derive(Default)]
pub(super) struct Saved {
    pub(super) benchmark: &'static str,
    pub(super) load: Settings,
    pub(super) settings: Settings,
    pub(super) measures: Vec<Measure>,
    pub(super) steps: Vec<Step>,
    pub(super) failed: Option<u32>,
    pub(super) warnings: Vec<String>,
}

/// Milliseconds, measured several times.
pub(super) struct Measure {
    pub(super) name: String,
    /// Shown as so many a second.
    pub(super) is_rate: bool,
    times: Times,
}

enum Times {
    Repeats(Vec<f64>),
    /// One for each stretch of a load, unless no request of that stretch succeeded.
    Stretches(Vec<Option<f64>>),
}

impl Measure {
    fn new(name: &str, times: Times) -> Self {
        Self { name: name.into(), is_rate: false, times }
    }

    fn is_negative(&self) -> bool {
        match &self.times {
            Times::Repeats(times) => times.iter().any(|&time| time < 0.0),
            Times::Stretches(times) => times.iter().flatten().any(|&time| time < 0.0),
        }
    }

    pub(super) fn change_to(&self, new: &Self, risk: f64) -> Option<Change> {
        match (&self.times, &new.times) {
            (Times::Repeats(old), Times::Repeats(new)) => Change::of_repeats(old, new, risk),
            (Times::Stretches(old), Times::Stretches(new)) => {
                let pairs: Vec<_> = old.iter().zip(new).filter_map(|(old, new)| old.zip(*new)).collect();
                Change::of_pairs(&pairs, risk)
            }
            _ => None,
        }
    }
}

#[derive(Deserialize)]
struct Serve {
    failed: u32,
    unfinished: u32,
    stretches: Stretches,
    warnings: Vec<Warning>,
    profile: Option<Value>,
}

#[derive(Deserialize)]
struct Stretches {
    ms_per_output_token: Vec<Option<f64>>,
    ttft_ms: Vec<Option<f64>>,
    tpot_ms: Vec<Option<f64>>,
    longest_gap_ms: Vec<Option<f64>>,
    e2el_ms: Vec<Option<f64>>,
}

#[derive(Deserialize)]
struct Warning {
    message: String,
}

/// everyarch's reply to `/stop_profile`. A peer's is another shape, or nothing.
#[derive(Deserialize)]
struct Profile {
    steps: u32,
    ops: Vec<Line>,
}

#[derive(Deserialize)]
struct Latency {
    latencies_ms: Vec<f64>,
    ttfts_ms: Vec<f64>,
    tpots_ms: Vec<f64>,
    steps: Vec<Step>,
}

#[derive(Deserialize)]
struct Kernels {
    steps: Vec<Step>,
}

impl Saved {
    pub(super) fn read(path: &Path) -> Result<Self> {
        let refuse = |(why, help): (String, &str)| {
            Error::new(ErrorKind::Invalid, format!("{} {}", path.display(), printable(&why))).help(help)
        };
        let file = serde_json::from_str(&read_text(path)?);
        let file = file.map_err(|error| refuse((format!("is not one JSON value: {error}"), SOURCES)))?;
        let saved = Self::parse(&file).map_err(refuse)?;
        match saved.measures.iter().find(|measure| measure.is_negative()) {
            Some(Measure { name, .. }) => {
                Err(refuse((format!("is damaged: {name} is negative"), "run the benchmark again")))
            }
            None => Ok(saved),
        }
    }

    fn parse(file: &Value) -> std::result::Result<Self, (String, &'static str)> {
        match file["version"].as_u64() {
            Some(version) if version > FORMAT_VERSION.into() => {
                let why =
                    format!("has format version {version}, but this everyarch reads up to {FORMAT_VERSION}");
                return Err((why, "compare them with the newer everyarch"));
            }
            Some(1..) => {}
            _ => return Err(("has no format version, so everyarch did not write it".into(), SOURCES)),
        }
        let pick = |keys: &[&str]| {
            flatten(&keys.iter().map(|&key| (key.into(), file[key].clone())).collect::<Map<_, _>>())
        };
        let warnings = file["warning"].as_str().map(printable).into_iter().collect();
        let saved = Self { load: pick(&LOAD), settings: pick(&SETTINGS), warnings, ..Self::default() };
        match file["benchmark"].as_str().unwrap_or_default() {
            "serve" => saved.with_serve(fields(file)?),
            "latency" => Ok(saved.with_latency(fields(file)?)),
            "kernels" => Ok(saved.with_kernels(fields(file)?)),
            "" => Err(("does not say which benchmark wrote it".into(), "run the benchmark again")),
            other => Err((format!("is a result of {other:?}, which cannot be compared"), SOURCES)),
        }
    }

    fn with_serve(self, serve: Serve) -> std::result::Result<Self, (String, &'static str)> {
        if serve.unfinished > 0 {
            return Err(("is of a run that was stopped early".into(), "let the run finish"));
        }
        let Stretches { ms_per_output_token, ttft_ms, tpot_ms, longest_gap_ms, e2el_ms } = serve.stretches;
        let throughput = Measure::new("output tokens a second", Times::Stretches(ms_per_output_token));
        let latencies = [
            ("time to first token (ms)", ttft_ms),
            ("time per output token (ms)", tpot_ms),
            ("a request's longest gap (ms)", longest_gap_ms),
            ("end-to-end latency (ms)", e2el_ms),
        ];
        let measured = latencies.into_iter().filter(|(_, times)| times.iter().any(Option::is_some));
        let latencies = measured.map(|(name, times)| Measure::new(name, Times::Stretches(times)));
        let profile =
            serve.profile.and_then(|reply| Profile::deserialize(reply).ok()).filter(|p| p.steps > 0);
        Ok(Self {
            benchmark: "serve",
            measures: [Measure { is_rate: true, ..throughput }].into_iter().chain(latencies).collect(),
            steps: profile.map(|profile| Step::mean_of(profile.steps, profile.ops)).into_iter().collect(),
            failed: Some(serve.failed),
            warnings: serve.warnings.iter().map(|warning| printable(&warning.message)).collect(),
            ..self
        })
    }

    fn with_latency(self, latency: Latency) -> Self {
        let measures = [
            ("end-to-end latency (ms)", latency.latencies_ms),
            ("time to first token (ms)", latency.ttfts_ms),
            ("time per output token (ms)", latency.tpots_ms),
        ];
        let measured = measures.into_iter().filter(|(_, times)| !times.is_empty());
        let measures = measured.map(|(name, times)| Measure::new(name, Times::Repeats(times))).collect();
        Self { benchmark: "latency", measures, steps: latency.steps, ..self }
    }

    fn with_kernels(mut self, Kernels { steps }: Kernels) -> Self {
        let measure =
            |step: &Step| Measure::new(&format!("{} (ms)", step.name()), Times::Repeats(step.total_ms()));
        let choices =
            steps.iter().map(|step| (format!("kernels of {}", step.name()), step.kernels.clone().into()));
        self.settings.extend(flatten(&choices.collect()));
        Self { benchmark: "kernels", measures: steps.iter().map(measure).collect(), steps, ..self }
    }
}

fn fields<'a, T: Deserialize<'a>>(file: &'a Value) -> std::result::Result<T, (String, &'static str)> {
    serde_path_to_error::deserialize(file)
        .map_err(|error| (format!("is damaged: {error}"), "run the benchmark again"))
}
