//! The matmul kernels that `Linear` and `Experts` share. The rows that meet one matrix pick among them.

use std::ops::RangeInclusive;

use everyarch_backend_api::{Form, Settings};

use crate::kernel::{Kernel, THREADS, shader};
use crate::memory_plan::COLUMN_GROUP;

/// The most rows that stream the weights. Past it, tiles reuse them better.
const STREAMED_ROWS: usize = 16;
/// Rows that share one pass over the weights.
const STREAM_TILE: usize = 4;
/// The side of `matmul_tiled.wgsl`'s tile.
const TILE: usize = 64;

#[derive(Clone)]
pub(crate) struct Variant {
    pub(crate) kernel: Kernel,
    /// The numbers of rows that it is launched for.
    pub(crate) serves: RangeInclusive<usize>,
    /// The rows and columns of a workgroup.
    pub(crate) tile: [usize; 2],
}

/// `names` are an op's for the plain, streaming and tiled kernels. `complete` adds what `include/matmul.wgsl` asks
/// of it. A kernel still lacks the [reader](crate::weights::Format::reader) of its weight.
pub(crate) fn variants(
    settings: Settings,
    [plain, stream, tiled]: [&'static str; 3],
    complete: impl Fn(Kernel) -> Kernel,
) -> Vec<Variant> {
    let variant = |kernel: Kernel, serves, tile: [usize; 2]| Variant {
        kernel: complete(kernel)
            .of_form(settings.form)
            .constant("ROWS", tile[0])
            .include(shader!("include/activation"))
            .include(shader!("include/matmul")),
        serves,
        tile,
    };
    let plain = Kernel::new(plain, shader!("matmul_plain"));
    let tiled = Kernel::new(tiled, shader!("matmul_tiled"));
    let stream = |rows, serves| {
        variant(Kernel::new(stream, shader!("matmul_stream")).reductions(), serves, [rows, COLUMN_GROUP])
    };
    match settings.form {
        Form::Plain => vec![variant(plain, 1..=usize::MAX, [1, THREADS * COLUMN_GROUP])],
        Form::Tuned if settings.batch_invariant => vec![stream(STREAM_TILE, 1..=usize::MAX)],
        Form::Tuned => vec![
            stream(1, 1..=1),
            stream(STREAM_TILE, 2..=STREAMED_ROWS),
            variant(tiled, STREAMED_ROWS + 1..=usize::MAX, [TILE, TILE]),
        ],
    }
}
