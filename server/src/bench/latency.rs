//! `everyarch bench latency`, with vLLM's flags.

use everyarch_bench::latency;
use everyarch_bench::workloads::Workload;
use everyarch_engine::Engine;

use super::{count, preset_model, print, tokens};
use crate::engine_args::EngineArgs;

#[derive(clap::Args)]
pub(super) struct Args {
    /// Tokens in each prompt [default: 32]
    #[arg(long, value_name = "TOKENS", value_parser = tokens())]
    input_len: Option<usize>,

    /// Output tokens of each request [default: 128]
    #[arg(long, value_name = "TOKENS", value_parser = tokens())]
    output_len: Option<usize>,

    /// Prompts that are submitted together [default: 8]
    #[arg(long, value_name = "COUNT", value_parser = count(1))]
    batch_size: Option<usize>,

    /// Sequences to generate for each prompt
    #[arg(long, value_name = "COUNT", default_value_t = 1, value_parser = count(1))]
    n: usize,

    /// Timed iterations
    #[arg(long, value_name = "COUNT", default_value_t = 30, value_parser = count(1))]
    num_iters: usize,

    /// Untimed iterations to run first
    #[arg(long, value_name = "COUNT", default_value_t = 3, value_parser = count(0))]
    num_iters_warmup: usize,

    /// A preset of model, -tp and lengths: l20, a100-pair, mi210, a100, 2080ti, 2080ti-27b, 2080ti-moe or mi210-27b
    #[arg(long, value_name = "NAME", value_parser = Workload::named)]
    workload: Option<&'static Workload>,

    /// Print one JSON object in place of the tables
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    engine: EngineArgs,
}

impl Args {
    /// Flags override a preset's values.
    fn workload(&self) -> latency::Workload {
        let load = self.workload.map(|preset| preset.load);
        let mut workload = latency::Workload::new(
            self.input_len.or(load.map(|load| load.input.mean() as usize)).unwrap_or(32),
            self.output_len.or(load.map(|load| load.output.mean() as usize)).unwrap_or(128),
            self.batch_size.or(load.and_then(|load| load.max_concurrency)).unwrap_or(8),
        );
        (workload.n, workload.num_iters, workload.num_iters_warmup) =
            (self.n, self.num_iters, self.num_iters_warmup);
        workload
    }
}

pub(super) fn run(args: &Args) -> anyhow::Result<()> {
    let workload = args.workload();
    let (checkpoint, ranks) = match args.workload.filter(|_| args.engine.named_model().is_none()) {
        Some(preset) => (preset_model(preset, &args.engine)?, preset.ranks),
        None => (args.engine.open_checkpoint()?, 1),
    };
    let ranks = args.engine.given_ranks().unwrap_or(ranks);
    let options = args.engine.options(&checkpoint);
    workload.check_model(&checkpoint, &options)?;
    checkpoint.config().check_ranks(ranks)?;
    let engine = Engine::start(args.engine.device.open_ranks(ranks)?.0, &checkpoint, &options)?;
    print(&latency::run(&engine, checkpoint.name(), &workload)?, args.json)
}
