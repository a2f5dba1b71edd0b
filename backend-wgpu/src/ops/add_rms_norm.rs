//! Updates the residual stream and normalises it, in one launch.

use everyarch_backend_api::Result;
use everyarch_backend_api::ops::{AddRmsNorm, Norm};

use super::{Lower, Lowering};
use crate::kernel::{ROW_THREADS, kernel};
use crate::launch::float;

impl Lower for AddRmsNorm {
    fn lower(&self, to: &mut Lowering<'_>) -> Result<()> {
        let kernel = kernel!("add_rms_norm")
            .threads(ROW_THREADS)
            .reductions()
            .flag("HAS_DELTA_NORM", self.delta_norm.is_some())
            .flag("HAS_FACTOR", self.factor.is_some())
            .flag("HAS_NORM", self.norm.is_some());
        let gain = |norm: Option<Norm>| to.vector(norm.map(|norm| norm.gain));
        let weights = [gain(self.delta_norm), to.vector(self.factor), gain(self.norm)];
        let epsilon = |norm: Option<Norm>| norm.map_or(0, |norm| float(norm.epsilon));
        let args =
            [to.width(self.out), self.delta.is_some().into(), epsilon(self.delta_norm), epsilon(self.norm)];
        for (band, [residual, delta, out]) in
            to.bands([self.residual, self.delta.unwrap_or(self.residual), self.out])
        {
            let delta = if self.delta.is_some() { delta } else { &to.storage.unused };
            to.launch_rows(&kernel, &[[residual, delta, out], weights].concat(), &args, &band, 1)?;
        }
        Ok(())
    }
}
