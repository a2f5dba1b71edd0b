//! The launch before a W8A8 product, which rounds its input into a workspace.

use everyarch_backend_api::ops::Linear;
use everyarch_backend_api::{Encoding, Program, Result, w8a8};

use super::linears;
use crate::DevicePointer;
use crate::abi::{LinearArguments, ROTATED_COLUMNS, RoundRowsArguments};
use crate::device::{Allocation, Kernel};
use crate::lowering::{Launcher, Lowering, State};

const _: () = assert!(ROTATED_COLUMNS as usize == w8a8::BLOCK);

fn is_rounded(program: &Program, op: Linear) -> bool {
    program.weight(op.weight).encoding() == Some(Encoding::W8A8)
}

/// What one op needs for it.
#[derive(Clone, Copy)]
pub(super) struct Rounding {
    kernel: Kernel,
    codes: DevicePointer,
    width: u32,
}

impl Rounding {
    /// `None` unless the op is in W8A8.
    pub(super) fn of(op: Linear, cx: &mut Lowering<'_>) -> Result<Option<Self>> {
        if !is_rounded(cx.program, op) {
            return Ok(None);
        }
        let (kernel, width) = (cx.kernel("w8a8_round")?, cx.program.shape(op.input).width as u32);
        let Workspace { memory, scale_bytes } = cx.state::<Workspace>()?;
        Ok(Some(Self { kernel, codes: memory.pointer().plus(*scale_bytes), width }))
    }

    /// Rounds the rows that `product` names, and gives the same product of their codes.
    pub(super) fn launch(
        self,
        launcher: &mut Launcher<'_>,
        product: LinearArguments,
    ) -> Result<LinearArguments> {
        let Self { kernel, codes, width } = self;
        let arguments =
            RoundRowsArguments { input: product.input, codes, width, scale_per_peak: w8a8::SCALE_PER_PEAK };
        launcher.launch(&kernel, [product.rows as usize, 1, 1], &arguments)?;
        Ok(LinearArguments { input: codes, ..product })
    }
}

/// The scales and then the codes of one input at a time.
struct Workspace {
    memory: Allocation,
    scale_bytes: usize,
}

impl State for Workspace {
    fn new(cx: &mut Lowering<'_>) -> Result<Self> {
        /// Codes start on a cache line.
        const LINE_BYTES: usize = 128;
        let (program, mut rows, mut code_bytes) = (cx.program, 0, 0);
        for input in linears(program).filter(|&op| is_rounded(program, op)).map(|op| program.shape(op.input))
        {
            let own = cx.target.limits.rows(input.rows);
            (rows, code_bytes) = (own.max(rows), (own * w8a8::padded(input.width)).max(code_bytes));
        }
        let scale_bytes = (rows * size_of::<f32>()).next_multiple_of(LINE_BYTES);
        Ok(Self { memory: cx.allocator.scratch(scale_bytes + code_bytes)?, scale_bytes })
    }
}
