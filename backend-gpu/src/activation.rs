//! The constants that make the one formula of `kernels/ops/activation.h` each activation.

use std::f64::consts::{FRAC_2_PI, LOG2_E};

use everyarch_backend_api::Activation;

use crate::abi;

/// The sigmoid of `x` times this cubic in `x^2` is the normal distribution function. It is a minimax fit, which
/// leaves GELU within 1.2e-5.
const NORMAL: [f64; 4] = [1.595_380_24, 7.346_162_84e-2, -5.101_986_59e-4, -1.721_526_99e-5];
/// Makes a sigmoid a step, wherever its factor `x` is large enough to matter.
const STEEP: f64 = 1e30;

/// For a kernel that does not skip the identity: twice `x`, times the sigmoid of zero.
pub(crate) const IDENTITY: abi::Activation =
    abi::Activation { quadratic: [-0.0, 2.0, 0.0], cubic: [0.0; 4], offset: -0.0 };

/// `None` for the identity, which kernels skip. Unused terms are minus zero, which changes no bit.
pub(crate) fn constants(activation: Activation) -> Option<abi::Activation> {
    const X: [f32; 3] = [-0.0, 1.0, 0.0];
    let linear = |slope| [slope, 0.0, 0.0, 0.0];
    // tanh(y) = 2 * sigmoid(2 * y) - 1
    let (quadratic, cubic, offset) = match activation {
        Activation::Identity => return None,
        Activation::Silu => (X, linear(1.0), -0.0),
        Activation::Gelu => (X, NORMAL, -0.0),
        Activation::GeluTanh => {
            (X, [1.0, 0.044715, 0.0, 0.0].map(|term| 2.0 * FRAC_2_PI.sqrt() * term), -0.0)
        }
        Activation::QuickGelu => (X, linear(1.702), -0.0),
        Activation::Relu => (X, linear(STEEP), -0.0),
        Activation::ReluSquared => ([-0.0, 0.0, 1.0], linear(STEEP), -0.0),
        Activation::Sigmoid => ([1.0, 0.0, 0.0], linear(1.0), -0.0),
        Activation::SoftCap(cap) => ([2.0 * cap, 0.0, 0.0], linear(2.0 / f64::from(cap)), -cap),
    };
    Some(abi::Activation { quadratic, cubic: cubic.map(|term| (-LOG2_E * term) as f32), offset })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_formula_follows_each_definition_far_into_both_tails() {
        use Activation::*;
        for activation in [Silu, Gelu, GeluTanh, QuickGelu, Relu, ReluSquared, Sigmoid, SoftCap(30.0)] {
            let abi::Activation { quadratic, cubic, offset } = constants(activation).unwrap();
            let at = |terms: &[f32], x: f32| terms.iter().rfold(0.0, |sum: f32, &term| sum.mul_add(x, term));
            for x in (-2000..2000).map(|step| step as f32 / 100.0).chain([-6e4, -300.0, 1e-9, 300.0, 6e4]) {
                let slope = at(&cubic, (x * x).min(abi::LARGEST_SQUARE as f32));
                let got = at(&quadratic, x) / (1.0 + (slope * x).exp2()) + offset;
                let wanted = activation.reference(x.into()) as f32;
                assert!((got - wanted).abs() < 1.2e-5 + 3e-7 * wanted.abs(), "{activation:?}({x}) = {got}");
            }
        }
    }
}
