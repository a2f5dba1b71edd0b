//! Finds the length from which a sequence is faster in chunks than a token at a time.

use everyarch_backend_api::{BlockId, BlockTables, Op, Result, SlotId, Step};

use super::{LEAST_CHUNKED, Layers};
use crate::device::Staging;
use crate::tuning::{Session, Trial, challengers};
use crate::upload::Extent;

/// The last is not timed: by then chunks have a small part of the work on any card.
const CANDIDATES: [u32; 4] = [LEAST_CHUNKED, 2 * LEAST_CHUNKED, 3 * LEAST_CHUNKED, 4 * LEAST_CHUNKED];

pub(super) fn tune(trial: &mut Trial<'_>, session: &mut Session) -> Result<()> {
    let (group, limits) = (trial.states.get::<Layers>().group, trial.target.limits);
    let fitting = CANDIDATES.partition_point(|&tokens| tokens as usize <= limits.tokens.min(limits.context));
    let candidates = &CANDIDATES[..fitting.max(1)];
    let key = format!("delta rule {}k{}v {}", group.key_heads, group.value_heads, trial.program.dtype());
    let winner = session.winner(key, candidates, || contest(trial, candidates))?;
    adopt(trial, winner.unwrap_or(LEAST_CHUNKED));
    Ok(())
}

fn adopt(trial: &mut Trial<'_>, least_tokens: u32) {
    if let Some(chunked) = &mut trial.states.get_mut::<Layers>().chunked {
        chunked.least_tokens = least_tokens;
    }
}

/// Times one prompt of each length through every layer in both forms, until the recurrent one no longer wins.
fn contest(trial: &mut Trial<'_>, candidates: &[u32]) -> Result<u32> {
    let (program, lowered, longest) = (trial.program, trial.ops, candidates[candidates.len() - 1]);
    // In a small pool some blocks serve twice, which does no harm since they are only written.
    let mut pool = (0..trial.target.limits.blocks as u32).map(BlockId).cycle();
    let tables = BlockTables::new(program.caches(), longest as usize, longest as usize, &mut pool);
    let mut ops = vec![];
    for (&op, lowered) in program.ops().iter().zip(lowered) {
        if let Op::DeltaRule(op) = op {
            [op.input, op.gates]
                .into_iter()
                .try_for_each(|value| trial.randomise(value, longest as usize))?;
            ops.push((op.input, lowered));
        }
    }
    let mut staging = Staging::new(&trial.queue.stream, trial.upload.most_bytes);
    for &tokens in &candidates[..candidates.len() - 1] {
        let mut step = Step::default();
        step.push_sequence(SlotId(0), 0, &vec![0; tokens as usize], tables.iter());
        let faster = challengers(&[tokens, u32::MAX], |least_tokens| {
            adopt(trial, least_tokens);
            // SAFETY: timing waits for the stream.
            unsafe { trial.upload.send(&step, Extent::of(&step), trial.states, staging.bytes()) }?;
            trial.time((ops[0].0, tokens as usize), &ops, |launcher, op| launcher.run_alone(op.1))
        })?;
        if faster.is_empty() {
            return Ok(tokens);
        }
    }
    Ok(longest)
}
