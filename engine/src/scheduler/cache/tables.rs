//! One request's table in each cache.

use std::ops::Range;

use everyarch_backend_api::{BLOCK_TOKENS, BlockId, Cache, CacheKind};

use super::paged::PagedTable;
use super::state::StateTable;
use super::{BlockPool, Caches, Hit, Prefix};
use crate::scheduler::forecast::Growth;
use crate::scheduler::progress::Progress;

#[derive(Debug)]
pub(in crate::scheduler) struct Tables {
    /// Every table has entries for the positions before this one. It is 0 until they are opened.
    covered: usize,
    /// The next step ends here at the latest.
    step_limit: usize,
    /// Most decode steps change no table. These are the first ends of a step that complete an entry, and that
    /// begin one or leave one behind.
    next_offer: usize,
    next_change: usize,
    /// After how many blocks a later request is likely to resume: the end of this one's own hit, where it parts from
    /// earlier requests, and the end of its prompt.
    marks: [usize; 3],
    /// Of full attention, and of a sliding window.
    paged: [Option<PagedTable>; 2],
    state: Option<StateTable>,
}

impl Tables {
    /// The tables of a request that resumes after `hit`, for steps of up to `step_tokens`. They hold nothing
    /// until they are opened. What the prefix cache lacks of the hit is taken to be another request's.
    pub(in crate::scheduler) fn new(
        caches: &Caches,
        progress: &Progress,
        hit: Hit,
        step_tokens: usize,
    ) -> Self {
        let paged = |cache| PagedTable::new(cache, caches, progress, hit.blocks, step_tokens);
        let [full, window, state] = caches.by_kind;
        Self {
            covered: 0,
            step_limit: usize::MAX,
            next_offer: 0,
            next_change: 0,
            marks: [hit.blocks, hit.branch, progress.prefix().len()],
            paged: [full.map(paged), window.map(paged)],
            state: state.map(|cache| StateTable::new(cache.parts, progress, hit)),
        }
    }

    fn paged(&self) -> impl Iterator<Item = &PagedTable> {
        self.paged.iter().flatten()
    }

    fn paged_mut(&mut self) -> impl Iterator<Item = &mut PagedTable> {
        self.paged.iter_mut().flatten()
    }

    /// The tokens that the hit saves.
    pub(in crate::scheduler) fn start(&self) -> usize {
        self.marks[0] * BLOCK_TOKENS
    }

    pub(in crate::scheduler) fn covered(&self) -> usize {
        self.covered
    }

    /// The position that the next step can go up to.
    pub(in crate::scheduler) fn reach(&self) -> usize {
        self.covered.min(self.step_limit)
    }

    /// The free blocks that [`Self::open`] takes, for a request of this many `tokens`.
    pub(in crate::scheduler) fn blocks_to_open(&self, tokens: usize) -> usize {
        self.growth(tokens, tokens).map(|growth| growth.parts * growth.now).sum()
    }

    /// Takes the hit's entries, which must all be cached, and new ones for the known tokens. A prompt gets all
    /// that it will hold at once, so that it does not run dry half way.
    pub(in crate::scheduler) fn open(&mut self, pool: &mut BlockPool, progress: &Progress) {
        self.paged_mut().for_each(|table| table.open(pool, progress));
        if let Some(state) = &mut self.state {
            state.resume(pool, progress);
            state.open(pool);
        }
        self.extend(pool, progress.tokens_now());
        self.limit_step(pool, self.start());
    }

    /// The blocks that it lacks for the token at `position`, or `None` if its own steps must give some back first.
    pub(in crate::scheduler) fn blocks_to_reach(&self, position: usize) -> Option<usize> {
        self.paged().map(|table| table.blocks_for(position + 1)).sum()
    }

    /// Takes entries for the first `tokens`, as far as the quotas and the free blocks go.
    pub(in crate::scheduler) fn extend(&mut self, pool: &mut BlockPool, tokens: usize) {
        self.covered = self.paged_mut().map(|table| table.extend(pool, tokens)).min().unwrap_or(usize::MAX);
    }

