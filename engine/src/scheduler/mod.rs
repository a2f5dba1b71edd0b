//! Decides what each step holds. It is a state machine with no clock, thread or I/O.
//!
//! A request has tokens that are known and tokens that are computed, and a step closes that gap as
//! far as one budget allows, so there is no prefill or decode phase. Steps are planned before the
//! previous one's tokens are seen. A slot and its blocks are freed only when every step that names
//! them has been committed; only a snapshot of recurrent state goes sooner.

mod admission;
mod cache;
mod forecast;
mod masks;
mod pace;
mod preemption;
mod progress;
mod queue;
mod room;
mod running;
mod sharing;
mod simulation;
mod slots;
mod snapshots;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::time::Duration;

use everyarch_backend_api::{Cache, Limits, Program, STEPS_IN_FLIGHT, SlotId, Step, StepResult};

use self::cache::Caches;
pub(crate) use self::cache::Chain;
pub use self::cache::KvPool;
use self::forecast::Lengths;
pub(crate) use self::masks::GuidedDraw;
use self::pace::Budget;
use self::progress::Progress;
use self::queue::Queue;
use self::running::{Running, Share, State};
pub use self::simulation::Simulation;
use self::slots::Slots;
use crate::request::ValidRequest;
use crate::{Cost, Hold, Stats, Update, Work};

/// Prompts go shortest first, but in one step of this many the oldest does, so that none starves.
const OLDEST_FIRST_EVERY: u64 = 4;

/// A request's number. Lower numbers are older.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct RequestId(pub(crate) u64);

/// A request's logits were NaN or infinite, which ends it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct NotFinite;

/// Something for a request's caller to hear.
pub(crate) type Event = (RequestId, Result<Update, NotFinite>);

#[derive(Debug)]
pub(crate) struct Scheduler {
    limits: Limits,
    /// The most tokens in a sequence without LongRoPE's long frequencies.
    short_context: usize,
    itl_target: Option<Duration>,
    caches: Caches,
    waiting: Queue,
    slots: Slots,
    lengths: Lengths,
    /// The work that has been admitted ahead of the oldest waiting request.
    overtaken: usize,
    /// For each step in flight, oldest first, how many of `shares` are its.
    flights: VecDeque<usize>,
    shares: VecDeque<Share>,
    /// The requests that had more to compute than a decode when the last step was planned.
    prompts: Vec<SlotId>,
    guided: Vec<GuidedDraw>,
    /// A mask was late, and its draw may not have been planned again.
    may_hold_logits: bool,
    totals: Stats,
}

impl Scheduler {
    /// The pool must hold a whole context, so that the oldest request can always finish, and a step
    /// must have a token and an output for every sequence. The pool takes no untouched block while more
    /// than `idle_blocks` only keep a prefix.
    pub(crate) fn new(
        limits: Limits,
        caches: &[Cache],
        itl_target: Option<Duration>,
        idle_blocks: usize,
    ) -> Self {
        let caches = Caches::new(caches, limits.blocks, idle_blocks);
        assert!(caches.size.request_blocks(limits.context) <= limits.blocks);
        assert!(limits.sequences <= limits.tokens.min(limits.outputs));
        Self {
            limits,
            short_context: usize::MAX,
            itl_target,
            caches,
            waiting: Queue::default(),
            slots: Slots::new(limits.sequences),
            lengths: Lengths::new(),
            overtaken: 0,
            flights: VecDeque::with_capacity(STEPS_IN_FLIGHT),
            shares: VecDeque::with_capacity(STEPS_IN_FLIGHT * limits.sequences),
            prompts: Vec::with_capacity(limits.sequences),
            guided: Vec::with_capacity(limits.sequences),
            may_hold_logits: false,
            totals: Stats::default(),
        }
    }

    /// The same with a program's caches and LongRoPE.
    pub(crate) fn for_program(
        program: &Program,
        limits: Limits,
        itl_target: Option<Duration>,
        idle_blocks: usize,
    ) -> Self {
        let short_context = program.short_context().unwrap_or(usize::MAX);
        Self { short_context, ..Self::new(limits, program.caches(), itl_target, idle_blocks) }
    }

