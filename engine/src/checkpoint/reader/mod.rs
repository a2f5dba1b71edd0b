//! Gives a backend a rank's weights straight from the files, a range of rows at a time. What it holds
//! in memory does not grow with the model.

mod blocks;
mod chunks;
mod convert;
mod dense;
mod integers;
mod packed;
mod recoding;
mod rounding;
mod selection;
mod slab;

use std::ops::Range;
use std::sync::Arc;

use everyarch_backend_api::blocks::BlockRows;
use everyarch_backend_api::{
    DType, Encoding, Error, ErrorKind, Program, QuantisedRows, Result, Weight, WeightId, WeightKind,
    WeightReader,
};

use self::blocks::BlockPart;
use self::chunks::Chunks;
use self::dense::DensePart;
use self::integers::IntegerPart;
use self::packed::PackedPart;
use self::selection::Selection;
use super::contents::{Quantised, Rewrite};
use super::inventory::{Found, Stored};
use super::{Picks, Recipe};

/// One rank's weights, each found in the checkpoint with the right shape.
pub(crate) struct StoredWeights {
    dtype: DType,
    chunks: Arc<Chunks>,
    /// By [`WeightId`].
    weights: Vec<Stack>,
}

/// A weight, and the tensors that give its rows.
struct Stack {
    weight: Weight,
    parts: Vec<(Range<usize>, Part)>,
    /// In each part's rows.
    columns: usize,
    /// As in its [`Recipe`].
    offset: f32,
    /// See [`Rewrite::restore`].
    restore: Option<fn(f32) -> f32>,
}

enum Part {
    Dense(DensePart),
    Packed(PackedPart),
    Integers(IntegerPart),
    Blocks(BlockPart),
}

impl StoredWeights {
    /// A reader for each rank, from its program and the recipes of its weights.
    pub(crate) fn of(stored: &Stored, shards: &[(&Program, &[Recipe])]) -> Result<Vec<Self>> {
        let chunks = Arc::new(Chunks::new(shards.len()));
        let reader = |&(program, recipes): &(&Program, &[Recipe])| {
            let stack = |((_, weight), recipe)| Stack::new(stored, weight, recipe, shards.len());
            let weights = program.weights().zip(recipes).map(stack).collect::<Result<_>>()?;
            Ok(Self { dtype: program.dtype(), chunks: chunks.clone(), weights })
        };
        let readers = shards.iter().map(reader).collect::<Result<_>>()?;
        stored.check_unused(shards.iter().flat_map(|shard| shard.1).flat_map(|recipe| &recipe.parts))?;
        Ok(readers)
    }
}

impl Stack {
    fn new(stored: &Stored, weight: Weight, recipe: &Recipe, ranks: usize) -> Result<Self> {
        let (mut parts, mut first, mut restore) = (Vec::new(), 0, None);
        for wanted in &recipe.parts {
            let (found, rewrite) =
                (stored.find(wanted)?, stored.rewrite(wanted).cloned().unwrap_or_default());
            let moved = |picks: &Picks, order: Option<Picks>| {
                order.map_or_else(|| picks.clone(), |order| picks.through(&order))
            };
            let Rewrite { rows, columns, .. } = rewrite;
            let (rows, columns) = (moved(&wanted.rows, rows), moved(&wanted.columns, columns));
            let width = wanted.shape[1];
            restore = rewrite.restore;
            let part = match found {
                Found::Dense(tensor) => Part::Dense(DensePart::new(tensor, rows, columns)?),
                Found::Quantised(Quantised::Packed(matrix), _) => {
                    Part::Packed(PackedPart::new(matrix, rows, columns, ranks))
                }
                Found::Quantised(Quantised::Integers(matrix), spacing) => Part::Integers(IntegerPart {
                    matrix,
                    selection: Selection { rows, spacing, columns, width },
                }),
                Found::Quantised(Quantised::Blocks(matrix), spacing) => {
                    Part::Blocks(BlockPart { matrix, selection: Selection { rows, spacing, columns, width } })
                }
            };
            parts.push((first..first + wanted.rows.len(), part));
            first += wanted.rows.len();
        }
        let columns = recipe.parts.first().map_or(1, |part| part.columns.len());
        Ok(Self { weight, parts, columns, offset: recipe.offset, restore })
    }

