//! Reads rows of a GPTQ or AWQ matrix, as codes or as the values that they stand for.

use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError};

use everyarch_backend_api::{DType, Packing, QuantisedRows, Result};

use super::chunks::Chunks;
use super::convert::{convert, overflow};
use super::rows_of;
use super::slab::{Slab, TILE};
use crate::checkpoint::Picks;
use crate::checkpoint::packed::PackedMatrix;

/// The most that one matrix has unpacked at a time, over all ranks. A 72B model's largest fits, and one
/// that does not is read once for each slab.
const SLAB_BYTES: usize = 256 << 20;

/// A slab, and how many of its rows are yet to be read.
type InUse = (Arc<Slab>, usize);

pub(super) struct PackedPart {
    matrix: Arc<PackedMatrix>,
    rows: Picks,
    columns: Picks,
    slab_rows: usize,
    /// Each is made when a row of it is first wanted, and dropped when all have been.
    slabs: Vec<Mutex<Option<InUse>>>,
}

impl PackedPart {
    pub(super) fn new(matrix: Arc<PackedMatrix>, rows: Picks, columns: Picks, ranks: usize) -> Self {
        let slab_rows =
            (SLAB_BYTES / ranks).div_ceil(Slab::row_bytes(&matrix, &columns)).next_multiple_of(TILE);
        let slabs = (0..rows.len().div_ceil(slab_rows)).map(|_| Mutex::default()).collect();
        Self { matrix, rows, columns, slab_rows, slabs }
    }

    /// Gives `visit` each slab that holds some of `rows`, those rows within it, and how many came before.
    fn each_slab(
        &self,
        chunks: &Chunks,
        rows: Range<usize>,
        mut visit: impl FnMut(&Slab, Range<usize>, usize) -> Result<()>,
    ) -> Result<()> {
        for index in rows.start / self.slab_rows..rows.end.div_ceil(self.slab_rows) {
            let held = index * self.slab_rows..self.rows.len().min((index + 1) * self.slab_rows);
            let shared = rows.start.max(held.start)..rows.end.min(held.end);
            let mut slot = self.slabs[index].lock().unwrap_or_else(PoisonError::into_inner);
            let (slab, unread) = match slot.take() {
                Some(made) => made,
                None => {
                    let slab =
                        Slab::read(chunks, &self.matrix, &self.rows.slice(held.clone()), &self.columns)?;
                    (Arc::new(slab), held.len())
                }
            };
            *slot = (unread > shared.len()).then(|| (slab.clone(), unread - shared.len()));
            drop(slot);
            visit(&slab, shared.start - held.start..shared.end - held.start, shared.start - rows.start)?;
        }
        Ok(())
    }

    /// The file's group of every `stride`th column.
    fn groups(&self, stride: usize) -> Vec<usize> {
        let group = |at| self.columns.get(at).map_or(0, |column| self.matrix.grouping.ids[column] as usize);
        (0..self.columns.len()).step_by(stride).map(group).collect()
    }

    /// Fills `out` with this part's rows from `first`. Each group of `packing` is within one of the file's.
    pub(super) fn read_codes(
        &self,
        chunks: &Chunks,
        first: usize,
        packing: Packing,
        mut out: QuantisedRows<'_>,
    ) -> Result<()> {
        let (count, stored) = (out.codes.len() / self.columns.len(), self.matrix.grouping.groups);
        let groups =
            Picks::listed(self.groups(packing.group).into_iter().map(|group| group as u32).collect());
        self.each_slab(chunks, first..first + count, |slab, rows, before| {
            let QuantisedRows { codes, zeros, scales } =
                rows_of(&mut out, count, before..before + rows.len());
            slab.codes(rows.clone(), codes);
            for (row, (zeros, scales)) in
                rows.zip(zeros.chunks_mut(groups.len()).zip(scales.chunks_mut(groups.len())))
            {
                groups.take(&slab.zeros[row * stored..][..stored], zeros);
                groups.take(&slab.scales[row * stored..][..stored], scales);
            }
            Ok(())
        })
    }

