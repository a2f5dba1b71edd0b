//! Which waiting requests get a slot and blocks.
//!
//! They go oldest first, as far as the step can use their prompts and the pool can see them to their
//! expected ends. A prompt of at most half the length may pass one that takes several steps.

use super::cache::Tables;
use super::forecast::{Demand, Forecast};
use super::progress::Progress;
use super::running::Running;
use super::sharing::Producer;
use super::{RequestId, Scheduler};
use crate::Hold;

/// A waiting request, as the cache and the recent replies make it look now.
struct Candidate {
    id: RequestId,
    /// Tokens to compute before its next one.
    length: usize,
    /// Free blocks that it would take at once.
    blocks: usize,
    expected: usize,
    /// As in [`Demand`].
    tokens: usize,
    final_tokens: usize,
    tables: Tables,
    producer: Option<Producer>,
}

impl Candidate {
    /// All the tokens that it is expected to compute.
    fn weight(&self) -> usize {
        self.length + self.final_tokens.saturating_sub(self.tokens)
    }

    fn demand(&self) -> Demand<'_> {
        Demand { tables: &self.tables, tokens: self.tokens, final_tokens: self.final_tokens }
    }
}

impl Scheduler {
    /// Admits requests for a step that can take `room` prompt tokens, and says why others still wait.
    /// `no_room` is the reason if the step is full.
    pub(super) fn admit(&mut self, room: usize, no_room: Hold) -> Option<Hold> {
        let mut backlog: usize = self.prompts().map(Running::ready_now).sum();
        let mut forecast = None;
        loop {
            let oldest = self.candidate(self.waiting.oldest()?);
            let mut obstacle = |scheduler: &mut Self, candidate: &Candidate| {
                if scheduler.slots.are_full() {
                    Some(Hold::Sequences)
                } else if !scheduler.has_blocks_for(candidate, &mut forecast) {
                    Some(scheduler.lack_of_blocks())
                } else {
                    (backlog >= room && scheduler.tokens_ahead_of(candidate) >= room).then_some(no_room)
                }
            };
            let chosen = match obstacle(self, &oldest) {
                None => {
                    self.overtaken = 0;
                    oldest
                }
                hold => {
                    let shortest = self.candidate(self.waiting.shortest()?);
                    // The oldest is passed by no more work than its own, so it cannot starve.
                    let may_pass = oldest.length > room.max(2 * shortest.length - 1)
                        && self.overtaken + shortest.weight() <= oldest.weight();
                    if !may_pass || obstacle(self, &shortest).is_some() {
                        return hold;
                    }
                    self.overtaken += shortest.weight();
                    shortest
                }
            };
            forecast.iter_mut().for_each(|forecast| forecast.add([chosen.demand()]));
            backlog += self.start(chosen);
        }
    }

    fn candidate(&self, progress: &Progress) -> Candidate {
        let (tables, producer) = self.tables_for(progress);
        let (tokens, expected) =
            (progress.tokens_now(), progress.expected_reply(&self.lengths, progress.generated()));
        Candidate {
            id: progress.id,
            length: tokens - tables.start(),
            blocks: tables.blocks_to_open(tokens),
            expected,
            tokens,
            final_tokens: progress.prompt_len + expected - 1,
            tables,
            producer,
        }
    }

    fn prompts(&self) -> impl Iterator<Item = &Running> {
        self.prompts.iter().map(|&slot| &self.slots[slot])
    }

    /// Prompt tokens of running requests that `candidate` is not short enough to pass.
    fn tokens_ahead_of(&self, candidate: &Candidate) -> usize {
        self.prompts().filter(|prompt| prompt.ready() < 2 * candidate.length).map(Running::ready_now).sum()
    }

    fn has_blocks_for(&mut self, candidate: &Candidate, forecast: &mut Option<Forecast>) -> bool {
        if candidate.blocks > self.caches.pool.free() {
            return false;
        }
        let forecast = forecast.get_or_insert_with(|| {
            let demands = self.slots.iter_mut().map(|running| running.demand(&self.lengths));
            Forecast::new(&self.caches.pool, demands)
        });
        forecast.has_room_for(&self.caches.pool, candidate.demand())
    }

    /// Returns what it could add to this step.
    fn start(&mut self, candidate: Candidate) -> usize {
        let mut progress = self.waiting.remove(candidate.id).expect("a candidate waits");
        if !std::mem::replace(&mut progress.was_admitted, true) {
            self.totals.prompt_tokens += progress.prompt_len as u64;
        }
        let Candidate { expected, tables, producer, .. } = candidate;
        let slot =
            self.slots.insert(Running::new(progress, expected, tables, producer, &mut self.caches.pool));
        self.remind_producer(slot);
        self.prompts.push(slot);
        self.slots[slot].ready_now()
    }
}
