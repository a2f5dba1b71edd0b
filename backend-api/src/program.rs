//! A model as a flat list of coarse ops over numbered values.

use crate::{
    Cache, CacheKind, CachePart, DType, KvGroup, KvGroupId, KvLayer, Op, StateGroup, StateLayer, Weight,
    WeightId, Work,
};

/// A matrix that one op makes and any number of later ones read.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[must_use]
pub struct Value(pub(crate) usize);

impl Value {
    /// The position in [`Program::values`].
    pub fn index(self) -> usize {
        self.0
    }
}

/// An index into [`Program::buffers`]. Values of one shape whose lives do not overlap share a buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct BufferId(pub(crate) usize);

impl BufferId {
    /// The position in the program's list.
    pub fn index(self) -> usize {
        self.0
    }
}

/// What a value has one row for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rows {
    /// Each of the step's [`tokens`](crate::Step::tokens).
    Tokens,
    /// Each of the step's [`outputs`](crate::Step::outputs). There may be none.
    Outputs,
}

/// The least that a value's elements must hold. A backend may always keep more.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Precision {
    /// f32: the residual stream, what is added to it, and the logits.
    Full,
    /// The program's [`DType`].
    Model,
    /// The digits of the program's [`DType`], for values that may pass 65,504. In f16 a backend can scale
    /// them by a power of two. An op takes them only where it says so.
    Wide,
}

/// The shape of a value, or of the buffer that holds it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Shape {
    /// How many rows a step uses.
    pub rows: Rows,
    /// Elements in a row: any positive number.
    pub width: usize,
    /// The format of an element.
    pub precision: Precision,
}

/// Names one of a program's lists of columns, which [`Program::order`] gives.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct OrderId(pub(crate) usize);

impl OrderId {
    /// The position in [`Program::orders`].
    pub fn index(self) -> usize {
        self.0
    }
}

/// In a list of columns: a column of zeros.
pub const NO_COLUMN: u32 = u32::MAX;

/// A program's place among those that run one model together, each on its own device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rank {
    /// Below `count`.
    pub index: usize,
    /// How many there are.
    pub count: usize,
}

impl Rank {
    /// A whole model.
    pub const ALONE: Self = Self { index: 0, count: 1 };
}

/// What a program knows of a value.
#[derive(Clone, Debug)]
pub(crate) struct ValueInfo {
    pub(crate) shape: Shape,
    pub(crate) buffer: BufferId,
    /// The ops that read it, in order.
    pub(crate) readers: Vec<usize>,
    /// The caller reads it after the step.
    pub(crate) is_kept: bool,
}

/// A model, with every shape checked. Only [`ProgramBuilder`](crate::ProgramBuilder) makes one.
#[derive(Clone, Debug)]
pub struct Program {
    pub(crate) dtype: DType,
    pub(crate) rank: Rank,
    pub(crate) weights: Vec<Weight>,
    pub(crate) orders: Vec<Vec<u32>>,
    pub(crate) values: Vec<ValueInfo>,
    pub(crate) buffers: Vec<Shape>,
    pub(crate) kv_groups: Vec<KvGroup>,
    pub(crate) state: Option<StateGroup>,
    pub(crate) caches: Vec<Cache>,
    /// By group and layer, and last, by the layers and heads of any state.
    pub(crate) cache_parts: Vec<Vec<CachePart>>,
    pub(crate) ops: Vec<Op>,
    pub(crate) hidden: Option<Value>,
    /// The rows of the smallest embedding table, if there is one.
    pub(crate) embedded_tokens: Option<usize>,
}

impl Program {
    /// The format of activations, and of the matrices and KV cache that are not quantised.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// Which part of a model this is.
    pub fn rank(&self) -> Rank {
        self.rank
    }

    /// Every list of columns, in [`OrderId`] order.
    pub fn orders(&self) -> &[Vec<u32>] {
        &self.orders
    }

    /// One list of columns.
    pub fn order(&self, id: OrderId) -> &[u32] {
        &self.orders[id.0]
    }

