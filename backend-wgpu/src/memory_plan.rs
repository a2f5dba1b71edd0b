//! The size and the split of everything that a program allocates, worked out before any of it is.

use everyarch_backend_api::{
    Bytes, Error, ErrorKind, Footprint, Limits, Program, Result, Rows, STEPS_IN_FLIGHT, WeightId,
};

use crate::feed::Capacities;
use crate::gpu::Gpu;
use crate::kernel::PACK;
use crate::ops::{self, Needs, SampleResult, most_tiles_in_row};
use crate::pool::PoolPlan;
use crate::refusals::{rows_that_fit, tensor_parallelism, too_large};
use crate::tensor::Split;
use crate::weights::Format;

/// The most workgroups in one dimension of a launch.
pub(crate) const MAX_GROUPS: usize = 65_535;
/// The rows of a weight that a matmul takes at once. Every part, and every matrix of a stack, has a multiple of it.
pub(crate) const COLUMN_GROUP: usize = 4;
/// A launch cannot read one binding of a buffer and write another, so one workspace is not enough.
pub(crate) const WORKSPACES: usize = 3;

/// A weight as it is stored. One that serves both a gated `Linear` and another op is stored twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Stored {
    pub(crate) id: WeightId,
    /// Gate and up alternate, in a matrix's rows or a bias's elements, so that one thread has both
    /// whatever the split.
    pub(crate) gated: bool,
}

pub(crate) struct MemoryPlan {
    pub(crate) weights: Vec<(Stored, Split)>,
    /// Buffers with the same kind of row are split at the same rows, into bands, and an op is launched
    /// once for each band.
    pub(crate) buffers: Vec<Split>,
    pub(crate) pool: PoolPlan,
    /// A word for each token in each slot, if the program samples.
    pub(crate) slots: Option<Split>,
    pub(crate) feed: Capacities,
    order_bytes: usize,
    pub(crate) workspace_bytes: [usize; WORKSPACES],
    pub(crate) result_bytes: usize,
    pub(crate) mask_bytes: usize,
}

/// Bytes in a padded row of f32.
fn row_bytes(width: usize) -> usize {
    width.next_multiple_of(PACK) * size_of::<f32>()
}

