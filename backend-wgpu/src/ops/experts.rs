//! `Experts`.

use everyarch_backend_api::ops::Experts;
use everyarch_backend_api::{Error, ErrorKind, Result};

use super::{Lower, Lowering};

impl Lower for Experts {
    fn lower(&self, _: &mut Lowering<'_>) -> Result<()> {
        Err(Error::new(ErrorKind::Unsupported, "this device has no Experts kernel"))
    }
}
