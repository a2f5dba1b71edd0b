//! What a collective op asks a route to carry.

use everyarch_backend_api::{DType, Limits, Op, OpKind, Program, Rows};

use crate::DevicePointer;
use crate::abi::{Columns, MAX_ROW_WIDTH, NormArguments, Terms, stride_of};
use crate::lowering::{Launcher, fusible_after};
use crate::upload::Extent;

/// Bytes in the unit that routes move: eight 16-bit terms of a sum, or four f32 columns of a gather.
pub(super) const CHUNK: usize = 16;

#[derive(Clone, Copy)]
pub(crate) enum Content {
    Sum { terms: Terms, is_narrow: bool },
    Gather { input: DevicePointer, columns: Columns },
}

impl Content {
    /// Of values that travel times `scale`. They are stored in f32, or if `is_narrow` as they travel.
    pub(crate) fn sum(values: DevicePointer, scale: f32, is_narrow: bool) -> Self {
        Self::Sum { terms: Terms { values, scale, unscale: scale.recip() }, is_narrow }
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Message {
    /// Of one rank's part, with the padding of its rows.
    pub(crate) chunks: usize,
    pub(crate) content: Content,
}

/// The norm that adds a sum to the residual stream.
pub(crate) struct Norm {
    pub(crate) arguments: NormArguments,
    pub(crate) rows: usize,
    /// The values of a second sum of the same size that comes before it, or null.
    pub(crate) second: DevicePointer,
}

impl Norm {
    /// Whether `AllReduceRowNorm` in `kernels/ops/collective.cu` does all that it asks for.
    pub(super) fn fits_in_registers(&self) -> bool {
        let NormArguments { gain, delta_gain, factor, branch, second, width, .. } = self.arguments;
        [self.second, delta_gain, factor, branch.value, second.out] == [DevicePointer::default(); 5]
            && gain != DevicePointer::default()
            && width <= MAX_ROW_WIDTH
            && stride_of(width as usize) == width as usize
    }
}

/// How the size of a collective's message follows from a step's.
#[derive(Clone, Copy)]
pub(crate) struct MessageSize {
    is_sum: bool,
    rows: Rows,
    row_chunks: usize,
}

impl MessageSize {
    pub(crate) fn of(program: &Program, op: &Op) -> Self {
        let (part, is_sum) = (program.shape(op.operands()[0].0), op.kind() == OpKind::AllReduce);
        Self {
            is_sum,
            rows: part.rows,
            row_chunks: stride_of(part.width) * if is_sum { 2 } else { 4 } / CHUNK,
        }
    }

    pub(super) fn all(program: &Program) -> impl Iterator<Item = Self> {
        program.ops().iter().filter(|op| op.is_collective()).map(|op| Self::of(program, op))
    }

    pub(super) fn chunks(self, extent: Extent) -> usize {
        extent.count(self.rows) * self.row_chunks
    }

    /// The chunks of the step, or of the part of one, that is being launched.
    pub(crate) fn launched(self, launcher: &Launcher<'_>) -> usize {
        launcher.rows(self.rows) * self.row_chunks
    }
}

/// Whether two ranks' programs exchange the same messages in every step, and fuse them alike.
pub(crate) fn same_collectives(a: &Program, b: &Program) -> bool {
    fn shapes(program: &Program) -> impl Iterator<Item = impl PartialEq> {
        program.ops().iter().enumerate().filter(|(_, op)| op.is_collective()).map(|(index, op)| {
            let shapes = Vec::from_iter(op.operands().iter().map(|&(value, _)| program.shape(value)));
            let role =
                |next: Op| (next.kind(), next.operands().iter().position(|&(value, _)| value == op.result()));
            let is_paired = matches!(program.ops().get(index + 1), Some(Op::AllReduce(_)));
            (op.kind(), shapes, is_paired, fusible_after(program, index).map(role))
        })
    }
    a.dtype() == b.dtype() && shapes(a).eq(shapes(b))
}

/// The largest messages of a program, which size the routes' buffers. A larger one goes in pieces.
#[derive(Clone, Copy)]
pub(crate) struct Traffic {
    pub(super) dtype: DType,
    pub(super) sum_chunks: usize,
    pub(super) gather_chunks: usize,
}

impl Traffic {
    pub(crate) fn of(program: &Program, limits: &Limits) -> Self {
        let largest = |of_sums: bool| {
            let sizes = MessageSize::all(program).filter(|size| size.is_sum == of_sums);
            sizes.map(|size| size.chunks(Extent::largest(limits))).max().unwrap_or(0)
        };
        Self { dtype: program.dtype(), sum_chunks: largest(true), gather_chunks: largest(false) }
    }
}
