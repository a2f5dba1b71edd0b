//! `Multiply`. A wide input and its result have the same scale, so the kernel need not know it.

use everyarch_backend_api::Result;
use everyarch_backend_api::ops::Multiply;

use crate::abi::{MultiplyArguments, stride_of};
use crate::activation;
use crate::lowering::{Lowered, Lowering};

pub(super) fn lower(op: Multiply, cx: &mut Lowering<'_>) -> Result<Lowered> {
    let (kernel, shape) = (cx.kernel("multiply")?, cx.program.shape(op.out));
    let activation = activation::constants(op.activation);
    let arguments = MultiplyArguments {
        input: cx.value(op.input),
        factors: cx.value(op.factors).plus(op.first_column * cx.program.dtype().size()),
        out: cx.value(op.out),
        width: shape.width as u32,
        factors_stride: stride_of(cx.program.shape(op.factors).width) as u32,
        activation: activation.unwrap_or_default(),
        is_activated: activation.is_some().into(),
        unused: 0,
    };
    Ok(Lowered::by_row(kernel, shape.rows, shape.width.div_ceil(kernel.columns()), move |launcher| {
        let [input, factors, out] =
            [arguments.input, arguments.factors, arguments.out].map(|value| launcher.in_part(value));
        MultiplyArguments { input, factors, out, ..arguments }
    }))
}
