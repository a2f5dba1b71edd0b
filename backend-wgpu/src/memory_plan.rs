//! The size and the split of everything that a program allocates, worked out before any of it is.

use everyarch_backend_api::{
    Bytes, Error, ErrorKind, Footprint, Limits, Program, Result, Rows, STEPS_IN_FLIGHT, WeightId,
};

use crate::feed::Capacities;
use crate::gpu::Gpu;
use crate::kernel::PACK;
use crate::ops::{self, Needs, SampleResult, most_tiles_in_row};
use crate::pool::PoolPlan;
use crate::refusals::{self, rows_that_fit, too_large};
use crate::tensor::Split;

/// The most workgroups in one dimension of a launch.
const MAX_GROUPS: usize = 65_535;
/// The rows of a weight that `Linear` takes at once. Every part has a multiple of it.
pub(crate) const COLUMN_GROUP: usize = 4;

/// A weight as it is stored. One that serves both a gated `Linear` and another op is stored twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Stored {
    pub(crate) id: WeightId,
    /// Gate and up alternate, in a matrix's rows or a bias's elements, so that one thread has both
    /// whatever the split.
    pub(crate) gated: bool,
}

impl Stored {
    pub(crate) fn as_given(id: WeightId) -> Self {
        Self { id, gated: false }
    }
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
    pub(crate) workspace_bytes: usize,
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
        refusals::check(program)?;
        let fitting = |what, bytes| rows_that_fit(what, bytes, part_limit);
        let needs: Vec<_> = program.ops().iter().map(|op| ops::needs(op, program, limits)).collect();

        let mut weights = Vec::new();
        for stored in stored_weights(program, &needs) {
            let weight = program.weight(stored.id);
            let split = if weight.encoding().is_some() {
                let row_bytes = weight.columns.next_multiple_of(PACK) * program.dtype().size();
                let groups = fitting("a slice of a weight", COLUMN_GROUP * row_bytes)?.min(MAX_GROUPS);
                Split {
                    rows: weight.rows.next_multiple_of(COLUMN_GROUP),
                    row_bytes,
                    part_rows: groups * COLUMN_GROUP,
                }
            } else {
                Split { rows: 1, row_bytes: row_bytes(weight.columns), part_rows: 1 }
            };
            weights.push((stored, split));
        }

        let bands = |kind: Rows, least_width: usize, groups_in_row: usize| -> Result<Split> {
            let buffers = program.buffers().iter().filter(|buffer| buffer.rows == kind);
            let row_bytes = row_bytes(buffers.map(|buffer| buffer.width).fold(least_width, usize::max));
            let part_rows = fitting("one row of activations", row_bytes)?.min(MAX_GROUPS / groups_in_row);
            Ok(Split { rows: limits.rows(kind), row_bytes, part_rows })
        };
        let workspace_width = needs.iter().map(|needs| needs.workspace_width).fold(1, usize::max);
        let tiles_in_row = program.kv_groups().iter().map(most_tiles_in_row).max().unwrap_or(1);
        let token_bands = bands(Rows::Tokens, workspace_width, tiles_in_row)?;
        let output_bands = bands(Rows::Outputs, 1, 1)?;
        let band_workspace = token_bands.part_rows.min(limits.tokens) * row_bytes(workspace_width);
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
            let row_bytes = row_bytes(vocabulary);
            slots = Some(Split {
                rows: limits.sequences,
                row_bytes,
                part_rows: fitting("the logits", row_bytes)?,
            });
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
            workspace_bytes: needs.iter().map(|needs| needs.workspace).fold(band_workspace, usize::max),
            result_bytes,
            mask_bytes,
        })
    }

    pub(crate) fn footprint(&self) -> Footprint {
        let staged = (1 + STEPS_IN_FLIGHT) * (self.feed.total() + self.result_bytes + self.mask_bytes);
        let buffers: Bytes = self.buffers.iter().map(|split| split.bytes()).sum();
        // Counts and logits.
        let slots = self.slots.map_or(Bytes(0), |split| split.bytes() * 2);
        Footprint {
            weights: self.weights.iter().map(|(_, split)| split.bytes()).sum(),
            scratch: buffers + slots + Bytes((staged + self.order_bytes + self.workspace_bytes) as u64),
            block: self.pool.block_bytes(),
        }
    }
}

/// Every form in which an op reads a weight, in the order of declaration.
fn stored_weights(program: &Program, needs: &[Needs]) -> Vec<Stored> {
    let mut stored = Vec::new();
    for (op, needs) in program.ops().iter().zip(needs) {
        stored.extend(op.weights().into_iter().map(|id| Stored { id, gated: needs.gated }));
    }
    stored.sort_by_key(|stored| (stored.id.index(), stored.gated));
    stored.dedup();
    stored
}
