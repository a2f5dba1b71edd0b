//! Reads a tensor whose values are not in row-major order in its file, such as a transposed one.

use everyarch_backend_api::Result;

use crate::checkpoint::tensor::Tensor;

/// One read may take this many bytes, however few of them are wanted.
const PAGE: usize = 4096;
/// The most bytes in one read.
const MAX_READ: usize = 1 << 20;

/// A dimension of the values that are being copied. Steps are in bytes.
#[derive(Clone, Copy)]
struct Axis {
    size: usize,
    file_step: usize,
    out_step: usize,
}

/// Fills `out` with whole values, from the byte `start` of `tensor` in row-major order.
pub(in crate::checkpoint) fn gather(
    tensor: &Tensor,
    strides: &[usize],
    mut start: usize,
    mut out: &mut [u8],
) -> Result<()> {
    let width = tensor.dtype.bitsize() / 8;
    let axis = |(index, (&size, stride)): (usize, (&usize, &usize))| Axis {
        size,
        file_step: if size > 1 { stride * width } else { 0 },
        out_step: tensor.shape[index + 1..].iter().product::<usize>() * width,
    };
    let axes: Vec<_> = tensor.shape.iter().zip(strides).enumerate().map(axis).collect();
    let mut buffer = Vec::new();
    // A range is a few boxes: the end of a row, then whole rows, then the start of another.
    while !out.is_empty() {
        let index = |axis: &Axis| start / axis.out_step % axis.size;
        let fits = |axis: &Axis| start.is_multiple_of(axis.out_step) && axis.out_step <= out.len();
        let mut part = axes[axes.iter().position(fits).expect("whole values are read")..].to_vec();
        part[0].size = (part[0].size - index(&part[0])).min(out.len() / part[0].out_step);
        let offset = axes.iter().map(|axis| index(axis) * axis.file_step).sum();
        let bytes = part[0].size * part[0].out_step;
        copy(tensor, offset, &mut part, &mut buffer, out)?;
        (start, out) = (start + bytes, &mut out[bytes..]);
    }
    Ok(())
}

/// Copies a box of values, and halves it in the file until each read is mostly of values that are wanted.
fn copy(
    tensor: &Tensor,
    offset: usize,
    axes: &mut [Axis],
    buffer: &mut Vec<u8>,
    out: &mut [u8],
) -> Result<()> {
    let width = tensor.dtype.bitsize() / 8;
    let span = width + axes.iter().map(|axis| (axis.size - 1) * axis.file_step).sum::<usize>();
    let wanted = width * axes.iter().map(|axis| axis.size).product::<usize>();
    if span <= wanted.saturating_mul(4).clamp(PAGE, MAX_READ) {
        buffer.resize(span, 0);
        tensor.shard.read(tensor.offset + offset as u64, buffer)?;
        scatter(buffer, axes, width, out);
        return Ok(());
    }
    let widest = (0..axes.len()).filter(|&index| axes[index].size > 1).max_by_key(|&i| axes[i].file_step);
    let widest = widest.expect("one value fits a read");
    let Axis { size, file_step, out_step } = axes[widest];
    for half in [0..size / 2, size / 2..size] {
        axes[widest].size = half.len();
        copy(tensor, offset + half.start * file_step, axes, buffer, &mut out[half.start * out_step..])?;
    }
    axes[widest].size = size;
    Ok(())
}

fn scatter(values: &[u8], axes: &[Axis], width: usize, out: &mut [u8]) {
    match (axes, width) {
        ([], _) => out[..width].copy_from_slice(&values[..width]),
        // Nearly all of gpt-oss comes this way.
        ([last], 2) => {
            for (index, out) in out.as_chunks_mut::<2>().0[..last.size].iter_mut().enumerate() {
                out.copy_from_slice(&values[index * last.file_step..][..2]);
            }
        }
        ([axis, inner @ ..], _) => {
            for index in 0..axis.size {
                scatter(&values[index * axis.file_step..], inner, width, &mut out[index * axis.out_step..]);
            }
        }
    }
}
