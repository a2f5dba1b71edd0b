//! The rows of a layer of experts. `weights_read` is of the routed experts, against the bytes of the chosen ones.

use anyhow::{Result, ensure};
use everyarch_backend_api::{DType, Encoding, Packing, Probe, Settings, Weights};

use super::{Auditor, Blank, Finding, Payload};
use crate::moe::Moe;
use crate::rig;

const fn packed(bits: usize) -> Encoding {
    Encoding::Integer(Packing { bits, group: 128 })
}

/// Only 16 of its 256 experts are there, which changes nothing that one token reads.
const QWEN: Moe =
    Moe { chosen: 8, count: 16, width: 512, hidden: 2048, routed: Encoding::Dense, shared: Encoding::Dense };

/// One rank's share.
pub(super) const SHAPES: [(&str, Moe); 3] = [
    ("qwen3.6-35b-experts", QWEN),
    ("qwen3.6-35b-experts-int8-tp2", Moe { width: 256, routed: packed(8), shared: packed(8), ..QWEN }),
    ("qwen3.6-35b-experts-int4-tp2", Moe { width: 256, routed: packed(4), ..QWEN }),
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
            let (stack, share) = (program.weight(id), moe.chosen as f64 / moe.count as f64);
            let bits = if let Encoding::Integer(packing) = moe.routed { packing.bits } else { 16 };
            let elements = share * (stack.rows * stack.columns * bits / 8) as f64;
            let all = share * stack.stored_bytes(DType::F16) as f64;
            findings.push(self.judge(launch, 1, Payload { elements, all }));
        }
        let worst = findings[0].worse(findings[1]);
        let row = format!(
            "{}\t{name}\t{:.3}\t-\t-\t{:.1}%\t{:.0}%\t{:.1}\t{:.1}",
            self.card.key,
            worst.read,
            100.0 * worst.sector_use,
            100.0 * worst.wide,
            worst.blocks_per_multiprocessor,
            worst.cover,
        );
        Ok((row, findings.iter().all(Finding::passes)))
    }
}
