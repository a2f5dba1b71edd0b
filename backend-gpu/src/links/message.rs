//! What a collective op asks a route to carry.

use bytemuck::{Pod, Zeroable};
use everyarch_backend_api::{DType, Limits, Op, Precision, Program, Rows, Value};

use crate::DevicePointer;
use crate::abi::stride_of;
use crate::launcher::Launcher;
use crate::upload::Extent;

/// Bytes in the unit that routes move: eight 16-bit terms of a sum, or four f32 columns of a gather.
pub(super) const CHUNK: usize = 16;

/// As in `kernels/ops/collective.cu`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Terms {
    values: DevicePointer,
    scale: f32,
    unscale: f32,
}

impl Terms {
    pub(super) fn new(values: DevicePointer, scale: f32) -> Self {
        Self { values, scale, unscale: scale.recip() }
    }
}

/// As in `kernels/ops/collective.cu`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Columns {
    pub(super) out: DevicePointer,
    pub(super) width: u32,
    pub(super) out_width: u32,
}

#[derive(Clone, Copy)]
pub(super) enum Content {
    Sum(Terms),
    Gather { input: DevicePointer, columns: Columns },
}

#[derive(Clone, Copy)]
pub(super) struct Message {
    /// Of one rank's part, with the padding of its rows.
    pub(super) chunks: usize,
    pub(super) content: Content,
}

impl Message {
    /// For the step in the launcher's layout, if `op` is a collective.
    pub(super) fn of(launcher: &Launcher<'_>, op: Op) -> Option<Self> {
        let pointer =
            |id: Value| launcher.storage.scratch.buffers[launcher.program.buffer(id).index()].pointer();
        let width = |id| launcher.program.shape(id).width as u32;
        let content = match op {
            Op::AllReduce(everyarch_backend_api::ops::AllReduce { values, .. }) => {
                let scale = launcher.plans.scale_of(Precision::Wide);
                Content::Sum(Terms::new(pointer(values), scale))
            }
            Op::AllGather(everyarch_backend_api::ops::AllGather { input, out, .. }) => Content::Gather {
                input: pointer(input),
                columns: Columns { out: pointer(out), width: width(input), out_width: width(out) },
            },
            _ => return None,
        };
        Some(Self { chunks: chunks_of(launcher.program, op, launcher.layout.extent)?, content })
    }
}

pub(super) fn is_collective(op: &Op) -> bool {
    matches!(op, Op::AllReduce(_) | Op::AllGather(_))
}

/// Whether `ops` start with a sum and the norm that adds it to the residual stream.
pub(super) fn is_normed(ops: &[Op]) -> bool {
    matches!(*ops, [Op::AllReduce(everyarch_backend_api::ops::AllReduce { values , ..}), Op::AddRmsNorm(everyarch_backend_api::ops::AddRmsNorm { delta, .. }), ..] if delta == Some(values))
}

/// The size of the message of `op` in a step of this extent, if it is a collective.
pub(super) fn chunks_of(program: &Program, op: Op, extent: Extent) -> Option<usize> {
    let (buffer, element_bytes) = match op {
        Op::AllReduce(everyarch_backend_api::ops::AllReduce { values, .. }) => (program.shape(values), 2),
        Op::AllGather(everyarch_backend_api::ops::AllGather { input, .. }) => (program.shape(input), 4),
        _ => return None,
    };
    let rows = match buffer.rows {
        Rows::Tokens => extent.rows,
        Rows::Outputs => extent.outputs,
    };
    Some(rows * stride_of(buffer.width) * element_bytes / CHUNK)
}

/// Whether two ranks' programs exchange the same messages in every step.
pub(crate) fn same_collectives(a: &Program, b: &Program) -> bool {
    fn shapes(program: &Program) -> impl Iterator<Item = impl PartialEq> {
        program.ops().iter().enumerate().filter_map(|(index, &op)| match op {
            Op::AllReduce(everyarch_backend_api::ops::AllReduce { values, .. }) => {
                Some((program.shape(values), None, is_normed(&program.ops()[index..])))
            }
            Op::AllGather(everyarch_backend_api::ops::AllGather { input, out, .. }) => {
                Some((program.shape(input), Some(program.shape(out)), false))
            }
            _ => None,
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
        let extent = Extent { rows: limits.tokens, sequences: limits.sequences, outputs: limits.outputs };
        let largest = |of_sums: bool| {
            let ops = program.ops().iter().filter(|op| matches!(op, Op::AllReduce(_)) == of_sums);
            ops.filter_map(|&op| chunks_of(program, op, extent)).max().unwrap_or(0)
        };
        Self { dtype: program.dtype(), sum_chunks: largest(true), gather_chunks: largest(false) }
    }
}
