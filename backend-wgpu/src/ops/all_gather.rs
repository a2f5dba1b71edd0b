//! A collective, which only a program with several ranks has.

use everyarch_backend_api::Result;
use everyarch_backend_api::ops::AllGather;

use super::{Lower, Lowering};
use crate::refusals;

impl Lower for AllGather {
    fn lower(&self, _: &mut Lowering<'_>) -> Result<()> {
        Err(refusals::tensor_parallelism())
    }
}
