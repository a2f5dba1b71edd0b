//! The model's caches: keys and values, which are paged, and recurrent state. All draw on one pool of blocks with
//! one order of eviction.

mod block_pool;
mod capacity;
mod idle;
mod paged;
mod prefix;
mod state;
mod tables;

use everyarch_backend_api::{Cache, CacheKind};

pub(super) use self::block_pool::BlockPool;
pub use self::capacity::KvPool;
use self::idle::Rank;
pub(crate) use self::prefix::Chain;
pub(super) use self::prefix::Prefix;
pub(super) use self::tables::Tables;

/// A chat's next turn may branch this many blocks early, since templates rewrite the end of a turn.
const BRANCH_SLACK: usize = 2;

/// A program has at most one cache of each kind.
fn kind_index(kind: CacheKind) -> usize {
    match kind {
        CacheKind::Full => 0,
        CacheKind::Window(_) => 1,
        CacheKind::State => 2,
    }
}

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
    by_kind: [Option<Cache>; 3],
}

impl Caches {
    pub(super) fn new(caches: &[Cache], blocks: usize, idle_limit: usize) -> Self {
        let mut by_kind = [None; 3];
        for &cache in caches {
            assert!(by_kind[kind_index(cache.kind)].replace(cache).is_none());
        }
        Self { pool: BlockPool::new(blocks, idle_limit), size: KvPool::new(caches, blocks), by_kind }
    }

    pub(super) fn window(&self) -> Option<usize> {
        match self.by_kind[1]?.kind {
            CacheKind::Window(keys) => Some(keys),
            CacheKind::Full | CacheKind::State => None,
        }
    }

    fn kinds(&self) -> impl Iterator<Item = CacheKind> + use<> {
        self.by_kind.into_iter().flatten().map(|cache| cache.kind)
    }

    /// The longest start of `prefix` that every cache can serve.
    pub(super) fn lookup(&self, prefix: Prefix<'_>) -> Hit {
        let is_cached = |kind, block| self.pool.find(&prefix.key(kind, block)).is_some();
        let last_of = |limit: usize, is_there: &dyn Fn(usize) -> bool| {
            (0..limit).rfind(|&block| is_there(block)).map_or(0, |block| block + 1)
        };
        let branch = match self.by_kind[0] {
            Some(_) => (0..prefix.len()).take_while(|&block| is_cached(CacheKind::Full, block)).count(),
            None => last_of(prefix.len(), &|block| self.kinds().any(|kind| is_cached(kind, block))),
        };
        // A cache that shortens the hit may leave another with a length that it cannot serve.
        let mut blocks = branch;
        loop {
            let hit = self.kinds().fold(blocks, |limit, kind| match kind {
                CacheKind::Full => limit,
                CacheKind::Window(keys) => paged::longest_hit(keys, limit, |block| is_cached(kind, block)),
                CacheKind::State => last_of(limit, &|block| is_cached(kind, block)),
            });
            if std::mem::replace(&mut blocks, hit) == hit {
                return Hit { blocks, branch };
            }
        }
    }

    /// Takes all of a prefix out of the prefix cache.
    pub(super) fn forget(&mut self, prefix: Prefix<'_>) {
        for kind in self.kinds() {
            for block in 0..prefix.len() {
                self.pool
                    .find(&prefix.key(kind, block))
                    .into_iter()
                    .for_each(|entry| self.pool.forget(entry));
            }
        }
    }
}
