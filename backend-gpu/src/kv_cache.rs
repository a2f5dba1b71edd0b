//! The pool of keys, values and recurrent states, the tables of turns, and each row's place in both.

use everyarch_backend_api::{
    BLOCK_TOKENS, CacheKind, KvFormat, KvGroup, KvLayer, PoolLayout, Result, Rope, StateGroup, StateLayer,
};

use crate::abi::{CacheLayer, CacheRow, DeltaHead, Pages, ROPE_RUN};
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

/// One value head's state, as `kernels/ops/delta_rule.h` lays it out, in whole cache lines.
fn state_bytes(group: &StateGroup) -> usize {
    let matrix = 4 * group.key_size.next_multiple_of(16) * group.value_size;
    (matrix + 8 * (2 * group.key_size + group.value_size)).next_multiple_of(128)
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
            cache: cache_of(group.kind(), cx),
            rows: Section::default(),
        })
    }
}

/// The index of the program's cache of a kind.
pub(crate) fn cache_of(kind: CacheKind, cx: &Lowering<'_>) -> usize {
    cx.program.caches().iter().position(|cache| cache.kind == kind).expect("each kind has a cache")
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
        let layout = PoolLayout::new(cx.program, page_bytes, state_bytes);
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

/// Where each value head of a recurrent layer is, and the address that those places count from.
pub(crate) fn state_heads(
    layer: StateLayer,
    cx: &mut Lowering<'_>,
) -> Result<(DevicePointer, Vec<DeltaHead>)> {
    let (program, group) = (cx.program, cx.program.state().expect("a layer has a group"));
    let KvCache { layout, regions, .. } = &*cx.state()?;
    let pool = regions[0].pointer();
    let head = |head| {
        let place = layout.state_place(layer, head);
        DeltaHead {
            offset: regions[place.region].pointer().plus(place.offset).0.wrapping_sub(pool.0),
            block_bytes: layout.regions[place.region] as u64,
            part: program.state_part(layer, head).part as u32,
            key_head: (head / (group.value_heads / group.key_heads)) as u32,
        }
    };
    Ok((pool, (0..group.value_heads).map(head).collect()))
}

/// Where one attention layer is in the pool.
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
