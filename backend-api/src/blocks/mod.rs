//! Matrices in the block-scaled forms that models are published in: FP8, NVFP4, MXFP4 and GGUF's types.
//!
//! Each is a code for every element, a byte-sized factor for every group of 16 or 32 columns, and a scale for
//! every block of groups. A reader hands over those numbers as the file has them, so nothing is rounded on the way.

pub(crate) mod random;
#[cfg(test)]
mod tests;

use crate::GROUP_ALIGNMENT;

/// The columns in a block of GGUF's K-quants, and so the most that share a scale when factors are integers.
pub const SUPER_BLOCK: usize = 256;

/// Twice the value of each e2m1 code, which makes it a whole number.
pub const E2M1_DOUBLED: [i8; 16] = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12];

/// The value of each code of IQ4_NL and IQ4_XS.
pub const NON_LINEAR: [i8; 16] = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];

/// The value of an 8-bit float with 4 bits of exponent, 3 of mantissa and no infinity. Readers refuse the two NaNs.
pub fn e4m3(code: u8) -> f32 {
    let (exponent, mantissa) = (code >> 3 & 15, code & 7);
    let units = if exponent == 0 { u32::from(mantissa) } else { u32::from(8 + mantissa) << (exponent - 1) };
    units as f32 / if code < 128 { 512.0 } else { -512.0 }
}

/// Two to the power of `code - 127`. Readers refuse 255, which is NaN.
pub fn e8m0(code: u8) -> f32 {
    f32::from_bits(if code == 0 { 1 << 22 } else { u32::from(code) << 23 })
}

/// What an element's code stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Codes {
    /// A code of this many bits, less half their range: Q4_0, Q5_0, Q8_0, Q3_K and Q6_K.
    Centred(usize),
    /// A code of this many bits as it is, in groups that each have a minimum: Q4_1, Q5_1, Q2_K, Q4_K and Q5_K.
    FromMinimum(usize),
    /// An entry of [`NON_LINEAR`].
    NonLinear,
    /// A 4-bit float: half an entry of [`E2M1_DOUBLED`].
    E2m1,
    /// An [8-bit float](e4m3).
    E4m3,
}

impl Codes {
    /// Bits in a code: 2 to 6, or 8.
    pub fn bits(self) -> usize {
        match self {
            Self::Centred(bits) | Self::FromMinimum(bits) => bits,
            Self::NonLinear | Self::E2m1 => 4,
            Self::E4m3 => 8,
        }
    }

    /// What `code` stands for.
    pub fn value(self, code: u8) -> f32 {
        match self {
            Self::Centred(bits) => f32::from(code) - f32::from(1u8 << (bits - 1)),
            Self::FromMinimum(_) => code.into(),
            Self::NonLinear => NON_LINEAR[usize::from(code)].into(),
            Self::E2m1 => f32::from(E2M1_DOUBLED[usize::from(code)]) / 2.0,
            Self::E4m3 => e4m3(code),
        }
    }
}

/// What a group's byte stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Factors {
    /// A signed byte for every 16 columns.
    Integer16,
    /// A signed byte for every 32 columns.
    Integer32,
    /// An [8-bit float](e4m3) for every 16 columns.
    E4m3,
    /// A [power of two](e8m0) for every 32 columns.
    E8m0,
}

impl Factors {
    /// Columns that share one.
    pub fn group(self) -> usize {
        match self {
            Self::Integer16 | Self::E4m3 => 16,
            Self::Integer32 | Self::E8m0 => 32,
        }
    }

    /// What `byte` stands for.
    pub fn value(self, byte: u8) -> f32 {
        match self {
            Self::Integer16 | Self::Integer32 => byte.cast_signed().into(),
            Self::E4m3 => e4m3(byte),
            Self::E8m0 => e8m0(byte),
        }
    }
}

/// The form of a matrix in [blocks](crate::Encoding::Blocks).
///
/// An element is `code * factor * scale - minimum factor * minimum scale`, without the parts that the format
/// lacks. A backend may round `factor * scale`, the minimum and the element, each to the program's
/// [`DType`](crate::DType) or finer. Only an element that is too small for that type may underflow: real scales are far
/// below f16's normal range, and must keep their digits. The last group and block of a row may be short.
///
/// | codes | factors | block | scales |
/// |---|---|---|---|
/// | `E4m3` | none | a multiple of 32 | any finite f32 |
/// | `E2m1` | `E4m3` or `E8m0` | the whole row | any finite f32 |
/// | the others | none | 32 | exact in f16 |
/// | the others | integers | 32, 64, 128 or 256 | exact in f16 |
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct BlockFormat {
    /// One for each element.
    pub codes: Codes,
    /// One for each group, or none.
    pub factors: Option<Factors>,
    /// Adjacent columns that share a scale.
    pub block: usize,
}

