//! A request that holds a slot and blocks, and its part in each step.

use std::ops::Range;

use everyarch_backend_api::{Choice, LAST_SAMPLED, Sampled, SlotId, Step};

use super::NotFinite;
use super::cache::{BlockPool, Caches, Tables};
use super::forecast::{Demand, Lengths};
use super::progress::Progress;
use super::sharing::Producer;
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
#[derive(Clone, Debug)]
pub(super) struct Share {
    pub(super) slot: SlotId,
    /// Its answers are this many scores, and then a token if it draws one.
    scores: usize,
    pub(super) draws: bool,
    /// What it computes, which is nothing in a redraw.
    positions: Range<usize>,
}

/// Its counts include the steps in flight.
#[derive(Debug)]
pub(super) struct Running {
    pub(super) progress: Progress,
    pub(super) state: State,
    pub(super) tables: Tables,
    /// Whom it waits for, with tables that are not open yet.
    pub(super) producer: Option<Producer>,
    /// Steps in flight that name it.
    pub(super) steps: usize,
    /// Tokens in the cache.
    pub(super) computed: usize,
    /// Draws whose token the host has not seen.
    unseen: usize,
    /// The device keeps the logits of its next token, whose mask was late.
    holds_logits: bool,
    /// Rows before this one need no score, because they have one or none was asked for.
    scored: usize,
    /// Whether the slot's penalty counts are this request's.
    restored: bool,
    /// How long its reply is taken to get.
    expected: usize,
}

impl Running {
    pub(super) fn new(
        mut progress: Progress,
        expected: usize,
        tables: Tables,
        producer: Option<Producer>,
        pool: &mut BlockPool,
    ) -> Self {
        progress.reserve();
        let mut running = Self {
            state: State::Active,
            steps: 0,
            computed: 0,
            unseen: 0,
            holds_logits: false,
            scored: progress.scored(),
            restored: false,
            expected,
            tables,
            producer,
            progress,
        };
        running.start(pool);
        running
    }

    /// Skips the prefix that its tables were made for, and opens them unless it has a producer to wait for.
    pub(super) fn start(&mut self, pool: &mut BlockPool) {
        self.computed = self.tables.start();
        if self.producer.is_none() {
            self.tables.open(pool, &self.progress);
        }
    }

    /// Tokens that are left to compute before its next one. With none, it only waits for steps in flight.
    pub(super) fn ready(&self) -> usize {
        match self.state {
            State::Active => self.known().min(self.progress.run_len()) - self.computed,
            State::Preempted | State::Ended => 0,
        }
    }

    /// As many of those as it has blocks for.
    pub(super) fn ready_now(&self) -> usize {
        self.ready().min(self.tables.reach().saturating_sub(self.computed))
    }

    fn known(&self) -> usize {
        self.progress.tokens.len() + self.unseen
    }

    /// Whether its reply has begun, and each step can add a token to it.
    pub(super) fn is_decoding(&self) -> bool {
        self.ready() == 1 && self.known() > self.progress.prompt_len && self.computed > self.tables.start()
    }

    pub(super) fn is_drawing(&self) -> bool {
        self.unseen > 0
    }

    pub(super) fn waits_for_mask(&self) -> bool {
        self.holds_logits && self.state == State::Active
    }

    /// Whether no more steps will name it.
    pub(super) fn is_leaving(&self) -> bool {
        self.ready() == 0 && !self.waits_for_mask()
    }

    /// Whether later steps will take it to `position`.
    pub(super) fn is_on_its_way_to(&self, position: usize) -> bool {
        self.state == State::Active && self.computed < position
    }

    /// The positions that are ready, if it has no entries for some of them.
    pub(super) fn uncovered(&self) -> Option<Range<usize>> {
        let positions = self.computed..self.computed + self.ready();
        Some(positions)
            .filter(|ready| ready.end > self.tables.covered() && !ready.is_empty() && self.producer.is_none())
    }

    pub(super) fn blocks_coming_back(&self) -> usize {
        self.tables.blocks_coming_back(self.computed, self.is_leaving())
    }

