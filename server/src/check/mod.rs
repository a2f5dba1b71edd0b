//! `everyarch check`: the conformance suite on the user's device.

mod report;

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Instant;

use anyhow::{Context, ensure};
use everyarch_backend_api::Settings;
use everyarch_backend_api::conformance::{self, Case};

use self::report::{Entry, Report};
use crate::devices::DeviceChoice;
use crate::flags::values::ranks;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// auto, cpu, cuda[:N], sm75[:N], rocm[:N] or wgpu[:N]; with -tp also a list, such as cuda:0,1
    #[arg(long, default_value_t)]
    device: DeviceChoice,

    /// Check the collectives and sharded models with this tensor parallel size, in place of one device's ops; also -tp
    #[arg(long, visible_aliases = ["tp", "tp-size"], value_name = "COUNT")]
    #[arg(default_value_t = 1, value_parser = ranks, allow_negative_numbers = true)]
    tensor_parallel_size: usize,

    /// How much to run
    #[arg(long, default_value = "full", ignore_case = true)]
    scale: Scale,

    /// Only cases whose name contains one of these comma-separated parts, such as linear/bf16
    #[arg(long, value_name = "PARTS")]
    filter: Option<String>,

    /// Print one JSON object in place of the summary
    #[arg(long)]
    json: bool,

    /// Also write a JUnit XML report
    #[arg(long, value_name = "FILE")]
    junit: Option<PathBuf>,
}

#[derive(Clone, Copy, clap::ValueEnum, serde::Serialize)]
#[serde(rename_all = "lowercase")]
enum Scale {
    /// Every op and kernel variant once
    Tiny,
    /// Also every variant with each epilogue, group size and head size
    Full,
    /// Also the layer shapes of real models
    Card,
}

pub(crate) fn run(args: Args) -> anyhow::Result<ExitCode> {
    let (backend, _) = args.device.open_ranks(args.tensor_parallel_size)?;
    let device = backend.info();
    let scale = match args.scale {
        Scale::Tiny => conformance::Scale::Tiny,
        Scale::Full => conformance::Scale::Full,
        Scale::Card => conformance::Scale::Card,
    };
    let all = conformance::cases_for(&*backend, scale);
    let cases: Vec<_> =
        all.iter().filter(|case| args.filter.as_ref().is_none_or(|f| case.matches(f))).collect();
    ensure!(
        !cases.is_empty(),
        "no case matches --filter {:?} at this scale\n  help: give part of a name, such as {}",
        args.filter.unwrap_or_default(),
        topics(&all).join(", "),
    );
    let save = |path: &Path, text: &str| {
        everyarch_atomic_file::write(path, text.as_bytes())
            .with_context(|| format!("cannot write the report to {path:?}"))
    };
    // Emptied first, so that a bad path costs no run and a crash leaves no earlier report behind.
    args.junit.iter().try_for_each(|path| save(path, ""))?;

    let mut progress = std::io::stderr();
    let _ = writeln!(progress, "checking {} ({}, {})", device.name, device.backend, device.detail);
    let mut report = Report { device, ranks: backend.ranks(), scale: args.scale, entries: vec![] };
    for (number, case) in (1..).zip(&cases) {
        let start = Instant::now();
        let outcome = case.run(&*backend, Settings::default());
        let _ = writeln!(progress, "[{number}/{}] {}: {outcome}", cases.len(), case.name());
        report.entries.push(Entry { name: case.name(), outcome, time: start.elapsed() });
    }

    if let Some(path) = &args.junit {
        save(path, &report.junit().to_string()?)?;
    }
    let text = if args.json { format!("{:#}", report.json()) } else { report.to_string() };
    writeln!(std::io::stdout(), "{text}")?;
    Ok(if report.passed() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// Each `topic/format` of the first format.
fn topics(cases: &[Case]) -> Vec<&str> {
    let mut topics: Vec<_> = cases.iter().filter_map(|case| Some(case.name().rsplit_once('/')?.0)).collect();
    topics.dedup();
    let format = topics.first().and_then(|topic| topic.split_once('/')).map(|parts| parts.1);
    topics.retain(|topic| topic.split_once('/').map(|parts| parts.1) == format);
    topics
}
