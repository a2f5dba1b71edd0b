//! Block tables: those of a step, and those of a sequence that no scheduler looks after.

use std::ops::Range;

use super::{BlockId, Cache, CacheKind};

/// Where one sequence's entries are in a [`BlockTable`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TableSpan {
    /// The index in [`BlockTable::blocks`] of the first block, straight after the previous sequence's.
    pub start: usize,
    /// The number of the first entry. Only a window's is above 0.
    pub first_entry: usize,
}

/// One cache's blocks in a step: for each sequence, exactly the [entries](super::CacheKind::entries) that it
/// needs.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct BlockTable {
    /// Sequence after sequence, entry after entry, part after part.
    pub blocks: Vec<BlockId>,
    /// One for each of the step's sequences.
    pub spans: Vec<TableSpan>,
    /// The cache's [`parts`](Cache::parts).
    pub parts: usize,
}

impl Clone for BlockTable {
    fn clone(&self) -> Self {
        Self { blocks: self.blocks.clone(), spans: self.spans.clone(), parts: self.parts }
    }

    /// Keeps its memory, since steps are copied on the way to the device.
    fn clone_from(&mut self, other: &Self) {
        self.blocks.clone_from(&other.blocks);
        self.spans.clone_from(&other.spans);
        self.parts = other.parts;
    }
}

impl BlockTable {
    /// One part of an entry of the step's sequence with this index.
    #[inline]
    pub fn block(&self, sequence: usize, entry: usize, part: usize) -> BlockId {
        let TableSpan { start, first_entry } = self.spans[sequence];
        self.blocks[start + (entry - first_entry) * self.parts + part]
    }

    pub(crate) fn clear(&mut self) {
        self.blocks.clear();
        self.spans.clear();
    }

    /// Takes what `positions` need from a sequence's whole table. One that is too short fails validation.
    #[inline]
    pub(crate) fn push(&mut self, Cache { kind, parts }: Cache, positions: Range<usize>, whole: &[BlockId]) {
        let entries = kind.entries(positions);
        self.parts = parts;
        self.spans.push(TableSpan { start: self.blocks.len(), first_entry: entries.start });
        self.blocks
            .extend_from_slice(whole.get(entries.start * parts..entries.end * parts).unwrap_or_default());
    }

    /// Whether it has the form that [`Self::push`] gives.
    pub(crate) fn covers(
        &self,
        cache: Cache,
        sequences: impl ExactSizeIterator<Item = Range<usize>>,
    ) -> bool {
        let mut start = 0;
        self.parts == cache.parts
            && self.spans.len() == sequences.len()
            && self.spans.iter().zip(sequences).all(|(&span, positions)| {
                let entries = cache.kind.entries(positions);
                let wanted = TableSpan { start, first_entry: entries.start };
                start += entries.len() * cache.parts;
                span == wanted
            })
            && start == self.blocks.len()
    }
}

/// One sequence's whole table in each of a program's caches, for benchmarks and tests. A window goes round
/// a ring of blocks, and a state is advanced in place.
#[derive(Clone, Debug, Default)]
pub struct BlockTables(Vec<(Cache, Vec<BlockId>)>);

impl BlockTables {
    fn ring(cache: Cache, context: usize, step_tokens: usize) -> usize {
        if cache.kind == CacheKind::State { cache.parts } else { cache.most_blocks(context, step_tokens) }
    }

    /// How many blocks [`Self::new`] takes.
    pub fn blocks(caches: &[Cache], context: usize, step_tokens: usize) -> usize {
        caches.iter().map(|&cache| Self::ring(cache, context, step_tokens)).sum()
    }

    /// Tables for up to `context` tokens, in steps of up to `step_tokens`, with blocks from `pool`.
    pub fn new(
        caches: &[Cache],
        context: usize,
        step_tokens: usize,
        pool: &mut impl Iterator<Item = BlockId>,
    ) -> Self {
        let table = |&cache: &Cache| {
            let ring: Vec<_> = pool.by_ref().take(Self::ring(cache, context, step_tokens)).collect();
            let length = ring.len().max(cache.parts * cache.kind.entries(0..context).end);
            (cache, ring.into_iter().cycle().take(length).collect())
        };
        Self(caches.iter().map(table).collect())
    }

    /// What [`Step::push_sequence`](crate::Step::push_sequence) takes.
    pub fn iter(&self) -> impl Iterator<Item = (Cache, &[BlockId])> {
        self.0.iter().map(|(cache, blocks)| (*cache, &blocks[..]))
    }

    /// Takes the first `entries` from another sequence, as a hit in the prefix cache does. States stay apart.
    pub fn share_prefix(&mut self, other: &Self, entries: usize) {
        for ((cache, own), (_, shared)) in self.0.iter_mut().zip(&other.0) {
            let blocks = if cache.kind == CacheKind::State { 0 } else { entries * cache.parts };
            own[..blocks].copy_from_slice(&shared[..blocks]);
        }
    }
}
