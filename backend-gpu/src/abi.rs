//! The structs and constants that `kernels/ops` marks `EXPORT`, and explains. The build declares them here.

#![allow(dead_code, reason = "tests alone use some constants")]
#![allow(non_upper_case_globals, reason = "an enum's variants become constants")]

use bytemuck::{Pod, Zeroable};

use crate::DevicePointer;

include!(concat!(env!("OUT_DIR"), "/abi.rs"));

const _: () = assert!(BLOCK_TOKENS as usize == everyarch_backend_api::BLOCK_TOKENS);
const _: () = assert!(MAX_ALTERNATIVES as usize == everyarch_backend_api::MAX_TOP_LOGPROBS);

/// Elements from one row of a buffer or weight to the next. The padding holds zeros.
pub(crate) fn stride_of(width: usize) -> usize {
    width.next_multiple_of(ROW_ALIGNMENT as usize)
}
