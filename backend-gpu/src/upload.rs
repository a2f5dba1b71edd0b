//! Packs a step into the one block of memory that is copied to the device for it.
//!
//! The layout depends only on the step's [`Extent`], so a graph's pointers into it stay right. What
//! varies in length comes last: the biases, then the block tables.

use std::marker::PhantomData;

use bytemuck::Pod;
use everyarch_backend_api::{BLOCK_TOKENS, Choice, LAST_SAMPLED, Limits, MAX_BIASES, Output, Step};

use crate::DevicePointer;
use crate::abi::{self, AttentionMerge, AttentionWork, FROM_SLOT, NONE, Row};
use crate::attention_plan::{AttentionPlanner, Span, WorkCounts, WorkLists};

/// The size that a step is launched at: its own, or that of the graph it is padded to.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Extent {
    pub(crate) rows: usize,
    pub(crate) sequences: usize,
    pub(crate) outputs: usize,
}

impl Extent {
    pub(crate) fn of(step: &Step) -> Self {
        Self { rows: step.tokens.len(), sequences: step.sequences.len(), outputs: step.outputs.len() }
    }
}

/// An array's place in the upload.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Section<T> {
    offset: usize,
    len: usize,
    element: PhantomData<T>,
}

impl<T: Pod> Section<T> {
    fn next(cursor: &mut usize, len: usize) -> Self {
        let offset = *cursor;
        *cursor += (len * size_of::<T>()).next_multiple_of(16);
        Self { offset, len, element: PhantomData }
    }

    fn range(&self) -> std::ops::Range<usize> {
        self.offset..self.offset + self.len * size_of::<T>()
    }

    fn of<'a>(&self, bytes: &'a mut [u8]) -> &'a mut [T] {
        bytemuck::cast_slice_mut(&mut bytes[self.range()])
    }

    pub(crate) fn at(&self, base: DevicePointer) -> DevicePointer {
        base.plus(self.offset)
    }
}

/// One KV group's work, and the grids to launch for it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct GroupLayout {
    /// The lengths of the two lists of work below.
    pub(crate) counts: Section<u32>,
    pub(crate) decode: Section<AttentionWork>,
    pub(crate) prefill: Section<AttentionWork>,
    pub(crate) merges: Section<AttentionMerge>,
    pub(crate) grids: WorkCounts,
}

/// Where everything is in the upload of the step that was laid out last.
pub(crate) struct Layout {
    pub(crate) extent: Extent,
    pub(crate) rows: Section<Row>,
    pub(crate) outputs: Section<abi::Output>,
    pub(crate) groups: Vec<GroupLayout>,
    /// Biases and tables are both indexed from here.
    pub(crate) tail: Section<u32>,
    /// Whether masks have been uploaded for the step too.
    pub(crate) is_masked: bool,
    spans: Vec<Span>,
}

impl Layout {
    /// The layout of the largest step.
    pub(crate) fn new(limits: &Limits, planners: &[Option<AttentionPlanner>]) -> Self {
        let extent = Extent { rows: limits.tokens, sequences: limits.sequences, outputs: limits.outputs };
        let mut layout = Self {
            extent,
            rows: Section::next(&mut 0, 0),
            outputs: Section::next(&mut 0, 0),
            groups: vec![],
            tail: Section::next(&mut 0, 0),
            is_masked: false,
            spans: Vec::with_capacity(limits.sequences),
        };
        layout.arrange(extent, planners);
        layout
    }

    /// The size of the largest upload.
    pub(crate) fn most_bytes(limits: &Limits, planners: &[Option<AttentionPlanner>]) -> usize {
        let biases = limits.outputs.min(limits.sequences) * MAX_BIASES;
        let tables = limits.sequences * limits.context.div_ceil(BLOCK_TOKENS) + 1;
        Self::new(limits, planners).tail.offset + 4 * (2 * biases + tables)
    }

