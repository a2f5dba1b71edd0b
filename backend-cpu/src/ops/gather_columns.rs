//! `GatherColumns`.

use everyarch_backend_api::Result;
use everyarch_backend_api::ops::GatherColumns;

use super::{Launch, Lower};
use crate::executor::Device;
use crate::format::Format;
use crate::simd::Simd;
use crate::threads::for_each_row;

impl Lower for GatherColumns {
    type State = ();

    fn run<S: Simd, F: Format>(&self, (): &mut (), device: &mut Device<S, F>, _: Launch<'_>) -> Result<()> {
        let Device { simd, program, threads, values, .. } = device;
        let (input, width, order) =
            (&*values.get(self.input), values.width(self.input), program.order(self.order));
        for_each_row(*simd, threads, &mut values.get_mut(self.out), order.len(), |row, out, _| {
            let input = &input[row * width..][..width];
            for (out, &column) in out.iter_mut().zip(order) {
                // `NO_COLUMN` is past the end of any row.
                *out = input.get(column as usize).copied().unwrap_or(0.0);
            }
        })
    }
}
