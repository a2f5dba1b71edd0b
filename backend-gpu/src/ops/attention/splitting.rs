//! Splits the keys of a prompt's tiles over blocks, where whole tiles would leave much of the card idle.

use std::cmp::Reverse;

use crate::abi::{AttentionMerge, AttentionWork, NONE};

/// No block is given a smaller share of keys than this.
const LEAST_KEYS: usize = 128;
/// What a part is assumed to cost besides its keys: it loads the queries, and stores sums for another launch to merge.
const PART_KEYS: usize = 96;
/// What the merge asks for at once.
const MAX_PARTS: usize = 8;
/// Parts may fill the card this many times, which bounds their workspace.
const WAVES: usize = 2;

#[derive(Clone, Copy, Debug)]
pub(super) struct Splitter {
    /// Prefill blocks that the card runs at once.
    pub(super) places: usize,
    /// Each item of work is one block for every KV head.
    pub(super) kv_heads: usize,
    /// Keys are cut at multiples of this many.
    pub(super) unit: usize,
}

fn keys_of(work: &AttentionWork) -> usize {
    (work.end_key - work.first_key) as usize
}

impl Splitter {
    /// The most items that `tiles` become, if any is split.
    pub(super) fn most_parts(&self, tiles: usize) -> usize {
        (tiles * MAX_PARTS).min(WAVES * self.places / self.kv_heads)
    }

    /// The keys for each block with which `tiles` end soonest, unless they are best left whole. They are longest first.
    fn share(&self, tiles: &[AttentionWork]) -> Option<usize> {
        let (longest, room) = (keys_of(tiles.first()?), self.most_parts(tiles.len()));
        if tiles.len() >= room {
            return None;
        }
        // The first block of a second wave follows the shortest of the first.
        let keys_at = |block: usize| tiles.get(block / self.kv_heads).map_or(0, keys_of);
        let whole = longest.max(keys_at(self.places - 1) + keys_at(self.places));
        let time_of = |share: usize| {
            let parts: usize = tiles.iter().map(|tile| keys_of(tile).div_ceil(share)).sum();
            let keys =
                tiles.iter().map(|tile| keys_of(tile).div_ceil(keys_of(tile).div_ceil(share))).max()?;
            (parts <= room).then(|| (parts * self.kv_heads).div_ceil(self.places) * (keys + PART_KEYS))
        };
        let shares =
            (2..=MAX_PARTS).map(|parts| longest.div_ceil(parts)).filter(|&share| share >= LEAST_KEYS);
        let (time, share) = shares.filter_map(|share| Some((time_of(share)?, Reverse(share)))).min()?;
        (time < whole).then_some(share.0)
    }

    /// Splits the first `tiles` of `work`, which are and stay longest first, and gives the new length. Both lists must
    /// have room for [`Self::most_parts`].
    pub(super) fn split(
        &self,
        work: &mut [AttentionWork],
        tiles: usize,
        merges: &mut [AttentionMerge],
    ) -> usize {
        let Some(share) = self.share(&work[..tiles]) else { return tiles };
        let (mut length, mut first) = (tiles, 0);
        for tile in 0..tiles {
            let (whole, parts) = (work[tile], keys_of(&work[tile]).div_ceil(share));
            if parts == 1 {
                continue;
            }
            let merge = AttentionMerge { first: first as u32, parts: parts as u32, into: NONE, unused: 0 };
            merges[first..first + parts].fill(merge);
            let units = keys_of(&whole).div_ceil(self.unit);
            let start_of = |part: usize| whole.first_key + (units * part / parts * self.unit) as u32;
            for (part, place) in [tile].into_iter().chain(length..length + parts - 1).enumerate() {
                work[place] = AttentionWork {
                    first_key: start_of(part),
                    end_key: whole.end_key.min(start_of(part + 1)),
                    part: (first + part) as u32,
                    ..whole
                };
            }
            (length, first) = (length + parts - 1, first + parts);
        }
        work[..length].sort_unstable_by_key(|work| Reverse(keys_of(work)));
        length
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// Tiles with these keys, each in a row of its own, after they have been split.
    fn split(splitter: Splitter, keys: &[u32]) -> (Vec<AttentionWork>, Vec<AttentionMerge>) {
        let tile = |(row, keys)| AttentionWork {
            row,
            first_key: 64,
            end_key: 64 + keys,
            part: NONE,
            ..Default::default()
        };
        let mut work = Vec::from_iter((0..).zip(keys.iter().copied()).map(tile));
        work.sort_by_key(|work| Reverse(work.end_key));
        let room = splitter.most_parts(keys.len());
        work.resize(room.max(keys.len()), AttentionWork::default());
        let mut merges = vec![AttentionMerge::default(); room];
        let length = splitter.split(&mut work, keys.len(), &mut merges);
        work.truncate(length);
        (work, merges)
    }

    #[test]
    fn a_chunk_that_half_fills_the_card_is_split_and_one_that_fills_it_is_not() {
        let a100 = Splitter { places: 216, kv_heads: 4, unit: 32 };
        assert_eq!(split(a100, &[3400; 29]).0.len(), 3 * 29);
        for keys in [&[3400; 54][..], &[3400; 200], &[200; 3]] {
            assert_eq!(split(a100, keys).0.len(), keys.len());
        }
    }

    proptest! {
        #[test]
        fn the_parts_of_a_tile_cover_its_keys_once_and_are_merged_in_order(
            places in 1..300usize,
            kv_heads in 1..9usize,
            unit in prop_oneof![Just(16usize), Just(32), Just(64)],
            keys in prop::collection::vec(prop_oneof![1..600u32, 1..40_000u32], 1..60),
        ) {
            let (mut work, merges) = split(Splitter { places, kv_heads, unit }, &keys);
            work.sort_by_key(|work| (work.row, work.first_key));
            let tiles = Vec::from_iter(work.chunk_by(|a, b| a.row == b.row));
            prop_assert_eq!(tiles.len(), keys.len());
            for (parts, keys) in tiles.into_iter().zip(keys) {
                let mut reached = 64;
                for (index, part) in (0..).zip(parts) {
                    prop_assert!(part.first_key == reached && part.end_key > reached && (reached as usize).is_multiple_of(unit));
                    reached = part.end_key;
                    if parts.len() == 1 {
                        prop_assert_eq!(part.part, NONE);
                    } else {
                        let merge = merges[part.part as usize];
                        prop_assert_eq!((merge.first + index, merge.parts as usize), (part.part, parts.len()));
                    }
                }
                prop_assert_eq!(reached, 64 + keys);
            }
        }
    }
}
