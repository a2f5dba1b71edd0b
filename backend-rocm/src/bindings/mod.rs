//! HIP's C interface, as bindgen writes it for loading at run time.
//!
//! Any symbol may be missing, so calls go through `runtime::call!`.

#![allow(
    dead_code,
    non_camel_case_types,
    non_snake_case,
    unreachable_pub,
    unsafe_op_in_unsafe_fn,
    clippy::all,
    reason = "generated, with HIP's own names"
)]

// The enums have hundreds of members, and the struct has two layouts. hip.h picks what is used.
pub type hipError_t = u32;
pub type hipDeviceAttribute_t = u32;
pub type hipStreamCaptureMode = u32;
pub type hipDeviceProp_t = std::ffi::c_void;

include!("generated.rs");

#[cfg(test)]
impl Hip {
    pub fn exports(&self, function: &str) -> bool {
        // SAFETY: the symbol is never used.
        unsafe { self.__library.get::<*const ()>(function.as_bytes()) }.is_ok()
    }
}
