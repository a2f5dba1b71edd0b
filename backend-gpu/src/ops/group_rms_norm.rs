//! `GroupRmsNorm`: a block for each run of each row.

use everyarch_backend_api::ops::GroupRmsNorm;
use everyarch_backend_api::{DType, Precision, Result};

use crate::abi::{GroupNormArguments, stride_of};
use crate::lowering::{Lowered, Lowering};

pub(super) fn lower(op: GroupRmsNorm, cx: &mut Lowering<'_>) -> Result<Lowered> {
    let shape = cx.program.shape(op.values);
    let (kernel, format) = match shape.precision {
        Precision::Full => (cx.kernel("group_rms_norm_full")?, DType::F32),
        Precision::Model | Precision::Wide => (cx.kernel("group_rms_norm")?, cx.program.dtype()),
    };
    let arguments = GroupNormArguments {
        values: cx.value(op.values).plus(op.first_column * format.size()),
        gain: cx.weight(op.norm.gain),
        stride: stride_of(shape.width) as u32,
        groups: op.groups as u32,
        run_width: cx.program.weight(op.norm.gain).columns as u32,
        epsilon: op.norm.epsilon,
    };
    Ok(Lowered::new(move |launcher| {
        let arguments = GroupNormArguments { values: launcher.in_part(arguments.values), ..arguments };
        launcher.launch(&kernel, [launcher.rows(shape.rows) * op.groups, 1, 1], &arguments)
    }))
}
