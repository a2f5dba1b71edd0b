//! `AddRmsNorm`: a block for each row, which can also reorder the columns that it has made.

use everyarch_backend_api::ops::AddRmsNorm;
use everyarch_backend_api::{Op, Result};

use super::gather_columns::gather;
use crate::abi::{Gather, NormArguments};
use crate::lowering::{Lowered, Lowering, fusible_after};

pub(super) fn lower(op: AddRmsNorm, cx: &mut Lowering<'_>) -> Result<Lowered> {
    let (kernel, rows) = (cx.kernel("add_rms_norm")?, cx.program.shape(op.out).rows);
    let (fused, ops) = arguments(op, cx.index, cx)?;
    let alone = Lowered::by_row(kernel, rows, 1, NormArguments { gather: Gather::default(), ..fused });
    Ok(alone.or_fused(ops, move |launcher| {
        launcher.launch(&kernel, [launcher.rows(rows), 1, 1], &fused).map(|()| true)
    }))
}

/// What any kernel needs to do `op`, which has this index, with any gather after it; and how many ops that is.
pub(super) fn arguments(
    op: AddRmsNorm,
    index: usize,
    cx: &mut Lowering<'_>,
) -> Result<(NormArguments, usize)> {
    let (gather, ops) = match fusible_after(cx.program, index) {
        Some(Op::GatherColumns(next)) => (gather(next, cx)?, 2),
        _ => (Gather::default(), 1),
    };
    let out = cx.program.shape(op.out);
    let arguments = NormArguments {
        residual: cx.value(op.residual),
        delta: op.delta.map(|delta| cx.value(delta)).unwrap_or_default(),
        delta_gain: cx.weight(op.delta_norm.map(|norm| norm.gain)),
        factor: cx.weight(op.factor),
        gain: cx.weight(op.norm.map(|norm| norm.gain)),
        out: cx.value(op.out),
        width: out.width as u32,
        delta_epsilon: op.delta_norm.map_or(0.0, |norm| norm.epsilon),
        epsilon: op.norm.map_or(0.0, |norm| norm.epsilon),
        out_scale: cx.scale_of(out.precision),
        gather,
    };
    Ok((arguments, ops))
}
