//! A request that holds a slot and blocks, and its part in each step.

use everyarch_backend_api::{BLOCK_TOKENS, Cache, Choice, LAST_SAMPLED, Sampled, SlotId, Step};

use super::NotFinite;
use super::block_pool::BlockPool;
use super::forecast::{Course, Lengths};
use super::progress::Progress;
use super::table::Table;
use crate::{Update, Work};

/// Why a request still has its slot.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum State {
    /// It may be given more work.
    Active,
    /// It goes back to the queue once no step names it. What those steps draw still counts.
    Preempted,
    /// It is forgotten once no step names it. What those steps draw is dropped.
    Ended,
}

/// A request's share of one step.
#[derive(Clone, Copy, Debug)]
pub(super) struct Share {
    pub(super) slot: SlotId,
    /// Its outputs: this many scores, and then a draw if it has one.
    scores: usize,
    pub(super) draws: bool,
    /// The draw was made without its mask, and does not count.
    void: bool,
    /// The first and the last place in its table that it writes.
    written: (usize, usize),
}

impl Share {
    pub(super) fn outputs(self) -> usize {
        self.scores + usize::from(self.draws)
    }
}

/// Its counts include the steps in flight.
#[derive(Debug)]
pub(super) struct Running {
    pub(super) progress: Progress,
    pub(super) state: State,
    pub(super) table: Table,
    /// Steps in flight that name it.
    pub(super) steps: usize,
    /// Tokens in the cache.
    computed: usize,
    /// Draws whose token the host has not seen.
    unseen: usize,
    /// Rows before this one need no score, because they have one or none was asked for.
    scored: usize,
    /// Whether the slot's penalty counts are this request's.
    restored: bool,
    /// How long its reply is taken to get.
    expected: usize,
}

impl Running {
    pub(super) fn new(mut progress: Progress, expected: usize, pool: &mut BlockPool) -> Self {
        progress.reserve();
        let (usable, blocks) = (progress.usable_prefix().len(), progress.tokens_now().div_ceil(BLOCK_TOKENS));
        let mut table = Table::new(pool, progress.chain(), usable, blocks, progress.blocks_at_most());
        table.prefix(pool);
        Self {
            state: State::Active,
            steps: 0,
            computed: table.found * BLOCK_TOKENS,
            unseen: 0,
            scored: progress.scored(),
            restored: false,
            expected,
            table,
            progress,
        }
    }

    /// Tokens that are left to compute before its next one. With none, it only waits for steps in flight.
    pub(super) fn ready(&self) -> usize {
        match self.state {
            State::Active => self.known().min(self.progress.final_len()) - self.computed,
            State::Preempted | State::Ended => 0,
        }
    }

    /// The same, but none while it waits for a block or for its prefix.
    pub(super) fn ready_now(&self) -> usize {
        if self.needs_block() || self.table.is_waiting() { 0 } else { self.ready() }
    }

    fn known(&self) -> usize {
        self.progress.tokens.len() + self.unseen
    }

    /// Whether its reply has begun, and each step can add a token to it.
    pub(super) fn is_decoding(&self) -> bool {
        self.ready() == 1 && self.known() > self.progress.prompt_len && !self.table.is_waiting()
    }

    pub(super) fn is_drawing(&self) -> bool {
        self.unseen > 0
    }

    /// Whether its next token starts a block that it does not have.
    pub(super) fn needs_block(&self) -> bool {
        self.ready() > 0 && self.computed == self.table.blocks.len() * BLOCK_TOKENS
    }

    pub(super) fn course(&mut self, lengths: &Lengths) -> Course {
        let generated = self.known() - self.progress.prompt_len;
        if self.expected <= generated {
            self.expected = self.progress.expected_reply(lengths, generated);
        }
        let final_tokens = match self.ready() {
            0 => self.table.blocks.len() * BLOCK_TOKENS,
            _ => self.progress.prompt_len + self.expected - 1,
        };
        let tokens = if self.ready() == 0 { final_tokens } else { self.known() };
        Course { tokens, final_tokens, shared: self.table.shared }
    }

    /// The rows that need a score, if the step ends at `end`.
    fn scores(&self, end: usize) -> std::ops::Range<usize> {
        self.scored..end.min(self.progress.prompt_len - 1).max(self.scored)
    }

    /// What its next `tokens` would add to a step.
    pub(super) fn work(&self, tokens: usize) -> Work {
        let end = self.computed + tokens;
        Work::sequence(self.computed, tokens, self.scores(end).len() + usize::from(end == self.known()), None)
    }

    /// Adds its next `tokens` to `step`: at least one, and no more than are ready.
    pub(super) fn plan(&mut self, slot: SlotId, cache: Cache, step: &mut Step, tokens: usize) -> Share {
        let (start, end) = (self.computed, self.computed + tokens);
        self.progress.cached_tokens.get_or_insert(start);
        let Progress { tokens: history, prompt_len, decoding, .. } = &self.progress;
        let new = if self.unseen > 0 { &[LAST_SAMPLED] } else { &history[start..end] };
        let rows = step.push_sequence(slot, start as u32, new, [(cache, &self.table.blocks[..])]);

        let scores = self.scores(end);
        for position in scores.clone() {
            let choice = Choice::Score(history[position + 1]);
            step.push_output(rows.start + (position - start), choice, decoding.prompt_logprobs, &[]);
        }
        let draws = end == self.known();
        if draws {
            if decoding.sampling.has_penalties() && !self.restored {
                step.push_restore(slot, &history[..*prompt_len], &history[*prompt_len..]);
                self.restored = true;
            }
            let biases = decoding.biases(end - prompt_len);
            step.push_output(rows.end - 1, Choice::Draw(decoding.sampling), decoding.logprobs, biases);
        }
        (self.computed, self.scored) = (end, scores.end);
        self.unseen += usize::from(draws);
        self.steps += 1;
        let written = (start / BLOCK_TOKENS, (end - 1) / BLOCK_TOKENS);
        Share { slot, scores: scores.len(), draws, void: false, written }
    }

    /// Takes back the draw of `share`, which is its only one in flight. The row will run again, and the
    /// penalty counts that the draw spoils will be set anew.
    pub(super) fn void(&mut self, share: &mut Share) {
        share.void = true;
        (self.computed, self.unseen, self.restored) = (self.computed - 1, self.unseen - 1, false);
    }

    pub(super) fn publish(&mut self, pool: &mut BlockPool) {
        self.table.publish(pool, self.progress.chain(), self.computed);
    }

    pub(super) fn set_written(&self, Share { written: (first, last), .. }: Share, pool: &mut BlockPool) {
        self.table.blocks[first..=last].iter().for_each(|&id| pool.set_written(id));
    }

    /// Takes in the answers to `share`, and returns what the caller should hear of them.
    pub(super) fn commit(&mut self, share: Share, results: &[Sampled]) -> Option<Result<Update, NotFinite>> {
        let (scored, drawn) = results.split_at(share.scores);
        let drawn = drawn.first().filter(|_| !share.void);
        self.steps -= 1;
        self.unseen -= usize::from(drawn.is_some());
        if self.state == State::Ended {
            return None;
        }
        let outcome = self.progress.update(scored, drawn).transpose()?;
        if !matches!(outcome, Ok(Update { finish: None, .. })) {
            self.state = State::Ended;
        }
        Some(outcome)
    }
}
