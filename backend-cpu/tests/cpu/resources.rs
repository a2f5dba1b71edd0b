//! Memory, and calls that must be refused.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use everyarch_backend_api::blocks::BlockFormat;
use everyarch_backend_api::ops::{Norm, Recurrence};
use everyarch_backend_api::{
    Activation, Backend, BlockId, DType, Encoding, ErrorKind, Limits, Packing, Precision, Program,
    ProgramBuilder, Rank, Rows, Settings, Shard, StateGroup, StepResult, Weights,
};
use everyarch_backend_cpu::{Options, open_with, probe};

use crate::{ENCODINGS, LIMITS, VOCABULARY, compressed_model, model, prepare, run, step};

thread_local! {
    static ALLOCATIONS: Cell<usize> = const { Cell::new(0) };
}

struct Counting;

// SAFETY: the system's allocator does all the work.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promises are passed on.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller's promises are passed on.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

fn one_thread() -> Box<dyn Backend> {
    open_with(Options::default().threads(1)).unwrap()
}

fn allocations_in_steps(program: &Program) -> usize {
    let mut runner = one_thread().prepare(program, Weights::Random, &LIMITS, Settings::default()).unwrap();
    let steps = [0..1, 1..2, 2..600, 600..601, 601..620].map(|positions| step(program, positions));
    let mut results = StepResult::default();
    // The lists that hold results get their memory in the first steps.
    steps[..2].iter().for_each(|step| run(&mut runner, step, &mut results));
    let before = ALLOCATIONS.get();
    steps[2..].iter().for_each(|step| run(&mut runner, step, &mut results));
    ALLOCATIONS.get() - before
}

#[test]
fn a_step_allocates_nothing() {
    for encoding in ENCODINGS {
        assert_eq!(allocations_in_steps(&compressed_model(DType::F16, encoding)), 0, "{encoding:?}");
    }
}

#[test]
fn the_delta_rule_allocates_nothing() {
    let p = ProgramBuilder::new(DType::F16);
    let state = StateGroup { layers: 1, key_heads: 1, value_heads: 2, key_size: 24, value_size: 24, taps: 4 };
    let recurrence = Recurrence {
        layer: p.state_layer(state),
        convolution: p.gain(4 * state.channels()),
        log_rates: p.bias(2),
        step_biases: p.bias(2),
        norm: Norm { gain: p.gain(24), epsilon: 1e-6 },
        gate: Activation::Silu,
    };
    let input = p.input(Rows::Tokens, state.channels() + 2 * (24 + 2), Precision::Model);
    let _ = p.delta_rule(input, input, recurrence);
    assert_eq!(allocations_in_steps(&p.finish().unwrap()), 0);
}

/// What the backend takes for a matrix of 640 rows.
fn matrix_bytes(columns: usize, encoding: Encoding) -> usize {
    let p = ProgramBuilder::new(DType::BF16);
    let _ = p.linear(p.input(Rows::Tokens, columns, Precision::Model), p.encoded(640, columns, encoding));
    let needs = one_thread().footprint(&p.finish().unwrap(), &LIMITS, Settings::default()).unwrap();
    needs.weights.0 as usize
}

#[test]
fn a_matrix_of_integers_takes_its_codes_and_four_bytes_a_group() {
    for bits in [4, 8] {
        let bytes = matrix_bytes(1024, Encoding::Integer(Packing { bits, group: 128 }));
        assert_eq!(bytes, 640 * (1024 * bits / 8 + 1024 / 128 * 4));
    }
}

#[test]
fn a_matrix_in_blocks_takes_only_its_codes_factors_and_scales() {
    for format in BlockFormat::NAMED.into_iter().chain([128, BlockFormat::WHOLE_ROW].map(BlockFormat::fp8)) {
        for columns in [576, 1024] {
            let bytes = matrix_bytes(columns, Encoding::Blocks(format));
            assert_eq!(bytes, 640 * format.row_bits(columns) / 8, "{format:?}, {columns} columns");
        }
    }
}

#[test]
#[cfg(target_os = "linux")]
fn the_default_threads_follow_the_affinity_mask() {
    let confined = std::thread::spawn(|| {
        // SAFETY: zeros are an empty set, and its size is passed with it.
        unsafe {
            let mut cores = std::mem::zeroed();
            libc::CPU_SET(libc::sched_getcpu() as usize, &mut cores);
            assert_eq!(libc::sched_setaffinity(0, size_of_val(&cores), &cores), 0);
        }
        open_with(Options::default()).unwrap().info().detail.clone()
    });
    let detail = confined.join().unwrap();
    assert!(detail.ends_with(", 1 thread"), "{detail}");
}

