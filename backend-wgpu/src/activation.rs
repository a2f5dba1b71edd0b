//! How a shader is told which activation to apply.

use everyarch_backend_api::Activation;

use crate::launch::float;

/// Its case of `activate` in `include/activation.wgsl`, and that case's parameter.
pub(crate) fn activation_args(activation: Activation) -> [usize; 2] {
    match activation {
        Activation::Identity => [0, 0],
        Activation::Silu => [1, float(1.0)],
        Activation::QuickGelu => [1, float(1.702)],
        Activation::Gelu => [2, 0],
        Activation::GeluTanh => [3, 0],
        Activation::Relu => [4, 0],
        Activation::ReluSquared => [5, 0],
        Activation::Sigmoid => [6, 0],
        Activation::SoftCap(cap) => [7, float(cap)],
    }
}
