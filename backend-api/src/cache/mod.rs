//! What a sequence keeps from one step to the next, and how that is paged.
//!
//! There is one pool of equal blocks. Each kind of cache in a program has its own table of them, whose
//! entries hold [`BLOCK_TOKENS`] tokens of all its layers. Kinds differ in size, so an entry of a larger kind
//! is several blocks, its parts, and each layer, or each head of a recurrent one, lies in one part.

mod kv;
mod pool;
mod state;
mod table;

use std::ops::Range;

pub use self::kv::{KvFormat, KvGroup, KvGroupId, KvLayer};
pub(crate) use self::pool::divide;
pub use self::pool::{PagePlace, PoolLayout};
pub use self::state::{StateGroup, StateLayer};
pub use self::table::{BlockTable, BlockTables, TableSpan};

/// Tokens in a block of the KV cache.
pub const BLOCK_TOKENS: usize = 16;

/// A block of the pool, below [`Limits::blocks`](crate::Limits::blocks). Where its present owner has not
/// written, it may hold anything: NaN, or another kind of cache's bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct BlockId(pub u32);

/// What a cache remembers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum CacheKind {
    /// Every token. Entry `i` starts at position `i * BLOCK_TOKENS`.
    Full,
    /// The same, but a query sees only this many keys, its own included. A step names no entry that lies
    /// wholly before its first query's window, since those blocks may have another owner.
    Window(usize),
    /// A recurrent state, which has one size at any length. A step reads it from entry 0, unless it starts at
    /// position 0, and leaves it in entry 1. The two may be the same blocks.
    State,
}

impl CacheKind {
    /// The first position that the query at `position` sees.
    pub fn first_key(self, position: usize) -> usize {
        match self {
            Self::Full | Self::State => 0,
            Self::Window(keys) => (position + 1).saturating_sub(keys),
        }
    }

    /// The entries that a step needs, to compute `positions` of a sequence.
    pub fn entries(self, positions: Range<usize>) -> Range<usize> {
        match self {
            Self::State => 0..2,
            _ => self.first_key(positions.start) / BLOCK_TOKENS..positions.end.div_ceil(BLOCK_TOKENS),
        }
    }

    /// The most [entries](Self::entries) that a step of up to `tokens` needs, within `context`.
    pub fn most_entries(self, context: usize, tokens: usize) -> usize {
        let all = context.div_ceil(BLOCK_TOKENS);
        match self {
            Self::Full => all,
            // The first key may be the last of its block.
            Self::Window(keys) => {
                all.min(keys.saturating_add(tokens).saturating_sub(2).div_ceil(BLOCK_TOKENS) + 1)
            }
            Self::State => 2,
        }
    }
}

/// One of a program's caches.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cache {
    /// What it remembers.
    pub kind: CacheKind,
    /// Blocks in an entry of its table.
    pub parts: usize,
}

impl Cache {
    /// The one cache of a model whose layers all see every token.
    pub const FULL: Self = Self { kind: CacheKind::Full, parts: 1 };

    /// The most blocks that a sequence needs for a step of up to `tokens`, within `context`.
    pub fn most_blocks(self, context: usize, tokens: usize) -> usize {
        self.parts * self.kind.most_entries(context, tokens)
    }
}

/// An index into [`Program::caches`](crate::Program::caches) and [`Step::tables`](crate::Step::tables).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct CacheId(pub(crate) usize);

impl CacheId {
    /// The position in those lists.
    pub fn index(self) -> usize {
        self.0
    }
}

/// Which blocks hold a layer. All the layers of a group are in one cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct CachePart {
    /// Whose table names them.
    pub cache: CacheId,
    /// Which block of each entry.
    pub part: usize,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_most_entries_of_a_window_are_reached_and_never_passed() {
        for (keys, tokens) in [(1, 1), (2, 1), (16, 1), (17, 1), (18, 1), (40, 7), (40, 64)] {
            let kind = CacheKind::Window(keys);
            let most = (0..300).map(|start| kind.entries(start..start + tokens).len()).max();
            assert_eq!(Some(kind.most_entries(1000, tokens)), most, "{keys} keys, {tokens} tokens");
        }
    }
}