    /// Decides how far a step from `position` may go, given the room that there is now for a snapshot.
    pub(in crate::scheduler) fn limit_step(&mut self, pool: &BlockPool, position: usize) {
        self.state.iter().for_each(|state| self.step_limit = state.step_limit(pool, position));
    }

    /// What [`Step::push_sequence`](everyarch_backend_api::Step::push_sequence) takes.
    pub(in crate::scheduler) fn for_step<'a>(
        &'a self,
        caches: &'a Caches,
    ) -> impl Iterator<Item = (Cache, &'a [BlockId])> {
        caches.size.caches().iter().map(|&cache| {
            let blocks = match cache.kind {
                CacheKind::Full => self.paged[0].as_ref().map(|table| &table.blocks),
                CacheKind::Window(_) => self.paged[1].as_ref().map(|table| &table.blocks),
                CacheKind::State => self.state.as_ref().map(|table| &table.blocks),
            };
            (cache, &blocks.expect("each cache has a table")[..])
        })
    }

    pub(in crate::scheduler) fn state(&mut self) -> Option<&mut StateTable> {
        self.state.as_mut()
    }

    /// Offers the keys and values that planned steps complete. Steps run in order, so later ones may read them.
    pub(in crate::scheduler) fn publish(
        &mut self,
        pool: &mut BlockPool,
        progress: &Progress,
        computed: usize,
    ) {
        if computed >= self.next_offer {
            let prefix = progress.prefix().first(computed / BLOCK_TOKENS);
            self.paged_mut().for_each(|table| table.publish(pool, prefix));
            self.next_offer = (prefix.len() + 1) * BLOCK_TOKENS;
        }
    }

    /// The longest prefix, of up to `limit` blocks, that it can offer in every cache.
    pub(in crate::scheduler) fn longest_offer(&self, limit: usize) -> usize {
        self.state.as_ref().map_or(limit, |state| state.longest_offer(limit * BLOCK_TOKENS) / BLOCK_TOKENS)
    }

    /// Called when the step that computed `positions` has ended. It gives back what no later step reads.
    pub(in crate::scheduler) fn commit(
        &mut self,
        pool: &mut BlockPool,
        progress: &Progress,
        positions: Range<usize>,
    ) {
        if positions.end >= self.next_change {
            let (prefix, marks) = (progress.prefix(), self.marks);
            let changes = self.paged_mut().map(|table| table.commit(pool, prefix, positions.clone(), marks));
            self.next_change = changes.min().unwrap_or(usize::MAX);
        }
    }

    /// Gives everything back. Snapshots are evicted first, since they are of no use without the keys before them.
    pub(in crate::scheduler) fn close(self, pool: &mut BlockPool, prefix: Prefix<'_>, computed: usize) {
        self.state.into_iter().for_each(|state| state.close(pool, prefix, computed));
        self.paged.into_iter().flatten().rev().for_each(|table| table.close(pool));
    }

    /// About how many blocks it frees: if it leaves, or else once its steps up to `computed` have ended.
    pub(in crate::scheduler) fn blocks_coming_back(&self, computed: usize, leaves: bool) -> usize {
        let state = self.state.as_ref().filter(|_| leaves && self.covered > 0).map_or(0, |state| state.parts);
        state + self.paged().map(|table| table.blocks_coming_back(computed, leaves)).sum::<usize>()
    }

    /// How each table grows, from the `tokens` that are known to `final_tokens`.
    pub(in crate::scheduler) fn growth(
        &self,
        tokens: usize,
        final_tokens: usize,
    ) -> impl Iterator<Item = Growth> {
        let is_open = self.covered > 0;
        let held = usize::from(is_open);
        let state = self.state.iter().map(move |state| Growth {
            parts: state.parts,
            held,
            now: 1,
            first: 1,
            last: 1,
        });
        self.paged().map(move |table| table.growth(is_open, tokens, final_tokens)).chain(state)
    }

    /// The entries that it holds, each as its blocks.
    #[cfg(test)]
    pub(in crate::scheduler) fn entries(&self) -> impl Iterator<Item = &[BlockId]> {
        self.paged().flat_map(PagedTable::entries).chain(self.state.iter().flat_map(StateTable::entries))
    }
}
