//! Cuts a step's attention into work for blocks: tiles of queries, and parts of long contexts.

use std::cmp::Reverse;
use std::ops::Range;

use everyarch_backend_api::{Form, KvFormat, KvGroup, OpKind, Result};

use super::Merge;
use crate::Card;
use crate::abi::{self, AttentionMerge, AttentionWork, NONE};
use crate::device::Kernel;
use crate::lowering::{Lowering, Target};

const SEGMENT_KEYS: usize = abi::SEGMENT_KEYS as usize;
const NO_WINDOW: usize = abi::NO_WINDOW as usize;

/// A part shorter than this costs more to merge than to add to its neighbour. Tuning may ask for longer ones.
pub(crate) const LEAST_PART_KEYS: usize = 32;
/// More parts would lengthen the merge. A part of an int8 cache has half the bytes in flight, so it may have
/// twice as many.
const MAX_PARTS: usize = 64;
/// Wide heads come with few KV heads, so that those parts may leave multiprocessors idle. They get more, as long as
/// each has this many keys, which take longer to read than the merge grows.
const LONG_PART_KEYS: usize = 128;
/// One warp merges, and asks for this many parts of a query at once.
const MERGE_BATCH: usize = 8;
/// With more queries times parts than this, merging in two levels is worth a second wait.
const MOST_MERGED: usize = 128;

/// A sequence, as attention sees it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Span {
    pub(crate) row: u32,
    pub(crate) tokens: u32,
    pub(crate) position: u32,
    /// As in [`CacheRow`](abi::CacheRow).
    pub(crate) table: u32,
}

impl Span {
    fn end(&self) -> usize {
        (self.position + self.tokens) as usize
    }
}

/// The part of a kernel's name that says which cache it reads.
pub(crate) fn cache_suffix(format: KvFormat) -> &'static str {
    if format == KvFormat::Int8 { "_int8" } else { "" }
}

/// How many keys a query sees.
pub(crate) fn window_of(group: &KvGroup) -> usize {
    group.window.map_or(NO_WINDOW, |window| window.min(NO_WINDOW))
}

/// The blocks of a tuned kernel that a card runs at once. A warp has `lanes`.
pub(crate) fn places(card: &Card, kernel: &Kernel, lanes: usize) -> usize {
    // Registers allow about eight warps, and a driver keeps 1 KB of shared memory for each block.
    let by_memory = card.shared_per_multiprocessor / (kernel.shape.shared_bytes as usize + 1024);
    card.multiprocessors * by_memory.min(8 * lanes / kernel.threads()).max(1)
}

/// The length of each list of work.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct WorkCounts {
    pub(crate) decode: usize,
    pub(crate) prefill: usize,
    /// One for each part of the workspace.
    pub(crate) merges: usize,
}

/// Room for a step's work, as long as [`AttentionPlanner::capacity`] says.
pub(crate) struct WorkLists<'a> {
    pub(crate) decode: &'a mut [AttentionWork],
    pub(crate) prefill: &'a mut [AttentionWork],
    pub(crate) merges: &'a mut [AttentionMerge],
}

/// The tuned kernels for one KV group, and the rules that spread its work over the card.
#[derive(Clone, Debug)]
pub(crate) struct AttentionPlanner {
    pub(crate) decode: Kernel,
    pub(crate) prefill: Kernel,
    /// Query heads to a KV head.
    group: usize,
    /// Decode items that the card runs at once: each is one block for every KV head.
    resident_items: usize,
    /// The parts that all the split contexts of a step may have together.
    part_budget: usize,
    max_parts: usize,
    /// The most if each has [`LONG_PART_KEYS`].
    max_long_parts: usize,
    /// The most keys that the decode kernel walks for one sequence.
    most_keys: usize,
    window: usize,
    /// A context is cut at multiples of this many keys.
    unit: usize,
    pub(crate) least_part_keys: usize,
    pub(crate) invariant: bool,
    /// A separate merge has one level.
    pub(crate) merge: Merge,
}

