//! Copies the outputs' rows, in one launch for each band that they may be in.

use everyarch_backend_api::Result;
use everyarch_backend_api::ops::GatherRows;

use super::{Lower, Lowering};
use crate::feed::Section;
use crate::kernel::{PACK, kernel};

impl Lower for GatherRows {
    fn lower(&self, to: &mut Lowering<'_>) -> Result<()> {
        for (band, [out]) in to.bands([self.out]) {
            for (from, [input]) in to.bands([self.input]) {
                let buffers = [to.fed(Section::OutputRows), input, out];
                let args = [band.rows.start, to.stride(self.out) / PACK, from.rows.start, from.rows.len()];
                to.launch_rows(&kernel!("gather_rows"), &buffers, &args, &band, 1)?;
            }
        }
        Ok(())
    }
}
