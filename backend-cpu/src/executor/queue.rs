//! Copies of the steps in flight.
//!
//! The caller's thread is one of those that compute, so a step runs when it is waited for. Running
//! it in `forward` would hold back the tokens of the step before it.

use everyarch_backend_api::{
    BLOCK_TOKENS, Bias, BlockId, BlockTable, Bytes, Cache, Limits, MAX_BIASES, Masks, Output, Program,
    Restore, STEPS_IN_FLIGHT, Sequence, Step, TableSpan, TokenId,
};

use crate::memory::bytes_of;

pub(crate) struct Queue {
    steps: [Step; STEPS_IN_FLIGHT],
    masks: [Masks; STEPS_IN_FLIGHT],
    /// How many steps have been given their masks, and how many have been taken.
    masked: usize,
    taken: usize,
}

/// Room for a cache's table. Sequences that share blocks can need more, and then the copy grows once.
fn table_len(cache: Cache, limits: &Limits) -> usize {
    let entries = cache.kind.most_entries(limits.context, limits.tokens);
    limits.sequences.saturating_mul(entries).saturating_mul(cache.parts).min(limits.blocks)
}

/// Room for a step's biases and history, and for the words of its masks.
fn capacities(program: &Program, limits: &Limits) -> [usize; 3] {
    let history = table_len(Cache::FULL, limits).saturating_mul(BLOCK_TOKENS);
    let words = program.vocabulary().unwrap_or(0).div_ceil(32);
    [limits.sequences.saturating_mul(MAX_BIASES), history, limits.sequences.saturating_mul(words)]
}

impl Queue {
    pub(crate) fn size(program: &Program, limits: &Limits) -> Bytes {
        let [biases, history, words] = capacities(program, limits);
        let table =
            |&cache| bytes_of::<BlockId>(table_len(cache, limits)) + bytes_of::<TableSpan>(limits.sequences);
        let step = bytes_of::<TokenId>(limits.tokens)
            + bytes_of::<(Sequence, Restore, [usize; 2])>(limits.sequences)
            + program.caches().iter().map(table).sum()
            + bytes_of::<Output>(limits.outputs)
            + bytes_of::<Bias>(biases)
            + bytes_of::<TokenId>(history)
            + bytes_of::<u32>(words);
        step * STEPS_IN_FLIGHT
    }

    pub(crate) fn new(program: &Program, limits: &Limits) -> Self {
        let [biases, history, words] = capacities(program, limits);
        let table = |&cache: &Cache| BlockTable {
            blocks: Vec::with_capacity(table_len(cache, limits)),
            spans: Vec::with_capacity(limits.sequences),
            parts: cache.parts,
        };
        let steps = std::array::from_fn(|_| Step {
            tokens: Vec::with_capacity(limits.tokens),
            sequences: Vec::with_capacity(limits.sequences),
            tables: program.caches().iter().map(table).collect(),
            outputs: Vec::with_capacity(limits.outputs),
            biases: Vec::with_capacity(biases),
            restores: Vec::with_capacity(limits.sequences),
            history: Vec::with_capacity(history),
            hidden: false,
        });
        let masks = std::array::from_fn(|_| Masks {
            outputs: Vec::with_capacity(limits.sequences),
            words: Vec::with_capacity(words),
            held: Vec::with_capacity(limits.sequences),
        });
        Self { steps, masks, masked: 0, taken: 0 }
    }

    pub(crate) fn push(&mut self, step: &Step) {
        self.steps[self.masked % STEPS_IN_FLIGHT].copy_from(step);
    }

    /// Completes the step that was pushed last.
    pub(crate) fn mask(&mut self, masks: &Masks) {
        self.masks[self.masked % STEPS_IN_FLIGHT].copy_from(masks);
        self.masked += 1;
    }

    pub(crate) fn pop(&mut self) -> (&Step, &Masks) {
        let place = self.taken % STEPS_IN_FLIGHT;
        self.taken += 1;
        (&self.steps[place], &self.masks[place])
    }
}
