//! A program with its weights and memory, run op by op.

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytemuck::cast_slice;
use everyarch_backend_api::{
    BlockId, BufferId, Buffers, Executor, Footprint, Form, KernelUse, KvFormat, KvGroup, Limits, Masks, Op,
    OpKind, Program, Result, Rows, Sampled, Settings, Shape, Shard, Step, Value, ops,
};

use crate::Level;
use crate::format::{Format, Left};
use crate::host::{self, Reading};
use crate::links::{self, Link};
use crate::memory::{Region, bytes_of};
#[cfg(target_arch = "x86_64")]
use crate::ops::amx_linear;
use crate::ops::attention::{self, Attention};
use crate::ops::handover::{self, Tiling};
use crate::ops::kv_cache::{self, Blocks, KvCache, LayerLayout};
use crate::ops::linear::{self, Linear, Workplace};
use crate::ops::quantised_linear::{self, Multiplier};
use crate::ops::sample::{self, Slots};
use crate::ops::{plain, rows};
use crate::pool::{Pool, Threads};
use crate::quantised::{self, QuantisedWeights};
use crate::queue::Queue;
use crate::simd::{LANES, Lanes, Simd};
use crate::weights::{PackedWeights, WeightLayout};

fn most_rows(shape: Shape, limits: &Limits) -> usize {
    limits.rows(shape.rows)
}

/// Vectors in the largest input of a `Linear`.
fn workspace(program: &Program, limits: &Limits) -> usize {
    let inputs = program.ops().iter().filter_map(|op| match *op {
        Op::Linear(op) => Some(program.shape(op.input)),
        _ => None,
    });
    inputs
        .map(|input| most_rows(input, limits).saturating_mul(input.width.div_ceil(LANES)))
        .max()
        .unwrap_or(0)
}

/// Vectors of scratch memory on each thread.
fn thread_scratch(program: &Program, layout: &WeightLayout, limits: &Limits, form: Form) -> usize {
    let plain_scores = if form == Form::Plain { limits.context.div_ceil(LANES) } else { 0 };
    let sample = sample::scratch(program.vocabulary().unwrap_or(0));
    let widest = program.weights().map(|(_, weight)| weight.columns).max().unwrap_or(0);
    linear::scratch(widest)
        .saturating_add(quantised_linear::SCRATCH.max(linear::AMX_SLAB_COLUMNS))
        .max(attention::scratch(program))
        .max(plain_scores)
        .max(sample)
        .max(layout.scratch())
}

pub(crate) fn footprint(program: &Program, limits: &Limits, form: Form, threads: usize) -> Footprint {
    let layout = WeightLayout::new(program);
    let buffers =
        program.buffers().iter().map(|&buffer| bytes_of::<f32>(buffer.width) * most_rows(buffer, limits));
    let others = [
        bytes_of::<Lanes>(workspace(program, limits)),
        bytes_of::<Lanes>(thread_scratch(program, &layout, limits, form)) * threads,
        kv_cache::tables_size(program, limits),
        Attention::size(program, limits),
        Slots::size(limits.sequences, program.vocabulary().unwrap_or(0)),
        Queue::size(program, limits),
        links::size(program, limits),
    ];
    Footprint {
        weights: layout.size(program.dtype()) + quantised::size(program),
        scratch: buffers.chain(others).sum(),
        block: kv_cache::block_size(program),
    }
}

/// What a program of some format runs on.
#[derive(Clone)]
pub(crate) struct Instructions<S> {
    pub(crate) level: Level,
    pub(crate) simd: S,
    pub(crate) multiplier: Arc<dyn Multiplier>,
}

pub(crate) struct CpuRunner<S, F: Format> {
    program: Program,
    queue: Queue,
    state: State<S, F>,
}

/// The ops that have two forms, and how each of their kernels stores its right operand.
const KERNELS: [(OpKind, &str); 5] = [
    (OpKind::Linear, ""),
    (OpKind::Linear, "_int4"),
    (OpKind::Linear, "_int8"),
    (OpKind::Attention, ""),
    (OpKind::Attention, "_int8"),
];

