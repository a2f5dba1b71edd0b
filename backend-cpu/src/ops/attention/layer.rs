//! One task of `Attention`: some queries over some spans of a layer's cache.

use std::array::from_fn;
use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};
use everyarch_backend_api::{BLOCK_TOKENS, BlockId, KvGroup, Step};

use super::softmax::{exponentiate, largest_score, merge};
use super::{SPAN_BLOCKS, SPAN_TOKENS, Task, partial_vectors, seen};
use crate::block_pool::{LayerLayout, Scales};
use crate::format::{Format, Left, Square};
use crate::matmul::handover::Tiling;
use crate::matmul::tile::{Ahead, MOST_ROWS, Paged, Tile, copy_terms, most_rows};
use crate::matmul::{even_part, parts};
use crate::memory::{Disjoint, carve};
use crate::simd::{LANES, Lanes, Simd};

/// The operands of one layer's attention.
pub(super) struct Layer<'a, F: Format> {
    pub(super) step: &'a Step,
    pub(super) group: &'a KvGroup,
    /// Heads that read each KV head.
    pub(super) sharing: usize,
    pub(super) layout: LayerLayout,
    pub(super) cache: &'a [Square<F>],
    pub(super) scales: &'a [Scales],
    pub(super) sinks: Option<&'a [f32]>,
    pub(super) queries: &'a [f32],
    pub(super) out: Disjoint<'a, f32>,
    pub(super) tiling: Option<Tiling>,
}

