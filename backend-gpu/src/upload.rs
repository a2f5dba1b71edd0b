//! Packs a step into the one block of memory that is copied to the device for it.
//!
//! The layout depends only on the step's [`Extent`], so a graph's pointers into it stay right. What
//! varies in length comes last, in the tail: the biases, then the block tables.

use std::marker::PhantomData;

use bytemuck::Pod;
use everyarch_backend_api::{
    Cache, CacheKind, Choice, LAST_SAMPLED, Limits, MAX_BIASES, Output, Program, Result, Rows, Step,
};

use crate::abi::{self, Action, FROM_SLOT, NONE};
use crate::device::{Allocation, DevicePointer};
use crate::lowering::{Allocator, States};

/// The most rows that one sequence may bring to a graph.
pub(crate) const GRAPH_ROWS: usize = 8;

/// The size that a step is launched at: its own, or that of the graph it is padded to.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Extent {
    pub(crate) rows: usize,
    /// In a graph, the most that there can be: one for each row.
    pub(crate) sequences: usize,
    pub(crate) outputs: usize,
    /// Its grids are frozen, whatever the step.
    pub(crate) is_graph: bool,
}

impl Extent {
    pub(crate) fn of(step: &Step) -> Self {
        Self {
            rows: step.tokens.len(),
            sequences: step.sequences.len(),
            outputs: step.outputs.len(),
            is_graph: false,
        }
    }

    pub(crate) fn of_graph(rows: usize, limits: &Limits) -> Self {
        Self { rows, sequences: rows, outputs: rows.min(limits.outputs), is_graph: true }
    }

    /// The rows of the largest graph. Past one for each sequence, every row is an output.
    pub(crate) fn most_graph_rows(limits: &Limits) -> usize {
        limits.outputs.clamp(limits.sequences, GRAPH_ROWS * limits.sequences).min(limits.tokens)
    }

    /// What sizes memory: no step or graph has more of anything.
    pub(crate) fn largest(limits: &Limits) -> Self {
        let sequences = limits.sequences.max(Self::most_graph_rows(limits));
        Self { rows: limits.tokens, sequences, outputs: limits.outputs, is_graph: false }
    }

    pub(crate) fn count(self, rows: Rows) -> usize {
        match rows {
            Rows::Tokens => self.rows,
            Rows::Outputs => self.outputs,
        }
    }
}

/// An array's place in the upload.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Section<T> {
    offset: usize,
    len: usize,
    element: PhantomData<T>,
}

impl<T: Pod> Section<T> {
    pub(crate) fn next(cursor: &mut usize, len: usize) -> Self {
        let offset = *cursor;
        *cursor += (len * size_of::<T>()).next_multiple_of(16);
        Self { offset, len, element: PhantomData }
    }

    pub(crate) fn range(&self) -> std::ops::Range<usize> {
        self.offset..self.offset + self.len * size_of::<T>()
    }

    pub(crate) fn of<'a>(&self, bytes: &'a mut [u8]) -> &'a mut [T] {
        bytemuck::cast_slice_mut(&mut bytes[self.range()])
    }
}

/// One of the step's sequences, or a row of padding.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Span {
    pub(crate) row: u32,
    pub(crate) tokens: u32,
    pub(crate) position: u32,
    pub(crate) long_rope: bool,
    pub(crate) is_padding: bool,
}

/// The blocks past those of requests. A padding row is a sequence of one token at position 0, whose keys and
/// values go to spare blocks: one for each part of each cache, so that no layer meets another's bytes.
pub(crate) fn spare_blocks(caches: &[Cache]) -> usize {
    caches.iter().map(spare_parts).sum()
}

/// A padding row keeps no recurrent state, since a spare one would take up to 144 MiB.
fn spare_parts(cache: &Cache) -> usize {
    if cache.kind == CacheKind::State { 0 } else { cache.parts }
}

/// A cache's table in the tail.
struct Table {
    /// The entries of every padding row.
    spare: Vec<u32>,
    /// For each span, where its entry 0 is, or would be if a window had not left it out. It may wrap around.
    starts: Vec<u32>,
}

/// Where everything is in the step that was arranged last.
pub(crate) struct Upload {
    pub(crate) extent: Extent,
    /// That of the step that was sent last, without any padding.
    pub(crate) given: Extent,
    pub(crate) tokens: Section<u32>,
    pub(crate) outputs: Section<abi::Output>,
    /// Biases and tables are both indexed from here.
    pub(crate) tail: Section<u32>,
    pub(crate) spans: Vec<Span>,
    /// The size of the largest upload.
    pub(crate) most_bytes: usize,
    tables: Vec<Table>,
    memory: Allocation,
}

impl Upload {
    pub(crate) fn new(
        allocator: &mut Allocator,
        program: &Program,
        limits: &Limits,
        states: &mut States,
    ) -> Result<Self> {
        let (largest, mut spare) = (Extent::largest(limits), limits.blocks as u32..);
        let mut tail_words = 2 * limits.outputs.min(limits.sequences) * MAX_BIASES;
        let table = |cache: &Cache| {
            let spare = Vec::from_iter(spare.by_ref().take(spare_parts(cache)));
            tail_words += limits.sequences * cache.most_blocks(limits.context, limits.tokens) + spare.len();
            Table { spare, starts: Vec::with_capacity(largest.sequences) }
        };
        let tables = program.caches().iter().map(table).collect();
        let (extent, tokens, outputs, tail, most_bytes) = Default::default();
        let (spans, memory) = (Vec::with_capacity(largest.sequences), Allocation::planned(0));
        let mut upload =
            Self { extent, given: extent, tokens, outputs, tail, spans, most_bytes, tables, memory };
        upload.arrange(largest, states);
        upload.most_bytes = upload.tail.offset + 4 * tail_words;
        upload.memory = allocator.scratch(upload.most_bytes)?;
        Ok(upload)
    }

