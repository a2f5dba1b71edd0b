//! What the backend says about its adapter, and what it does at the edges of one.

use everyarch_backend_api::blocks::BlockFormat;
use everyarch_backend_api::{
    Backend, BlockId, Bytes, DType, Encoding, ErrorKind, KvFormat, KvGroup, Limits, Masks, Packing,
    Precision, Probe, ProgramBuilder, Rank, Rope, Rows, Runner, Settings, Shard, SlotId, Step, StepResult,
    Weights,
};
use everyarch_backend_wgpu::probe;

use crate::open;

fn limits(tokens: usize) -> Limits {
    Limits { tokens, sequences: 1, outputs: 1, context: tokens, blocks: tokens.div_ceil(16) }
}

fn run(runner: &mut Runner, tokens: &[u32]) {
    let mut step = Step::default();
    let blocks: Vec<_> = (0..tokens.len() as u32).map(BlockId).collect();
    step.push_sequence(
        SlotId(0),
        0,
        tokens,
        runner.program().caches().iter().map(|&cache| (cache, &blocks[..])),
    );
    runner.forward(&step).unwrap();
    runner.sample(&Masks::default()).unwrap();
    runner.wait(&mut StepResult::default()).unwrap();
}

/// A gated product of 40 embedded tokens with random weights, and how many launches it took.
fn gated_product(backend: &dyn Backend) -> (Vec<f32>, u64) {
    let p = ProgramBuilder::new(DType::BF16);
    let normed = p.rms_norm(p.embed(p.matrix(100, 64)), p.gain(64), 1e-5);
    let out = p.gated_linear(normed, p.matrix(100, 64));
    let mut runner =
        backend.prepare(&p.finish().unwrap(), Weights::Random, &limits(40), Settings::default()).unwrap();
    run(&mut runner, &(60..100).collect::<Vec<_>>());
    (Probe(&mut runner).read(out, 40).unwrap(), runner.kernels().iter().map(|used| used.launches).sum())
}

#[test]
fn probe_lists_the_adapter_that_opens_with_its_memory() {
    let backend = open(|_| {});
    let (found, memory) = (&probe()[0], backend.memory().unwrap());
    assert_eq!((found.index, &found.name, found.memory), (Some(0), &backend.info().name, Some(memory.total)));
    assert_eq!(found.software, found.name.starts_with("llvmpipe"));
    assert!(found.problem.is_none() && Bytes(0) < memory.free && memory.free <= memory.total);
}

#[test]
fn an_adapter_that_is_not_there_is_refused() {
    let error = everyarch_backend_wgpu::open(99).err().unwrap();
    assert!(
        error.kind == ErrorKind::Unsupported && error.message.contains("no Vulkan adapter 99"),
        "{error}"
    );
}

#[test]
fn splitting_multiplies_the_launches_and_changes_no_bit() {
    let (whole, launches) = gated_product(&*open(|_| {}));
    assert!(launches == 1 && whole.iter().all(|&value| value != 0.0));
    // 5,120 bytes hold 20 rows of activations and 40 of weights: two bands by three parts.
    assert_eq!(gated_product(&*open(|options| options.binding_limit = Some(Bytes(5120)))), (whole, 6));
}

#[test]
fn more_rows_than_one_launch_can_number_are_all_computed() {
    const ROWS: usize = 65_540;
    let p = ProgramBuilder::new(DType::BF16);
    let out = p.embed(p.matrix(7, 1)).value();
    let mut runner = open(|_| {})
        .prepare(&p.finish().unwrap(), Weights::Random, &limits(ROWS), Settings::default())
        .unwrap();
    run(&mut runner, &(0..7).cycle().take(ROWS).collect::<Vec<_>>());
    let values = Probe(&mut runner).read(out, ROWS).unwrap();
    assert!(values[0] != values[1] && (0..ROWS).all(|row| values[row] == values[row % 7]));
}

