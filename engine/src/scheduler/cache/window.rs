//! Sliding-window attention. A request gives back the entries that its window has passed, and a hit needs only
//! the last ones of a prefix.

use everyarch_backend_api::{BLOCK_TOKENS, CacheKind};

use super::manager::{Manager, Marks};

/// A chat's next turn may branch this many blocks early, since templates rewrite the end of a turn.
pub(super) const BRANCH_SLACK: usize = 2;

#[derive(Debug)]
pub(super) struct Window {
    pub(super) keys: usize,
}

impl Window {
    fn first_entry(&self, position: usize) -> usize {
        CacheKind::Window(self.keys).first_key(position) / BLOCK_TOKENS
    }
}

impl Manager for Window {
    fn longest_hit(&self, mut limit: usize, is_cached: &dyn Fn(usize) -> bool) -> usize {
        // A gap rules out every prefix whose window has it, so each miss skips up to a whole window.
        let gap = |hit: usize| {
            let first = self.first_entry(hit * BLOCK_TOKENS).min(hit.saturating_sub(1));
            (first..hit).find(|&block| !is_cached(block))
        };
        while let Some(block) = gap(limit) {
            limit = block;
        }
        limit
    }

    fn first_needed(&self, position: usize, _: &Marks) -> usize {
        self.first_entry(position)
    }

    fn needed_until(&self, entry: usize, marks: &Marks) -> usize {
        (self.end_of(entry, marks) - 1).saturating_add(self.keys - 1)
    }

    fn is_worth_keeping(&self, entry: usize, marks: &Marks) -> bool {
        // A prompt that ends with a whole block has its mark before that block.
        let needed = |mark: usize| self.first_entry(mark).saturating_sub(BRANCH_SLACK)..=mark / BLOCK_TOKENS;
        marks.positions().iter().any(|&mark| needed(mark).contains(&entry))
    }
}
