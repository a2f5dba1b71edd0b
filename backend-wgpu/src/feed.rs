//! Turns a [`Step`] into the arrays that kernels read, and copies them to the device.

use std::collections::BTreeMap;

use bytemuck::{Pod, Zeroable, cast_slice};
use everyarch_backend_api::{Bias, BlockTable, Limits, MAX_BIASES, Program, Result, Step};
use wgpu::{Buffer, BufferUsages, CommandEncoder, MapMode};

use crate::gpu::{Gpu, Mapping, failed};
use crate::launch::Extent;
use crate::ops::{SampleParams, Tile, Tiling, most_tiles_in_row};

/// Mirrors `Row` in `include/types.wgsl`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Row {
    token: u32,
    slot: u32,
    position: u32,
    sequence: u32,
}

/// One of the arrays.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Section {
    Rows,
    Tiles,
    OutputRows,
    SampleParams,
    Biases,
    /// One cache's block table, as `include/pool.wgsl` describes it.
    Table(usize),
    /// For one KV group, each row's cosine and sine of the pairs that turn, and then its queries' scale.
    Turns(usize),
}

/// The most bytes in each [`Section`].
pub(crate) struct Capacities(Vec<(Section, usize)>);

impl Capacities {
    pub(crate) fn new(program: &Program, limits: &Limits) -> Self {
        let groups = program.kv_groups();
        let tiles = limits.tokens * groups.iter().map(most_tiles_in_row).sum::<usize>();
        let mut bytes = vec![
            (Section::Rows, limits.tokens * size_of::<Row>()),
            (Section::Tiles, tiles.max(1) * size_of::<Tile>()),
            (Section::OutputRows, limits.outputs * size_of::<u32>()),
            (Section::SampleParams, limits.outputs * size_of::<SampleParams>()),
            (Section::Biases, limits.outputs.min(limits.sequences) * MAX_BIASES * size_of::<Bias>()),
        ];
        for (index, cache) in program.caches().iter().enumerate() {
            let words = limits.sequences * (1 + cache.most_blocks(limits.context, limits.tokens));
            bytes.push((Section::Table(index), words * size_of::<u32>()));
        }
        for (index, group) in groups.iter().enumerate() {
            let pairs = limits.tokens * (group.rope.frequencies.len() + 1);
            bytes.push((Section::Turns(index), pairs * size_of::<[f32; 2]>()));
        }
        Self(bytes)
    }

    pub(crate) fn total(&self) -> usize {
        self.0.iter().map(|(_, bytes)| bytes).sum()
    }
}

/// Steps run in order, so the device needs one copy of an array.
struct Array {
    host: Vec<u8>,
    device: Buffer,
}

/// The arrays, on the host and on the device.
pub(crate) struct Feed {
    arrays: BTreeMap<Section, Array>,
    tiles: Vec<Tile>,
}

fn extend<T: Pod>(bytes: &mut Vec<u8>, items: impl IntoIterator<Item = T>) {
    items.into_iter().for_each(|item| bytes.extend_from_slice(bytemuck::bytes_of(&item)));
}

fn rows(step: &Step) -> impl Iterator<Item = Row> {
    step.positions().zip(&step.tokens).map(|((sequence, position), &token)| Row {
        token,
        slot: step.sequences[sequence].slot.0,
        position: position as u32,
        sequence: sequence as u32,
    })
}

/// Each sequence's origin, then the blocks.
fn table_words(table: &BlockTable) -> impl Iterator<Item = u32> {
    let origins = table
        .spans
        .iter()
        .map(|span| (table.spans.len() + span.start).wrapping_sub(span.first_entry * table.parts) as u32);
    origins.chain(table.blocks.iter().map(|block| block.0))
}

impl Feed {
    pub(crate) fn new(gpu: &Gpu, capacities: &Capacities) -> Result<Self> {
        let arrays = capacities.0.iter().map(|&(section, bytes)| {
            Ok((section, Array { host: Vec::with_capacity(bytes), device: gpu.storage(bytes)? }))
        });
        Ok(Self { arrays: arrays.collect::<Result<_>>()?, tiles: Vec::new() })
    }

    pub(crate) fn buffer(&self, section: Section) -> &Buffer {
        &self.arrays[&section].device
    }

    /// Fills the host's arrays from `step`, and says in `extent` how much work it is.
    pub(crate) fn describe(
        &mut self,
        program: &Program,
        tilings: &[Tiling],
        step: &Step,
        extent: &mut Extent,
    ) {
        (extent.tokens, extent.outputs) = (step.tokens.len(), step.outputs.len());
        self.tiles.clear();
        extent.tile_lists.clear();
        extent.tile_lists.extend(tilings.iter().map(|tiling| tiling.cut(step, &mut self.tiles)));

        for (&section, Array { host, .. }) in &mut self.arrays {
            host.clear();
            match section {
                Section::Rows => extend(host, rows(step)),
                Section::Tiles => host.extend_from_slice(cast_slice(&self.tiles)),
                Section::OutputRows => extend(host, step.outputs.iter().map(|output| output.row as u32)),
                Section::SampleParams => extend(host, step.outputs.iter().map(SampleParams::new)),
                Section::Biases => host.extend_from_slice(cast_slice(&step.biases)),
                Section::Table(_) if step.is_redraw() => {}
                Section::Table(cache) => extend(host, table_words(&step.tables[cache])),
                Section::Turns(group) => {
                    let rope = &program.kv_groups()[group].rope;
                    for (sequence, position) in step.positions() {
                        extend(host, rope.turns(position, step.sequences[sequence].long_rope));
                        extend(host, [rope.query_scale(position), 0.0]);
                    }
                }
            }
        }
    }

    /// Records the copy of the host's arrays to the device's. `staging` is busy until `encoder`'s
    /// commands have run.
    pub(crate) fn upload(&self, staging: &mut Staging, encoder: &mut CommandEncoder) -> Result<()> {
        staging.mapping.finish()?;
        let mut view = staging.buffer.get_mapped_range_mut(..).map_err(failed)?;
        let mut start = 0;
        for Array { host: bytes, device: target } in
            self.arrays.values().filter(|array| !array.host.is_empty())
        {
            view.slice(start..start + bytes.len()).copy_from_slice(bytes);
            encoder.copy_buffer_to_buffer(&staging.buffer, start as u64, target, 0, bytes.len() as u64);
            start += bytes.len();
        }
        drop(view);
        staging.buffer.unmap();
        staging.mapping = Mapping::after(encoder, &staging.buffer, MapMode::Write, staging.buffer.size());
        Ok(())
    }
}

/// Memory that the host writes and the device copies from. Each step in flight has its own.
pub(crate) struct Staging {
    buffer: Buffer,
    mapping: Mapping,
}

impl Staging {
    /// It is ready once `encoder`'s commands have run.
    pub(crate) fn new(gpu: &Gpu, capacities: &Capacities, encoder: &CommandEncoder) -> Result<Self> {
        let bytes = capacities.total().next_multiple_of(wgpu::MAP_ALIGNMENT as usize);
        let buffer = gpu.buffer(bytes, BufferUsages::MAP_WRITE | BufferUsages::COPY_SRC)?;
        Ok(Self { mapping: Mapping::after(encoder, &buffer, MapMode::Write, buffer.size()), buffer })
    }
}
