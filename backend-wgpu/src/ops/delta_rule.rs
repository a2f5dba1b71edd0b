//! `DeltaRule`.

use everyarch_backend_api::ops::DeltaRule;
use everyarch_backend_api::{Error, ErrorKind, Result};

use super::{Lower, Lowering};

impl Lower for DeltaRule {
    fn lower(&self, _: &mut Lowering<'_>) -> Result<()> {
        Err(Error::new(ErrorKind::Unsupported, "this device has no DeltaRule kernel"))
    }
}
