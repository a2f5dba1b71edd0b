//! Sends running requests back to the queue: when blocks run out, or a prefix that they wait for is lost.

use super::Scheduler;
use super::running::State;
use super::table::Prefix;

impl Scheduler {
    /// Gives a block to each request whose next token needs one, oldest first, preempting younger
    /// ones if there is none. Returns whether all were served; the others sit this step out.
    pub(super) fn grow(&mut self) -> bool {
        let mut unserved = 0;
        let mut index = 0;
        while let Some(&slot) = self.slots.order().get(index) {
            index += 1;
            if !self.slots[slot].needs_block() {
                continue;
            }
            if self.pool.free() == 0 && self.blocks_coming_back() <= unserved {
                self.preempt_youngest_from(index);
            }
            match self.pool.free() {
                0 => unserved += 1,
                _ => self.pool.take(1, &mut self.slots[slot].table.blocks),
            }
        }
        unserved == 0
    }

    /// About how many blocks will be free once the steps in flight are committed.
    pub(super) fn blocks_coming_back(&self) -> usize {
        let leaving = self.slots.iter().filter(|running| running.ready() == 0);
        leaving.map(|running| running.table.blocks.len() - running.table.shared).sum()
    }

    /// Returns whether there was one.
    pub(super) fn preempt_youngest_from(&mut self, index: usize) -> bool {
        let victim = self.slots.order()[index..].iter().rfind(|&&slot| self.slots[slot].ready() > 0);
        let Some(&victim) = victim else { return false };
        self.slots[victim].state = State::Preempted;
        self.totals.preemptions += 1;
        self.release();
        true
    }

    /// Whether a request is on its way back to the queue, where it will stand first.
    pub(super) fn is_preempting(&self) -> bool {
        self.slots.iter().any(|running| running.state == State::Preempted)
    }

    /// Looks at each prefix that a request waits for. If its maker has gone, the request starts again.
    /// Makers are older, so one pass finds those who waited for such a request in turn.
    pub(super) fn requeue_orphans(&mut self) {
        let mut found = false;
        for index in 0..self.slots.order().len() {
            let slot = self.slots.order()[index];
            let running = &mut self.slots[slot];
            if running.table.prefix(&self.pool) == Prefix::Lost {
                running.table.withdraw(&mut self.pool);
                running.state = State::Preempted;
                found = true;
            }
        }
        if found {
            self.release();
        }
    }
}
