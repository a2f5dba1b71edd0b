//! The host's way to a program's buffers, which are padded and may be scaled.

use everyarch_backend_api::{BufferId, Buffers, DType, Precision, Result, Shape};

use super::GpuExecutor;
use crate::lowering::row_bytes;

impl GpuExecutor {
    /// A buffer's shape, its format, and what its values are multiplied by.
    fn describe(&self, id: BufferId) -> (Shape, DType, f32) {
        let shape = self.program.buffers()[id.index()];
        match shape.precision {
            Precision::Full => (shape, DType::F32, 1.0),
            Precision::Model => (shape, self.program.dtype(), 1.0),
            Precision::Wide => (shape, self.program.dtype(), self.wide_scale),
        }
    }
}

impl Buffers for GpuExecutor {
    fn write(&mut self, id: BufferId, values: &[f32]) -> Result<()> {
        let (shape, format, scale) = self.describe(id);
        // The rows that pad a step to its graph are inputs too.
        let padded = self.buckets.last().map_or(0, |bucket| bucket.extent.count(shape.rows));
        let mut bytes = vec![0; padded.max(values.len() / shape.width) * row_bytes(shape)];
        for (row, out) in values.chunks(shape.width).zip(bytes.chunks_mut(row_bytes(shape))) {
            let scaled: Vec<f32> = row.iter().map(|value| value * scale).collect();
            format.encode(&scaled, &mut out[..row.len() * format.size()]);
        }
        self.lowered.storage.buffers[id.index()].write(&bytes)
    }

    fn read(&mut self, id: BufferId, rows: usize) -> Result<Vec<f32>> {
        let (shape, format, scale) = self.describe(id);
        let mut bytes = vec![0; rows * row_bytes(shape)];
        self.lowered.storage.buffers[id.index()].read(0, &mut bytes)?;
        let mut values = vec![0.0; rows * shape.width];
        for (row, stored) in values.chunks_mut(shape.width).zip(bytes.chunks(row_bytes(shape))) {
            format.decode(&stored[..row.len() * format.size()], row);
        }
        values.iter_mut().for_each(|value| *value /= scale);
        Ok(values)
    }
}
