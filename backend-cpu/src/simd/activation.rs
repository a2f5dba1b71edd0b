//! Activation functions. Each takes several vectors, so that their exponentials overlap.

use std::f32::consts::FRAC_2_PI;

use everyarch_backend_api::Activation;

use super::Simd;

#[inline(always)]
pub(crate) fn apply<S: Simd, const N: usize>(
    s: S,
    activation: Activation,
    mut x: [S::Vector; N],
) -> [S::Vector; N] {
    let (zero, mut gates) = (s.splat(0.0), x);
    match activation {
        Activation::Identity => return x,
        Activation::Gelu => return gelu(s, x),
        Activation::SoftCap(cap) => return soft_cap(s, cap, x),
        Activation::Relu | Activation::ReluSquared => {
            for x in &mut x {
                let kept = s.max(zero, *x);
                *x = if activation == Activation::Relu { kept } else { s.mul(kept, kept) };
            }
            return x;
        }
        Activation::Silu => {}
        Activation::Sigmoid => x = [s.splat(1.0); N],
        Activation::QuickGelu => {
            for gate in &mut gates {
                *gate = s.mul(*gate, s.splat(1.702));
            }
        }
        // (1 + tanh(y)) / 2 is the sigmoid of 2y.
        Activation::GeluTanh => {
            let slope = 2.0 * FRAC_2_PI.sqrt();
            for gate in &mut gates {
                *gate =
                    s.mul(*gate, s.mul_add(s.mul(*gate, *gate), s.splat(0.044715 * slope), s.splat(slope)));
            }
        }
    }
    times_sigmoid(s, x, gates)
}

#[inline(always)]
pub(crate) fn silu<S: Simd, const N: usize>(s: S, x: [S::Vector; N]) -> [S::Vector; N] {
    times_sigmoid(s, x, x)
}

#[inline(always)]
fn minus_magnitude<S: Simd>(s: S, x: S::Vector) -> S::Vector {
    s.field(x, 0, u32::MAX, 1 << 31)
}

/// `x / (1 + e^-gate)`.
#[inline(always)]
fn times_sigmoid<S: Simd, const N: usize>(
    s: S,
    mut x: [S::Vector; N],
    gates: [S::Vector; N],
) -> [S::Vector; N] {
    let (zero, one, mut negative) = (s.splat(0.0), s.splat(1.0), gates);
    for gate in &mut negative {
        *gate = minus_magnitude(s, *gate);
    }
    let small = s.exp_each(negative);
    for i in 0..N {
        x[i] = s.div(s.mul(x[i], s.select_at_most(gates[i], zero, small[i], one)), s.add(one, small[i]));
    }
    x
}

/// The polynomial with these coefficients, highest power first.
#[inline(always)]
fn polynomial<S: Simd, const N: usize>(s: S, coefficients: [f32; N], x: S::Vector) -> S::Vector {
    let mut sum = s.splat(coefficients[0]);
    for &coefficient in &coefficients[1..] {
        sum = s.mul_add(sum, x, s.splat(coefficient));
    }
    sum
}

/// The normal distribution's tail past `|x|` is `e^(-x²/2) * t * TAIL(t)`, for `t = 1 / (1 + |x| / 4)`.
#[inline(always)]
fn gelu<S: Simd, const N: usize>(s: S, mut x: [S::Vector; N]) -> [S::Vector; N] {
    /// A minimax fit up to 11.4, where the exponential becomes 0. Its relative error is 3.1e-8.
    const TAIL: [f32; 9] = [
        0.028973375,
        -0.169067,
        0.3308363,
        -0.24703345,
        0.23153955,
        0.019573798,
        0.107373096,
        0.097972244,
        0.09983208,
    ];
    let (one, mut exponents) = (s.splat(1.0), x);
    for x in &mut exponents {
        *x = s.mul(s.mul(*x, *x), s.splat(-0.5));
    }
    for (x, bell) in x.iter_mut().zip(s.exp_each(exponents)) {
        let t = s.div(one, s.mul_add(minus_magnitude(s, *x), s.splat(-0.25), one));
        let tail = s.mul(s.mul(bell, t), polynomial(s, TAIL, t));
        *x = s.mul(*x, s.select_at_most(*x, s.splat(0.0), tail, s.sub(one, tail)));
    }
    x
}

/// `cap * tanh(x / cap)`.
#[inline(always)]
pub(crate) fn soft_cap<S: Simd, const N: usize>(s: S, cap: f32, mut x: [S::Vector; N]) -> [S::Vector; N] {
    /// The series of `tanh(y) / y` in `y²`. It serves up to ¼, below which `1 - e^-2y` would lose digits.
    const SERIES: [f32; 5] = [62.0 / 2835.0, -17.0 / 315.0, 2.0 / 15.0, -1.0 / 3.0, 1.0];
    let (one, mut exponents) = (s.splat(1.0), x);
    for x in &mut exponents {
        *x = s.mul(minus_magnitude(s, *x), s.splat(2.0 / cap));
    }
    for (x, small) in x.iter_mut().zip(s.exp_each(exponents)) {
        let y = s.mul(*x, s.splat(cap.recip()));
        let (square, limit) = (s.mul(y, y), s.select_at_most(y, s.splat(0.0), s.splat(-cap), s.splat(cap)));
        let far = s.mul(limit, s.div(s.sub(one, small), s.add(one, small)));
        *x = s.select_at_most(square, s.splat(1.0 / 16.0), s.mul(*x, polynomial(s, SERIES, square)), far);
    }
    x
}
