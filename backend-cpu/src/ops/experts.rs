//! `Experts`.

use everyarch_backend_api::ops::Experts;
use everyarch_backend_api::{Error, ErrorKind, Result};

use super::{Launch, Lower};
use crate::executor::Device;
use crate::format::Format;
use crate::simd::Simd;

impl Lower for Experts {
    type State = ();

    fn run<S: Simd, F: Format>(&self, (): &mut (), _: &mut Device<S, F>, _: Launch<'_>) -> Result<()> {
        Err(Error::new(ErrorKind::Unsupported, "this device has no Experts kernel"))
    }
}
