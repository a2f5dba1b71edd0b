//! The driver's C interface. Each function has the name, signature and safety contract that the CUDA
//! Driver API gives it, with handles as integers.

#![allow(
    non_snake_case,
    missing_docs,
    clippy::missing_safety_doc,
    reason = "NVIDIA's manual documents these"
)]

/// Exports functions whose bodies return a `Result`.
macro_rules! driver_calls {
    ($(fn $name:ident($($argument:ident: $type:ty),* $(,)?) $body:block)*) => {$(
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn $name($($argument: $type),*) -> u32 {
            $crate::api::status(stringify!($name), || $body)
        }
    )*};
}

mod context;
mod cublas;
mod device;
mod errors;
mod memory;
mod module;
mod peer;
mod stream;
mod tensor_map;

pub use context::*;
pub use cublas::*;
pub use device::*;
pub use errors::*;
use everyarch_emulator_device::{Code, Error, Result};
pub use memory::*;
pub use module::*;
pub use peer::*;
pub use stream::*;
pub use tensor_map::*;

fn status(call: &str, body: impl FnOnce() -> Result) -> u32 {
    body().map_or_else(|error| error.report(call).code.0, |()| 0)
}

fn invalid_value(cause: impl Into<String>) -> Error {
    Error::violation(Code::INVALID_VALUE, cause)
}

/// Where a call puts a result. In C it is a pointer, which may wrongly be null.
pub type Out<'a, T> = Option<&'a mut std::mem::MaybeUninit<T>>;

fn put<T>(out: Out<T>, value: T) -> Result {
    out.ok_or_else(|| invalid_value("the pointer for a result is null"))?.write(value);
    Ok(())
}

fn not_null<T>(pointer: *const T, what: &str) -> Result {
    if pointer.is_null() { Err(invalid_value(format!("{what} is null"))) } else { Ok(()) }
}

fn check_flags(flags: u32, known: u32) -> Result {
    if flags & !known == 0 { Ok(()) } else { Err(invalid_value(format!("{flags:#x} has unknown flags"))) }
}
