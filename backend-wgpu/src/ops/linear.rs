//! A matmul, in one launch for each band of rows and buffer of the weight.

use everyarch_backend_api::ops::{Epilogue, Linear};
use everyarch_backend_api::{Activation, Limits, Program, Result};

use super::{Lower, Lowering, Needs};
use crate::activation::activation_args;
use crate::kernel::{PACK, shader};
use crate::launch::float;
use crate::matmul::variants;

impl Lower for Linear {
    fn needs(&self, _: &Program, _: &Limits) -> Needs {
        let weights = [self.weight].into_iter().chain(self.epilogue.bias);
        Needs { gated: weights.filter(|_| self.epilogue.gated).collect(), ..Needs::default() }
    }

    fn lower(&self, to: &mut Lowering<'_>) -> Result<()> {
        let Epilogue { bias, scale, activation, gated } = self.epilogue;
        // Most models have only bare products and gated SiLU, which share pipelines. The code of the other activations
        // slows a small matmul on drivers that run every branch.
        let is_common = activation == if gated { Activation::Silu } else { Activation::Identity };
        let names = ["linear_plain", "linear_stream", "linear_tiled"];
        let variants = variants(to.program.dtype(), to.settings, names, |kernel| {
            kernel.flag("ANY_ACTIVATION", !is_common).include(shader!("include/linear"))
        });
        let weight_rows = to.program.weight(self.weight).rows;
        let [case, parameter] = activation_args(activation);
        let epilogue = [bias.is_some().into(), float(scale), case, parameter, gated.into()];
        let bias = bias.map_or(&to.storage.unused, |bias| &to.parts(bias, gated)[0].buffer);
        for (band, [input, out]) in to.bands([self.input, self.out]) {
            for part in to.parts(self.weight, gated) {
                let (buffers, columns) = ([input, &part.buffer, bias, out], part.within(weight_rows));
                let shape = [to.stride(self.input) / PACK, columns.start, columns.len(), to.stride(self.out)];
                let args = [&shape[..], &epilogue].concat();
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
