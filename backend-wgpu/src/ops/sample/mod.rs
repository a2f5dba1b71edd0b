//! Draws and scores tokens, in one launch for each buffer of the slots.

use everyarch_backend_api::Result;
use everyarch_backend_api::ops::Sample;

use super::{Lower, Lowering};
use crate::feed::Section;
use crate::kernel::{ROW_THREADS, kernel};
use crate::storage::Storage;

pub(super) mod records;

impl Lower for Sample {
    fn lower(&self, to: &mut Lowering<'_>) -> Result<()> {
        let Storage { slots, last_tokens, results, masks, .. } = to.storage;
        let kernel = kernel!("sample").threads(ROW_THREADS).reductions();
        let [params, biases] = [Section::SampleParams, Section::Biases].map(|section| to.fed(section));
        for (band, [logits]) in to.bands([self.logits]) {
            for (counts, adjusted) in
                slots.iter().flat_map(|slots| slots.counts.parts.iter().zip(&slots.logits.parts))
            {
                let buffers =
                    [params, biases, logits, &counts.buffer, &adjusted.buffer, last_tokens, results, masks];
                let args = [band.rows.start, to.width(self.logits), counts.rows.start, counts.rows.len()];
                to.launch_rows(&kernel, &buffers, &args, &band, 1)?;
            }
        }
        Ok(())
    }
}
