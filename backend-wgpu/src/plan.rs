//! Allocates a program's tensors and turns each op into launches, once.

use std::collections::HashMap;

use everyarch_backend_api::ops::{AddRmsNorm, Epilogue, HeadNorms, Heads};
use everyarch_backend_api::{
    Activation, Error, ErrorKind, Form, KvLayer, Limits, Op, Program, Result, Value, WeightId, Weights,
};
use wgpu::Buffer;

use crate::feed::{Feed, Section};
use crate::gpu::Gpu;
use crate::launch::{Band, Call, Grid, Launch, float};
use crate::layout::{COLUMN_GROUP, Layout, Stored};
use crate::shaders::{CacheShape, Kernel, PACK, THREADS};
use crate::tensor::Tensor;
use crate::tiles::{self, Tiling};
use crate::weights;

/// The most rows that stream the weights. Past it, tiles reuse them better.
const STREAMED_ROWS: usize = 16;
/// Rows that share one pass over the weights.
const STREAM_TILE: usize = 4;
/// The side of `linear_tiled.wgsl`'s tile.
const TILE: usize = 64;

/// Which kernels a plan uses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Choices {
    pub(crate) linear: Form,
    pub(crate) attention: Form,
    pub(crate) batch_invariant: bool,
}

/// A program's memory on the device.
pub(crate) struct Tensors {
    pub(crate) buffers: Vec<Tensor>,
    pub(crate) feed: Feed,
    pub(crate) counts: Option<Tensor>,
    pub(crate) answers: Buffer,
    pub(crate) masks: Buffer,
    weights: HashMap<Stored, Tensor>,
    /// By group, then by layer.
    caches: Vec<Vec<Tensor>>,
    adjusted: Option<Tensor>,
    last_tokens: Buffer,
    partials: Buffer,
    /// Fills a binding that a launch does not read.
    unused: Buffer,
}

impl Tensors {
    pub(crate) fn new(
        gpu: &Gpu,
        program: &Program,
        limits: &Limits,
        layout: &Layout,
        source: Weights<'_>,
    ) -> Result<Self> {
        let groups = program.kv_groups().iter().zip(&layout.caches);
        let caches = groups.map(|(group, split)| (0..group.layers).map(|_| split.allocate(gpu)).collect());
        let per_slot = || layout.slots.map(|split| split.allocate(gpu)).transpose();
        Ok(Self {
            buffers: layout.buffers.iter().map(|split| split.allocate(gpu)).collect::<Result<_>>()?,
            feed: Feed::new(gpu, &layout.feed)?,
            counts: per_slot()?,
            answers: gpu.storage(layout.answer_bytes)?,
            masks: gpu.storage(layout.mask_bytes)?,
            caches: caches.collect::<Result<_>>()?,
            adjusted: per_slot()?,
            last_tokens: gpu.storage(limits.sequences * size_of::<u32>())?,
            partials: gpu.storage(layout.partial_bytes)?,
            unused: gpu.storage(size_of::<[f32; PACK]>())?,
            weights: weights::load(gpu, program, layout, source)?,
        })
    }
}

pub(crate) struct Plan {
    /// Each op's launches.
    pub(crate) ops: Vec<Vec<Launch>>,
    /// What [`Grid::Tiles`] numbers. The layers of a group share theirs.
    pub(crate) tilings: Vec<Tiling>,
}

