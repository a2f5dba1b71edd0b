//! `AllGather`, which `links` carries.

use everyarch_backend_api::Result;
use everyarch_backend_api::ops::AllGather;

use crate::abi::Columns;
use crate::links::{Content, Links, Message, MessageSize};
use crate::lowering::{Lowered, Lowering};

pub(super) fn lower(op: AllGather, cx: &mut Lowering<'_>) -> Result<Lowered> {
    let [width, out_width] = [op.input, op.out].map(|value| cx.program.shape(value).width as u32);
    let columns = Columns { out: cx.value(op.out), width, out_width };
    let (size, content) =
        (MessageSize::of(cx.program, &op.into()), Content::Gather { input: cx.value(op.input), columns });
    Ok(Lowered::new(move |launcher| {
        Links::carry(launcher, Message { chunks: size.launched(launcher), content }, None).map(drop)
    }))
}
