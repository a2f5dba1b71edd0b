//! The gated delta rule, a token at a time, which is both of its forms. Only the convolution and the scan reach the
//! state, with a launch for each region of the pool that has some of the layer's heads.

use everyarch_backend_api::ops::{DeltaRule, Recurrence};
use everyarch_backend_api::{Limits, Program, Result, StateGroup};

use super::{Lower, Lowering, Needs};
use crate::activation::activation_args;
use crate::feed::Section;
use crate::kernel::{Kernel, QUAD, THREADS, kernel, shader};
use crate::launch::float;

fn group(program: &Program) -> &StateGroup {
    program.state().expect("a recurrent layer has a group")
}

impl Lower for DeltaRule {
    fn needs(&self, program: &Program, _: &Limits) -> Needs {
        let &StateGroup { value_heads, key_size, value_size, .. } = group(program);
        let record = 2 * key_size.div_ceil(QUAD) + value_size.div_ceil(QUAD) + 1;
        Needs { workspace_widths: [value_heads * record * QUAD, 0, 0], ..Needs::default() }
    }

    fn lower(&self, to: &mut Lowering<'_>) -> Result<()> {
        let Recurrence { layer, convolution, log_rates, step_biases, norm, gate } = self.recurrence;
        let &StateGroup { key_heads, value_heads, key_size, value_size, taps, .. } = group(to.program);
        let shape = [key_heads, value_heads, key_size, value_size, taps, to.stride(self.input)];
        let complete = |kernel: Kernel| {
            let kernel = kernel.constant("KEY_QUADS", key_size.div_ceil(QUAD));
            kernel.include(shader!("include/activation")).include(shader!("include/delta"))
        };
        // A thread for each element of a head.
        let of_head = |kernel| complete(kernel).threads(key_size.max(value_size).next_multiple_of(THREADS));
        let epsilon = format!("const LENGTH_EPSILON = {:e}f;\n", Self::LENGTH_EPSILON);
        let convolve = of_head(kernel!("delta_convolve")).reductions().include(&epsilon);
        let scan = of_head(kernel!("delta_scan")).of_form(to.settings.form);
        let (rows, [records, ..]) = (to.fed(Section::Rows), &to.storage.workspaces);
        let regions = to.storage.pool.state(to.gpu, to.program, &to.storage.feed, layer)?;

        for (band, [input, gates, out]) in to.bands([self.input, self.gates, self.out]) {
            let buffers = [gates, to.vector(log_rates), to.vector(step_biases), records];
            let args =
                [&shape[..], &[to.stride(self.gates), to.width(self.gates) - 2 * value_heads]].concat();
            let depth = value_heads.div_ceil(THREADS);
            to.launch_rows(&complete(kernel!("delta_gates")), &buffers, &args, &band, depth)?;

            let args = [&[band.rows.start][..], &shape].concat();
            for (kernel, [read, written]) in
                [(&convolve, [to.vector(convolution), records]), (&scan, [records, out])]
            {
                for region in &regions {
                    let own = [rows, &region.heads, input, read, written];
                    let kernel = region.access(kernel.clone(), own.len());
                    let (buffers, band, heads) =
                        ([&own[..], &region.buffers].concat(), band.clone(), region.count);
                    to.launch(&kernel, &buffers, &args, move |extent| {
                        let rows = band.used(extent);
                        ([rows], [rows, heads, 1])
                    })?;
                }
            }

            let args = [&shape[..], &[float(norm.epsilon)], &activation_args(gate)].concat();
            let kernel = of_head(kernel!("delta_norm")).reductions();
            to.launch_rows(&kernel, &[input, to.vector(norm.gain), out], &args, &band, value_heads)?;
        }
        Ok(())
    }
}
