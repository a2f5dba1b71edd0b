//! Gates one value by another, a workgroup to each row.

use everyarch_backend_api::Result;
use everyarch_backend_api::ops::Multiply;

use super::{Lower, Lowering};
use crate::activation::activation_args;
use crate::kernel::{kernel, shader};

impl Lower for Multiply {
    fn lower(&self, to: &mut Lowering<'_>) -> Result<()> {
        let (kernel, [case, parameter]) =
            (kernel!("multiply").include(shader!("include/activation")), activation_args(self.activation));
        let args = [
            to.width(self.out),
            to.stride(self.out),
            to.stride(self.factors),
            self.first_column,
            case,
            parameter,
        ];
        for (band, buffers) in to.bands([self.input, self.factors, self.out]) {
            to.launch_rows(&kernel, &buffers, &args, &band, 1)?;
        }
        Ok(())
    }
}