/// All that ops read and write.
struct State<S, F: Format> {
    simd: S,
    multiplier: Arc<dyn Multiplier>,
    level: Level,
    form: Form,
    batch_invariant: bool,
    reading: Reading,
    pool: Pool,
    link: Link,
    weights: PackedWeights<F>,
    quantised: QuantisedWeights,
    buffers: Vec<Region<f32>>,
    workspace: Region<Lanes>,
    cache: KvCache<F>,
    attention: Attention,
    slots: Slots,
    /// For each op, whether it hands its results to the next in tiles.
    handovers: Vec<bool>,
    /// For each of [`KERNELS`].
    launches: [u64; KERNELS.len()],
}

impl<S: Simd, F: Format> CpuRunner<S, F> {
    pub(crate) fn new(
        &Instructions { level, simd, ref multiplier }: &Instructions<S>,
        threads: Threads,
        Shard { program, weights }: Shard<'_>,
        link: Link,
        limits: &Limits,
        Settings { form, batch_invariant, .. }: Settings,
    ) -> Result<Self> {
        let layout = WeightLayout::new(program);
        let mut pool = Pool::new(threads, thread_scratch(program, &layout, limits, form))?;
        let buffers = program.buffers().iter().map(|&buffer| {
            Region::new(buffer.width * most_rows(buffer, limits)).map(Region::with_huge_pages)
        });
        let state = State {
            simd,
            multiplier: Arc::clone(multiplier),
            level,
            form,
            batch_invariant,
            reading: host::reading(),
            buffers: buffers.collect::<Result<_>>()?,
            workspace: Region::new(workspace(program, limits))?.with_huge_pages(),
            cache: KvCache::new(program, limits)?,
            attention: Attention::new(program, limits)?,
            slots: Slots::new(limits.sequences, program.vocabulary().unwrap_or(0))?,
            weights: PackedWeights::load(simd, &mut pool, program, layout, weights)?,
            quantised: QuantisedWeights::load(simd, &mut pool, program, weights)?,
            pool,
            link,
            handovers: if form == Form::Tuned { handover::plan::<F::Left>(program) } else { Vec::new() },
            launches: Default::default(),
        };
        let queue = Queue::new(program, limits);
        Ok(Self { program: program.clone(), queue, state })
    }
}

impl<S: Simd, F: Format> Buffers for CpuRunner<S, F> {
    fn write(&mut self, buffer: BufferId, values: &[f32]) -> Result<()> {
        self.state.buffers[buffer.index()][..values.len()].copy_from_slice(values);
        Ok(())
    }

    fn read(&mut self, buffer: BufferId, rows: usize) -> Result<Vec<f32>> {
        Ok(self.state.buffers[buffer.index()][..rows * self.program.buffers()[buffer.index()].width].to_vec())
    }
}

impl<S: Simd, F: Format> Executor for CpuRunner<S, F> {
    fn forward(&mut self, step: &Step) -> Result<()> {
        self.queue.push(step);
        Ok(())
    }

    fn sample(&mut self, masks: &Masks) -> Result<()> {
        self.queue.mask(masks);
        Ok(())
    }

    fn wait(&mut self, results: &mut Vec<Sampled>) -> Result<()> {
        let (step, masks) = self.queue.pop();
        results.clear();
        self.state.cache.begin(step);
        (0..self.program.ops().len())
            .try_for_each(|op| self.state.run(&self.program, op, step, masks, results))
    }

    fn profile(&mut self, step: &Step, results: &mut Vec<Sampled>) -> Result<Vec<Duration>> {
        results.clear();
        self.state.cache.begin(step);
        let timed = (0..self.program.ops().len()).map(|op| {
            let start = Instant::now();
            self.state.run(&self.program, op, step, &Masks::default(), results).map(|()| start.elapsed())
        });
        timed.collect()
    }

    fn discard(&mut self, blocks: Range<BlockId>) {
        self.state.cache.discard(blocks.start.0 as usize..blocks.end.0 as usize);
    }

    fn buffers(&mut self) -> Option<&mut dyn Buffers> {
        Some(self)
    }

    fn form(&self) -> Form {
        self.state.form
    }

