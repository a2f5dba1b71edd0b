//! A plan, as text and as data.

use std::fmt;

use everyarch_backend_api::{Bytes, DeviceInfo, Work};
use everyarch_engine::cost::{Link, Rates, Steps};
use serde::Serialize;

use super::Efficiencies;
use super::advice::{Advice, Gains};
use super::deployment::{Deployment, Speeds};
use super::prediction::Prediction;
use super::roofline::{collectives, link_floor};
use crate::setup::{FORMAT_VERSION, ModelSettings};
use crate::statistics::{figure, grouped};

/// The plan. Its `Display` is text, and its fields are described in `docs/reference/file-formats.md`.
#[derive(Debug, Serialize)]
pub struct Report {
    version: u32,
    everyarch: &'static str,
    model: String,
    gpu: String,
    dtype: String,
    #[serde(flatten)]
    model_settings: ModelSettings,
    link: Option<Link>,
    peaks: Rates,
    input_len: usize,
    output_len: usize,

    fits: bool,
    why_not: Option<String>,
    weight_bytes_per_rank: u64,
    active_weight_bytes_per_rank: Option<u64>,
    kv_bytes_per_token: u64,
    state_bytes_per_request: Option<u64>,
    sliding_window: Option<usize>,
    kv_tokens: usize,
    concurrent_requests: usize,
    max_model_len: Option<usize>,
    context_warning: Option<String>,

    ttft_floor_ms: Option<f64>,
    tpot_floor_ms: f64,
    latency_floor_ms: Option<f64>,
    collectives_per_step: usize,
    ttft_link_floor_ms: Option<f64>,
    throughput_ceiling: Option<f64>,

    efficiencies: Efficiencies,
    predicted: Option<Speeds>,
    /// The parts of `predicted`'s two times in which a device only waits for the link.
    predicted_communication_ms: Option<[f64; 2]>,
    prediction: Option<Prediction>,
    advice: Vec<Advice>,
}

impl Report {
    pub(super) fn new(
        deployment: &Deployment<'_>,
        device: &DeviceInfo,
        advice: Vec<Advice>,
        predicted: Option<Speeds>,
        prediction: Option<Prediction>,
    ) -> Self {
        let Deployment { scenario, sizing, floors, link, roofline, .. } = deployment;
        let (program, ranks) = (&sizing.programs[0], sizing.programs.len());
        let ((input, output), decode) = (deployment.lengths(), deployment.decode());
        let prefill = Steps::one(Work::sequence(0, input, 1, program.window()));
        let ttft_floor_ms = floors.prefill(input).map(|seconds| 1e3 * seconds);
        let tpot_floor_ms = 1e3 * floors.decode(1, input + output / 2);
        let state = deployment.kv_pool().state_blocks();
        let communication = roofline.as_ref().filter(|_| link.is_some());
        Self {
            version: FORMAT_VERSION,
            everyarch: env!("CARGO_PKG_VERSION"),
            model: scenario.checkpoint.name().into(),
            gpu: device.name.clone(),
            dtype: program.dtype().to_string(),
            model_settings: ModelSettings::new(
                sizing.quantization.clone(),
                deployment.options.kv_format,
                ranks,
                None,
            ),
            link: link.clone(),
            peaks: floors.rates,
            input_len: input,
            output_len: output,
            fits: deployment.limits().is_ok(),
            why_not: deployment.limits().err().map(|error| error.to_string()),
            weight_bytes_per_rank: sizing.footprint.weights.0,
            kv_bytes_per_token: deployment.kv_pool().token_bytes(sizing.footprint.block * ranks).0,
            active_weight_bytes_per_rank: (floors.cost.unchosen_experts() > 0.0)
                .then(|| floors.cost.totals(Steps::one(decode)).weight_bytes as u64),
            state_bytes_per_request: (state > 0).then(|| (sizing.footprint.block * ranks * state).0),
            sliding_window: program.window(),
            kv_tokens: deployment.kv_pool().tokens(),
            concurrent_requests: deployment.concurrent_requests(),
            max_model_len: sizing.limits.as_ref().ok().map(|limits| limits.context),
            context_warning: sizing.shortfall.clone(),
            ttft_floor_ms,
            tpot_floor_ms,
            latency_floor_ms: ttft_floor_ms.map(|first| first + (output - 1) as f64 * tpot_floor_ms),
            collectives_per_step: collectives(program),
            ttft_link_floor_ms: link
                .as_ref()
                .map(|link| 1e3 * link_floor(&floors.cost.totals(prefill), link)),
            throughput_ceiling: deployment
                .saturated()
                .map(|steps| steps.work.outputs as f64 / floors.steps(steps).total()),
            efficiencies: scenario.efficiencies,
            predicted,
            predicted_communication_ms: communication.map(|model| {
                let prefill = deployment.prefill().map(|work| model.communication(&work)).sum();
                [prefill, model.communication(&decode)].map(|seconds: f64| 1e3 * seconds)
            }),
            prediction,
            advice,
        }
    }

