//! One task of `Attention`: some queries over some spans of a layer's cache.

use std::array::from_fn;

use bytemuck::{cast_slice, cast_slice_mut};
use everyarch_backend_api::{BLOCK_TOKENS, BlockId, KvGroup, Step};

use super::softmax::{exponentiate, largest_score, merge};
use super::{SPAN_BLOCKS, SPAN_TOKENS, Task, partial_vectors, seen};
use crate::format::{Format, Left, Square};
use crate::memory::{Disjoint, carve};
use crate::ops::handover::Tiling;
use crate::ops::kv_cache::{LayerLayout, head_vectors};
use crate::ops::linear::{even_part, parts};
use crate::ops::tile::{Ahead, MOST_ROWS, Paged, Tile, copy_terms, most_rows};
use crate::simd::{LANES, Lanes, Simd};

/// The operands of one layer's attention.
pub(super) struct Layer<'a, F: Format> {
    pub(super) step: &'a Step,
    pub(super) group: &'a KvGroup,
    /// Heads that read each KV head.
    pub(super) sharing: usize,
    pub(super) layout: LayerLayout,
    pub(super) cache: &'a [Square<F>],
    pub(super) scales: &'a [[Lanes; 2]],
    pub(super) queries: &'a [f32],
    pub(super) out: Disjoint<'a, f32>,
    pub(super) tiling: Option<Tiling>,
}

impl<F: Format> Layer<'_, F> {
    /// A query's row in `queries` and that of its result in `out`, and their first column.
    #[inline(always)]
    fn locate(&self, task: &Task, query: usize) -> (usize, usize) {
        let row = self.step.sequences[task.sequence].rows.start + query / self.sharing;
        (row, (task.kv_head * self.sharing + query % self.sharing) * self.group.key_size)
    }

    /// The same as an index.
    #[inline(always)]
    fn offset(&self, task: &Task, query: usize) -> usize {
        let (row, column) = self.locate(task, query);
        row * self.group.heads * self.group.key_size + column
    }

    /// The blocks from the start of one of a task's spans.
    #[inline(always)]
    fn table(&self, task: &Task, span: usize) -> &[BlockId] {
        let (table, end) = (&self.step.tables[0], self.step.sequences[task.sequence].end());
        &table.blocks[table.spans[task.sequence].start..][span * SPAN_BLOCKS..end.div_ceil(BLOCK_TOKENS)]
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

        let scale = s.splat((self.group.key_size as f32).sqrt().recip());
        for (tile, tiled) in parts(task.queries.clone(), height).zip(queries.chunks_mut(height * query_len)) {
            for (row, query) in tile.clone().enumerate() {
                let query = &self.queries[self.offset(task, query)..][..self.group.key_size];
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
                        // The memory would idle, and a short task has no time to fetch its own values.
                        for keys in then.iter().flatten().skip(row).step_by(rows) {
                            s.prefetch_all(&self.cache[keys + vectors], vectors);
                        }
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
        for element in (0..self.group.key_size).step_by(LANES) {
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
            let (terms, mut ahead) = (self.group.key_size, Ahead::idle(queries));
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
    pub(super) fn finish<S: Simd>(&self, s: S, task: &Task, results: &[Lanes]) {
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
            let out = unsafe { self.out.part(self.offset(task, query), self.group.key_size) };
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
