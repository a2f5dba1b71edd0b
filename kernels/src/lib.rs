//! Compiles the GPU kernels in `ops/` for each architecture in `arch/`, and embeds the results in
//! the backends. It runs at build time only, and knows nothing of models or drivers.
//!
//! Each backend crate commits its compressed images in `images/`, beside a manifest for each source with its
//! hash, so building the product needs only Rust.

mod abi;
mod audit;
mod compile;
mod embed;
mod manifest;
mod target;
mod toolchain;

pub use audit::{Verdict, check};
pub use compile::refresh;
pub use embed::{embed, export_abi};
pub use target::{Target, sources};

/// Why kernels could not be built or checked, with the fix where there is one.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Error(String);

type Result<T> = std::result::Result<T, Error>;

/// Names the file in an I/O error.
fn at<T>(path: &std::path::Path, result: std::io::Result<T>) -> Result<T> {
    result.map_err(|error| Error(format!("{}: {error}", path.display())))
}
