//! A result as JSON: vLLM's fields, and what `bench compare` needs.

use serde_json::{Map, Value, json};

use super::metrics::Latency;
use super::prompts::{Dataset, DatasetFile};
use super::report::Report;
use super::request::{Outcome, Status};
use super::secrets::Secrets;
use super::warnings;
use crate::setup::FORMAT_VERSION;
use crate::statistics::Samples;

/// Requests that run together are slowed together, so noise is judged between stretches of a run.
const STRETCHES: usize = 10;

impl Report {
    /// vLLM's name for the file.
    pub fn file_name(&self, label: &str) -> String {
        let load = &self.options.load;
        let rate = load.request_rate.unwrap_or(f64::INFINITY);
        let concurrency = load.max_concurrency.map_or(String::new(), |most| format!("-concurrency{most}"));
        let model = self.model.trim_end_matches('/').rsplit('/').next().unwrap_or_default();
        let model: String = model.chars().take(64).collect();
        let name = format!("{label}-{rate:?}qps{concurrency}-{model}-{}.json", self.stamp());
        name.replace(|c: char| !c.is_ascii_alphanumeric() && !"-._".contains(c), "_")
    }

    /// What must stay out of any notes that are saved with the result.
    pub fn secrets(&self) -> Secrets {
        Secrets::of(&self.options)
    }

    fn stamp(&self) -> String {
        self.date.strftime("%Y%m%d-%H%M%S").to_string()
    }

    /// The fields that `docs/reference/file-formats.md` describes, with each request's own if `detailed`.
    pub fn to_json(&self, detailed: bool) -> Map<String, Value> {
        let (metrics, load) = (&self.metrics, &self.options.load);
        let or_inf = |value: Option<f64>| value.filter(|v| v.is_finite()).map_or(json!("inf"), Value::from);
        let mut fields = object(json!({
            "version": FORMAT_VERSION,
            "benchmark": "serve",
            "everyarch": env!("CARGO_PKG_VERSION"),
            "date": self.stamp(),
            "model_id": self.model,
            "url": self.options.target.shown(),
            "num_prompts": self.traffic.planned,
            "request_rate": or_inf(load.request_rate),
            "burstiness": or_inf(load.burstiness.or(Some(1.0))),
            "max_concurrency": load.max_concurrency,
            "dataset": self.dataset(),
            "seed": self.options.seed,
            "body": self.secrets().public_body(&self.options.body),
            "server": self.server.settings,
        }));
        fields.extend(object(json!({
            "duration": self.traffic.duration,
            "completed": metrics.completed,
            "failed": metrics.failed,
            "unfinished": self.traffic.unfinished(),
            "total_input_tokens": metrics.input_tokens,
            "total_output_tokens": metrics.output_tokens,
            "request_throughput": self.per_second(metrics.completed),
            "request_goodput": metrics.good.map(|good| self.per_second(good)),
            "output_throughput": self.per_second(metrics.output_tokens),
            "total_token_throughput": self.per_second(metrics.input_tokens + metrics.output_tokens),
            "max_output_tokens_per_s": metrics.peak_output_rate,
            "max_concurrent_requests": metrics.peak_requests,
        })));
        for latency in Latency::ALL {
            let (samples, key) = (metrics.samples(latency), latency.key());
            let mut put = |name: &str, figure: &dyn Fn(&Samples) -> f64| {
                fields.insert(format!("{name}_{key}_ms"), samples.map(figure).into());
            };
            put("mean", &Samples::mean);
            put("median", &Samples::median);
            put("std", &Samples::deviation);
            self.options
                .percentiles
                .iter()
                .for_each(|&p| put(&format!("p{p}"), &|samples| samples.percentile(p)));
        }
        fields.extend(object(json!({
            "cached_share": self.cached_share(),
            "floors": self.server.floors(&self.traffic),
            "limit": self.server.limit,
            "failures": warnings::failures(&self.traffic),
            "warnings": warnings::warnings(self),
            "profile": self.server.profile,
            "stretches": self.stretches(),
        })));
        if detailed {
            fields.extend(self.details());
        }
        fields
    }

    fn dataset(&self) -> Value {
        let load = &self.options.load;
        let of_file = |name: &str, file: &DatasetFile| {
            let file_name = file.path.file_name().map(|name| name.to_string_lossy());
            json!({"name": name, "file": file_name, "output_len": file.output_len})
        };
        match &self.options.dataset {
            Dataset::ShareGpt(file) => of_file("sharegpt", file),
            Dataset::Custom { file, .. } => of_file("custom", file),
            Dataset::Random { prefix_len } => json!({
                "name": "random",
                "mean_input_len": load.input.mean(),
                "max_input_len": load.input.max(),
                "mean_output_len": load.output.mean(),
                "max_output_len": load.output.max(),
                "prefix_len": prefix_len,
            }),
        }
    }

    /// Means over equal parts of the requests, in order; and the pace of equal parts of the output.
    fn stretches(&self) -> Value {
        let (outcomes, count) = (&self.traffic.outcomes, STRETCHES.min(self.traffic.outcomes.len()));
        let means = |latency: Latency| -> Vec<_> {
            let mean = |part: usize| {
                let requests = &outcomes[part * outcomes.len() / count..(part + 1) * outcomes.len() / count];
                let done = requests.iter().filter(|outcome| outcome.status == Status::Done);
                Samples::of(done.filter_map(|done| latency.of(done))).map(|samples| samples.mean())
            };
            (0..count).map(mean).collect()
        };
        let chunks = Samples::of(self.traffic.done().flat_map(|done| done.chunks.iter().copied()));
        let paces = chunks.map_or(vec![], |chunks| {
            let boundary = |part: usize| match part {
                0 => 0.0,
                _ if part == count => self.traffic.duration,
                _ => chunks.percentile(100.0 * part as f64 / count as f64),
            };
            let tokens = self.metrics.output_tokens as f64 / count as f64;
            (0..count).map(|part| 1e3 * (boundary(part + 1) - boundary(part)) / tokens).collect()
        });
        json!({
            "ms_per_output_token": paces,
            "ttft_ms": means(Latency::Ttft),
            "tpot_ms": means(Latency::Tpot),
            "longest_gap_ms": means(Latency::Itl),
            "e2el_ms": means(Latency::E2el),
        })
    }

    fn details(&self) -> Map<String, Value> {
        let each = |field: fn(&Outcome) -> Value| self.traffic.outcomes.iter().map(field).collect::<Value>();
        object(json!({
            "input_lens": each(|outcome| outcome.input_tokens().into()),
            "output_lens": each(|outcome| (outcome.output_tokens() * usize::from(outcome.status == Status::Done)).into()),
            "start_times": each(|outcome| outcome.sent.into()),
            "queue_times": each(|outcome| (outcome.sent - outcome.due).into()),
            "ttfts": each(|outcome| outcome.chunks.first().map_or(0.0, |first| first - outcome.sent).into()),
            "itls": each(|outcome| outcome.gaps().map(|(_, gap)| gap).collect()),
            "generated_texts": each(|outcome| outcome.text.as_str().into()),
            "errors": each(|outcome| outcome.status.fault().into()),
        }))
    }
}

fn object(value: Value) -> Map<String, Value> {
    if let Value::Object(fields) = value { fields } else { Map::new() }
}
