//! `everyarch bench`: its commands, and what their flags share.

mod compare;
mod kernels;
mod latency;
mod serve;

use std::fmt::Display;
use std::io::Write;
use std::process::ExitCode;

use clap::builder::RangedU64ValueParser;
use everyarch_bench::workloads::Workload;
use everyarch_engine::Checkpoint;

use crate::engine_args::EngineArgs;

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(subcommand)]
    benchmark: Benchmark,
}

#[derive(clap::Subcommand)]
enum Benchmark {
    /// Benchmark any OpenAI-compatible server under load, like vllm bench serve
    Serve(Box<serve::Args>),
    /// Measure the latency of one batch, without HTTP, like vllm bench latency
    Latency(latency::Args),
    /// Time each kernel of a model, with dummy weights, against the device's peak bandwidth and FLOP/s
    Kernels(kernels::Args),
    /// Compare two saved results, and name the ops behind a regression
    Compare(compare::Args),
}

pub(crate) fn run(args: Args) -> anyhow::Result<ExitCode> {
    match args.benchmark {
        Benchmark::Serve(args) => serve::run(*args),
        Benchmark::Latency(args) => latency::run(&args).map(|()| ExitCode::SUCCESS),
        Benchmark::Kernels(args) => kernels::run(args).map(|()| ExitCode::SUCCESS),
        Benchmark::Compare(args) => compare::run(&args),
    }
}

pub(crate) fn tokens() -> RangedU64ValueParser<usize> {
    (1..=1 << 24).into()
}

pub(crate) fn count(least: u64) -> RangedU64ValueParser<usize> {
    (least..=1 << 16).into()
}

/// A preset's model with dummy weights, which needs no download.
pub(crate) fn preset_model(preset: &Workload, engine: &EngineArgs) -> anyhow::Result<Checkpoint> {
    Ok(Checkpoint::from_config(&preset.model, &preset.config, &engine.checkpoint_options())?)
}

pub(crate) fn print(report: &(impl Display + serde::Serialize), json: bool) -> anyhow::Result<()> {
    let text = if json { serde_json::to_string_pretty(report)? } else { report.to_string() };
    Ok(writeln!(std::io::stdout(), "{}", text.trim_end())?)
}
