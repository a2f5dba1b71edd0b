//! Keys and values, in entries of [`BLOCK_TOKENS`] tokens. A complete entry never changes, and the prefix cache has
//! it under the name of its block.
//!
//! Under a sliding window, a request gives back the entries that the window has passed, and a hit needs only the
//! last ones of a prefix. Full attention is a window that passes nothing.

use std::ops::Range;

use everyarch_backend_api::{BLOCK_TOKENS, BlockId, Cache, CacheKind, STEPS_IN_FLIGHT};

use super::capacity::least_chunk;
use super::{BRANCH_SLACK, BlockPool, Caches, Prefix, Rank};
use crate::scheduler::forecast::Growth;
use crate::scheduler::progress::Progress;

/// In place of a block that the request does not hold. A step that names it fails validation.
const NO_BLOCK: BlockId = BlockId(u32::MAX);

/// The first entry that a step from `position` reads. No later step reads one before it.
fn first_needed(kind: CacheKind, position: usize) -> usize {
    kind.first_key(position) / BLOCK_TOKENS
}

/// The longest prefix, of up to `limit` blocks, whose last `keys` are all cached.
pub(super) fn longest_hit(keys: usize, mut limit: usize, is_cached: impl Fn(usize) -> bool) -> usize {
    // A gap rules out every prefix whose window has it, so each miss skips up to a whole window.
    let gap = |hit: usize| {
        let first = first_needed(CacheKind::Window(keys), hit * BLOCK_TOKENS).min(hit.saturating_sub(1));
        (first..hit).find(|&block| !is_cached(block))
    };
    while let Some(block) = gap(limit) {
        limit = block;
    }
    limit
}

/// One request's table in one cache. All numbers count entries.
#[derive(Debug)]
pub(super) struct PagedTable {
    cache: Cache,
    /// From entry 0 on, part after part.
    pub(super) blocks: Vec<BlockId>,
    held: Range<usize>,
    /// The most that it may hold at once. This is what shrinks a prompt's chunks to fit the pool.
    quota: usize,
    /// The most that it holds while it decodes.
    decoding: usize,
    /// The first this many are not counted as its own: it skipped them, or others held them already.
    borrowed: usize,
    /// The first this many have been offered to the prefix cache, or never will be.
    offered: usize,
    /// The first this many have their final place in the order of eviction.
    ranked: usize,
}

impl PagedTable {
    /// For a request that resumes after `hit` blocks, in steps of up to `step_tokens`.
    pub(super) fn new(
        cache: Cache,
        caches: &Caches,
        progress: &Progress,
        hit: usize,
        step_tokens: usize,
    ) -> Self {
        let (Cache { kind, parts }, pool, prefix) = (cache, &caches.pool, progress.prefix());
        let first = first_needed(kind, hit * BLOCK_TOKENS);
        let is_shared =
            |&block: &usize| pool.find(&prefix.key(kind, block)).is_none_or(|entry| pool.is_held(entry));

        // The forecast counts a prompt together with the reply's first period.
        let length = (progress.tokens_now() + BLOCK_TOKENS - 1).min(progress.final_len());
        let spare = pool.capacity().saturating_sub(caches.size.request_blocks(length));
        // Larger chunks get half of what the pool can spare, so that other requests can run beside them.
        let entries = |tokens| kind.most_entries(length, tokens);
        let [half, all] = [spare / 2, spare].map(|blocks| entries(STEPS_IN_FLIGHT) + blocks / parts);
        let for_prompt =
            entries(least_chunk(kind)).clamp(half, all).min(entries(STEPS_IN_FLIGHT * step_tokens));
        let decoding = kind.most_entries(progress.final_len(), STEPS_IN_FLIGHT);
        Self {
            cache,
            blocks: Vec::new(),
            held: first..first,
            quota: for_prompt.max(decoding),
            decoding,
            borrowed: first + (first..hit).filter(is_shared).count(),
            offered: hit,
            ranked: hit,
        }
    }

    fn own(&self) -> usize {
        self.held.end.saturating_sub(self.held.start.max(self.borrowed))
    }

    /// Where its entries should end, for this many tokens.
    fn wanted_end(&self, tokens: usize) -> usize {
        tokens.div_ceil(BLOCK_TOKENS).min(self.held.start + self.quota)
    }

    /// Takes the hit's entries, which must all be cached.
    pub(super) fn open(&mut self, pool: &mut BlockPool, progress: &Progress) {
        let Cache { kind, parts } = self.cache;
        self.blocks.reserve_exact(progress.final_len().div_ceil(BLOCK_TOKENS) * parts);
        self.blocks.resize(self.held.start * parts, NO_BLOCK);
        self.held.end = self.offered;
        for block in self.held.clone() {
            pool.share(
                pool.find(&progress.prefix().key(kind, block)).expect("a hit is cached"),
                &mut self.blocks,
            );
        }
    }

