//! The pool of keys and values, and each row's place in it.

use everyarch_backend_api::{BLOCK_TOKENS, Cache, KvFormat, KvGroup, KvLayer, PoolLayout, Result};

use crate::abi::Row;
use crate::device::{Allocation, DevicePointer};
use crate::lowering::{Lowering, State};
use crate::upload::{Extent, Section, Upload};

/// One block of one layer's keys, or of its values, as `kernels/ops/kv_cache.h` lays it out.
pub(crate) fn block_bytes(group: &KvGroup) -> usize {
    let token_bytes = match group.format {
        KvFormat::Model => 2 * group.key_size,
        KvFormat::Int8 => group.key_size.next_multiple_of(16) + 2,
    };
    group.kv_heads * BLOCK_TOKENS * token_bytes
}

pub(crate) struct KvCache {
    layout: PoolLayout,
    pub(crate) regions: Vec<Allocation>,
    /// By group, the cosine and sine of every position and pair.
    pub(crate) turns: Vec<DevicePointer>,
    pub(crate) rows: Section<Row>,
}

impl KvCache {
    /// A layer's keys, and its values.
    pub(crate) fn layer(&self, kv: KvLayer) -> [DevicePointer; 2] {
        self.layout.place(kv).map(|place| self.regions[place.region].pointer().plus(place.offset))
    }
}

impl State for KvCache {
    fn new(cx: &mut Lowering<'_>) -> Result<Self> {
        let (program, context) = (cx.program, cx.target.limits.context);
        let layout = PoolLayout::new(program, |group| [block_bytes(group); 2]);
        let is_known = |group: &KvGroup| {
            let rope = &group.rope;
            layout.regions.iter().all(|&size| size == block_bytes(group))
                && [group.value_size, 2 * rope.frequencies.len()] == [group.key_size; 2]
                && (rope.long.is_none() && rope.query_growth.is_none() && group.score_cap.is_none())
        };
        if !matches!(program.caches(), [Cache { parts: 1, .. }]) || !program.kv_groups().iter().all(is_known)
        {
            return Err(cx.target.unsupported("attention of this kind"));
        }
        let regions =
            layout.regions.iter().map(|&bytes| cx.allocator.pool_region(bytes)).collect::<Result<_>>()?;
        let turns = |group: &KvGroup| {
            let make = || (0..context).flat_map(|position| group.rope.turns(position, false)).collect();
            cx.allocator.table(context * group.rope.frequencies.len(), make)
        };
        let turns = program.kv_groups().iter().map(turns).collect::<Result<_>>()?;
        Ok(Self { layout, regions, turns, rows: Section::default() })
    }

    fn arrange(&mut self, extent: Extent, cursor: &mut usize) {
        self.rows = Section::next(cursor, extent.rows);
    }

    fn pack(&mut self, upload: &Upload, bytes: &mut [u8]) {
        for (index, span) in upload.spans.iter().enumerate() {
            let table = upload.table(0, index);
            for (row, position) in (span.row..span.row + span.tokens).zip(span.position..) {
                let block =
                    upload.tail.of(bytes)[table.wrapping_add(position / BLOCK_TOKENS as u32) as usize];
                self.rows.of(bytes)[row as usize] = Row { unused: 0, position, table, block };
            }
        }
    }
}
