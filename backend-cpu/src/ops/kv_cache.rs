//! The paged KV cache, and `RopeStoreKv`, which fills it.
//!
//! A block is one run of memory across every layer, so only blocks that were used are committed.
//! In it each KV head has its keys and then its values, one [`Square`] for every 16 elements of the
//! head. The lanes of keys are 16 tokens, and the lanes of values are 16 elements of the head.
//! That makes both the right-hand operand of a tile, with no sum across lanes.
//!
//! Groups in int8 have blocks of their own. The scales of a head's keys are one vector whose lanes are
//! the block's tokens, as are those of its values.

use std::ops::Range;

use bytemuck::cast_slice_mut;
use everyarch_backend_api::{
    BLOCK_TOKENS, BlockId, Bytes, KvFormat, KvGroup, KvLayer, Limits, Program, Result, Step,
};

use super::rows::{for_each_row, rms_norm};
use crate::format::{Format, Int8, Square};
use crate::memory::{Disjoint, Region, bytes_of};
use crate::pool::Pool;
use crate::simd::{LANES, Lanes, Simd};

const _: () = assert!(BLOCK_TOKENS == LANES);

/// Vectors that hold one head of one token.
pub(super) fn head_vectors(group: &KvGroup) -> usize {
    group.key_size.div_ceil(LANES)
}

/// The sum of `per_head` over every KV head of a block's layers in `format`.
fn per_block(groups: &[KvGroup], format: KvFormat, per_head: fn(&KvGroup) -> usize) -> usize {
    let kept = groups.iter().filter(|group| group.format == format);
    kept.map(|group| group.layers * group.kv_heads * per_head(group)).sum()
}

fn head_squares(group: &KvGroup) -> usize {
    2 * head_vectors(group)
}

/// Where one layer's squares and scales are in the [`Blocks`] of its format.
#[derive(Clone, Copy)]
pub(crate) struct LayerLayout {
    block_squares: usize,
    first: usize,
    head_vectors: usize,
    block_heads: usize,
    first_head: usize,
}

impl LayerLayout {
    #[inline(always)]
    pub(super) fn keys(&self, block: BlockId, kv_head: usize) -> usize {
        block.0 as usize * self.block_squares + self.first + kv_head * 2 * self.head_vectors
    }

    #[inline(always)]
    pub(super) fn values(&self, block: BlockId, kv_head: usize) -> usize {
        self.keys(block, kv_head) + self.head_vectors
    }

    #[inline(always)]
    pub(super) fn scales(&self, block: BlockId, kv_head: usize) -> usize {
        block.0 as usize * self.block_heads + self.first_head + kv_head
    }
}

/// The blocks of all the groups that are kept in `F`.
pub(crate) struct Blocks<F: Format> {
    pub(super) squares: Region<Square<F>>,
    /// Those of keys and of values, if `F` has scales.
    pub(super) scales: Region<[Lanes; 2]>,
}

impl<F: Format> Blocks<F> {
    fn new(groups: &[KvGroup], format: KvFormat, blocks: usize) -> Result<Self> {
        let squares = Region::new(blocks * per_block(groups, format, head_squares))?.with_huge_pages();
        let scales = Region::new(blocks * per_block(groups, format, |_| usize::from(F::SCALED)))?;
        Ok(Self { squares, scales })
    }

    fn discard(&mut self, groups: &[KvGroup], format: KvFormat, blocks: Range<usize>) {
        let elements = |each: usize| blocks.start * each..blocks.end * each;
        self.squares.discard(elements(per_block(groups, format, head_squares)));
        self.scales.discard(elements(per_block(groups, format, |_| usize::from(F::SCALED))));
    }
}

/// The gains of query heads and of key heads, and the norms' epsilon.
pub(crate) type Norms<'a> = ([&'a [f32]; 2], f32);

pub(crate) struct KvCache<F: Format> {
    groups: Vec<KvGroup>,
    pub(crate) model: Blocks<F>,
    pub(crate) int8: Blocks<Int8>,
    /// The block and the place in it of each of the step's rows.
    homes: Vec<(BlockId, usize)>,
    /// For each group and each of the step's rows, half a head of cosines and then of sines.
    turns: Vec<Region<f32>>,
}

pub(crate) fn block_size(program: &Program) -> Bytes {
    let groups = program.kv_groups();
    Bytes((LANES * LANES * program.dtype().size()) as u64) * per_block(groups, KvFormat::Model, head_squares)
        + bytes_of::<Square<Int8>>(per_block(groups, KvFormat::Int8, head_squares))
        + bytes_of::<[Lanes; 2]>(per_block(groups, KvFormat::Int8, |_| 1))
}

