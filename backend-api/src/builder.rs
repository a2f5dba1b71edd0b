//! Writes a [`Program`] the way a model's diagram reads. Each op's file adds the methods that make it.

use std::cell::RefCell;

use crate::ops::{Check, Pending, require};
use crate::program::ValueInfo;
use crate::{
    BufferId, DType, Encoding, Error, ErrorKind, KvGroup, KvGroupId, KvLayer, Op, OrderId, Precision,
    Program, Rank, Result, Rows, Shape, StateGroup, StateLayer, Value, Weight, WeightId, WeightKind, cache,
    liveness,
};

/// The f32 residual stream, which is changed in place. Changes to it wait for its next reader, which does
/// all in one pass.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Residual(pub(crate) Value);

impl Residual {
    /// The stream without the changes that wait.
    pub fn value(self) -> Value {
        self.0
    }
}

/// Builds a [`Program`]. Calls nest, and the first wrong shape is reported by [`Self::finish`].
pub struct ProgramBuilder {
    pub(crate) program: RefCell<Program>,
    /// The changes that wait, for each stream that has some.
    pub(crate) pending: RefCell<Vec<(Value, Pending)>>,
    fault: RefCell<Option<String>>,
}

impl ProgramBuilder {
    /// An empty program whose matrices and cache are in `dtype`.
    pub fn new(dtype: DType) -> Self {
        Self::for_rank(dtype, Rank::ALONE)
    }

    /// An empty program for one rank. Every rank must have the same collectives, in the same order, and the
    /// same caches.
    pub fn for_rank(dtype: DType, rank: Rank) -> Self {
        let (weights, orders, values, buffers, kv_groups, caches, cache_parts, ops) = Default::default();
        let program = RefCell::new(Program {
            dtype,
            rank,
            weights,
            orders,
            values,
            buffers,
            kv_groups,
            state: None,
            caches,
            cache_parts,
            ops,
            hidden: None,
            embedded_tokens: None,
        });
        let builder = Self { program, pending: RefCell::default(), fault: RefCell::default() };
        builder.note(require(rank.index < rank.count, || format!("there is no {rank:?}")));
        builder
    }

    /// Keeps the first fault.
    pub(crate) fn note(&self, check: Check) {
        if let Err(fault) = check {
            self.fault.borrow_mut().get_or_insert(format!("op {}: {fault}", self.program.borrow().ops.len()));
        }
    }

    pub(crate) fn push(&self, op: impl Into<Op>) {
        let op = op.into();
        self.note(require(self.program.borrow().logits().is_none(), || "nothing may follow Sample".into()));
        self.note(op.definition().check(&self.program.borrow()));
        self.program.borrow_mut().ops.push(op);
    }

    pub(crate) fn value(&self, shape: Shape) -> Value {
        self.note(require(shape.width > 0, || "a value has no columns".into()));
        let values = &mut self.program.borrow_mut().values;
        values.push(ValueInfo { shape, buffer: BufferId(0), readers: vec![], is_kept: false });
        Value(values.len() - 1)
    }

    pub(crate) fn order(&self, columns: Vec<u32>) -> OrderId {
        let orders = &mut self.program.borrow_mut().orders;
        orders.push(columns);
        OrderId(orders.len() - 1)
    }

    /// A value's shape.
    pub fn shape(&self, value: Value) -> Shape {
        self.program.borrow().shape(value)
    }

    fn weight(&self, kind: WeightKind, rows: usize, columns: usize) -> WeightId {
        self.note(require(rows > 0 && columns > 0, || format!("a weight of {rows} x {columns} is empty")));
        let weights = &mut self.program.borrow_mut().weights;
        weights.push(Weight { kind, rows, columns, matrices: 1 });
        WeightId(weights.len() - 1)
    }

    /// Declares a matrix in the program's format, with one row per output.
    pub fn matrix(&self, rows: usize, columns: usize) -> WeightId {
        self.encoded(rows, columns, Encoding::Dense)
    }

    /// Declares a matrix in any encoding.
    pub fn encoded(&self, rows: usize, columns: usize, encoding: Encoding) -> WeightId {
        self.note(require(encoding.is_valid(), || format!("no backend has {encoding:?}")));
        self.weight(WeightKind::Matrix(encoding), rows, columns)
    }

    /// Declares a [stack](Weight::matrices) of `count` matrices that have `rows` each.
    pub fn stacked(&self, count: usize, rows: usize, columns: usize, encoding: Encoding) -> WeightId {
        let id = self.encoded(count * rows, columns, encoding);
        self.program.borrow_mut().weights[id.0].matrices = count.max(1);
        id
    }

    /// Declares a norm's gains, or other factors.
    pub fn gain(&self, width: usize) -> WeightId {
        self.weight(WeightKind::Gain, 1, width)
    }

