//! The quantisation that a caller may ask for.

use std::fmt;

use everyarch_backend_api::blocks::BlockFormat;
use everyarch_backend_api::{Encoding, Packing};

/// The form of the layers' matrices on the device.
///
/// `Int8`, `Int4`, `W8A8` and `Fp8` also round the embedding and the output head to 8 bits, if they are stored in 16.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Quantization {
    /// Rounds a 16-bit checkpoint to 8 bits as it loads.
    Int8,
    /// Rounds a 16-bit checkpoint to 4 bits as it loads, in the blocks of GGUF's Q4_K.
    Int4,
    /// Rounds any checkpoint to 8 bits as it loads, and activations too, so that matmuls run in integers.
    W8A8,
    /// Insists that the checkpoint is GPTQ, which is found without being asked for.
    Gptq,
    /// Insists that the checkpoint is AWQ, which is found without being asked for.
    Awq,
    /// Insists that a quantised checkpoint is FP8. For a 16-bit one it means [`Int8`](Self::Int8).
    Fp8,
    /// Insists that the checkpoint is from NVIDIA's ModelOpt.
    ModelOpt,
    /// Insists that the checkpoint is MXFP4.
    Mxfp4,
    /// Insists that the checkpoint is in compressed-tensors' formats.
    CompressedTensors,
    /// Insists that the checkpoint is a GGUF file.
    Gguf,
}

impl Quantization {
    /// What a 16-bit checkpoint's layers are rounded to: in W8A8, only its experts.
    pub(crate) fn rounding(self) -> Option<Rounding> {
        match self {
            Self::Int8 | Self::Fp8 | Self::W8A8 => Some(Rounding::Int8),
            Self::Int4 => Some(Rounding::Int4),
            Self::Gptq | Self::Awq | Self::ModelOpt | Self::Mxfp4 | Self::CompressedTensors | Self::Gguf => {
                None
            }
        }
    }

    /// Whether it rounds embedding tables and the output head to 8 bits. The modes that are chosen for accuracy do not.
    pub(crate) fn rounds_tables(self) -> bool {
        matches!(self, Self::Int4 | Self::Fp8)
    }
}

/// What matrices that are stored in 16 bits become as they load.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Rounding {
    Int8,
    Int4,
}

impl Rounding {
    const INT8: Packing = Packing { bits: 8, group: 128 };

    /// A model's last layer is the most sensitive, so its matrices get a fifth bit.
    pub(crate) fn encoding(self, in_last_layer: bool) -> Encoding {
        match self {
            Self::Int8 => Encoding::Integer(Self::INT8),
            Self::Int4 if in_last_layer => Encoding::Blocks(BlockFormat::Q5_K),
            Self::Int4 => Encoding::Blocks(BlockFormat::Q4_K),
        }
    }

    /// A multiple of its groups' columns, at which ranks best cut a matrix.
    pub(crate) fn stride(self) -> usize {
        match self {
            Self::Int8 => Self::INT8.group,
            Self::Int4 => 64,
        }
    }
}

impl fmt::Display for Rounding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Int8 => write!(f, "int8 g{}", Self::INT8.group),
            Self::Int4 => f.write_str("q4_k"),
        }
    }
}

impl fmt::Display for Quantization {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Int8 => "int8",
            Self::Int4 => "int4",
            Self::W8A8 => "w8a8",
            Self::Gptq => "gptq",
            Self::Awq => "awq",
            Self::Fp8 => "fp8",
            Self::ModelOpt => "modelopt",
            Self::Mxfp4 => "mxfp4",
            Self::CompressedTensors => "compressed-tensors",
            Self::Gguf => "gguf",
        })
    }
}
