//! Puts weights on the device: from the host a few megabytes at a time, or made there.

use std::collections::HashMap;
use std::ops::Range;

use everyarch_backend_api::{DType, Program, Result, Weight, WeightKind, WeightReader, Weights};

use crate::gpu::Gpu;
use crate::kernel::kernel;
use crate::launch::Call;
use crate::memory_plan::{COLUMN_GROUP, MAX_GROUPS, MemoryPlan, Stored};
use crate::tensor::Tensor;

/// Bytes in one upload. The host reads the next while the device copies this one.
const CHUNK: usize = 8 << 20;

pub(crate) fn load(
    gpu: &Gpu,
    program: &Program,
    plan: &MemoryPlan,
    source: Weights<'_>,
) -> Result<HashMap<Stored, Tensor>> {
    let mut loader = Loader { gpu, read: Vec::new(), arranged: Vec::new(), copying: None };
    let mut tensors = HashMap::new();
    for &(stored, split) in &plan.weights {
        let (weight, tensor) = (program.weight(stored.id), split.allocate(gpu)?);
        let dtype = if weight.encoding().is_some() { program.dtype() } else { DType::F32 };
        let target = Target { stored, weight, dtype, tensor: &tensor };
        match (source, weight.kind) {
            (Weights::Stored(reader), _) => loader.upload(reader, &target)?,
            (Weights::Random, WeightKind::Matrix(_)) => randomize(gpu, &target)?,
            (Weights::Random, WeightKind::Gain) => {
                tensor.write(gpu, 0, bytemuck::cast_slice(&vec![1f32; weight.columns]));
            }
            (Weights::Random, WeightKind::Bias) => {}
        }
        tensors.insert(stored, tensor);
    }
    gpu.run(gpu.encoder())?;
    Ok(tensors)
}

struct Target<'a> {
    stored: Stored,
    weight: Weight,
    dtype: DType,
    tensor: &'a Tensor,
}

struct Loader<'a> {
    gpu: &'a Gpu,
    read: Vec<u8>,
    arranged: Vec<u8>,
    copying: Option<wgpu::SubmissionIndex>,
}

impl Loader<'_> {
    fn upload(&mut self, reader: &dyn WeightReader, target: &Target<'_>) -> Result<()> {
        let chunk_rows = (CHUNK / target.tensor.split.row_bytes + 1).next_multiple_of(COLUMN_GROUP);
        for part in &target.tensor.parts {
            let rows = part.rows.clone();
            for start in rows.clone().step_by(chunk_rows) {
                self.arrange(reader, target, start..rows.end.min(start + chunk_rows))?;
                target.tensor.write(self.gpu, start, &self.arranged);
                if let Some(earlier) = self.copying.replace(self.gpu.submit(self.gpu.encoder())?) {
                    self.gpu.wait(earlier)?;
                }
            }
        }
        Ok(())
    }

    /// Fills `arranged` with some stored rows: padded, and alternating if the weight is gated.
    fn arrange(&mut self, reader: &dyn WeightReader, target: &Target<'_>, rows: Range<usize>) -> Result<()> {
        let &Target { stored, weight, dtype, tensor } = target;
        let (given, padded) = (weight.columns * dtype.size(), tensor.split.row_bytes);
        let (matrix_rows, stride) = (weight.rows / weight.matrices, tensor.split.rows / weight.matrices);
        let halves = if stored.gated && weight.encoding().is_some() { 2 } else { 1 };
        self.arranged.clear();
        self.arranged.resize(rows.len() * padded, 0);
        for matrix in rows.start / stride..rows.end.div_ceil(stride) {
            let origin = matrix * stride;
            let own = rows.start.max(origin)..rows.end.min(origin + matrix_rows);
            self.read.resize(own.len() / halves * given, 0);
            for half in 0..halves {
                let first = matrix * matrix_rows + half * matrix_rows / 2 + (own.start - origin) / halves;
                reader.read(stored.id, first..first + own.len() / halves, dtype, &mut self.read)?;
                let places = self.arranged.chunks_exact_mut(padded).skip(own.start - rows.start + half);
                for (place, row) in places.step_by(halves).zip(self.read.chunks_exact(given)) {
                    place[..given].copy_from_slice(row);
                }
            }
        }
        if stored.gated && weight.encoding().is_none() {
            let (gate, up) = self.read.as_chunks::<4>().0.split_at(weight.columns / 2);
            let pairs = gate.iter().zip(up).flat_map(|(&gate, &up)| [gate, up]);
            self.arranged.splice(..given, pairs.flatten());
        }
        Ok(())
    }
}

fn randomize(gpu: &Gpu, &Target { stored, weight, dtype, tensor }: &Target<'_>) -> Result<()> {
    let mut encoder = gpu.encoder();
    for part in &tensor.parts {
        let (rows, matrix_rows) = (&part.rows, weight.rows / weight.matrices);
        let args =
            [stored.id.index(), rows.start, rows.len(), weight.columns, matrix_rows, stored.gated.into()];
        let call = Call::new(gpu, &kernel!("random").format(dtype), &[&part.buffer], &args)?;
        let groups = rows.len() / COLUMN_GROUP;
        let grid = [groups.min(MAX_GROUPS), 1, groups.div_ceil(MAX_GROUPS)];
        call.record(&mut encoder.begin_compute_pass(&Default::default()), &[], grid);
    }
    gpu.submit(encoder).map(drop)
}
