//! The order in which entries that nobody holds are evicted.

use everyarch_backend_api::BlockId;

/// A place in that order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Rank {
    /// Before all others.
    Stale,
    /// After all others that are not pinned.
    Recent,
    /// After all others. The keys that it goes with are in use, so it is as recent as they are.
    Pinned,
}

#[derive(Clone, Copy, Debug, Default)]
struct Link {
    older: Option<BlockId>,
    newer: Option<BlockId>,
    is_pinned: bool,
}

/// A list that is linked through each entry's first block.
#[derive(Debug, Default)]
pub(super) struct Idle {
    links: Vec<Link>,
    pub(super) oldest: Option<BlockId>,
    oldest_pinned: Option<BlockId>,
    newest: Option<BlockId>,
    /// In all its entries, and in the pinned ones.
    pub(super) blocks: usize,
    pub(super) pinned: usize,
}

impl Idle {
    pub(super) fn with_capacity(blocks: usize) -> Self {
        Self { links: Vec::with_capacity(blocks), ..Self::default() }
    }

    /// Of an entry in the list.
    pub(super) fn is_pinned(&self, entry: BlockId) -> bool {
        self.links[entry.0 as usize].is_pinned
    }

    pub(super) fn insert(&mut self, entry: BlockId, parts: usize, rank: Rank) {
        let (index, is_pinned) = (entry.0 as usize, rank == Rank::Pinned);
        let newer = match rank {
            Rank::Stale => self.oldest,
            Rank::Recent => self.oldest_pinned,
            Rank::Pinned => None,
        };
        let older = newer.map_or(self.newest, |newer| self.links[newer.0 as usize].older);
        self.links.resize(self.links.len().max(index + 1), Link::default());
        self.links[index].is_pinned = is_pinned;
        self.link(older, Some(entry));
        self.link(Some(entry), newer);
        self.blocks += parts;
        if is_pinned {
            self.pinned += parts;
            self.oldest_pinned.get_or_insert(entry);
        }
    }

    pub(super) fn remove(&mut self, entry: BlockId, parts: usize) {
        let Link { older, newer, is_pinned } = self.links[entry.0 as usize];
        self.link(older, newer);
        self.blocks -= parts;
        self.pinned -= if is_pinned { parts } else { 0 };
        if self.oldest_pinned == Some(entry) {
            self.oldest_pinned = newer;
        }
    }

    /// Makes two entries neighbours. `None` is the end of the list.
    fn link(&mut self, older: Option<BlockId>, newer: Option<BlockId>) {
        match older {
            Some(older) => self.links[older.0 as usize].newer = newer,
            None => self.oldest = newer,
        }
        match newer {
            Some(newer) => self.links[newer.0 as usize].older = older,
            None => self.newest = older,
        }
    }

    /// Oldest first.
    #[cfg(test)]
    pub(super) fn iter(&self) -> impl Iterator<Item = BlockId> {
        std::iter::successors(self.oldest, |id| self.links[id.0 as usize].newer)
    }
}