impl<F: Format> Layer<'_, F> {
    /// A query's row and its head.
    #[inline(always)]
    fn locate(&self, task: &Task, query: usize) -> (usize, usize) {
        let row = self.step.sequences[task.sequence].rows.start + query / self.sharing;
        (row, task.kv_head * self.sharing + query % self.sharing)
    }

    /// The same as an index among the heads of all rows.
    #[inline(always)]
    fn index(&self, task: &Task, query: usize) -> usize {
        let (row, head) = self.locate(task, query);
        row * self.group.heads + head
    }

    /// The positions that a query sees.
    #[inline(always)]
    fn seen(&self, task: &Task, query: usize) -> Range<usize> {
        seen(self.group, self.step.sequences[task.sequence].position as usize + query / self.sharing + 1)
    }

    /// The entries of the sequence's table that a task sees.
    #[inline(always)]
    fn entries(&self, task: &Task) -> Range<usize> {
        self.seen(task, task.queries.start).start / BLOCK_TOKENS
            ..self.seen(task, task.queries.end - 1).end.div_ceil(BLOCK_TOKENS)
    }

    /// The entry at which a task starts on a span, and `N` blocks from there. Entries that it does not see may be
    /// missing from the table, so the nearest that it does see stands in for them.
    ///
    /// AMX sums two blocks at once. It starts at an even one, so that its bits do not depend on the task.
    #[inline(always)]
    fn table<const N: usize>(&self, task: &Task, span: usize) -> (usize, [BlockId; N]) {
        let (entries, mut table) = (self.entries(task), [BlockId(0); N]);
        let origin = (entries.start / F::Left::RUN * F::Left::RUN).max(span * SPAN_BLOCKS);
        for (entry, block) in (origin..).zip(&mut table) {
            *block =
                self.layout.block(self.step, task.sequence, entry.max(entries.start).min(entries.end - 1));
        }
        (origin, table)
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
    pub(super) fn attend<S: Simd>(
        &self,
        s: S,
        task: &Task,
        next: &Task,
        results: &mut [Lanes],
        mut scratch: &mut [Lanes],
    ) {
        let (&KvGroup { key_size, score_cap, .. }, LayerLayout { key_vectors, value_vectors: vectors, .. }) =
            (self.group, self.layout);
        let (height, query_len) =
            (even_part(task.queries.len(), most_rows::<S, F::Left>()), F::Left::row_len(key_vectors));
        let queries = carve_left::<F>(&mut scratch, task.queries.len() * query_len);
        let gathered = carve(&mut scratch, if F::Left::AMX { vectors * SPAN_TOKENS / 2 } else { 0 });
        let weights = carve_left::<F>(&mut scratch, height * SPAN_BLOCKS);
        let scores = carve(&mut scratch, height * SPAN_BLOCKS);
        let values = carve(&mut scratch, height * (vectors + 1));
        let scales = carve(&mut scratch, 2 * SPAN_BLOCKS).as_chunks_mut().0;
        let squares = &mut cast_slice_mut(scratch)[..key_vectors];

        let scale = s.splat(self.group.score_scale);
        for (tile, tiled) in parts(task.queries.clone(), height).zip(queries.chunks_mut(height * query_len)) {
            for (row, query) in tile.clone().enumerate() {
                let query = &self.queries[self.index(task, query) * key_size..][..key_size];
                for (vector, query) in query.chunks(LANES).enumerate() {
                    let place = F::Left::place(vector, (row, tile.len()));
                    tiled[place] = Left::new(s, s.mul(s.load_front(query, 0.0), scale));
                }
                F::Left::pad(tiled, key_vectors, (row, tile.len()));
            }
        }
        results.fill([0.0; LANES]);

        for span in task.spans.clone() {
            let ((origin, table), last) = (self.table::<SPAN_BLOCKS>(task, span), span + 1 == task.spans.end);
            let (later, later_span) = if last { (next, next.spans.start) } else { (task, span + 1) };
            let then = self.pair(&self.table::<2>(later, later_span).1, 0, later.kv_head);
            let visible = |query: usize| {
                let all = self.seen(task, query);
                let within = |position: usize| {
                    position.min((span + 1) * SPAN_TOKENS).saturating_sub(origin * BLOCK_TOKENS)
                };
                within(all.start)..within(all.end)
            };
            // Copied here, since they are far apart and every query reads them.
            let scales = &mut scales
                [..if F::SCALED { visible(task.queries.end - 1).end.div_ceil(BLOCK_TOKENS) } else { 0 }];
            for (scales, &block) in scales.iter_mut().zip(&table) {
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
                    totals[row].0 =
                        largest_score::<S, F>(s, scores, scales, (row, rows), visible(query), score_cap);
                }
                for (row, query) in tile.enumerate() {
                    if last {
                        // The memory would idle, and a short task has no time to fetch its own values.
                        for keys in then.iter().flatten().skip(row).step_by(rows) {
                            s.prefetch_all(&self.cache[keys + key_vectors], vectors);
                        }
                        self.prefetch_rows(s, task, next, query);
                    }
                    let (scores, (largest, total)) = (&scores[..blocks * rows], &mut totals[row]);
                    *total = exponentiate::<S, F>(s, scores, scales, weights, (row, rows), *largest);
                }
                if std::mem::take(&mut ungathered) {
                    let tokens = visible(task.queries.start).start..visible(task.queries.end - 1).end;
                    self.gather(s, task.kv_head, &table, tokens, gathered);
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
        let KvGroup { key_size, value_size, .. } = *self.group;
        let later = self.index(next, next.queries.start + (query - task.queries.start));
        s.prefetch_all(self.queries.as_ptr().wrapping_add(later * key_size), key_size);
        if task.partial.is_none() {
            let ((row, head), own) = (self.locate(task, query), self.index(task, query) * value_size);
            let tiled = self.tiling.map(|tiling| tiling.row(row));
            for element in (0..value_size).step_by(LANES) {
                let index =
                    tiled.map_or(own + element, |tiled| tiled.index((head * value_size + element) / LANES));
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
            let (terms, mut ahead) = (self.group.key_size, Ahead::idle(queries));
            if let Some(then) = then {
                for &block in &table[first..table.len().min(first + 2)] {
                    s.prefetch_all(
                        &self.cache[self.layout.values(block, kv_head)],
                        self.layout.value_vectors,
                    );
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

    /// Copies the values of the blocks that hold `tokens`, by vector and then by block, because AMX reads two blocks
    /// at once. Any stand-in before them becomes zeros.
    #[inline(always)]
    fn gather<S: Simd>(
        &self,
        s: S,
        kv_head: usize,
        table: &[BlockId],
        tokens: Range<usize>,
        out: &mut [Lanes],
    ) {
        const STEPS: usize = BLOCK_TOKENS / 2;
        let (out, blocks) = (out.as_chunks_mut::<STEPS>().0, tokens.end.div_ceil(BLOCK_TOKENS));
        for index in 0..F::Left::row_len(blocks) {
            let squares = &self.cache[self.layout.values(table[index.min(blocks - 1)], kv_head)..];
            for (vector, square) in squares[..self.layout.value_vectors].iter().enumerate() {
                let out = &mut out[vector * SPAN_BLOCKS + index];
                match tokens.end.saturating_sub(index * BLOCK_TOKENS) {
                    _ if index < tokens.start / BLOCK_TOKENS => out.fill([0.0; LANES]),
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
        let vectors = self.layout.value_vectors;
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
    pub(super) fn finish<S: Simd>(&self, s: S, task: &Task, results: &[Lanes]) {
        for (query, result) in task.queries.clone().zip(results.chunks_exact(partial_vectors(self.group))) {
            let ((row, head), [largest, total, ..]) = (self.locate(task, query), result[0]);
            let scale =
                s.splat(self.sinks.map_or(total, |sinks| total + (sinks[head] - largest).exp()).recip());
            if let Some(tiling) = self.tiling {
                let tiled = tiling.row(row);
                for (vector, values) in (head * self.layout.value_vectors..).zip(&result[1..]) {
                    // SAFETY: each query is finished by one task.
                    unsafe { tiled.store(s, &self.out, vector, s.mul(s.load(values), scale)) };
                }
                continue;
            }
            // SAFETY: as above.
            let out = unsafe {
                self.out.part(self.index(task, query) * self.group.value_size, self.group.value_size)
            };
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
