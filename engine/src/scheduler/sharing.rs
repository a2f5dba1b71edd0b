//! Where a request starts: after what the prefix cache has of it, or after what another request is about to
//! compute. In that case it keeps a slot but holds no block, and opens its tables once the prefix is there.

use everyarch_backend_api::{BLOCK_TOKENS, SlotId};

use super::cache::{Hit, Tables};
use super::progress::Progress;
use super::running::{Running, State};
use super::{RequestId, Scheduler};

/// A running request that is computing another's prefix.
#[derive(Clone, Copy, Debug)]
pub(super) struct Producer {
    slot: SlotId,
    id: RequestId,
}

impl Scheduler {
    /// The longest prefix that a request need not compute, and who is still computing it, if anybody.
    fn best_hit(&self, progress: &Progress) -> (Hit, Option<Producer>) {
        let prefix = progress.usable_prefix();
        let (mut hit, mut producer) = (self.caches.lookup(prefix), None);
        for &slot in &self.prompts {
            let Some(other) = self.slots.get(slot).filter(|other| other.progress.id != progress.id) else {
                continue;
            };
            if !prefix.shares_block(other.progress.prefix(), hit.blocks) {
                continue;
            }
            let blocks = other.tables.longest_offer(prefix.common(other.progress.prefix()));
            if blocks > hit.blocks && other.is_on_its_way_to(blocks * BLOCK_TOKENS) {
                hit = Hit { blocks, branch: hit.branch.max(blocks) };
                producer = Some(Producer { slot, id: other.progress.id });
            }
        }
        (hit, producer)
    }

    /// The tables that a request would open, and whom it has to wait for first.
    pub(super) fn tables_for(&self, progress: &Progress) -> (Tables, Option<Producer>) {
        let (hit, producer) = self.best_hit(progress);
        (Tables::new(&self.caches, progress, hit, self.limits.tokens), producer)
    }

    pub(super) fn enqueue(&mut self, progress: Progress) {
        let length = progress.tokens_now() - self.best_hit(&progress).0.blocks * BLOCK_TOKENS;
        self.waiting.insert(progress, length);
    }

    /// Returns whether a request has a producer that is still on its way, and has that one leave a snapshot for it.
    pub(super) fn remind_producer(&mut self, slot: SlotId) -> bool {
        let Running { producer: Some(producer), computed: start, .. } = self.slots[slot] else {
            return false;
        };
        let is_coming = |maker: &Running| maker.progress.id == producer.id && maker.is_on_its_way_to(start);
        if !self.slots.get(producer.slot).is_some_and(is_coming) {
            return false;
        }
        let Running { tables, computed, .. } = &mut self.slots[producer.slot];
        tables.state().into_iter().for_each(|state| state.ask(start, *computed));
        true
    }

    /// Starts each request whose producer has arrived or gone. It comes before anything else takes a block,
    /// which might evict a window that the producer has just left behind.
    pub(super) fn resume_followers(&mut self) {
        let mut is_requeuing = false;
        for index in 0..self.prompts.len() {
            let slot = self.prompts[index];
            if self.slots.get(slot).is_none_or(|running| running.producer.is_none())
                || self.remind_producer(slot)
            {
                continue;
            }
            let running = &self.slots[slot];
            let (tables, producer) = self.tables_for(&running.progress);
            let blocks = tables.blocks_to_open(running.progress.tokens_now());
            if producer.is_some() || blocks <= self.caches.pool.free() {
                let running = &mut self.slots[slot];
                (running.tables, running.producer) = (tables, producer);
                running.start(&mut self.caches.pool);
                self.remind_producer(slot);
            } else {
                self.slots[slot].state = State::Preempted;
                is_requeuing = true;
            }
        }
        if is_requeuing {
            self.release();
        }
    }
}
