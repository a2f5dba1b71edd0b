//! Paged causal attention.
//!
//! The queries that read one KV head of one sequence, token by token and head by head, are the rows
//! of two tiled products: with the keys, and after a softmax with the values. So they share every
//! read. Prompts are bound by arithmetic, and decodes by the memory's bandwidth.
//!
//! The context is cut into spans at fixed positions. Each span gives a partial result of its own,
//! and those merge in order. A row's bits are therefore the same whether one task walks all its
//! spans or, to spread a long decode over the threads, each span is a task. Spans before a window are
//! not read.
//!
//! In an int8 cache the scales of keys multiply the scores, and those of values the weights.

use std::array::from_fn;
use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};
use everyarch_backend_api::{BLOCK_TOKENS, BlockId, Bytes, KvGroup, Limits, Program, Result, Step};

use super::handover::Tiling;
use super::kv_cache::{Blocks, LayerLayout, head_vectors};
use super::linear::{even_part, parts};
use super::softmax::{exponentiate, largest_score, merge};
use super::tile::{Ahead, MOST_ROWS, Paged, Tile, copy_terms, most_rows};
use crate::format::{Format, Left, Square};
use crate::memory::{Disjoint, Region, bytes_of, carve};
use crate::pool::Pool;
use crate::simd::{LANES, Lanes, Simd};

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
    /// Where in [`Attention::partials`] to leave the result, if other spans are other tasks.
    partial: Option<usize>,
}

/// Vectors in one query's partial result. The first holds the largest score and the sum of weights
/// relative to it; the rest hold the weighted sum of values.
fn partial_vectors(group: &KvGroup) -> usize {
    1 + head_vectors(group)
}

/// The positions that a query sees, when its own is the last before `end`.
#[inline(always)]
fn seen(group: &KvGroup, end: usize) -> Range<usize> {
    group.window.map_or(0, |window| end.saturating_sub(window))..end
}

fn largest(program: &Program, size: impl Fn(&KvGroup) -> usize) -> usize {
    program.kv_groups().iter().map(size).max().unwrap_or(0)
}

/// Vectors of scratch memory on each thread: for each query its partial result and itself, and a
/// tile's scores, weights, weighted values, scales and squares. AMX needs a span's values too.
pub(crate) fn scratch(program: &Program) -> usize {
    largest(program, |group| {
        (3 * TASK_QUERIES + SPAN_TOKENS / 2) * partial_vectors(group) + TASK_QUERIES * SPAN_BLOCKS
    })
}

/// The memory that `Attention` plans and merges in.
pub(crate) struct Attention {
    tasks: Vec<Task>,
    /// Tasks that stand for all the spans of a split, with the place of the first partial result.
    splits: Vec<Task>,
    partials: Region<Lanes>,
}

impl Attention {
    /// The most tasks, splits and vectors of partial results.
    fn capacities(program: &Program, limits: &Limits) -> [usize; 3] {
        let heads = largest(program, |group| group.heads);
        let split_queries = (SPLIT_DECODES * heads).saturating_mul(limits.context.div_ceil(SPAN_TOKENS));
        let whole = heads.saturating_mul(limits.sequences.saturating_add(limits.tokens / TASK_QUERIES + 1));
        let partials = split_queries.saturating_mul(largest(program, partial_vectors));
        [whole.saturating_add(partials / 2), whole, partials]
    }

    pub(crate) fn size(program: &Program, limits: &Limits) -> Bytes {
        let [tasks, splits, partials] = Self::capacities(program, limits);
        bytes_of::<Task>(tasks) + bytes_of::<Task>(splits) + bytes_of::<Lanes>(partials)
    }

    pub(crate) fn new(program: &Program, limits: &Limits) -> Result<Self> {
        let [tasks, splits, partials] = Self::capacities(program, limits);
        let partials = Region::new(partials)?;
        Ok(Self { tasks: Vec::with_capacity(tasks), splits: Vec::with_capacity(splits), partials })
    }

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

