//! The size and the split of everything that a runner allocates, worked out before any of it is.

use everyarch_backend_api::{
    BLOCK_TOKENS, Bytes, Error, ErrorKind, Footprint, Limits, Op, Program, Result, Rows, STEPS_IN_FLIGHT,
    WeightId,
};

use crate::feed::Capacities;
use crate::gpu::Gpu;
use crate::sampler::Answer;
use crate::shaders::{CacheShape, PACK};
use crate::tensor::Split;
use crate::{refusals, tiles};

/// The most workgroups in one dimension of a launch.
pub(crate) const MAX_GROUPS: usize = 65_535;
/// The rows of a weight that `Linear` takes at once. Every part has a multiple of it.
pub(crate) const COLUMN_GROUP: usize = 4;

/// A weight as it is stored. One that serves both a gated `Linear` and another op is stored twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Stored {
    pub(crate) id: WeightId,
    /// Gate and up rows alternate, so that one thread has both whatever the split.
    pub(crate) gated: bool,
}

impl Stored {
    pub(crate) fn as_given(id: WeightId) -> Self {
        Self { id, gated: false }
    }
}

pub(crate) struct Layout {
    pub(crate) weights: Vec<(Stored, Split)>,
    /// Buffers with the same kind of row are split at the same rows, into bands, and an op is launched
    /// once for each band.
    pub(crate) buffers: Vec<Split>,
    /// One layer of each group, with a row for each block.
    pub(crate) caches: Vec<Split>,
    /// A word for each token in each slot, if the program samples.
    pub(crate) slots: Option<Split>,
    pub(crate) feed: Capacities,
    pub(crate) partial_bytes: usize,
    pub(crate) answer_bytes: usize,
    pub(crate) mask_bytes: usize,
}

/// Bytes in a padded row of f32.
pub(crate) fn row_bytes(width: usize) -> usize {
    width.next_multiple_of(PACK) * size_of::<f32>()
}

fn too_large(what: &str, bytes: usize, limit: usize) -> Error {
    let (bytes, limit) = (Bytes(bytes as u64), Bytes(limit as u64));
    Error::new(
        ErrorKind::Unsupported,
        format!("{what} needs {bytes}, but this Vulkan device binds at most {limit}"),
    )
}

impl Layout {
    /// No part of a tensor gets more than `part_limit` bytes.
    pub(crate) fn new(gpu: &Gpu, part_limit: usize, program: &Program, limits: &Limits) -> Result<Self> {
        refusals::check(program)?;
        let fitting = |what: &str, bytes: usize| match part_limit / bytes {
            0 => Err(too_large(what, bytes, part_limit).help("use --device cpu")),
            rows => Ok(rows),
        };

        let mut weights = Vec::new();
        for stored in stored_weights(program) {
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

        let bands = |kind: Rows, rows: usize, groups_in_row: usize| -> Result<Split> {
            let widths =
                program.buffers().iter().filter(|buffer| buffer.rows == kind).map(|buffer| buffer.width);
            let row_bytes = row_bytes(widths.max().unwrap_or(1));
            let part_rows = fitting("one row of activations", row_bytes)?.min(MAX_GROUPS / groups_in_row);
            Ok(Split { rows, row_bytes, part_rows })
        };
        let tiles_in_row = program.kv_groups().iter().map(tiles::most_in_row).max().unwrap_or(1);
        let token_bands = bands(Rows::Tokens, limits.tokens, tiles_in_row)?;
        let output_bands = bands(Rows::Outputs, limits.outputs, 1)?;
        let buffers = program.buffers().iter().map(|buffer| Split {
            row_bytes: row_bytes(buffer.width),
            ..if buffer.rows == Rows::Tokens { token_bands } else { output_bands }
        });

        let mut caches = Vec::new();
        for group in program.kv_groups() {
            let head = group.key_size.next_multiple_of(PACK) * program.dtype().size();
            let row_bytes = 2 * BLOCK_TOKENS * group.kv_heads * head;
            caches.push(Split {
                rows: limits.blocks,
                row_bytes,
                part_rows: fitting("one KV block", row_bytes)?,
            });
        }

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
        let answer_bytes = limits.outputs * size_of::<Answer>();
        let mask_bytes = limits.sequences * program.vocabulary().unwrap_or(1).div_ceil(32) * size_of::<u32>();
        let largest = feed.total().max(answer_bytes).max(mask_bytes);
        if largest > gpu.binding_limit {
            let error = too_large("the description of a step", largest, gpu.binding_limit);
            return Err(error.help("lower --max-num-seqs or --max-model-len"));
        }
        let partial_bytes = program.kv_groups().iter().map(|group| tiles::partial_bytes(group, limits)).max();
        Ok(Self {
            weights,
            buffers: buffers.collect(),
            caches,
            slots,
            feed,
            partial_bytes: partial_bytes.unwrap_or(size_of::<f32>()),
            answer_bytes,
            mask_bytes,
        })
    }

    /// Attention binds all of a layer's parts at once. This is apart from [`Self::new`] because callers
    /// may ask for a footprint at more blocks than they will take.
    pub(crate) fn check_cache_parts(&self, gpu: &Gpu) -> Result<()> {
        let most =
            gpu.device.limits().max_storage_buffers_per_shader_stage as usize - CacheShape::OTHER_BINDINGS;
        let Some(cache) = self.caches.iter().find(|cache| cache.parts().len() > most) else { return Ok(()) };
        let error = too_large(
            "one layer's KV cache",
            cache.rows * cache.row_bytes,
            most * cache.part_rows * cache.row_bytes,
        );
        Err(error.help(format!("pass --max-total-tokens {}", most * cache.part_rows * BLOCK_TOKENS)))
    }

    pub(crate) fn footprint(&self, program: &Program) -> Footprint {
        let staged = (1 + STEPS_IN_FLIGHT) * (self.feed.total() + self.answer_bytes + self.mask_bytes);
        let buffers: Bytes = self.buffers.iter().map(|split| split.bytes()).sum();
        // Counts, and adjusted logits.
        let slots = self.slots.map_or(Bytes(0), |split| split.bytes() * 2);
        let layers = program.kv_groups().iter().zip(&self.caches);
        Footprint {
            weights: self.weights.iter().map(|(_, split)| split.bytes()).sum(),
            scratch: buffers + slots + Bytes((staged + self.partial_bytes) as u64),
            block: layers.map(|(group, cache)| Bytes(cache.row_bytes as u64) * group.layers).sum(),
        }
    }
}

/// Every form in which an op reads a weight, in the order of declaration.
fn stored_weights(program: &Program) -> Vec<Stored> {
    let mut stored = Vec::new();
    for op in program.ops() {
        let gated = |id| matches!(op, Op::Linear(op) if op.epilogue.gated && op.weight == id);
        stored.extend(op.weights().into_iter().map(|id| Stored { id, gated: gated(id) }));
    }
    stored.sort_by_key(|stored| (stored.id.index(), stored.gated));
    stored.dedup();
    stored
}
