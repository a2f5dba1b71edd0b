//! The KV cache's blocks: who holds them, and which prefixes they keep.

use std::collections::HashMap;
use std::ops::Range;

use everyarch_backend_api::BlockId;

use super::prefix::BlockHash;

/// Blocks whose records are allocated up front. A larger pool's grow as it is used.
const RESERVED: usize = 1 << 15;

/// What a block is good for, to a request that did not compute it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Content {
    /// Nothing.
    Private,
    /// A running request is going to compute this prefix into it.
    Promised(BlockHash),
    /// Any step planned from now on finds this prefix in it.
    Cached(BlockHash),
}

#[derive(Debug)]
struct Block {
    holders: u32,
    content: Content,
    /// It has been written, and not discarded since.
    is_resident: bool,
    /// Its neighbours among the idle blocks.
    older: Option<BlockId>,
    newer: Option<BlockId>,
}

/// A block that nobody holds is idle if it keeps a prefix, and otherwise empty. Both are free.
///
/// A CPU commits KV memory as it is first touched. So resident empty blocks are reused before any
/// others, and past `idle_limit` or `capacity` so are idle ones.
#[derive(Debug)]
pub(super) struct BlockPool {
    size: usize,
    /// How many blocks may be held or idle now.
    capacity: usize,
    idle_limit: usize,
    resident: usize,
    /// The blocks that have ever been used.
    blocks: Vec<Block>,
    empty: Vec<BlockId>,
    by_hash: HashMap<BlockHash, BlockId>,
    idle: usize,
    oldest: Option<BlockId>,
    newest: Option<BlockId>,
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
            by_hash: HashMap::with_capacity(2 * reserved),
            idle: 0,
            oldest: None,
            newest: None,
        }
    }

    pub(super) fn used(&self) -> usize {
        self.blocks.len() - self.empty.len() - self.idle
    }

    pub(super) fn free(&self) -> usize {
        self.capacity.saturating_sub(self.used())
    }

    pub(super) fn capacity(&self) -> usize {
        self.capacity
    }

    pub(super) fn set_capacity(&mut self, blocks: usize) {
        self.capacity = blocks.min(self.size);
    }

    pub(super) fn resident(&self) -> usize {
        self.resident
    }

    pub(super) fn set_written(&mut self, id: BlockId) {
        self.resident += usize::from(!std::mem::replace(&mut self.block(id).is_resident, true));
    }

    pub(super) fn idle(&self) -> usize {
        self.idle
    }

    pub(super) fn content(&self, id: BlockId) -> Content {
        self.blocks[id.0 as usize].content
    }

    pub(super) fn is_held(&self, id: BlockId) -> bool {
        self.blocks[id.0 as usize].holders > 0
    }

    /// The blocks of the longest start of `chain` that is cached or promised.
    pub(super) fn find(&self, chain: &[BlockHash]) -> impl Iterator<Item = BlockId> {
        chain.iter().map_while(|hash| self.by_hash.get(hash).copied())
    }

    /// Becomes one more holder of a block that [`Self::find`] gave.
    pub(super) fn share(&mut self, id: BlockId) {
        if !self.is_held(id) {
            self.leave_idle(id);
        }
        self.block(id).holders += 1;
    }

    /// Appends `count` private blocks to `table`. That many must be free.
    pub(super) fn take(&mut self, count: usize, table: &mut Vec<BlockId>) {
        assert!(count <= self.free(), "the KV pool is overdrawn");
        for _ in 0..count {
            let may_grow = self.idle < self.free() && self.idle <= self.idle_limit;
            let has_spare = self.empty.last().is_some_and(|id| self.blocks[id.0 as usize].is_resident);
            if let Some(oldest) = self.oldest.filter(|_| !has_spare && !may_grow) {
                self.forget(oldest);
            }
            let id = self.empty.pop().unwrap_or_else(|| {
                self.blocks.push(Block {
                    holders: 0,
                    content: Content::Private,
                    is_resident: false,
                    older: None,
                    newer: None,
                });
                BlockId(self.blocks.len() as u32 - 1)
            });
            self.block(id).holders = 1;
            table.push(id);
        }
    }

    /// Empties `table`, from its end. So a prefix outlasts what follows it, and empty blocks come out
    /// again in their order, which keeps neighbours together.
    pub(super) fn give_back(&mut self, table: &mut Vec<BlockId>) {
        for id in table.drain(..).rev() {
            let block = self.block(id);
            block.holders -= 1;
            match (block.holders, block.content) {
                (0, Content::Private) => self.empty.push(id),
                (0, _) => self.join_idle(id),
                _ => {}
            }
        }
    }

    /// Offers a held block to other requests, unless another block has the same prefix.
    pub(super) fn offer(&mut self, id: BlockId, content: Content) {
        if let Content::Promised(hash) | Content::Cached(hash) = content
            && *self.by_hash.entry(hash).or_insert(id) == id
        {
            self.block(id).content = content;
        }
    }

    /// Takes a block out of the cache. Its holders keep it.
    pub(super) fn forget(&mut self, id: BlockId) {
        let content = std::mem::replace(&mut self.block(id).content, Content::Private);
        if let Content::Promised(hash) | Content::Cached(hash) = content {
            self.by_hash.remove(&hash);
            if !self.is_held(id) {
                self.leave_idle(id);
                self.empty.push(id);
            }
        }
    }

    pub(super) fn forget_all(&mut self) {
        (0..self.blocks.len() as u32).rev().for_each(|id| self.forget(BlockId(id)));
    }

    /// Forgets the oldest idle blocks, down to their limit and the capacity.
    pub(super) fn evict_excess(&mut self) {
        while let Some(oldest) = self.oldest.filter(|_| self.idle > self.idle_limit.min(self.free())) {
            self.forget(oldest);
        }
    }

    /// Names each longest run of empty blocks that has a resident one, unless the resident ones are no
    /// more than `spare` and within the capacity. A page that straddles blocks goes back only in a run.
    pub(super) fn discard(&mut self, spare: usize, discard: &mut dyn FnMut(Range<BlockId>)) {
        let unneeded = self.empty.iter().filter(|id| self.blocks[id.0 as usize].is_resident).count();
        if unneeded <= spare.min(self.free().saturating_sub(self.idle)) {
            return;
        }
        // The lowest come out first, which packs the next requests into few huge pages.
        self.empty.sort_unstable_by_key(|id| std::cmp::Reverse(id.0));
        for run in self.empty.chunk_by(|high, low| high.0 == low.0 + 1) {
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

    fn join_idle(&mut self, id: BlockId) {
        let older = self.newest.replace(id);
        match older {
            Some(older) => self.block(older).newer = Some(id),
            None => self.oldest = Some(id),
        }
        self.block(id).older = older;
        self.idle += 1;
    }

    fn leave_idle(&mut self, id: BlockId) {
        let block = self.block(id);
        let (older, newer) = (block.older.take(), block.newer.take());
        match older {
            Some(older) => self.block(older).newer = newer,
            None => self.oldest = newer,
        }
        match newer {
            Some(newer) => self.block(newer).older = older,
            None => self.newest = older,
        }
        self.idle -= 1;
    }

    /// Panics unless `held` has each block once for each of its holders, and every other is free once.
    #[cfg(test)]
    pub(super) fn check(&self, held: impl Iterator<Item = BlockId>) {
        let mut counts = vec![(0, 0); self.blocks.len()];
        held.for_each(|id| counts[id.0 as usize].0 += 1);
        let idle: Vec<_> =
            std::iter::successors(self.oldest, |id| self.blocks[id.0 as usize].newer).collect();
        assert!(idle.iter().all(|&id| matches!(self.content(id), Content::Cached(_))));
        assert!(self.empty.iter().all(|&id| self.content(id) == Content::Private));
        idle.iter().chain(&self.empty).for_each(|id| counts[id.0 as usize].1 += 1);
        for (block, counts) in self.blocks.iter().zip(counts) {
            assert_eq!(counts, (block.holders, u32::from(block.holders == 0)));
        }
        let offered = self.blocks.iter().filter(|block| block.content != Content::Private).count();
        assert!(offered == self.by_hash.len() && idle.len() == self.idle && self.blocks.len() <= self.size);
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
        pool.give_back(&mut first);
        pool.take(4, &mut second);
        assert_eq!(second, [3, 0, 1, 2, 4].map(BlockId));
        assert_eq!(pool.free(), 95);
    }
}
