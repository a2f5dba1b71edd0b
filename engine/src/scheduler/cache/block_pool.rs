//! The blocks of all caches: who holds them, and which prefixes they keep.
//!
//! The blocks of an entry are taken, shared and evicted together. Its first block stands for it.

use std::collections::{HashMap, VecDeque};
use std::ops::Range;

use everyarch_backend_api::BlockId;

use super::idle::{Idle, Rank};
use super::prefix::Key;
use super::state::Turn;

/// Blocks whose records are allocated up front. A larger pool's grow as it is used.
const RESERVED: usize = 1 << 15;

#[derive(Debug, Default)]
struct Block {
    /// It has been written, and not discarded since.
    is_resident: bool,
    next_part: Option<BlockId>,
    /// The last step that names it after it was given back.
    last_step: u64,
    /// This and the rest are of the entry that it stands for.
    parts: u32,
    holders: u32,
    /// Any step planned from now on finds this prefix in it.
    key: Option<Key>,
    /// A request has found it in the prefix cache.
    was_hit: bool,
}

/// A block that nobody holds is idle if it keeps a prefix, and otherwise empty. Both are free. All sizes count
/// blocks.
///
/// A CPU commits KV memory as it is first touched. So resident empty blocks are reused before any
/// others, and past `idle_limit` or `capacity` so are idle ones.
#[derive(Debug)]
pub(crate) struct BlockPool {
    size: usize,
    /// How many blocks may be held or idle now.
    capacity: usize,
    idle_limit: usize,
    resident: usize,
    /// The blocks that have ever been used.
    blocks: Vec<Block>,
    empty: Vec<BlockId>,
    by_key: HashMap<Key, BlockId>,
    /// Of the cached snapshots that lie at the end of a prompt.
    turns: HashMap<BlockId, Turn>,
    idle: Idle,
    /// Counts of steps.
    planned: u64,
    ended: u64,
    /// The states that steps in flight are the first to write, by step.
    unwritten: VecDeque<(u64, BlockId)>,
}

impl BlockPool {
    pub(super) fn new(size: usize, idle_limit: usize) -> Self {
        let reserved = size.min(RESERVED);
        Self {
            size,
            capacity: size,
            idle_limit,
            resident: 0,
            blocks: Vec::with_capacity(reserved),
            empty: Vec::with_capacity(reserved),
            by_key: HashMap::with_capacity(2 * reserved),
            turns: HashMap::new(),
            idle: Idle::with_capacity(reserved),
            planned: 0,
            ended: 0,
            unwritten: VecDeque::new(),
        }
    }

    pub(crate) fn used(&self) -> usize {
        self.blocks.len() - self.empty.len() - self.idle()
    }

    pub(crate) fn free(&self) -> usize {
        self.capacity.saturating_sub(self.used())
    }

    pub(crate) fn capacity(&self) -> usize {
        self.capacity
    }

    pub(crate) fn set_capacity(&mut self, blocks: usize) {
        self.capacity = blocks.min(self.size);
    }

    pub(crate) fn resident(&self) -> usize {
        self.resident
    }

    pub(super) fn set_written(&mut self, entry: BlockId) {
        let mut newly = 0;
        self.for_parts(entry, |block| newly += usize::from(!std::mem::replace(&mut block.is_resident, true)));
        self.resident += newly;
    }

    /// The same, once the newest step has ended.
    pub(super) fn set_written_by_step(&mut self, entry: BlockId) {
        self.unwritten.push_back((self.planned, entry));
    }

    pub(crate) fn plan_step(&mut self) {
        self.planned += 1;
    }

    pub(crate) fn end_step(&mut self) {
        self.ended += 1;
        while let Some(&(_, entry)) = self.unwritten.front().filter(|(step, _)| *step == self.ended) {
            self.unwritten.pop_front();
            self.set_written(entry);
        }
    }

    pub(crate) fn idle(&self) -> usize {
        self.idle.blocks
    }

    /// The idle blocks that running requests would like to keep.
    pub(crate) fn pinned(&self) -> usize {
        self.idle.pinned
    }

    pub(super) fn is_held(&self, entry: BlockId) -> bool {
        self.blocks[entry.0 as usize].holders > 0
    }

    pub(super) fn is_shared(&self, entry: BlockId) -> bool {
        self.blocks[entry.0 as usize].holders > 1
    }

    pub(super) fn is_cached(&self, entry: BlockId) -> bool {
        self.blocks[entry.0 as usize].key.is_some()
    }

    pub(super) fn find(&self, key: &Key) -> Option<BlockId> {
        self.by_key.get(key).copied()
    }

