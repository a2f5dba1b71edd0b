//! A matmul, in one launch for each band of rows and buffer of the weight. In W8A8, a launch before them rounds
//! the input into a workspace.

use everyarch_backend_api::ops::{Epilogue, Linear};
use everyarch_backend_api::{Activation, Encoding, Limits, Program, Result, w8a8};

use super::{Lower, Lowering, Needs};
use crate::activation::activation_args;
use crate::kernel::{PACK, ROW_THREADS, kernel, shader};
use crate::launch::float;
use crate::matmul::variants;

/// The columns of the rounded input, if there is one.
fn rounded_width(op: &Linear, program: &Program) -> Option<usize> {
    let weight = program.weight(op.weight);
    (weight.encoding() == Some(Encoding::W8A8)).then(|| w8a8::padded(weight.columns))
}

impl Lower for Linear {
    fn needs(&self, program: &Program, _: &Limits) -> Needs {
        let weights = [self.weight].into_iter().chain(self.epilogue.bias);
        Needs {
            gated: weights.filter(|_| self.epilogue.gated).collect(),
            workspace_widths: [rounded_width(self, program).unwrap_or(0), 0, 0],
            ..Needs::default()
        }
    }

    fn lower(&self, to: &mut Lowering<'_>) -> Result<()> {
        let Epilogue { bias, scale, activation, gated } = self.epilogue;
        // Most models have only bare products and gated SiLU, which share pipelines. The code of the other activations
        // slows a small matmul on drivers that run every branch.
        let is_common = activation == if gated { Activation::Silu } else { Activation::Identity };
        let names = ["linear_plain", "linear_stream", "linear_tiled"];
        let format = to.format(self.weight);
        let variants = variants(to.settings, names, |kernel| {
            format.reader(kernel).flag("ANY_ACTIVATION", !is_common).include(shader!("include/linear"))
        });
        let weight_rows = to.program.weight(self.weight).rows;
        let [case, parameter] = activation_args(activation);
        let epilogue = [bias.is_some().into(), float(scale), case, parameter, gated.into()];
        let bias = bias.map_or(&to.storage.unused, |bias| &to.parts(bias, gated)[0].buffer);
        let rounded = rounded_width(self, to.program);
        let packs = rounded.unwrap_or(to.stride(self.input)) / PACK;
        for (band, [mut input, out]) in to.bands([self.input, self.out]) {
            if let Some(width) = rounded {
                let kernel = kernel!("round_w8a8").threads(ROW_THREADS).include(shader!("include/peak"));
                let args = [to.stride(self.input) / 2, width / 2, float(w8a8::SCALE_PER_PEAK)];
                let workspace = &to.storage.workspaces[0];
                to.launch_rows(&kernel, &[input, workspace], &args, &band, 1)?;
                input = workspace;
            }
            for part in to.parts(self.weight, gated) {
                let (buffers, columns) = ([input, &part.buffer, bias, out], part.within(weight_rows));
                let shape = [packs, columns.start, columns.len(), to.stride(self.out)];
                let args = [&shape[..], &epilogue, &format.args()].concat();
                for variant in variants.iter().filter(|variant| *variant.serves.start() <= band.rows.len()) {
                    let (band, serves, [tile_rows, tile_columns]) =
                        (band.clone(), variant.serves.clone(), variant.tile);
                    let depth = columns.len().div_ceil(tile_columns);
                    to.launch(&variant.kernel, &buffers, &args, move |extent| {
                        let rows = band.used(extent);
                        ([rows], [rows.div_ceil(tile_rows), depth, usize::from(serves.contains(&rows))])
                    })?;
                }
            }
        }
        Ok(())
    }
}