impl Plan {
    pub(crate) fn new(gpu: &Gpu, program: &Program, tensors: &Tensors, choices: Choices) -> Result<Self> {
        let mut planner =
            Planner { gpu, program, tensors, choices, launches: Vec::new(), tilings: Vec::new() };
        let mut ops = Vec::new();
        for &op in program.ops() {
            match op {
                Op::Embed(op) if op.scale == 1.0 => planner.embed(op.table, op.out),
                Op::AddRmsNorm(AddRmsNorm {
                    residual,
                    delta,
                    delta_norm: None,
                    factor: None,
                    norm: Some(norm),
                    out,
                }) => planner.add_rms_norm(residual, delta, norm.gain, norm.epsilon, out),
                Op::Linear(op)
                    if [
                        Epilogue { bias: op.epilogue.bias, ..Epilogue::NONE },
                        Epilogue::gated(Activation::Silu),
                    ]
                    .contains(&op.epilogue) =>
                {
                    planner.linear(op.input, op.weight, op.epilogue, op.out)
                }
                Op::RopeStoreKv(op) if op.heads == Heads::Qkv => {
                    op.norms.map_or(Ok(()), |norms| planner.head_norms(op.qkv, op.kv, norms))?;
                    planner.rope_store_kv(op.qkv, op.kv, op.queries)
                }
                Op::Attention(op) if op.sinks.is_none() => planner.attention(op.queries, op.kv, op.out),
                Op::GatherRows(op) => planner.gather_rows(op.input, op.out),
                Op::Sample(op) => planner.sample(op.logits),
                _ => Err(Error::new(
                    ErrorKind::Unsupported,
                    format!("the wgpu backend does not support this {}", op.kind()),
                )),
            }?;
            ops.push(std::mem::take(&mut planner.launches));
        }
        Ok(Self { ops, tilings: planner.tilings })
    }
}

/// Each method lists buffers and arguments in the order in which its shader declares them.
struct Planner<'a> {
    gpu: &'a Gpu,
    program: &'a Program,
    tensors: &'a Tensors,
    choices: Choices,
    launches: Vec<Launch>,
    tilings: Vec<Tiling>,
}

impl<'a> Planner<'a> {
    fn push(&mut self, kernel: Kernel, buffers: &[&Buffer], args: &[usize], grid: Grid) -> Result<()> {
        self.launches.push(Launch { call: Call::new(self.gpu, kernel, buffers, args)?, grid, count: 0 });
        Ok(())
    }

    /// Each band, with its part of each of `ids`, which have the same kind of row.
    fn bands<const N: usize>(&self, ids: [Value; N]) -> Vec<(Band, [&'a Buffer; N])> {
        let (kind, tensors) = (
            self.program.shape(ids[0]).rows,
            ids.map(|id| &self.tensors.buffers[self.program.buffer(id).index()]),
        );
        let parts = tensors[0].parts.iter().enumerate();
        parts
            .map(|(index, part)| (Band(kind, part.rows.clone()), tensors.map(|t| &t.parts[index].buffer)))
            .collect()
    }

    fn packs(&self, id: Value) -> usize {
        self.program.shape(id).width.div_ceil(PACK)
    }

    fn vector(&self, id: WeightId) -> &'a Buffer {
        &self.tensors.weights[&Stored::as_given(id)].parts[0].buffer
    }

