//! Inputs and weights that are the same on every run, and that their format holds exactly.

mod blocks;

use std::ops::Range;

use self::blocks::BlockSource;
use super::tolerance::underflow;
use crate::blocks::{BlockFormat, BlockRows};
use crate::reference::{dequantise, unpack};
use crate::sampling::noise;
use crate::{
    DType, Encoding, Packing, Precision, Program, QuantisedRows, Result, Weight, WeightId, WeightKind,
    WeightReader,
};

/// A stream of random numbers.
pub(super) struct Random {
    key: [u32; 2],
    drawn: u32,
}

impl Random {
    pub(super) fn new(seed: usize, stream: usize) -> Self {
        Self { key: [noise([1, 2], seed as u32), noise([3, 4], stream as u32)], drawn: 0 }
    }

    fn bits(&mut self) -> u32 {
        self.drawn += 1;
        noise(self.key, self.drawn)
    }

    pub(super) fn below(&mut self, bound: usize) -> usize {
        self.bits() as usize % bound
    }

    /// Uniform around zero, with a standard deviation of one.
    pub(super) fn value(&mut self) -> f32 {
        self.bits().cast_signed() as f32 * (3f32.sqrt() / 2_147_483_648.0)
    }

    /// Values with a standard deviation of `scale`, exact in a buffer of this precision.
    pub(super) fn values(&mut self, count: usize, scale: f32, format: Format) -> Vec<f32> {
        (0..count).map(|_| format.exact(self.value() * scale)).collect()
    }

    pub(super) fn permutation(&mut self, count: usize) -> Vec<u32> {
        let mut order: Vec<u32> = (0..count as u32).collect();
        for last in (1..count).rev() {
            order.swap(last, self.below(last + 1));
        }
        order
    }
}

/// The values that every backend can keep in a buffer without loss.
#[derive(Clone, Copy)]
pub(super) struct Format {
    kept_bits: u32,
    least: f32,
}

impl Format {
    pub(super) const FULL: Self = Self { kept_bits: !0, least: 0.0 };

    pub(super) fn new(dtype: DType, precision: Precision) -> Self {
        match (dtype, precision) {
            (DType::F32, _) | (_, Precision::Full) => Self::FULL,
            (DType::F16, _) => Self { kept_bits: !0 << 13, least: underflow(dtype, precision) },
            (DType::BF16, _) => Self { kept_bits: !0 << 16, least: 0.0 },
        }
    }

    /// The next such value towards zero.
    pub(super) fn exact(self, value: f32) -> f32 {
        if value.abs() < self.least { 0.0 } else { f32::from_bits(value.to_bits() & self.kept_bits) }
    }

    /// A positive value near `scale` whose products with whole numbers of `bits` bits are all exact.
    fn exact_scale(self, scale: f32, bits: usize) -> f32 {
        let kept_bits = self.kept_bits << bits | !0 << (f32::MANTISSA_DIGITS - 1);
        Self { kept_bits, ..self }.exact(scale.max(self.least))
    }
}

/// The numbers in a quantised weight. Only weights in blocks have the last three kinds.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Numbers {
    /// No backend has to round an element.
    Exact,
    /// Scales and factors have all their digits.
    Inexact,
    /// So too, and scales are far below f16's normal range, though elements are not.
    Tiny,
    /// Exact, and elements reach tens of thousands.
    Large,
    /// Exact, and half of the e4m3 codes or factors are subnormal.
    Subnormal,
}

impl Numbers {
    pub(super) fn are_exact(self) -> bool {
        !matches!(self, Self::Inexact | Self::Tiny)
    }

    /// The start of a case's detail.
    pub(super) fn prefix(self) -> &'static str {
        match self {
            Self::Exact => "",
            Self::Inexact => "inexact-",
            Self::Tiny => "tiny-",
            Self::Large => "large-",
            Self::Subnormal => "subnormal-",
        }
    }
}

/// A program's weights, made a row at a time so that real shapes need no memory on the host.
/// Products keep their input's size, and no gain is one and no bias zero.
pub(super) struct Synthetic {
    dtype: DType,
    format: Format,
    weights: Vec<(Weight, f32)>,
    /// Each rank has weights of its own.
    seed: usize,
    numbers: Numbers,
}

impl Synthetic {
    pub(super) fn new(program: &Program) -> Self {
        let weights = program.weights().map(|(_, weight)| (weight, 1.0)).collect();
        let format = Format::new(program.dtype(), Precision::Model);
        let seed = 1000 * (1 + program.rank().index);
        Self { dtype: program.dtype(), format, weights, seed, numbers: Numbers::Exact }
    }

    pub(super) fn with(self, numbers: Numbers) -> Self {
        Self { numbers, ..self }
    }

    /// Multiplies a matrix by `factor`.
    pub(super) fn scale(&mut self, id: WeightId, factor: f32) {
        self.weights[id.index()].1 = factor;
    }