    /// Declares a product's bias, or other terms.
    pub fn bias(&self, width: usize) -> WeightId {
        self.weight(WeightKind::Bias, 1, width)
    }

    /// Declares the keys and values of some attention layers.
    pub fn kv_group(&self, group: KvGroup) -> KvGroupId {
        self.note(group.check());
        let other = self.program.borrow().kv_groups.iter().find_map(|other| other.window);
        let is_alike = other.zip(group.window).is_none_or(|(other, own)| other == own);
        self.note(require(is_alike, || "layers have windows of two sizes".into()));
        let groups = &mut self.program.borrow_mut().kv_groups;
        groups.push(group);
        KvGroupId(groups.len() - 1)
    }

    /// Declares one attention layer's keys and values. It joins the group that has its shape, or starts one.
    /// `shape.layers` is not read.
    pub fn kv_layer(&self, shape: KvGroup) -> KvLayer {
        for (index, group) in self.program.borrow_mut().kv_groups.iter_mut().enumerate() {
            if *group == (KvGroup { layers: group.layers, ..shape.clone() }) {
                group.layers += 1;
                return KvGroupId(index).layer(group.layers - 1);
            }
        }
        self.kv_group(KvGroup { layers: 1, ..shape }).layer(0)
    }

    /// Declares one recurrent layer's state. `shape.layers` is not read.
    pub fn state_layer(&self, shape: StateGroup) -> StateLayer {
        let group = self.program.borrow().state.unwrap_or(StateGroup { layers: 0, ..shape });
        self.note(shape.check());
        let is_alike = group == StateGroup { layers: group.layers, ..shape };
        self.note(require(is_alike, || "recurrent layers have two shapes".into()));
        self.program.borrow_mut().state = Some(StateGroup { layers: group.layers + 1, ..group });
        StateLayer(group.layers)
    }

    /// A value that the caller [writes](crate::Probe::write) before each step, to run an op by itself.
    pub fn input(&self, rows: Rows, width: usize, precision: Precision) -> Value {
        self.value(Shape { rows, width, precision })
    }

    /// A residual stream that the caller writes before each step.
    pub fn input_residual(&self, rows: Rows, width: usize) -> Residual {
        Residual(self.input(rows, width, Precision::Full))
    }

    /// Lets the caller [read](crate::Probe::read) a value after each step, though ops read it too.
    pub fn keep(&self, value: Value) -> Value {
        self.program.borrow_mut().values[value.0].is_kept = true;
        value
    }

    /// Makes `value`, which has a row for each output, the program's [hidden](crate::Step::hidden) rows.
    pub fn expose_hidden(&self, value: Value) -> Value {
        self.note(require(self.shape(value).rows == Rows::Outputs, || "hidden rows are outputs".into()));
        self.program.borrow_mut().hidden = Some(value);
        self.keep(value)
    }

    /// The program, or the first thing that was wrong with it.
    pub fn finish(self) -> Result<Program> {
        self.note(require(self.pending.borrow().is_empty(), || "an addition has no norm after it".into()));
        if let Some(fault) = self.fault.into_inner() {
            return Err(Error::new(ErrorKind::Invalid, format!("the model is malformed at {fault}")));
        }
        let mut program = self.program.into_inner();
        (program.caches, program.cache_parts) = cache::divide(&program);
        liveness::assign_buffers(&mut program);
        Ok(program)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn mlp_stack(layers: usize, down_columns: usize) -> Result<Program> {
        let p = ProgramBuilder::new(DType::F16);
        let mut x = p.embed(p.matrix(11, 8));
        for _ in 0..layers {
            let gated = p.gated_linear(p.rms_norm(x, p.gain(8), 1e-5), p.matrix(32, 8));
            x = p.add(x, p.full_linear(gated, p.matrix(8, down_columns)));
        }
        p.sample(p.full_linear(p.rms_norm(p.gather_residual(x), p.gain(8), 1e-5), p.matrix(11, 8)));
        p.finish()
    }

    #[test]
    fn more_layers_need_no_more_buffers() {
        assert_eq!(mlp_stack(1, 16).unwrap().buffers(), mlp_stack(9, 16).unwrap().buffers());
    }

    #[test]
    fn a_weight_of_the_wrong_width_is_named() {
        let error = mlp_stack(1, 17).unwrap_err().to_string();
        assert!(error.contains("op 3: expected a matrix of 16 columns"), "{error}");
    }

    #[test]
    fn a_waiting_addition_is_gathered_with_its_stream() {
        let program = mlp_stack(1, 16).unwrap();
        let [.., Op::GatherRows(stream), Op::GatherRows(added), Op::AddRmsNorm(norm), _, _] = *program.ops()
        else {
            panic!("{:?}", program.ops());
        };
        assert_eq!((norm.residual, norm.delta), (stream.out, Some(added.out)));
    }
}
