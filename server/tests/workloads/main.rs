//! Small checkpoints in each workload's family and format, served by the binary and compared with
//! transformers. `ci/fixtures/workloads.py` writes `cases/`, and `cargo build --release --workspace` makes
//! the stand-in drivers of the emulated rigs.

#[path = "../agreement/mod.rs"]
mod agreement;
mod case;
mod mistakes;
mod recipe;
mod rigs;
mod server;
mod torch_file;
mod variants;