    /// Each part that has some of `rows`, the first of its own that is wanted, and where in `rows` they go.
    fn within(&self, rows: Range<usize>) -> impl Iterator<Item = (&Part, usize, Range<usize>)> {
        let first = self.parts.partition_point(|(own, _)| own.end <= rows.start);
        self.parts[first..].iter().take_while(move |(own, _)| own.start < rows.end).filter_map(
            move |(own, part)| {
                let (start, end) = (rows.start.max(own.start), rows.end.min(own.end));
                (start < end).then(|| (part, start - own.start, start - rows.start..end - rows.start))
            },
        )
    }
}

/// Some of the `count` rows of `all`.
fn rows_of<'a>(all: &'a mut QuantisedRows<'_>, count: usize, rows: Range<usize>) -> QuantisedRows<'a> {
    let (columns, groups) = (all.codes.len() / count, all.zeros.len() / count);
    QuantisedRows {
        codes: &mut all.codes[rows.start * columns..rows.end * columns],
        zeros: &mut all.zeros[rows.start * groups..rows.end * groups],
        scales: &mut all.scales[rows.start * groups..rows.end * groups],
    }
}

impl StoredWeights {
    fn read_stack(&self, stack: &Stack, rows: Range<usize>, dtype: DType, out: &mut [u8]) -> Result<()> {
        let row_bytes = stack.columns * dtype.size();
        let rows = match stack.weight.kind {
            // A vector's one row is all the rows of its recipe.
            WeightKind::Gain | WeightKind::Bias => 0..out.len() / row_bytes,
            WeightKind::Matrix(_) => rows,
        };
        stack.within(rows).try_for_each(|(part, first, place)| {
            let out = &mut out[place.start * row_bytes..place.end * row_bytes];
            match part {
                Part::Dense(part) => part.read(&self.chunks, first, dtype, out),
                Part::Packed(part) => part.read(&self.chunks, first, dtype, out),
                Part::Integers(part) => part.read(&self.chunks, first, dtype, out),
                Part::Blocks(part) => part.read(&self.chunks, first, dtype, out),
            }
        })
    }
}

fn other_encoding(weight: WeightId) -> Error {
    Error::new(ErrorKind::Invalid, format!("weight {} is in another encoding", weight.index()))
}

impl WeightReader for StoredWeights {
    fn read(&self, weight: WeightId, rows: Range<usize>, dtype: DType, out: &mut [u8]) -> Result<()> {
        let stack = &self.weights[weight.index()];
        if stack.offset == 0.0 && stack.restore.is_none() {
            return self.read_stack(stack, rows, dtype, out);
        }
        // In f32, as transformers adds it: 16 bits would lose a small gain beside the one.
        let mut values = vec![0f32; out.len() / dtype.size()];
        self.read_stack(stack, rows, DType::F32, bytemuck::cast_slice_mut(&mut values))?;
        let restore = stack.restore.unwrap_or(std::convert::identity);
        values.iter_mut().for_each(|value| *value = restore(*value) + stack.offset);
        dtype.encode(&values, out);
        Ok(())
    }

    fn read_quantised(&self, weight: WeightId, rows: Range<usize>, mut out: QuantisedRows<'_>) -> Result<()> {
        let (stack, count) = (&self.weights[weight.index()], rows.len());
        let Some(Encoding::Integer(packing)) = stack.weight.encoding() else {
            return Err(other_encoding(weight));
        };
        stack.within(rows).try_for_each(|(part, first, place)| {
            let out = rows_of(&mut out, count, place);
            match part {
                Part::Dense(part) => part.round(&self.chunks, first, (packing, self.dtype), out),
                Part::Packed(part) => part.read_codes(&self.chunks, first, packing, out),
                Part::Integers(part) => part.read_codes(&self.chunks, first, (packing, self.dtype), out),
                Part::Blocks(_) => Err(other_encoding(weight)),
            }
        })
    }

    fn read_blocks(&self, weight: WeightId, rows: Range<usize>, mut out: BlockRows<'_>) -> Result<()> {
        let stack = &self.weights[weight.index()];
        let Some(Encoding::Blocks(format)) = stack.weight.encoding() else {
            return Err(other_encoding(weight));
        };
        stack.within(rows).try_for_each(|(part, first, place)| {
            let out = out.slice(format, stack.columns, place);
            match part {
                Part::Blocks(part) => part.read_blocks(&self.chunks, first, (format, self.dtype), out),
                Part::Dense(part) => part.round_to_blocks(&self.chunks, first, (format, self.dtype), out),
                Part::Packed(_) | Part::Integers(_) => Err(other_encoding(weight)),
            }
        })
    }
}
