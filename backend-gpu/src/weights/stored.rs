//! How each encoding of a weight lies on the device. Nothing else on the host tells encodings apart, and
//! `linear_weights.h` and `block_weights.h` in `kernels/ops` read them.

use std::ops::Range;

use everyarch_backend_api::blocks::BlockBuffer;
use everyarch_backend_api::{
    Bytes, DType, Encoding, QuantisedRows, Result, Weight, WeightId, WeightKind, Weights, w8a8,
};

use super::blocks::BlockSlab;
use super::packing::{SLAB_ROWS, Slab, affine, groups_per_step, interleave};
use super::w8a8::{W8A8_SLAB_ROWS, W8A8Slab};
use crate::abi::{
    BLOCKS_TAIL_BYTES, LinearArguments, RandomCodesArguments, RandomMatrixArguments, stride_of,
};
use crate::device::{Allocation, Modules, Queue};

/// What decides which of `Linear`'s kernels read a matrix.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct MatrixFormat {
    /// The end of their names.
    pub(crate) suffix: &'static str,
    /// In an element.
    pub(crate) bits: usize,
}

impl MatrixFormat {
    pub(crate) const DENSE: Self = Self { suffix: "", bits: 16 };
    pub(crate) const W8A8: Self = Self { suffix: "_w8a8", bits: 8 };

    /// What tells it from others of as many bits, after a space. The tuning cache's keys have this.
    pub(crate) fn mark(self) -> String {
        if self.suffix.starts_with("_int") { String::new() } else { self.suffix.replace('_', " ") }
    }

    /// The 16-bit elements that a kernel takes a row of the input for.
    pub(crate) fn input_stride(self, columns: usize) -> usize {
        if self == Self::W8A8 { w8a8::padded(columns) / 2 } else { stride_of(columns) }
    }
}

#[derive(Clone, Copy)]
enum Arrangement {
    /// Padded, in f32.
    Vector,
    /// Padded rows in the model's format, which the card's kernels may want interleaved.
    Dense,
    Slabs(Slab),
    Blocks(BlockSlab),
    W8A8(W8A8Slab),
}

/// One weight's form on the device.
#[derive(Clone, Copy)]
pub(crate) struct Stored {
    weight: Weight,
    dtype: DType,
    arrangement: Arrangement,
}

/// Room for rows on their way from a reader to their device form.
#[derive(Default)]
pub(super) struct Unpacked {
    codes: Vec<u8>,
    zeros: Vec<u8>,
    scales: Vec<f32>,
    blocks: BlockBuffer,
    /// The rows in a slab of a 16-bit matrix.
    dense_slab_rows: usize,
}

impl Unpacked {
    pub(super) fn new(modules: &Modules, dtype: DType) -> Result<Self> {
        Ok(Self { dense_slab_rows: modules.get("random_weights", dtype)?.rows(), ..Self::default() })
    }
}

impl Stored {
    pub(crate) fn of(weight: Weight, dtype: DType) -> Self {
        let arrangement = match weight.encoding() {
            None => Arrangement::Vector,
            Some(Encoding::Dense) => Arrangement::Dense,
            Some(Encoding::Integer(packing)) => Arrangement::Slabs(Slab::new(packing, weight.columns)),
            Some(Encoding::Blocks(format)) => Arrangement::Blocks(BlockSlab::new(format, weight.columns)),
            Some(Encoding::W8A8) => Arrangement::W8A8(W8A8Slab::new(weight.columns)),
        };
        Self { weight, dtype, arrangement }
    }

    /// The fewest rows that are stored apart from the rest, and their bytes.
    pub(super) fn band(self) -> (usize, usize) {
        match self.arrangement {
            Arrangement::Vector => (1, stride_of(self.weight.columns) * DType::F32.size()),
            Arrangement::Dense => (SLAB_ROWS, SLAB_ROWS * stride_of(self.weight.columns) * self.dtype.size()),
            Arrangement::Slabs(slab) => (SLAB_ROWS, slab.bytes),
            Arrangement::Blocks(slab) => (SLAB_ROWS, slab.bytes),
            Arrangement::W8A8(slab) => (W8A8_SLAB_ROWS, slab.bytes),
        }
    }

    pub(crate) fn bytes(self) -> usize {
        let (rows, bytes) = self.band();
        self.weight.rows.div_ceil(rows).saturating_mul(bytes).saturating_add(self.tail_bytes())
    }

    /// The zeros after the last band.
    pub(super) fn tail_bytes(self) -> usize {
        if self.is_in_blocks() { BLOCKS_TAIL_BYTES as usize } else { 0 }
    }

    pub(super) fn is_in_blocks(self) -> bool {
        matches!(self.arrangement, Arrangement::Blocks(_))
    }

    /// The kernels' 32-bit addresses count words in a matrix in blocks, and chunks in any other weight.
    pub(crate) fn most_bytes(self) -> Bytes {
        Bytes(if self.is_in_blocks() { 4 << 32 } else { 16 << 32 })
    }

    pub(crate) fn format(self) -> MatrixFormat {
        match self.arrangement {
            Arrangement::Vector | Arrangement::Dense => MatrixFormat::DENSE,
            Arrangement::Slabs(slab) if slab.packing.bits == 4 => MatrixFormat { suffix: "_int4", bits: 4 },
            Arrangement::Slabs(_) => MatrixFormat { suffix: "_int8", bits: 8 },
            Arrangement::Blocks(slab) => slab.kernels,
            Arrangement::W8A8(_) => MatrixFormat::W8A8,
        }
    }

