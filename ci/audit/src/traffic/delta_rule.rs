//! The delta rule's rows, which have its state in the column of keys and values.

use anyhow::Result;
use everyarch_backend_api::DType;

use super::{Auditor, Finding, MOST_READ, Payload};
use crate::rig::{self, DELTA_HEAD};

/// One rank's key heads and value heads.
pub(super) const SHAPES: [(&str, [usize; 2]); 2] =
    [("qwen3.5-27b-state", [16, 48]), ("qwen3.6-35b-state-tp2", [8, 16])];

/// A whole chunk and a ragged one, which run for their bank conflicts.
const PROMPT: usize = 33;

impl Auditor {
    /// A row of the table for one token through a layer, and whether it is within the limits.
    pub(super) fn delta_rule(&mut self, name: &str, heads: [usize; 2]) -> Result<(String, bool)> {
        let (program, input, _) = rig::delta_rule(DType::F16, heads)?;
        let mut launch = self.run(&program, input, &[(0, PROMPT), (PROMPT, 1)])?;
        let (matrix, code) = (4 * DELTA_HEAD * DELTA_HEAD, &self.code[&launch.kernel]);
        // A head has one block. Those may be fewer than the multiprocessors, so each must ask for all at once.
        let is_one_burst = (code.run_bytes * code.warps_per_block) as usize >= matrix;
        launch.busy_blocks = heads[1] as u32;

        let elements = (heads[1] * matrix) as f64;
        // The convolution keeps three 16-bit inputs of a query, a key and a value.
        let all = elements + (heads[1] * 3 * 2 * 3 * DELTA_HEAD) as f64;
        let is_written_once = (1.0..=MOST_READ).contains(&(launch.bytes_written / all));
        let state = self.judge(launch, 1, Payload { elements, all });
        let row = format!(
            "{}\t{name}\t-\t{:.3}\t-\t{:.1}%\t{:.0}%\t{:.1}\t{:.1}",
            self.card.key,
            state.read,
            100.0 * state.sector_use,
            100.0 * state.wide,
            state.blocks_per_multiprocessor,
            state.cover,
        );
        Ok((
            row,
            is_one_burst && is_written_once && Finding { blocks_per_multiprocessor: 1.0, ..state }.passes(),
        ))
    }
}
