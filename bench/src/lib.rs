//! Measures an engine, its kernels or any server, and predicts what other hardware would do. Each report is
//! text, or data to serialise.
//!
//! It never knows HTTP handlers or a vendor's driver, and a running server does not need it.

mod batch;
pub mod compare;
pub mod kernels;
pub mod latency;
pub mod plan;
pub mod serve;
mod setup;
mod statistics;
mod untrusted;
pub mod workloads;
