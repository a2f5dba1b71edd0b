//! `GatherRows`, on one thread: there are few outputs.

use everyarch_backend_api::Result;
use everyarch_backend_api::ops::GatherRows;

use super::{Launch, Lower};
use crate::executor::Device;
use crate::format::Format;
use crate::simd::Simd;

impl Lower for GatherRows {
    type State = ();

    fn run<S: Simd, F: Format>(
        &self,
        (): &mut (),
        device: &mut Device<S, F>,
        launch: Launch<'_>,
    ) -> Result<()> {
        let values = &device.values;
        let (input, mut out, width) =
            (values.get(self.input), values.get_mut(self.out), values.width(self.out));
        for (output, out) in launch.step.outputs.iter().zip(out.chunks_exact_mut(width)) {
            out.copy_from_slice(&input[output.row * width..][..width]);
        }
        Ok(())
    }
}
