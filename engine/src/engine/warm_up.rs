//! The first steps. They page in code and weights, show that the device can run the model, and give
//! the cost model its first measurements.

use std::time::{Duration, Instant};

use everyarch_backend_api::sampling::Sampling;
use everyarch_backend_api::{
    BLOCK_TOKENS, BlockId, Cache, CacheKind, Choice, Limits, Masks, Result, Runner, SlotId, Step, StepResult,
};

use crate::{CostModel, KvPool, Work};

/// No further step starts after this long. A model that knows little is cautious, and learns in service.
const BUDGET: Duration = Duration::from_millis(600);
/// Prompts of these lengths are tried until one takes this many times a decode step, which shows the
/// price of a row once arithmetic is the limit.
const PROMPTS: [usize; 4] = [32, 128, 512, 2048];
const ARITHMETIC_BOUND: u32 = 2;
const LONG_CONTEXT: usize = 2048;

pub(super) fn warm_up(runner: &mut Runner, limits: &Limits) -> Result<CostModel> {
    let pool_tokens =
        KvPool::new(runner.program().caches(), limits.blocks).tokens() / BLOCK_TOKENS * BLOCK_TOKENS;
    let mut cost = CostModel::new(runner.program());
    let (work, cold) = time(runner, 0, 1)?;
    if cold > 2 * BUDGET {
        cost.observe(&work, cold);
        return Ok(cost);
    }
    let started = Instant::now();
    let mut measure = |context, tokens| {
        let (work, took) = time(runner, context, tokens)?;
        cost.observe(&work, took);
        Ok(took)
    };
    let decode = measure(0, 1)?;
    let most = limits.tokens.min(limits.context).min(pool_tokens);
    let mut longest = 0;
    for tokens in PROMPTS.map(|tokens| tokens.min(most)) {
        if tokens == longest || started.elapsed() > BUDGET {
            break;
        }
        longest = tokens;
        if measure(0, tokens)? > ARITHMETIC_BOUND * decode {
            break;
        }
    }
    if longest >= BLOCK_TOKENS && limits.context.min(pool_tokens) >= 4 * BLOCK_TOKENS {
        let context = (LONG_CONTEXT.min(limits.context) / BLOCK_TOKENS - 1) * BLOCK_TOKENS;
        // One token tells the reading of a context from the arithmetic on it.
        for tokens in [1, BLOCK_TOKENS] {
            if started.elapsed() < BUDGET {
                measure(context, tokens)?;
            }
        }
    }
    Ok(cost)
}

/// Runs `tokens` new ones after `context`. A context is the first entry over and over, so it must have
/// been written, and takes no more memory.
fn time(runner: &mut Runner, context: usize, tokens: usize) -> Result<(Work, Duration)> {
    let caches = runner.program().caches();
    let tables = tables(caches, context / BLOCK_TOKENS, tokens.div_ceil(BLOCK_TOKENS));
    let mut step = Step::default();
    step.push_sequence(
        SlotId(0),
        context as u32,
        &vec![0; tokens],
        caches.iter().copied().zip(tables.iter().map(Vec::as_slice)),
    );
    step.sequences[0].long_rope =
        runner.program().short_context().is_some_and(|short| context + tokens > short);
    step.push_output(tokens - 1, Choice::Draw(Sampling::GREEDY), None, &[]);
    let started = Instant::now();
    runner.forward(&step)?;
    runner.sample(&Masks::default())?;
    runner.wait(&mut StepResult::default())?;
    Ok((Work::of(&step, runner.program().window()), started.elapsed()))
}

/// For each cache, its first entry `old` times and then `new` that are written. They take the pool's lowest blocks.
fn tables(caches: &[Cache], old: usize, new: usize) -> Vec<Vec<BlockId>> {
    let (mut tables, mut pool) = (vec![Vec::new(); caches.len()], (0..).map(BlockId));
    for entry in 0..(old + new).max(2) {
        for (table, cache) in tables.iter_mut().zip(caches) {
            match entry > 0 && (entry < old || cache.kind == CacheKind::State) {
                true => table.extend_from_within(..cache.parts),
                false => table.extend(pool.by_ref().take(cache.parts)),
            }
        }
    }
    tables
}