    fn write_memory(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(why) = &self.why_not {
            return writeln!(f, "It does not fit: {why}");
        }
        let each = if self.model_settings.tensor_parallel_size > 1 { " on each rank" } else { "" };
        writeln!(f, "It fits, with {} of weights{each}.", Bytes(self.weight_bytes_per_rank))?;
        if let Some(active) = self.active_weight_bytes_per_rank.map(Bytes) {
            writeln!(
                f,
                "One token reads {active} of them. Larger batches are assumed to use the experts evenly."
            )?;
        }
        writeln!(
            f,
            "The KV cache holds {} tokens of {} kB each: {} concurrent requests.",
            grouped(self.kv_tokens as f64),
            figure(self.kv_bytes_per_token as f64 / 1e3),
            grouped(self.concurrent_requests as f64)
        )?;
        if let Some(state) = self.state_bytes_per_request.map(Bytes) {
            writeln!(f, "Each running request also keeps {state} of recurrent state there.")?;
        }
        self.sliding_window.map_or(Ok(()), |window| {
            let window = grouped(window as f64);
            writeln!(f, "Sliding-window layers keep only a request's last {window} tokens, so a longer one takes less.")
        })
    }

    fn write_floors(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let speeds = self.predicted;
        let whole = speeds.map(|speeds| speeds.ttft_ms + (self.output_len - 1) as f64 * speeds.tpot_ms);
        writeln!(f, "\n{:40}{:>15}{:>12}", "", "hardware floor", "predicted")?;
        for (name, floor, predicted) in [
            ("time to first token, batch 1 (ms)", self.ttft_floor_ms, speeds.map(|speeds| speeds.ttft_ms)),
            (
                "time per output token, batch 1 (ms)",
                Some(self.tpot_floor_ms),
                speeds.map(|speeds| speeds.tpot_ms),
            ),
            ("end-to-end latency, batch 1 (ms)", self.latency_floor_ms, whole),
            (
                "output tokens/s with the KV cache full",
                self.throughput_ceiling,
                speeds.map(|speeds| speeds.output_throughput),
            ),
        ] {
            let [floor, predicted] = [floor, predicted].map(|value| value.map_or("-".into(), figure));
            writeln!(f, "{name:40}{floor:>15}{predicted:>12}")?;
        }
        writeln!(f, "A floor is the best that is possible at {} of each device.", self.peaks)?;
        if self.peaks.int8_speedup > 1.0 && self.model_settings.quantization.as_deref() == Some("w8a8") {
            writeln!(f, "W8A8 matmuls count at {:.0} times that rate.", self.peaks.int8_speedup)?;
        }
        if let (Some(floor), Some([first, later])) =
            (self.ttft_link_floor_ms, self.predicted_communication_ms)
        {
            let [floor, first, later] = [floor, first, later].map(figure);
            writeln!(
                f,
                "It leaves out {} collectives per step, which keep the link busy for at least {floor} ms of the prefill.\n\
                 The predictions count {first} ms of waiting for them in the prefill, and {later} ms in each decode step.",
                self.collectives_per_step
            )?;
        }
        Ok(())
    }

