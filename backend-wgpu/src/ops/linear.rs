//! A matmul, in one launch for each band of rows and buffer of the weight. The number of rows picks the kernel.

use std::ops::RangeInclusive;

use everyarch_backend_api::ops::{Epilogue, Linear};
use everyarch_backend_api::{Activation, DType, Form, Limits, Program, Result, Settings};

use super::{Lower, Lowering, Needs};
use crate::activation::activation_args;
use crate::kernel::{Kernel, PACK, THREADS, kernel, shader};
use crate::launch::float;
use crate::memory_plan::{COLUMN_GROUP, Stored};

/// The most rows that stream the weights. Past it, tiles reuse them better.
const STREAMED_ROWS: usize = 16;
/// Rows that share one pass over the weights.
const STREAM_TILE: usize = 4;
/// The side of `linear_tiled.wgsl`'s tile.
const TILE: usize = 64;

struct Variant {
    kernel: Kernel,
    /// The numbers of rows that it is launched for.
    serves: RangeInclusive<usize>,
    /// The rows and columns of a workgroup.
    tile: [usize; 2],
}

fn variants(dtype: DType, epilogue: Epilogue, settings: Settings) -> Vec<Variant> {
    // Most models have only bare products and gated SiLU, which share pipelines. The code of the other activations
    // slows a small matmul on drivers that run every branch.
    let is_common =
        epilogue.activation == if epilogue.gated { Activation::Silu } else { Activation::Identity };
    let variant = |kernel: Kernel, serves, tile| Variant {
        kernel: kernel
            .of_form(settings.form)
            .format(dtype)
            .flag("ANY_ACTIVATION", !is_common)
            .include(shader!("include/activation"))
            .include(shader!("include/linear")),
        serves,
        tile,
    };
    let stream = |rows, serves| {
        variant(kernel!("linear_stream").reductions().constant("ROWS", rows), serves, [rows, COLUMN_GROUP])
    };
    match settings.form {
        Form::Plain => vec![variant(kernel!("linear_plain"), 1..=usize::MAX, [1, THREADS * COLUMN_GROUP])],
        Form::Tuned if settings.batch_invariant => vec![stream(STREAM_TILE, 1..=usize::MAX)],
        Form::Tuned => vec![
            stream(1, 1..=1),
            stream(STREAM_TILE, 2..=STREAMED_ROWS),
            variant(kernel!("linear_tiled"), STREAMED_ROWS + 1..=usize::MAX, [TILE, TILE]),
        ],
    }
}

impl Lower for Linear {
    fn needs(&self, _: &Program, _: &Limits) -> Needs {
        Needs { gated: self.epilogue.gated, ..Needs::default() }
    }

    fn lower(&self, to: &mut Lowering<'_>) -> Result<()> {
        let Epilogue { bias, scale, activation, gated } = self.epilogue;
        let (variants, weight_rows) =
            (variants(to.program.dtype(), self.epilogue, to.settings), to.program.weight(self.weight).rows);
        let [case, parameter] = activation_args(activation);
        let epilogue = [bias.is_some().into(), float(scale), case, parameter, gated.into()];
        let stored = |id| &to.storage.weights[&Stored { id, gated }].parts;
        let (parts, bias) =
            (stored(self.weight), bias.map_or(&to.storage.unused, |bias| &stored(bias)[0].buffer));
        for (band, [input, out]) in to.bands([self.input, self.out]) {
            for part in parts {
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
