//! `GatherColumns` by itself. The norm or the attention before it usually does it instead.

use everyarch_backend_api::ops::GatherColumns;
use everyarch_backend_api::{NO_COLUMN, Result};

use crate::DevicePointer;
use crate::abi::{Gather, GatherColumnsArguments, stride_of};
use crate::lowering::{Lowered, Lowering, State};

pub(super) fn lower(op: GatherColumns, cx: &mut Lowering<'_>) -> Result<Lowered> {
    let (kernel, shape) = (cx.kernel("gather_columns")?, cx.program.shape(op.out));
    let arguments = GatherColumnsArguments {
        gather: gather(op, cx)?,
        input: cx.value(op.input),
        input_stride: stride_of(cx.program.shape(op.input).width) as u32,
        unused: 0,
    };
    Ok(Lowered::by_row(kernel, shape.rows, shape.width.div_ceil(kernel.columns()), move |launcher| {
        let gather = Gather { out: launcher.in_part(arguments.gather.out), ..arguments.gather };
        GatherColumnsArguments { gather, input: launcher.in_part(arguments.input), ..arguments }
    }))
}

/// What any kernel needs to do `op`.
pub(super) fn gather(op: GatherColumns, cx: &mut Lowering<'_>) -> Result<Gather> {
    let out_pairs = stride_of(cx.program.shape(op.out).width) as u32 / 2;
    Ok(Gather {
        order: cx.state::<Orders>()?.0[op.order.index()],
        out: cx.value(op.out),
        out_pairs,
        unused: 0,
    })
}

/// The program's lists of columns, each as long as a padded row.
struct Orders(Vec<DevicePointer>);

impl State for Orders {
    fn new(cx: &mut Lowering<'_>) -> Result<Self> {
        let table = |order: &Vec<u32>| {
            let length = stride_of(order.len());
            cx.allocator.table(length, || [order.clone(), vec![NO_COLUMN; length - order.len()]].concat())
        };
        cx.program.orders().iter().map(table).collect::<Result<_>>().map(Self)
    }
}