    fn write_advice(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let heading = match (self.fits, &self.prediction) {
            (false, _) => "What would make it fit, with predicted speeds",
            (true, None) => "What would help most, with predicted speed-ups",
            (true, Some(_)) => "What would help most, with predicted speed-ups under this load",
        };
        writeln!(f, "\n{heading}:")?;
        writeln!(
            f,
            "{:38}{:>10}{:>10}{:>13}{:>13}{:>13}",
            "", "KV tokens", "requests", "TTFT", "TPOT", "throughput"
        )?;
        for Advice { change, flags, kv_tokens, concurrent_requests, predicted, gains, .. } in &self.advice {
            let [first, later, all] = match (*gains, *predicted) {
                (Some(Gains { ttft, tpot, throughput }), _) => {
                    [ttft, tpot, throughput].map(|gain| format!("{gain:.2}x"))
                }
                (None, Some(Speeds { ttft_ms, tpot_ms, output_throughput })) => {
                    [(ttft_ms, " ms"), (tpot_ms, " ms"), (output_throughput, "/s")]
                        .map(|(value, unit)| figure(value) + unit)
                }
                (None, None) => ["-"; 3].map(String::from),
            };
            let [tokens, requests] = [kv_tokens, concurrent_requests].map(|&count| grouped(count as f64));
            writeln!(f, "{change:15}{flags:23}{tokens:>10}{requests:>10}{first:>13}{later:>13}{all:>13}")?;
        }
        Ok(())
    }

    fn write_assumptions(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Efficiencies {
            bandwidth,
            matrix,
            attention,
            link,
            microseconds_per_op,
            microseconds_per_collective,
        } = self.efficiencies;
        let [bandwidth, matrix, attention, link] =
            [bandwidth, matrix, attention, link].map(|share| (100.0 * share).round());
        let is_calibrated = self.prediction.as_ref().is_some_and(Prediction::is_calibrated);
        let basis =
            if is_calibrated { "They use steps timed here, but the speed-ups assume" } else { "They assume" };
        write!(
            f,
            "\nPredictions are not measurements. {basis} {bandwidth}% of peak memory bandwidth,\n\
             {matrix}% of peak FLOP/s in matmuls ({attention}% in attention) and {microseconds_per_op} us per launch"
        )?;
        if self.link.is_some() || self.advice.iter().any(|advice| advice.flags.starts_with("-tp")) {
            write!(
                f,
                ", with {link}% of the link's bandwidth and {microseconds_per_collective} us per collective"
            )?;
        }
        writeln!(f, ".\nOn a GPU, padding in tiles and the idle part of a last wave count as arithmetic.")
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { model, dtype, gpu, model_settings, .. } = self;
        write!(
            f,
            "{model} in {dtype}{}, on {} x {gpu}",
            model_settings.formats(),
            model_settings.tensor_parallel_size
        )?;
        if let Some(Link { name, gb_per_second, .. }) = &self.link {
            write!(f, " over {name} ({gb_per_second} GB/s each way)")?;
        }
        let [input, output] = [self.input_len, self.output_len].map(|count| grouped(count as f64));
        writeln!(f, "\nRequests of {input} tokens in and {output} out\n")?;
        self.write_memory(f)?;
        if let Some(warning) = &self.context_warning {
            writeln!(f, "Warning: {warning}.")?;
        }
        self.write_floors(f)?;
        if let Some(prediction) = &self.prediction {
            write!(f, "\n{prediction}")?;
        }
        if !self.advice.is_empty() {
            self.write_advice(f)?;
        }
        self.write_assumptions(f)
    }
}