    /// Those of `Linear`'s arguments that describe the weight.
    pub(crate) fn linear_arguments(self) -> LinearArguments {
        let (bytes, code_bytes, groups_per_step) = match self.arrangement {
            Arrangement::Vector | Arrangement::Dense => (0, 0, 0),
            Arrangement::Slabs(slab) => (slab.bytes, slab.code_bytes, groups_per_step(slab.packing.group)),
            Arrangement::Blocks(slab) => return slab.linear_arguments(),
            Arrangement::W8A8(slab) => (slab.bytes, slab.code_bytes, 0),
        };
        LinearArguments {
            slab_chunks: (bytes / 16) as u32,
            code_chunks: (code_bytes / 16) as u32,
            groups_per_step,
            ..Default::default()
        }
    }

    /// Fills `out`, which is whole bands, with some rows. Only a matrix in blocks may be random.
    pub(super) fn read(
        self,
        weights: Weights<'_>,
        (id, rows): (WeightId, Range<usize>),
        Unpacked { codes, zeros, scales, blocks, dense_slab_rows }: &mut Unpacked,
        out: &mut [u8],
    ) -> Result<()> {
        let (count, columns) = (rows.len(), self.weight.columns);
        match (self.arrangement, weights) {
            (Arrangement::Blocks(slab), _) => {
                weights.read_blocks(id, self.weight, rows, blocks.rows(slab.format(), count, columns))?;
                slab.pack(&blocks.rows(slab.format(), count, columns), out);
            }
            (_, Weights::Random) => unreachable!("the device makes these"),
            (Arrangement::Vector | Arrangement::Dense, Weights::Stored(reader)) => {
                let is_matrix = matches!(self.arrangement, Arrangement::Dense);
                let format = if is_matrix { self.dtype } else { DType::F32 };
                let (tight, padded) = (columns * format.size(), stride_of(columns) * format.size());
                reader.read(id, rows, format, &mut out[..count * tight])?;
                if padded != tight {
                    for row in (0..count).rev() {
                        out.copy_within(row * tight..(row + 1) * tight, row * padded);
                        out[row * padded + tight..(row + 1) * padded].fill(0);
                    }
                }
                out[count * padded..].fill(0);
                interleave(out, padded, if is_matrix { *dense_slab_rows } else { 1 }, codes);
            }
            (Arrangement::Slabs(slab), Weights::Stored(reader)) => {
                let groups = count * slab.packing.groups(columns);
                codes.resize(count * columns, 0);
                zeros.resize(groups, 0);
                scales.resize(groups, 0.0);
                reader.read_quantised(id, rows, QuantisedRows { codes, zeros, scales })?;
                slab.pack(&QuantisedRows { codes, zeros, scales }, self.dtype, out);
            }
            (Arrangement::W8A8(slab), Weights::Stored(reader)) => {
                slab.read(reader, (id, rows), *dense_slab_rows, out)?
            }
        }
        Ok(())
    }

    /// Fills `place`, which has [`Self::bytes`], as [`Weights::Random`] says.
    pub(super) fn make_random(
        self,
        queue: &mut Queue,
        modules: &Modules,
        seed: u32,
        place: &Allocation,
    ) -> Result<()> {
        let Self { weight: Weight { kind, rows, columns, .. }, dtype, arrangement } = self;
        let (out, bound) = (place.pointer(), (3.0 / columns as f32).sqrt());
        let random_codes = |queue: &mut Queue, code_bytes: usize, affine| {
            let (slab_rows, slab_bytes) = self.band();
            let (slab_words, code_words) = ((slab_bytes / 4) as u32, (code_bytes / 4) as u32);
            let arguments = RandomCodesArguments { out, slab_words, code_words, seed, affine };
            let grid = [rows.div_ceil(slab_rows), 1, 1];
            // SAFETY: the allocation has this many slabs.
            unsafe { queue.launch(&modules.get("random_codes", dtype)?, grid, &arguments) }
        };
        match (kind, arrangement) {
            (WeightKind::Gain | WeightKind::Bias, _) => {
                let mut values = vec![f32::from(kind == WeightKind::Gain); columns];
                values.resize(stride_of(columns), 0.0);
                place.write(bytemuck::cast_slice(&values))
            }
            (_, Arrangement::Vector | Arrangement::Dense) => {
                let arguments = RandomMatrixArguments { out, width: columns as u32, seed, bound, unused: 0 };
                // SAFETY: the allocation has this many padded rows.
                unsafe { queue.launch(&modules.get("random_weights", dtype)?, [rows, 1, 1], &arguments) }
            }
            (_, Arrangement::Slabs(slab)) => {
                let zero = 1 << (slab.packing.bits - 1);
                random_codes(queue, slab.code_bytes, affine(dtype, bound / f32::from(zero), zero))
            }
            (_, Arrangement::Blocks(_)) => unreachable!("the host makes these"),
            (_, Arrangement::W8A8(slab)) => {
                random_codes(queue, slab.code_bytes, w8a8::random_scale(columns).to_bits())
            }
        }
    }
}
