//! A recurrent state, which cannot be rewound.
//!
//! A request has one state, which its steps advance in place. A step that starts at a block boundary may instead
//! write to new blocks. That fork leaves a snapshot for the prefix cache, with no copy. The snapshot is given back
//! as soon as the step is planned, since only later steps can then write to it. So forks use blocks that nobody
//! else wanted, and hold none that the next plan could use.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::ops::Range;

use everyarch_backend_api::{BLOCK_TOKENS, BlockId, CacheKind};

use super::prefix::Key;
use super::{BRANCH_SLACK, BlockPool, Hit, Prefix, Rank};
use crate::scheduler::progress::Progress;

/// The most tokens that the next turn of a chat recomputes of what it shares.
const MOST_RECOMPUTED: usize = 64;
/// A snapshot this far before a block serves every request that branches within that block.
const SPACING: usize = MOST_RECOMPUTED - BLOCK_TOKENS;
const SLACK: usize = BRANCH_SLACK * BLOCK_TOKENS;
/// A chunk of this many tokens ends at a block boundary, so that a cancel or a preemption does not lose the prompt.
const ALIGNED_CHUNK: usize = 256;
/// The most snapshots that one chat has a use for: where it parts from others, its root, where it last resumed, its
/// anchor, and two at the end of its reply.
pub(super) const SNAPSHOTS: usize = 6;

/// What the prefix cache remembers, with an anchor, of the prompt that it was taken for.
#[derive(Clone, Copy, Debug)]
pub(super) struct Turn {
    prompt_len: usize,
    /// From [`tail`]. It decides only the order of eviction.
    tail: u64,
    root: usize,
}

/// A hash of the tokens before `end`, but for the last, which a tokenizer may merge with the text that follows.
fn tail(progress: &Progress, end: usize) -> Option<u64> {
    let tokens = progress.tokens.get(end.saturating_sub(MOST_RECOMPUTED)..end - 1)?;
    Some(BuildHasherDefault::<DefaultHasher>::default().hash_one(tokens))
}

/// The name of the snapshot at a block boundary.
fn key(prefix: Prefix<'_>, position: usize) -> Option<Key> {
    let blocks = position / BLOCK_TOKENS;
    (1..=prefix.len()).contains(&blocks).then(|| prefix.key(CacheKind::State, blocks - 1))
}

fn rank(pool: &mut BlockPool, prefix: Prefix<'_>, position: usize, rank: Rank) {
    key(prefix, position).iter().for_each(|key| pool.rank(key, rank));
}

/// One request's state. All positions start a block, and 0 stands for none.
#[derive(Debug)]
pub(in crate::scheduler) struct StateTable {
    pub(super) parts: usize,
    /// The entry that its next step reads, and then the one that it writes.
    pub(in crate::scheduler) blocks: Vec<BlockId>,
    /// Where steps end for a snapshot's sake: two places of its own choice, and the next that a follower waits for.
    cuts: [usize; 3],
    /// The snapshot near the end of its prompt, from which the next turn resumes if the template rewrites the reply.
    anchor: usize,
    /// The anchor of the first of a run of prompts that each extend the one before, as tool calls do. A template that
    /// drops earlier thinking goes back to there when the user next speaks.
    root: usize,
    /// Its newest snapshot.
    last: usize,
    /// The two newest that it left in passing. Either may turn out to be the last before the end of its reply.
    passed: [usize; 2],
}

impl StateTable {
    pub(super) fn new(parts: usize, progress: &Progress, hit: Hit) -> Self {
        let (start, branch) = (hit.blocks * BLOCK_TOKENS, hit.branch * BLOCK_TOKENS);
        // A cut costs a step, so there is none where the `last` snapshot is near enough.
        let near = |end: usize, last: usize| match end > last + MOST_RECOMPUTED && progress.prefix().len() > 0
        {
            true => (end - SLACK) / BLOCK_TOKENS * BLOCK_TOKENS,
            false => last,
        };
        // After a preemption, what the cache has in common with it is its own.
        let has_run = progress.cached_tokens.is_some();
        let first = match near(progress.prompt_len, start) {
            anchor if has_run => anchor,
            anchor if branch > start + SPACING => anchor.min(branch),
            _ => start,
        };
        let second = near(progress.tokens.len(), first);
        let anchor = if has_run { first } else { second };
        Self {
            parts,
            blocks: Vec::new(),
            cuts: [first, second, 0],
            anchor,
            root: 0,
            last: start,
            passed: [0; 2],
        }
    }