    fn parts(&self, entry: BlockId) -> impl Iterator<Item = BlockId> {
        std::iter::successors(Some(entry), |id| self.blocks[id.0 as usize].next_part)
    }

    fn for_parts(&mut self, entry: BlockId, mut change: impl FnMut(&mut Block)) {
        let mut part = Some(entry);
        while let Some(block) = part.map(|id| self.block(id)) {
            change(block);
            part = block.next_part;
        }
    }

    /// Becomes one more holder of an entry that [`Self::find`] gave, and appends it to `table`.
    pub(super) fn share(&mut self, entry: BlockId, table: &mut Vec<BlockId>) {
        if !self.is_held(entry) {
            self.leave_idle(entry);
        }
        let first = self.block(entry);
        (first.holders, first.was_hit) = (first.holders + 1, true);
        table.extend(self.parts(entry));
    }

    /// Appends a new entry of `parts` blocks to `table`. That many must be free.
    pub(super) fn take(&mut self, parts: usize, table: &mut Vec<BlockId>) {
        assert!(parts <= self.free(), "the KV pool is overdrawn");
        let start = table.len();
        table.extend((0..parts).map(|_| self.take_block()));
        for (index, &id) in table.iter().enumerate().skip(start) {
            self.block(id).next_part = table.get(index + 1).copied();
        }
        let first = self.block(table[start]);
        (first.parts, first.holders, first.was_hit) = (parts as u32, 1, false);
    }

    fn take_block(&mut self) -> BlockId {
        let may_grow = self.idle() < self.free() && self.idle() <= self.idle_limit;
        let has_spare = self.empty.last().is_some_and(|id| self.blocks[id.0 as usize].is_resident);
        if let Some(oldest) = self.idle.oldest.filter(|_| !has_spare && !may_grow) {
            self.forget(oldest);
        }
        self.empty.pop().unwrap_or_else(|| {
            self.blocks.push(Block::default());
            BlockId(self.blocks.len() as u32 - 1)
        })
    }

    /// Stops being a holder of an entry.
    pub(super) fn give_back(&mut self, entry: BlockId) {
        let first = self.block(entry);
        first.holders -= 1;
        match (first.holders, first.key) {
            (0, None) => self.join_empty(entry),
            (0, Some(_)) => self.join_idle(entry, Rank::Recent),
            _ => {}
        }
    }

    /// The same, though the newest step names it. Steps run in order, so a later one may write to it, but its memory
    /// must stay until then.
    pub(super) fn give_back_after_step(&mut self, entry: BlockId) {
        let step = self.planned;
        self.for_parts(entry, |block| block.last_step = step);
        self.give_back(entry);
    }

    /// Offers a held entry to other requests, unless one that is held has the same prefix.
    pub(super) fn offer(&mut self, entry: BlockId, key: Key) {
        // An idle copy would be evicted first, and the prefix lost with it.
        if let Some(copy) = self.find(&key) {
            if self.is_held(copy) {
                return;
            }
            self.block(entry).was_hit = self.block(copy).was_hit;
            self.forget(copy);
        }
        self.by_key.insert(key, entry);
        self.block(entry).key = Some(key);
    }

    /// Moves an idle entry in the order of eviction. One that a request has had a use for is never stale.
    pub(super) fn rank(&mut self, key: &Key, rank: Rank) {
        if let Some(entry) = self.movable(key, rank) {
            self.leave_idle(entry);
            self.join_idle(entry, rank);
        }
    }

    fn movable(&self, key: &Key, rank: Rank) -> Option<BlockId> {
        let is_wanted = |entry: BlockId| self.blocks[entry.0 as usize].was_hit || self.idle.is_pinned(entry);
        self.find(key).filter(|&entry| !(self.is_held(entry) || rank == Rank::Stale && is_wanted(entry)))
    }

    /// Makes a snapshot stale. A reply leaves these far faster than keys, so where idle blocks cost memory, they may
    /// fill only an eighth of the limit.
    pub(super) fn supersede(&mut self, key: &Key) {
        match self.idle_limit < self.size && self.idle() > self.idle_limit / 8 {
            true => self.movable(key, Rank::Stale).into_iter().for_each(|entry| self.forget(entry)),
            false => self.rank(key, Rank::Stale),
        }
    }

    pub(super) fn turn(&self, key: &Key) -> Option<Turn> {
        self.turns.get(&self.find(key)?).copied()
    }

    pub(super) fn set_turn(&mut self, key: &Key, turn: Turn) {
        self.turns.extend(self.find(key).map(|entry| (entry, turn)));
    }

