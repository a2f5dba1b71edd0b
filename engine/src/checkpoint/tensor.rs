//! A named tensor in a file, and the checks of it whose errors name both.

use std::fmt::Display;
use std::ops::Range;
use std::sync::Arc;

use everyarch_backend_api::{DType, Error, ErrorKind, Result};
use safetensors::Dtype;

use super::shards::Shard;
use super::torch;

/// Bytes in one read: enough for full speed from a disk or a network drive.
pub(super) const READ_BYTES: usize = 8 << 20;

/// The fix for tensors that contradict each other or their settings.
pub(super) const DAMAGED: &str =
    "download the model again, and check that its quantisation settings belong to it";

/// Fills a buffer with whole rows of a tensor that has two dimensions, from a given one.
pub(super) type ReadRows<'a> = dyn Fn(&Tensor, usize, &mut [u8]) -> Result<()> + 'a;

/// Wholly inside its file, and little-endian. Two may overlap.
#[derive(Clone, Debug)]
pub(super) struct Tensor {
    pub(super) name: String,
    pub(super) shard: Arc<Shard>,
    pub(super) offset: u64,
    pub(super) dtype: Dtype,
    pub(super) shape: Vec<usize>,
    /// In values, unless it is row-major and without gaps.
    pub(super) strides: Option<Vec<usize>>,
}

impl Tensor {
    pub(super) fn error(&self, kind: ErrorKind, what: impl Display) -> Error {
        Error::new(kind, format!("{} in {} {what}", self.name.escape_debug(), self.shard.path.display()))
    }

    pub(super) fn damaged(&self, what: impl Display) -> Error {
        self.error(ErrorKind::Weights, what).help(DAMAGED)
    }

    pub(super) fn require_shape(&self, shape: &[usize]) -> Result<()> {
        if self.shape == shape { Ok(()) } else { Err(self.misshapen(&self.shape, shape)) }
    }

    pub(super) fn misshapen(&self, own: &[usize], wanted: &[usize]) -> Error {
        self.error(ErrorKind::Weights, format!("has the shape {own:?}, but config.json makes it {wanted:?}"))
            .help("use the config.json that belongs to these weights")
    }

    /// The first of `allowed` is the usual one.
    pub(super) fn require_dtype(&self, allowed: &[Dtype]) -> Result<()> {
        let what = format_args!("is {:?}, but must be {:?}", self.dtype, allowed[0]);
        if allowed.contains(&self.dtype) { Ok(()) } else { Err(self.damaged(what)) }
    }

    /// `scales` come from this tensor.
    pub(super) fn require_finite_scales(&self, scales: &[f32]) -> Result<()> {
        let fault = scales.iter().find(|scale| !scale.is_finite());
        fault.map_or(Ok(()), |scale| Err(self.damaged(format_args!("has a scale of {scale}"))))
    }

    /// The same values in two dimensions.
    pub(super) fn with_rows(&self, rows: usize) -> Result<Self> {
        let shape = vec![rows, self.shape.iter().product::<usize>() / rows];
        if self.strides.is_some() && self.shape != shape {
            return Err(self
                .error(ErrorKind::Unsupported, "is not contiguous")
                .help("save it as safetensors"));
        }
        Ok(Self { shape, ..self.clone() })
    }

    /// All of a small tensor of integers.
    pub(super) fn integers(&self) -> Result<Vec<i64>> {
        self.require_dtype(&[Dtype::I32, Dtype::U32, Dtype::I64])?;
        let bytes = self.read_range(0..self.bytes())?;
        Ok(match self.dtype {
            Dtype::I64 => bytes.as_chunks().0.iter().map(|&value| i64::from_le_bytes(value)).collect(),
            _ => bytes.as_chunks().0.iter().map(|&value| i32::from_le_bytes(value).into()).collect(),
        })
    }

    /// Fills `out` with rows from `first`, each of so many `columns` of 4 or 8 `bits`. The low nibble comes first.
    pub(super) fn read_codes(
        &self,
        read: &ReadRows<'_>,
        first: usize,
        (bits, columns): (usize, usize),
        out: &mut [u8],
    ) -> Result<()> {
        let row_bytes = self.row_bytes();
        if (bits, row_bytes) == (8, columns) {
            return read(self, first, out);
        }
        let mut raw = vec![0; out.len() / columns * row_bytes];
        read(self, first, &mut raw)?;
        for (raw, out) in raw.chunks(row_bytes).zip(out.chunks_mut(columns)) {
            if bits == 8 {
                out.copy_from_slice(&raw[..columns]);
                continue;
            }
            let (pairs, odd) = out.as_chunks_mut();
            pairs.iter_mut().zip(raw).for_each(|(pair, byte)| *pair = [byte & 15, byte >> 4]);
            odd.iter_mut().for_each(|last| *last = raw[columns / 2] & 15);
        }
        Ok(())
    }

    /// The format of a tensor that must be of floats.
    pub(super) fn float_type(&self) -> Result<DType> {
        match self.dtype {
            Dtype::F16 => Ok(DType::F16),
            Dtype::BF16 => Ok(DType::BF16),
            Dtype::F32 => Ok(DType::F32),
            other => {
                Err(self.error(ErrorKind::Unsupported, format!("is {other:?}, which is not supported")).help(
                    "use a 16-bit or float32 checkpoint, or a quantised one with its quantisation settings",
                ))
            }
        }
    }

    pub(super) fn bytes(&self) -> usize {
        self.shape.iter().product::<usize>() * self.dtype.bitsize() / 8
    }

    pub(super) fn row_bytes(&self) -> usize {
        self.bytes() / self.shape[0]
    }

    /// Fills `out` with whole values, from the byte `start` in row-major order.
    pub(super) fn read(&self, start: usize, out: &mut [u8]) -> Result<()> {
        match &self.strides {
            Some(strides) => torch::gather(self, strides, start, out),
            None => self.shard.read(self.offset + start as u64, out),
        }
    }

    pub(super) fn read_range(&self, bytes: Range<usize>) -> Result<Vec<u8>> {
        let mut out = vec![0; bytes.len()];
        self.read(bytes.start, &mut out).map(|()| out)
    }

    fn pieces(&self) -> impl Iterator<Item = Result<Vec<u8>>> + '_ {
        let bytes = self.bytes();
        (0..bytes).step_by(READ_BYTES).map(move |start| self.read_range(start..bytes.min(start + READ_BYTES)))
    }

    pub(super) fn is_zero(&self) -> Result<bool> {
        // A float's last byte holds its sign, and -0 is zero too.
        let signed = self.float_type().ok().map(DType::size);
        let mask =
            |index: usize| if signed.is_some_and(|size| index % size == size - 1) { 0x7f } else { 0xff };
        for piece in self.pieces() {
            if piece?.iter().enumerate().any(|(index, byte)| byte & mask(index) != 0) {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Whether both have the same bits.
    pub(super) fn equals(&self, other: &Self) -> Result<bool> {
        if (self.dtype, &self.shape) != (other.dtype, &other.shape) {
            return Ok(false);
        }
        if !(Arc::ptr_eq(&self.shard, &other.shard)
            && self.offset == other.offset
            && self.strides == other.strides)
        {
            for (a, b) in self.pieces().zip(other.pieces()) {
                if a? != b? {
                    return Ok(false);
                }
            }
        }
        Ok(true)
    }
}
