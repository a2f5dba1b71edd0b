//! `Multiply`.

use everyarch_backend_api::Result;
use everyarch_backend_api::ops::Multiply;

use super::{Launch, Lower};
use crate::executor::Device;
use crate::format::Format;
use crate::simd::Simd;
use crate::threads::for_each_row;

impl Lower for Multiply {
    type State = ();

    fn run<S: Simd, F: Format>(&self, (): &mut (), device: &mut Device<S, F>, _: Launch<'_>) -> Result<()> {
        let Device { simd, threads, values, .. } = device;
        let (input, factors) = (&*values.get(self.input), &*values.get(self.factors));
        let (width, stride) = (values.width(self.out), values.width(self.factors));
        for_each_row(
            *simd,
            threads,
            &mut values.get_mut(self.out),
            width,
            #[inline(always)]
            |row, out, _| {
                let (input, factors) = (&input[row * width..], &factors[row * stride + self.first_column..]);
                for ((out, value), factor) in out.iter_mut().zip(input).zip(factors) {
                    *out = value * factor;
                }
            },
        )
    }
}