    /// Every weight, in [`WeightId`] order.
    pub fn weights(&self) -> impl ExactSizeIterator<Item = (WeightId, Weight)> + '_ {
        self.weights.iter().enumerate().map(|(index, &weight)| (WeightId(index), weight))
    }

    /// One weight's shape.
    pub fn weight(&self, id: WeightId) -> Weight {
        self.weights[id.0]
    }

    /// Every value.
    pub fn values(&self) -> impl ExactSizeIterator<Item = Value> + use<> {
        (0..self.values.len()).map(Value)
    }

    /// One value's shape.
    pub fn shape(&self, value: Value) -> Shape {
        self.values[value.0].shape
    }

    /// Where a value lives. No op's result shares a buffer with another of its values.
    pub fn buffer(&self, value: Value) -> BufferId {
        self.values[value.0].buffer
    }

    /// Every buffer, in [`BufferId`] order.
    pub fn buffers(&self) -> &[Shape] {
        &self.buffers
    }

    /// The index of the one op after `writer` that reads `value`, if no other does and the caller does not.
    /// Only then may a backend fuse the two, or hand the value over in a layout of its own.
    pub fn sole_reader(&self, writer: usize, value: Value) -> Option<usize> {
        let ValueInfo { readers, is_kept, .. } = &self.values[value.0];
        match readers[readers.partition_point(|&reader| reader <= writer)..] {
            [reader] if !is_kept => Some(reader),
            _ => None,
        }
    }

    /// Every group of attention layers, in [`KvGroupId`] order.
    pub fn kv_groups(&self) -> &[KvGroup] {
        &self.kv_groups
    }

    /// Their ids, in the same order.
    pub fn kv_group_ids(&self) -> impl ExactSizeIterator<Item = KvGroupId> + use<> {
        (0..self.kv_groups.len()).map(KvGroupId)
    }

    /// The group that a layer belongs to.
    pub fn kv_group(&self, kv: KvLayer) -> &KvGroup {
        &self.kv_groups[kv.group.0]
    }

    /// One cache for each kind that the layers need, in [`CacheId`](crate::CacheId) order.
    pub fn caches(&self) -> &[Cache] {
        &self.caches
    }

    /// The blocks that hold a layer.
    pub fn cache_part(&self, kv: KvLayer) -> CachePart {
        self.cache_parts[kv.group.0][kv.layer]
    }

    /// The recurrent layers, if there are any.
    pub fn state(&self) -> Option<&StateGroup> {
        self.state.as_ref()
    }

    /// The blocks that hold one value head's state.
    pub fn state_part(&self, layer: StateLayer, head: usize) -> CachePart {
        let heads = self.state.expect("a layer has a group").value_heads;
        self.cache_parts[self.kv_groups.len()][layer.0 * heads + head]
    }

    /// The sliding window of the layers that have one.
    pub fn window(&self) -> Option<usize> {
        self.caches.iter().find_map(|cache| match cache.kind {
            CacheKind::Window(keys) => Some(keys),
            CacheKind::Full | CacheKind::State => None,
        })
    }

    /// The most tokens that a sequence may have without [`long_rope`](crate::Sequence::long_rope).
    pub fn short_context(&self) -> Option<usize> {
        self.kv_groups.iter().filter_map(|group| Some(group.rope.long.as_ref()?.short_context)).min()
    }

    /// The ops, in the order in which they run.
    pub fn ops(&self) -> &[Op] {
        &self.ops
    }

    /// The logits, if the program samples.
    pub fn logits(&self) -> Option<Value> {
        match self.ops.last() {
            Some(Op::Sample(sample)) => Some(sample.logits),
            _ => None,
        }
    }

    /// The width of the logits, if the program samples.
    pub fn vocabulary(&self) -> Option<usize> {
        self.logits().map(|logits| self.shape(logits).width)
    }

    /// What a step that asks for [`hidden`](crate::Step::hidden) rows gets.
    pub fn hidden(&self) -> Option<Value> {
        self.hidden
    }

    /// A value's bytes in a step, with no padding.
    pub(crate) fn bytes(&self, value: Value, work: &Work) -> f64 {
        let Shape { rows, width, precision } = self.shape(value);
        let element = if precision == Precision::Full { DType::F32 } else { self.dtype };
        work.rows(rows) as f64 * (width * element.size()) as f64
    }
}
