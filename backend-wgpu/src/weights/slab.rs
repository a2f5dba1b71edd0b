//! The layout of a packed matrix, which `shaders/weights/packed.wgsl` reads. One serves every encoding.
//!
//! A slab is four rows, interleaved so that each load brings all four. It has three sections, each of whole vectors
//! of 16 bytes:
//!
//! | section | order | an item |
//! |---|---|---|
//! | codes | word, chunk of 32 columns, row | a word; a chunk has one for each bit of a code |
//! | scales | block, scale or minimum scale, row | a float of 16 or 32 bits |
//! | bytes | group, factor or minimum factor, row | a byte; for integers, each group's zero |
//!
//! Eight codes make a little-endian run of bits. The run of a chunk's `n`th eight is in byte `n` of its words, so
//! one shift and mask picks out four codes.

use everyarch_backend_api::blocks::{BlockFormat, Codes, Factors};
use everyarch_backend_api::{DType, Encoding, GROUP_ALIGNMENT, Packing, Weight, w8a8};

use crate::kernel::{Kernel, PACK, shader};
use crate::memory_plan::COLUMN_GROUP;

/// Columns in a chunk.
const CHUNK: usize = GROUP_ALIGNMENT;
/// Bytes in a vector.
const VECTOR: usize = 16;

/// One row, as a reader gives it. The second of each pair is for minima.
pub(super) struct Row<'a> {
    pub(super) codes: &'a [u8],
    pub(super) scales: [&'a [f32]; 2],
    pub(super) bytes: [&'a [u8]; 2],
}

#[derive(Clone, Copy)]
pub(crate) struct Slab {
    /// Integers and W8A8 are described as blocks too, though not as valid ones.
    pub(super) format: BlockFormat,
    /// Whether each block has a zero, in place of the centre of its codes.
    has_zeros: bool,
    scale: DType,
    pub(super) columns: usize,
}

impl Slab {
    /// `None` unless `weight` is a packed matrix.
    pub(super) fn of(weight: Weight, dtype: DType) -> Option<Self> {
        let (encoding, columns) = (weight.encoding()?, weight.columns);
        let centred = |bits, block| BlockFormat { codes: Codes::Centred(bits), factors: None, block };
        let (format, scale, columns) = match encoding {
            Encoding::Dense => return None,
            Encoding::Integer(Packing { bits, group }) => (centred(bits, group), dtype, columns),
            Encoding::Blocks(format) if format.has_f16_scales() => (format, DType::F16, columns),
            Encoding::Blocks(format) => (format, DType::F32, columns),
            Encoding::W8A8 => (centred(8, BlockFormat::WHOLE_ROW), DType::F32, w8a8::padded(columns)),
        };
        Some(Self { format, has_zeros: matches!(encoding, Encoding::Integer(_)), scale, columns })
    }

    fn chunks(self) -> usize {
        self.columns.div_ceil(CHUNK)
    }

    /// A row's scales and its minimum scales.
    pub(super) fn scale_counts(self) -> [usize; 2] {
        self.with_minima(self.format.blocks(self.columns))
    }

    /// A row's factors or zeros, and its minimum factors.
    pub(super) fn byte_counts(self) -> [usize; 2] {
        let Self { format, columns, .. } = self;
        self.with_minima(if self.has_zeros { format.blocks(columns) } else { format.groups(columns) })
    }

    fn with_minima(self, count: usize) -> [usize; 2] {
        [count, if self.format.has_minima() { count } else { 0 }]
    }

    /// Where each section ends, in bytes.
    fn ends(self) -> [usize; 3] {
        let section = |[first, second]: [usize; 2], size: usize| {
            ((first + second) * COLUMN_GROUP * size).next_multiple_of(VECTOR)
        };
        let codes = self.format.codes.bits() * self.chunks() * VECTOR;
        let scales = codes + section(self.scale_counts(), self.scale.size());
        [codes, scales, scales + section(self.byte_counts(), 1)]
    }

    pub(super) fn bytes(self) -> usize {
        self.ends()[2]
    }

    /// Makes `row` the `lane`th of `slab`.
    pub(super) fn write(self, row: &Row<'_>, lane: usize, slab: &mut [u8]) {
        let ([first_scale, first_byte, _], bits) = (self.ends(), self.format.codes.bits());
        let plane = self.chunks() * VECTOR;
        for (index, eight) in row.codes.chunks(PACK).enumerate() {
            let run = eight.iter().rfold(0, |run, &code| run << bits | u64::from(code));
            let first = index / 4 * VECTOR + lane * 4 + index % 4;
            for (word, &byte) in run.to_le_bytes()[..bits].iter().enumerate() {
                slab[first + word * plane] = byte;
            }
        }
        let (copies, size) = (1 + usize::from(self.format.has_minima()), self.scale.size());
        for copy in 0..copies {
            let place = |index: usize| (index * copies + copy) * COLUMN_GROUP + lane;
            for (index, &scale) in row.scales[copy].iter().enumerate() {
                self.scale.encode(&[scale], &mut slab[first_scale + place(index) * size..][..size]);
            }
            for (index, &byte) in row.bytes[copy].iter().enumerate() {
                slab[first_byte + place(index)] = byte;
            }
        }
    }

    /// `Slab` in `include/weights.wgsl`. The block is an argument, so that every size of it shares a pipeline.
    pub(super) fn args(self) -> [usize; 3] {
        let [_, first_byte, size] = self.ends().map(|bytes| bytes / VECTOR);
        [self.chunks().min(self.format.block / CHUNK), first_byte, size]
    }

    /// Gives `kernel` the routine that unpacks this format.
    pub(super) fn reader(self, kernel: Kernel) -> Kernel {
        let BlockFormat { codes, factors, .. } = self.format;
        let has_levels = matches!(codes, Codes::NonLinear | Codes::E2m1);
        let level = |code| format!("{:?},", if has_levels { codes.value(code) } else { 0.0 });
        kernel
            .include(&format!("const LEVELS = array<f32, 16>({});\n", (0..16).map(level).collect::<String>()))
            .constant("BITS", codes.bits())
            .flag("HAS_LEVELS", has_levels)
            .flag("CODES_ARE_E4M3", codes == Codes::E4m3)
            .flag("HAS_MINIMA", self.format.has_minima())
            .flag("HAS_ZEROS", self.has_zeros)
            .constant("CHUNK_GROUPS", self.format.groups(CHUNK))
            .flag("FACTORS_ARE_E4M3", factors == Some(Factors::E4m3))
            .flag("FACTORS_ARE_E8M0", factors == Some(Factors::E8m0))
            .constant("SCALE_WORDS", COLUMN_GROUP * self.scale.size() / size_of::<u32>())
            .flag("SCALES_ARE_F16", self.scale == DType::F16)
            .include(shader!("weights/packed"))
    }
}
