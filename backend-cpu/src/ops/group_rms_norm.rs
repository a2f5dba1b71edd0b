//! `GroupRmsNorm`.

use everyarch_backend_api::Result;
use everyarch_backend_api::ops::GroupRmsNorm;

use super::{Launch, Lower};
use crate::executor::Device;
use crate::format::Format;
use crate::simd::Simd;
use crate::simd::norm::inverse_rms;
use crate::threads::for_each_row;

impl Lower for GroupRmsNorm {
    type State = ();

    fn run<S: Simd, F: Format>(&self, (): &mut (), device: &mut Device<S, F>, _: Launch<'_>) -> Result<()> {
        let Device { simd, threads, weights, values, .. } = device;
        let (s, gain, width) = (*simd, weights.vector(self.norm.gain), values.width(self.values));
        for_each_row(
            s,
            threads,
            &mut values.get_mut(self.values),
            width,
            #[inline(always)]
            |_, row, _| {
                for group in row[self.first_column..].chunks_exact_mut(gain.len()).take(self.groups) {
                    let scale = inverse_rms(s, group, self.norm.epsilon);
                    for (value, gain) in group.iter_mut().zip(gain) {
                        *value = *value * scale * gain;
                    }
                }
            },
        )
    }
}
