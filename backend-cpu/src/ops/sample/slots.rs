//! What outlives a step for each request: the counts behind its penalties, and logits that wait for a mask.

use everyarch_backend_api::sampling::Sampling;
use everyarch_backend_api::{Bytes, Limits, Program, Result, SlotId, Step, TokenId};

use crate::memory::{Region, bytes_of};
use crate::ops::State;

/// Each table has a row for each slot, whose pages are only committed where they are used.
pub(in crate::ops) struct Slots {
    vocabulary: usize,
    held: Region<f32>,
    /// By token: 0 if it has not been seen, and otherwise 1 more than its count in the output.
    marks: Region<u32>,
    /// The tokens that are marked, so that nothing has to scan the vocabulary.
    seen: Region<TokenId>,
    seen_len: Vec<usize>,
}

impl State for Slots {
    fn size(program: &Program, limits: &Limits) -> Bytes {
        (bytes_of::<(f32, u32, TokenId)>(program.vocabulary().unwrap_or(0)) + bytes_of::<usize>(1))
            * limits.sequences
    }

    fn new(program: &Program, limits: &Limits) -> Result<Self> {
        let (vocabulary, slots) = (program.vocabulary().unwrap_or(0), limits.sequences);
        let len = slots * vocabulary;
        Ok(Self {
            vocabulary,
            held: Region::new(len)?,
            marks: Region::new(len)?,
            seen: Region::new(len)?,
            seen_len: vec![0; slots],
        })
    }
}

impl Slots {
    pub(super) fn held(&mut self, slot: SlotId) -> &mut [f32] {
        &mut self.held[slot.0 as usize * self.vocabulary..][..self.vocabulary]
    }

    pub(super) fn restore(&mut self, step: &Step) {
        for restore in &step.restores {
            let slot = restore.slot.0 as usize;
            let row = slot * self.vocabulary;
            for &token in &self.seen[row..][..std::mem::take(&mut self.seen_len[slot])] {
                self.marks[row + token as usize] = 0;
            }
            for (tokens, count) in [(&restore.prompt, 0), (&restore.generated, 1)] {
                for &token in &step.history[tokens.clone()] {
                    self.mark(slot, token, count);
                }
            }
        }
    }

    pub(super) fn record(&mut self, slot: SlotId, token: Option<TokenId>, sampling: &Sampling) {
        if let Some(token) = token.filter(|_| sampling.has_penalties()) {
            self.mark(slot.0 as usize, token, 1);
        }
    }

    fn mark(&mut self, slot: usize, token: TokenId, count: u32) {
        let row = slot * self.vocabulary;
        let mark = &mut self.marks[row + token as usize];
        if *mark == 0 {
            self.seen[row + self.seen_len[slot]] = token;
            self.seen_len[slot] += 1;
        }
        *mark = (*mark).max(1) + count;
    }

    pub(super) fn penalise(&self, slot: SlotId, sampling: &Sampling, logits: &mut [f32]) {
        if !sampling.has_penalties() {
            return;
        }
        let row = slot.0 as usize * self.vocabulary;
        for &token in &self.seen[row..][..self.seen_len[slot.0 as usize]] {
            let (logit, count) = (&mut logits[token as usize], self.marks[row + token as usize] - 1);
            if *logit > 0.0 {
                *logit /= sampling.repetition_penalty;
            } else {
                *logit *= sampling.repetition_penalty;
            }
            if count > 0 {
                *logit -= count as f32 * sampling.frequency_penalty + sampling.presence_penalty;
            }
        }
    }
}
