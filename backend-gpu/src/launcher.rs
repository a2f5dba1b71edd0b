//! Turns ops into kernel launches, one for several ops where a kernel can do them all. Eager steps and graph
//! capture both come through here.

use std::sync::Arc;

use bytemuck::Pod;
use everyarch_backend_api::{
    Error, ErrorKind, KvFormat, KvLayer, Op, OrderId, Program, Result, Rows, Value, WeightId, ops::HeadNorms,
};

use crate::DevicePointer;
use crate::abi::{self, stride_of};
use crate::attention_plan::window_of;
use crate::kernels::{Kernel, Modules};
use crate::linear_plan::LinearOp;
use crate::plans::Plans;
use crate::resources::Stream;
use crate::storage::{Storage, row_bytes};
use crate::upload::Layout;

/// Drivers allow no more blocks than this in a grid's second and third dimensions.
pub(crate) const MAX_GRID: usize = 65_535;

/// A stream that counts the kernels put on it.
pub(crate) struct Queue {
    pub(crate) stream: Arc<Stream>,
    /// By [`Kernel::index`], and last the calls to a library.
    pub(crate) launches: Vec<u64>,
}

impl Queue {
    pub(crate) fn new(stream: &Arc<Stream>, modules: &Modules) -> Self {
        Self { stream: stream.clone(), launches: vec![0; modules.all().len() + 1] }
    }

    pub(crate) fn count_library_call(&mut self) {
        let last = self.launches.len() - 1;
        self.launches[last] += 1;
    }

    /// An empty grid is no launch.
    ///
    /// # Safety
    ///
    /// `arguments` must be the kernel's own struct, and name memory that the grid stays within.
    pub(crate) unsafe fn launch(
        &mut self,
        kernel: &Kernel,
        grid: [usize; 3],
        arguments: &impl Pod,
    ) -> Result<()> {
        if grid.contains(&0) {
            return Ok(());
        }
        self.launches[kernel.index] += 1;
        let Stream { driver, handle } = &*self.stream;
        let (grid, shape) = (grid.map(|blocks| blocks as u32), kernel.shape);
        // SAFETY: the handles are alive, and the caller vouches for the arguments.
        unsafe {
            driver.launch(
                *handle,
                kernel.function,
                grid,
                shape.threads,
                shape.shared_bytes,
                bytemuck::bytes_of(arguments),
            )
        }
    }
}

/// A launch of the norm's kernel, which does the work of `ops` ops.
pub(crate) struct Norm {
    pub(crate) arguments: abi::AddRmsNorm,
    pub(crate) rows: usize,
    pub(crate) ops: usize,
}

/// Launches ops for the step in `layout`.
pub(crate) struct Launcher<'a> {
    pub(crate) program: &'a Program,
    pub(crate) plans: &'a Plans,
    pub(crate) storage: &'a Storage,
    pub(crate) layout: &'a Layout,
    pub(crate) queue: &'a mut Queue,
    /// Null unless kernels wait for other ranks.
    pub(crate) stop_word: DevicePointer,
}