    pub(super) fn row(&self, id: WeightId, row: usize) -> Vec<f32> {
        let (Weight { kind, columns, .. }, factor) = self.weights[id.index()];
        let mut random = Random::new(self.seed + id.index(), row);
        match kind {
            WeightKind::Matrix(Encoding::Dense | Encoding::W8A8) => {
                random.values(columns, factor / (columns as f32).sqrt(), self.format)
            }
            WeightKind::Matrix(Encoding::Integer(packing)) => dequantise(packing, 1, columns, |out| {
                self.fill_row(id, row, packing, out);
            }),
            WeightKind::Matrix(Encoding::Blocks(format)) => unpack(format, 1, columns, |out| {
                self.fill_blocks(id, row..row + 1, format, out);
            }),
            WeightKind::Gain => (0..columns).map(|_| 1.0 + 0.3 * random.value()).collect(),
            WeightKind::Bias => random.values(columns, 0.5, Format::FULL),
        }
    }

    fn fill_blocks(&self, id: WeightId, rows: Range<usize>, format: BlockFormat, mut out: BlockRows<'_>) {
        let (Weight { columns, .. }, factor) = self.weights[id.index()];
        let size = if self.numbers == Numbers::Large { 1000.0 } else { factor / (columns as f32).sqrt() };
        let source = BlockSource::new(format, columns, self.dtype, self.numbers, size);
        for (index, row) in rows.enumerate() {
            let mut random = Random::new(self.seed + id.index(), row);
            source.fill(&mut random, &mut out.slice(format, columns, index..index + 1));
        }
    }

    /// Codes and zeros take every value. Scales differ fivefold, and a few are negative or zero.
    fn fill_row(&self, id: WeightId, row: usize, Packing { bits, .. }: Packing, out: QuantisedRows<'_>) {
        let (Weight { columns, .. }, factor) = self.weights[id.index()];
        let mut random = Random::new(self.seed + id.index(), row);
        for code in out.codes.iter_mut().chain(out.zeros) {
            *code = random.below(1 << bits) as u8;
        }
        // The difference of two uniform codes has a deviation of their range over the root of six.
        let usual = factor * (6.0 / columns as f32).sqrt() / (1 << bits) as f32;
        for scale in out.scales {
            let size = usual * (1.0 + 0.4 * random.value());
            let size = if self.numbers.are_exact() { self.format.exact_scale(size, bits) } else { size };
            *scale = match random.below(32) {
                0 => 0.0,
                1 | 2 => -size,
                _ => size,
            };
        }
    }
}

impl WeightReader for Synthetic {
    fn read(&self, weight: WeightId, rows: Range<usize>, dtype: DType, out: &mut [u8]) -> Result<()> {
        let row_bytes = self.weights[weight.index()].0.columns * dtype.size();
        assert_eq!(out.len(), rows.len() * row_bytes, "the backend gave a buffer of the wrong size");
        for (row, out) in rows.zip(out.chunks_exact_mut(row_bytes)) {
            dtype.encode(&self.row(weight, row), out);
        }
        Ok(())
    }

    fn read_quantised(&self, weight: WeightId, rows: Range<usize>, out: QuantisedRows<'_>) -> Result<()> {
        let Weight { kind: WeightKind::Matrix(Encoding::Integer(packing)), columns, .. } =
            self.weights[weight.index()].0
        else {
            panic!("the backend asked for the codes of a weight that has none");
        };
        let groups = packing.groups(columns);
        let sizes = [out.codes.len(), out.zeros.len(), out.scales.len()];
        let wanted = [columns, groups, groups].map(|count| rows.len() * count);
        assert_eq!(sizes, wanted, "the backend gave buffers of the wrong sizes");
        let affines = out.zeros.chunks_mut(groups).zip(out.scales.chunks_mut(groups));
        for ((row, codes), (zeros, scales)) in rows.zip(out.codes.chunks_mut(columns)).zip(affines) {
            self.fill_row(weight, row, packing, QuantisedRows { codes, zeros, scales });
        }
        Ok(())
    }

    fn read_blocks(&self, weight: WeightId, rows: Range<usize>, out: BlockRows<'_>) -> Result<()> {
        let Weight { kind: WeightKind::Matrix(Encoding::Blocks(format)), columns, .. } =
            self.weights[weight.index()].0
        else {
            panic!("the backend asked for the blocks of a weight that has none");
        };
        let (groups, blocks) = (format.groups(columns), format.blocks(columns));
        let minima = usize::from(format.has_minima());
        let sizes = [
            out.codes.len(),
            out.factors.len(),
            out.scales.len(),
            out.minimum_factors.len(),
            out.minimum_scales.len(),
        ];
        let wanted =
            [columns, groups, blocks, minima * groups, minima * blocks].map(|count| rows.len() * count);
        assert_eq!(sizes, wanted, "the backend gave buffers of the wrong sizes");
        self.fill_blocks(weight, rows, format, out);
        Ok(())
    }
}