/// The memory that is needed besides the blocks.
pub(crate) fn tables_size(program: &Program, limits: &Limits) -> Bytes {
    let turns = bytes_of::<f32>(program.kv_groups().iter().map(|group| group.key_size).sum());
    (turns + bytes_of::<(BlockId, usize)>(1)) * limits.tokens
}

impl<F: Format> KvCache<F> {
    pub(crate) fn new(program: &Program, limits: &Limits) -> Result<Self> {
        let groups = program.kv_groups();
        let turns = groups.iter().map(|group| Region::new(limits.tokens * group.key_size));
        Ok(Self {
            groups: groups.to_vec(),
            model: Blocks::new(groups, KvFormat::Model, limits.blocks)?,
            int8: Blocks::new(groups, KvFormat::Int8, limits.blocks)?,
            homes: Vec::with_capacity(limits.tokens),
            turns: turns.collect::<Result<_>>()?,
        })
    }

    pub(crate) fn discard(&mut self, blocks: Range<usize>) {
        self.model.discard(&self.groups, KvFormat::Model, blocks.clone());
        self.int8.discard(&self.groups, KvFormat::Int8, blocks);
    }

    pub(crate) fn layer(&self, kv: KvLayer) -> (&KvGroup, LayerLayout) {
        let (earlier, group) = (&self.groups[..kv.group.index()], &self.groups[kv.group.index()]);
        let heads = kv.layer * group.kv_heads;
        let layout = LayerLayout {
            block_squares: per_block(&self.groups, group.format, head_squares),
            first: per_block(earlier, group.format, head_squares) + heads * head_squares(group),
            head_vectors: head_vectors(group),
            block_heads: per_block(&self.groups, group.format, |_| 1),
            first_head: per_block(earlier, group.format, |_| 1) + heads,
        };
        (group, layout)
    }

    /// Works out what every layer of the step shares.
    pub(crate) fn begin(&mut self, step: &Step) {
        self.homes.clear();
        for (number, sequence) in step.sequences.iter().enumerate().filter(|_| !self.groups.is_empty()) {
            for (row, position) in sequence.rows.clone().zip(sequence.position as usize..) {
                self.homes.push((
                    step.tables[0].block(number, position / BLOCK_TOKENS, 0),
                    position % BLOCK_TOKENS,
                ));
                for (group, turns) in self.groups.iter().zip(&mut self.turns) {
                    let (cosines, sines) = turns[row * group.key_size..].split_at_mut(group.key_size / 2);
                    for (pair, [cosine, sine]) in group.rope.turns(position, sequence.long_rope).enumerate() {
                        (cosines[pair], sines[pair]) = (cosine, sine);
                    }
                }
            }
        }
    }

    pub(crate) fn rope_and_store<S: Simd>(
        &mut self,
        s: S,
        pool: &mut Pool,
        kv: KvLayer,
        norms: Option<Norms<'_>>,
        qkv: &[f32],
        queries: &mut [f32],
    ) -> Result<()> {
        let (layout, group) = (self.layer(kv).1, &self.groups[kv.group.index()]);
        let op =
            RopeStore { group, layout, homes: &self.homes, turns: &self.turns[kv.group.index()], norms, qkv };
        match group.format {
            KvFormat::Model => op.run(s, pool, &mut self.model, queries),
            KvFormat::Int8 => op.run(s, pool, &mut self.int8, queries),
        }
    }
}

/// The operands of one `RopeStoreKv`.
struct RopeStore<'a> {
    group: &'a KvGroup,
    layout: LayerLayout,
    homes: &'a [(BlockId, usize)],
    turns: &'a [f32],
    norms: Option<Norms<'a>>,
    qkv: &'a [f32],
}

