//! One module for each op, with its kernels, its memory, what it fuses with and its launch. Each has
//! `fn lower(op, &mut Lowering) -> Result<Lowered>`, which runs once, at load.

use everyarch_backend_api::{Op, Result, for_each_op};

use crate::lowering::{Lowered, Lowering};

macro_rules! lowerings {
    ($($module:ident: $name:ident,)*) => {
        $(pub(crate) mod $module;)*

        pub(crate) fn lower(op: Op, cx: &mut Lowering<'_>) -> Result<Lowered> {
            match op {
                $(Op::$name(op) => $module::lower(op, cx),)*
            }
        }
    };
}

for_each_op!(lowerings);