impl AttentionPlanner {
    /// `None` if the group must use the plain kernel. A warp has `lanes`.
    pub(crate) fn new(cx: &Lowering<'_>, group: &KvGroup, lanes: usize) -> Result<Option<Self>> {
        let Target { modules, card, limits, settings, .. } = cx.target;
        let (&KvGroup { key_size, value_size, .. }, cache) = (group, cache_suffix(group.format));
        let setting = if settings.batch_invariant { "_invariant" } else { "" };
        let find = |phase| {
            modules.find(&format!("attention_{phase}{setting}_h{key_size}{cache}"), cx.program.dtype())
        };
        if cx.form(OpKind::Attention) == Form::Plain {
            return Ok(None);
        }
        let kernels = if value_size == key_size { find("decode")?.zip(find("prefill")?) } else { None };
        let Some(kernels) = kernels else {
            if cx.allocator.stream.is_some() {
                let values = if value_size == key_size {
                    String::new()
                } else {
                    format!(" with values of {value_size}")
                };
                tracing::warn!(
                    "heads of size {key_size}{values} have no tuned attention kernel, so the much slower plain form will serve"
                );
            }
            return Ok(None);
        };
        let kernels = <[_; 2]>::from(kernels).map(|kernel| kernel.serving(OpKind::Attention, Form::Tuned));
        let resident_items = (places(card, &kernels[0], lanes) / group.kv_heads).max(1);
        let planner =
            Self::with_kernels(kernels, group, resident_items, limits.context, settings.batch_invariant);
        let is_wide = planner.decode.threads() > lanes;
        Ok(Some(Self { max_long_parts: if is_wide { resident_items } else { 0 }, ..planner }))
    }

    fn with_kernels(
        [decode, prefill]: [Kernel; 2],
        group: &KvGroup,
        resident_items: usize,
        context: usize,
        invariant: bool,
    ) -> Self {
        let (window, unit) = (window_of(group), if invariant { SEGMENT_KEYS } else { decode.columns() });
        let most_keys = context.min(unit + window + decode.rows());
        let segments = if invariant { most_keys.div_ceil(SEGMENT_KEYS) } else { 0 };
        Self {
            decode,
            prefill,
            group: group.heads / group.kv_heads,
            resident_items,
            part_budget: resident_items.max(segments),
            max_parts: MAX_PARTS << u32::from(group.format == KvFormat::Int8),
            max_long_parts: 0,
            most_keys,
            window,
            unit,
            least_part_keys: LEAST_PART_KEYS,
            invariant,
            merge: Merge::Fused,
        }
    }

    /// The most tokens of a sequence that one item of a graph takes.
    pub(crate) fn decode_tokens(&self) -> u32 {
        (self.decode.rows() / self.group).max(1) as u32
    }

    /// The most parts that the contexts of this many sequences are cut into, while the budget lasts.
    fn most_parts(&self, sequences: usize) -> usize {
        (sequences * self.parts(self.most_keys, LEAST_PART_KEYS, true)).min(self.part_budget)
    }

    /// The most work that a step of this size can have.
    pub(crate) fn capacity(&self, rows: usize, sequences: usize) -> WorkCounts {
        let parts = self.most_parts(sequences);
        WorkCounts {
            decode: sequences + parts,
            prefill: sequences + rows * self.group / self.prefill.rows(),
            // A second level has a part for every four or more of the first.
            merges: parts + parts / 4,
        }
    }

    /// The grids of a graph for one token from each of `sequences`. Blocks stride over longer lists.
    pub(crate) fn frozen_grids(&self, sequences: usize) -> WorkCounts {
        if self.group > self.decode.rows() {
            return WorkCounts {
                prefill: sequences * self.group.div_ceil(self.prefill.rows()),
                ..WorkCounts::default()
            };
        }
        WorkCounts { decode: self.most_parts(sequences).max(sequences), ..WorkCounts::default() }
    }

    /// Into how many parts a context would be cut, if a block's fair share is `share` keys. While the card has
    /// room, there are enough that none is a whole tile longer than its share.
    fn parts(&self, keys: usize, share: usize, has_room: bool) -> usize {
        let enough = keys.div_ceil(share.next_multiple_of(self.decode.columns()));
        let most = self.max_parts.max(self.max_long_parts.min(keys / LONG_PART_KEYS));
        match self.invariant {
            true if keys > share => keys.div_ceil(SEGMENT_KEYS),
            true => 1,
            false if has_room && keys >= 2 * share => enough.max(keys / share).min(most),
            false => (keys / share).clamp(1, most),
        }
    }

