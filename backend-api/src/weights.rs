//! How weights reach a backend: described in the program, then pulled a range of rows at a time.

use std::ops::Range;

use crate::blocks::{BlockFormat, BlockRows};
use crate::{DType, Error, ErrorKind, Result};

/// An index into [`Program::weights`](crate::Program::weights).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct WeightId(pub(crate) usize);

impl WeightId {
    /// The position in the program's list, which is the order of declaration.
    pub fn index(self) -> usize {
        self.0
    }
}

/// What a weight is for, which decides its format and its random form.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WeightKind {
    /// One row per output.
    Matrix(Encoding),
    /// A norm's gains, or other factors: one row, kept in f32.
    Gain,
    /// A product's bias, or other terms: one row, kept in f32.
    Bias,
}

/// How a matrix's elements are kept, whatever file they came from. The engine's readers map each file format
/// to one of these, and each backend unpacks each in one place.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Encoding {
    /// In the program's [`DType`].
    Dense,
    /// As integers, in groups with a scale and a zero.
    Integer(Packing),
    /// As small floats or integers, in blocks with one or two levels of scales.
    Blocks(BlockFormat),
    /// As signed bytes with a scale for each row, to which a product [rounds](crate::w8a8) its input too. Only
    /// `Linear` reads them. A backend [reads](WeightReader::read) the values, and rounds them as it loads.
    W8A8,
}

impl Encoding {
    /// Its name in labels and logs, such as `int4`, `fp8` or `q4_k`, unless it is dense.
    pub fn name(self) -> Option<String> {
        match self {
            Self::Dense => None,
            Self::Integer(packing) => Some(format!("int{}", packing.bits)),
            Self::Blocks(format) => Some(format.name()),
            Self::W8A8 => Some("w8a8".into()),
        }
    }

    pub(crate) fn is_valid(self) -> bool {
        match self {
            Self::Dense | Self::W8A8 => true,
            Self::Blocks(format) => format.is_valid(),
            Self::Integer(Packing { bits, group }) => {
                matches!(bits, 4 | 8) && group > 0 && group.is_multiple_of(GROUP_ALIGNMENT)
            }
        }
    }
}

/// A group of a quantised row is a multiple of this many columns.
pub const GROUP_ALIGNMENT: usize = 32;

/// The form of a matrix of [integers](Encoding::Integer).
///
/// An element is `(code - zero) * scale`, with the zero and the scale of its row and group. A backend
/// may round the scale, and then the product, to the program's [`DType`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Packing {
    /// Bits in a code and in a zero: 4 or 8. Both are unsigned.
    pub bits: usize,
    /// Adjacent columns that share a scale: a multiple of [`GROUP_ALIGNMENT`]. The last group of a row
    /// may be short.
    pub group: usize,
}

impl Packing {
    /// Groups in a row.
    pub fn groups(self, columns: usize) -> usize {
        columns.div_ceil(self.group)
    }
}

/// Some rows of a quantised matrix, unpacked and row-major.
#[derive(Debug)]
pub struct QuantisedRows<'a> {
    /// One for each column.
    pub codes: &'a mut [u8],
    /// One for each group.
    pub zeros: &'a mut [u8],
    /// One for each group, finite.
    pub scales: &'a mut [f32],
}

/// A weight's shape.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Weight {
    /// What it is for.
    pub kind: WeightKind,
    /// Outputs of a matrix; 1 for a vector.
    pub rows: usize,
    /// Inputs of a matrix; the length of a vector.
    pub columns: usize,
    /// The rows are those of this many equal matrices, one after another: one for each expert, or else 1.
    pub matrices: usize,
}

impl Weight {
    /// How it is kept, if it is a matrix.
    pub fn encoding(self) -> Option<Encoding> {
        match self.kind {
            WeightKind::Matrix(encoding) => Some(encoding),
            WeightKind::Gain | WeightKind::Bias => None,
        }
    }

    /// Its size in a program of this format, with no padding.
    pub fn stored_bytes(self, dtype: DType) -> usize {
        let count = self.rows * self.columns;
        match self.encoding().unwrap_or(Encoding::Dense) {
            Encoding::Dense => count * dtype.size(),
            Encoding::Integer(packing) => {
                let groups = self.rows * packing.groups(self.columns);
                ((count + groups) * packing.bits).div_ceil(8) + groups * dtype.size()
            }
            Encoding::Blocks(format) => (self.rows * format.row_bits(self.columns)).div_ceil(8),
            Encoding::W8A8 => count + self.rows * DType::F32.size(),
        }
    }
}

/// Supplies the values of a program's weights. Backends may call it from several threads.
pub trait WeightReader: Sync {
    /// Fills `out`, which has exactly the right size, with `rows` of `weight`: row-major,
    /// little-endian, converted to `dtype`.
    fn read(&self, weight: WeightId, rows: Range<usize>, dtype: DType, out: &mut [u8]) -> Result<()>;

    /// Fills `out`, whose parts have exactly the right sizes, with `rows` of a
    /// matrix of [integers](Encoding::Integer).
    fn read_quantised(&self, weight: WeightId, rows: Range<usize>, out: QuantisedRows<'_>) -> Result<()> {
        let _ = (rows, out);
        Err(Error::new(ErrorKind::Weights, format!("weight {} has no quantised form", weight.0)))
    }

    /// Fills `out`, whose parts have exactly the right sizes, with `rows` of a matrix in [blocks](Encoding::Blocks).
    fn read_blocks(&self, weight: WeightId, rows: Range<usize>, out: BlockRows<'_>) -> Result<()> {
        let _ = (rows, out);
        Err(not_in_blocks(weight))
    }
}

/// Where a backend gets a program's weights.
#[derive(Clone, Copy)]
pub enum Weights<'a> {
    /// From the host.
    Stored(&'a dyn WeightReader),
    /// Made on the device, the same on every run: gains of one, biases of zero, and matrices
    /// uniform around zero with a standard deviation of `1 / sqrt(columns)`. A quantised matrix has
    /// uniform codes, any zeros at `2^(bits - 1)`, and the one scale that gives about that deviation. One in
    /// blocks comes from [`Self::read_blocks`].
    Random,
}

impl Weights<'_> {
    /// Fills `out`, whose parts have exactly the right sizes, with stored or random `rows` of a matrix in
    /// [blocks](Encoding::Blocks).
    pub fn read_blocks(
        self,
        id: WeightId,
        weight: Weight,
        rows: Range<usize>,
        out: BlockRows<'_>,
    ) -> Result<()> {
        match (self, weight.encoding()) {
            (Self::Stored(reader), _) => reader.read_blocks(id, rows, out),
            (Self::Random, Some(Encoding::Blocks(format))) => {
                out.randomise(format, weight.columns, id, rows.start);
                Ok(())
            }
            (Self::Random, _) => Err(not_in_blocks(id)),
        }
    }
}

fn not_in_blocks(weight: WeightId) -> Error {
    Error::new(ErrorKind::Weights, format!("weight {} has no form in blocks", weight.0))
}
