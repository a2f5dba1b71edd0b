//! The memory that the ops' plain references read and write.

use std::collections::HashMap;

use crate::blocks::{BlockBuffer, BlockFormat, BlockRows};
use crate::ops::HeadState;
use crate::{
    BLOCK_TOKENS, BlockId, CachePart, DType, Encoding, KvLayer, Packing, Program, QuantisedRows, Result,
    StateLayer, Step, Value, WeightId, WeightKind, WeightReader,
};

pub(crate) fn dot(a: &[f32], b: &[f32]) -> f64 {
    // Separate sums let the compiler use vectors, which real shapes need.
    let ((a, a_rest), (b, b_rest)) = (a.as_chunks::<8>(), b.as_chunks::<8>());
    let mut sums = [0.0; 8];
    for (a, b) in a.iter().zip(b) {
        for lane in 0..8 {
            sums[lane] += f64::from(a[lane]) * f64::from(b[lane]);
        }
    }
    let rest = a_rest.iter().zip(b_rest).map(|(&a, &b)| f64::from(a) * f64::from(b));
    sums.into_iter().chain(rest).sum()
}

/// The elements of the `rows` that `read` gives.
pub(crate) fn dequantise(
    packing: Packing,
    rows: usize,
    columns: usize,
    read: impl FnOnce(QuantisedRows<'_>),
) -> Vec<f32> {
    let groups = packing.groups(columns);
    let (mut codes, mut zeros, mut scales) =
        (vec![0; rows * columns], vec![0; rows * groups], vec![0.0; rows * groups]);
    read(QuantisedRows { codes: &mut codes, zeros: &mut zeros, scales: &mut scales });
    let in_groups = codes.chunks(columns).flat_map(|row| row.chunks(packing.group));
    let elements = in_groups.zip(zeros.into_iter().zip(scales)).flat_map(|(codes, (zero, scale))| {
        codes.iter().map(move |&code| (f32::from(code) - f32::from(zero)) * scale)
    });
    elements.collect()
}

/// The elements of the `rows` in blocks that `read` gives.
pub(crate) fn unpack(
    format: BlockFormat,
    rows: usize,
    columns: usize,
    read: impl FnOnce(BlockRows<'_>),
) -> Vec<f32> {
    let mut buffer = BlockBuffer::default();
    let mut all = buffer.rows(format, rows, columns);
    read(all.slice(format, columns, 0..rows));
    all.elements(format, columns).collect()
}

/// A token's place in the cache: its layer, its block, and its position in the block.
type Place = (KvLayer, BlockId, usize);

/// One rank. Each value has memory of its own, so a fault in the sharing of buffers shows as a difference.
pub(crate) struct Machine {
    pub(crate) program: Program,
    /// What each rank gave to the collective that runs.
    pub(crate) contributions: Vec<Vec<f32>>,
    /// By layer, value head and block.
    pub(crate) states: HashMap<(StateLayer, usize, BlockId), HeadState>,
    values: Vec<Vec<f32>>,
    weights: Vec<Vec<f32>>,
    /// A token's rotated keys, and its values.
    cache: HashMap<Place, [Vec<f32>; 2]>,
}

impl Machine {
    pub(crate) fn new(program: &Program, reader: &dyn WeightReader) -> Result<Self> {
        let mut weights = vec![];
        for (id, weight) in program.weights() {
            let mut outcome = Ok(());
            weights.push(match weight.kind {
                WeightKind::Matrix(Encoding::Integer(packing)) => {
                    dequantise(packing, weight.rows, weight.columns, |out| {
                        outcome = reader.read_quantised(id, 0..weight.rows, out);
                    })
                }
                WeightKind::Matrix(Encoding::Blocks(format)) => {
                    unpack(format, weight.rows, weight.columns, |out| {
                        outcome = reader.read_blocks(id, 0..weight.rows, out);
                    })
                }
                WeightKind::Matrix(Encoding::Dense | Encoding::W8A8)
                | WeightKind::Gain
                | WeightKind::Bias => {
                    let mut values = vec![0.0; weight.rows * weight.columns];
                    let mut bytes = vec![0; values.len() * DType::F32.size()];
                    outcome = reader.read(id, 0..weight.rows, DType::F32, &mut bytes);
                    DType::F32.decode(&bytes, &mut values);
                    values
                }
            });
            outcome?;
        }
        let values = vec![vec![]; program.values().len()];
        Ok(Self {
            program: program.clone(),
            contributions: vec![],
            states: HashMap::new(),
            values,
            weights,
            cache: HashMap::new(),
        })
    }

    pub(crate) fn get(&self, value: Value) -> &[f32] {
        &self.values[value.0]
    }

    pub(crate) fn rows(&self, value: Value) -> std::slice::ChunksExact<'_, f32> {
        self.get(value).chunks_exact(self.program.shape(value).width)
    }

    pub(crate) fn set(&mut self, value: Value, elements: Vec<f32>) {
        self.values[value.0] = elements;
    }

    pub(crate) fn weight(&self, id: WeightId) -> &[f32] {
        &self.weights[id.0]
    }

    pub(crate) fn weight_row(&self, id: WeightId, row: usize) -> &[f32] {
        let columns = self.program.weight(id).columns;
        &self.weight(id)[row * columns..][..columns]
    }

    fn place(&self, step: &Step, kv: KvLayer, sequence: usize, position: usize) -> Place {
        let CachePart { cache, part } = self.program.cache_part(kv);
        (kv, step.tables[cache.0].block(sequence, position / BLOCK_TOKENS, part), position % BLOCK_TOKENS)
    }

    pub(crate) fn store(
        &mut self,
        step: &Step,
        kv: KvLayer,
        sequence: usize,
        position: usize,
        token: [Vec<f32>; 2],
    ) {
        self.cache.insert(self.place(step, kv, sequence, position), token);
    }

    pub(crate) fn stored(
        &self,
        step: &Step,
        kv: KvLayer,
        sequence: usize,
        position: usize,
    ) -> Option<&[Vec<f32>; 2]> {
        self.cache.get(&self.place(step, kv, sequence, position))
    }
}
