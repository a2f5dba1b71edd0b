//! `AddRmsNorm`. A row goes through all its passes while it is in the first-level cache.

use everyarch_backend_api::Result;
use everyarch_backend_api::ops::{AddRmsNorm, Norm};

use super::{Launch, Lower, Needs, Target};
use crate::executor::Device;
use crate::format::Format;
use crate::memory::Disjoint;
use crate::simd::norm::{inverse_rms, rms_norm};
use crate::simd::{LANES, Simd};
use crate::threads::for_each_row;

impl Lower for AddRmsNorm {
    type State = ();

    fn needs(&self, _: Target<'_>) -> Needs {
        Needs { can_write_tiles: self.norm.is_some(), ..Needs::default() }
    }

    fn run<S: Simd, F: Format>(
        &self,
        (): &mut (),
        device: &mut Device<S, F>,
        launch: Launch<'_>,
    ) -> Result<()> {
        let Device { simd, threads, weights, values, .. } = device;
        let (s, width, delta) = (*simd, values.width(self.out), self.delta.map(|delta| values.get(delta)));
        let (residual, out) = (&mut *values.get_mut(self.residual), &mut *values.get_mut(self.out));
        let at_hand = |norm: Option<Norm>| norm.map(|norm| (weights.vector(norm.gain), norm.epsilon));
        let op = Operands {
            delta: delta.as_deref(),
            delta_norm: at_hand(self.delta_norm),
            factor: self.factor.map(|factor| weights.vector(factor)[0]),
            norm: at_hand(self.norm),
        };
        if let (Some(tiling), Some((gain, epsilon))) = (launch.tiling, op.norm) {
            let out = Disjoint::new(out);
            return for_each_row(
                s,
                threads,
                residual,
                width,
                #[inline(always)]
                |row, residual, _| {
                    let tiled = tiling.row(row);
                    tiled.prefetch(s, &out, width / LANES);
                    op.update(s, row, residual);
                    let scale = s.splat(inverse_rms(s, residual, epsilon));
                    for (vector, (values, gain)) in
                        residual.as_chunks().0.iter().zip(gain.as_chunks().0).enumerate()
                    {
                        // SAFETY: each row is visited once.
                        unsafe {
                            tiled.store(s, &out, vector, s.mul(s.mul(s.load(values), scale), s.load(gain)))
                        };
                    }
                },
            );
        }
        let residual = Disjoint::new(residual);
        for_each_row(
            s,
            threads,
            out,
            width,
            #[inline(always)]
            |row, out, _| {
                // SAFETY: each row is visited once.
                let residual = unsafe { residual.part(row * width, width) };
                op.update(s, row, residual);
                match op.norm {
                    Some((gain, epsilon)) => rms_norm(s, residual, gain, epsilon, out),
                    None => out.copy_from_slice(residual),
                }
            },
        )
    }
}

/// Each norm is its gain and its epsilon.
struct Operands<'a> {
    delta: Option<&'a [f32]>,
    delta_norm: Option<(&'a [f32], f32)>,
    factor: Option<f32>,
    norm: Option<(&'a [f32], f32)>,
}

impl Operands<'_> {
    /// Brings one row of the stream up to date, and fetches the gain for the first.
    #[inline(always)]
    fn update<S: Simd>(&self, s: S, row: usize, residual: &mut [f32]) {
        let width = residual.len();
        if let (0, Some((gain, _))) = (row, self.norm) {
            s.prefetch_all(gain.as_ptr(), width);
        }
        if let Some(delta) = self.delta {
            let delta = &delta[row * width..][..width];
            s.prefetch_all(delta.as_ptr(), width);
            if let Some((gain, epsilon)) = self.delta_norm {
                let scale = inverse_rms(s, delta, epsilon);
                for ((value, delta), gain) in residual.iter_mut().zip(delta).zip(gain) {
                    *value += delta * scale * gain;
                }
            } else {
                for (value, delta) in residual.iter_mut().zip(delta) {
                    *value += delta;
                }
            }
        }
        if let Some(factor) = self.factor {
            for value in residual {
                *value *= factor;
            }
        }
    }
}
