//! Which sequences share each step, and the slots and blocks that they own.

use std::ops::Range;

use super::data::Random;
use crate::{BlockId, BlockTables, Limits, Program, SlotId, Step, TokenId};

/// For each step, its sequences as (number, new tokens).
pub(super) type Plan = Vec<Vec<(usize, usize)>>;

/// Steps in which one sequence brings each of `chunks` alone.
pub(super) fn alone(sequence: usize, chunks: impl IntoIterator<Item = usize>) -> Plan {
    chunks.into_iter().map(|tokens| vec![(sequence, tokens)]).collect()
}

/// A step in which each of `sequences` brings one token.
pub(super) fn decode(sequences: impl IntoIterator<Item = usize>) -> Vec<(usize, usize)> {
    sequences.into_iter().map(|sequence| (sequence, 1)).collect()
}

/// A sequence's part of a step.
pub(super) struct Part {
    pub(super) sequence: usize,
    pub(super) positions: Range<usize>,
}

/// A plan with the tightest limits that hold it. Slots and blocks are shuffled and all have an
/// owner, so a stray write harms somebody. A window reuses its blocks as soon as it may.
pub(super) struct Schedule {
    pub(super) steps: Vec<Vec<Part>>,
    pub(super) lengths: Vec<usize>,
    pub(super) limits: Limits,
    slots: Vec<u32>,
    tables: Vec<BlockTables>,
    short_context: Option<usize>,
}

impl Schedule {
    pub(super) fn new(plan: &Plan, program: &Program) -> Self {
        Self::shuffled(plan, program, 0)
    }

    /// Each `seed` gives the blocks other owners.
    pub(super) fn shuffled(plan: &Plan, program: &Program, seed: usize) -> Self {
        let sequences = plan.iter().flatten().map(|&(sequence, _)| sequence + 1).max().unwrap_or(1);
        let mut lengths = vec![0; sequences];
        let mut advance = |&(sequence, tokens): &(usize, usize)| {
            lengths[sequence] += tokens;
            Part { sequence, positions: lengths[sequence] - tokens..lengths[sequence] }
        };
        let steps = plan.iter().map(|parts| parts.iter().map(&mut advance).collect()).collect();

        let chunk =
            |sequence| plan.iter().flatten().filter(|part| part.0 == sequence).map(|part| part.1).max();
        let needs: Vec<_> = (0..sequences).map(|index| (lengths[index], chunk(index).unwrap_or(1))).collect();
        let caches = program.caches();
        let blocks = needs.iter().map(|&(length, chunk)| BlockTables::blocks(caches, length, chunk)).sum();
        let mut random = Random::new(sequences + seed, blocks);
        let mut pool = random.permutation(blocks).into_iter().map(BlockId);
        let tables =
            needs.iter().map(|&(length, chunk)| BlockTables::new(caches, length, chunk, &mut pool)).collect();
        let tokens = plan.iter().map(|parts| parts.iter().map(|part| part.1).sum()).max().unwrap_or(1);
        let context = lengths.iter().copied().max().unwrap_or(1);
        let limits = Limits { tokens, sequences, outputs: sequences, context, blocks };
        Self {
            steps,
            lengths,
            limits,
            slots: random.permutation(sequences),
            tables,
            short_context: program.short_context(),
        }
    }

    /// Gives every sequence the first one's first `count` blocks.
    pub(super) fn share_first_blocks(&mut self, count: usize) {
        let first = self.tables[0].clone();
        self.tables.iter_mut().for_each(|tables| tables.share_prefix(&first, count));
    }

    pub(super) fn slot(&self, sequence: usize) -> SlotId {
        SlotId(self.slots[sequence])
    }

    /// Whether a sequence turns by LongRoPE's long frequencies: if it must, and sequence 1 though it need not.
    pub(super) fn is_long(&self, sequence: usize) -> bool {
        self.short_context.is_some_and(|most| sequence == 1 || self.lengths[sequence] > most)
    }

    /// Appends `part` to a step, and returns its rows.
    pub(super) fn push(&self, step: &mut Step, part: &Part, tokens: &[TokenId]) -> Range<usize> {
        let position = part.positions.start as u32;
        let rows =
            step.push_sequence(self.slot(part.sequence), position, tokens, self.tables[part.sequence].iter());
        step.sequences.last_mut().expect("one was pushed").long_rope = self.is_long(part.sequence);
        rows
    }
}

/// Limits that hold [`one_sequence`] of up to `rows` tokens, each with an output.
pub(super) fn limits_for(rows: usize) -> Limits {
    Limits { tokens: rows, sequences: 1, outputs: rows, context: rows, blocks: 1 }
}

/// A step for programs with no cache, where only the tokens matter.
pub(super) fn one_sequence(tokens: &[TokenId]) -> Step {
    let mut step = Step::default();
    step.push_sequence(SlotId(0), 0, tokens, []);
    step
}
