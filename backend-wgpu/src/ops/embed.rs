//! Looks tokens up, in one launch for each buffer of the table.

use everyarch_backend_api::Result;
use everyarch_backend_api::ops::Embed;

use super::{Lower, Lowering};
use crate::feed::Section;
use crate::kernel::{PACK, kernel};
use crate::launch::float;

impl Lower for Embed {
    fn lower(&self, to: &mut Lowering<'_>) -> Result<()> {
        let (storage, format) = (to.storage, to.format(self.table));
        let (kernel, packs) = (format.reader(kernel!("embed")), to.stride(self.out) / PACK);
        for (band, [out]) in to.bands([self.out]) {
            for part in to.parts(self.table, false) {
                let buffers = [to.fed(Section::Rows), &part.buffer, &storage.last_tokens, out];
                let shape = [band.rows.start, packs, part.rows.start, part.rows.len(), to.width(self.out)];
                let args = [&shape[..], &[float(self.scale)], &format.args()].concat();
                to.launch_rows(&kernel, &buffers, &args, &band, 1)?;
            }
        }
        Ok(())
    }
}
