//! Which waiting requests get a slot and blocks.
//!
//! They go oldest first, as far as the step can use their prompts and the pool can see them to their
//! expected ends. A prompt of at most half the length may pass one that takes several steps.

use everyarch_backend_api::BLOCK_TOKENS;

use super::forecast::{Course, Forecast};
use super::progress::Progress;
use super::running::Running;
use super::{RequestId, Scheduler};
use crate::Hold;

/// A waiting request, as the cache and the recent replies make it look now.
#[derive(Clone, Copy)]
struct Candidate {
    id: RequestId,
    /// Tokens to compute before its next one.
    length: usize,
    /// Free blocks that it would take at once: for all its known tokens, so that a prompt cannot run
    /// dry half way.
    blocks: usize,
    expected: usize,
    course: Course,
}

impl Candidate {
    /// All the tokens that it is expected to compute.
    fn weight(&self) -> usize {
        self.length + self.course.final_tokens.saturating_sub(self.course.tokens)
    }
}

impl Scheduler {
    /// Admits requests for a step that can take `room` prompt tokens, and says why others still wait.
    /// `no_room` is the reason if the step is full.
    pub(super) fn admit(&mut self, room: usize, no_room: Hold) -> Option<Hold> {
        let mut backlog: usize = self.prompt_lengths().sum();
        let mut forecast = None;
        loop {
            let oldest = self.candidate(self.waiting.oldest()?);
            let mut obstacle = |scheduler: &mut Self, candidate: &Candidate| {
                if scheduler.slots.are_full() {
                    Some(Hold::Sequences)
                } else if !scheduler.has_blocks_for(candidate, &mut forecast) {
                    Some(Hold::KvPool)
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
            forecast.iter_mut().for_each(|forecast| forecast.add(chosen.course));
            backlog += self.start(chosen);
        }
    }

    fn candidate(&self, progress: &Progress) -> Candidate {
        let (mut found, mut shared) = (0, 0);
        for id in self.pool.find(progress.usable_prefix()) {
            found += 1;
            shared += usize::from(self.pool.is_held(id));
        }
        let expected = progress.expected_reply(&self.lengths, progress.generated());
        Candidate {
            id: progress.id,
            length: progress.tokens_now() - found * BLOCK_TOKENS,
            blocks: progress.tokens_now().div_ceil(BLOCK_TOKENS) - shared,
            expected,
            course: Course {
                tokens: progress.tokens_now(),
                final_tokens: progress.prompt_len + expected - 1,
                shared,
            },
        }
    }

    /// What each running prompt could add to this step. One that waits for its prefix adds nothing.
    fn prompt_lengths(&self) -> impl Iterator<Item = usize> {
        self.prompts.iter().map(|&slot| self.slots[slot].ready_now())
    }

    /// Prompt tokens of running requests that `candidate` is not short enough to pass.
    fn tokens_ahead_of(&self, candidate: &Candidate) -> usize {
        self.prompt_lengths().filter(|&length| length < 2 * candidate.length).sum()
    }

    fn has_blocks_for(&mut self, candidate: &Candidate, forecast: &mut Option<Forecast>) -> bool {
        if candidate.blocks > self.pool.free() {
            return false;
        }
        let forecast = forecast.get_or_insert_with(|| {
            let courses = self
                .slots
                .iter_mut()
                .map(|running| (running.course(&self.lengths), running.table.blocks.len()));
            Forecast::new(self.pool.used(), courses)
        });
        forecast.has_room_for(candidate.course, self.pool.capacity())
    }

    /// Returns what it could add to this step.
    fn start(&mut self, candidate: Candidate) -> usize {
        let mut progress = self.waiting.remove(candidate.id).expect("a candidate waits");
        if !std::mem::replace(&mut progress.was_admitted, true) {
            self.totals.prompt_tokens += progress.prompt_len as u64;
        }
        let slot = self.slots.insert(Running::new(progress, candidate.expected, &mut self.pool));
        self.prompts.push(slot);
        self.slots[slot].ready_now()
    }
}