impl BlockFormat {
    /// The [`block`](Self::block) of a format with one scale for each row.
    pub const WHOLE_ROW: usize = 1 << 30;

    /// NVFP4. A row's scale is that of the tensor that it came from.
    pub const NVFP4: Self = Self::new(Codes::E2m1, Some(Factors::E4m3), Self::WHOLE_ROW);
    /// MXFP4. Files have no scale, so a reader gives one.
    pub const MXFP4: Self = Self::new(Codes::E2m1, Some(Factors::E8m0), Self::WHOLE_ROW);
    /// GGUF's Q4_0.
    pub const Q4_0: Self = Self::new(Codes::Centred(4), None, 32);
    /// GGUF's Q4_1, whose offset is the minimum scale negated.
    pub const Q4_1: Self = Self::new(Codes::FromMinimum(4), None, 32);
    /// GGUF's Q5_0.
    pub const Q5_0: Self = Self::new(Codes::Centred(5), None, 32);
    /// GGUF's Q5_1, whose offset is the minimum scale negated.
    pub const Q5_1: Self = Self::new(Codes::FromMinimum(5), None, 32);
    /// GGUF's Q8_0.
    pub const Q8_0: Self = Self::new(Codes::Centred(8), None, 32);
    /// GGUF's Q2_K.
    pub const Q2_K: Self = Self::new(Codes::FromMinimum(2), Some(Factors::Integer16), SUPER_BLOCK);
    /// GGUF's Q3_K.
    pub const Q3_K: Self = Self::new(Codes::Centred(3), Some(Factors::Integer16), SUPER_BLOCK);
    /// GGUF's Q4_K.
    pub const Q4_K: Self = Self::new(Codes::FromMinimum(4), Some(Factors::Integer32), SUPER_BLOCK);
    /// GGUF's Q5_K.
    pub const Q5_K: Self = Self::new(Codes::FromMinimum(5), Some(Factors::Integer32), SUPER_BLOCK);
    /// GGUF's Q6_K.
    pub const Q6_K: Self = Self::new(Codes::Centred(6), Some(Factors::Integer16), SUPER_BLOCK);
    /// GGUF's IQ4_NL.
    pub const IQ4_NL: Self = Self::new(Codes::NonLinear, None, 32);
    /// GGUF's IQ4_XS.
    pub const IQ4_XS: Self = Self::new(Codes::NonLinear, Some(Factors::Integer32), SUPER_BLOCK);

    /// The formats above.
    pub const NAMED: [Self; 14] = [
        Self::NVFP4,
        Self::MXFP4,
        Self::Q4_0,
        Self::Q4_1,
        Self::Q5_0,
        Self::Q5_1,
        Self::Q8_0,
        Self::Q2_K,
        Self::Q3_K,
        Self::Q4_K,
        Self::Q5_K,
        Self::Q6_K,
        Self::IQ4_NL,
        Self::IQ4_XS,
    ];

    const fn new(codes: Codes, factors: Option<Factors>, block: usize) -> Self {
        Self { codes, factors, block }
    }

    /// FP8, with a scale for every `block` columns of a row.
    pub const fn fp8(block: usize) -> Self {
        Self::new(Codes::E4m3, None, block)
    }

    pub(crate) fn is_valid(self) -> bool {
        let Self { codes, factors, block } = self;
        let is_known =
            matches!(codes.bits(), 2..=6 | 8) && block > 0 && block.is_multiple_of(GROUP_ALIGNMENT);
        is_known
            && match (codes, factors) {
                (Codes::E4m3, _) => factors.is_none(),
                (Codes::E2m1, _) => self == Self::NVFP4 || self == Self::MXFP4,
                (_, None) => block == GROUP_ALIGNMENT,
                (_, Some(Factors::Integer16 | Factors::Integer32)) => SUPER_BLOCK.is_multiple_of(block),
                (_, Some(Factors::E4m3 | Factors::E8m0)) => false,
            }
    }

    /// Whether every scale and minimum scale is exact in f16.
    pub fn has_f16_scales(self) -> bool {
        !matches!(self.codes, Codes::E2m1 | Codes::E4m3)
    }

    /// Whether a group, or else a block, has a minimum.
    pub fn has_minima(self) -> bool {
        matches!(self.codes, Codes::FromMinimum(_))
    }

