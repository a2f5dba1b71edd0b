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

    fn needs(&self, target: Target<'_>) -> Needs {
        let thread_scratch = self.branch.map_or(0, |_| target.program.shape(self.out).width.div_ceil(LANES));
        Needs { thread_scratch, can_write_tiles: self.norm.is_some(), ..Needs::default() }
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
        let at_hand = |norm: Norm| (weights.vector(norm.gain), norm.epsilon);
        let branch = self.branch.map(|branch| (values.get(branch.value), branch.norms.map(at_hand)));
        let op = Operands {
            delta: delta.as_deref(),
            branch: branch.as_ref().map(|(value, norms)| (&**value, *norms)),
            delta_norm: self.delta_norm.map(at_hand),
            factor: self.factor.map(|factor| weights.vector(factor)[0]),
            norm: self.norm.map(at_hand),
        };
        if let (Some(tiling), Some((gain, epsilon))) = (launch.tiling, op.norm) {
            let out = Disjoint::new(out);
            return for_each_row(
                s,
                threads,
                residual,
                width,
                #[inline(always)]
                |row, residual, scratch| {
                    let tiled = tiling.row(row);
                    tiled.prefetch(s, &out, width / LANES);
                    op.update(s, row, residual, scratch.as_flattened_mut());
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
            |row, out, scratch| {
                // SAFETY: each row is visited once.
                let residual = unsafe { residual.part(row * width, width) };
                op.update(s, row, residual, scratch.as_flattened_mut());
                match op.norm {
                    Some((gain, epsilon)) => rms_norm(s, residual, gain, epsilon, out),
                    None => out.copy_from_slice(residual),
                }
            },
        )
    }
}

/// A norm's gain and its epsilon.
type Gains<'a> = (&'a [f32], f32);

struct Operands<'a> {
    delta: Option<&'a [f32]>,
    branch: Option<(&'a [f32], [Gains<'a>; 2])>,
    delta_norm: Option<Gains<'a>>,
    factor: Option<f32>,
    norm: Option<Gains<'a>>,
}

#[inline(always)]
fn add_normed<S: Simd>(s: S, sums: &mut [f32], terms: &[f32], (gain, epsilon): Gains<'_>) {
    let scale = inverse_rms(s, terms, epsilon);
    for ((sum, term), gain) in sums.iter_mut().zip(terms).zip(gain) {
        *sum += term * scale * gain;
    }
}

impl Operands<'_> {
    /// Brings one row of the stream up to date, and fetches the gain for the first.
    #[inline(always)]
    fn update<S: Simd>(&self, s: S, row: usize, residual: &mut [f32], scratch: &mut [f32]) {
        let width = residual.len();
        if let (0, Some((gain, _))) = (row, self.norm) {
            s.prefetch_all(gain.as_ptr(), width);
        }
        if let Some(delta) = self.delta {
            let mut delta = &delta[row * width..][..width];
            s.prefetch_all(delta.as_ptr(), width);
            if let Some((branch, [(gain, epsilon), second])) = self.branch {
                let sum = &mut scratch[..width];
                rms_norm(s, delta, gain, epsilon, sum);
                add_normed(s, sum, &branch[row * width..][..width], second);
                delta = sum;
            }
            if let Some(norm) = self.delta_norm {
                add_normed(s, residual, delta, norm);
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
