//! A recurrent state, which cannot be rewound.
//!
//! Steps advance it in place up to one of the request's marks. The next step reads that entry and writes a new
//! one, which leaves a snapshot for the prefix cache with no copy. So entry `i` ends at mark `i`, and entry 0
//! is the snapshot that the request resumed from, if any.

use everyarch_backend_api::{BLOCK_TOKENS, BlockId, CacheKind};

use super::manager::{Manager, Marks};

#[derive(Debug)]
pub(super) struct State;

impl Manager for State {
    fn longest_hit(&self, limit: usize, is_cached: &dyn Fn(usize) -> bool) -> usize {
        (0..limit).rfind(|&block| is_cached(block)).map_or(0, |block| block + 1)
    }

    fn first_needed(&self, position: usize, marks: &Marks) -> usize {
        self.entry_at(position.saturating_sub(1), marks)
    }

    fn needed_until(&self, entry: usize, marks: &Marks) -> usize {
        self.end_of(entry, marks)
    }

    fn entry_at(&self, position: usize, marks: &Marks) -> usize {
        marks.positions().partition_point(|&mark| mark <= position)
    }

    fn end_of(&self, entry: usize, marks: &Marks) -> usize {
        marks.positions().get(entry).copied().unwrap_or(usize::MAX)
    }

    fn step_limit(&self, position: usize, marks: &Marks) -> usize {
        self.end_of(self.entry_at(position, marks), marks)
    }

    fn longest_offer(&self, limit: usize, marks: &Marks) -> usize {
        marks.positions().iter().map(|mark| mark / BLOCK_TOKENS).rfind(|&blocks| blocks <= limit).unwrap_or(0)
    }

    fn decoding_entries(&self, _: CacheKind, _: usize) -> usize {
        1
    }

    fn step_table<'a>(
        &self,
        blocks: &'a [BlockId],
        parts: usize,
        position: usize,
        marks: &Marks,
        scratch: &'a mut Vec<BlockId>,
    ) -> &'a [BlockId] {
        scratch.clear();
        for entry in [self.first_needed(position, marks), self.entry_at(position, marks)] {
            scratch.extend_from_slice(&blocks[entry * parts..][..parts]);
        }
        scratch
    }
}
