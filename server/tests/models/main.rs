//! Whole models on a real backend, against an independent implementation in candle, and each family
//! against transformers.
//!
//! `EVERYARCH_TEST_DEVICE` names the backend: `cpu` (the default), `cuda`, `sm75`, `rocm` or `wgpu`.
//! All but `smollm2` are small enough to run under `ci/emulate`.

#[path = "../agreement/mod.rs"]
mod agreement;
mod batching;
mod comparison;
mod families;
mod gguf;
mod overflow;
mod random;
#[path = "../workloads/recipe.rs"]
mod recipe;
mod reference;
mod small;
mod smollm2;

use everyarch_engine::{
    Backend, Checkpoint, Engine, EngineOptions, Error, ErrorKind, Request, Result, Update,
};

fn device() -> Box<dyn Backend> {
    devices(1).unwrap_or_else(|error| panic!("{error}"))
}

fn devices(ranks: usize) -> Result<Box<dyn Backend>> {
    let name = std::env::var("EVERYARCH_TEST_DEVICE").unwrap_or_else(|_| "cpu".into());
    let cards = Vec::from_iter(0..ranks);
    match name.as_str() {
        "cpu" => everyarch_backend_cpu::open_ranks(ranks),
        "cuda" => everyarch_backend_cuda::open_ranks(&cards),
        "sm75" => everyarch_backend_sm75::open_ranks(&cards),
        "rocm" => everyarch_backend_rocm::open_ranks(&cards),
        "wgpu" if ranks == 1 => everyarch_backend_wgpu::open(0),
        "wgpu" => Err(Error::new(ErrorKind::Unsupported, "wgpu runs a model on one device")),
        _ => panic!("EVERYARCH_TEST_DEVICE is {name:?}, which is not a backend"),
    }
}

/// An engine with a small pool, whose steps are long enough for the many-row kernels.
fn start(backend: Box<dyn Backend>, checkpoint: &Checkpoint, set: impl FnOnce(&mut EngineOptions)) -> Engine {
    let mut options = EngineOptions::default();
    options.max_total_tokens = Some(512);
    options.max_batched_tokens = Some(80);
    options.max_num_seqs = Some(4);
    set(&mut options);
    Engine::start(backend, checkpoint, &options).unwrap_or_else(|error| panic!("{error}"))
}

/// Each request's updates, with all of them submitted together.
fn run(engine: &Engine, requests: &[Request]) -> Vec<Vec<Update>> {
    let generations = engine.submit_all(requests.to_vec()).unwrap();
    generations.into_iter().map(|generation| generation.map(Result::unwrap).collect()).collect()
}
