//! The functions that a `Linear` can apply to its sums.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_PI};

/// A function of one element.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Activation {
    /// `x`.
    #[default]
    Identity,
    /// `x * sigmoid(x)`.
    Silu,
    /// `x` times the standard normal distribution function at `x`.
    Gelu,
    /// GELU's approximation by `tanh`.
    GeluTanh,
    /// `x * sigmoid(1.702 * x)`.
    QuickGelu,
    /// `max(x, 0)`.
    Relu,
    /// `max(x, 0)^2`.
    ReluSquared,
    /// `1 / (1 + exp(-x))`.
    Sigmoid,
    /// `cap * tanh(x / cap)`, for a positive cap.
    SoftCap(f32),
}

impl Activation {
    /// The definition. A NaN stays one, so that an overflow is never hidden.
    pub fn reference(self, x: f64) -> f64 {
        let sigmoid = |x: f64| 1.0 / (1.0 + (-x).exp());
        let relu = if x < 0.0 { 0.0 } else { x };
        match self {
            Self::Identity => x,
            Self::Silu => x * sigmoid(x),
            Self::Gelu => 0.5 * x * libm::erfc(-x * FRAC_1_SQRT_2),
            Self::GeluTanh => 0.5 * x * (1.0 + (FRAC_2_PI.sqrt() * (x + 0.044715 * x.powi(3))).tanh()),
            Self::QuickGelu => x * sigmoid(1.702 * x),
            Self::Relu => relu,
            Self::ReluSquared => relu * relu,
            Self::Sigmoid => sigmoid(x),
            Self::SoftCap(cap) => f64::from(cap) * (x / f64::from(cap)).tanh(),
        }
    }
}
