//! Finds how finely one sequence's context is best split over the card.

use everyarch_backend_api::ops::Attention;
use everyarch_backend_api::{BLOCK_TOKENS, BlockId, BlockTables, KvFormat, Op, Result, SlotId, Step};

use super::Groups;
use super::planner::LEAST_PART_KEYS;
use crate::device::Staging;
use crate::kv_cache::KvCache;
use crate::tuning::{Session, Trial, challengers};
use crate::upload::Extent;

/// The fewest keys in a part.
const CANDIDATES: [usize; 4] =
    [LEAST_PART_KEYS, 2 * LEAST_PART_KEYS, 4 * LEAST_PART_KEYS, 8 * LEAST_PART_KEYS];
/// Far longer contexts give every block more keys than any candidate.
const CONTEXT: usize = 1024;
/// Repeated, it is a small number in every format of the cache.
const FILLER: u8 = 0x2c;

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
        let key =
            format!("attention {}q{}kv{} {format} {keys} keys", group.heads, group.kv_heads, group.key_size);
        let winner = session.winner(key, &CANDIDATES, || contest(trial, index, context))?;
        adopt(trial, index, winner.unwrap_or(CANDIDATES[0]));
    }
    Ok(())
}

fn adopt(trial: &mut Trial<'_>, index: usize, part_keys: usize) {
    if let Some(planner) = &mut trial.states.get_mut::<Groups>().all[index].planner {
        planner.least_part_keys = part_keys;
    }
}

/// Times one decode step of every layer of a group.
fn contest(trial: &mut Trial<'_>, index: usize, context: usize) -> Result<usize> {
    let (program, lowered) = (trial.program, trial.ops);
    // In a small pool some blocks serve twice, which does no harm since they are only read.
    let blocks = BlockTables::blocks(program.caches(), context, 1).min(trial.target.limits.blocks);
    let tables = BlockTables::new(program.caches(), context, 1, &mut (0..blocks as u32).map(BlockId).cycle());
    trial.states.get::<KvCache>().fill(blocks, FILLER)?;
    let mut ops = vec![];
    for (&op, lowered) in program.ops().iter().zip(lowered) {
        if let Op::Attention(Attention { queries, kv, .. }) = op
            && kv.group.index() == index
        {
            trial.randomise(queries, 1)?;
            ops.push(lowered);
        }
    }
    let mut step = Step::default();
    step.push_sequence(SlotId(0), context as u32 - 1, &[0], tables.iter());
    let mut staging = Staging::new(&trial.queue.stream, trial.upload.most_bytes);
    let ranked = challengers(&CANDIDATES, |part_keys| {
        adopt(trial, index, part_keys);
        // SAFETY: timing waits for the stream.
        unsafe { trial.upload.send(&step, Extent::of(&step), trial.states, staging.bytes()) }?;
        trial.time(|launcher| ops.iter().try_for_each(|op| launcher.run_alone(op)))
    })?;
    Ok(ranked.first().copied().unwrap_or(CANDIDATES[0]))
}