    fn kernels(&self) -> Vec<KernelUse> {
        let State { level, form, launches, .. } = self.state;
        let version = if form == Form::Plain { "plain" } else { level.keyword() };
        let used = KERNELS.into_iter().zip(launches).filter(|&(_, launches)| launches > 0);
        used.map(|((op, storage), launches)| {
            let kernel = format!("{}{storage}_{version}_{}", op.name().to_lowercase(), F::DTYPE);
            KernelUse { op, kernel, form, launches }
        })
        .collect()
    }

    fn collectives(&self) -> Option<String> {
        (self.state.link.ranks() > 1).then(|| "shared memory".to_owned())
    }
}

/// The rows that `step` uses of some different buffers.
fn used<'a, const N: usize>(
    buffers: &'a mut [Region<f32>],
    program: &Program,
    step: &Step,
    ids: [Value; N],
) -> [&'a mut [f32]; N] {
    let mut ids_left = ids.into_iter();
    let regions =
        buffers.get_disjoint_mut(ids.map(|id| program.buffer(id).index())).expect("an op's buffers differ");
    regions.map(|region| {
        let buffer = program.shape(ids_left.next().expect("one id for each region"));
        let rows = match buffer.rows {
            Rows::Tokens => step.tokens.len(),
            Rows::Outputs => step.outputs.len(),
        };
        &mut region[..rows * buffer.width]
    })
}

fn attend<S: Simd, F: Format>(
    (s, form, pool, attention): (S, Form, &mut Pool, &mut Attention),
    step: &Step,
    layer: (&Blocks<F>, &KvGroup, LayerLayout),
    queries: &[f32],
    (out, tiling): (&mut [f32], Option<Tiling>),
) -> Result<()> {
    match form {
        Form::Tuned => attention.run(s, pool, step, layer, queries, (out, tiling)),
        Form::Plain => plain::attention(pool, step, layer, queries, out),
    }
}

impl<S: Simd, F: Format> State<S, F> {
    /// Tells the threads which matrix the first `Linear` among `ops` reads.
    fn forecast(&self, ops: &[Op]) {
        let mut matrices = ops.iter().filter_map(|op| match *op {
            Op::Linear(op) => Some((op.weight, op.epilogue.gated)),
            _ => None,
        });
        let Some((weight, gated)) = matrices.next() else { return };
        let (matrix, packing) = match self.quantised.matrix(weight, gated) {
            Some(matrix) => (cast_slice(matrix.vectors), matrix.layout.packing),
            None => {
                let matrix = self.weights.matrix(weight, gated);
                (cast_slice(matrix.squares), matrix.packing)
            }
        };
        linear::forecast(&self.pool, matrix, packing.panels());
    }

