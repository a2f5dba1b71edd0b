//! Gives running requests their next blocks, and sends the youngest back to the queue when there are none.

use super::Scheduler;
use super::running::{Running, State};

impl Scheduler {
    /// Serves each request whose next token needs blocks, oldest first, preempting younger ones if too few are
    /// free. Returns whether all were served; the others sit this step out.
    pub(super) fn grow(&mut self) -> bool {
        // The blocks that older requests wait for.
        let mut owed = 0;
        let mut index = 0;
        while let Some(&slot) = self.slots.order().get(index) {
            index += 1;
            let running = &self.slots[slot];
            let Some(positions) = running.uncovered() else { continue };
            let Some(blocks) = running.tables.blocks_to_reach(positions.start) else {
                continue;
            };
            let lacking = |scheduler: &Self| (owed + blocks).saturating_sub(scheduler.caches.pool.free());
            while blocks > 0
                && lacking(self) > 0
                && lacking(self) > self.blocks_coming_back()
                && self.preempt_youngest_from(index)
            {}
            if lacking(self) > 0 {
                owed += blocks;
                continue;
            }
            let tables = &mut self.slots[slot].tables;
            tables.extend(&mut self.caches.pool, positions.start + 1);
            if owed == 0 && positions.len() > 1 {
                tables.extend(&mut self.caches.pool, positions.end);
            }
        }
        owed == 0
    }

    /// About how many more blocks will be free once the steps in flight are committed.
    pub(super) fn blocks_coming_back(&self) -> usize {
        self.slots.iter().map(Running::blocks_coming_back).sum()
    }

    /// Returns whether there was one.
    pub(super) fn preempt_youngest_from(&mut self, index: usize) -> bool {
        let victim = self.slots.order()[index..].iter().rfind(|&&slot| {
            let running = &self.slots[slot];
            !running.is_leaving() && running.producer.is_none()
        });
        let Some(&victim) = victim else { return false };
        self.slots[victim].state = State::Preempted;
        self.totals.preemptions += 1;
        self.release();
        true
    }
}
