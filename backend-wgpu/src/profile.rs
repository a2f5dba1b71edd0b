//! Times each op of a step.

use std::time::Duration;

use everyarch_backend_api::Result;
use wgpu::{BufferUsages, Features};

use crate::gpu::Gpu;
use crate::launch::{Extent, Launch};

/// Runs `ops`, whose step is on the device already.
pub(crate) fn time_ops(gpu: &Gpu, ops: &mut [Vec<Launch>], extent: &Extent) -> Result<Vec<Duration>> {
    if !gpu.has(Features::TIMESTAMP_QUERY) {
        return ops.iter_mut().map(|launches| gpu.time(|pass| record(pass, launches, extent))).collect();
    }
    let mut times = Vec::new();
    for ops in ops.chunks_mut(wgpu::QUERY_SET_MAX_QUERIES as usize / 2) {
        times.extend(by_timestamps(gpu, ops, extent)?);
    }
    Ok(times)
}

fn by_timestamps(gpu: &Gpu, ops: &mut [Vec<Launch>], extent: &Extent) -> Result<Vec<Duration>> {
    let (count, bytes) = (2 * ops.len() as u32, ops.len() * size_of::<[u64; 2]>());
    let query_set = gpu.device.create_query_set(&wgpu::QuerySetDescriptor {
        label: None,
        ty: wgpu::QueryType::Timestamp,
        count,
    });
    let mut encoder = gpu.encoder();
    for (index, launches) in (0..).zip(ops) {
        let timestamp_writes = Some(wgpu::ComputePassTimestampWrites {
            query_set: &query_set,
            beginning_of_pass_write_index: Some(2 * index),
            end_of_pass_write_index: Some(2 * index + 1),
        });
        let mut pass =
            encoder.begin_compute_pass(&wgpu::ComputePassDescriptor { label: None, timestamp_writes });
        record(&mut pass, launches, extent);
    }
    let resolved = gpu.buffer(bytes, BufferUsages::QUERY_RESOLVE | BufferUsages::COPY_SRC)?;
    encoder.resolve_query_set(&query_set, 0..count, &resolved, 0);
    let tick = f64::from(gpu.queue.get_timestamp_period()) * 1e-9;
    let stamps: Vec<[u64; 2]> = gpu.download(encoder, &resolved, bytes)?;
    Ok(stamps
        .iter()
        .map(|&[start, end]| Duration::from_secs_f64(end.saturating_sub(start) as f64 * tick))
        .collect())
}

fn record(pass: &mut wgpu::ComputePass<'_>, launches: &mut [Launch], extent: &Extent) {
    launches.iter_mut().for_each(|launch| launch.record(pass, extent));
}
