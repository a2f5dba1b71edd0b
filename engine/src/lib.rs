//! The inference engine: it opens a [`Checkpoint`], runs it on a [`Backend`], and turns each
//! [`Request`] into a stream of tokens.
//!
//! It never knows HTTP or a vendor. An [`Engine`] works on token ids alone; tokenizing, templates and
//! stop strings are applied around it.
//!
//! ```no_run
//! use everyarch_engine::{Checkpoint, CheckpointOptions, Engine, EngineOptions, Request};
//!
//! # fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let checkpoint = Checkpoint::open("HuggingFaceTB/SmolLM2-135M-Instruct", &CheckpointOptions::default())?;
//! let engine = Engine::start(everyarch_backend_cpu::open()?, &checkpoint, &EngineOptions::default())?;
//! let mut request = Request::new(vec![504, 3575, 282, 4649, 314]);
//! request.max_tokens = Some(16);
//! for update in engine.submit(request)? {
//!     println!("{:?}", update?.token);
//! }
//! # Ok(())
//! # }
//! ```

mod checkpoint;
pub mod cost;
mod engine;
mod model;
#[cfg(test)]
mod mutation;
mod request;
mod scheduler;
pub mod text;
mod update;

pub use checkpoint::{CheckpointOptions, GenerationDefaults, GenerationSource, LoadFormat, Quantization};
pub use cost::{Cost, CostModel};
pub use engine::{
    Engine, EngineInfo, EngineOptions, Generation, Histogram, Hold, Kernels, Latencies, Sizing, Stats, Trace,
    TracedStep, Tracing,
};
pub use everyarch_backend_api::{
    Backend, Bytes, DType, DeviceInfo, Error, ErrorKind, Form, KernelUse, KvFormat, Result, TokenId, Work,
};
pub use model::{Checkpoint, ModelConfig};
pub use request::{Request, RequestError};
pub use scheduler::{KvPool, Simulation};
pub use update::{FinishReason, Logprobs, Update};
