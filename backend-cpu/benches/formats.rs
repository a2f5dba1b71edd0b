//! The speed of `Linear` in each encoding: decode as a share of a plain read of the matrix, and prefill as a share of
//! the peak arithmetic. The weights are random, and too large for a cache.
//!
//! `cargo bench -p everyarch-backend-cpu --bench formats -- [NAME...]` takes names such as `q4_k`.
//! `EVERYARCH_CPU_THREADS` and `EVERYARCH_CPU_LEVEL` apply.

use everyarch_backend_api::blocks::BlockFormat;
use everyarch_backend_api::{
    Backend, DType, Encoding, Limits, Packing, Precision, Probe, ProgramBuilder, Result, Rows, Settings,
    SlotId, Step, StepResult, Weights,
};

const SIDE: usize = 4096;
const MATRICES: usize = 20;
/// The rows in a step, and how many times it runs.
const STEPS: [(usize, usize); 3] = [(1, 30), (4, 6), (128, 1)];

fn main() -> Result<()> {
    let names: Vec<_> = std::env::args().skip(1).filter(|argument| !argument.starts_with('-')).collect();
    let backend = everyarch_backend_cpu::open()?;
    println!("{}, {}", backend.info().name, backend.info().detail);
    println!("format   bits | read GB/s  decode GB/s  share | 4 rows GFLOP/s | prefill GFLOP/s  share");
    let integers = [4, 8].map(|bits| Encoding::Integer(Packing { bits, group: 128 }));
    let blocks = [BlockFormat::fp8(128)].into_iter().chain(BlockFormat::NAMED).map(Encoding::Blocks);
    for encoding in [Encoding::Dense].into_iter().chain(integers).chain(blocks) {
        let name = encoding.name().unwrap_or_else(|| "bf16".into());
        if names.is_empty() || names.contains(&name) {
            report(&*backend, &name, encoding)?;
        }
    }
    Ok(())
}

fn report(backend: &dyn Backend, name: &str, encoding: Encoding) -> Result<()> {
    let p = ProgramBuilder::new(DType::BF16);
    let input = p.input(Rows::Tokens, SIDE, Precision::Model);
    let matrices = [(); MATRICES].map(|()| p.encoded(SIDE, SIDE, encoding));
    for matrix in matrices {
        _ = p.keep(p.full_linear(input, matrix));
    }
    let program = p.finish()?;
    let limits = Limits { tokens: 128, sequences: 1, outputs: 1, context: 128, blocks: 8 };
    let mut runner = backend.prepare(&program, Weights::Random, &limits, Settings::default())?;

    // Other processes only ever slow a product down, so each rate is near the best of many.
    let (mut bandwidth, mut arithmetic, mut seconds) = (0f64, 0f64, Vec::new());
    for (rows, runs) in STEPS {
        let peaks = backend.peaks_for(&program)?;
        (bandwidth, arithmetic) =
            (bandwidth.max(peaks.bandwidth), arithmetic.max(peaks.arithmetic.unwrap_or(0.0)));
        let values: Vec<_> = (0..rows * SIDE).map(|index| (index as f32).sin()).collect();
        let (mut step, mut times) = (Step::default(), Vec::new());
        step.push_sequence(SlotId(0), 0, &vec![0; rows], []);
        Probe(&mut runner).write(input, &values)?;
        for _ in 0..runs {
            times.extend(
                runner.profile(&step, &mut StepResult::default())?.iter().rev().take(MATRICES).copied(),
            );
        }
        times.sort_unstable();
        seconds.push(times[times.len() / 10].as_secs_f64());
    }

    let bytes = program.weight(matrices[0]).stored_bytes(DType::BF16) as f64;
    let (bits, decode) = (8.0 * bytes / (SIDE * SIDE) as f64, bytes / seconds[0]);
    let [few, prefill] = [1, 2].map(|step| (2 * STEPS[step].0 * SIDE * SIDE) as f64 / seconds[step]);
    println!(
        "{name:7} {bits:5.2} | {:9.1} {:12.1} {:5.0}% | {:14.0} | {:15.0} {:5.0}%",
        bandwidth / 1e9,
        decode / 1e9,
        100.0 * decode / bandwidth,
        few / 1e9,
        prefill / 1e9,
        100.0 * prefill / arithmetic,
    );
    Ok(())
}