    pub(crate) fn run<S: Simd, F: Format>(
        &mut self,
        s: S,
        pool: &mut Pool,
        step: &Step,
        (blocks, group, layout): (&Blocks<F>, &KvGroup, LayerLayout),
        queries: &[f32],
        (out, tiling): (&mut [f32], Option<Tiling>),
    ) -> Result<()> {
        self.plan(step, group, pool.threads());
        let (cache, scales) = (&*blocks.squares, &*blocks.scales);
        let (sharing, out) = (group.heads / group.kv_heads, Disjoint::new(out));
        let layer = Layer::<F> { step, group, sharing, layout, cache, scales, queries, out, tiling };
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

/// The operands of one layer's attention.
struct Layer<'a, F: Format> {
    step: &'a Step,
    group: &'a KvGroup,
    /// Heads that read each KV head.
    sharing: usize,
    layout: LayerLayout,
    cache: &'a [Square<F>],
    scales: &'a [[Lanes; 2]],
    queries: &'a [f32],
    out: Disjoint<'a, f32>,
    tiling: Option<Tiling>,
}

impl<F: Format> Layer<'_, F> {
    /// A query's row in `queries` and that of its result in `out`, and their first column.
    #[inline(always)]
    fn locate(&self, task: &Task, query: usize) -> (usize, usize) {
        let row = self.step.sequences[task.sequence].rows.start + query / self.sharing;
        (row, (task.kv_head * self.sharing + query % self.sharing) * self.group.head_size)
    }

    /// The same as an index.
    #[inline(always)]
    fn offset(&self, task: &Task, query: usize) -> usize {
        let (row, column) = self.locate(task, query);
        row * self.group.heads * self.group.head_size + column
    }

    /// The blocks from the start of one of a task's spans.
    #[inline(always)]
    fn table(&self, task: &Task, span: usize) -> &[BlockId] {
        &self.step.blocks[self.step.sequences[task.sequence].blocks.clone()][span * SPAN_BLOCKS..]
    }

    /// Where the keys of a table's block `first` are, and those of the next if there is one.
    #[inline(always)]
    fn pair(&self, table: &[BlockId], first: usize, kv_head: usize) -> [usize; 2] {
        let second = (first + 1).min(table.len() - 1);
        [self.layout.keys(table[first], kv_head), self.layout.keys(table[second], kv_head)]
    }

    /// Sets `results` to each query's partial result over the task's spans. Meanwhile it fetches what the
    /// `next` task begins with, since the same thread is likely to run that.
    #[inline(always)]
    fn attend<S: Simd>(
        &self,
        s: S,
        task: &Task,
        next: &Task,
        results: &mut [Lanes],
        mut scratch: &mut [Lanes],
    ) {
        let sequence = &self.step.sequences[task.sequence];
        let (vectors, height) =
            (head_vectors(self.group), even_part(task.queries.len(), most_rows::<S, F::Left>()));
        let query_len = F::Left::row_len(vectors);
        let queries = carve_left::<F>(&mut scratch, task.queries.len() * query_len);
        let gathered = carve(&mut scratch, if F::Left::AMX { vectors * SPAN_TOKENS / 2 } else { 0 });
        let weights = carve_left::<F>(&mut scratch, height * SPAN_BLOCKS);
        let scores = carve(&mut scratch, height * SPAN_BLOCKS);
        let values = carve(&mut scratch, height * (vectors + 1));
        let scales = carve(&mut scratch, 2 * SPAN_BLOCKS).as_chunks_mut().0;
        let squares = &mut cast_slice_mut(scratch)[..vectors];

        let scale = s.splat((self.group.head_size as f32).sqrt().recip());
        for (tile, tiled) in parts(task.queries.clone(), height).zip(queries.chunks_mut(height * query_len)) {
            for (row, query) in tile.clone().enumerate() {
                let query = &self.queries[self.offset(task, query)..][..self.group.head_size];
                for (vector, query) in query.chunks(LANES).enumerate() {
                    let place = F::Left::place(vector, (row, tile.len()));
                    tiled[place] = Left::new(s, s.mul(s.load_front(query, 0.0), scale));
                }
                F::Left::pad(tiled, vectors, (row, tile.len()));
            }
        }
        results.fill([0.0; LANES]);

        for span in task.spans.clone() {
            let (table, last) = (self.table(task, span), span + 1 == task.spans.end);
            let then = match last {
                true => self.pair(self.table(next, next.spans.start), 0, next.kv_head),
                false => self.pair(table, SPAN_BLOCKS, task.kv_head),
            };
            let visible = |query: usize| {
                let all = seen(self.group, sequence.position as usize + query / self.sharing + 1);
                let within = |position: usize| position.saturating_sub(span * SPAN_TOKENS).min(SPAN_TOKENS);
                within(all.start)..within(all.end)
            };
            // Copied here, since they are far apart and every query reads them.
            let scales = &mut scales
                [..if F::SCALED { visible(task.queries.end - 1).end.div_ceil(BLOCK_TOKENS) } else { 0 }];
            for (scales, &block) in scales.iter_mut().zip(table) {
                *scales = self.scales[self.layout.scales(block, task.kv_head)];
            }
            let mut ungathered = F::Left::AMX;
            let tiles = parts(task.queries.clone(), height).zip(queries.chunks(height * query_len));
            for ((tile, queries), results) in tiles.zip(results.chunks_mut(height * (1 + vectors))) {
                let (rows, tokens) = (tile.len(), visible(tile.end - 1).end);
                if tokens <= visible(tile.start).start {
                    continue;
                }
                let blocks = tokens.div_ceil(BLOCK_TOKENS);
                let scores = &mut scores[..blocks.next_multiple_of(2) * rows];
                let then = (tile.start == task.queries.start).then_some(then);
                self.score(s, task.kv_head, &table[..blocks], then, queries, squares, scores);
                // Every row's largest comes first, so that no row waits for its own.
                let mut totals = [(0.0, 0.0); MOST_ROWS];
                for (row, query) in tile.clone().enumerate() {
                    let scores = &mut scores[..blocks * rows];
                    totals[row].0 = largest_score::<S, F>(s, scores, scales, (row, rows), visible(query));
                }
                for (row, query) in tile.enumerate() {
                    if last {
                        self.prefetch_rows(s, task, next, query);
                    }
                    let (scores, (largest, total)) = (&scores[..blocks * rows], &mut totals[row]);
                    *total = exponentiate::<S, F>(s, scores, scales, weights, (row, rows), *largest);
                }
                if std::mem::take(&mut ungathered) {
                    self.gather(s, task.kv_head, table, visible(task.queries.end - 1).end, gathered);
                }
                let values = &mut values[..rows * (vectors + 1)];
                self.weigh(s, task.kv_head, (&table[..blocks], gathered), tokens, weights, values);
                for (row, result) in results.chunks_exact_mut(1 + vectors).enumerate() {
                    merge(s, result, totals[row].0, totals[row].1, &values[row..], rows);
                }
            }
        }
    }

