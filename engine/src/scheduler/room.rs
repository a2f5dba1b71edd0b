//! A pool whose memory is committed as it is used, and shared with other programs. The scheduler is
//! told how many blocks there is room for, and says which blocks' memory may go back.

use std::ops::Range;

use everyarch_backend_api::BlockId;

use super::{RequestId, Scheduler};
use crate::Hold;

impl Scheduler {
    /// The blocks that committed steps have written, and that have not been discarded since.
    pub(crate) fn resident_blocks(&self) -> usize {
        self.caches.pool.resident()
    }

    /// Keeps the pool within `blocks` from now on: unused prefixes go first, and then the youngest
    /// requests. What a step in flight names is freed only by a later call.
    pub(crate) fn set_room(&mut self, blocks: usize) {
        self.caches.pool.set_capacity(blocks);
        while self.caches.pool.used() > self.caches.pool.capacity() + self.blocks_coming_back()
            && self.preempt_youngest_from(0)
        {}
        self.caches.pool.evict_excess();
    }

    /// Whether the room is less than the pool's size.
    pub(super) fn is_cramped(&self) -> bool {
        self.caches.pool.capacity() < self.limits.blocks
    }

    /// What a request that finds no blocks is waiting for.
    pub(super) fn lack_of_blocks(&self) -> Hold {
        if self.is_cramped() { Hold::HostMemory } else { Hold::KvPool }
    }

    /// Names the runs of blocks that hold nothing, unless no more than `spare` of them are resident and
    /// there is room for those. No step in flight names any.
    pub(crate) fn discard(&mut self, spare: usize, discard: &mut dyn FnMut(Range<BlockId>)) {
        self.caches.pool.discard(spare, discard);
    }

    /// After a `plan` that found nothing to do: the request that is first in line, if none can go on
    /// until there is more room.
    pub(crate) fn starved(&self) -> Option<RequestId> {
        let is_stuck = self.flights.is_empty()
            && self.slots.iter().all(|running| running.ready_now() == 0 && !running.waits_for_mask());
        let first = self.slots.iter().map(|running| &running.progress).next().or(self.waiting.oldest());
        first.filter(|_| is_stuck && self.is_cramped()).map(|progress| progress.id)
    }
}
