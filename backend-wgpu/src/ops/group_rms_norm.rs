//! Normalises runs of columns, a workgroup to each.

use everyarch_backend_api::Result;
use everyarch_backend_api::ops::GroupRmsNorm;

use super::{Lower, Lowering};
use crate::kernel::kernel;
use crate::launch::float;

impl Lower for GroupRmsNorm {
    fn lower(&self, to: &mut Lowering<'_>) -> Result<()> {
        let (kernel, size) =
            (kernel!("group_rms_norm").reductions(), to.program.weight(self.norm.gain).columns);
        let args = [to.stride(self.values), self.first_column, size, float(self.norm.epsilon)];
        for (band, [values]) in to.bands([self.values]) {
            to.launch_rows(&kernel, &[values, to.vector(self.norm.gain)], &args, &band, self.groups)?;
        }
        Ok(())
    }
}