#[test]
fn a_cache_in_more_parts_than_can_be_bound_is_refused_with_a_size_that_fits() {
    let p = ProgramBuilder::new(DType::BF16);
    let cache = p.kv_group(KvGroup::new(1, 1, 1, Rope::new(vec![0.1; 32])));
    _ = p.rope_and_cache(p.input(Rows::Tokens, 3 * 64, Precision::Model), cache.layer(0));
    let backend = open(|options| options.binding_limit = Some(Bytes(4096)));
    let limits = Limits { blocks: u32::MAX as usize, ..limits(16) };
    let error =
        backend.prepare(&p.finish().unwrap(), Weights::Random, &limits, Settings::default()).err().unwrap();
    assert!(
        error.kind == ErrorKind::Unsupported && error.to_string().contains("--max-total-tokens"),
        "{error}"
    );
}

#[test]
fn an_embedding_table_of_more_than_4_gib_is_taken_at_its_own_size() {
    let p = ProgramBuilder::new(DType::BF16);
    _ = p.embed(p.matrix(262_144, 10_752));
    let footprint = open(|_| {}).footprint(&p.finish().unwrap(), &limits(16), Settings::default()).unwrap();
    assert_eq!(footprint.weights, Bytes(262_144 * 10_752 * 2));
}

#[test]
fn the_cache_takes_16_or_8_bits_an_element() {
    let backend = open(|_| {});
    // A key and a value of 64 elements, and in int8 their two scales.
    for (format, token_bytes) in [(KvFormat::Model, 2 * 64 * 2), (KvFormat::Int8, 2 * (64 + 4))] {
        let p = ProgramBuilder::new(DType::BF16);
        let mut group = KvGroup::new(4, 1, 1, Rope::new(vec![0.1; 32]));
        group.format = format;
        _ = p.rope_and_cache(p.input(Rows::Tokens, 3 * 64, Precision::Model), p.kv_group(group).layer(0));
        let (program, limits) = (p.finish().unwrap(), Limits { blocks: 16_384, ..limits(16) });
        // 16 tokens, in 4 layers.
        let block = Bytes(16 * token_bytes * 4);
        assert_eq!(backend.footprint(&program, &limits, Settings::default()).unwrap().block, block);
    }
}

#[test]
fn weights_stay_packed() {
    let backend = open(|_| {});
    for (encoding, bits) in [
        (Encoding::Integer(Packing { bits: 4, group: 128 }), 4.1875),
        (Encoding::Integer(Packing { bits: 8, group: 32 }), 8.75),
        (Encoding::W8A8, 8.0 + 32.0 / 4096.0),
        (Encoding::Blocks(BlockFormat::fp8(128)), 8.25),
        (Encoding::Blocks(BlockFormat::NVFP4), 4.5 + 32.0 / 4096.0),
        (Encoding::Blocks(BlockFormat::MXFP4), 4.25 + 32.0 / 4096.0),
        (Encoding::Blocks(BlockFormat::Q2_K), 3.125),
        (Encoding::Blocks(BlockFormat::Q4_K), 4.625),
        (Encoding::Blocks(BlockFormat::Q5_0), 5.5),
        (Encoding::Blocks(BlockFormat::Q6_K), 6.5625),
    ] {
        let p = ProgramBuilder::new(DType::BF16);
        _ = p.linear(p.input(Rows::Tokens, 4096, Precision::Model), p.encoded(64, 4096, encoding));
        let footprint = backend.footprint(&p.finish().unwrap(), &limits(16), Settings::default()).unwrap();
        assert_eq!(8.0 * footprint.weights.0 as f64 / (64.0 * 4096.0), bits, "{encoding:?}");
    }
}

#[test]
fn tensor_parallelism_is_refused_with_the_fix() {
    let p = ProgramBuilder::for_rank(DType::F16, Rank { index: 0, count: 2 });
    _ = p.all_reduce(p.input(Rows::Tokens, 8, Precision::Full));
    let (backend, program, settings) = (open(|_| {}), p.finish().unwrap(), Settings::default());
    let planned = backend.footprint(&program, &limits(16), settings).err();
    let shards = [Shard { program: &program, weights: Weights::Random }];
    for error in [planned, backend.load(&shards, &limits(16), settings).err()] {
        let error = error.unwrap();
        assert!(
            error.kind == ErrorKind::Unsupported && error.message.contains("tensor parallelism"),
            "{error}"
        );
        assert!(error.help.is_some_and(|help| help.contains("drop -tp")));
    }
}
