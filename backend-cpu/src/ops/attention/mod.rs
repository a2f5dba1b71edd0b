//! Paged causal attention.
//!
//! The queries that read one KV head of one sequence, token by token and head by head, are the rows
//! of two tiled products: with the keys, and after a softmax with the values. So they share every
//! read. Prompts are bound by arithmetic, and decodes by the memory's bandwidth.
//!
//! The context is cut into spans at fixed positions. Each span gives a partial result of its own,
//! and those merge in order. A row's bits are therefore the same whether one task walks all its
//! spans or, to spread a long decode over the threads, each span is a task. Blocks before a window are
//! not read, which changes no bit, since their weights would be 0.
//!
//! In an int8 cache the scales of keys multiply the scores, and those of values the weights.

mod layer;
mod plain;
mod softmax;

use std::ops::Range;

use everyarch_backend_api::ops::Attention;
use everyarch_backend_api::{BLOCK_TOKENS, Bytes, Form, KvFormat, KvGroup, Limits, Program, Result, Step};

use self::layer::Layer;
use self::softmax::merge;
use super::{Launch, Lower, Needs, State, Target};
use crate::executor::Device;
use crate::format::{Format, Int8};
use crate::matmul::parts;
use crate::memory::{Disjoint, Region, bytes_of, carve};
use crate::simd::{LANES, Lanes, Simd};
use crate::threads::ThreadPool;

const SPAN_BLOCKS: usize = 16;
const SPAN_TOKENS: usize = SPAN_BLOCKS * BLOCK_TOKENS;
/// The most queries in a task. They take turns at a span while it is in the cache.
const TASK_QUERIES: usize = 96;
/// There is room to split this many decodes at the longest context.
const SPLIT_DECODES: usize = 2;

/// Some queries of one KV head of one sequence, over some spans.
#[derive(Clone)]
struct Task {
    sequence: usize,
    kv_head: usize,
    /// Counted from the sequence's first new token, with one for each head that shares the KV head.
    queries: Range<usize>,
    spans: Range<usize>,
    /// Where in [`Schedule::partials`] to leave the result, if other spans are other tasks.
    partial: Option<usize>,
}

/// Vectors in one query's partial result. The first holds the largest score and the sum of weights
/// relative to it; the rest hold the weighted sum of values.
fn partial_vectors(group: &KvGroup) -> usize {
    1 + group.value_size.div_ceil(LANES)
}

/// The positions that a query sees, when its own is the last before `end`.
#[inline(always)]
fn seen(group: &KvGroup, end: usize) -> Range<usize> {
    group.window.map_or(0, |window| end.saturating_sub(window))..end
}

fn largest(program: &Program, size: impl Fn(&KvGroup) -> usize) -> usize {
    program.kv_groups().iter().map(size).max().unwrap_or(0)
}

impl Lower for Attention {
    type State = Schedule;

    fn needs(&self, Target { program, limits, form, .. }: Target<'_>) -> Needs {
        let group = program.kv_group(self.kv);
        let thread_scratch = match form {
            // For each query its partial result and itself, and a tile's scores, weights, weighted values, scales and
            // squares. AMX needs a span's values too. No value is larger than a key.
            Form::Tuned => {
                (3 * TASK_QUERIES + SPAN_TOKENS / 2) * (1 + group.key_size.div_ceil(LANES))
                    + TASK_QUERIES * SPAN_BLOCKS
            }
            Form::Plain => limits.context.div_ceil(LANES),
        };
        Needs {
            thread_scratch,
            kernel: Some(if group.format == KvFormat::Int8 { "_int8" } else { "" }.to_owned()),
            can_write_tiles: group.value_size.is_multiple_of(LANES),
            ..Needs::default()
        }
    }

    fn run<S: Simd, F: Format>(
        &self,
        schedule: &mut Schedule,
        device: &mut Device<S, F>,
        launch: Launch<'_>,
    ) -> Result<()> {
        match device.program.kv_group(self.kv).format {
            KvFormat::Model => attend::<S, F, F>(self, schedule, device, launch),
            KvFormat::Int8 => attend::<S, F, Int8>(self, schedule, device, launch),
        }
    }
}

/// Runs `op` over a cache that is kept in `C`.
fn attend<S: Simd, F: Format, C: Format>(
    op: &Attention,
    schedule: &mut Schedule,
    device: &mut Device<S, F>,
    Launch { step, tiling, .. }: Launch<'_>,
) -> Result<()> {
    let Device { simd, settings, program, threads, weights, values, blocks, .. } = device;
    let (group, layout) = (program.kv_group(op.kv), blocks.layout(op.kv));
    let ((cache, scales), sinks) =
        (blocks.for_reading::<C>(&layout), op.sinks.map(|sinks| weights.vector(sinks)));
    let (queries, out) = (&*values.get(op.queries), &mut *values.get_mut(op.out));
    let (sharing, out) = (group.heads / group.kv_heads, Disjoint::new(out));
    let layer = Layer::<C> { step, group, sharing, layout, cache, scales, sinks, queries, out, tiling };
    match settings.form {
        Form::Tuned => schedule.run(*simd, threads, &layer),
        Form::Plain => plain::attend(threads, &layer),
    }
}

