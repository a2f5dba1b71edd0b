//! RMS norms of one row, or of one head.

use super::{LANES, Simd};

#[inline(always)]
pub(crate) fn inverse_rms<S: Simd>(s: S, values: &[f32], epsilon: f32) -> f32 {
    let mut squares = s.splat(0.0);
    for values in values.chunks(LANES) {
        let values = s.load_front(values, 0.0);
        squares = s.mul_add(values, values, squares);
    }
    (s.sum(squares) / values.len() as f32 + epsilon).sqrt().recip()
}

#[inline(always)]
pub(crate) fn rms_norm<S: Simd>(s: S, values: &[f32], gain: &[f32], epsilon: f32, out: &mut [f32]) {
    let scale = inverse_rms(s, values, epsilon);
    for ((out, value), gain) in out.iter_mut().zip(values).zip(gain) {
        *out = value * scale * gain;
    }
}