    /// Fills `out` with this part's rows from `first`, in `dtype`.
    pub(super) fn read(&self, chunks: &Chunks, first: usize, dtype: DType, out: &mut [u8]) -> Result<()> {
        let (columns, groups, stored) = (self.columns.len(), self.groups(1), self.matrix.grouping.groups);
        let (mut codes, mut values) = (vec![0; TILE * columns], vec![0f32; columns]);
        let mut out = out.chunks_mut(columns * dtype.size());
        self.each_slab(chunks, first..first + out.len(), |slab, rows, _| {
            for start in rows.clone().step_by(TILE) {
                let piece = start..rows.end.min(start + TILE);
                slab.codes(piece.clone(), &mut codes);
                for ((row, codes), out) in piece.zip(codes.chunks(columns)).zip(&mut out) {
                    let (zeros, scales) = (&slab.zeros[row * stored..], &slab.scales[row * stored..]);
                    for (at, (value, &group)) in values.iter_mut().zip(&groups).enumerate() {
                        let steps = f32::from(codes[at]) - f32::from(zeros[group]);
                        *value = self.columns.get(at).map_or(0.0, |_| steps * scales[group]);
                    }
                    if !convert(DType::F32, bytemuck::cast_slice(&values), dtype, out) {
                        return Err(overflow(&self.matrix.codes.name, dtype));
                    }
                }
            }
            Ok(())
        })
    }
}

#[cfg(test)]
mod tests {
    use safetensors::Dtype;
    use safetensors::tensor::TensorView;

    use super::*;
    use crate::checkpoint::contents::Quantised;
    use crate::checkpoint::inventory::Found;
    use crate::checkpoint::{CheckpointOptions, Expected, LoadFormat, Part, Settings, Source, Stored};

    /// A little more than one chunk of codes.
    const SHAPE: [usize; 2] = [1000, 8448];

    fn code(row: usize, column: usize) -> u8 {
        ((row * 7 + column * 13) % 251) as u8
    }

    /// An 8-bit matrix of one group, in which a row's scale is its number and its zero is 3.
    fn matrix() -> Arc<PackedMatrix> {
        let (folder, [rows, columns]) = (tempfile::tempdir().unwrap(), SHAPE);
        let config = serde_json::json!({ "quantization_config": { "bits": 8, "group_size": -1 } });
        let codes: Vec<_> =
            (0..rows * columns).map(|at| code(at / 4 % rows, at / 4 / rows * 4 + at % 4)).collect();
        let (zeros, scales) = (vec![2; rows], Vec::from_iter((0..rows).map(|row| row as f32)));
        let tensors = [
            ("model.m.qweight", TensorView::new(Dtype::I32, vec![columns / 4, rows], &codes).unwrap()),
            ("model.m.qzeros", TensorView::new(Dtype::I32, vec![1, rows / 4], &zeros).unwrap()),
            (
                "model.m.scales",
                TensorView::new(Dtype::F32, vec![1, rows], bytemuck::cast_slice(&scales)).unwrap(),
            ),
        ];
        std::fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
        safetensors::serialize_to_file(tensors, None, &folder.path().join("model.safetensors")).unwrap();
        let source = Source::open(folder.path().to_str().unwrap(), &CheckpointOptions::default()).unwrap();
        let config = source.config().unwrap();
        let settings = Settings::read(&config, source.folder()).unwrap();
        let expected = Expected { settings: settings.as_ref(), tied: false };
        let stored = Stored::open("m", &source, LoadFormat::Auto, &config, expected).unwrap();
        match stored.find(&Part::matrix("model.m", SHAPE, Picks::Run(0..rows))).unwrap() {
            Found::Quantised(Quantised::Packed(matrix), _) => matrix,
            _ => unreachable!(),
        }
    }

    #[test]
    fn reads_may_straddle_slabs_and_chunks_and_leave_nothing_behind() {
        let ([rows, columns], chunks) = (SHAPE, Chunks::new(2));
        // So many ranks that each has only a small slab.
        let part = PackedPart::new(matrix(), Picks::Run(5..rows), Picks::Run(0..columns), 256);
        assert!(part.slabs.len() > 4);
        for first in (0..rows - 5).step_by(199) {
            let (mut codes, mut zeros, mut scales) = (vec![0; 199 * columns], [0; 199], [0.0; 199]);
            let out = QuantisedRows { codes: &mut codes, zeros: &mut zeros, scales: &mut scales };
            part.read_codes(&chunks, first, Packing { bits: 8, group: columns }, out).unwrap();
            for (index, row) in (5 + first..).take(199).enumerate() {
                assert!(
                    (0..columns).all(|column| codes[index * columns + column] == code(row, column)),
                    "row {row}"
                );
                assert_eq!((zeros[index], scales[index]), (3, row as f32));
            }
        }
        assert!(part.slabs.iter().all(|slab| slab.lock().unwrap().is_none()));
    }
}
