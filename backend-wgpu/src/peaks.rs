//! Measures the device's bandwidth and its rate of f32 multiply-adds.

use std::time::Duration;

use everyarch_backend_api::{DType, Peaks, Result};

use crate::gpu::Gpu;
use crate::kernel::{ROW_THREADS, kernel};
use crate::launch::{Call, float};
use crate::memory_plan::COLUMN_GROUP;

/// Four times the largest cache of a GPU, where the device has that much to spare.
const STREAMED_BYTES: usize = 512 << 20;
const PIECE_BYTES: usize = 64 << 20;
/// What a workgroup of `peak_bandwidth.wgsl` reads.
const GROUP_BYTES: usize = ROW_THREADS * 16 * 16;
/// What a workgroup of `peak_arithmetic.wgsl` does.
const GROUP_OPERATIONS: usize = ROW_THREADS * 16 * 1024 * 2;
const ARITHMETIC_GROUPS: usize = 1024;
/// Long enough to hide the round trip to the device.
const LONG_ENOUGH: Duration = Duration::from_millis(100);

pub(crate) fn measure(gpu: &Gpu, free: usize) -> Result<Peaks> {
    gpu.checked(|| {
        let sink = gpu.storage(size_of::<u32>())?;
        let groups = PIECE_BYTES / GROUP_BYTES;
        let fill = kernel!("random").format(DType::F32);
        let read = kernel!("peak_bandwidth").threads(ROW_THREADS);
        let mut reads = Vec::new();
        for piece in 0..(STREAMED_BYTES.min(free / 4) / PIECE_BYTES).max(1) {
            // Some GPUs compress memory, so zeros would flatter them.
            let source = gpu.storage(PIECE_BYTES)?;
            let args = [piece, 0, groups, GROUP_BYTES / size_of::<f32>(), groups, 0];
            run(gpu, &[Call::new(gpu, &fill, &[&source], &args)?], groups / COLUMN_GROUP, 1)?;
            reads.push(Call::new(gpu, &read, &[&source, &sink], &[0])?);
        }
        let kernel = kernel!("peak_arithmetic").threads(ROW_THREADS);
        let sums = [Call::new(gpu, &kernel, &[&sink], &[float(-1.0)])?];
        Ok(Peaks {
            bandwidth: groups_per_second(gpu, &reads, groups)? * GROUP_BYTES as f64,
            arithmetic: Some(groups_per_second(gpu, &sums, ARITHMETIC_GROUPS)? * GROUP_OPERATIONS as f64),
        })
    })
}

fn groups_per_second(gpu: &Gpu, calls: &[Call], groups: usize) -> Result<f64> {
    // Some drivers compile at the first launch.
    run(gpu, calls, 1, 1)?;
    let mut rounds = 1;
    loop {
        let elapsed = run(gpu, calls, groups, rounds)?;
        if elapsed >= LONG_ENOUGH {
            return Ok((rounds * calls.len() * groups) as f64 / elapsed.as_secs_f64());
        }
        rounds *= 2;
    }
}

fn run(gpu: &Gpu, calls: &[Call], groups: usize, rounds: usize) -> Result<Duration> {
    let launches = calls.iter().cycle().take(rounds * calls.len());
    gpu.time(|pass| launches.for_each(|call| call.record(pass, &[], [groups, 1, 1])))
}
