//! The blocks that every cache draws on.
//!
//! A block is one run of memory, so only blocks that were used are committed. It holds the layers of one part of one
//! cache, side by side. All parts start at the front of a block, so wherever its present owner has not written, it may
//! hold another part's bytes in another format.
//!
//! In a layer each KV head has its keys and then its values, one [`Square`] for every 16 elements of the head. The
//! lanes of keys are 16 tokens, and the lanes of values are 16 elements of the head. That makes both the right-hand
//! operand of a tile, with no sum across lanes. In int8 the heads' [`Scales`] follow.
//!
//! A part of a recurrent state is a [`StatePage`] for each of its value heads.

use std::collections::HashMap;
use std::ops::Range;

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use everyarch_backend_api::{
    BLOCK_TOKENS, BlockId, Bytes, CachePart, KvFormat, KvGroup, KvLayer, Limits, Program, Result, StateGroup,
    StateLayer, Step,
};

use crate::format::{Format, Square};
use crate::memory::{Disjoint, Region};
use crate::simd::{LANES, Lanes};

const _: () = assert!(BLOCK_TOKENS == LANES);

/// Those of one head's keys and of its values. The lanes are the block's tokens.
pub(crate) type Scales = [Lanes; 2];

/// Where one layer is in every block.
#[derive(Clone, Copy)]
pub(crate) struct LayerLayout {
    /// Squares that hold a head's keys, which is also the vectors in one key.
    pub(crate) key_vectors: usize,
    pub(crate) value_vectors: usize,
    part: CachePart,
    /// Bytes from the start of a block to the squares, and to the scales.
    offsets: [usize; 2],
    /// A block's size in squares, and in scales.
    strides: [usize; 2],
}

impl LayerLayout {
    /// The block that holds an entry of one of a step's sequences.
    #[inline(always)]
    pub(crate) fn block(&self, step: &Step, sequence: usize, entry: usize) -> BlockId {
        step.tables[self.part.cache.index()].block(sequence, entry, self.part.part)
    }

    #[inline(always)]
    pub(crate) fn keys(&self, block: BlockId, kv_head: usize) -> usize {
        block.0 as usize * self.strides[0] + kv_head * (self.key_vectors + self.value_vectors)
    }

    #[inline(always)]
    pub(crate) fn values(&self, block: BlockId, kv_head: usize) -> usize {
        self.keys(block, kv_head) + self.key_vectors
    }

    #[inline(always)]
    pub(crate) fn scales(&self, block: BlockId, kv_head: usize) -> usize {
        block.0 as usize * self.strides[1] + kv_head
    }

    /// The layer's elements and its scales, each flattened, among the [pool's bytes](BlockPool::bytes).
    pub(crate) fn for_writing<'a, F: Format>(
        &self,
        pool: &'a Disjoint<'_, u8>,
    ) -> (Disjoint<'a, F::Element>, Disjoint<'a, f32>) {
        (pool.cast(self.offsets[0]), pool.cast(self.offsets[1]))
    }
}

/// One value head's state, in vectors: a scale, the last inputs of each vector of its channels, and its matrix.
#[derive(Clone, Copy)]
pub(crate) struct StatePage {
    pub(crate) key_vectors: usize,
    /// Whole strips.
    value_vectors: usize,
}

impl StatePage {
    /// Vectors across the widest strip of a matrix.
    pub(crate) const STRIP: usize = 2;

    pub(crate) fn new(group: &StateGroup) -> Self {
        let value_vectors = group.value_size.div_ceil(LANES).next_multiple_of(Self::STRIP);
        Self { key_vectors: group.key_size.div_ceil(LANES), value_vectors }
    }

    /// Where a query, a key and a value are among a head's channels.
    #[inline(always)]
    pub(crate) fn runs(self) -> [Range<usize>; 3] {
        let keys = self.key_vectors;
        [0..keys, keys..2 * keys, 2 * keys..self.channels()]
    }

    #[inline(always)]
    pub(crate) fn channels(self) -> usize {
        2 * self.key_vectors + self.value_vectors
    }

    #[inline(always)]
    pub(crate) fn matrix(self) -> Range<usize> {
        let start = 1 + (StateGroup::MAX_TAPS - 1) * self.channels();
        start..start + LANES * self.key_vectors * self.value_vectors
    }

    #[inline(always)]
    pub(crate) fn len(self) -> usize {
        self.matrix().end
    }
}

/// Where one value head's page is in every block, in vectors.
#[derive(Clone, Copy)]
pub(crate) struct StateLayout {
    part: CachePart,
    offset: usize,
    stride: usize,
}

