//! `RopeStoreKv`, which fills the [blocks](crate::block_pool).

use bytemuck::cast_slice_mut;
use everyarch_backend_api::ops::{Heads, RopeStoreKv};
use everyarch_backend_api::{BLOCK_TOKENS, BlockId, Bytes, KvFormat, KvGroup, Limits, Program, Result, Step};

use super::{Launch, Lower, Needs, State, Target};
use crate::block_pool::LayerLayout;
use crate::executor::Device;
use crate::format::{Format, Int8, Square};
use crate::memory::{Disjoint, Region, bytes_of, carve};
use crate::simd::norm::{inverse_rms, rms_norm};
use crate::simd::{LANES, Simd};
use crate::threads::{ThreadPool, for_each_row};

/// What every layer needs to know of a step's rows.
pub(super) struct Positions {
    /// Each row's sequence and position.
    rows: Vec<(usize, usize)>,
    /// For each group and row, a cosine for each pair that turns, and then a sine.
    turns: Vec<Region<f32>>,
}

fn pairs(group: &KvGroup) -> usize {
    group.rope.frequencies.len()
}

impl State for Positions {
    fn size(program: &Program, limits: &Limits) -> Bytes {
        let turns = bytes_of::<[f32; 2]>(program.kv_groups().iter().map(pairs).sum());
        (turns + bytes_of::<(usize, usize)>(1)) * limits.tokens
    }

    fn new(program: &Program, limits: &Limits) -> Result<Self> {
        let turns = program.kv_groups().iter().map(|group| Region::new(limits.tokens * 2 * pairs(group)));
        Ok(Self { rows: Vec::with_capacity(limits.tokens), turns: turns.collect::<Result<_>>()? })
    }

    fn begin(&mut self, program: &Program, step: &Step) {
        self.rows.clear();
        self.rows.extend(step.positions());
        for (group, turns) in program.kv_groups().iter().zip(&mut self.turns) {
            for (row, &(sequence, position)) in self.rows.iter().enumerate() {
                let (cosines, sines) = turns[row * 2 * pairs(group)..].split_at_mut(pairs(group));
                for (pair, [cosine, sine]) in
                    group.rope.turns(position, step.sequences[sequence].long_rope).enumerate()
                {
                    (cosines[pair], sines[pair]) = (cosine, sine);
                }
            }
        }
    }
}

impl Lower for RopeStoreKv {
    type State = Positions;

    fn needs(&self, target: Target<'_>) -> Needs {
        Needs {
            thread_scratch: 2 * target.program.kv_group(self.kv).key_size.div_ceil(LANES),
            ..Needs::default()
        }
    }

    fn run<S: Simd, F: Format>(
        &self,
        positions: &mut Positions,
        device: &mut Device<S, F>,
        launch: Launch<'_>,
    ) -> Result<()> {
        let Device { simd, program, threads, weights, values, blocks, .. } = device;
        let (group, queries) = (program.kv_group(self.kv), &mut *values.get_mut(self.queries));
        let gains = self.norms.map_or([None; 2], |norms| [Some(norms.query), norms.key]);
        let op = Operands {
            step: launch.step,
            group,
            layout: blocks.layout(self.kv),
            rows: &positions.rows,
            turns: &positions.turns[self.kv.group.index()],
            gains: gains.map(|gain| gain.map(|gain| weights.vector(gain))),
            normalises_values: self.norms.is_some_and(|norms| norms.values),
            epsilon: self.norms.map_or(0.0, |norms| norms.epsilon),
            heads: self.heads,
            qkv: &values.get(self.qkv),
            width: values.width(self.qkv),
        };
        match group.format {
            KvFormat::Model => op.run::<S, F>(*simd, threads, &blocks.bytes(), queries),
            KvFormat::Int8 => op.run::<S, Int8>(*simd, threads, &blocks.bytes(), queries),
        }
    }
}

struct Operands<'a> {
    step: &'a Step,
    group: &'a KvGroup,
    layout: LayerLayout,
    rows: &'a [(usize, usize)],
    turns: &'a [f32],
    /// Those of query heads, and of key heads.
    gains: [Option<&'a [f32]>; 2],
    normalises_values: bool,
    epsilon: f32,
    heads: Heads,
    qkv: &'a [f32],
    /// Of a row of `qkv`.
    width: usize,
}

