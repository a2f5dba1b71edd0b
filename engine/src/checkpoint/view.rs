//! Cuts a matrix out of a tensor of more dimensions, without reading it.

use super::recipe::{Fused, Part, Role};
use super::tensor::Tensor;

/// The matrix or vector that `part` means, of a tensor that has the [shape](Part::tensor_shape) it wants.
pub(super) fn of(tensor: &Tensor, part: &Part) -> Tensor {
    let strides = tensor.strides.clone().unwrap_or_else(|| row_major(&tensor.shape));
    let Some(Fused { expert, half, transposed, .. }) = part.fused else {
        return match part.role {
            Role::Convolution => strided(tensor, 0, &part.shape, vec![strides[0], strides[2]]),
            _ => tensor.clone(),
        };
    };
    let (mut first, mut strides) = (expert * strides[0], strides[1..].to_vec());
    if transposed {
        strides.reverse();
    }
    match half {
        Some(half) if transposed => (first, strides[0]) = (first + half * strides[0], 2 * strides[0]),
        Some(half) => first += half * part.shape[0] * strides[0],
        None => {}
    }
    let view = strided(tensor, first, &part.shape[..strides.len()], strides);
    // Reads are shared by name, so each view needs its own.
    let which = half.map_or("", |half| [", gate", ", up"][half]);
    Tensor { name: format!("{} (expert {expert}{which})", tensor.name), ..view }
}

fn row_major(shape: &[usize]) -> Vec<usize> {
    (1..=shape.len()).map(|inner| shape[inner..].iter().product()).collect()
}

/// `first` and `strides` count values.
fn strided(tensor: &Tensor, first: usize, shape: &[usize], strides: Vec<usize>) -> Tensor {
    Tensor {
        offset: tensor.offset + (first * tensor.dtype.bitsize() / 8) as u64,
        shape: shape.to_vec(),
        strides: (strides != row_major(shape)).then_some(strides),
        ..tensor.clone()
    }
}
