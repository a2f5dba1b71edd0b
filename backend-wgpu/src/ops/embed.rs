//! Looks tokens up, in one launch for each buffer of the table.

use everyarch_backend_api::Result;
use everyarch_backend_api::ops::Embed;

use super::{Lower, Lowering};
use crate::feed::Section;
use crate::kernel::{PACK, kernel};
use crate::launch::float;

impl Lower for Embed {
    fn lower(&self, to: &mut Lowering<'_>) -> Result<()> {
        let (storage, kernel) = (to.storage, kernel!("embed").format(to.program.dtype()));
        let packs = to.stride(self.out) / PACK;
        for (band, [out]) in to.bands([self.out]) {
            for part in to.parts(self.table, false) {
                let buffers = [to.fed(Section::Rows), &storage.last_tokens, &part.buffer, out];
                let args = [band.rows.start, packs, part.rows.start, part.rows.len(), float(self.scale)];
                to.launch_rows(&kernel, &buffers, &args, &band, 1)?;
            }
        }
        Ok(())
    }
}
