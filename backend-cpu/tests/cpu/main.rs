//! The CPU backend through its public interface. `levels` has what depends on the processor.

#[path = "../layer/mod.rs"]
mod layer;
mod resources;
mod results;

use everyarch_backend_api::{Backend, DType, Limits, Program, Runner, Settings, Weights};

use self::layer::{ENCODINGS, LIMITS, VOCABULARY, compressed_model, run, step};

fn model(dtype: DType) -> Program {
    compressed_model(dtype, ENCODINGS[0])
}

fn prepare(backend: &dyn Backend, dtype: DType, limits: &Limits) -> Runner {
    backend.prepare(&model(dtype), Weights::Random, limits, Settings::default()).unwrap()
}
