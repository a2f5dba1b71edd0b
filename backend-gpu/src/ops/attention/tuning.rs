//! Finds how finely one sequence's context is best split over the card, and which launch merges it.

use std::fmt;

use everyarch_backend_api::ops::Attention;
use everyarch_backend_api::{BLOCK_TOKENS, BlockId, BlockTables, KvFormat, Op, Result, SlotId, Step};

use super::planner::LEAST_PART_KEYS;
use super::{Group, Groups, Merge};
use crate::device::Staging;
use crate::kv_cache::KvCache;
use crate::tuning::{Session, Trial, agree, challengers};
use crate::upload::Extent;

/// The fewest keys in a part.
const PART_KEYS: [usize; 4] =
    [LEAST_PART_KEYS, 2 * LEAST_PART_KEYS, 4 * LEAST_PART_KEYS, 8 * LEAST_PART_KEYS];
/// Far longer contexts give every block more keys than any candidate.
const CONTEXT: usize = 1024;
/// Repeated, it is a small number in every format of the cache.
const FILLER: u8 = 0x2c;

#[derive(Clone, Copy)]
struct Choice {
    part_keys: usize,
    merge: Merge,
}

impl fmt::Display for Choice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.merge {
            Merge::Fused => write!(f, "{}", self.part_keys),
            Merge::Separate => write!(f, "{} {}", self.part_keys, self.merge),
        }
    }
}

/// The default comes first.
fn candidates(group: &Group, forced: Option<Merge>) -> Vec<Choice> {
    // A long context of a wide head has hundreds of parts: too many for one level, and more than are timed.
    let is_wide = group.separate.is_none_or(|kernels| kernels.decode.threads() > group.plain.threads());
    let is_allowed =
        |&merge: &Merge| forced.map_or(merge == Merge::Fused || !is_wide, |forced| merge == forced);
    let choices = |merge| PART_KEYS.map(|part_keys| Choice { part_keys, merge });
    Merge::ALL.into_iter().filter(is_allowed).flat_map(choices).collect()
}

pub(super) fn tune(trial: &mut Trial<'_>, session: &mut Session) -> Result<()> {
    let (program, limits) = (trial.program, trial.target.limits);
    let context = CONTEXT.min(limits.context).min(limits.blocks * BLOCK_TOKENS);
    for (index, group) in program.kv_groups().iter().enumerate() {
        if context < 2 * LEAST_PART_KEYS
            || trial.states.get::<Groups>().all[index]
                .planner
                .as_ref()
                .is_none_or(|planner| planner.invariant)
        {
            continue;
        }
        let format = if group.format == KvFormat::Int8 { "int8".into() } else { program.dtype().to_string() };
        let keys = context.min(group.window.unwrap_or(context));
        let (heads, forced) =
            (format!("{}q{}kv", group.heads, group.kv_heads), trial.target.tuner.forced_merge);
        // What won among a forced merge's candidates must not serve a start that is free to choose.
        let only = forced.map_or(String::new(), |merge| format!(" {merge}"));
        let key = format!("attention {heads}{} {format} {keys} keys{only}", group.key_size);
        let candidates = candidates(&trial.states.get::<Groups>().all[index], forced);
        let winner = session.winner(key, &candidates, || contest(trial, index, context, &candidates))?;
        adopt(trial, index, winner.unwrap_or(candidates[0]));
    }
    Ok(())
}

fn adopt(trial: &mut Trial<'_>, index: usize, choice: Choice) {
    if let Some(planner) = &mut trial.states.get_mut::<Groups>().all[index].planner {
        (planner.least_part_keys, planner.merge) = (choice.part_keys, choice.merge);
    }
}

/// Times one decode step of every layer of a group.
fn contest(trial: &mut Trial<'_>, index: usize, context: usize, candidates: &[Choice]) -> Result<Choice> {
    let (program, lowered) = (trial.program, trial.ops);
    // In a small pool some blocks serve twice, which does no harm since they are only read.
    let blocks = BlockTables::blocks(program.caches(), context, 1).min(trial.target.limits.blocks);
    let tables = BlockTables::new(program.caches(), context, 1, &mut (0..blocks as u32).map(BlockId).cycle());
    trial.states.get::<KvCache>().fill(blocks, FILLER)?;
    let mut ops = vec![];
    for (&op, lowered) in program.ops().iter().zip(lowered) {
        if let Op::Attention(Attention { queries, kv, out, .. }) = op
            && kv.group.index() == index
        {
            trial.randomise(queries, 1)?;
            ops.push((lowered, queries, out));
        }
    }
    let mut step = Step::default();
    step.push_sequence(SlotId(0), context as u32 - 1, &[0], tables.iter());
    let mut staging = Staging::new(&trial.queue.stream, trial.upload.most_bytes);
    let (first, queries, out) = ops[0];
    let mut prepare = |trial: &mut Trial<'_>, choice| {
        adopt(trial, index, choice);
        // SAFETY: timing and reading a result both wait for the stream.
        unsafe { trial.upload.send(&step, Extent::of(&step), trial.states, staging.bytes()) }
    };
    let ranked = challengers(candidates, |choice| {
        prepare(trial, choice)?;
        trial.time((queries, 1), &ops, |launcher, op| launcher.run_alone(op.0))
    })?;
    let mut result_of = |choice| {
        prepare(trial, choice)?;
        trial.randomise(queries, 1)?;
        trial.result_of(out, 1, |launcher| launcher.run_alone(first))
    };
    // Only the default has passed the self-test.
    for choice in ranked {
        if agree(&result_of(choice)?, &result_of(candidates[0])?, [program.dtype(); 2], false) {
            return Ok(choice);
        }
        tracing::warn!(
            "attention will not run as \"{choice}\": it disagrees with the default\n  \
             help: report this with the card and driver version; results are not affected"
        );
    }
    Ok(candidates[0])
}
