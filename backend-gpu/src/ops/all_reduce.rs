//! `AllReduce`, which `links` carries. In decode, our own kernels also do the norm that takes the sum.

use everyarch_backend_api::ops::AllReduce;
use everyarch_backend_api::{Op, Precision, Result};

use super::add_rms_norm;
use crate::links::{Content, Links, Message, MessageSize, Norm};
use crate::lowering::{Launcher, Lowered, Lowering, fusible_after};

pub(super) fn lower(op: AllReduce, cx: &mut Lowering<'_>) -> Result<Lowered> {
    let (size, rows) = (MessageSize::of(cx.program, &op.into()), cx.program.shape(op.values).rows);
    let content = Content::sum(cx.value(op.values), cx.scale_of(Precision::Wide));
    let message =
        move |launcher: &Launcher<'_>| Message { chunks: size.chunks(launcher.upload.extent), content };
    let alone = Lowered::new(move |launcher| Links::carry(launcher, message(launcher), None).map(drop));
    let (arguments, norm_ops) = match fusible_after(cx.program, cx.index) {
        Some(Op::AddRmsNorm(norm)) if norm.residual != op.values => {
            add_rms_norm::arguments(norm, cx.index + 1, cx)?
        }
        _ => return Ok(alone),
    };
    Ok(alone.or_fused(1 + norm_ops, move |launcher| {
        let (extent, norm) = (launcher.upload.extent, Norm { arguments, rows: launcher.rows(rows) });
        // A prompt's rows are better normed by the whole card than by the few blocks of a sum.
        Ok(extent.rows == extent.sequences && Links::carry(launcher, message(launcher), Some(&norm))?)
    }))
}