impl Launcher<'_> {
    pub(crate) fn launch(&mut self, kernel: &Kernel, grid: [usize; 3], arguments: &impl Pod) -> Result<()> {
        // SAFETY: each caller pairs a kernel with its struct. The program's shapes were checked
        // when it was built, the step's indices by `Step::validate`, and the storage fits the limits.
        unsafe { self.queue.launch(kernel, grid, arguments) }
    }

    pub(crate) fn buffer(&self, id: Value) -> DevicePointer {
        self.storage.scratch.buffers[self.program.buffer(id).index()].pointer()
    }

    pub(crate) fn weight(&self, id: WeightId) -> DevicePointer {
        self.storage.weights[id.index()].pointer()
    }

    fn cache(&self, kv: KvLayer) -> [DevicePointer; 2] {
        self.storage.cache[kv.group.index()][kv.layer].each_ref().map(|half| half.pointer())
    }

    fn step(&self) -> DevicePointer {
        self.storage.scratch.step.pointer()
    }

    pub(crate) fn rows(&self, id: Value) -> usize {
        match self.program.shape(id).rows {
            Rows::Tokens => self.layout.extent.rows,
            Rows::Outputs => self.layout.extent.outputs,
        }
    }

    fn width(&self, id: Value) -> u32 {
        self.program.shape(id).width as u32
    }

    pub(crate) fn run(&mut self, mut ops: &[Op]) -> Result<()> {
        while !ops.is_empty() {
            ops = &ops[self.run_first(ops)?..];
        }
        Ok(())
    }

    /// Launches the first op and any that can go with it, and says how many that was.
    fn run_first(&mut self, ops: &[Op]) -> Result<usize> {
        let (plans, scratch) = (self.plans, &self.storage.scratch);
        if let [
            Op::RopeStoreKv(everyarch_backend_api::ops::RopeStoreKv { qkv, kv, norms, queries, .. }),
            Op::Attention(everyarch_backend_api::ops::Attention { queries: rotated, out: heads, .. }),
            Op::GatherColumns(everyarch_backend_api::ops::GatherColumns { input, order, out, .. }),
            ..,
        ] = *ops
            && (rotated, input) == (queries, heads)
            && plans.attention[kv.group.index()].is_some()
            && self.layout.groups[kv.group.index()].grids.prefill == 0
            && let Some(places) = &scratch.places[order.index()]
        {
            // `out` may be the queries' buffer, which other blocks still read, so attention works in place.
            self.rope_store_kv(qkv, kv, norms, heads)?;
            return self.attention(heads, kv, heads, Some((places.pointer(), out))).map(|()| 3);
        }
        if let Some(norm) = self.norm(ops) {
            return self.launch(&plans.norm, [norm.rows, 1, 1], &norm.arguments).map(|()| norm.ops);
        }
        let op = ops[0];
        match op {
            Op::Embed(everyarch_backend_api::ops::Embed { table, out, .. }) => {
                let arguments = abi::Embed {
                    rows: self.layout.rows.at(self.step()),
                    last_tokens: scratch.last_tokens.pointer(),
                    table: self.weight(table),
                    out: self.buffer(out),
                    width: self.width(out),
                    unused: 0,
                };
                self.launch(&plans.embed, [self.rows(out), 1, 1], &arguments)
            }
            Op::GroupRmsNorm(_) | Op::Multiply(_) => Err(Error::new(ErrorKind::Unsupported, "not yet")),
            Op::AddRmsNorm(_) => unreachable!("norms are launched above"),
            Op::Linear(everyarch_backend_api::ops::Linear { input, weight, epilogue, out, .. }) => {
                self.linear(LinearOp { input, weight, epilogue, out }, self.rows(out))
            }
            Op::GatherColumns(everyarch_backend_api::ops::GatherColumns { input, order, out, .. }) => {
                let arguments = abi::GatherColumns {
                    gather: self.gather(order, out),
                    input: self.buffer(input),
                    input_stride: stride_of(self.program.shape(input).width) as u32,
                    unused: 0,
                };
                let tiles = self.program.shape(out).width.div_ceil(plans.gather_columns.columns());
                self.launch(&plans.gather_columns, [self.rows(out), tiles, 1], &arguments)
            }
            Op::AllReduce(_) | Op::AllGather(_) => {
                Err(Error::new(ErrorKind::Invalid, format!("{} needs the other ranks' programs", op.kind())))
            }
            Op::RopeStoreKv(everyarch_backend_api::ops::RopeStoreKv { qkv, kv, norms, queries, .. }) => {
                self.rope_store_kv(qkv, kv, norms, queries)
            }
            Op::Attention(everyarch_backend_api::ops::Attention { queries, kv, out, .. }) => {
                self.attention(queries, kv, out, None)
            }
            Op::GatherRows(everyarch_backend_api::ops::GatherRows { input, out, .. }) => {
                let arguments = abi::GatherRows {
                    outputs: self.layout.outputs.at(self.step()),
                    input: self.buffer(input),
                    out: self.buffer(out),
                    row_chunks: (row_bytes(self.program.shape(out)) / 16) as u32,
                    unused: 0,
                };
                self.launch(&plans.gather, [self.rows(out), 1, 1], &arguments)
            }
            Op::Sample(everyarch_backend_api::ops::Sample { logits, .. }) => {
                let arguments = abi::Sample {
                    outputs: self.layout.outputs.at(self.step()),
                    biases: self.layout.tail.at(self.step()),
                    logits: self.buffer(logits),
                    counts: scratch.counts.pointer(),
                    last_tokens: scratch.last_tokens.pointer(),
                    results: scratch.results.pointer(),
                    masks: if self.layout.is_masked { scratch.masks.pointer() } else { DevicePointer(0) },
                    stop: self.stop_word,
                    vocabulary: self.width(logits),
                    unused: 0,
                };
                self.launch(&plans.sample, [self.rows(logits), 1, 1], &arguments)
            }
        }
        .map(|()| 1)
    }

    fn gather(&self, order: OrderId, out: Value) -> abi::Gather {
        abi::Gather {
            order: self.storage.scratch.orders[order.index()].pointer(),
            out: self.buffer(out),
            out_pairs: stride_of(self.program.shape(out).width) as u32 / 2,
            unused: 0,
        }
    }

    /// The norm that `ops` start with, if they do, and any gather of its columns.
    pub(crate) fn norm(&self, ops: &[Op]) -> Option<Norm> {
        let Op::AddRmsNorm(everyarch_backend_api::ops::AddRmsNorm {
            residual,
            delta,
            norm: Some(everyarch_backend_api::ops::Norm { gain, epsilon }),
            out: normed,
            ..
        }) = *ops.first()?
        else {
            return None;
        };
        let gather = match ops.get(1) {
            Some(&Op::GatherColumns(everyarch_backend_api::ops::GatherColumns {
                input, order, out, ..
            })) if input == normed => Some(self.gather(order, out)),
            _ => None,
        };
        let arguments = abi::AddRmsNorm {
            residual: self.buffer(residual),
            delta: delta.map(|delta| self.buffer(delta)).unwrap_or_default(),
            gain: self.weight(gain),
            out: self.buffer(normed),
            width: self.width(normed),
            epsilon,
            gather: gather.unwrap_or_default(),
        };
        Some(Norm { arguments, rows: self.rows(normed), ops: 1 + usize::from(gather.is_some()) })
    }

    fn rope_store_kv(
        &mut self,
        qkv: Value,
        kv: KvLayer,
        norms: Option<HeadNorms>,
        queries: Value,
    ) -> Result<()> {
        let group = self.program.kv_group(kv);
        let kernel =
            if group.key_size.is_multiple_of(16) { &self.plans.rope } else { &self.plans.rope_any_head };
        let [keys, values] = self.cache(kv);
        // A thread takes eight pairs.
        let lanes = group.key_size.div_ceil(16).next_power_of_two();
        let arguments = abi::RopeStoreKv {
            rows: self.layout.rows.at(self.step()),
            turns: self.storage.scratch.groups[kv.group.index()].turns.pointer(),
            qkv: self.buffer(qkv),
            query_gains: norms.map(|norms| self.weight(norms.query)).unwrap_or_default(),
            key_gains: norms.and_then(|norms| norms.key).map(|key| self.weight(key)).unwrap_or_default(),
            queries: self.buffer(queries),
            keys,
            values,
            heads: group.heads as u32,
            kv_heads: group.kv_heads as u32,
            head_size: group.key_size as u32,
            lane_bits: lanes.ilog2(),
            epsilon: norms.map_or(0.0, |norms| norms.epsilon),
            is_int8: (group.format == KvFormat::Int8).into(),
        };
        let blocks = ((group.heads + 2 * group.kv_heads) * lanes).div_ceil(kernel.shape.threads as usize);
        self.launch(kernel, [self.rows(qkv), blocks, 1], &arguments)
    }

    /// `regrouping` has the places of the columns in another buffer, and that buffer.
    fn attention(
        &mut self,
        queries: Value,
        kv: KvLayer,
        out: Value,
        regrouping: Option<(DevicePointer, Value)>,
    ) -> Result<()> {
        let (group, index, step) = (self.program.kv_group(kv), kv.group.index(), self.step());
        let (storage, work) = (&self.storage.scratch.groups[index], self.layout.groups[index]);
        let [keys, values] = self.cache(kv);
        let by_row = abi::Attention {
            items: self.layout.rows.at(step),
            tables: self.layout.tail.at(step),
            queries: self.buffer(queries),
            keys,
            values,
            out: self.buffer(out),
            partial_sums: storage.partial_sums.pointer(),
            partial_scales: storage.partial_scales.pointer(),
            merges: work.merges.at(step),
            counters: storage.counters.pointer(),
            places: regrouping.map(|(places, _)| places).unwrap_or_default(),
            regrouped: regrouping.map(|(_, buffer)| self.buffer(buffer)).unwrap_or_default(),
            regrouped_stride: regrouping
                .map_or(0, |(_, buffer)| stride_of(self.program.shape(buffer).width) as u32),
            kv_heads: group.kv_heads as u32,
            group: (group.heads / group.kv_heads) as u32,
            head_size: group.key_size as u32,
            scale: std::f32::consts::LOG2_E / (group.key_size as f32).sqrt(),
            window: window_of(group) as u32,
            ..Default::default()
        };
        let Some(planner) = &self.plans.attention[index] else {
            let plain = match group.format {
                KvFormat::Model => &self.plans.plain_attention,
                KvFormat::Int8 => &self.plans.plain_int8_attention,
            };
            return self.launch(plain, [self.rows(out), group.heads, 1], &by_row);
        };
        let lists = [
            (&planner.decode, work.decode.at(step), work.grids.decode),
            (&planner.prefill, work.prefill.at(step), work.grids.prefill),
        ];
        for (list, (kernel, items, blocks)) in lists.into_iter().enumerate() {
            let blocks = blocks.min(MAX_GRID);
            let item_count = work.counts.at(step).plus(4 * list);
            let arguments = abi::Attention { items, item_count, item_stride: blocks as u32, ..by_row };
            self.launch(kernel, [group.kv_heads, blocks, 1], &arguments)?;
        }
        Ok(())
    }
}