impl Operands<'_> {
    #[inline(always)]
    fn block(&self, row: usize) -> BlockId {
        let (sequence, position) = self.rows[row];
        self.layout.block(self.step, sequence, position / BLOCK_TOKENS)
    }

    fn run<S: Simd, F: Format>(
        &self,
        s: S,
        threads: &mut ThreadPool,
        pool: &Disjoint<'_, u8>,
        queries: &mut [f32],
    ) -> Result<()> {
        let (&KvGroup { heads, kv_heads, key_size, value_size, .. }, layout) = (self.group, self.layout);
        let (width, stored_heads) = (self.width, if self.heads == Heads::Q { 0 } else { kv_heads });
        let first_value = (heads + if self.heads == Heads::Qkv { kv_heads } else { 0 }) * key_size;
        let (cache, scales) = layout.for_writing::<F>(pool);
        let element = |square: usize, term: usize, lane: usize| square * LANES * LANES + F::index(term, lane);
        for_each_row(
            s,
            threads,
            queries,
            heads * key_size,
            #[inline(always)]
            |row, queries, scratch| {
                let (qkv, block, position) =
                    (&self.qkv[row * width..][..width], self.block(row), self.rows[row].1);
                let (token, scratch) = (position % BLOCK_TOKENS, &mut cast_slice_mut(scratch));
                let (key, spare) = (carve(scratch, key_size), carve(scratch, key_size));
                // A decode's block has left the caches since its last token, and stores miss one at a time.
                let fetch = |block: BlockId, kv_head: usize| {
                    let first = cache.address(element(layout.keys(block, kv_head), 0, 0));
                    s.prefetch_all(first.cast::<Square<F>>(), layout.key_vectors + layout.value_vectors);
                };
                let next =
                    (row + 1 < self.rows.len()).then(|| self.block(row + 1)).filter(|&next| next != block);
                s.prefetch_all(qkv.as_ptr(), width);
                if row == 0 {
                    (0..stored_heads).for_each(|index| fetch(block, index));
                }
                for index in 0..heads {
                    let head = index * key_size..(index + 1) * key_size;
                    self.turn(s, row, self.gains[0], &qkv[head.clone()], spare, &mut queries[head]);
                }
                if self.group.rope.query_growth.is_some() {
                    let scale = self.group.rope.query_scale(position);
                    for value in queries {
                        *value *= scale;
                    }
                }
                for index in 0..stored_heads {
                    if let Some(next) = next {
                        fetch(next, index);
                    }
                    self.turn(
                        s,
                        row,
                        self.gains[1],
                        &qkv[(heads + index) * key_size..][..key_size],
                        spare,
                        key,
                    );
                    let mut value = &qkv[first_value + index * value_size..][..value_size];
                    if F::SCALED || self.normalises_values {
                        let spare = &mut spare[..value_size];
                        let scale =
                            if self.normalises_values { inverse_rms(s, value, self.epsilon) } else { 1.0 };
                        for (out, value) in spare.iter_mut().zip(value) {
                            *out = value * scale;
                        }
                        if F::SCALED {
                            let first = layout.scales(block, index) * 2 * LANES + token;
                            // SAFETY: as for the elements below.
                            unsafe {
                                scales.part(first, 1)[0] = divide_by_scale(s, key);
                                scales.part(first + LANES, 1)[0] = divide_by_scale(s, spare);
                            }
                        }
                        value = spare;
                    }
                    for (square, key) in (layout.keys(block, index)..).zip(key.chunks(LANES)) {
                        let key = F::round(s, s.load_front(key, 0.0));
                        // SAFETY: these elements belong to this row's place in its block, and a block that is written
                        // has one owner.
                        unsafe { cache.scatter(element(square, 0, token), |term| F::index(term, 0), key) };
                    }
                    for (square, value) in (layout.values(block, index)..).zip(value.chunks(LANES)) {
                        let value = F::round(s, s.load_front(value, 0.0));
                        // SAFETY: as for the key.
                        unsafe { cache.scatter(element(square, token, 0), |lane| F::index(0, lane), value) };
                    }
                }
            },
        )
    }

    /// Applies the norm with any `gain` to one of a row's heads, and rotates it.
    #[inline(always)]
    fn turn<S: Simd>(
        &self,
        s: S,
        row: usize,
        gain: Option<&[f32]>,
        head: &[f32],
        spare: &mut [f32],
        out: &mut [f32],
    ) {
        let head = match gain {
            Some(gain) => {
                rms_norm(s, head, gain, self.epsilon, spare);
                spare
            }
            None => head,
        };
        let (pairs, half) = (pairs(self.group), head.len() / 2);
        if pairs < half {
            out.copy_from_slice(head);
        }
        let (cosines, sines) = self.turns[row * 2 * pairs..][..2 * pairs].split_at(pairs);
        for first in (0..pairs).step_by(LANES) {
            let (low, high) = (first..pairs, half + first..half + pairs);
            let (x, y) = (s.load_front(&head[low.clone()], 0.0), s.load_front(&head[high.clone()], 0.0));
            let (cos, sin) = (s.load_front(&cosines[first..], 0.0), s.load_front(&sines[first..], 0.0));
            s.store_front(s.sub(s.mul(x, cos), s.mul(y, sin)), &mut out[low]);
            s.store_front(s.add(s.mul(y, cos), s.mul(x, sin)), &mut out[high]);
        }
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
