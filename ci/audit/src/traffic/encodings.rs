//! The rows of the encodings that no workload has. `weights_read` is against [`Weight::stored_bytes`].
//!
//! [`Weight::stored_bytes`]: everyarch_backend_api::Weight::stored_bytes

use anyhow::Result;
use everyarch_backend_api::blocks::BlockFormat;
use everyarch_backend_api::{DType, Encoding};

use super::Auditor;

/// At least one for each of the kernels' layouts.
pub(super) const ENCODINGS: [(&str, Encoding); 7] = [
    ("w8a8", Encoding::W8A8),
    ("fp8", Encoding::Blocks(BlockFormat::fp8(128))),
    ("nvfp4", Encoding::Blocks(BlockFormat::NVFP4)),
    ("mxfp4", Encoding::Blocks(BlockFormat::MXFP4)),
    ("q4_k", Encoding::Blocks(BlockFormat::Q4_K)),
    ("q6_k", Encoding::Blocks(BlockFormat::Q6_K)),
    ("q8_0", Encoding::Blocks(BlockFormat::Q8_0)),
];

impl Auditor {
    /// A row of the table for one token through two of Qwen3-8B's matmuls, and whether it is within the limits: the
    /// one after attention, and one rank's gate and up among two.
    pub(super) fn encoding(&mut self, name: &str, encoding: Encoding) -> Result<(String, bool)> {
        let out = self.product(DType::F16, [4096, 4096], encoding, false, 1)?;
        let gate_up = self.product(DType::F16, [12_288, 4096], encoding, true, 1)?;
        Ok(self.weights_row(name, [out, gate_up]))
    }
}
