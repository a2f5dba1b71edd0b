//! One batch of random prompts through the engine, from submission to the last token.

mod ops;
mod report;

use everyarch_backend_api::{Error, ErrorKind, Result};
use everyarch_engine::cost::{Floors, Rates};
use everyarch_engine::{Checkpoint, Engine, EngineOptions, Hold};
use serde::Serialize;

use self::ops::Breakdown;
pub use self::report::Report;
use self::report::{Floor, Times};
use crate::batch::{Batcher, RequestShape};
use crate::setup::{ModelSettings, Setup};

/// The most prompt tokens in a batch, which is all held in memory at once.
const MAX_BATCH_TOKENS: usize = 1 << 27;
/// The most batches whose ops are timed, and the most steps of each.
const TRACED_BATCHES: usize = 5;
const TRACED_STEPS: usize = 4096;

/// What to run.
#[derive(Clone, Copy, Debug, Serialize)]
#[non_exhaustive]
pub struct Workload {
    /// Tokens in each prompt.
    pub input_len: usize,
    /// Tokens in each reply. End tokens do not stop it.
    pub output_len: usize,
    /// Prompts that are submitted together.
    pub batch_size: usize,
    /// Replies to each prompt.
    pub n: usize,
    /// Timed batches.
    pub num_iters: usize,
    /// Batches that run first, untimed.
    pub num_iters_warmup: usize,
}

impl Workload {
    /// One timed batch, after one to warm up.
    pub fn new(input_len: usize, output_len: usize, batch_size: usize) -> Self {
        Self { input_len, output_len, batch_size, n: 1, num_iters: 1, num_iters_warmup: 1 }
    }

    /// Refuses a workload that the model's context would cut short, since its times would look too good. The
    /// weights need not be loaded.
    pub fn check_model(&self, checkpoint: &Checkpoint, options: &EngineOptions) -> Result<()> {
        let own = checkpoint.config().context;
        self.check_with(options.max_model_len.unwrap_or(own), |total| {
            let flag = format!("use --max-model-len {total}");
            match total > own && !options.allow_long_max_model_len {
                true => {
                    format!("{flag} with VLLM_ALLOW_LONG_MAX_MODEL_LEN=1, as the model is made for {own}")
                }
                false => flag,
            }
        })
    }

    /// `widen` says how to get a context of some length.
    fn check_with(&self, context: usize, widen: impl Fn(usize) -> String) -> Result<()> {
        let &Self { input_len, output_len, batch_size, n, num_iters, .. } = self;
        let refuse = |message: String, help: String| Err(Error::new(ErrorKind::Invalid, message).help(help));
        let (total, replies) = (input_len.saturating_add(output_len), self.replies());
        if [input_len, output_len, batch_size, n, num_iters].contains(&0) {
            refuse(format!("{self:?} has nothing to time"), "make each length and count at least 1".into())
        } else if total > context {
            refuse(
                format!(
                    "{input_len} tokens in and {output_len} out make {total}, but the context is {context}"
                ),
                format!("lower --input-len or --output-len by {}, or {}", total - context, widen(total)),
            )
        } else if replies.saturating_mul(input_len.max(1 << 10)) > MAX_BATCH_TOKENS {
            refuse(
                format!("{replies} requests of {input_len} tokens are too many to hold at once"),
                "lower --batch-size, --n or --input-len".into(),
            )
        } else {
            Ok(())
        }
    }

    fn replies(&self) -> usize {
        self.batch_size.saturating_mul(self.n)
    }

    /// The mean context of a reply's later tokens.
    fn context(&self) -> usize {
        self.input_len + self.output_len / 2
    }
}

/// Runs the workload on an idle engine. It blocks, and must not be called from async code.
pub fn run(engine: &Engine, model: &str, workload: &Workload) -> Result<Report> {
    let &Workload { input_len, output_len, batch_size, n, num_iters, num_iters_warmup } = workload;
    let info = engine.info();
    workload.check_with(info.max_model_len, |total| match info.options.max_total_tokens {
        _ if info.max_model_len < info.kv_pool.longest_request() => format!("use --max-model-len {total}"),
        Some(cap) if cap < total => format!("use --max-total-tokens {total}"),
        _ => "make room for a larger KV cache, as --kv-cache-dtype int8 does".into(),
    })?;
    let batch = vec![RequestShape { input: input_len, output: output_len, copies: n }; batch_size];
    let mut batcher = Batcher::new(engine)?;

    tracing::info!("running {num_iters_warmup} batches to warm up, and timing {num_iters}");
    (0..num_iters_warmup).try_for_each(|_| batcher.run(&batch).map(drop))?;
    let before = engine.stats();
    let batches = (0..num_iters).map(|_| batcher.run(&batch)).collect::<Result<Vec<_>>>()?;
    let after = engine.stats();
    let was_held = |hold| after.steps_held_by(hold) > before.steps_held_by(hold);
    let holds = [
        (Hold::HostMemory, "the host's free memory"),
        (Hold::KvPool, "the KV pool"),
        (Hold::Sequences, "--max-num-seqs"),
    ];
    let held_by = holds.into_iter().find_map(|(hold, name)| was_held(hold).then_some(name));
    let times = Times::new(workload, &batches, held_by, after.preemptions - before.preemptions);

    // Timing each op slows a step, so these batches are apart from the others.
    let trace = |_| {
        let tracing = engine.trace(TRACED_STEPS);
        batcher.run(&batch).map(|_| tracing.finish())
    };
    let traces = (0..num_iters.min(TRACED_BATCHES)).map(trace).collect::<Result<Vec<_>>>()?;
    let steps = Breakdown::new(&engine.programs()[0], workload, &traces);
    let floors = Floors::new(engine.programs(), Rates::of(&info.device, || engine.peaks())?);
    let floor = Floor::new(&floors, workload);
    let setup = Setup::new(model, &info.device, info.dtype, info.form, ModelSettings::in_engine(info));
    let mut kernels: Vec<_> = engine.kernels()?.used.into_iter().map(|used| used.kernel).collect();
    kernels.sort();
    let (flags, workload) = (report::flags(info), *workload);
    Ok(Report { benchmark: "latency", setup, flags, kernels, workload, times, floor, steps })
}
