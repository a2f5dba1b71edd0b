//! `everyarch plan`: its flags, and which device or card they mean.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{bail, ensure};
use everyarch_bench::plan::{self, Efficiencies, Hardware, Scenario};
use everyarch_bench::workloads::{Lengths, Load, Workload};
use everyarch_engine::Checkpoint;

use crate::bench::{count, preset_model, print, tokens};
use crate::devices::{DeviceChoice, describe};
use crate::engine_args::EngineArgs;
use crate::flags::values::share;

/// As `bench serve` sends.
const USUAL_PROMPTS: usize = 1000;

#[derive(clap::Args)]
#[command(next_help_heading = "Hardware")]
pub(crate) struct Args {
    /// a100-80g, a100-40g, h100, h200, a10, l4, l20, l40s, t4, 2080ti, 2080ti-22g, 3090, 4090, 5090, mi210,
    /// mi250 or cpu [default: this machine's device]
    #[arg(long, value_name = "NAME")]
    gpu: Option<String>,

    /// The interconnect, such as nvlink or pcie4 [default: the card's best]
    #[arg(long, value_name = "NAME")]
    link: Option<String>,

    /// A JSON file that describes more GPUs
    #[arg(long, value_name = "FILE")]
    cards: Option<PathBuf>,

    /// The fraction of peak memory bandwidth that kernels are assumed to reach [default: 0.8]
    #[arg(long, value_name = "SHARE", value_parser = share)]
    bandwidth_efficiency: Option<f64>,

    /// The fraction of peak FLOP/s that matmuls are assumed to reach [default: 0.65]
    #[arg(long, value_name = "SHARE", value_parser = share)]
    matrix_efficiency: Option<f64>,

    /// A preset of model, GPUs and load: l20, a100-pair, mi210, a100, 2080ti, 2080ti-27b, 2080ti-moe or mi210-27b
    #[arg(long, value_name = "NAME", value_parser = Workload::named, help_heading = "Load")]
    workload: Option<&'static Workload>,

    /// Tokens in each prompt [default: 1024]
    #[arg(long, alias = "random-input-len", value_name = "TOKENS", value_parser = tokens(), help_heading = "Load")]
    input_len: Option<usize>,

    /// Output tokens of each request [default: 128]
    #[arg(long, alias = "random-output-len", value_name = "TOKENS", value_parser = tokens(), help_heading = "Load")]
    output_len: Option<usize>,

    /// Predict a run of this many requests [default: 1000]
    #[arg(long, value_name = "COUNT", value_parser = count(1), help_heading = "Load")]
    num_prompts: Option<usize>,

    /// Predict Poisson arrivals at this many requests per second [default: inf, all at once]
    #[arg(long, value_name = "RATE", value_parser = rate, help_heading = "Load")]
    request_rate: Option<f64>,

    /// Predict a client that has at most this many requests in flight
    #[arg(long, value_name = "COUNT", value_parser = count(1), help_heading = "Load")]
    max_concurrency: Option<usize>,

    /// Print one JSON object in place of the text
    #[arg(long, help_heading = "Output")]
    json: bool,

    #[command(flatten)]
    engine: EngineArgs,
}

fn rate(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|&rate| rate >= 1e-6).ok_or("give requests a second, such as 4 or 0.5, or inf")
}

impl Args {
    /// Flags override a preset's values.
    fn load(&self) -> Load {
        let usual = Load::new(Lengths::fixed(1024), Lengths::fixed(128), USUAL_PROMPTS);
        let mut load = self.workload.map_or(usual, |workload| workload.load);
        load.input = self.input_len.map_or(load.input, Lengths::fixed);
        load.output = self.output_len.map_or(load.output, Lengths::fixed);
        load.num_prompts = self.num_prompts.unwrap_or(load.num_prompts);
        load.request_rate = self.request_rate.or(load.request_rate).filter(|rate| rate.is_finite());
        load.max_concurrency = self.max_concurrency.or(load.max_concurrency);
        load
    }

    fn predicts(&self) -> bool {
        let counts = self.num_prompts.or(self.max_concurrency);
        self.workload.is_some() || self.request_rate.is_some() || counts.is_some()
    }

    /// A preset's split goes with its cards.
    fn hardware(&self, checkpoint: &Checkpoint) -> anyhow::Result<Hardware> {
        let device = &self.engine.device;
        let is_named = *device != DeviceChoice::default();
        ensure!(
            !(is_named && self.gpu.is_some()),
            "--gpu names a GPU to plan for from its datasheet, and --device one in this machine\n  help: leave one of them out"
        );
        if let Some(cards) = self.cards.as_ref().filter(|cards| !cards.exists()) {
            bail!(
                "--cards {} is not a file\n  help: to choose a GPU by its name, use --gpu",
                cards.display()
            );
        }
        let is_cpu = self.gpu.as_ref().is_some_and(|name| name.parse() == Ok(DeviceChoice::CPU));
        let preset = self.workload.filter(|_| !is_named && !is_cpu);
        let ranks = self.engine.given_ranks().or(preset.map(|preset| preset.ranks)).unwrap_or(1);
        checkpoint.config().check_ranks(ranks)?;
        Ok(match self.gpu.as_ref().or(preset.map(|preset| &preset.card)) {
            _ if is_cpu => Hardware::Present(DeviceChoice::CPU.open_ranks(ranks)?.0),
            Some(name) => {
                Hardware::Datasheet { describe, card: plan::find_card(name, self.cards.as_deref())?, ranks }
            }
            None => Hardware::Present(device.open_ranks(ranks)?.0),
        })
    }
}

pub(crate) fn run(args: Args) -> anyhow::Result<ExitCode> {
    let checkpoint = match args.workload.filter(|_| args.engine.named_model().is_none()) {
        Some(preset) => preset_model(preset, &args.engine)?,
        None => args.engine.open_config()?,
    };
    let mut efficiencies = Efficiencies::default();
    efficiencies.bandwidth = args.bandwidth_efficiency.unwrap_or(efficiencies.bandwidth);
    efficiencies.matrix = args.matrix_efficiency.unwrap_or(efficiencies.matrix);
    let scenario = Scenario {
        checkpoint: &checkpoint,
        options: &args.engine.options(&checkpoint),
        link: args.link.as_deref(),
        load: args.load(),
        predicts: args.predicts(),
        efficiencies,
    };
    print(&plan::run(&scenario, args.hardware(&checkpoint)?)?, args.json)?;
    Ok(ExitCode::SUCCESS)
}
