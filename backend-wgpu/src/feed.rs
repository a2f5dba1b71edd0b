//! Turns a [`Step`] into the arrays that kernels read, and copies them to the device.

use bytemuck::{Pod, Zeroable, cast_slice};
use everyarch_backend_api::{BLOCK_TOKENS, Bias, Limits, MAX_BIASES, Program, Result, Step};
use wgpu::{Buffer, BufferUsages, CommandEncoder};

use crate::gpu::{Gpu, Mapping, failed};
use crate::launch::Extent;
use crate::sampler::Question;
use crate::tiles::{self, Tile, Tiling};

/// Mirrors `Row` in `include/types.wgsl`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Row {
    token: u32,
    slot: u32,
    position: u32,
    table: u32,
}

/// One of the arrays.
#[derive(Clone, Copy)]
pub(crate) enum Section {
    Rows,
    Blocks,
    Tiles,
    OutputRows,
    Questions,
    Biases,
    /// Each row's cosines and sines, for one KV group.
    Turns(usize),
}

impl Section {
    fn index(self) -> usize {
        match self {
            Self::Rows => 0,
            Self::Blocks => 1,
            Self::Tiles => 2,
            Self::OutputRows => 3,
            Self::Questions => 4,
            Self::Biases => 5,
            Self::Turns(group) => 6 + group,
        }
    }
}

/// The most bytes in each [`Section`], in order.
pub(crate) struct Capacities(Vec<usize>);

impl Capacities {
    pub(crate) fn new(program: &Program, limits: &Limits) -> Self {
        let groups = program.kv_groups();
        let tiles = limits.tokens * groups.iter().map(tiles::most_in_row).sum::<usize>();
        let mut bytes = vec![
            limits.tokens * size_of::<Row>(),
            limits.sequences * limits.context.div_ceil(BLOCK_TOKENS) * size_of::<u32>(),
            tiles.max(1) * size_of::<Tile>(),
            limits.outputs * size_of::<u32>(),
            limits.outputs * size_of::<Question>(),
            limits.outputs.min(limits.sequences) * MAX_BIASES * size_of::<Bias>(),
        ];
        bytes.extend(groups.iter().map(|group| limits.tokens * group.key_size * size_of::<f32>()));
        Self(bytes)
    }

    pub(crate) fn total(&self) -> usize {
        self.0.iter().sum()
    }
}

/// The arrays, on the host and on the device. Steps run in order, so the device needs one copy.
pub(crate) struct Feed {
    host: Vec<Vec<u8>>,
    device: Vec<Buffer>,
    tiles: Vec<Tile>,
}

fn extend<T: Pod>(bytes: &mut Vec<u8>, items: impl IntoIterator<Item = T>) {
    items.into_iter().for_each(|item| bytes.extend_from_slice(bytemuck::bytes_of(&item)));
}

impl Feed {
    pub(crate) fn new(gpu: &Gpu, capacities: &Capacities) -> Result<Self> {
        Ok(Self {
            host: capacities.0.iter().map(|&bytes| Vec::with_capacity(bytes)).collect(),
            device: capacities.0.iter().map(|&bytes| gpu.storage(bytes)).collect::<Result<_>>()?,
            tiles: Vec::new(),
        })
    }

    pub(crate) fn buffer(&self, section: Section) -> &Buffer {
        &self.device[section.index()]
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

        let rows = step.sequences.iter().enumerate().flat_map(|(index, sequence)| {
            let (slot, table) = (
                sequence.slot.0,
                step.tables.first().map_or(0, |table| {
                    table.spans[index].start.wrapping_sub(table.spans[index].first_entry) as u32
                }),
            );
            let tokens = step.tokens[sequence.rows.clone()].iter().zip(sequence.position..);
            tokens.map(move |(&token, position)| Row { token, slot, position, table })
        });
        let host = &mut self.host;
        host.iter_mut().for_each(Vec::clear);
        extend(&mut host[Section::Rows.index()], rows.clone());
        extend(
            &mut host[Section::Blocks.index()],
            step.tables.iter().flat_map(|table| &table.blocks).map(|block| block.0),
        );
        host[Section::Tiles.index()].extend_from_slice(cast_slice(&self.tiles));
        extend(&mut host[Section::OutputRows.index()], step.outputs.iter().map(|output| output.row as u32));
        extend(&mut host[Section::Questions.index()], step.outputs.iter().map(Question::new));
        host[Section::Biases.index()].extend_from_slice(cast_slice(&step.biases));
        for (index, group) in program.kv_groups().iter().enumerate() {
            let turns = rows.clone().flat_map(|row| group.rope.turns(row.position as usize, false));
            extend(&mut host[Section::Turns(index).index()], turns);
        }
    }

    /// Records the copy of the host's arrays to the device's. `staging` is busy until `encoder`'s
    /// commands have run.
    pub(crate) fn upload(&self, staging: &mut Staging, encoder: &mut CommandEncoder) -> Result<()> {
        staging.mapping.take().map_or(Ok(()), Mapping::finish)?;
        let mut view = staging.buffer.get_mapped_range_mut(..).map_err(failed)?;
        let mut start = 0;
        for (bytes, target) in self.host.iter().zip(&self.device).filter(|(bytes, _)| !bytes.is_empty()) {
            view.slice(start..start + bytes.len()).copy_from_slice(bytes);
            encoder.copy_buffer_to_buffer(&staging.buffer, start as u64, target, 0, bytes.len() as u64);
            start += bytes.len();
        }
        drop(view);
        staging.buffer.unmap();
        staging.map_after(encoder);
        Ok(())
    }
}

/// Memory that the host writes and the device copies from. Each step in flight has its own.
pub(crate) struct Staging {
    buffer: Buffer,
    mapping: Option<Mapping>,
}

impl Staging {
    /// It is ready once `encoder`'s commands have run.
    pub(crate) fn new(gpu: &Gpu, capacities: &Capacities, encoder: &CommandEncoder) -> Result<Self> {
        let bytes = capacities.total().next_multiple_of(wgpu::MAP_ALIGNMENT as usize);
        let buffer = gpu.buffer(bytes, BufferUsages::MAP_WRITE | BufferUsages::COPY_SRC)?;
        let mut staging = Self { buffer, mapping: None };
        staging.map_after(encoder);
        Ok(staging)
    }

    fn map_after(&mut self, encoder: &CommandEncoder) {
        self.mapping = Some(Mapping::after(encoder, &self.buffer, wgpu::MapMode::Write, self.buffer.size()));
    }
}
