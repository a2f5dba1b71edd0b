//! All of a runner's device memory: its sizes, which give the footprint, and the allocations.

use std::sync::Arc;

use everyarch_backend_api::{
    BLOCK_TOKENS, Bytes, Footprint, KvFormat, KvGroup, Limits, NO_COLUMN, Precision, Program, Result, Rows,
    Shape,
};

use crate::BlasLibrary;
use crate::abi::{self, stride_of};
use crate::blas::Blas;
use crate::linear_plan::Choice;
use crate::plans::Plans;
use crate::regrouping;
use crate::resources::{Allocation, Stream};
use crate::upload::Layout;
use crate::weights;

/// Drivers map device memory in pages of this size, so a large allocation may waste up to one.
const PAGE: usize = 2 << 20;

/// What drivers take for graphs and launch queues once steps run.
const DRIVER_RESERVE: Bytes = Bytes(128 << 20);

pub(crate) fn row_bytes(buffer: Shape) -> usize {
    stride_of(buffer.width) * if buffer.precision == Precision::Full { 4 } else { 2 }
}

pub(crate) fn row_capacity(buffer: Shape, limits: &Limits) -> usize {
    match buffer.rows {
        Rows::Tokens => limits.tokens,
        Rows::Outputs => limits.outputs,
    }
}

/// Tokens of penalty history that one step can upload without waiting for the device.
pub(crate) fn history_capacity(limits: &Limits) -> usize {
    limits.context + limits.tokens
}

/// The largest upload of masks: a place for each output, and the words of each draw.
pub(crate) fn mask_bytes(program: &Program, limits: &Limits) -> usize {
    let words = program.vocabulary().unwrap_or(0).div_ceil(32);
    4 * (limits.outputs + limits.outputs.min(limits.sequences) * words)
}

/// One block of one layer's keys, or of its values, as `kernels/ops/kv_cache.h` lays it out.
pub(crate) fn block_bytes(group: &KvGroup) -> usize {
    let token_bytes = match group.format {
        KvFormat::Model => 2 * group.key_size,
        KvFormat::Int8 => group.key_size.next_multiple_of(16) + 2,
    };
    group.kv_heads * BLOCK_TOKENS * token_bytes
}

/// One KV group's memory.
pub(crate) struct GroupStorage<T> {
    /// The cosine and sine of every position and pair.
    pub(crate) turns: T,
    pub(crate) partial_sums: T,
    pub(crate) partial_scales: T,
    pub(crate) counters: T,
}

/// Everything but the weights and the cache: allocations, or only their sizes.
pub(crate) struct Scratch<T> {
    pub(crate) buffers: Vec<T>,
    pub(crate) groups: Vec<GroupStorage<T>>,
    pub(crate) orders: Vec<T>,
    /// The inverses of the orders that attention can follow.
    pub(crate) places: Vec<Option<T>>,
    pub(crate) step: T,
    pub(crate) partials: T,
    pub(crate) counters: T,
    pub(crate) last_tokens: T,
    pub(crate) counts: T,
    pub(crate) history: T,
    pub(crate) masks: T,
    pub(crate) results: T,
}

impl<T> Scratch<T> {
    /// Calls `make` with each size, and whether that memory must start as zeros.
    fn build(
        program: &Program,
        limits: &Limits,
        plans: &Plans,
        mut make: impl FnMut(usize, bool) -> Result<T>,
    ) -> Result<Self> {
        let mut buffers = vec![];
        for &buffer in program.buffers() {
            let is_padded = stride_of(buffer.width) != buffer.width;
            buffers.push(make(row_capacity(buffer, limits) * row_bytes(buffer), is_padded)?);
        }
        let mut groups = vec![];
        for (group, planner) in program.kv_groups().iter().zip(&plans.attention) {
            let (parts, queries) = planner.as_ref().map_or((0, 0), |planner| {
                (
                    planner.capacity(limits.tokens, limits.sequences).merges * group.kv_heads,
                    planner.decode.rows(),
                )
            });
            let partials = parts * queries;
            groups.push(GroupStorage {
                turns: make(limits.context * group.key_size * 4, false)?,
                partial_sums: make(partials * group.key_size * 4, false)?,
                partial_scales: make(partials * 8, false)?,
                counters: make(parts * 4, true)?,
            });
        }
        let mut places = vec![];
        for inverse in regrouping::places(program) {
            places.push(inverse.map(|inverse| make(size_of_val(&*inverse), false)).transpose()?);
        }
        let orders = program.orders().iter().map(|order| make(4 * stride_of(order.len()), false));
        Ok(Self {
            buffers,
            groups,
            places,
            orders: orders.collect::<Result<_>>()?,
            step: make(Layout::most_bytes(limits, &plans.attention), false)?,
            partials: make(plans.linear.workspace_floats() * 4, false)?,
            counters: make(plans.linear.counters() * 4, true)?,
            last_tokens: make(limits.sequences * 4, true)?,
            counts: make(limits.sequences * stride_of(program.vocabulary().unwrap_or(0)) * 4, false)?,
            history: make(history_capacity(limits) * 4, false)?,
            masks: make(mask_bytes(program, limits), false)?,
            results: make(limits.outputs * size_of::<abi::Sampled>(), true)?,
        })
    }
}