    /// Runs the program's op at `index`.
    fn run(
        &mut self,
        program: &Program,
        index: usize,
        step: &Step,
        masks: &Masks,
        results: &mut Vec<Sampled>,
    ) -> Result<()> {
        let op = program.ops()[index];
        if matches!(op, Op::Linear(_)) {
            self.forecast(&program.ops()[index + 1..]);
        }
        let (s, pool, buffers, weights) = (self.simd, &mut self.pool, &mut self.buffers, &self.weights);
        // The tiles of the buffer that the op at `writer` writes, if it hands them over.
        let tiling = |writer: usize, id: Value, values: &[f32]| {
            let hands_over = self.handovers.get(writer) == Some(&true);
            hands_over.then(|| Tiling::new::<S, F::Left>(values.len(), program.shape(id).width)).flatten()
        };
        match op {
            Op::Embed(ops::Embed { table, out, .. }) => {
                let [out] = used(buffers, program, step, [out]);
                rows::embed(s, pool, step, &self.slots.last, &weights.matrix(table, false), out)
            }
            Op::AddRmsNorm(ops::AddRmsNorm { residual, delta, norm, out: id, .. }) => {
                let ops::Norm { gain, epsilon } = norm.expect("a norm");
                let (residual, delta, out) = match delta {
                    Some(delta) => {
                        let [residual, delta, out] = used(buffers, program, step, [residual, delta, id]);
                        (residual, Some(&*delta), out)
                    }
                    None => {
                        let [residual, out] = used(buffers, program, step, [residual, id]);
                        (residual, None, out)
                    }
                };
                let tiling = tiling(index, id, out);
                rows::add_rms_norm(s, pool, residual, delta, (weights.vector(gain), epsilon), (out, tiling))
            }
            Op::Linear(ops::Linear { input: input_id, weight, epilogue, out: id }) => {
                let [input, out] = used(buffers, program, step, [input_id, id]);
                if input.is_empty() {
                    return Ok(());
                }
                let bias = epilogue.bias.map(|bias| weights.vector(bias));
                let is_tiled = tiling(index.wrapping_sub(1), input_id, input).is_some();
                let (tiling, reading) = (tiling(index, id, out), self.reading);
                let op = Linear { input, matrix: (), bias, reading, is_tiled, tiling };
                let (form, batch_invariant) = (self.form, self.batch_invariant);
                let at = Workplace { form, batch_invariant, pool, workspace: &mut self.workspace };
                let gated = epilogue.gated;
                if let Some(matrix) = self.quantised.matrix(weight, gated) {
                    self.launches[matrix.layout.bits / 4] += 1;
                    return self.multiplier.multiply(at, op.map(|()| matrix), out);
                }
                self.launches[0] += 1;
                let op = op.map(|()| weights.matrix(weight, gated));
                #[cfg(target_arch = "x86_64")]
                if const { F::Left::AMX } {
                    return op.map(amx_linear::OnAmx).run(s, at, out);
                }
                op.run(s, at, out)
            }
            Op::GatherColumns(ops::GatherColumns { input, order, out }) => {
                let width = program.shape(input).width;
                let [input, out] = used(buffers, program, step, [input, out]);
                rows::gather_columns(s, pool, input, width, program.order(order), out)
            }
            Op::AllReduce(ops::AllReduce { values }) => {
                let width = program.shape(values).width;
                let [values] = used(buffers, program, step, [values]);
                self.link.all_reduce(s, pool, values, width)
            }
            Op::AllGather(ops::AllGather { input, out }) => {
                let widths = [input, out].map(|buffer| program.shape(buffer).width);
                let [input, out] = used(buffers, program, step, [input, out]);
                self.link.all_gather(s, pool, input, widths, out)
            }
            Op::RopeStoreKv(ops::RopeStoreKv { qkv, kv, norms, queries, .. }) => {
                let [qkv, queries] = used(buffers, program, step, [qkv, queries]);
                let norms = norms.map(|n| {
                    ([n.query, n.key.unwrap_or(n.query)].map(|gain| weights.vector(gain)), n.epsilon)
                });
                self.cache.rope_and_store(s, pool, kv, norms, qkv, queries)
            }
            Op::Attention(ops::Attention { queries, kv, out: id, .. }) => {
                let [queries, out] = used(buffers, program, step, [queries, id]);
                let tiling = tiling(index, id, out);
                let (group, layout) = self.cache.layer(kv);
                let workplace = (s, self.form, pool, &mut self.attention);
                self.launches[3 + usize::from(group.format == KvFormat::Int8)] += 1;
                match group.format {
                    KvFormat::Model => {
                        attend(workplace, step, (&self.cache.model, group, layout), queries, (out, tiling))
                    }
                    KvFormat::Int8 => {
                        attend(workplace, step, (&self.cache.int8, group, layout), queries, (out, tiling))
                    }
                }
            }
            Op::GatherRows(ops::GatherRows { input, out }) => {
                let width = program.shape(out).width;
                let [input, out] = used(buffers, program, step, [input, out]);
                rows::gather(step, input, width, out);
                Ok(())
            }
            Op::GroupRmsNorm(_) | Op::Multiply(_) => Err(everyarch_backend_api::Error::new(
                everyarch_backend_api::ErrorKind::Unsupported,
                "not on the CPU yet",
            )),
            Op::Sample(ops::Sample { logits }) => {
                let vocabulary = program.shape(logits).width;
                let [logits] = used(buffers, program, step, [logits]);
                sample::sample(s, pool, (step, masks), &mut self.slots, logits, vocabulary, results)
            }
        }
    }
}
