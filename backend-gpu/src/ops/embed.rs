//! `Embed`: a block for each token.

use everyarch_backend_api::ops::Embed;
use everyarch_backend_api::{Result, Rows};

use super::sample::LastTokens;
use crate::abi::EmbedArguments;
use crate::lowering::{Lowered, Lowering};

pub(super) fn lower(op: Embed, cx: &mut Lowering<'_>) -> Result<Lowered> {
    let kernel = cx.kernel("embed")?;
    let fixed = EmbedArguments {
        tokens: Default::default(),
        last_tokens: cx.state::<LastTokens>()?.0.pointer(),
        table: cx.weight(op.table),
        out: cx.value(op.out),
        width: cx.program.shape(op.out).width as u32,
        scale: op.scale,
    };
    Ok(Lowered::new(move |launcher| {
        let arguments = EmbedArguments { tokens: launcher.upload.at(launcher.upload.tokens), ..fixed };
        launcher.launch(&kernel, [launcher.rows(Rows::Tokens), 1, 1], &arguments)
    }))
}