    /// The first key that the query at `position` sees, rounded down to a multiple of `unit`. Tiles and
    /// segments start at the same keys whatever the step, so that a row's sums do.
    fn first_key(&self, position: usize, unit: usize) -> usize {
        (position + 1).saturating_sub(self.window) / unit * unit
    }

    /// Says what becomes of each of a context's parts, from `first` on, and returns the parts that this takes.
    fn plan_merges(
        &self,
        merges: &mut [AttentionMerge],
        first: usize,
        parts: usize,
        queries: usize,
    ) -> usize {
        let mut merge = |parts: Range<usize>, into| {
            let merge =
                AttentionMerge { first: parts.start as u32, parts: parts.len() as u32, into, unused: 0 };
            merges[parts].fill(merge);
        };
        let end = first + parts;
        // The batch-invariant setting must fold them one after another, as a single block would.
        let has_one_level = self.invariant || self.merge == Merge::Separate;
        if has_one_level || parts <= 2 * MERGE_BATCH || parts * queries <= MOST_MERGED {
            merge(first..end, NONE);
            return parts;
        }
        let batches = parts.div_ceil(MERGE_BATCH);
        for (into, start) in (end as u32..).zip((first..end).step_by(MERGE_BATCH)) {
            merge(start..end.min(start + MERGE_BATCH), into);
        }
        merge(end..end + batches, NONE);
        parts + batches
    }

    /// Fills `lists`, longest work first so that the card's last wave is short.
    pub(crate) fn plan(&self, spans: &[Span], lists: WorkLists<'_>) -> WorkCounts {
        let queries_of = |span: &Span| span.tokens as usize * self.group;
        let is_decode = |span: &&Span| queries_of(span) <= self.decode.rows();
        let unit = self.unit;
        let origin_of = |span: &Span| self.first_key(span.position as usize, unit);
        let contexts = || spans.iter().filter(is_decode).map(|span| span.end() - origin_of(span));
        let share = contexts().sum::<usize>().div_ceil(self.resident_items).max(self.least_part_keys);
        let has_room =
            contexts().map(|keys| self.parts(keys, share, true)).sum::<usize>() <= self.part_budget;

        let mut counts = WorkCounts::default();
        let mut spare_parts = self.part_budget;
        for span in spans {
            let (queries, origin) = (queries_of(span), origin_of(span));
            let whole = AttentionWork {
                row: span.row,
                position: span.position,
                table: span.table,
                first_query: 0,
                queries: queries as u32,
                first_key: self.first_key(span.position as usize, self.decode.columns()) as u32,
                end_key: span.end() as u32,
                part: NONE,
            };
            if !is_decode(&span) {
                for first in (0..queries).step_by(self.prefill.rows()) {
                    let end = queries.min(first + self.prefill.rows());
                    let position = span.position as usize + first / self.group;
                    lists.prefill[counts.prefill] = AttentionWork {
                        first_query: first as u32,
                        queries: (end - first) as u32,
                        first_key: self.first_key(position, self.prefill.columns()) as u32,
                        end_key: span.position + end.div_ceil(self.group) as u32,
                        ..whole
                    };
                    counts.prefill += 1;
                }
                continue;
            }

            // A block sums a context in the same segments whether it is split or not, so even the
            // batch-invariant setting may decide this from the rest of the batch.
            let keys = span.end() - origin;
            let parts =
                Some(self.parts(keys, share, has_room)).filter(|&parts| parts <= spare_parts).unwrap_or(1);
            let start_of = |part: usize| (origin + keys.div_ceil(unit) * part / parts * unit) as u32;
            let first_part = counts.merges;
            if parts > 1 {
                counts.merges += self.plan_merges(lists.merges, first_part, parts, queries);
                spare_parts -= parts;
            }
            for part in 0..parts {
                lists.decode[counts.decode] = AttentionWork {
                    first_key: whole.first_key.max(start_of(part)),
                    end_key: whole.end_key.min(start_of(part + 1)),
                    part: if parts > 1 { (first_part + part) as u32 } else { NONE },
                    ..whole
                };
                counts.decode += 1;
            }
        }
        for list in [&mut lists.decode[..counts.decode], &mut lists.prefill[..counts.prefill]] {
            list.sort_unstable_by_key(|work| Reverse(work.end_key - work.first_key));
        }
        counts
    }
}