    /// Takes the snapshot that it resumes from, if any. It comes before anything takes a block.
    pub(super) fn resume(&mut self, pool: &mut BlockPool, progress: &Progress) {
        let (prefix, start) = (progress.prefix(), self.last);
        self.blocks.reserve_exact(2 * self.parts);
        let Some(name) = key(prefix, start) else { return };
        pool.share(pool.find(&name).expect("a hit is cached"), &mut self.blocks);

        let mut earlier = (0..=start).rev().step_by(BLOCK_TOKENS);
        let before = earlier.find_map(|position| Some((position, pool.turn(&key(prefix, position)?)?)));
        let Some((anchor, turn)) =
            before.filter(|(_, turn)| tail(progress, turn.prompt_len) == Some(turn.tail))
        else {
            return;
        };
        self.root = turn.root;
        if start + SLACK > progress.prompt_len && anchor + MOST_RECOMPUTED >= progress.prompt_len {
            self.anchor = anchor;
        }
        // The chat has gone past these.
        (anchor..start)
            .step_by(BLOCK_TOKENS)
            .filter(|position| ![self.root, self.anchor].contains(position))
            .for_each(|position| rank(pool, prefix, position, Rank::Stale));
        self.pin(pool, progress, start);
    }

    /// Makes sure of a state to advance, for which there must be room. One holder of a snapshot can count on
    /// advancing that, once the others have forked.
    pub(super) fn open(&mut self, pool: &mut BlockPool) {
        if self.blocks.is_empty() {
            pool.take(self.parts, &mut self.blocks);
        }
        self.blocks.extend_from_within(..);
        assert!(self.unshare(pool));
    }

    fn is_forked(&self) -> bool {
        self.blocks[0] != self.blocks[self.parts]
    }

    /// Has its next step write to new blocks, if they are within `room`.
    fn fork(&mut self, pool: &mut BlockPool, room: usize) -> bool {
        if room >= self.parts {
            self.blocks.truncate(self.parts);
            pool.take(self.parts, &mut self.blocks);
        }
        room >= self.parts
    }

    /// Returns whether its next step writes nothing that another request holds.
    fn unshare(&mut self, pool: &mut BlockPool) -> bool {
        self.is_forked() || !pool.is_shared(self.blocks[0]) || self.fork(pool, pool.free())
    }

    /// Where a step from `position` should end at the latest. No cut is made for a snapshot that has no room.
    pub(super) fn step_limit(&self, pool: &BlockPool, position: usize) -> usize {
        let cuts = self.cuts.into_iter().filter(|&cut| cut > position && pool.free() >= self.parts);
        cuts.min().unwrap_or(usize::MAX)
    }

    /// How much of a prompt's `chunk` to run, which is nothing while others have yet to read its state.
    pub(in crate::scheduler) fn trim(
        &mut self,
        pool: &mut BlockPool,
        chunk: Range<usize>,
        is_last: bool,
    ) -> usize {
        match self.unshare(pool) {
            false => 0,
            true if is_last || chunk.len() < ALIGNED_CHUNK => chunk.len(),
            true => chunk.len() - chunk.end % BLOCK_TOKENS,
        }
    }

    /// Where it would leave a snapshot for a request that shares its first `tokens`.
    pub(super) fn longest_offer(&self, tokens: usize) -> usize {
        let limit = tokens.min(self.cuts[1]);
        let planned = self.cuts.into_iter().chain([self.last]).filter(|&cut| cut <= limit).max().unwrap_or(0);
        if limit - planned > SPACING { limit } else { planned }
    }

    /// Another request waits for a snapshot at `position`, which is ahead of `computed`.
    pub(in crate::scheduler) fn ask(&mut self, position: usize, computed: usize) {
        if self.cuts[2] <= computed || position < self.cuts[2] {
            self.cuts[2] = position;
        }
    }

    /// The name under which its state at `position` is worth keeping in passing.
    fn due(&self, prefix: Prefix<'_>, position: usize) -> Option<Key> {
        (position.is_multiple_of(BLOCK_TOKENS) && position >= self.last + SPACING)
            .then(|| key(prefix, position))?
    }