impl MemoryPlan {
    /// No part of a tensor gets more than `part_limit` bytes.
    pub(crate) fn new(gpu: &Gpu, part_limit: usize, program: &Program, limits: &Limits) -> Result<Self> {
        if program.rank().count > 1 {
            return Err(tensor_parallelism());
        }
        let fitting = |what, bytes| rows_that_fit(what, bytes, part_limit);
        let needs: Vec<_> = program.ops().iter().map(|op| ops::needs(op, program, limits)).collect();

        let mut weights = Vec::new();
        for stored in stored_weights(program, &needs) {
            let weight = program.weight(stored.id);
            let split = if weight.encoding().is_some() {
                let row_bytes = Format::of(program, stored.id).row_bytes(weight.columns);
                let matrix_groups = (weight.rows / weight.matrices).div_ceil(COLUMN_GROUP);
                let mut groups = fitting("a slice of a weight", COLUMN_GROUP * row_bytes)?;
                // A launch numbers the rows of one matrix only.
                if matrix_groups > MAX_GROUPS {
                    groups = groups.min(MAX_GROUPS);
                }
                Split {
                    rows: weight.matrices * matrix_groups * COLUMN_GROUP,
                    row_bytes,
                    part_rows: groups * COLUMN_GROUP,
                }
            } else {
                Split { rows: 1, row_bytes: row_bytes(weight.columns), part_rows: 1 }
            };
            weights.push((stored, split));
        }

        let mut workspace_bytes = [row_bytes(1); WORKSPACES];
        workspace_bytes[0] = needs.iter().map(|needs| needs.workspace).fold(row_bytes(1), usize::max);
        let mut bands = |kind: Rows, groups_in_row: usize| -> Result<Split> {
            let own =
                program.ops().iter().zip(&needs).filter(|(op, _)| program.shape(op.result()).rows == kind);
            let widths: [_; WORKSPACES] = std::array::from_fn(|index| {
                own.clone().map(|op| op.1.workspace_widths[index]).fold(0, usize::max)
            });
            let buffers = program.buffers().iter().filter(|buffer| buffer.rows == kind);
            let widest = row_bytes(buffers.map(|buffer| buffer.width).chain(widths).fold(1, usize::max));
            let groups_in_row = own.map(|op| op.1.groups_in_row).fold(groups_in_row, usize::max);
            let part_rows = fitting("one row of activations", widest)?.min(MAX_GROUPS / groups_in_row);
            for (bytes, width) in workspace_bytes.iter_mut().zip(widths) {
                *bytes = (*bytes).max(part_rows.min(limits.rows(kind)) * row_bytes(width));
            }
            Ok(Split { rows: limits.rows(kind), row_bytes: widest, part_rows })
        };
        let tiles_in_row = program.kv_groups().iter().map(most_tiles_in_row).max().unwrap_or(1);
        let (token_bands, output_bands) = (bands(Rows::Tokens, tiles_in_row)?, bands(Rows::Outputs, 1)?);
        let buffers = program.buffers().iter().map(|buffer| Split {
            row_bytes: row_bytes(buffer.width),
            ..if buffer.rows == Rows::Tokens { token_bands } else { output_bands }
        });

        let mut slots = None;
        if let Some(vocabulary) = program.vocabulary() {
            if vocabulary > 1 << f32::MANTISSA_DIGITS {
                let message =
                    format!("a vocabulary of {vocabulary} is more than the 16,777,216 that wgpu samples");
                return Err(Error::new(ErrorKind::Unsupported, message).help("use --device cpu"));
            }
            slots = Some(Split::new("the logits", limits.sequences, row_bytes(vocabulary), part_limit)?);
        }

        let feed = Capacities::new(program, limits);
        let result_bytes = limits.outputs * size_of::<SampleResult>();
        let mask_bytes = limits.sequences * program.vocabulary().unwrap_or(1).div_ceil(32) * size_of::<u32>();
        let largest = feed.total().max(result_bytes).max(mask_bytes);
        if largest > gpu.binding_limit {
            let error = too_large("the description of a step", largest, gpu.binding_limit);
            return Err(error.help("lower --max-num-seqs or --max-model-len"));
        }
        Ok(Self {
            weights,
            buffers: buffers.collect(),
            pool: PoolPlan::new(program, limits.blocks, part_limit)?,
            slots,
            feed,
            order_bytes: program.orders().iter().map(|order| size_of_val(&order[..])).sum(),
            workspace_bytes,
            result_bytes,
            mask_bytes,
        })
    }

    pub(crate) fn footprint(&self) -> Footprint {
        let staged = (1 + STEPS_IN_FLIGHT) * (self.feed.total() + self.result_bytes + self.mask_bytes);
        let buffers: Bytes = self.buffers.iter().map(|split| split.bytes()).sum();
        let workspaces: usize = self.workspace_bytes.iter().sum();
        // Counts and logits.
        let slots = self.slots.map_or(Bytes(0), |split| split.bytes() * 2);
        Footprint {
            weights: self.weights.iter().map(|(_, split)| split.bytes()).sum(),
            scratch: buffers + slots + Bytes((staged + self.order_bytes + workspaces) as u64),
            block: self.pool.block_bytes(),
        }
    }
}

/// Every form in which an op reads a weight, in the order of declaration.
fn stored_weights(program: &Program, needs: &[Needs]) -> Vec<Stored> {
    let mut stored = Vec::new();
    for (op, needs) in program.ops().iter().zip(needs) {
        stored.extend(op.weights().into_iter().map(|id| Stored { id, gated: needs.gated.contains(&id) }));
    }
    stored.sort_by_key(|stored| (stored.id.index(), stored.gated));
    stored.dedup();
    stored
}