    /// Queues a request, or answers it at once if it needs no step.
    pub(crate) fn add(&mut self, id: RequestId, request: ValidRequest, events: &mut Vec<Event>) {
        let mut progress = Progress::new(id, request, self.short_context);
        match progress.finish_without_tokens() {
            Some(update) => events.push((id, Ok(update))),
            None => self.enqueue(progress),
        }
    }

    /// Forgets a request, if it has not ended already. Nothing more is heard of it.
    pub(crate) fn cancel(&mut self, id: RequestId) {
        if self.waiting.remove(id).is_some() {
            return;
        }
        let found = self.slots.iter_mut().find(|running| running.progress.id == id);
        if let Some(running) = found {
            running.state = State::Ended;
            self.release();
        }
    }

    /// Fills `step`, unless there is nothing to do until a request is added, a step is committed or a
    /// mask is made. `may_draw` says whether a request with a grammar can expect its mask in time,
    /// given whether its last token is still on the device.
    pub(crate) fn plan(
        &mut self,
        step: &mut Step,
        cost: &dyn Cost,
        may_draw: &mut dyn FnMut(RequestId, bool) -> bool,
    ) -> bool {
        if self.flights.len() == STEPS_IN_FLIGHT {
            return false;
        }
        step.clear();
        self.guided.clear();
        if self.plan_redraws(step, &mut |id| may_draw(id, false)) {
            self.take_off(step.outputs.len());
            return true;
        }
        self.resume_followers();
        self.prompts.clear();
        let short_of_blocks = !self.grow();
        let mut runnable = |running: &Running| {
            let (ready, Progress { id, decoding, .. }) = (running.ready_now(), &running.progress);
            let needs_mask = decoding.guided && ready > 0 && ready == running.ready();
            ready - usize::from(needs_mask && !may_draw(*id, running.is_drawing()))
        };

        // Streams go first, so that no prompt can take their place in the step.
        let (limits, window) = (self.limits, self.caches.window());
        let (mut budget, mut streams) = (Budget::new(&limits, cost), false);
        let mut is_preempting = false;
        for index in 0..self.slots.order().len() {
            let slot = self.slots.order()[index];
            let running = &self.slots[slot];
            is_preempting |= running.state == State::Preempted;
            if running.is_decoding() {
                streams = true;
                self.push(slot, runnable(running), step, &mut budget);
            } else if running.ready() > 0 {
                self.prompts.push(slot);
            }
        }
        if streams {
            budget.pace(self.itl_target);
        }

        // Nobody overtakes a request that waits for a block, or that is on its way back to the queue.
        self.totals.held_by = if short_of_blocks || is_preempting {
            Some(self.lack_of_blocks())
        } else if self.waiting.len() > 0 {
            let room = budget.fit(limits.tokens, 1, |tokens| Work::sequence(0, tokens, 0, window));
            self.admit(room, if streams && room < budget.rows() { Hold::Pace } else { Hold::StepTokens })
        } else {
            None
        };

        let kept_first = usize::from(self.totals.steps % OLDEST_FIRST_EVERY == OLDEST_FIRST_EVERY - 1);
        if let Some(others) = self.prompts.get_mut(kept_first..) {
            others.sort_unstable_by_key(|&slot| (self.slots[slot].ready(), self.slots[slot].progress.id));
        }
        let decodes = step.sequences.len();
        for index in 0..self.prompts.len() {
            let slot = self.prompts[index];
            let running = &mut self.slots[slot];
            running.tables.limit_step(&self.caches.pool, running.computed);
            // Whatever the pace, one prompt advances.
            let least = usize::from(step.sequences.len() == decodes);
            let wanted = runnable(running);
            let tokens = budget.fit(wanted, least, |tokens| running.work(tokens, window));
            let tokens = if tokens < wanted { budget.cut_at_tile(tokens) } else { tokens };
            let tokens = running.trim(&mut self.caches.pool, tokens);
            self.push(slot, tokens, step, &mut budget);
        }
        if step.sequences.is_empty() {
            return false;
        }

        for sequence in &step.sequences[decodes..] {
            self.slots[sequence.slot].publish(&mut self.caches.pool);
        }
        self.take_off(step.sequences.len());
        self.take_snapshots(step);
        self.totals.count_step(budget.work);
        true
    }