    /// The blocks that it lacks for this many tokens, or `None` if they would pass its quota.
    pub(super) fn blocks_for(&self, tokens: usize) -> Option<usize> {
        let end = tokens.div_ceil(BLOCK_TOKENS);
        (self.wanted_end(tokens) == end).then(|| end.saturating_sub(self.held.end) * self.cache.parts)
    }

    /// Takes entries for the first `tokens`, as far as the quota and the free blocks go. Returns the tokens covered.
    pub(super) fn extend(&mut self, pool: &mut BlockPool, tokens: usize) -> usize {
        while self.held.end < self.wanted_end(tokens) && pool.free() >= self.cache.parts {
            pool.take(self.cache.parts, &mut self.blocks);
            self.held.end += 1;
        }
        self.held.end * BLOCK_TOKENS
    }

    /// Offers the entries of all of `prefix` to the prefix cache.
    pub(super) fn publish(&mut self, pool: &mut BlockPool, prefix: Prefix<'_>) {
        for block in self.offered..prefix.len() {
            pool.offer(self.blocks[block * self.cache.parts], prefix.key(self.cache.kind, block));
        }
        self.offered = self.offered.max(prefix.len());
    }

    /// Gives back what no step after `positions` reads. Later requests are likely to resume after `marks` blocks.
    /// Returns the first end of a step that begins another entry, or leaves one behind.
    pub(super) fn commit(
        &mut self,
        pool: &mut BlockPool,
        prefix: Prefix<'_>,
        positions: Range<usize>,
        marks: [usize; 3],
    ) -> usize {
        let Cache { kind, parts } = self.cache;
        let written = positions.end.div_ceil(BLOCK_TOKENS);
        (positions.start / BLOCK_TOKENS..written)
            .for_each(|entry| pool.set_written(self.blocks[entry * parts]));
        let CacheKind::Window(keys) = kind else { return written * BLOCK_TOKENS + 1 };

        let needed = first_needed(kind, positions.end);
        for entry in self.blocks[self.held.start * parts..needed * parts].chunks_mut(parts) {
            pool.give_back(entry[0]);
            entry.fill(NO_BLOCK);
        }
        (self.held.start, self.offered) = (needed, self.offered.max(needed));
        // A prompt that ends with a whole block has its mark before that block.
        let kept =
            marks.map(|mark| first_needed(kind, mark * BLOCK_TOKENS).saturating_sub(BRANCH_SLACK)..=mark);
        // The request may end at any token, and its next turn then resumes at a block boundary before that.
        while self.ranked + 1 + BRANCH_SLACK < needed {
            if self.ranked < prefix.len() && !kept.iter().any(|entries| entries.contains(&self.ranked)) {
                pool.rank(&prefix.key(kind, self.ranked), Rank::Stale);
            }
            self.ranked += 1;
        }
        (written * BLOCK_TOKENS + 1).min(((needed + 1) * BLOCK_TOKENS - 1).saturating_add(keys))
    }

    /// Gives everything back, from the end. So a prefix outlasts what follows it, and empty blocks come out
    /// again in their order, which keeps neighbours together.
    pub(super) fn close(self, pool: &mut BlockPool) {
        self.held.rev().for_each(|entry| pool.give_back(self.blocks[entry * self.cache.parts]));
    }

    /// About how many blocks it frees: if it leaves, or else once its steps up to `computed` have ended.
    pub(super) fn blocks_coming_back(&self, computed: usize, leaves: bool) -> usize {
        let passed = || first_needed(self.cache.kind, computed) - self.held.start;
        self.cache.parts * if leaves { self.own() } else { passed().min(self.own()) }
    }

    /// How it grows, from the `tokens` that are known to `final_tokens`.
    pub(super) fn growth(&self, is_open: bool, tokens: usize, final_tokens: usize) -> Growth {
        let own =
            |tokens: usize| tokens.div_ceil(BLOCK_TOKENS).saturating_sub(self.borrowed).min(self.decoding);
        Growth {
            parts: self.cache.parts,
            held: self.own(),
            now: if is_open { self.own() } else { self.wanted_end(tokens) - self.borrowed },
            first: own((tokens + BLOCK_TOKENS - 1).min(final_tokens)),
            last: own(final_tokens),
        }
    }

    /// The entries that it holds, each as its blocks. It panics if they are more than its quota.
    #[cfg(test)]
    pub(super) fn entries(&self) -> impl Iterator<Item = &[BlockId]> {
        assert!(self.held.len() <= self.quota);
        self.blocks.chunks(self.cache.parts).skip(self.held.start)
    }
}