    /// Called for a step from `start`, once all that must have blocks has them. Returns whether it forks now.
    pub(in crate::scheduler) fn fork_if_worthwhile(
        &mut self,
        pool: &mut BlockPool,
        progress: &Progress,
        start: usize,
    ) -> bool {
        if !start.is_multiple_of(BLOCK_TOKENS) || self.is_forked() {
            return false;
        }
        let room = match pool.is_cached(self.blocks[0]) {
            true => pool.free(),
            // To lose an anchor would cost a whole prompt.
            false => {
                self.due(progress.whole(), start).map_or(0, |_| pool.free().saturating_sub(pool.pinned()))
            }
        };
        let forks = self.fork(pool, room);
        if !forks {
            pool.forget(self.blocks[0]);
        }
        forks
    }

    /// Called once the step that computes `positions` has all its blocks.
    pub(in crate::scheduler) fn advance(
        &mut self,
        pool: &mut BlockPool,
        progress: &Progress,
        positions: Range<usize>,
    ) {
        let (Range { start, end }, prefix) = (positions, progress.whole());
        if start == 0 || self.is_forked() {
            pool.set_written_by_step(self.blocks[self.parts]);
        }
        if self.is_forked() {
            self.offer_in_passing(pool, prefix, start);
            pool.give_back_after_step(self.blocks[0]);
            self.blocks.copy_within(self.parts.., 0);
            self.pin(pool, progress, start);
        }
        // A chunk that ends near enough by itself saves the cut.
        if end < self.anchor
            && end + MOST_RECOMPUTED >= progress.prompt_len
            && end.is_multiple_of(BLOCK_TOKENS)
        {
            self.cuts = self.cuts.map(|cut| if cut == self.anchor { end } else { cut });
            self.anchor = end;
        }
        if self.cuts.contains(&end) {
            self.offer(pool, prefix, end);
        } else if end >= self.last + SLACK {
            self.drop_older(pool, prefix);
        }
    }

    fn offer(&mut self, pool: &mut BlockPool, prefix: Prefix<'_>, position: usize) {
        pool.offer(self.blocks[0], key(prefix, position).expect("the block has a name"));
        self.drop_older(pool, prefix);
        (self.passed, self.last) = ([self.passed[1], 0], position);
    }

    fn offer_in_passing(&mut self, pool: &mut BlockPool, prefix: Prefix<'_>, position: usize) {
        if self.due(prefix, position).is_some() {
            self.offer(pool, prefix, position);
            self.passed[1] = position;
        }
    }

    fn drop_older(&mut self, pool: &mut BlockPool, prefix: Prefix<'_>) {
        key(prefix, std::mem::take(&mut self.passed[0])).iter().for_each(|key| pool.supersede(key));
    }

    /// Keeps its root, and its anchor once `position` has reached that, for as long as it runs.
    fn pin(&self, pool: &mut BlockPool, progress: &Progress, position: usize) {
        let (prefix, prompt_len) = (progress.prefix(), progress.prompt_len);
        rank(pool, prefix, self.root, Rank::Pinned);
        if let Some((key, tail)) =
            key(prefix, self.anchor).filter(|_| self.anchor <= position).zip(tail(progress, prompt_len))
        {
            pool.rank(&key, Rank::Pinned);
            pool.set_turn(
                &key,
                Turn { prompt_len, tail, root: if self.root > 0 { self.root } else { self.anchor } },
            );
        }
    }

    /// Gives back its state, which is at `computed`. The snapshots whose loss would cost the most go last.
    pub(super) fn close(mut self, pool: &mut BlockPool, prefix: Prefix<'_>, computed: usize) {
        if self.blocks.is_empty() {
            return;
        }
        self.offer_in_passing(pool, prefix, computed);
        pool.give_back(self.blocks[0]);
        if self.is_forked() {
            pool.give_back(self.blocks[self.parts]);
        }
        for position in [self.passed[0], self.passed[1], self.anchor, self.root] {
            rank(pool, prefix, position, Rank::Recent);
        }
    }

    /// The entries that it holds, each as its blocks.
    #[cfg(test)]
    pub(super) fn entries(&self) -> impl Iterator<Item = &[BlockId]> {
        self.blocks.chunks(self.parts).take(1 + usize::from(!self.blocks.is_empty() && self.is_forked()))
    }
}
