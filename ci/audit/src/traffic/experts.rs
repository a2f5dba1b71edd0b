//! The rows of a layer of experts. `weights_read` is of the routed experts, against the bytes of the chosen ones.

use anyhow::{Result, ensure};
use everyarch_backend_api::blocks::BlockFormat;
use everyarch_backend_api::{DType, Encoding, Packing, Probe, Settings, Weights};

use super::{Auditor, Blank, Payload};
use crate::moe::Moe;
use crate::rig;

const fn packed(bits: usize) -> Encoding {
    Encoding::Integer(Packing { bits, group: 128 })
}

/// Only 16 of its 256 experts are there, which changes nothing that one token reads.
const QWEN: Moe =
    Moe { chosen: 8, count: 16, width: 512, hidden: 2048, routed: Encoding::Dense, shared: Encoding::Dense };

const fn in_blocks(format: BlockFormat) -> Moe {
    Moe { routed: Encoding::Blocks(format), shared: Encoding::Blocks(format), ..QWEN }
}

/// One rank's share.
pub(super) const SHAPES: [(&str, Moe); 8] = [
    ("qwen3.6-35b-experts", QWEN),
    ("qwen3.6-35b-experts-int8-tp2", Moe { width: 256, routed: packed(8), shared: packed(8), ..QWEN }),
    ("qwen3.6-35b-experts-int4-tp2", Moe { width: 256, routed: packed(4), ..QWEN }),
    ("qwen3.6-35b-experts-fp8", in_blocks(BlockFormat::fp8(128))),
    ("qwen3.6-35b-experts-nvfp4", in_blocks(BlockFormat::NVFP4)),
    ("qwen3.6-35b-experts-q4_k", in_blocks(BlockFormat::Q4_K)),
    ("qwen3.6-35b-experts-q6_k", in_blocks(BlockFormat::Q6_K)),
    ("qwen3.6-35b-experts-q8_0", in_blocks(BlockFormat::Q8_0)),
];

impl Auditor {
    /// A row of the table for one token through both matmuls, and whether it is within the limits.
    pub(super) fn experts(&mut self, name: &str, moe: Moe) -> Result<(String, bool)> {
        let ((program, op), limits) = (moe.program(DType::F16)?, rig::limits(1, 1, 1));
        let mut runner =
            self.backend.prepare(&program, Weights::Stored(&Blank), &limits, Settings::default())?;
        // The self-test has run every other kernel of the op.
        self.take_launches()?;
        Probe(&mut runner).write(op.input, &vec![1.0; moe.hidden])?;
        Probe(&mut runner).write(op.scores, &moe.scores(0))?;
        rig::step(&mut runner, &limits, 0, 1)?;
        let launches = self.take_launches()?;
        ensure!(launches.len() == 2, "{name} took {} launches", launches.len());

        let mut findings = vec![];
        for (launch, id) in launches.into_iter().zip([op.mixture.routed.gate_up, op.mixture.routed.down]) {
            let payload = Payload::of(program.weight(id), DType::F16, moe.chosen as f64 / moe.count as f64);
            findings.push(self.judge(launch, 1, payload));
        }
        Ok(self.weights_row(name, [findings[0], findings[1]]))
    }
}
