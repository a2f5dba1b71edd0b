//! What a pool of blocks holds, in tokens and in requests.

use everyarch_backend_api::{BLOCK_TOKENS, Bytes, Cache, CacheKind, STEPS_IN_FLIGHT};

use super::state::SNAPSHOTS;

/// The longest request leaves room for prompt chunks of this many tokens, or of its window if that is less.
const LEAST_CHUNK: usize = 256;

/// The size of a model's KV pool.
///
/// A token here is one that every layer keeps. Layers with a sliding window give theirs back, so a long request
/// of such a model takes fewer of the pool's tokens than it has.
///
/// A recurrent model's pool has one state beside its tokens. Each further sequence or snapshot takes
/// [its state](Self::state_tokens) out of them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct KvPool {
    caches: Vec<Cache>,
    blocks: usize,
}

impl KvPool {
    /// A pool of `blocks` for a program's caches.
    pub fn new(caches: &[Cache], blocks: usize) -> Self {
        Self { caches: caches.to_vec(), blocks }
    }

    /// The smallest pool of at least this many tokens in which a request can run.
    pub(crate) fn of_tokens(caches: &[Cache], tokens: usize) -> Self {
        let pool = Self::new(caches, 0);
        let blocks =
            tokens.div_ceil(BLOCK_TOKENS).saturating_mul(pool.parts()).saturating_add(pool.state_blocks());
        Self { blocks: blocks.max(pool.request_blocks(1)), ..pool }
    }

    /// Its blocks, which all kinds of cache share.
    pub fn blocks(&self) -> usize {
        self.blocks
    }

    /// Its size in tokens.
    pub fn tokens(&self) -> usize {
        self.tokens_in(self.blocks)
    }

    /// The memory of one token, given that of a block.
    pub fn token_bytes(&self, block: Bytes) -> Bytes {
        Bytes((block * self.parts()).0 / BLOCK_TOKENS as u64)
    }

    /// The blocks of one sequence's recurrent state, which are 0 if the model has none.
    pub fn state_blocks(&self) -> usize {
        self.caches.iter().filter(|cache| cache.kind == CacheKind::State).map(|cache| cache.parts).sum()
    }

    /// How many tokens take as much of the pool as one state.
    pub fn state_tokens(&self) -> usize {
        self.state_blocks() * BLOCK_TOKENS / self.parts()
    }

    /// How many requests of `length` tokens can decode at once, if they share no prefix.
    pub fn requests(&self, length: usize) -> usize {
        self.blocks / self.request_blocks(length).max(1)
    }

    /// The most tokens in a request that has the pool to itself. If all layers have a window that fits, there is
    /// no limit but `usize::MAX`.
    pub fn longest_request(&self) -> usize {
        let fits = |length| {
            let blocks = |cache: &Cache| {
                let chunk = least_chunk(cache.kind);
                cache.parts.saturating_mul(cache.kind.most_entries(length, chunk))
            };
            self.paged().map(blocks).fold(self.state_blocks(), usize::saturating_add) <= self.blocks
        };
        let bits = (0..usize::BITS).rev().map(|bit| 1 << bit);
        bits.fold(0, |length, bit| if fits(length | bit) { length | bit } else { length })
    }

    /// The blocks that a request of `length` tokens needs to decode.
    pub(crate) fn request_blocks(&self, length: usize) -> usize {
        self.state_blocks()
            + self.paged().map(|cache| cache.most_blocks(length, STEPS_IN_FLIGHT)).sum::<usize>()
    }

    /// The blocks that such a request leaves for the prefix cache, or holds at its end.
    pub(crate) fn written_blocks(&self, length: usize) -> usize {
        let paged: usize = self.paged().map(|cache| cache.most_blocks(length, length)).sum();
        paged + self.state_blocks() + self.snapshot_blocks()
    }

    /// The blocks of all the snapshots that one chat has a use for.
    pub(crate) fn snapshot_blocks(&self) -> usize {
        SNAPSHOTS * self.state_blocks()
    }

    pub(crate) fn tokens_in(&self, blocks: usize) -> usize {
        blocks.saturating_sub(self.state_blocks()) * BLOCK_TOKENS / self.parts()
    }

    /// The blocks for [`BLOCK_TOKENS`] tokens of every layer.
    pub(crate) fn parts(&self) -> usize {
        self.paged().map(|cache| cache.parts).sum::<usize>().max(1)
    }

    fn paged(&self) -> impl Iterator<Item = &Cache> {
        self.caches.iter().filter(|cache| cache.kind != CacheKind::State)
    }

    /// In the program's order.
    pub(crate) fn caches(&self) -> &[Cache] {
        &self.caches
    }
}

/// The tokens that a request's steps in flight have room for, however tight the pool.
pub(super) fn least_chunk(kind: CacheKind) -> usize {
    match kind {
        CacheKind::Window(keys) => keys.clamp(STEPS_IN_FLIGHT, LEAST_CHUNK),
        CacheKind::Full | CacheKind::State => STEPS_IN_FLIGHT,
    }
}