    /// Places the sections for `extent`, with the grids of a graph.
    pub(crate) fn arrange(&mut self, extent: Extent, planners: &[Option<AttentionPlanner>]) {
        let cursor = &mut 0;
        (self.extent, self.is_masked) = (extent, false);
        self.rows = Section::next(cursor, extent.rows);
        self.outputs = Section::next(cursor, extent.outputs);
        self.groups.clear();
        self.groups.extend(planners.iter().map(|planner| {
            let room =
                planner.as_ref().map(|p| p.capacity(extent.rows, extent.sequences)).unwrap_or_default();
            GroupLayout {
                counts: Section::next(cursor, 2),
                decode: Section::next(cursor, room.decode),
                prefill: Section::next(cursor, room.prefill),
                merges: Section::next(cursor, room.merges),
                grids: planner.as_ref().map(|p| p.frozen_grids(extent.sequences)).unwrap_or_default(),
            }
        }));
        self.tail = Section::next(cursor, 0);
    }

    /// Writes a step that has been arranged, sets the grids that it needs, and returns its length.
    /// Padding rows are one-token sequences in `spare_block`, which no request owns.
    pub(crate) fn pack(
        &mut self,
        step: &Step,
        planners: &[Option<AttentionPlanner>],
        spare_block: u32,
        bytes: &mut [u8],
    ) -> usize {
        let first_table = 2 * step.biases.len();
        let blocks = step.tables.first().map_or(&[][..], |table| &table.blocks);
        let spare_table = first_table + blocks.len();
        self.tail.len = spare_table + 1;
        let tail = self.tail.of(bytes);
        tail[..first_table].copy_from_slice(bytemuck::cast_slice(&step.biases));
        for (entry, block) in tail[first_table..].iter_mut().zip(blocks) {
            *entry = block.0;
        }
        tail[spare_table] = spare_block;

        let rows = self.rows.of(bytes);
        self.spans.clear();
        for (index, sequence) in step.sequences.iter().enumerate() {
            let table =
                step.tables.first().map_or(0, |t| {
                    (first_table + t.spans[index].start).wrapping_sub(t.spans[index].first_entry)
                }) as u32;
            for (row, position) in sequence.rows.clone().zip(sequence.position..) {
                let token = match step.tokens[row] {
                    LAST_SAMPLED => FROM_SLOT | sequence.slot.0,
                    token => token,
                };
                let block =
                    step.tables.first().map_or(0, |t| t.block(index, position as usize / BLOCK_TOKENS, 0).0);
                rows[row] = Row { token, position, table, block };
            }
            let (row, tokens) = (sequence.rows.start as u32, sequence.rows.len() as u32);
            self.spans.push(Span { row, tokens, position: sequence.position, table });
        }
        for (index, row) in rows.iter_mut().enumerate().skip(step.tokens.len()) {
            *row = Row { token: 0, position: 0, table: spare_table as u32, block: spare_block };
            self.spans.push(Span { row: index as u32, tokens: 1, position: 0, table: row.table });
        }

        for (index, packed) in self.outputs.of(bytes).iter_mut().enumerate() {
            *packed = step
                .outputs
                .get(index)
                .map_or(abi::Output { action: abi::SKIP, ..Default::default() }, pack_output);
        }

        for (group, planner) in self.groups.iter_mut().zip(planners) {
            let Some(planner) = planner else { continue };
            let (decode, rest) = bytes[group.decode.offset..].split_at_mut(group.decode.range().len());
            let (prefill, rest) = rest.split_at_mut(group.prefill.range().len());
            let lists = WorkLists {
                decode: bytemuck::cast_slice_mut(decode),
                prefill: bytemuck::cast_slice_mut(prefill),
                merges: bytemuck::cast_slice_mut(&mut rest[..group.merges.range().len()]),
            };
            group.grids = planner.plan(&self.spans, lists);
            let WorkCounts { decode, prefill, .. } = group.grids;
            group.counts.of(bytes).copy_from_slice(&[decode, prefill].map(|count| count as u32));
        }
        self.tail.range().end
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
        Choice::Score(scored_token) => abi::Output { action: abi::SCORE, scored_token, ..shared },
        Choice::Draw(sampling) => abi::Output {
            action: if sampling.has_penalties() { abi::DRAW_WITH_PENALTIES } else { abi::DRAW },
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