    /// Factors in a row.
    pub fn groups(self, columns: usize) -> usize {
        self.factors.map_or(0, |factors| columns.div_ceil(factors.group()))
    }

    /// Scales in a row.
    pub fn blocks(self, columns: usize) -> usize {
        columns.div_ceil(self.block)
    }

    /// The bits of a row, with no padding.
    pub fn row_bits(self, columns: usize) -> usize {
        let scale = if self.has_f16_scales() { 16 } else { 32 };
        let scales = 8 * self.groups(columns) + scale * self.blocks(columns);
        columns * self.codes.bits() + scales * (1 + usize::from(self.has_minima()))
    }

    /// Its name in labels and logs, such as `fp8` or `q4_k`. Formats that differ only in their block, or in a way
    /// that GGUF has no name for, share one.
    pub fn name(self) -> String {
        let bits = self.codes.bits();
        match (self.codes, self.factors) {
            (Codes::E4m3, _) => "fp8".into(),
            (Codes::E2m1, Some(Factors::E8m0)) => "mxfp4".into(),
            (Codes::E2m1, _) => "nvfp4".into(),
            (Codes::NonLinear, None) => "iq4_nl".into(),
            (Codes::NonLinear, Some(_)) => "iq4_xs".into(),
            (_, None) => format!("q{bits}_{}", u8::from(self.has_minima())),
            (_, Some(_)) => format!("q{bits}_k"),
        }
    }
}

/// Some rows of a matrix in blocks, unpacked and row-major. A part that the format lacks is empty.
#[derive(Debug)]
pub struct BlockRows<'a> {
    /// One for each column, in its low bits.
    pub codes: &'a mut [u8],
    /// One for each group.
    pub factors: &'a mut [u8],
    /// One for each block.
    pub scales: &'a mut [f32],
    /// One for each group.
    pub minimum_factors: &'a mut [u8],
    /// One for each block.
    pub minimum_scales: &'a mut [f32],
}

impl BlockRows<'_> {
    /// Some of the rows, which are in `format` and have so many `columns`.
    pub fn slice(
        &mut self,
        format: BlockFormat,
        columns: usize,
        rows: std::ops::Range<usize>,
    ) -> BlockRows<'_> {
        let part = |each: usize| rows.start * each..rows.end * each;
        let (groups, blocks) = (format.groups(columns), format.blocks(columns));
        let minima = usize::from(format.has_minima());
        BlockRows {
            codes: &mut self.codes[part(columns)],
            factors: &mut self.factors[part(groups)],
            scales: &mut self.scales[part(blocks)],
            minimum_factors: &mut self.minimum_factors[part(groups * minima)],
            minimum_scales: &mut self.minimum_scales[part(blocks * minima)],
        }
    }

    /// The elements, row by row.
    pub fn elements(&self, format: BlockFormat, columns: usize) -> impl Iterator<Item = f32> {
        let (groups, blocks) = (format.groups(columns), format.blocks(columns));
        self.codes.iter().enumerate().map(move |(index, &code)| {
            let (row, column) = (index / columns, index % columns);
            let scaled = |factors: &[u8], scales: &[f32]| {
                let factor = |kind: Factors| kind.value(factors[row * groups + column / kind.group()]);
                format.factors.map_or(1.0, factor) * scales[row * blocks + column / format.block]
            };
            let minimum =
                if format.has_minima() { scaled(self.minimum_factors, self.minimum_scales) } else { 0.0 };
            format.codes.value(code) * scaled(self.factors, self.scales) - minimum
        })
    }
}

/// Room for [`BlockRows`].
#[derive(Debug, Default)]
pub struct BlockBuffer {
    bytes: Vec<u8>,
    scales: Vec<f32>,
}

impl BlockBuffer {
    /// Parts of the right sizes for so many `rows`. What they hold is arbitrary.
    pub fn rows(&mut self, format: BlockFormat, rows: usize, columns: usize) -> BlockRows<'_> {
        let (groups, blocks) = (rows * format.groups(columns), rows * format.blocks(columns));
        let copies = 1 + usize::from(format.has_minima());
        self.bytes.resize(rows * columns + copies * groups, 0);
        self.scales.resize(copies * blocks, 0.0);
        let (codes, factors) = self.bytes.split_at_mut(rows * columns);
        let (factors, minimum_factors) = factors.split_at_mut(groups);
        let (scales, minimum_scales) = self.scales.split_at_mut(blocks);
        BlockRows { codes, factors, scales, minimum_factors, minimum_scales }
    }
}