    /// Fetches the place of one query's result, and the query as far into the `next` task.
    #[inline(always)]
    fn prefetch_rows<S: Simd>(&self, s: S, task: &Task, next: &Task, query: usize) {
        let later = self.offset(next, next.queries.start + (query - task.queries.start));
        let ((row, column), own) = (self.locate(task, query), self.offset(task, query));
        let tiled = self.tiling.map(|tiling| tiling.row(row));
        for element in (0..self.group.head_size).step_by(LANES) {
            s.prefetch(self.queries.as_ptr().wrapping_add(later + element).cast());
            if task.partial.is_none() {
                let index = tiled.map_or(own + element, |tiled| tiled.index((column + element) / LANES));
                s.prefetch_to_write(self.out.address(index));
            }
        }
    }

    /// Multiplies a tile of queries by the keys of `table`, two blocks at a time. The first tile to read
    /// them prefetches their values too, and ends with the pair of keys that is read `then`.
    #[inline(always)]
    #[expect(clippy::too_many_arguments, reason = "two are scratch memory")]
    fn score<S: Simd>(
        &self,
        s: S,
        kv_head: usize,
        table: &[BlockId],
        then: Option<[usize; 2]>,
        queries: &[F::Left],
        squares: &mut [[usize; 2]],
        scores: &mut [Lanes],
    ) {
        let (vectors, rows) = (squares.len(), queries.len() / F::Left::row_len(squares.len()));
        let half = vectors * size_of::<Square<F>>() / 2;
        for (first, sums) in (0..table.len()).step_by(2).zip(scores.chunks_exact_mut(2 * rows)) {
            let pair = self.pair(table, first, kv_head);
            for (vector, squares) in squares.iter_mut().enumerate() {
                *squares = [pair[0] + vector, pair[1] + vector];
            }
            let (terms, mut ahead) = (self.group.head_size, Ahead::idle(queries));
            if let Some(then) = then {
                for &block in &table[first..table.len().min(first + 2)] {
                    s.prefetch_all(&self.cache[self.layout.values(block, kv_head)], vectors);
                }
                let next = if first + 2 < table.len() { self.pair(table, first + 2, kv_head) } else { then };
                let stream =
                    |i: usize| self.cache[next[i / 2]..].as_ptr().cast::<u8>().wrapping_add(i % 2 * half);
                ahead = Ahead::new::<F>(from_fn(stream), 1);
            }
            let right = Paged::<F> { cache: self.cache, squares };
            Tile { rows, terms, left: queries, right, sums, resume: false, ahead }.multiply(s);
        }
    }

