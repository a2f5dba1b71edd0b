//! `AllReduce`, which `links` carries. In decode, our own kernels also do the norm that takes the sum, and any
//! second sum between the two.

use everyarch_backend_api::ops::AllReduce;
use everyarch_backend_api::{Op, Precision, Result};

use super::add_rms_norm;
use crate::device::DevicePointer;
use crate::links::{Content, Links, Message, MessageSize, Norm};
use crate::lowering::{Launcher, Lowered, Lowering, fusible_after, stored_shape};

pub(super) fn lower(op: AllReduce, cx: &mut Lowering<'_>) -> Result<Lowered> {
    let (size, rows) = (MessageSize::of(cx.program, &op.into()), cx.program.shape(op.values).rows);
    let (values, scale) = (cx.value(op.values), cx.scale_of(Precision::Wide));
    let is_narrow = stored_shape(cx.program, op.values).precision != Precision::Full;
    let message = move |launcher: &Launcher<'_>| Message {
        chunks: size.launched(launcher),
        content: Content::sum(launcher.in_part(values), scale, is_narrow),
    };
    let alone = Lowered::new(move |launcher| Links::carry(launcher, message(launcher), None).map(drop));
    let (sums, last, second) = match cx.program.ops().get(cx.index + 1) {
        Some(&Op::AllReduce(next)) if cx.program.shape(next.values) == cx.program.shape(op.values) => {
            (2, next, cx.value(next.values))
        }
        _ => (1, op, DevicePointer::default()),
    };
    let (arguments, norm_ops) = match fusible_after(cx.program, cx.index + sums - 1) {
        Some(Op::AddRmsNorm(norm)) if norm.residual != last.values => {
            add_rms_norm::arguments(norm, cx.index + sums, cx)?
        }
        _ => return Ok(alone),
    };
    Ok(alone.or_fused(sums + norm_ops, move |launcher| {
        let (extent, norm) = (launcher.upload.extent, Norm { arguments, rows: launcher.rows(rows), second });
        // A prompt's rows are better normed by the whole card than by the few blocks of a sum.
        Ok(extent.rows == extent.sequences && Links::carry(launcher, message(launcher), Some(&norm))?)
    }))
}
