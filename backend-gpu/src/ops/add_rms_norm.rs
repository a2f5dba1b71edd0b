//! `AddRmsNorm`: a block for each row, which can also reorder the columns that it has made, or make the next norms
//! of the same stream.

use everyarch_backend_api::ops::AddRmsNorm;
use everyarch_backend_api::{Op, Precision, Result};

use super::gather_columns::gather;
use crate::abi::{Branch, NormArguments, Reader};
use crate::lowering::{Launcher, Lowered, Lowering, fusible_after, stored_shape};

pub(super) fn lower(op: AddRmsNorm, cx: &mut Lowering<'_>) -> Result<Lowered> {
    let is_narrow =
        op.delta.is_some_and(|delta| stored_shape(cx.program, delta).precision != Precision::Full);
    let (kernel, rows) = (
        cx.kernel(if is_narrow { "add_rms_norm_narrow" } else { "add_rms_norm" })?,
        cx.program.shape(op.out).rows,
    );
    let (fused, ops) = arguments(op, cx.index, cx)?;
    let (gather, second, third) = Default::default();
    let alone = NormArguments { gather, second, third, ..fused };
    let alone = Lowered::by_row(kernel, rows, 1, move |launcher| in_part(alone, launcher));
    Ok(alone.or_fused(ops, move |launcher| {
        launcher.launch(&kernel, [launcher.rows(rows), 1, 1], &in_part(fused, launcher)).map(|()| true)
    }))
}

fn in_part(mut a: NormArguments, launcher: &Launcher<'_>) -> NormArguments {
    let values = [
        &mut a.residual,
        &mut a.delta,
        &mut a.branch.value,
        &mut a.out,
        &mut a.gather.out,
        &mut a.second.out,
        &mut a.third.out,
    ];
    for value in values {
        *value = launcher.in_part(*value);
    }
    a
}

/// What any kernel needs to do `op`, which has this index, with the ops after it that it can do too; and how many ops that is.
pub(super) fn arguments(
    op: AddRmsNorm,
    index: usize,
    cx: &mut Lowering<'_>,
) -> Result<(NormArguments, usize)> {
    let (gather, ops) = match fusible_after(cx.program, index) {
        Some(Op::GatherColumns(next)) => (gather(next, cx)?, 2),
        _ => (Default::default(), 1),
    };
    let out = cx.program.shape(op.out);
    let reader = |next: &Op| match *next {
        Op::AddRmsNorm(AddRmsNorm {
            residual,
            delta: None,
            factor: None,
            norm: Some(norm),
            out: own,
            ..
        }) if residual == op.residual
            && op.norm.is_some_and(|first| first.epsilon == norm.epsilon)
            && cx.program.shape(own) == out =>
        {
            Some(Reader { gain: cx.weight(norm.gain), out: cx.value(own) })
        }
        _ => None,
    };
    let readers: Vec<_> = cx.program.ops()[index + 1..].iter().take(2).map_while(reader).collect();
    let [second, third] = [0, 1].map(|index| readers.get(index).copied().unwrap_or_default());
    let branch = op.branch.map(|branch| Branch {
        value: cx.value(branch.value),
        delta_gain: cx.weight(branch.norms[0].gain),
        gain: cx.weight(branch.norms[1].gain),
        delta_epsilon: branch.norms[0].epsilon,
        epsilon: branch.norms[1].epsilon,
    });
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
        unused: 0,
        delta_unscale: cx.scale_of(Precision::Wide).recip(),
        gather,
        branch: branch.unwrap_or_default(),
        second,
        third,
    };
    Ok((arguments, ops + readers.len()))
}