    /// Takes an entry out of the prefix cache. Its holders keep it.
    pub(super) fn forget(&mut self, entry: BlockId) {
        if let Some(key) = self.block(entry).key.take() {
            self.by_key.remove(&key);
            if !self.turns.is_empty() {
                self.turns.remove(&entry);
            }
            if !self.is_held(entry) {
                self.leave_idle(entry);
                self.join_empty(entry);
            }
        }
    }

    pub(crate) fn forget_all(&mut self) {
        (0..self.blocks.len() as u32).rev().for_each(|id| self.forget(BlockId(id)));
    }

    /// Forgets the oldest idle blocks, down to their limit and the capacity.
    pub(crate) fn evict_excess(&mut self) {
        while let Some(oldest) = self.idle.oldest.filter(|_| self.idle() > self.idle_limit.min(self.free())) {
            self.forget(oldest);
        }
    }

    /// Names each longest run of empty blocks that has a resident one, unless the resident ones are no
    /// more than `spare` and within the capacity. A page that straddles blocks goes back only in a run.
    pub(crate) fn discard(&mut self, spare: usize, discard: &mut dyn FnMut(Range<BlockId>)) {
        let is_unneeded = |block: &Block| block.is_resident && block.last_step <= self.ended;
        let unneeded = self.empty.iter().filter(|id| is_unneeded(&self.blocks[id.0 as usize])).count();
        if unneeded <= spare.min(self.free().saturating_sub(self.idle())) {
            return;
        }
        // The lowest come out first, which packs the next requests into few huge pages.
        self.empty.sort_unstable_by_key(|id| std::cmp::Reverse(id.0));
        let is_done = |id: &&BlockId| self.blocks[id.0 as usize].last_step <= self.ended;
        let done: Vec<_> = self.empty.iter().filter(is_done).collect();
        for run in done.chunk_by(|high, low| high.0 == low.0 + 1) {
            let (start, end) = (run[run.len() - 1].0 as usize, run[0].0 as usize + 1);
            if self.blocks[start..end].iter().any(|block| block.is_resident) {
                self.blocks[start..end].iter_mut().for_each(|block| block.is_resident = false);
                let end = if end == self.blocks.len() { self.size } else { end };
                discard(BlockId(start as u32)..BlockId(end as u32));
            }
        }
        self.resident -= unneeded;
    }

    fn block(&mut self, id: BlockId) -> &mut Block {
        &mut self.blocks[id.0 as usize]
    }

    fn join_empty(&mut self, entry: BlockId) {
        let start = self.empty.len();
        self.empty.extend(std::iter::successors(Some(entry), |id| self.blocks[id.0 as usize].next_part));
        self.empty[start..].reverse();
    }

    fn join_idle(&mut self, entry: BlockId, rank: Rank) {
        self.idle.insert(entry, self.blocks[entry.0 as usize].parts as usize, rank);
    }

    fn leave_idle(&mut self, entry: BlockId) {
        self.idle.remove(entry, self.blocks[entry.0 as usize].parts as usize);
    }

    /// Panics unless `held` has each entry once for each of its holders, and every other block is free once.
    #[cfg(test)]
    pub(crate) fn check<'a>(&self, held: impl Iterator<Item = &'a [BlockId]>) {
        let mut holders = vec![0; self.blocks.len()];
        let mut all = self.empty.clone();
        for entry in held {
            assert!(self.parts(entry[0]).eq(entry.iter().copied()));
            let count = &mut holders[entry[0].0 as usize];
            all.extend(entry.iter().filter(|_| *count == 0));
            *count += 1;
        }
        assert!(self.blocks.iter().map(|block| block.holders).eq(holders));
        let block = |id: &BlockId| &self.blocks[id.0 as usize];
        assert!(self.empty.iter().all(|id| block(id).key.is_none()));
        let before = all.len();
        for entry in self.idle.iter() {
            assert!(block(&entry).key.is_some());
            all.extend(self.parts(entry));
        }
        assert_eq!(all.len() - before, self.idle());
        assert!(self.idle.iter().map(|entry| self.idle.is_pinned(entry)).is_sorted());
        all.sort_unstable();
        assert!(all.iter().map(|id| id.0 as usize).eq(0..self.blocks.len()) && all.len() <= self.size);
        assert_eq!(self.blocks.iter().filter(|block| block.key.is_some()).count(), self.by_key.len());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn freed_blocks_are_reused_before_new_ones() {
        let mut pool = BlockPool::new(100, 100);
        let (mut first, mut second) = (Vec::new(), Vec::new());
        pool.take(3, &mut first);
        pool.take(1, &mut second);
        pool.give_back(first[0]);
        pool.take(4, &mut second);
        assert_eq!(second, [3, 0, 1, 2, 4].map(BlockId));
        assert_eq!(pool.free(), 95);
    }
}
