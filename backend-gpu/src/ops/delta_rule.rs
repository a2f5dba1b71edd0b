//! `DeltaRule`.

use everyarch_backend_api::ops::DeltaRule;
use everyarch_backend_api::{Error, ErrorKind, Result};

use crate::lowering::{Lowered, Lowering};

pub(super) fn lower(_: DeltaRule, _: &mut Lowering<'_>) -> Result<Lowered> {
    Err(Error::new(ErrorKind::Unsupported, "this device has no DeltaRule kernel"))
}
