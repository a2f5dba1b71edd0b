//! Puts weights on the device: from the host a few megabytes at a time, or made there.

mod slab;
mod unpacked;

use std::collections::HashMap;
use std::ops::Range;

use everyarch_backend_api::{DType, Program, Result, Weight, WeightId, WeightKind, WeightReader, Weights};
use rayon::prelude::*;

use self::slab::Slab;
use self::unpacked::Unpacked;
use crate::gpu::Gpu;
use crate::kernel::{Kernel, PACK, kernel, shader};
use crate::launch::Call;
use crate::memory_plan::{COLUMN_GROUP, MAX_GROUPS, MemoryPlan, Stored};
use crate::tensor::Tensor;

/// Bytes in one upload. The host reads the next while the device copies this one.
const CHUNK: usize = 8 << 20;

/// How a weight is kept on the device.
#[derive(Clone, Copy)]
pub(crate) enum Format {
    Dense(DType),
    Packed(Slab),
}

impl Format {
    pub(crate) fn of(program: &Program, id: WeightId) -> Self {
        let weight = program.weight(id);
        let dtype = if weight.encoding().is_some() { program.dtype() } else { DType::F32 };
        Slab::of(weight, dtype).map_or(Self::Dense(dtype), Self::Packed)
    }

    /// A padded row's bytes, or its share of a slab's.
    pub(crate) fn row_bytes(self, columns: usize) -> usize {
        match self {
            Self::Dense(dtype) => columns.next_multiple_of(PACK) * dtype.size(),
            Self::Packed(slab) => slab.bytes() / COLUMN_GROUP,
        }
    }

    /// Gives `kernel` what `include/weights.wgsl` lists.
    pub(crate) fn reader(self, kernel: Kernel) -> Kernel {
        let kernel = kernel.include(shader!("include/weights"));
        match self {
            Self::Dense(dtype) => kernel.format(dtype).include(shader!("weights/dense")),
            Self::Packed(slab) => slab.reader(kernel),
        }
    }

    /// `Slab` in `include/weights.wgsl`.
    pub(crate) fn args(self) -> [usize; 3] {
        match self {
            Self::Dense(_) => [0; 3],
            Self::Packed(slab) => slab.args(),
        }
    }
}

pub(crate) fn load(
    gpu: &Gpu,
    program: &Program,
    plan: &MemoryPlan,
    source: Weights<'_>,
) -> Result<HashMap<Stored, Tensor>> {
    let mut loader = Loader { gpu, arranged: Vec::new(), copying: None };
    let (mut read, mut unpacked) = (Vec::new(), Unpacked::default());
    let mut tensors = HashMap::new();
    for &(stored, split) in &plan.weights {
        let (weight, tensor) = (program.weight(stored.id), split.allocate(gpu)?);
        let target = Target { stored, weight, tensor: &tensor };
        match (Format::of(program, stored.id), source, weight.kind) {
            (Format::Packed(slab), ..) => {
                loader.upload(&tensor, |rows, out| target.pack(source, slab, rows, &mut unpacked, out))?;
            }
            (Format::Dense(dtype), Weights::Stored(reader), _) => {
                loader.upload(&tensor, |rows, out| target.arrange(reader, dtype, rows, &mut read, out))?;
            }
            (Format::Dense(dtype), Weights::Random, WeightKind::Matrix(_)) => randomize(gpu, &target, dtype)?,
            (_, Weights::Random, WeightKind::Gain) => {
                tensor.write(gpu, 0, bytemuck::cast_slice(&vec![1f32; weight.columns]));
            }
            (_, Weights::Random, WeightKind::Bias) => {}
        }
        tensors.insert(stored, tensor);
    }
    gpu.run(gpu.encoder())?;
    Ok(tensors)
}

struct Loader<'a> {
    gpu: &'a Gpu,
    arranged: Vec<u8>,
    copying: Option<wgpu::SubmissionIndex>,
}

