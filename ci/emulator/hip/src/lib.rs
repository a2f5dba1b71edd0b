//! A stand-in `libamdhip64`. It checks each launch against the real code object's metadata, then runs the
//! kernel's own source, compiled for the host, with one fiber for each lane and every access checked.
//!
//! This crate never knows what a kernel computes. docs/internals/emulator.md says what it can and cannot see.

mod api;
mod code_object;
mod host;
mod machine;

pub use api::*;
