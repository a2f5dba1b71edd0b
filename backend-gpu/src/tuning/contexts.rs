//! Finds how finely one sequence's context is best split over the card.

use everyarch_backend_api::{BLOCK_TOKENS, BlockId, KvFormat, Op, Result, SlotId, Step};

use super::{Season, Track, challengers};
use crate::attention_plan::LEAST_PART_KEYS;
use crate::resources::Staging;
use crate::storage::block_bytes;
use crate::upload::{Extent, Layout};

/// The fewest keys in a part.
const CANDIDATES: [usize; 4] =
    [LEAST_PART_KEYS, 2 * LEAST_PART_KEYS, 4 * LEAST_PART_KEYS, 8 * LEAST_PART_KEYS];
/// Far longer contexts give every block more keys than any candidate.
const CONTEXT: usize = 1024;
/// Repeated, it is a small number in every format of the cache.
const FILLER: u8 = 0x2c;

pub(super) fn tune(track: &mut Track<'_>, season: &mut Season) -> Result<()> {
    let (program, limits) = (track.program, track.limits);
    let context = CONTEXT.min(limits.context).min(limits.blocks * BLOCK_TOKENS);
    for (index, group) in program.kv_groups().iter().enumerate() {
        if context < 2 * LEAST_PART_KEYS
            || track.plans.attention[index].as_ref().is_none_or(|planner| planner.invariant)
        {
            continue;
        }
        let format = if group.format == KvFormat::Int8 { "int8".into() } else { program.dtype().to_string() };
        let keys = context.min(group.window.unwrap_or(context));
        let key =
            format!("attention {}q{}kv{} {format} {keys} keys", group.heads, group.kv_heads, group.key_size);
        let winner = season.winner(key, &CANDIDATES, || contest(track, index, context))?;
        adopt(track, index, winner.unwrap_or(CANDIDATES[0]));
    }
    Ok(())
}

fn adopt(track: &mut Track<'_>, index: usize, part_keys: usize) {
    if let Some(planner) = &mut track.plans.attention[index] {
        planner.least_part_keys = part_keys;
    }
}

/// Times one decode step of every layer of a group.
fn contest(track: &mut Track<'_>, index: usize, context: usize) -> Result<usize> {
    let (program, storage, limits) = (track.program, track.storage, track.limits);
    let blocks = context.div_ceil(BLOCK_TOKENS);
    for half in storage.cache[index].iter().flatten() {
        half.fill(0, FILLER, blocks * block_bytes(&program.kv_groups()[index]))?;
    }
    let mut ops = vec![];
    for &op in program.ops() {
        if let Op::Attention(everyarch_backend_api::ops::Attention { queries, kv, .. }) = op
            && kv.group.index() == index
        {
            track.randomise(queries, 1)?;
            ops.push(op);
        }
    }
    let mut step = Step::default();
    step.push_sequence(
        SlotId(0),
        context as u32 - 1,
        &[0],
        [(program.caches()[0], &Vec::from_iter((0..blocks as u32).map(BlockId))[..])],
    );
    let mut staging = Staging::new(&track.queue.stream, Layout::most_bytes(limits, &track.plans.attention));
    let ranked = challengers(&CANDIDATES, |part_keys| {
        adopt(track, index, part_keys);
        track.layout.arrange(Extent::of(&step), &track.plans.attention);
        let length = track.layout.pack(&step, &track.plans.attention, limits.blocks as u32, staging.bytes());
        storage.scratch.step.write(&staging.bytes()[..length])?;
        track.time(|launcher| launcher.run(&ops))
    })?;
    Ok(ranked.first().copied().unwrap_or(CANDIDATES[0]))
}