#[test]
fn ranks_share_the_threads_and_the_memory() {
    let (whole, third) = (one_thread(), open_with(Options::default().threads(7).ranks(3)).unwrap());
    assert_eq!(third.memory().unwrap().total.0, whole.memory().unwrap().total.0 / 3);
    assert!(third.info().detail.ends_with(", 2 threads a rank"), "{}", third.info().detail);
    assert!(open_with(Options::default().ranks(0)).err().unwrap().message.contains("0 ranks"));
}

#[test]
fn shards_that_would_wait_for_ever_are_refused() {
    let shard = |index, width| {
        let p = ProgramBuilder::for_rank(DType::F16, Rank { index, count: 2 });
        let _ = p.embed_columns(p.matrix(8, width), 1.0, width);
        p.finish().unwrap()
    };
    let backend = open_with(Options::default().ranks(2)).unwrap();
    let (first, second, wider) = (shard(0, 16), shard(1, 16), shard(1, 32));
    for (programs, fault) in [
        (&[&first][..], "not opened for 1 ranks"),
        (&[&second, &first], "not the 2 shards"),
        (&[&first, &wider], "other collectives"),
    ] {
        let shards: Vec<_> =
            programs.iter().map(|program| Shard { program, weights: Weights::Random }).collect();
        let error = backend.prepare_shards(&shards, &LIMITS, Settings::default()).err().unwrap();
        assert!(error.message.contains(fault), "{error}");
    }
}

#[test]
fn a_tied_table_is_stored_once() {
    let p = ProgramBuilder::new(DType::BF16);
    let (table, declared) = (p.matrix(VOCABULARY, 96), 2 * VOCABULARY * 96);
    p.sample(p.full_linear(p.rms_norm(p.gather_residual(p.embed(table)), p.gain(96), 1e-5), table));
    let program = p.finish().unwrap();
    let stored = one_thread().footprint(&program, &LIMITS, Settings::default()).unwrap().weights.0 as usize;
    assert!((declared..declared + declared / 20).contains(&stored), "{stored} bytes for {declared}");
}

#[test]
#[cfg(target_os = "linux")]
fn a_large_cache_is_committed_only_where_it_is_used() {
    let backend = one_thread();
    let half = backend.memory().unwrap().total.0 / 2;
    let block = backend.footprint(&model(DType::F16), &LIMITS, Settings::default()).unwrap().block.0;
    let mut runner = prepare(&*backend, DType::F16, &Limits { blocks: (half / block) as usize, ..LIMITS });
    run(&mut runner, &step(&model(DType::F16), 0..100), &mut StepResult::default());
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let resident = status.lines().find_map(|line| line.strip_prefix("VmRSS:")?.strip_suffix("kB")).unwrap();
    assert!(resident.trim().parse::<u64>().unwrap() * 1024 < half / 2, "{resident} kB");
}

#[test]
#[cfg(target_os = "linux")]
fn discarding_blocks_forgets_them_and_no_others() {
    for encoding in ENCODINGS {
        let logprobs = |discarded: std::ops::Range<u32>| {
            let program = compressed_model(DType::F16, encoding);
            let mut runner =
                one_thread().prepare(&program, Weights::Random, &LIMITS, Settings::default()).unwrap();
            let mut results = StepResult::default();
            // The steps take their blocks from 63 down, and these two end in block 51.
            run(&mut runner, &step(&program, 0..200), &mut results);
            runner.discard(BlockId(discarded.start)..BlockId(discarded.end));
            run(&mut runner, &step(&program, 200..201), &mut results);
            format!("{results:?}")
        };
        assert_eq!(logprobs(0..51), logprobs(0..0), "{encoding:?}");
        assert_ne!(logprobs(51..u32::MAX), logprobs(0..0), "{encoding:?}");
    }
}

#[test]
fn limits_past_the_hosts_memory_are_refused() {
    let huge = [
        Limits { blocks: usize::MAX, ..LIMITS },
        Limits { tokens: usize::MAX, ..LIMITS },
        Limits { sequences: usize::MAX, ..LIMITS },
        Limits { outputs: usize::MAX, ..LIMITS },
        Limits { context: usize::MAX, ..LIMITS },
    ];
    for limits in huge {
        let refusal = one_thread().prepare(&model(DType::F16), Weights::Random, &limits, Settings::default());
        assert_eq!(refusal.err().map(|error| error.kind), Some(ErrorKind::OutOfMemory), "{limits:?}");
    }
}

#[test]
fn the_probe_and_the_backend_describe_one_device() {
    let (found, backend) = (probe(), one_thread());
    let memory = backend.memory().unwrap();
    assert_eq!((found.len(), &found[0].name, found[0].memory), (1, &backend.info().name, Some(memory.total)));
    assert!(memory.free.0 > 0 && memory.free <= memory.total, "{memory:?}");
    assert!(backend.info().detail.ends_with(", 1 thread"));
}
