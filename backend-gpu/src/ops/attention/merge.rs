//! Which launch merges the parts of a split context.

use std::fmt;

use everyarch_backend_api::{Form, KvGroup, OpKind, Result};

use super::planner::cache_suffix;
use crate::device::Kernel;
use crate::lowering::Lowering;
use crate::setting;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Merge {
    /// The last block to finish a part does it, after a fence and an atomic count.
    Fused,
    /// A launch of its own does it, which on some cards costs less than those.
    Separate,
}

impl Merge {
    pub(super) const ALL: [Self; 2] = [Self::Fused, Self::Separate];

    /// What the user asked for, if anything.
    pub(crate) fn from_environment() -> Result<Option<Self>> {
        let named = |text: &str| Self::ALL.into_iter().find(|merge| merge.to_string() == text);
        setting("EVERYARCH_ATTENTION_MERGE", "fused or separate", named)
    }
}

impl fmt::Display for Merge {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(["fused", "separate"][*self as usize])
    }
}

/// Decode's two kernels with a separate merge.
#[derive(Clone, Copy, Debug)]
pub(super) struct SeparateKernels {
    pub(super) decode: Kernel,
    pub(super) merge: Kernel,
}

impl SeparateKernels {
    /// The group must have tuned kernels.
    pub(super) fn new(cx: &Lowering<'_>, group: &KvGroup) -> Result<Self> {
        let get = |stem: &str| {
            let kernel =
                cx.kernel(&format!("attention_{stem}_h{}{}", group.key_size, cache_suffix(group.format)));
            kernel.map(|kernel| kernel.serving(OpKind::Attention, Form::Tuned))
        };
        Ok(Self { decode: get("decode_unmerged")?, merge: get("merge")? })
    }
}