    /// Copies the values of `table`'s first `tokens`, by vector and then by block, because AMX reads two blocks
    /// at once.
    #[inline(always)]
    fn gather<S: Simd>(&self, s: S, kv_head: usize, table: &[BlockId], tokens: usize, out: &mut [Lanes]) {
        const STEPS: usize = BLOCK_TOKENS / 2;
        let (out, blocks) = (out.as_chunks_mut::<STEPS>().0, tokens.div_ceil(BLOCK_TOKENS));
        for index in 0..F::Left::row_len(blocks) {
            let squares = &self.cache[self.layout.values(table[index.min(blocks - 1)], kv_head)..];
            for (vector, square) in squares[..head_vectors(self.group)].iter().enumerate() {
                let out = &mut out[vector * SPAN_BLOCKS + index];
                match tokens.saturating_sub(index * BLOCK_TOKENS) {
                    BLOCK_TOKENS.. => copy_terms::<S, F>(s, square, BLOCK_TOKENS, out),
                    terms => copy_terms::<S, F>(s, square, terms, out),
                }
            }
        }
    }

    /// Multiplies a tile of weights by the values of `table`'s first `tokens`, two vectors at a time. The place of a
    /// later token may hold anything, so it reads none unless it was `gathered`.
    #[inline(always)]
    fn weigh<S: Simd>(
        &self,
        s: S,
        kv_head: usize,
        (table, gathered): (&[BlockId], &[Lanes]),
        tokens: usize,
        weights: &[F::Left],
        values: &mut [Lanes],
    ) {
        let vectors = head_vectors(self.group);
        let rows = values.len() / (vectors + 1);
        let (cache, terms) = match F::Left::AMX {
            true => (cast_slice(gathered), F::Left::row_len(table.len()) * BLOCK_TOKENS),
            false => (self.cache, tokens),
        };
        let mut squares = [[0; 2]; SPAN_BLOCKS];
        for (first, sums) in (0..vectors).step_by(2).zip(values.chunks_exact_mut(2 * rows)) {
            let sides = [first, (first + 1).min(vectors - 1)];
            for (index, (squares, &block)) in squares.iter_mut().zip(table).enumerate() {
                *squares = match F::Left::AMX {
                    true => sides.map(|vector| vector * SPAN_BLOCKS + index),
                    false => sides.map(|vector| self.layout.values(block, kv_head) + vector),
                };
            }
            let (right, ahead) = (Paged::<F> { cache, squares: &squares }, Ahead::idle(weights));
            Tile { rows, terms, left: weights, right, sums, resume: false, ahead }.multiply(s);
        }
    }

    #[inline(always)]
    fn finish<S: Simd>(&self, s: S, task: &Task, results: &[Lanes]) {
        for (query, result) in task.queries.clone().zip(results.chunks_exact(partial_vectors(self.group))) {
            let scale = s.splat(result[0][1].recip());
            if let Some(tiling) = self.tiling {
                let (row, column) = self.locate(task, query);
                let tiled = tiling.row(row);
                for (vector, values) in (column / LANES..).zip(&result[1..]) {
                    // SAFETY: each query is finished by one task.
                    unsafe { tiled.store(s, &self.out, vector, s.mul(s.load(values), scale)) };
                }
                continue;
            }
            // SAFETY: as above.
            let out = unsafe { self.out.part(self.offset(task, query), self.group.head_size) };
            for (out, values) in out.chunks_mut(LANES).zip(&result[1..]) {
                s.store_front(s.mul(s.load(values), scale), out);
            }
        }
    }
}

/// Cuts `len` groups of activations off the front of `scratch`.
#[inline(always)]
fn carve_left<'a, F: Format>(scratch: &mut &'a mut [Lanes], len: usize) -> &'a mut [F::Left] {
    &mut cast_slice_mut(carve(scratch, len.div_ceil(F::Left::STEP)))[..len]
}
