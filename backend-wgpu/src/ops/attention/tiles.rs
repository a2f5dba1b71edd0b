//! Cuts a step's attention into the tiles and splits of `attention_tiled.wgsl`.
//!
//! A line is one token's query for one head, among the heads that share a KV head. Decodes have few
//! lines and go in narrow tiles; prompts go in wide ones.

use std::ops::Range;

use everyarch_backend_api::{KvGroup, Limits, Step};

use crate::kernel::THREADS;
use crate::pool::head_packs;

/// Lines in a vector.
const QUAD: usize = 4;
const MAX_QUADS: usize = 4;
/// A thread keeps 32 sums for each slice of a head, and more than 64 would spill from most cards' registers.
const MAX_SLICES: usize = 2;
/// Contexts are split until a launch has about this many workgroups, enough to fill a large card.
const BUSY_GROUPS: usize = 1024;
/// A shorter split would cost more to merge than it saves.
const MIN_SPAN: usize = 256;

/// Mirrors `Tile` in `include/types.wgsl`.
#[derive(Clone, Copy, Debug, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub(crate) struct Tile {
    first_line: u32,
    lines: u32,
    position: u32,
    sequence: u32,
}

/// The tiles of one launch.
#[derive(Clone, Copy, Debug)]
pub(crate) struct TileList {
    pub(crate) first: usize,
    pub(crate) tiles: usize,
    /// Positions in a split.
    pub(crate) span: usize,
    pub(crate) splits: usize,
}

/// The sequences that one kernel takes, from one band of rows of one KV group.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Tiling {
    pub(crate) quads: usize,
    band: Range<usize>,
    /// It takes a sequence that has this many rows in the band.
    takes: Range<usize>,
    sharing: usize,
    kv_heads: usize,
    window: usize,
    may_split: bool,
}

fn sharing(group: &KvGroup) -> usize {
    group.heads / group.kv_heads
}

/// How many keys a query sees, as a kernel's argument.
pub(super) fn window(group: &KvGroup) -> usize {
    group.window.unwrap_or(usize::MAX).min(u32::MAX as usize)
}

/// The most quads in a tile. Every pack of a slice of every quad needs a thread.
fn widest(group: &KvGroup, slices: usize) -> usize {
    (THREADS / head_packs(group)[0].div_ceil(slices)).min(MAX_QUADS)
}

/// The fewest slices in which a tile of `quads` can take a head.
pub(super) fn slices(group: &KvGroup, quads: usize) -> usize {
    (1..MAX_SLICES).find(|&slices| widest(group, slices) >= quads).unwrap_or(MAX_SLICES)
}

/// Whether the tiled kernel can take heads of this size.
pub(super) fn fits(group: &KvGroup) -> bool {
    widest(group, MAX_SLICES) > 0
}

/// The most tiles that one row can add to a step.
pub(crate) fn most_tiles_in_row(group: &KvGroup) -> usize {
    sharing(group).div_ceil(QUAD)
}

/// Room for the results of any launch's splits.
pub(super) fn partial_bytes(group: &KvGroup, limits: &Limits) -> usize {
    let tiles = limits.tokens * most_tiles_in_row(group) * group.kv_heads;
    let splits = tiles.saturating_mul(limits.context.div_ceil(MIN_SPAN)).min(BUSY_GROUPS);
    splits * MAX_QUADS * QUAD * (group.value_size + 2) * size_of::<f32>()
}

impl Tiling {
    /// The tilings that between them take every sequence in `band`.
    pub(crate) fn covering(group: &KvGroup, band: Range<usize>, batch_invariant: bool) -> Vec<Self> {
        let (sharing, wide) = (sharing(group), widest(group, MAX_SLICES));
        let narrow = sharing.div_ceil(QUAD);
        let tiling = |quads, takes| Self {
            quads,
            band: band.clone(),
            takes,
            sharing,
            kv_heads: group.kv_heads,
            window: window(group),
            may_split: !batch_invariant,
        };
        if batch_invariant || narrow >= wide {
            return vec![tiling(wide, 1..usize::MAX)];
        }
        let too_many = narrow * QUAD / sharing + 1;
        vec![tiling(narrow, 1..too_many), tiling(wide, too_many..usize::MAX)]
    }

    /// Appends its share of `step` to `tiles`.
    pub(crate) fn cut(&self, step: &Step, tiles: &mut Vec<Tile>) -> TileList {
        let (first, width) = (tiles.len(), self.quads * QUAD);
        let mut longest = 1;
        for (index, sequence) in (0..).zip(&step.sequences) {
            let rows = sequence.rows.start.max(self.band.start)..sequence.rows.end.min(self.band.end);
            if !self.takes.contains(&rows.len()) {
                continue;
            }
            let position = sequence.position as usize + rows.start - sequence.rows.start;
            let lines = rows.len() * self.sharing;
            // A tile starts up to a round before its first line's window, and ends at its last line.
            longest = longest.max((position + rows.len()).min(self.window + THREADS + width));
            // Last lines first: they see the most keys, so they should not be the last to start.
            tiles.extend((0..lines).step_by(width).rev().map(|line| Tile {
                first_line: ((rows.start - self.band.start) * self.sharing + line) as u32,
                lines: width.min(lines - line) as u32,
                position: (position + line / self.sharing) as u32,
                sequence: index,
            }));
        }
        let count = tiles.len() - first;
        let room = if self.may_split { BUSY_GROUPS / (count.max(1) * self.kv_heads) } else { 1 };
        let span = longest.div_ceil(room.max(1)).next_multiple_of(THREADS).max(MIN_SPAN);
        TileList { first, tiles: count, span, splits: longest.div_ceil(span) }
    }
}
