//! Each kernel of a model, timed by the device in decode and prefill steps and set against the
//! device's peak bandwidth and FLOP/s.

mod report;

use everyarch_backend_api::sampling::{Sampling, noise};
use everyarch_backend_api::{
    Backend, BlockId, BlockTables, Cache, Choice, Error, ErrorKind, Limits, Masks, Program, Result, Runner,
    Settings, Shard, SlotId, Step, StepResult, Weights,
};
use everyarch_engine::cost::Rates;

pub use self::report::Report;
use self::report::StepReport;
use crate::setup::{ModelSettings, Setup};

/// The share of free memory that the benchmark plans to take.
const MEMORY_SHARE: f64 = 0.95;

/// The steps to time.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Sizes {
    /// Sequences in each decode step.
    pub batch_sizes: Vec<usize>,
    /// Tokens that each decoding sequence has in the cache.
    pub kv_len: usize,
    /// Tokens in each prefill step, which has one sequence.
    pub prompt_lens: Vec<usize>,
    /// Timed runs of each step.
    pub num_iters: usize,
}

impl Sizes {
    /// Steps from bandwidth-bound to arithmetic-bound, within a model's context.
    pub fn usual(context: usize) -> Self {
        Self { batch_sizes: vec![1, 8, 32], kv_len: 512, prompt_lens: vec![128, 512, 2048], num_iters: 7 }
            .within(context)
    }

    /// A few short steps, which show that the benchmark runs.
    pub fn small(context: usize) -> Self {
        Self { batch_sizes: vec![1, 4], kv_len: 16, prompt_lens: vec![48], num_iters: 1 }.within(context)
    }

    fn within(mut self, context: usize) -> Self {
        self.kv_len = self.kv_len.min(context.saturating_sub(1));
        self.prompt_lens.iter_mut().for_each(|length| *length = context.min(*length));
        self.prompt_lens.dedup();
        self
    }

    fn longest(&self) -> usize {
        self.prompt_lens.iter().copied().fold(self.kv_len.saturating_add(1), usize::max)
    }

    /// Refuses steps that are empty, or longer than a model's context.
    pub fn check(&self, context: usize) -> Result<()> {
        let counts = [self.kv_len, self.num_iters];
        if self.batch_sizes.iter().chain(&self.prompt_lens).chain(&counts).any(|&n| n == 0) {
            return Err(Error::new(ErrorKind::Invalid, format!("{self:?} has an empty step"))
                .help("make each length and count at least 1"));
        }
        if self.longest() > context {
            let message = format!("a step reaches {} tokens, but the context is {context}", self.longest());
            return Err(Error::new(ErrorKind::Invalid, message)
                .help("lower --kv-len or --prompt-lens, or raise --max-model-len"));
        }
        Ok(())
    }

    /// Prefill steps reuse the blocks of the decode steps, which run first.
    fn limits(&self, caches: &[Cache]) -> Limits {
        let sequences = self.batch_sizes.iter().copied().max().unwrap_or(1);
        let tokens = self.prompt_lens.iter().copied().fold(sequences.max(self.kv_len.min(512)), usize::max);
        let blocks = |context| BlockTables::blocks(caches, context, tokens);
        let blocks = (sequences * blocks(self.kv_len + 1)).max(blocks(self.longest()));
        Limits { tokens, sequences, outputs: sequences, context: self.longest(), blocks }
    }
}

/// Drops the largest batches until the rest fit, and returns those dropped.
fn fit(
    backend: &dyn Backend,
    programs: &[Program],
    settings: Settings,
    model: &str,
    sizes: &mut Sizes,
) -> Result<Vec<usize>> {
    let free = backend.memory()?.free;
    let mut left_out = vec![];
    sizes.batch_sizes.sort_unstable();
    loop {
        let limits = sizes.limits(programs[0].caches());
        let mut needs = vec![];
        for program in programs {
            let footprint = backend.footprint(program, &limits, settings)?;
            needs.push((footprint.weights, footprint.scratch + footprint.block * limits.blocks));
        }
        let (weights, rest) =
            needs.into_iter().max_by_key(|&(weights, rest)| weights + rest).unwrap_or_default();
        if (weights + rest).0 as f64 <= free.0 as f64 * MEMORY_SHARE {
            return Ok(left_out);
        }
        if sizes.batch_sizes.len() <= 1 {
            let device = &backend.info().name;
            let message = format!(
                "{model} needs {weights} for its weights and {rest} to run, but {device} has {free} free"
            );
            let help =
                "use smaller steps, or a config with a lower num_hidden_layers: its kernels are the same";
            return Err(Error::new(ErrorKind::OutOfMemory, message).help(help));
        }
        left_out.extend(sizes.batch_sizes.pop());
    }
}