/// The memory that `Attention` plans and merges in.
pub(super) struct Schedule {
    tasks: Vec<Task>,
    /// Tasks that stand for all the spans of a split, with the place of the first partial result.
    splits: Vec<Task>,
    partials: Region<Lanes>,
}

/// The most tasks, splits and vectors of partial results.
fn capacities(program: &Program, limits: &Limits) -> [usize; 3] {
    let heads = largest(program, |group| group.heads);
    let split_queries = (SPLIT_DECODES * heads).saturating_mul(limits.context.div_ceil(SPAN_TOKENS));
    let whole = heads.saturating_mul(limits.sequences.saturating_add(limits.tokens / TASK_QUERIES + 1));
    let partials = split_queries.saturating_mul(largest(program, partial_vectors));
    [whole.saturating_add(partials / 2), whole, partials]
}

impl State for Schedule {
    fn size(program: &Program, limits: &Limits) -> Bytes {
        let [tasks, splits, partials] = capacities(program, limits);
        bytes_of::<Task>(tasks) + bytes_of::<Task>(splits) + bytes_of::<Lanes>(partials)
    }

    fn new(program: &Program, limits: &Limits) -> Result<Self> {
        let [tasks, splits, partials] = capacities(program, limits);
        let partials = Region::new(partials)?;
        Ok(Self { tasks: Vec::with_capacity(tasks), splits: Vec::with_capacity(splits), partials })
    }
}

impl Schedule {
    fn plan(&mut self, step: &Step, group: &KvGroup, threads: usize) {
        self.tasks.clear();
        self.splits.clear();
        let sharing = group.heads / group.kv_heads;
        let work: usize = step
            .sequences
            .iter()
            .map(|sequence| sequence.rows.len() * seen(group, sequence.end()).len())
            .sum();
        let fair_task = work * group.heads / (8 * threads);
        let mut used = 0;
        for (index, sequence) in step.sequences.iter().enumerate() {
            for kv_head in 0..group.kv_heads {
                for queries in parts(0..sequence.rows.len() * sharing, TASK_QUERIES) {
                    let of_query = |query| seen(group, sequence.position as usize + query / sharing + 1);
                    let visible = of_query(queries.start).start..of_query(queries.end - 1).end;
                    let first = visible.start / SPAN_TOKENS;
                    let spans = visible.end.div_ceil(SPAN_TOKENS) - first;
                    let size = queries.len() * partial_vectors(group);
                    let split = spans > 1
                        && queries.len() * visible.len() > fair_task
                        && used + spans * size <= self.partials.len();
                    let task = Task {
                        sequence: index,
                        kv_head,
                        queries,
                        spans: first..first + spans,
                        partial: None,
                    };
                    if !split {
                        self.tasks.push(task);
                        continue;
                    }
                    self.tasks.extend((0..spans).map(|span| Task {
                        spans: first + span..first + span + 1,
                        partial: Some(used + span * size),
                        ..task.clone()
                    }));
                    self.splits.push(Task { partial: Some(used), ..task });
                    used += spans * size;
                }
            }
        }
    }

    fn run<S: Simd, F: Format>(&mut self, s: S, pool: &mut ThreadPool, layer: &Layer<'_, F>) -> Result<()> {
        let group = layer.group;
        self.plan(layer.step, group, pool.threads());
        let (tasks, splits, partials) = (&self.tasks, &self.splits, Disjoint::new(&mut self.partials));
        let size = |task: &Task| task.queries.len() * partial_vectors(group);
        pool.run(tasks.len(), |index, mut scratch| {
            let task = &tasks[index];
            let results = match task.partial {
                // SAFETY: the plan gave this place to this task alone.
                Some(start) => unsafe { partials.part(start, size(task)) },
                None => carve(&mut scratch, size(task)),
            };
            s.enter(
                #[inline(always)]
                || {
                    layer.attend(s, task, tasks.get(index + 1).unwrap_or(task), results, scratch);
                    if task.partial.is_none() {
                        layer.finish(s, task, results);
                    }
                },
            );
        })?;
        pool.run(splits.len(), |index, _| {
            let task = &splits[index];
            // SAFETY: the places of one split's spans are consecutive, and no other split has them.
            let spans = unsafe { partials.part(task.partial.unwrap_or(0), task.spans.len() * size(task)) };
            let (results, later) = spans.split_at_mut(size(task));
            s.enter(
                #[inline(always)]
                || {
                    let vectors = partial_vectors(group);
                    for span in later.chunks_exact(results.len()) {
                        for (result, next) in
                            results.chunks_exact_mut(vectors).zip(span.chunks_exact(vectors))
                        {
                            merge(s, result, next[0][0], next[0][1], &next[1..], 1);
                        }
                    }
                    layer.finish(s, task, results);
                },
            );
        })
    }
}
