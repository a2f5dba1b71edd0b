//! `Multiply`.

use everyarch_backend_api::Result;
use everyarch_backend_api::ops::Multiply;

use super::{Launch, Lower};
use crate::executor::Device;
use crate::format::Format;
use crate::simd::{LANES, Simd, activation};
use crate::threads::for_each_row;

impl Lower for Multiply {
    type State = ();

    fn run<S: Simd, F: Format>(&self, (): &mut (), device: &mut Device<S, F>, _: Launch<'_>) -> Result<()> {
        let Device { simd, threads, values, .. } = device;
        let (input, factors) = (&*values.get(self.input), &*values.get(self.factors));
        let (s, width, stride) = (*simd, values.width(self.out), values.width(self.factors));
        for_each_row(
            s,
            threads,
            &mut values.get_mut(self.out),
            width,
            #[inline(always)]
            |row, out, _| {
                let (input, factors) = (&input[row * width..], &factors[row * stride + self.first_column..]);
                for (index, out) in out.chunks_mut(LANES).enumerate() {
                    let [value, factor] =
                        [&input[index * LANES..][..out.len()], &factors[index * LANES..][..out.len()]];
                    let [factor] = activation::apply(s, self.activation, [s.load_front(factor, 0.0)]);
                    s.store_front(s.mul(s.load_front(value, 0.0), factor), out);
                }
            },
        )
    }
}
