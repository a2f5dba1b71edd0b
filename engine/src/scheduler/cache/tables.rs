//! One request's table in each cache, and its dealings with the pool.

use std::ops::Range;

use everyarch_backend_api::{BLOCK_TOKENS, BlockId, Cache, STEPS_IN_FLIGHT};

use super::capacity::least_chunk;
use super::manager::Marks;
use super::window::BRANCH_SLACK;
use super::{Caches, Hit, KINDS, Prefix};
use crate::scheduler::forecast::Growth;
use crate::scheduler::progress::Progress;

/// In place of a block that the request does not hold. A step that names it fails validation.
const NO_BLOCK: BlockId = BlockId(u32::MAX);

/// All numbers count entries.
#[derive(Debug, Default)]
struct Table {
    /// From entry 0 on, part after part.
    blocks: Vec<BlockId>,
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
    scratch: Vec<BlockId>,
}

impl Table {
    fn own(&self) -> usize {
        self.held.end.saturating_sub(self.held.start.max(self.borrowed))
    }

    /// Where its entries should end, if it needs those before `entries`.
    fn wanted_end(&self, entries: usize) -> usize {
        entries.min(self.held.start + self.quota)
    }
}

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
    marks: Marks,
    tables: [Table; KINDS],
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
        let (prefix, start) = (progress.prefix(), hit.blocks * BLOCK_TOKENS);
        let marks = Marks::new([hit.blocks, hit.branch, prefix.len()]);
        // The forecast counts a prompt together with the reply's first period.
        let length = (progress.tokens_now() + BLOCK_TOKENS - 1).min(progress.final_len());
        let spare = caches.pool.capacity().saturating_sub(caches.size.request_blocks(length));

        let mut tables = <[Table; KINDS]>::default();
        for (index, (table, (Cache { kind, parts }, manager))) in
            tables.iter_mut().zip(&caches.kinds).enumerate()
        {
            let found = manager.first_needed(start, &marks)..manager.entry_at(start, &marks);
            let is_shared = |&entry: &usize| {
                let block = manager.end_of(entry, &marks) / BLOCK_TOKENS - 1;
                caches.find(index, prefix, block).is_none_or(|entry| caches.pool.is_held(entry))
            };
            // Larger chunks get half of what the pool can spare, so that other requests can run beside them.
            let entries = |tokens| kind.most_entries(length, tokens);
            let [half, all] = [spare / 2, spare].map(|blocks| entries(STEPS_IN_FLIGHT) + blocks / parts);
            let for_prompt =
                entries(least_chunk(*kind)).clamp(half, all).min(entries(STEPS_IN_FLIGHT * step_tokens));
            *table = Table {
                held: found.start..found.start,
                quota: for_prompt.max(kind.most_entries(progress.final_len(), STEPS_IN_FLIGHT)),
                decoding: manager.decoding_entries(*kind, progress.final_len()),
                borrowed: found.start + found.clone().filter(is_shared).count(),
                offered: found.end,
                ranked: found.end,
                ..Table::default()
            };
        }
        Self { covered: 0, step_limit: 0, next_offer: 0, next_change: 0, marks, tables }
    }

    /// The tokens that the hit saves.
    pub(in crate::scheduler) fn start(&self) -> usize {
        self.marks.positions()[0]
    }

    pub(in crate::scheduler) fn covered(&self) -> usize {
        self.covered
    }

    /// The position that the next step can go up to.
    pub(in crate::scheduler) fn reach(&self) -> usize {
        self.covered.min(self.step_limit)
    }

    /// The free blocks that [`Self::open`] takes, for a request of this many `tokens`.
    pub(in crate::scheduler) fn blocks_to_open(&self, caches: &Caches, tokens: usize) -> usize {
        self.growth(caches, tokens, tokens).map(|growth| growth.parts * growth.now).sum()
    }

    /// Takes the hit's entries, which must all be cached, and new ones for the known tokens. A prompt gets all
    /// that it will hold at once, so that it does not run dry half way.
    pub(in crate::scheduler) fn open(&mut self, caches: &mut Caches, progress: &Progress) {
        let Caches { pool, kinds, .. } = caches;
        for (index, (table, (cache, manager))) in self.tables.iter_mut().zip(&*kinds).enumerate() {
            let entries = manager.entry_at(progress.final_len() - 1, &self.marks) + 1;
            table.blocks.reserve_exact(entries * cache.parts);
            table.blocks.resize(table.held.start * cache.parts, NO_BLOCK);
            table.held.end = table.offered;
            for entry in table.held.clone() {
                let key = progress.prefix().key(index, manager.end_of(entry, &self.marks) / BLOCK_TOKENS - 1);
                pool.share(pool.find(&key).expect("a hit is cached"), &mut table.blocks);
            }
        }
        self.extend(caches, progress.tokens_now());
        self.advance(caches, self.start());
    }

    /// The blocks that it lacks for the token at `position`, or `None` if its own steps must give some back first.
    pub(in crate::scheduler) fn blocks_to_reach(&self, caches: &Caches, position: usize) -> Option<usize> {
        let lacking = |(table, (cache, manager)): (&Table, &(Cache, Box<dyn super::Manager>))| {
            let end = manager.entry_at(position, &self.marks) + 1;
            (table.wanted_end(end) == end).then(|| end.saturating_sub(table.held.end) * cache.parts)
        };
        self.tables.iter().zip(&caches.kinds).map(lacking).sum()
    }

    /// Takes entries for the first `tokens`, as far as the quotas and the free blocks go.
    pub(in crate::scheduler) fn extend(&mut self, caches: &mut Caches, tokens: usize) {
        let Caches { pool, kinds, .. } = caches;
        self.covered = usize::MAX;
        for (table, (cache, manager)) in self.tables.iter_mut().zip(&*kinds) {
            let end = table.wanted_end(manager.entry_at(tokens - 1, &self.marks) + 1);
            while table.held.end < end && pool.free() >= cache.parts {
                pool.take(cache.parts, &mut table.blocks);
                table.held.end += 1;
            }
            self.covered = self.covered.min(manager.end_of(table.held.end - 1, &self.marks));
        }
    }

    /// What [`Step::push_sequence`](everyarch_backend_api::Step::push_sequence) takes, for a step from `position`.
    pub(in crate::scheduler) fn for_step<'a>(
        &'a mut self,
        caches: &'a Caches,
        position: usize,
    ) -> impl Iterator<Item = (Cache, &'a [BlockId])> {
        let marks = &self.marks;
        self.tables.iter_mut().zip(&caches.kinds).map(move |(table, (cache, manager))| {
            (*cache, manager.step_table(&table.blocks, cache.parts, position, marks, &mut table.scratch))
        })
    }

    /// Called when the planned steps end at `position`.
    pub(in crate::scheduler) fn advance(&mut self, caches: &Caches, position: usize) {
        if position >= self.step_limit {
            let limits = caches.kinds.iter().map(|(_, manager)| manager.step_limit(position, &self.marks));
            self.step_limit = limits.min().unwrap_or(usize::MAX);
        }
    }

    /// Offers the entries that planned steps complete. Steps run in order, so later ones may read them.
    pub(in crate::scheduler) fn publish(&mut self, caches: &mut Caches, prefix: Prefix<'_>, computed: usize) {
        let Caches { pool, kinds, .. } = caches;
        let named = computed.min(prefix.len() * BLOCK_TOKENS);
        if named < self.next_offer {
            return;
        }
        self.next_offer = usize::MAX;
        for (index, (table, (cache, manager))) in self.tables.iter_mut().zip(&*kinds).enumerate() {
            while let end = manager.end_of(table.offered, &self.marks)
                && end <= named
            {
                pool.offer(
                    table.blocks[table.offered * cache.parts],
                    prefix.key(index, end / BLOCK_TOKENS - 1),
                );
                table.offered += 1;
            }
            self.next_offer = self.next_offer.min(manager.end_of(table.offered, &self.marks));
        }
    }

    /// The longest prefix, of up to `limit` blocks, that it will offer in every cache.
    pub(in crate::scheduler) fn longest_offer(&self, caches: &Caches, limit: usize) -> usize {
        caches.kinds.iter().fold(limit, |limit, (_, manager)| manager.longest_offer(limit, &self.marks))
    }

    /// Called when the step that computed `positions` has ended. It gives back what no later step reads.
    pub(in crate::scheduler) fn commit(
        &mut self,
        caches: &mut Caches,
        prefix: Prefix<'_>,
        positions: Range<usize>,
    ) {
        if positions.end < self.next_change {
            return;
        }
        self.next_change = usize::MAX;
        let (Caches { pool, kinds, .. }, marks) = (caches, &self.marks);
        for (index, (table, (Cache { parts, .. }, manager))) in
            self.tables.iter_mut().zip(&*kinds).enumerate()
        {
            let [first, last] = [positions.start, positions.end - 1].map(|at| manager.entry_at(at, marks));
            table.blocks[first * parts..(last + 1) * parts].iter().for_each(|&block| pool.set_written(block));

            let needed = manager.first_needed(positions.end, marks);
            let unchanged = manager.end_of(last, marks).min(manager.needed_until(needed, marks));
            self.next_change = self.next_change.min(unchanged.saturating_add(1));
            for entry in table.blocks[table.held.start * parts..needed * parts].chunks_mut(*parts) {
                pool.give_back(entry[0]);
                entry.fill(NO_BLOCK);
            }
            (table.held.start, table.offered) = (needed, table.offered.max(needed));
            // The request may end at any token, and its next turn then resumes at a block boundary before that.
            while table.ranked + 1 + BRANCH_SLACK < needed {
                let block = manager.end_of(table.ranked, marks) / BLOCK_TOKENS - 1;
                if block < prefix.len() && !manager.is_worth_keeping(table.ranked, marks) {
                    pool.evict_first(&prefix.key(index, block));
                }
                table.ranked += 1;
            }
        }
    }

    /// Gives everything back, from the end. So a prefix outlasts what follows it, and empty blocks come out
    /// again in their order, which keeps neighbours together.
    pub(in crate::scheduler) fn close(self, caches: &mut Caches) {
        for (table, (cache, _)) in self.tables.iter().zip(&caches.kinds) {
            table
                .held
                .clone()
                .rev()
                .for_each(|entry| caches.pool.give_back(table.blocks[entry * cache.parts]));
        }
    }

    /// About how many blocks it frees: if it leaves, or else once its steps up to `computed` have ended.
    pub(in crate::scheduler) fn blocks_coming_back(
        &self,
        caches: &Caches,
        computed: usize,
        leaves: bool,
    ) -> usize {
        let each = self.tables.iter().zip(&caches.kinds).map(|(table, (cache, manager))| {
            let passed = || manager.first_needed(computed, &self.marks) - table.held.start;
            cache.parts * if leaves { table.own() } else { passed().min(table.own()) }
        });
        each.sum()
    }

    /// How each table grows, from the `tokens` that are known to `final_tokens`.
    pub(in crate::scheduler) fn growth(
        &self,
        caches: &Caches,
        tokens: usize,
        final_tokens: usize,
    ) -> impl Iterator<Item = Growth> {
        self.tables.iter().zip(&caches.kinds).map(move |(table, (cache, manager))| {
            let entries = |tokens: usize| manager.entry_at(tokens - 1, &self.marks) + 1;
            let own = |tokens| entries(tokens).saturating_sub(table.borrowed).min(table.decoding);
            let held = table.own();
            Growth {
                parts: cache.parts,
                held,
                now: if self.covered > 0 { held } else { table.wanted_end(entries(tokens)) - table.borrowed },
                first: own((tokens + BLOCK_TOKENS - 1).min(final_tokens)),
                last: own(final_tokens),
            }
        })
    }

    /// The entries that it holds, each as its blocks. It panics if a table has more than its quota.
    #[cfg(test)]
    pub(in crate::scheduler) fn entries<'a>(
        &'a self,
        caches: &'a Caches,
    ) -> impl Iterator<Item = &'a [BlockId]> {
        self.tables.iter().zip(&caches.kinds).flat_map(|(table, (cache, _))| {
            assert!(table.held.len() <= table.quota);
            table.blocks.chunks(cache.parts).skip(table.held.start)
        })
    }
}