impl StateLayout {
    /// Where it is in an entry of one of a step's sequences.
    #[inline(always)]
    pub(crate) fn page(&self, step: &Step, sequence: usize, entry: usize) -> usize {
        let block = step.tables[self.part.cache.index()].block(sequence, entry, self.part.part);
        block.0 as usize * self.stride + self.offset
    }
}

/// A block's bytes, every attention layer's layout by group, and every value head's by recurrent layer.
fn lay_out(program: &Program) -> (usize, Vec<Vec<LayerLayout>>, Vec<Vec<StateLayout>>) {
    let sizes = |group: &KvGroup| match group.format {
        KvFormat::Model => (LANES * LANES * program.dtype().size(), 0),
        KvFormat::Int8 => (LANES * LANES, size_of::<Scales>()),
    };
    let (mut used, mut layers) = (HashMap::<CachePart, usize>::new(), vec![]);
    for (id, group) in program.kv_group_ids().zip(program.kv_groups()) {
        let ((square, scales), heads) = (sizes(group), group.kv_heads);
        let [key_vectors, value_vectors] =
            [group.key_size, group.value_size].map(|size| size.div_ceil(LANES));
        let place = |layer| {
            let part = program.cache_part(id.layer(layer));
            let used = used.entry(part).or_default();
            let offsets = [*used, *used + heads * (key_vectors + value_vectors) * square];
            *used = offsets[1] + heads * scales;
            LayerLayout { key_vectors, value_vectors, part, offsets, strides: [0; 2] }
        };
        layers.push((0..group.layers).map(place).collect::<Vec<_>>());
    }
    let mut states = vec![];
    for (group, layer) in
        program.state().iter().flat_map(|&group| group.layer_ids().map(move |id| (group, id)))
    {
        let place = |head| {
            let part = program.state_part(layer, head);
            let used = used.entry(part).or_default();
            let offset = *used / size_of::<Lanes>();
            *used += StatePage::new(group).len() * size_of::<Lanes>();
            StateLayout { part, offset, stride: 0 }
        };
        states.push((0..group.value_heads).map(place).collect::<Vec<_>>());
    }
    // Kernels count in squares, so a block is a whole number of each size of them.
    let square = program.kv_groups().iter().map(|group| sizes(group).0).max().unwrap_or(1);
    let block = used.into_values().max().unwrap_or(0).next_multiple_of(square);
    for (group, layers) in program.kv_groups().iter().zip(&mut layers) {
        layers
            .iter_mut()
            .for_each(|layer| layer.strides = [block / sizes(group).0, block / size_of::<Scales>()]);
    }
    states.iter_mut().flatten().for_each(|head| head.stride = block / size_of::<Lanes>());
    (block, layers, states)
}

pub(crate) struct BlockPool {
    bytes: Region<u8>,
    block_bytes: usize,
    layers: Vec<Vec<LayerLayout>>,
    states: Vec<Vec<StateLayout>>,
}

impl BlockPool {
    pub(crate) fn block_size(program: &Program) -> Bytes {
        Bytes(lay_out(program).0 as u64)
    }

    pub(crate) fn new(program: &Program, limits: &Limits) -> Result<Self> {
        let (block_bytes, layers, states) = lay_out(program);
        Ok(Self {
            bytes: Region::new(limits.blocks * block_bytes)?.with_huge_pages(),
            block_bytes,
            layers,
            states,
        })
    }

    pub(crate) fn discard(&mut self, blocks: Range<BlockId>) {
        self.bytes
            .discard(blocks.start.0 as usize * self.block_bytes..blocks.end.0 as usize * self.block_bytes);
    }

    pub(crate) fn layout(&self, kv: KvLayer) -> LayerLayout {
        self.layers[kv.group.index()][kv.layer]
    }

    /// The layouts of a recurrent layer's heads, and the vectors that they count in.
    pub(crate) fn states(&mut self, layer: StateLayer) -> (&[StateLayout], Disjoint<'_, Lanes>) {
        (&self.states[layer.index()], Disjoint::new(cast_slice_mut(&mut self.bytes)))
    }

    pub(crate) fn bytes(&mut self) -> Disjoint<'_, u8> {
        Disjoint::new(&mut self.bytes)
    }

    /// The squares and the scales that a layer's layout counts in.
    pub(crate) fn for_reading<F: Format>(&self, layout: &LayerLayout) -> (&[Square<F>], &[Scales]) {
        (self.from(layout.offsets[0]), self.from(layout.offsets[1]))
    }

    fn from<T: Pod>(&self, offset: usize) -> &[T] {
        let bytes = &self.bytes[offset..];
        cast_slice(&bytes[..bytes.len() / size_of::<T>() * size_of::<T>()])
    }
}