#[cfg(test)]
mod tests {
    use everyarch_backend_api::Rope;
    use proptest::prelude::*;

    use super::*;
    use crate::{Handle, KernelShape};

    const CONTEXT: usize = 40_000;

    fn planner(
        group: usize,
        resident_items: usize,
        window: usize,
        keys: u32,
        invariant: bool,
    ) -> AttentionPlanner {
        let kernel = |rows| Kernel {
            function: Handle(0),
            shape: KernelShape { name: "", threads: 32, shared_bytes: 0, rows, columns: keys },
            role: None,
        };
        let mut group = KvGroup::with_head_size(1, group, 1, 64, Rope::new(vec![]));
        (group.window, group.format) = (Some(window), KvFormat::Int8);
        let planner = AttentionPlanner::with_kernels(
            [kernel(16), kernel(128)],
            &group,
            resident_items,
            CONTEXT,
            invariant,
        );
        AttentionPlanner { max_long_parts: resident_items, ..planner }
    }

    proptest! {
        #[test]
        fn every_query_meets_each_key_in_its_window_once_within_the_capacity(
            group in 1..20usize,
            resident_items in 1..900usize,
            window in prop_oneof![Just(NO_WINDOW), 1..5000usize],
            tile_keys in prop_oneof![Just(16u32), Just(32)],
            invariant: bool,
            sizes in prop::collection::vec((prop_oneof![1..3u32, 1..300u32], prop_oneof![0..99u32, 0..39_000u32]), 1..20),
        ) {
            let planner = planner(group, resident_items, window, tile_keys, invariant);
            let mut rows = 0;
            let spans: Vec<_> = sizes.iter().map(|&(tokens, position)| {
                rows += tokens;
                Span { row: rows - tokens, tokens, position, table: 0 }
            }).collect();
            let room = planner.capacity(rows as usize, spans.len());
            let mut decode = vec![AttentionWork::default(); room.decode];
            let mut prefill = vec![AttentionWork::default(); room.prefill];
            let mut merges = vec![AttentionMerge::default(); room.merges];
            let counts = planner.plan(&spans, WorkLists { decode: &mut decode, prefill: &mut prefill, merges: &mut merges });

            let mut work = [&decode[..counts.decode], &prefill[..counts.prefill]].concat();
            work.sort_by_key(|work| work.first_key);
            for span in &spans {
                for query in 0..span.tokens * group as u32 {
                    let has_query = |w: &&AttentionWork| w.row == span.row && (w.first_query..w.first_query + w.queries).contains(&query);
                    let position = span.position + query / group as u32;
                    let (mut reached, mut parts) = ((position + 1).saturating_sub(window as u32), vec![]);
                    for part in work.iter().filter(has_query) {
                        prop_assert!(part.first_key == reached || (parts.is_empty() && part.first_key < reached));
                        prop_assert_eq!(part.first_key % tile_keys, 0);
                        prop_assert!(!invariant || part.part == NONE || part.first_key as usize / SEGMENT_KEYS == (part.end_key as usize - 1) / SEGMENT_KEYS);
                        reached = part.end_key;
                        parts.push(part.part);
                    }
                    prop_assert!(reached > position && reached as usize <= span.end());
                    // Each level of merges takes exactly the parts before it, in the order of their keys.
                    for level in 0.. {
                        if parts == [NONE] {
                            break;
                        }
                        prop_assert!(level + usize::from(invariant) < 2);
                        let mut level: Vec<_> = parts.iter().map(|&part| merges[..counts.merges][part as usize]).collect();
                        level.dedup_by_key(|merge| (merge.first, merge.parts, merge.into));
                        prop_assert!(level.iter().flat_map(|merge| merge.first..merge.first + merge.parts).eq(parts));
                        parts = level.iter().map(|merge| merge.into).collect();
                    }
                }
            }
        }
    }
}
