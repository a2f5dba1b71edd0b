//! Gates one value by another, a workgroup to each row.

use everyarch_backend_api::Result;
use everyarch_backend_api::ops::Multiply;

use super::{Lower, Lowering};
use crate::kernel::kernel;

impl Lower for Multiply {
    fn lower(&self, to: &mut Lowering<'_>) -> Result<()> {
        let args = [to.width(self.out), to.stride(self.out), to.stride(self.factors), self.first_column];
        for (band, buffers) in to.bands([self.input, self.factors, self.out]) {
            to.launch_rows(&kernel!("multiply"), &buffers, &args, &band, 1)?;
        }
        Ok(())
    }
}
