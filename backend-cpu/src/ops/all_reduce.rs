//! `AllReduce`. Every rank adds in rank order, so all get the same bits.

use everyarch_backend_api::Result;
use everyarch_backend_api::ops::AllReduce;

use super::{Launch, Lower};
use crate::executor::Device;
use crate::format::Format;
use crate::simd::Simd;
use crate::threads::for_each_row;

impl Lower for AllReduce {
    type State = ();

    fn run<S: Simd, F: Format>(&self, (): &mut (), device: &mut Device<S, F>, _: Launch<'_>) -> Result<()> {
        let Device { simd, threads, link, values, .. } = device;
        let (sums, width) = (&mut *values.get_mut(self.values), values.width(self.values));
        link.meet(sums)?;
        for_each_row(
            *simd,
            threads,
            sums,
            width,
            #[inline(always)]
            |row, sums, _| {
                sums.copy_from_slice(&link.part(0)[row * width..][..width]);
                for rank in 1..link.ranks() {
                    for (sum, term) in sums.iter_mut().zip(&link.part(rank)[row * width..]) {
                        *sum += term;
                    }
                }
            },
        )
    }
}
