//! `AllGather`.

use everyarch_backend_api::Result;
use everyarch_backend_api::ops::AllGather;

use super::{Launch, Lower};
use crate::executor::Device;
use crate::format::Format;
use crate::simd::Simd;
use crate::threads::for_each_row;

impl Lower for AllGather {
    type State = ();

    fn run<S: Simd, F: Format>(&self, (): &mut (), device: &mut Device<S, F>, _: Launch<'_>) -> Result<()> {
        let Device { simd, threads, link, values, .. } = device;
        let (part, width) = (values.width(self.input), values.width(self.out));
        link.meet(&values.get(self.input))?;
        for_each_row(*simd, threads, &mut values.get_mut(self.out), width, |row, out, _| {
            for (rank, out) in out.chunks_mut(part).enumerate() {
                out.copy_from_slice(&link.part(rank)[row * part..][..out.len()]);
            }
        })
    }
}