    fn fed(&self, section: Section) -> &'a Buffer {
        self.tensors.feed.buffer(section)
    }

    /// A layer's shape, its buffers, and the blocks in each.
    fn cache(&self, kv: KvLayer) -> (CacheShape, Vec<&'a Buffer>, usize) {
        let cache = &self.tensors.caches[kv.group.index()][kv.layer];
        let packs = self.program.kv_group(kv).key_size.div_ceil(PACK);
        let shape = CacheShape { dtype: self.program.dtype(), packs, parts: cache.parts.len() };
        (shape, cache.parts.iter().map(|part| &part.buffer).collect(), cache.split.part_rows)
    }

    fn embed(&mut self, table: WeightId, out: Value) -> Result<()> {
        let (tensors, kernel, packs) = (self.tensors, Kernel::Embed(self.program.dtype()), self.packs(out));
        for (band, [out]) in self.bands([out]) {
            for part in &tensors.weights[&Stored::as_given(table)].parts {
                let buffers = [self.fed(Section::Rows), &tensors.last_tokens, &part.buffer, out];
                let args = [band.1.start, packs, part.rows.start, part.rows.len()];
                self.push(kernel, &buffers, &args, Grid::Rows { band: band.clone(), depth: 1 })?;
            }
        }
        Ok(())
    }

    fn add_rms_norm(
        &mut self,
        residual: Value,
        delta: Option<Value>,
        gain: WeightId,
        epsilon: f32,
        out: Value,
    ) -> Result<()> {
        let args = [self.program.shape(out).width, delta.is_some().into(), float(epsilon)];
        for (band, [residual, added, out]) in self.bands([residual, delta.unwrap_or(residual), out]) {
            let added = if delta.is_some() { added } else { &self.tensors.unused };
            let buffers = [residual, added, self.vector(gain), out];
            self.push(Kernel::AddRmsNorm, &buffers, &args, Grid::Rows { band, depth: 1 })?;
        }
        Ok(())
    }

    fn linear(&mut self, input: Value, weight: WeightId, epilogue: Epilogue, out: Value) -> Result<()> {
        let (tensors, dtype) = (self.tensors, self.program.dtype());
        let stream = |rows, serves| (Kernel::LinearStream { dtype, rows }, serves, [rows, COLUMN_GROUP]);
        // Each kernel, the numbers of rows that it serves, and the rows and columns of a workgroup.
        let kernels = match self.choices {
            Choices { linear: Form::Plain, .. } => {
                vec![(Kernel::LinearPlain(dtype), 1..=usize::MAX, [1, THREADS * COLUMN_GROUP])]
            }
            Choices { batch_invariant: true, .. } => vec![stream(STREAM_TILE, 1..=usize::MAX)],
            _ => vec![
                stream(1, 1..=1),
                stream(STREAM_TILE, 2..=STREAMED_ROWS),
                (Kernel::LinearTiled(dtype), STREAMED_ROWS + 1..=usize::MAX, [TILE, TILE]),
            ],
        };
        let (code, bias) = match epilogue.bias {
            Some(bias) => (1, self.vector(bias)),
            None => (2 * usize::from(epilogue.gated), &tensors.unused),
        };
        let (packs, out_stride) = (self.packs(input), self.packs(out) * PACK);
        for (band, [input, out]) in self.bands([input, out]) {
            for part in &tensors.weights[&Stored { id: weight, gated: epilogue.gated }].parts {
                let columns = part.within(self.program.weight(weight).rows);
                let args = [packs, columns.start, columns.len(), out_stride, code];
                for (kernel, serves, [tile, tile_columns]) in kernels.iter().cloned() {
                    if *serves.start() <= band.1.len() {
                        let depth = columns.len().div_ceil(tile_columns);
                        let grid = Grid::Linear { band: band.clone(), serves, tile, depth };
                        self.push(kernel, &[input, &part.buffer, bias, out], &args, grid)?;
                    }
                }
            }
        }
        Ok(())
    }

    fn head_norms(&mut self, qkv: Value, kv: KvLayer, norms: HeadNorms) -> Result<()> {
        let group = self.program.kv_group(kv);
        let args = [group.heads, group.kv_heads, group.key_size, float(norms.epsilon)];
        for (band, [qkv]) in self.bands([qkv]) {
            let buffers = [qkv, self.vector(norms.query), self.vector(norms.key.unwrap_or(norms.query))];
            let grid = Grid::Rows { band, depth: group.heads + group.kv_heads };
            self.push(Kernel::HeadNorms, &buffers, &args, grid)?;
        }
        Ok(())
    }

    fn rope_store_kv(&mut self, qkv: Value, kv: KvLayer, queries: Value) -> Result<()> {
        let (group, (shape, cache, part_blocks)) = (self.program.kv_group(kv), self.cache(kv));
        let depth = ((group.heads + 2 * group.kv_heads) * shape.packs).div_ceil(THREADS);
        let fed = [Section::Rows, Section::Blocks, Section::Turns(kv.group.index())]
            .map(|section| self.fed(section));
        for (band, own) in self.bands([qkv, queries]) {
            let args = [band.1.start, group.heads, group.kv_heads, group.key_size, part_blocks];
            let buffers = [&fed[..], &own, &cache].concat();
            self.push(Kernel::RopeStoreKv(shape), &buffers, &args, Grid::Rows { band, depth })?;
        }
        Ok(())
    }

    fn attention(&mut self, queries: Value, kv: KvLayer, out: Value) -> Result<()> {
        let (group, (shape, cache, part_blocks)) = (self.program.kv_group(kv), self.cache(kv));
        let (kv_heads, scale) = (group.kv_heads, group.score_scale);
        let args = [
            group.heads / kv_heads,
            kv_heads,
            group.key_size,
            part_blocks,
            float(scale),
            tiles::window(group),
        ];
        let [rows, blocks, tiles] =
            [Section::Rows, Section::Blocks, Section::Tiles].map(|section| self.fed(section));
        let partials = &self.tensors.partials;
        for (band, [queries, out]) in self.bands([queries, out]) {
            if self.choices.attention == Form::Plain || !tiles::fits(group) {
                let buffers = [&[rows, blocks, queries, out], &cache[..]].concat();
                let args = [&[band.1.start], &args[..]].concat();
                let grid = Grid::Rows { band, depth: group.heads.div_ceil(THREADS) };
                self.push(Kernel::AttentionPlain(shape), &buffers, &args, grid)?;
                continue;
            }
            for tiling in Tiling::covering(group, band.1, self.choices.batch_invariant) {
                let kernel = Kernel::AttentionTiled { cache: shape, quads: tiling.quads };
                let list = self.tilings.iter().position(|known| *known == tiling).unwrap_or_else(|| {
                    self.tilings.push(tiling);
                    self.tilings.len() - 1
                });
                let buffers = [&[tiles, blocks, queries, out, partials], &cache[..]].concat();
                self.push(kernel, &buffers, &args, Grid::Tiles { list, kv_heads })?;
                self.push(
                    Kernel::AttentionMerge,
                    &[tiles, partials, out],
                    &args,
                    Grid::Merge { list, kv_heads },
                )?;
            }
        }
        Ok(())
    }

    fn gather_rows(&mut self, input: Value, out: Value) -> Result<()> {
        let packs = self.packs(out);
        for (band, [out]) in self.bands([out]) {
            for (Band(_, rows), [input]) in self.bands([input]) {
                let (buffers, args) = (
                    [self.fed(Section::OutputRows), input, out],
                    [band.1.start, packs, rows.start, rows.len()],
                );
                self.push(Kernel::GatherRows, &buffers, &args, Grid::Rows { band: band.clone(), depth: 1 })?;
            }
        }
        Ok(())
    }

    fn sample(&mut self, logits: Value) -> Result<()> {
        let Tensors { counts, adjusted, last_tokens, answers, masks, .. } = self.tensors;
        let [questions, biases] = [Section::Questions, Section::Biases].map(|section| self.fed(section));
        let vocabulary = self.program.shape(logits).width;
        let parts = |tensor: &'a Option<Tensor>| tensor.iter().flat_map(|tensor| &tensor.parts);
        for (band, [logits]) in self.bands([logits]) {
            for (counts, adjusted) in parts(counts).zip(parts(adjusted)) {
                let buffers = [
                    questions,
                    biases,
                    logits,
                    &counts.buffer,
                    &adjusted.buffer,
                    last_tokens,
                    answers,
                    masks,
                ];
                let args = [band.1.start, vocabulary, counts.rows.start, counts.rows.len()];
                self.push(Kernel::Sample, &buffers, &args, Grid::Rows { band: band.clone(), depth: 1 })?;
            }
        }
        Ok(())
    }
}
