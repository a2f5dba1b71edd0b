//! Updates the residual stream and normalises it, in one launch. Two more make the sum of any branches first,
//! because a shader may have only eight buffers.

use everyarch_backend_api::ops::{AddRmsNorm, Norm};
use everyarch_backend_api::{Limits, Program, Result, WeightId};
use wgpu::Buffer;

use super::{Lower, Lowering, Needs};
use crate::kernel::{PACK, ROW_THREADS, kernel};
use crate::launch::{Band, float};

/// `residual += norms[0](delta)`, times any factor, then `out = norms[1](residual)`.
fn launch(
    to: &mut Lowering<'_>,
    (band, width): (&Band, usize),
    (residual, delta, out): (&Buffer, Option<&Buffer>, &Buffer),
    norms: [Option<Norm>; 2],
    factor: Option<WeightId>,
) -> Result<()> {
    let kernel = kernel!("add_rms_norm")
        .threads(ROW_THREADS)
        .reductions()
        .flag("HAS_DELTA_NORM", norms[0].is_some())
        .flag("HAS_FACTOR", factor.is_some())
        .flag("HAS_NORM", norms[1].is_some());
    let gains = norms.map(|norm| to.vector(norm.map(|norm| norm.gain)));
    let epsilons = norms.map(|norm| norm.map_or(0, |norm| float(norm.epsilon)));
    let buffers = [residual, delta.unwrap_or(&to.storage.unused), out, gains[0], to.vector(factor), gains[1]];
    to.launch_rows(&kernel, &buffers, &[width, delta.is_some().into(), epsilons[0], epsilons[1]], band, 1)
}

impl Lower for AddRmsNorm {
    fn needs(&self, program: &Program, _: &Limits) -> Needs {
        let width = self.branch.map_or(0, |_| program.shape(self.out).width.next_multiple_of(PACK));
        Needs { workspace_widths: [width, 0, 0], ..Needs::default() }
    }

    fn lower(&self, to: &mut Lowering<'_>) -> Result<()> {
        let terms =
            [self.delta, self.branch.map(|branch| branch.value)].map(|term| term.unwrap_or(self.residual));
        for (band, [residual, mut delta, second, out]) in
            to.bands([self.residual, terms[0], terms[1], self.out])
        {
            let (rows, sum) = ((&band, to.width(self.out)), &to.storage.workspaces[0]);
            if let Some(branch) = self.branch {
                launch(to, rows, (delta, None, out), [None, Some(branch.norms[0])], None)?;
                launch(to, rows, (out, Some(second), sum), [Some(branch.norms[1]), None], None)?;
                delta = sum;
            }
            launch(
                to,
                rows,
                (residual, self.delta.and(Some(delta)), out),
                [self.delta_norm, self.norm],
                self.factor,
            )?;
        }
        Ok(())
    }
}