impl RopeStore<'_> {
    fn run<S: Simd, F: Format>(
        &self,
        s: S,
        pool: &mut Pool,
        blocks: &mut Blocks<F>,
        queries: &mut [f32],
    ) -> Result<()> {
        let (&KvGroup { heads, kv_heads, key_size: head_size, .. }, layout) = (self.group, self.layout);
        let cache = Disjoint::<F::Element>::new(blocks.squares.as_flattened_mut().as_flattened_mut());
        let scales = Disjoint::<f32>::new(cast_slice_mut(&mut blocks.scales));
        let element = |square: usize, term: usize, lane: usize| square * LANES * LANES + F::index(term, lane);
        for_each_row(
            s,
            pool,
            queries,
            heads * head_size,
            #[inline(always)]
            |row, queries, scratch| {
                let (block, token) = self.homes[row];
                let qkv = &self.qkv[row * (heads + 2 * kv_heads) * head_size..];
                let head = |index: usize| -> Range<usize> { index * head_size..(index + 1) * head_size };
                let (key, spare) = cast_slice_mut(scratch)[..2 * head_size].split_at_mut(head_size);
                // A decode's block has left the caches since its last token, and stores miss one at a time.
                let fetch = |row: usize, kv_head: usize| {
                    if let Some(&(block, _)) = self.homes.get(row)
                        && (row == 0 || self.homes[row - 1].0 != block)
                    {
                        let first = cache.address(element(layout.keys(block, kv_head), 0, 0));
                        s.prefetch_all(first.cast::<Square<F>>(), 2 * layout.head_vectors);
                    }
                };
                s.prefetch_all(qkv.as_ptr(), (heads + 2 * kv_heads) * head_size);
                if row == 0 {
                    (0..kv_heads).for_each(|index| fetch(row, index));
                }
                for index in 0..heads {
                    self.turn(s, row, 0, &qkv[head(index)], spare, &mut queries[head(index)]);
                }
                for index in 0..kv_heads {
                    fetch(row + 1, index);
                    self.turn(s, row, 1, &qkv[head(heads + index)], spare, key);
                    let mut value = &qkv[head(heads + kv_heads + index)];
                    if F::SCALED {
                        spare.copy_from_slice(value);
                        let first = layout.scales(block, index) * 2 * LANES + token;
                        // SAFETY: as for the elements below.
                        unsafe {
                            scales.part(first, 1)[0] = divide_by_scale(s, key);
                            scales.part(first + LANES, 1)[0] = divide_by_scale(s, spare);
                        }
                        value = spare;
                    }
                    let (keys, values) = (layout.keys(block, index), layout.values(block, index));
                    for (square, (key, value)) in key.chunks(LANES).zip(value.chunks(LANES)).enumerate() {
                        let key = F::round(s, s.load_front(key, 0.0));
                        let value = F::round(s, s.load_front(value, 0.0));
                        // SAFETY: these elements belong to this row's place in its block, and a block
                        // that is written has one owner.
                        unsafe {
                            cache.scatter(element(keys + square, 0, token), |term| F::index(term, 0), key);
                            cache.scatter(
                                element(values + square, token, 0),
                                |lane| F::index(0, lane),
                                value,
                            );
                        }
                    }
                }
            },
        )
    }

    /// Applies any norm to one of a row's heads, with the gains of that `kind`, and rotates it.
    #[inline(always)]
    fn turn<S: Simd>(&self, s: S, row: usize, kind: usize, head: &[f32], spare: &mut [f32], out: &mut [f32]) {
        let head = match self.norms {
            Some((gains, epsilon)) => {
                rms_norm(s, head, gains[kind], epsilon, spare);
                spare
            }
            None => head,
        };
        rotate(s, head, &self.turns[row * head.len()..][..head.len()], out);
    }
}

/// Divides a head by the scale that takes its largest magnitude to 127, and returns the scale. That is
/// NaN if any element is not finite, since no multiple can say so.
#[inline(always)]
fn divide_by_scale<S: Simd>(s: S, head: &mut [f32]) -> f32 {
    let (mut largest, mut faults) = (s.splat(0.0), s.splat(0.0));
    for values in head.chunks(LANES) {
        let magnitudes = s.field(s.load_front(values, 0.0), 0, u32::MAX >> 1, 0);
        largest = s.max(largest, magnitudes);
        faults = s.mul_add(magnitudes, s.splat(0.0), faults);
    }
    let scale = (s.largest(largest) / f32::from(i8::MAX)).max(f32::MIN_POSITIVE) + s.sum(faults);
    for value in head {
        *value /= scale;
    }
    scale
}

#[inline(always)]
fn rotate<S: Simd>(s: S, head: &[f32], turns: &[f32], out: &mut [f32]) {
    let half = head.len() / 2;
    for first in (0..half).step_by(LANES) {
        let (low, high) = (first..half, half + first..2 * half);
        let (x, y) = (s.load_front(&head[low.clone()], 0.0), s.load_front(&head[high.clone()], 0.0));
        let (cos, sin) = (s.load_front(&turns[low.clone()], 0.0), s.load_front(&turns[high.clone()], 0.0));
        s.store_front(s.sub(s.mul(x, cos), s.mul(y, sin)), &mut out[low]);
        s.store_front(s.add(s.mul(y, cos), s.mul(x, sin)), &mut out[high]);
    }
}
