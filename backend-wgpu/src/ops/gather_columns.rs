//! Reorders columns, a workgroup to each row.

use everyarch_backend_api::Result;
use everyarch_backend_api::ops::GatherColumns;

use super::{Lower, Lowering};
use crate::kernel::kernel;

impl Lower for GatherColumns {
    fn lower(&self, to: &mut Lowering<'_>) -> Result<()> {
        let order = &to.storage.orders[self.order.index()];
        let args = [to.width(self.out), to.stride(self.out), to.stride(self.input)];
        for (band, [input, out]) in to.bands([self.input, self.out]) {
            to.launch_rows(&kernel!("gather_columns"), &[order, input, out], &args, &band, 1)?;
        }
        Ok(())
    }
}
