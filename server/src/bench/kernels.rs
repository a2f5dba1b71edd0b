//! `everyarch bench kernels`.

use anyhow::ensure;
use everyarch_backend_api::Settings;
use everyarch_bench::kernels;

use super::{count, print, tokens};
use crate::engine_args::EngineArgs;

#[derive(clap::Args)]
pub(super) struct Args {
    /// Sequences in each decode step [default: 1,8,32]
    #[arg(long, value_name = "COUNTS", value_delimiter = ',', value_parser = count(1))]
    batch_sizes: Option<Vec<usize>>,

    /// Context length of each decoding sequence [default: 512]
    #[arg(long, value_name = "TOKENS", value_parser = tokens())]
    kv_len: Option<usize>,

    /// Tokens in each prefill step [default: 128,512,2048]
    #[arg(long, value_name = "TOKENS", value_delimiter = ',', value_parser = count(1))]
    prompt_lens: Option<Vec<usize>>,

    /// Timed runs of each step [default: 7]
    #[arg(long, value_name = "COUNT", value_parser = count(1))]
    num_iters: Option<usize>,

    /// Default to a few short steps, to try the command out
    #[arg(long)]
    small: bool,

    /// Print one JSON object in place of the tables
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    engine: EngineArgs,
}

pub(super) fn run(args: Args) -> anyhow::Result<()> {
    let checkpoint = args.engine.open_checkpoint()?;
    let options = args.engine.options(&checkpoint);
    let caps = [options.max_num_seqs, options.max_total_tokens, options.max_batched_tokens];
    ensure!(
        caps.iter().all(Option::is_none),
        "bench kernels runs no scheduler, so --max-num-seqs, --max-total-tokens and --max-num-batched-tokens do not apply\n  \
         help: size its steps with --batch-sizes, --kv-len and --prompt-lens"
    );
    let context = options.max_model_len.unwrap_or(checkpoint.config().context);
    let mut sizes = if args.small { kernels::Sizes::small(context) } else { kernels::Sizes::usual(context) };
    sizes.batch_sizes = args.batch_sizes.unwrap_or(sizes.batch_sizes);
    sizes.kv_len = args.kv_len.unwrap_or(sizes.kv_len);
    sizes.prompt_lens = args.prompt_lens.unwrap_or(sizes.prompt_lens);
    sizes.num_iters = args.num_iters.unwrap_or(sizes.num_iters);
    sizes.check(context)?;

    let (backend, _) = args.engine.open_device(&checkpoint)?;
    let programs =
        checkpoint.programs(checkpoint.dtype(options.dtype, &*backend)?, backend.ranks(), &options)?;
    let mut settings = Settings::default();
    settings.custom_all_reduce = options.custom_all_reduce;
    print(&kernels::run(&*backend, &programs, settings, checkpoint.name(), &sizes)?, args.json)
}
