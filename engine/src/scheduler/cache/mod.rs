//! The model's caches. Each kind has a manager, and all draw on one pool of blocks with one order of eviction.

mod block_pool;
mod capacity;
mod full;
mod manager;
mod prefix;
mod state;
mod tables;
mod window;

use everyarch_backend_api::{BlockId, Cache, CacheKind};

pub(super) use self::block_pool::BlockPool;
pub use self::capacity::KvPool;
use self::manager::{Manager, manager};
pub(crate) use self::prefix::Chain;
pub(super) use self::prefix::Prefix;
pub(super) use self::tables::Tables;

/// The most caches that a program has: one of each kind.
const KINDS: usize = 3;

/// How much of a request's prefix it need not compute, in blocks.
#[derive(Clone, Copy, Debug)]
pub(super) struct Hit {
    /// Every cache can serve this many.
    pub(super) blocks: usize,
    /// An earlier request had this many in common with it, though some cache may have kept too little of them.
    pub(super) branch: usize,
}

#[derive(Debug)]
pub(super) struct Caches {
    pub(super) pool: BlockPool,
    pub(super) size: KvPool,
    /// In the program's order.
    kinds: Vec<(Cache, Box<dyn Manager>)>,
}

impl Caches {
    pub(super) fn new(caches: &[Cache], blocks: usize, idle_limit: usize) -> Self {
        assert!(caches.len() <= KINDS);
        Self {
            pool: BlockPool::new(blocks, idle_limit),
            size: KvPool::new(caches, blocks),
            kinds: caches.iter().map(|&cache| (cache, manager(cache.kind))).collect(),
        }
    }

    pub(super) fn window(&self) -> Option<usize> {
        self.kinds.iter().find_map(|(cache, _)| match cache.kind {
            CacheKind::Window(keys) => Some(keys),
            CacheKind::Full | CacheKind::State => None,
        })
    }

    /// The entry of a cache that ends with one of a prefix's blocks.
    fn find(&self, cache: usize, prefix: Prefix<'_>, block: usize) -> Option<BlockId> {
        self.pool.find(&prefix.key(cache, block))
    }

    /// The longest start of `prefix` that every cache can serve.
    pub(super) fn lookup(&self, prefix: Prefix<'_>) -> Hit {
        let is_cached = |cache, block| self.find(cache, prefix, block).is_some();
        // A cache that shortens the hit may leave another with a length that it cannot serve.
        let (mut blocks, mut agreed) = (prefix.len(), 0);
        for (index, (_, manager)) in self.kinds.iter().enumerate().cycle() {
            let hit = manager.longest_hit(blocks, &|block| is_cached(index, block));
            (blocks, agreed) = (hit, if hit == blocks { agreed + 1 } else { 1 });
            if agreed == self.kinds.len() {
                break;
            }
        }

        let mut rest = blocks..prefix.len();
        let branch = match self.kinds.iter().position(|(cache, _)| cache.kind == CacheKind::Full) {
            Some(full) => rest.find(|&block| !is_cached(full, block)).unwrap_or(prefix.len()),
            None => {
                let is_seen = |&block: &usize| (0..self.kinds.len()).any(|cache| is_cached(cache, block));
                rest.rfind(is_seen).map_or(blocks, |block| block + 1)
            }
        };
        Hit { blocks, branch }
    }

    /// Takes all of a prefix out of the prefix cache.
    pub(super) fn forget(&mut self, prefix: Prefix<'_>) {
        for cache in 0..self.kinds.len() {
            for block in 0..prefix.len() {
                self.find(cache, prefix, block).into_iter().for_each(|entry| self.pool.forget(entry));
            }
        }
    }
}
