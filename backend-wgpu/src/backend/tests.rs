//! Faults that can only be planted from inside the crate.

use everyarch_backend_api::conformance::{Outcome, Scale, cases};
use everyarch_backend_api::{
    BlockId, Cache, ErrorKind, KvGroup, Masks, Precision, ProgramBuilder, Rope, Rows, Runner, SlotId, Step,
    StepResult, Weights,
};

use super::*;
use crate::adapters;
use crate::kernel::{Kernel, kernel};

const LIMITS: Limits = Limits { tokens: 40, sequences: 1, outputs: 1, context: 48, blocks: 3 };

fn backend() -> WgpuBackend {
    let adapter = adapters::select(0).unwrap_or_else(|error| panic!("these tests need Vulkan: {error}"));
    WgpuBackend::open(adapter, Options::default()).unwrap()
}

/// Puts a mistake in the layer's kernels of this name, before the self-test has seen them.
fn plant(backend: &mut WgpuBackend, name: &str, right: &str, wrong: &str) {
    let untried = backend.self_tests.take();
    layer(backend).unwrap();
    backend.self_tests = untried;
    let gpu = &backend.gpu;
    for (kernel, pipeline) in
        gpu.pipelines.lock().unwrap().iter_mut().filter(|(kernel, _)| kernel.name == name)
    {
        let source = kernel.source(gpu.device.features());
        assert!(source.contains(right), "{name} no longer has `{right}`");
        *pipeline = gpu.compile(name, &source.replace(right, wrong)).unwrap();
    }
}

fn layer(backend: &WgpuBackend) -> Result<Runner> {
    let p = ProgramBuilder::new(DType::BF16);
    let cache = p.kv_group(KvGroup::new(1, 1, 1, Rope::new(vec![0.1; 32])));
    let qkv = p.linear(p.input(Rows::Tokens, 64, Precision::Model), p.matrix(3 * 64, 64));
    _ = p.attention(p.rope_and_cache(qkv, cache.layer(0)));
    backend.prepare(&p.finish()?, Weights::Random, &LIMITS, Settings::default())
}

fn step() -> Step {
    let mut step = Step::default();
    step.push_sequence(SlotId(0), 0, &[0; 40], [(Cache::FULL, &[0, 1, 2].map(BlockId)[..])]);
    step
}

fn kernels_of_a_step(backend: &WgpuBackend) -> Vec<String> {
    let mut runner = layer(backend).unwrap();
    runner.profile(&step(), &mut StepResult::default()).unwrap();
    assert_eq!(runner.form(), Form::Plain);
    runner.kernels().into_iter().map(|used| used.kernel).collect()
}

#[test]
fn a_wrong_linear_gives_way_to_its_plain_form_and_attention_stays_tuned() {
    let mut backend = backend();
    plant(&mut backend, "linear_tiled", "next < args.packs", "next + 1u < args.packs");
    assert_eq!(kernels_of_a_step(&backend), ["linear_plain", "attention_tiled"]);

    // The suite's only complaint is the form: it compares the values first.
    let case =
        cases(&[DType::BF16], Scale::Tiny).into_iter().find(|case| case.matches("129x131x203")).unwrap();
    let outcome = case.run(&backend, Settings::default());
    assert!(
        matches!(&outcome, Outcome::Mismatch(why) if why.contains("the Plain linear_plain ran")),
        "{outcome}"
    );
}

#[test]
fn a_wrong_attention_gives_way_to_its_plain_form_and_linear_stays_tuned() {
    let mut backend = backend();
    plant(&mut backend, "attention_tiled", "sums[e] *= shrink;", "");
    assert_eq!(kernels_of_a_step(&backend), ["linear_tiled", "attention_plain"]);
}

#[test]
fn a_lost_device_is_an_error_from_every_call() {
    let backend = backend();
    let mut runner = layer(&backend).unwrap();
    runner.forward(&step()).unwrap();
    runner.sample(&Masks::default()).unwrap();
    backend.gpu.device.destroy();
    let error = runner.wait(&mut StepResult::default()).unwrap_err();
    assert!(error.kind == ErrorKind::Device && error.message.contains("was lost"), "{error}");
    assert_eq!(runner.forward(&step()).unwrap_err().kind, ErrorKind::Device);
    assert_eq!(layer(&backend).err().unwrap().kind, ErrorKind::Device);
}

#[test]
fn what_wgpu_refuses_is_an_error_that_leaves_the_device_usable() {
    let gpu = backend().gpu;
    assert_eq!(gpu.storage(1 << 60).unwrap_err().kind, ErrorKind::Device);
    let error = gpu.pipeline(&Kernel::new("gather_rows", "fn main(")).unwrap_err();
    assert!(error.message.contains("gather_rows"), "{error}");
    gpu.pipeline(&kernel!("gather_rows")).unwrap();
}
