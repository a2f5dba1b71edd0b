//! `Embed`: a block for each token.

use everyarch_backend_api::ops::Embed;
use everyarch_backend_api::{Result, Rows};

use super::sample::LastTokens;
use crate::abi::{EmbedArguments, LinearArguments, PackedEmbedArguments};
use crate::lowering::{Lowered, Lowering};
use crate::weights::{MatrixFormat, Stored};

pub(super) fn lower(op: Embed, cx: &mut Lowering<'_>) -> Result<Lowered> {
    let stored = Stored::of(cx.program.weight(op.table), cx.program.dtype());
    let (format, table) =
        (stored.format(), LinearArguments { weight: cx.weight(op.table), ..stored.linear_arguments() });
    let kernel = cx.kernel(&format!("embed{}", format.suffix))?;
    let fixed = EmbedArguments {
        tokens: Default::default(),
        last_tokens: cx.state::<LastTokens>()?.0.pointer(),
        table: table.weight,
        out: cx.value(op.out),
        width: cx.program.shape(op.out).width as u32,
        scale: op.scale,
    };
    Ok(Lowered::new(move |launcher| {
        let embed = EmbedArguments { tokens: launcher.upload.at(launcher.upload.tokens), ..fixed };
        let grid = [launcher.rows(Rows::Tokens), 1, 1];
        match format {
            MatrixFormat::DENSE => launcher.launch(&kernel, grid, &embed),
            _ => launcher.launch(&kernel, grid, &PackedEmbedArguments { embed, table }),
        }
    }))
}
