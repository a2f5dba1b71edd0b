//! `GatherRows`: a block for each output.

use everyarch_backend_api::ops::GatherRows;
use everyarch_backend_api::{Result, Rows};

use crate::abi::GatherRowsArguments;
use crate::lowering::{Lowered, Lowering, row_bytes};

pub(super) fn lower(op: GatherRows, cx: &mut Lowering<'_>) -> Result<Lowered> {
    let (kernel, input, out) = (cx.kernel("gather_rows")?, cx.value(op.input), cx.value(op.out));
    let row_chunks = (row_bytes(cx.program.shape(op.out)) / 16) as u32;
    Ok(Lowered::new(move |launcher| {
        let outputs = launcher.upload.at(launcher.upload.outputs);
        let arguments = GatherRowsArguments { outputs, input, out, row_chunks, unused: 0 };
        launcher.launch(&kernel, [launcher.rows(Rows::Outputs), 1, 1], &arguments)
    }))
}