    fn take_off(&mut self, shares: usize) {
        self.flights.push_back(shares);
        self.caches.pool.plan_step();
    }

    fn push(&mut self, slot: SlotId, tokens: usize, step: &mut Step, budget: &mut Budget<'_>) {
        if tokens == 0 {
            return;
        }
        let running = &mut self.slots[slot];
        budget.work += running.work(tokens, self.caches.window());
        let share = running.plan(slot, &self.caches, step, tokens);
        if share.draws && running.progress.decoding.guided {
            self.guided.push(GuidedDraw { id: running.progress.id, output: step.outputs.len() - 1, slot });
        }
        self.shares.push_back(share);
    }

    /// Takes in the oldest step's results.
    pub(crate) fn commit(&mut self, result: &StepResult, events: &mut Vec<Event>) {
        let count = self.flights.pop_front().expect("a step is in flight");
        self.caches.pool.end_step();
        for (index, share) in self.shares.drain(..count).enumerate() {
            let running = &mut self.slots[share.slot];
            let Some(outcome) = running.commit(share, result.of_sequence(index), &mut self.caches) else {
                continue;
            };
            if let Ok(update) = &outcome {
                self.totals.count_update(update, running.progress.prompt_len);
            }
            events.push((running.progress.id, outcome));
        }
        self.release();
    }

    /// Frees what ended and preempted requests hold, unless a step in flight names it.
    fn release(&mut self) {
        let leaves = |running: &Running| running.state != State::Active && running.steps == 0;
        let mut preempted = Vec::new();
        self.slots.remove(leaves, |Running { progress, state, tables, computed, .. }| {
            tables.close(&mut self.caches.pool, progress.prefix(), computed);
            if state == State::Preempted {
                preempted.push(progress);
            } else if progress.decoding.can_stop_early() && progress.generated() > 0 {
                self.lengths.record(progress.generated());
            }
        });
        for mut progress in preempted {
            progress.choose_rope();
            self.enqueue(progress);
        }
    }

    /// Forgets every cached prefix. Running requests keep their blocks.
    pub(crate) fn reset_prefix_cache(&mut self) {
        self.caches.pool.forget_all();
    }

    #[cfg(test)]
    fn steps_in_flight(&self) -> usize {
        self.flights.len()
    }

    pub(crate) fn is_idle(&self) -> bool {
        self.slots.order().is_empty() && self.waiting.len() == 0
    }

    pub(crate) fn stats(&self) -> Stats {
        let Caches { pool, size, .. } = &self.caches;
        Stats {
            // An ended request is gone as far as its caller knows, though a step may still name it.
            running: self.slots.iter().filter(|running| running.state != State::Ended).count(),
            waiting: self.waiting.len(),
            kv_tokens: size.tokens_in(pool.used()),
            idle_cached_tokens: size.tokens_in(pool.used() + pool.idle()) - size.tokens_in(pool.used()),
            host_room_tokens: self.is_cramped().then(|| size.tokens_in(pool.capacity())),
            held_by: self.totals.held_by.filter(|_| !self.is_idle()),
            ..self.totals
        }
    }

    /// Panics unless every slot and block is accounted for, and all that is held is needed.
    #[cfg(test)]
    fn check(&self) {
        self.caches.pool.check(self.slots.iter().flat_map(|running| running.tables.entries()));
        self.slots.check();
        assert!(self.caches.pool.pinned() == 0 || !self.slots.order().is_empty(), "a snapshot stays pinned");
        assert_eq!(self.flights.iter().sum::<usize>(), self.shares.len());
        for (&slot, running) in self.slots.order().iter().zip(self.slots.iter()) {
            assert_eq!(running.steps, self.shares.iter().filter(|share| share.slot == slot).count());
            assert!(!running.is_leaving() || running.steps > 0, "{running:?} waits for nothing");
        }
    }
}