    /// A section's address on the device.
    pub(crate) fn at<T>(&self, section: Section<T>) -> DevicePointer {
        self.memory.pointer().plus(section.offset)
    }

    /// Where in the tail a span's entry 0 is, in one cache. Entry `i` is `i * parts` further on, wrapping around.
    pub(crate) fn table(&self, cache: usize, span: usize) -> u32 {
        self.tables[cache].starts[span]
    }

    pub(crate) fn arrange(&mut self, extent: Extent, states: &mut States) {
        let cursor = &mut 0;
        self.extent = extent;
        self.tokens = Section::next(cursor, extent.rows);
        self.outputs = Section::next(cursor, extent.outputs);
        states.iter_mut().for_each(|state| state.arrange(extent, cursor));
        self.tail = Section::next(cursor, 0);
    }

    /// Packs a step into `staging`, padded to `extent`, and queues its copy.
    ///
    /// # Safety
    ///
    /// `staging` must stay as it is until the stream has passed this point.
    pub(crate) unsafe fn send(
        &mut self,
        step: &Step,
        extent: Extent,
        states: &mut States,
        staging: &mut [u8],
    ) -> Result<()> {
        self.arrange(extent, states);
        self.given = Extent::of(step);
        self.pack_rows(step, staging);
        self.pack_tail(step, staging);
        states.iter_mut().for_each(|state| state.pack(self, staging));
        // SAFETY: the caller vouches for it.
        unsafe { self.memory.upload(0, &staging[..self.tail.range().end]) }
    }

    /// Has the states plan the step that was arranged last, as these spans with no tables. Nothing is sent.
    pub(crate) fn pretend(
        &mut self,
        given: Extent,
        spans: impl Iterator<Item = Span>,
        states: &mut States,
        staging: &mut [u8],
    ) {
        (self.given, self.spans) = (given, spans.collect());
        self.tables.iter_mut().for_each(|table| table.starts.resize(self.spans.len(), 0));
        states.iter_mut().for_each(|state| state.pack(self, staging));
    }

    fn pack_rows(&mut self, step: &Step, bytes: &mut [u8]) {
        let (tokens, padding) = self.tokens.of(bytes).split_at_mut(step.tokens.len());
        tokens.copy_from_slice(&step.tokens);
        padding.fill(0);
        self.spans.clear();
        for sequence in &step.sequences {
            let (row, position) = (sequence.rows.start, sequence.position);
            if tokens[row] == LAST_SAMPLED {
                tokens[row] = FROM_SLOT | sequence.slot.0;
            }
            self.spans.push(Span {
                row: row as u32,
                tokens: sequence.rows.len() as u32,
                position,
                long_rope: sequence.long_rope,
                is_padding: false,
            });
        }
        let padding = step.tokens.len() as u32..self.extent.rows as u32;
        self.spans.extend(padding.map(|row| Span {
            row,
            tokens: 1,
            position: 0,
            long_rope: false,
            is_padding: true,
        }));

        let skipped = abi::Output { action: Action::Skip, ..Default::default() };
        for (index, packed) in self.outputs.of(bytes).iter_mut().enumerate() {
            *packed = step.outputs.get(index).map_or(skipped, pack_output);
        }
    }

    fn pack_tail(&mut self, step: &Step, bytes: &mut [u8]) {
        let tail: &mut [u32] = bytemuck::cast_slice_mut(&mut bytes[self.tail.offset..]);
        let mut end = 2 * step.biases.len();
        tail[..end].copy_from_slice(bytemuck::cast_slice(&step.biases));
        let given = if step.is_redraw() { &[] } else { &step.tables[..] };
        for (Table { spare, starts }, table) in self.tables.iter_mut().zip(given) {
            starts.clear();
            starts.extend(
                table
                    .spans
                    .iter()
                    .map(|span| (end + span.start).wrapping_sub(span.first_entry * table.parts) as u32),
            );
            tail[end..].iter_mut().zip(&table.blocks).for_each(|(word, block)| *word = block.0);
            end += table.blocks.len();
            starts.resize(self.spans.len(), end as u32);
            tail[end..][..spare.len()].copy_from_slice(spare);
            end += spare.len();
        }
        self.tail.len = end;
    }
}

fn pack_output(output: &Output) -> abi::Output {
    let shared = abi::Output {
        row: output.row as u32,
        slot: output.slot.0,
        alternatives: output.logprobs.map_or(NONE, u32::from),
        ..Default::default()
    };
    match output.choice {
        Choice::Score(scored_token) => abi::Output { action: Action::Score, scored_token, ..shared },
        Choice::Draw(sampling) => abi::Output {
            action: if sampling.has_penalties() { Action::DrawWithPenalties } else { Action::Draw },
            first_bias: output.biases.start as u32,
            biases: output.biases.len() as u32,
            inverse_temperature: if sampling.temperature > 0.0 { sampling.temperature.recip() } else { 0.0 },
            top_k: sampling.top_k,
            top_p: sampling.top_p,
            max_depth: sampling.min_p.ln().abs(),
            repetition_penalty: sampling.repetition_penalty,
            presence_penalty: sampling.presence_penalty,
            frequency_penalty: sampling.frequency_penalty,
            key: sampling.key(output.position),
            ..shared
        },
    }
}