impl Loader<'_> {
    /// `fill` writes some stored rows over zeros.
    fn upload(
        &mut self,
        tensor: &Tensor,
        mut fill: impl FnMut(Range<usize>, &mut [u8]) -> Result<()>,
    ) -> Result<()> {
        let chunk_rows = (CHUNK / tensor.split.row_bytes + 1).next_multiple_of(COLUMN_GROUP);
        for part in &tensor.parts {
            for start in part.rows.clone().step_by(chunk_rows) {
                let rows = start..part.rows.end.min(start + chunk_rows);
                self.arranged.clear();
                self.arranged.resize(rows.len() * tensor.split.row_bytes, 0);
                fill(rows, &mut self.arranged)?;
                tensor.write(self.gpu, start, &self.arranged);
                if let Some(earlier) = self.copying.replace(self.gpu.submit(self.gpu.encoder())?) {
                    self.gpu.wait(earlier)?;
                }
            }
        }
        Ok(())
    }
}

struct Target<'a> {
    stored: Stored,
    weight: Weight,
    tensor: &'a Tensor,
}

impl Target<'_> {
    /// How far apart a weight's consecutive rows are stored.
    fn step(&self) -> usize {
        if self.stored.gated && self.weight.encoding().is_some() { 2 } else { 1 }
    }

    /// The runs of the weight's rows that make up some stored `rows`, each with its first place among those.
    fn runs(&self, rows: Range<usize>) -> impl Iterator<Item = (Range<usize>, usize)> {
        let (Weight { matrices, .. }, halves) = (self.weight, self.step());
        let (matrix_rows, stride) = (self.weight.rows / matrices, self.tensor.split.rows / matrices);
        (rows.start / stride..rows.end.div_ceil(stride)).flat_map(move |matrix| {
            let origin = matrix * stride;
            let own = rows.start.max(origin)..rows.end.min(origin + matrix_rows);
            (0..halves).map(move |half| {
                let first = matrix * matrix_rows + half * matrix_rows / 2 + (own.start - origin) / halves;
                (first..first + own.len() / halves, own.start - rows.start + half)
            })
        })
    }

    /// Fills `out` with some stored rows of a dense weight.
    fn arrange(
        &self,
        reader: &dyn WeightReader,
        dtype: DType,
        rows: Range<usize>,
        read: &mut Vec<u8>,
        out: &mut [u8],
    ) -> Result<()> {
        let &Self { stored, weight, tensor } = self;
        let given = weight.columns * dtype.size();
        for (run, first) in self.runs(rows) {
            read.resize(run.len() * given, 0);
            reader.read(stored.id, run, dtype, read)?;
            let places = out.chunks_exact_mut(tensor.split.row_bytes).skip(first).step_by(self.step());
            for (place, row) in places.zip(read.chunks_exact(given)) {
                place[..given].copy_from_slice(row);
            }
        }
        if stored.gated && weight.encoding().is_none() {
            let (gate, up) = read.as_chunks::<4>().0.split_at(weight.columns / 2);
            for (place, (gate, up)) in
                out.as_chunks_mut().0.as_chunks_mut().0.iter_mut().zip(gate.iter().zip(up))
            {
                *place = [*gate, *up];
            }
        }
        Ok(())
    }

    /// The same for a packed one, on every core.
    fn pack(
        &self,
        source: Weights<'_>,
        slab: Slab,
        rows: Range<usize>,
        unpacked: &mut Unpacked,
        out: &mut [u8],
    ) -> Result<()> {
        let step = self.step();
        let each = COLUMN_GROUP / step;
        for (run, first) in self.runs(rows) {
            unpacked.read(source, (self.stored.id, self.weight), slab, run.clone())?;
            let slabs = out.par_chunks_mut(slab.bytes()).skip(first / COLUMN_GROUP);
            slabs.zip((0..run.len()).into_par_iter().step_by(each)).for_each(|(out, start)| {
                for (row, lane) in (start..run.len()).zip((first % COLUMN_GROUP..COLUMN_GROUP).step_by(step))
                {
                    slab.write(&unpacked.row(slab, row), lane, out);
                }
            });
        }
        Ok(())
    }
}

fn randomize(gpu: &Gpu, &Target { stored, weight, tensor }: &Target<'_>, dtype: DType) -> Result<()> {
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
