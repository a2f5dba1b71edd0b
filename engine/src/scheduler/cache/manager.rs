//! What differs from one kind of cache to another.

use std::fmt::Debug;

use everyarch_backend_api::{BLOCK_TOKENS, BlockId, CacheKind, STEPS_IN_FLIGHT};

use super::full::Full;
use super::state::State;
use super::window::Window;

/// The positions in one request where a later one is likely to resume: the end of its own hit in the prefix
/// cache, where it parts from earlier requests, and the end of its prompt. Each starts a block.
#[derive(Clone, Copy, Debug)]
pub(super) struct Marks {
    positions: [usize; 3],
    count: usize,
}

impl Marks {
    /// From counts of blocks, in ascending order.
    pub(super) fn new(blocks: [usize; 3]) -> Self {
        let mut marks = Self { positions: [0; 3], count: 0 };
        for same in blocks.chunk_by(|a, b| a == b) {
            marks.positions[marks.count] = same[0] * BLOCK_TOKENS;
            marks.count += 1;
        }
        marks
    }

    /// Each once, in ascending order. The first is the end of the hit, which may be 0.
    pub(super) fn positions(&self) -> &[usize] {
        &self.positions[..self.count]
    }
}

/// The rules of one kind of cache.
///
/// In every kind, a request's table is a row of entries. Steps write one entry until it is complete, and then
/// the next. A complete entry never changes, and the prefix cache has it under the name of the block that it
/// ends with. The defaults are for entries of [`BLOCK_TOKENS`] tokens.
pub(super) trait Manager: Debug + Send + Sync {
    /// The longest prefix, of up to `limit` blocks, after which a request can resume. `is_cached` says whether
    /// there is an entry that ends with a given block.
    fn longest_hit(&self, limit: usize, is_cached: &dyn Fn(usize) -> bool) -> usize;

    /// The first entry that a step from `position` reads. No later step reads one before it.
    fn first_needed(&self, position: usize, marks: &Marks) -> usize;

    /// The last position from which a step reads an entry.
    fn needed_until(&self, entry: usize, marks: &Marks) -> usize;

    /// The entry that the token at `position` is written to.
    fn entry_at(&self, position: usize, _: &Marks) -> usize {
        position / BLOCK_TOKENS
    }

    /// The number of tokens after which an entry is complete.
    fn end_of(&self, entry: usize, _: &Marks) -> usize {
        (entry + 1) * BLOCK_TOKENS
    }

    /// The position that a step from `position` may not pass.
    fn step_limit(&self, _position: usize, _: &Marks) -> usize {
        usize::MAX
    }

    /// The longest prefix, of up to `limit` blocks, that a request will offer to others on its way.
    fn longest_offer(&self, limit: usize, _: &Marks) -> usize {
        limit
    }

    /// Whether a later request is likely to want an entry that this one has left behind.
    fn is_worth_keeping(&self, _entry: usize, _: &Marks) -> bool {
        true
    }

    /// The most entries that a request of `length` tokens holds while it decodes.
    fn decoding_entries(&self, kind: CacheKind, length: usize) -> usize {
        kind.most_entries(length, STEPS_IN_FLIGHT)
    }

    /// The table of a step from `position`, given the request's `blocks`. It may be built in `scratch`.
    fn step_table<'a>(
        &self,
        blocks: &'a [BlockId],
        _parts: usize,
        _position: usize,
        _: &Marks,
        _scratch: &'a mut Vec<BlockId>,
    ) -> &'a [BlockId] {
        blocks
    }
}

pub(super) fn manager(kind: CacheKind) -> Box<dyn Manager> {
    match kind {
        CacheKind::Full => Box::new(Full),
        CacheKind::Window(keys) => Box::new(Window { keys }),
        CacheKind::State => Box::new(State),
    }
}