pub(crate) struct Storage {
    pub(crate) weights: Vec<Allocation>,
    /// Keys and values, by group and layer. Each has one block more than requests use, for padding rows.
    pub(crate) cache: Vec<Vec<[Allocation; 2]>>,
    pub(crate) scratch: Scratch<Allocation>,
    pub(crate) blas: Option<Blas>,
}

impl Storage {
    pub(crate) fn footprint(program: &Program, limits: &Limits, plans: &Plans) -> Result<Footprint> {
        let mapped =
            |bytes: usize| Bytes(bytes.next_multiple_of(if bytes > PAGE / 2 { PAGE } else { 512 }) as u64);
        let caches: usize = program.kv_groups().iter().map(|group| 2 * group.layers).sum();
        let block = program
            .kv_groups()
            .iter()
            .map(|group| Bytes(block_bytes(group) as u64) * (2 * group.layers))
            .sum();
        let mut scratch = DRIVER_RESERVE + block + Bytes(PAGE as u64) * caches;
        Scratch::build(program, limits, plans, |bytes, _| {
            scratch = scratch + mapped(bytes);
            Ok(())
        })?;
        if plans.library.is_some() {
            scratch = scratch + Blas::footprint(program, limits);
        }
        let weights = program.weights().map(|(_, weight)| mapped(weights::bytes_of(weight, program))).sum();
        Ok(Footprint { weights, scratch, block })
    }

    /// Allocates everything, and fills all but the weights.
    pub(crate) fn allocate(
        stream: &Arc<Stream>,
        program: &Program,
        limits: &Limits,
        plans: &Plans,
    ) -> Result<Self> {
        let weights =
            program.weights().map(|(_, weight)| Allocation::new(stream, weights::bytes_of(weight, program)));
        let weights = weights.collect::<Result<_>>()?;
        let scratch = Scratch::build(program, limits, plans, |bytes, zeroed| match zeroed {
            true => Allocation::zeroed(stream, bytes),
            false => Allocation::new(stream, bytes),
        })?;
        for (order, place) in program.orders().iter().zip(&scratch.orders) {
            let mut padded = order.clone();
            padded.resize(stride_of(order.len()), NO_COLUMN);
            place.write(bytemuck::cast_slice(&padded))?;
        }
        for (inverse, place) in
            regrouping::places(program).iter().flatten().zip(scratch.places.iter().flatten())
        {
            place.write(bytemuck::cast_slice(inverse))?;
        }
        let mut cache = vec![];
        for (group, storage) in program.kv_groups().iter().zip(&scratch.groups) {
            let turns: Vec<[f32; 2]> =
                (0..limits.context).flat_map(|position| group.rope.turns(position, false)).collect();
            storage.turns.write(bytemuck::cast_slice(&turns))?;
            let half = || Allocation::new(stream, (limits.blocks + 1) * block_bytes(group));
            cache.push((0..group.layers).map(|_| Ok([half()?, half()?])).collect::<Result<_>>()?);
        }
        let open = |library: &'static dyn BlasLibrary| match Blas::open(library, stream, program, limits) {
            Err(error) if plans.linear.forced != Some(Choice::Library) => {
                tracing::warn!("{} will not be used: {error}", library.title());
                None
            }
            opened => Some(opened),
        };
        let blas = plans.library.and_then(open).transpose()?;
        Ok(Self { weights, cache, scratch, blas })
    }
}
