//! Measures an engine, its kernels or any server, predicts what a rig would do, and says what limits one.
//! Each report is text, or data to serialise.
//!
//! It never knows HTTP handlers or a vendor's driver.

mod amount;
mod batch;
pub mod compare;
mod datasheet;
mod floors;
pub mod kernels;
pub mod latency;
pub mod limit;
mod outside;
pub mod plan;
mod rates;
pub mod serve;
mod setup;
mod statistics;
pub mod trace;
mod wording;
pub mod workloads;

pub use floors::Coefficients;
pub use rates::Rates;