/// Runs `programs`, one for each of the backend's ranks, with random weights. They must sample. The report
/// has the first rank's ops.
pub fn run(
    backend: &dyn Backend,
    programs: &[Program],
    settings: Settings,
    model: &str,
    sizes: &Sizes,
) -> Result<Report> {
    let program =
        programs.first().ok_or_else(|| Error::new(ErrorKind::Invalid, "there is no program to time"))?;
    sizes.check(usize::MAX)?;
    let mut sizes = sizes.clone();
    let batches_left_out = fit(backend, programs, settings, model, &mut sizes)?;
    let rates = Rates::of(backend.info(), || backend.peaks_for(program))?;
    let limits = sizes.limits(program.caches());
    let shards: Vec<_> = programs.iter().map(|program| Shard { program, weights: Weights::Random }).collect();
    let mut runner = backend.prepare_shards(&shards, &limits, settings)?;

    let pool = || (0..limits.blocks as u32).map(BlockId);
    let tables = |context, pool: &mut _| BlockTables::new(program.caches(), context, limits.tokens, pool);
    let mut free = pool();
    let decoding: Vec<_> = (0..limits.sequences).map(|_| tables(sizes.kv_len + 1, &mut free)).collect();
    let prefilling = [tables(limits.context, &mut pool())];
    let long_rope = program.short_context().is_some_and(|short| limits.context > short);
    let vocabulary = program.vocabulary().unwrap_or(1) as u32;
    let push = |step: &mut Step, tables: &[BlockTables], sequence: usize, position: usize, count: usize| {
        let token = |at| noise([0, sequence as u32], at as u32) % vocabulary;
        let tokens: Vec<_> = (position..position + count).map(token).collect();
        let rows =
            step.push_sequence(SlotId(sequence as u32), position as u32, &tokens, tables[sequence].iter());
        step.sequences.iter_mut().for_each(|sequence| sequence.long_rope = long_rope);
        step.push_output(rows.end - 1, Choice::Draw(Sampling::GREEDY), None, &[]);
    };

    // Real keys and values: a card multiplies zeros on less power, and so at a higher clock.
    tracing::info!("filling the KV cache with {} sequences of {} tokens", limits.sequences, sizes.kv_len);
    for sequence in 0..limits.sequences {
        for position in (0..sizes.kv_len).step_by(limits.tokens) {
            let mut step = Step::default();
            push(&mut step, &decoding, sequence, position, limits.tokens.min(sizes.kv_len - position));
            runner.forward(&step)?;
            runner.sample(&Masks::default())?;
            runner.wait(&mut StepResult::default())?;
        }
    }

    let decodes = sizes.batch_sizes.iter().map(|&batch| ("decode", &decoding[..], batch, sizes.kv_len, 1));
    let prefills = sizes.prompt_lens.iter().map(|&length| ("prefill", &prefilling[..], 1, 0, length));
    let mut steps = vec![];
    for (kind, tables, sequences, position, count) in decodes.chain(prefills) {
        tracing::info!("timing a {kind} step of {} tokens", sequences * count);
        let mut step = Step::default();
        (0..sequences).for_each(|sequence| push(&mut step, tables, sequence, position, count));
        let (kernels, runs) = time(&mut runner, &step, sizes.num_iters)?;
        steps.push(StepReport::new(kind, program, &step, kernels, &runs, &rates));
    }
    let model_settings = ModelSettings::of(program, runner.collectives());
    let setup = Setup::new(model, backend.info(), program.dtype(), runner.form(), model_settings);
    Ok(Report { benchmark: "kernels", setup, rates, num_iters: sizes.num_iters, batches_left_out, steps })
}

/// The kernels that a step uses, and each op's seconds in each of `runs` runs after an untimed one.
fn time(runner: &mut Runner, step: &Step, runs: usize) -> Result<(Vec<String>, Vec<Vec<f64>>)> {
    let before = runner.kernels();
    runner.profile(step, &mut StepResult::default())?;
    let kernels = runner.kernels().into_iter().filter(|used| !before.contains(used)).map(|used| used.kernel);
    let run = |_| {
        Ok(runner.profile(step, &mut StepResult::default())?.iter().map(|time| time.as_secs_f64()).collect())
    };
    Ok((kernels.collect(), (0..runs).map(run).collect::<Result<_>>()?))
}
