//! `Experts`.

use everyarch_backend_api::ops::Experts;
use everyarch_backend_api::{Error, ErrorKind, Result};

use crate::lowering::{Lowered, Lowering};

pub(super) fn lower(_: Experts, _: &mut Lowering<'_>) -> Result<Lowered> {
    Err(Error::new(ErrorKind::Unsupported, "this device has no Experts kernel"))
}
