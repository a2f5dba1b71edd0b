//! A matrix in one of the block formats, as files keep it: row by row, so that any rows can be read alone.

use std::ops::Range;

use everyarch_backend_api::Result;
use everyarch_backend_api::blocks::{BlockFormat, BlockRows, Codes, Factors};

use super::grid::Grid;
use super::tensor::{ReadRows, Tensor};

type Decode = dyn Fn(&[u8], BlockRows<'_>) + Send + Sync;

pub(super) struct BlockMatrix {
    pub(super) format: BlockFormat,
    /// Its rows and columns, after the number of matrices if it is a stack of experts.
    pub(super) shape: Vec<usize>,
    /// Bytes, with a row for each row of every matrix.
    pub(super) codes: Tensor,
    pub(super) layout: Layout,
}

pub(super) enum Layout {
    /// Each block has its factors and scales beside its codes.
    Interleaved(Box<Decode>),
    /// Factors and scales are in tensors of their own. With no `scales` they are one, and if they divide, the
    /// format's are their inverses.
    Apart { factors: Option<Tensor>, scales: Option<Grid>, divides: bool },
}

impl BlockMatrix {
    /// A matrix that is all in `tensor`, which has a row of bytes for each of its own. `decode` unpacks whole rows.
    pub(super) fn interleaved(
        format: BlockFormat,
        tensor: Tensor,
        columns: usize,
        decode: impl Fn(&[u8], BlockRows<'_>) + Send + Sync + 'static,
    ) -> Self {
        let shape = vec![tensor.shape[0], columns];
        Self { format, shape, codes: tensor, layout: Layout::Interleaved(Box::new(decode)) }
    }

    pub(super) fn columns(&self) -> usize {
        self.shape[self.shape.len() - 1]
    }

    /// Fills `out` with whole `rows`, and refuses any NaN or infinity among them.
    pub(super) fn decode(
        &self,
        read: &ReadRows<'_>,
        rows: Range<usize>,
        out: &mut BlockRows<'_>,
    ) -> Result<()> {
        let (mut factor_source, mut scale_source) = (&self.codes, &self.codes);
        match &self.layout {
            Layout::Interleaved(decode) => {
                let mut raw = vec![0; rows.len() * self.codes.row_bytes()];
                read(&self.codes, rows.start, &mut raw)?;
                decode(&raw, out.slice(self.format, self.columns(), 0..rows.len()));
            }
            Layout::Apart { factors, scales, divides } => {
                self.codes.read_codes(
                    read,
                    rows.start,
                    (self.format.codes.bits(), self.columns()),
                    out.codes,
                )?;
                if let Some(factors) = factors {
                    factor_source = factors;
                    read(factors, rows.start, out.factors)?;
                }
                out.scales.fill(1.0);
                if let Some(scales) = scales {
                    scale_source = &scales.tensor;
                    scales.scales(read, rows, out.scales)?;
                }
                if *divides {
                    out.scales.iter_mut().for_each(|scale| *scale = scale.recip());
                }
            }
        }
        // A NaN has all bits set but for any sign.
        let has_nan =
            |bytes: &[u8], sign: u8| bytes.iter().fold(0, |top, byte| top.max(byte | sign)) == u8::MAX;
        if self.format.codes == Codes::E4m3 && has_nan(out.codes, 0x80) {
            return Err(self.codes.damaged("has a weight of NaN"));
        }
        let sign = match self.format.factors {
            Some(Factors::E4m3) => Some(0x80),
            Some(Factors::E8m0) => Some(0),
            _ => None,
        };
        if sign.is_some_and(|sign| has_nan(out.factors, sign)) {
            return Err(factor_source.damaged("has a scale of NaN"));
        }
        scale_source.require_finite_scales(out.scales)?;
        scale_source.require_finite_scales(out.minimum_scales)
    }
}
