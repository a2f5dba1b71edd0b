//! The pool of keys and values, the tables of turns, and each row's place in both.

use everyarch_backend_api::{BLOCK_TOKENS, KvFormat, KvGroup, KvLayer, PoolLayout, Result, Rope, StateGroup};

use crate::abi::{CacheLayer, CacheRow, Pages, ROPE_RUN};
use crate::device::{Allocation, DevicePointer};
use crate::lowering::{Launcher, Lowering, State};
use crate::upload::{Extent, Section, Upload};

/// One block of one layer's keys, and of its values, as `kernels/ops/kv_cache.h` lays them out. Both are
/// multiples of a chunk's 16 bytes.
fn page_bytes(group: &KvGroup) -> [usize; 2] {
    let token_bytes = |size: usize| match group.format {
        KvFormat::Model => 2 * size,
        KvFormat::Int8 => size.next_multiple_of(16) + 2,
    };
    [group.key_size, group.value_size].map(|size| group.kv_heads * BLOCK_TOKENS * token_bytes(size))
}

/// The pairs in a row of the table of turns. A thread reads a whole run or nothing.
pub(crate) fn turning_pairs(rope: &Rope) -> usize {
    rope.frequencies.len().next_multiple_of(ROPE_RUN as usize)
}

/// What the layers of one KV group share.
struct Group {
    rope: Rope,
    /// The cosine and sine of each pair at each position, and after those LongRoPE's.
    turns: DevicePointer,
    /// The row where LongRoPE's start, or 0 if there are none.
    first_long_turn: usize,
    cache: usize,
    rows: Section<CacheRow>,
}

impl Group {
    fn new(group: &KvGroup, cx: &mut Lowering<'_>) -> Result<Self> {
        let (rope, context, pairs) = (&group.rope, cx.target.limits.context, turning_pairs(&group.rope));
        let first_long_turn = rope.long.as_ref().map_or(0, |long| long.short_context.min(context));
        let length = (first_long_turn + context) * pairs;
        let turns = cx.allocator.table(length, || {
            let mut turns = Vec::with_capacity(length);
            for (positions, long) in [(first_long_turn, false), (context, true)] {
                for position in 0..positions {
                    turns.extend(rope.turns(position, long).chain(std::iter::repeat([1.0, 0.0])).take(pairs));
                }
            }
            turns
        })?;
        Ok(Self {
            rope: rope.clone(),
            turns,
            first_long_turn,
            cache: cache_of(group, cx),
            rows: Section::default(),
        })
    }
}

/// The index of the cache that holds a group.
pub(crate) fn cache_of(group: &KvGroup, cx: &Lowering<'_>) -> usize {
    cx.program.caches().iter().position(|cache| cache.kind == group.kind()).expect("each kind has a cache")
}

pub(crate) struct KvCache {
    layout: PoolLayout,
    regions: Vec<Allocation>,
    groups: Vec<Group>,
}

impl KvCache {
    /// Sets every byte of the first `blocks`.
    pub(crate) fn fill(&self, blocks: usize, byte: u8) -> Result<()> {
        self.regions
            .iter()
            .zip(&self.layout.regions)
            .try_for_each(|(region, bytes)| region.fill(0, byte, blocks * bytes))
    }
}

impl State for KvCache {
    fn new(cx: &mut Lowering<'_>) -> Result<Self> {
        let layout = PoolLayout::new(cx.program, page_bytes, StateGroup::head_bytes);
        let regions =
            layout.regions.iter().map(|&bytes| cx.allocator.pool_region(bytes)).collect::<Result<_>>()?;
        let groups =
            cx.program.kv_groups().iter().map(|group| Group::new(group, cx)).collect::<Result<_>>()?;
        Ok(Self { layout, regions, groups })
    }

    fn arrange(&mut self, extent: Extent, cursor: &mut usize) {
        for group in &mut self.groups {
            group.rows = Section::next(cursor, extent.rows);
        }
    }

    fn pack(&mut self, upload: &Upload, bytes: &mut [u8]) {
        for group in &self.groups {
            let rows = group.rows.of(bytes);
            for (index, span) in upload.spans.iter().enumerate() {
                let table = upload.table(group.cache, index);
                let first_turn = if span.long_rope { group.first_long_turn as u32 } else { 0 };
                for (row, position) in
                    rows[span.row as usize..].iter_mut().zip(span.position..span.position + span.tokens)
                {
                    let query_scale = group.rope.query_scale(position as usize);
                    *row = CacheRow { position, table, turn: first_turn + position, query_scale };
                }
            }
        }
    }
}

/// Where one layer is in the pool.
#[derive(Clone, Copy)]
pub(crate) struct LayerPlace {
    pub(crate) group: usize,
    pub(crate) turns: DevicePointer,
    part: usize,
    /// It has no tables yet, since those move with the size of the step.
    cache: CacheLayer,
}

impl LayerPlace {
    pub(crate) fn new(kv: KvLayer, cx: &mut Lowering<'_>) -> Result<Self> {
        let (program, index) = (cx.program, kv.group.index());
        let (group, part) = (program.kv_group(kv), program.cache_part(kv));
        let KvCache { layout, regions, groups } = &*cx.state()?;
        let places = layout.place(kv);
        let [keys, values] =
            [(places[0], group.key_size), (places[1], group.value_size)].map(|(place, size)| Pages {
                first: regions[place.region].pointer().plus(place.offset),
                block_chunks: (layout.regions[place.region] / 16) as u32,
                size: size as u32,
            });
        let (parts, kv_heads) = (program.caches()[part.cache.index()].parts as u32, group.kv_heads as u32);
        let cache = CacheLayer { keys, values, parts, kv_heads, ..Default::default() };
        Ok(Self { group: index, turns: groups[index].turns, part: part.part, cache })
    }

    /// The layer and its group's rows, in the step that is being launched.
    pub(crate) fn in_step(&self, launcher: &Launcher<'_>) -> (CacheLayer, DevicePointer) {
        let (upload, group) = (launcher.upload, &launcher.states.get::<KvCache>().groups[self.group]);
        (
            CacheLayer { tables: upload.at(upload.tail).plus(4 * self.part), ..self.cache },
            upload.at(group.rows),
        )
    }
}