    pub(super) fn demand(&mut self, lengths: &Lengths) -> Demand<'_> {
        let generated = self.known() - self.progress.prompt_len;
        if self.expected <= generated {
            self.expected = self.progress.expected_reply(lengths, generated);
        }
        let (tokens, final_tokens) = match self.is_leaving() {
            true => (self.computed.max(1), self.computed.max(1)),
            false => {
                (self.known().min(self.progress.final_len()), self.progress.prompt_len + self.expected - 1)
            }
        };
        Demand { tables: &self.tables, tokens, final_tokens }
    }

    /// The rows that need a score, if the step ends at `end`.
    fn scores(&self, end: usize) -> Range<usize> {
        self.scored..end.min(self.progress.prompt_len - 1).max(self.scored)
    }

    /// What its next `tokens` would add to a step.
    pub(super) fn work(&self, tokens: usize, window: Option<usize>) -> Work {
        let end = self.computed + tokens;
        Work::sequence(
            self.computed,
            tokens,
            self.scores(end).len() + usize::from(end == self.known()),
            window,
        )
    }

    /// How many of a prompt's next `tokens`, which fit the step, it should run.
    pub(super) fn trim(&mut self, pool: &mut BlockPool, tokens: usize) -> usize {
        let (chunk, is_last) = (self.computed..self.computed + tokens, tokens == self.ready());
        self.tables.state().filter(|_| tokens > 0).map_or(tokens, |state| state.trim(pool, chunk, is_last))
    }

    /// Adds its next `tokens` to `step`: at least one, and no more than are ready.
    pub(super) fn plan(&mut self, slot: SlotId, caches: &Caches, step: &mut Step, tokens: usize) -> Share {
        let (start, end) = (self.computed, self.computed + tokens);
        self.progress.cached_tokens.get_or_insert(start);
        let Progress { tokens: history, prompt_len, decoding, .. } = &self.progress;
        let new = if self.unseen > 0 { &[LAST_SAMPLED] } else { &history[start..end] };
        let rows = step.push_sequence(slot, start as u32, new, self.tables.for_step(caches));
        step.sequences.last_mut().expect("a sequence was pushed").long_rope = self.progress.has_long_rope();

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
        Share { slot, scores: scores.len(), draws, positions: start..end }
    }

    /// Puts off its only draw in flight.
    pub(super) fn hold(&mut self) {
        (self.unseen, self.holds_logits) = (self.unseen - 1, true);
    }

    /// Adds the draw that was put off to `step`.
    pub(super) fn plan_redraw(&mut self, slot: SlotId, step: &mut Step) -> Share {
        let (decoding, position) = (&self.progress.decoding, self.computed);
        let biases = decoding.biases(self.progress.generated());
        step.push_redraw(slot, position as u32, decoding.sampling, decoding.logprobs, biases);
        (self.unseen, self.holds_logits) = (self.unseen + 1, false);
        self.steps += 1;
        Share { slot, scores: 0, draws: true, positions: position..position }
    }

    pub(super) fn publish(&mut self, pool: &mut BlockPool) {
        self.tables.publish(pool, &self.progress, self.computed);
    }

    /// Takes in the answers to `share`, and returns what the caller should hear of them.
    pub(super) fn commit(
        &mut self,
        share: Share,
        answers: &[Sampled],
        caches: &mut Caches,
    ) -> Option<Result<Update, NotFinite>> {
        let outcome = self.take_answers(answers.split_at(share.scores));
        match outcome {
            Some(Ok(_)) => self.publish(&mut caches.pool),
            // The fault may be in its keys and values, and need not happen twice.
            Some(Err(NotFinite)) => {
                caches.forget(self.progress.whole());
                self.progress.stop_caching();
            }
            None => {}
        }
        if !share.positions.is_empty() {
            self.tables.commit(&mut caches.pool, &self.progress, share.positions);
        }
        outcome
    }

    fn take_answers(
        &mut self,
        (scored, drawn): (&[Sampled], &[Sampled]),
    ) -> Option<Result<Update, NotFinite>> {
        let drawn = drawn.first();
        self.steps -= 1;
        self.unseen -= usize::from(drawn.is_some());
        if self.state == State::Ended {
            return None;
        }
        let outcome = self.progress.update(scored, drawn).transpose()?;
        if !matches!(outcome, Ok(Update { finish: None, .. })) {
            self.state = State::Ended;
        } else if self.progress.has_outgrown_rope() {
            self.state = State::Preempted;
        }
        Some(outcome)
    }
}
