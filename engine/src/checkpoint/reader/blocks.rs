//! Reads rows of a matrix in blocks, in a format that covers its own or as the values that they stand for.

use std::sync::Arc;

use everyarch_backend_api::blocks::{BlockBuffer, BlockFormat, BlockRows};
use everyarch_backend_api::{DType, Result};

use super::chunks::Chunks;
use super::convert::overflow;
use super::recoding::{Recoding, Values, largest};
use super::selection::{Selection, Stretch};
use crate::checkpoint::block_matrix::BlockMatrix;

pub(super) struct BlockPart {
    pub(super) matrix: Arc<BlockMatrix>,
    pub(super) selection: Selection,
}

impl BlockPart {
    fn decode(&self, chunks: &Chunks, stretch: &Stretch, out: &mut BlockRows<'_>) -> Result<()> {
        let read = |tensor: &_, first, out: &mut [u8]| self.selection.read(chunks, tensor, first, out);
        self.matrix.decode(&read, stretch.rows.clone(), out)
    }

    /// Gives `visit` each wanted row of `stretch`, whole and in the file's format, with where it goes.
    fn each_row(
        &self,
        chunks: &Chunks,
        stretch: &Stretch,
        mut visit: impl FnMut(&BlockRows<'_>, usize) -> Result<()>,
    ) -> Result<()> {
        let (format, width, mut buffer) = (self.matrix.format, self.selection.width, BlockBuffer::default());
        let mut rows = buffer.rows(format, stretch.rows.len(), width);
        self.decode(chunks, stretch, &mut rows)?;
        stretch.moves.iter().try_for_each(|&(row, at)| visit(&rows.slice(format, width, row..row + 1), at))
    }

    /// Fills `out` with this part's rows from `first`, in `format`. Their values must be within `dtype`'s range.
    pub(super) fn read_blocks(
        &self,
        chunks: &Chunks,
        first: usize,
        (format, dtype): (BlockFormat, DType),
        mut out: BlockRows<'_>,
    ) -> Result<()> {
        let columns = self.selection.columns.len();
        let count = out.codes.len() / columns;
        let mut recoding = None;
        for stretch in self.selection.stretches(first..first + count) {
            match self.selection.destination(&stretch).filter(|_| format == self.matrix.format) {
                Some(place) => self.decode(chunks, &stretch, &mut out.slice(format, columns, place))?,
                None => {
                    let recoding = recoding
                        .get_or_insert_with(|| Recoding::new(self.matrix.format, format, &self.selection));
                    self.each_row(chunks, &stretch, |row, at| {
                        recoding.apply(row, out.slice(format, columns, at..at + 1));
                        Ok(())
                    })?;
                }
            }
        }
        for at in self.selection.padding(first..first + count) {
            let padding = out.slice(format, columns, at..at + 1);
            [padding.codes, padding.factors, padding.minimum_factors]
                .iter_mut()
                .for_each(|part| part.fill(0));
            [padding.scales, padding.minimum_scales].iter_mut().for_each(|part| part.fill(0.0));
        }
        if fits(format, dtype, columns, out) { Ok(()) } else { Err(overflow(&self.matrix.codes.name, dtype)) }
    }

    /// Fills `out` with this part's rows from `first`, in `dtype`.
    pub(super) fn read(&self, chunks: &Chunks, first: usize, dtype: DType, out: &mut [u8]) -> Result<()> {
        let (codes, mut all) = (Values::new(self.matrix.format), vec![0.0; self.selection.width]);
        let mut values = self.selection.values(&self.matrix.codes, dtype, out);
        self.selection.stretches(first..first + values.rows()).iter().try_for_each(|stretch| {
            self.each_row(chunks, stretch, |row, at| {
                codes.of(row, &mut all);
                values.store(at, &all)
            })
        })
    }
}

/// Whether `dtype` holds every element of `rows`, and `format` their minimum scales, which a cover enlarges.
fn fits(format: BlockFormat, dtype: DType, columns: usize, mut rows: BlockRows<'_>) -> bool {
    let (values, holds) = (Values::new(format), |value| dtype.round(value).is_finite());
    if !DType::F16.round(largest(rows.minimum_scales)).is_finite() {
        return false;
    }
    holds(values.bound(&rows)) || {
        let mut elements = vec![0.0; columns];
        (0..rows.codes.len() / columns).all(|row| {
            values.of(&rows.slice(format, columns, row..row + 1), &mut elements);
            holds(largest(&elements))
        })
    }
}

#[cfg(test)]
mod tests {
    use everyarch_backend_api::Encoding;
    use everyarch_backend_api::sampling::noise;
    use safetensors::Dtype;

    use super::*;
    use crate::checkpoint::inventory::Spacing;
    use crate::checkpoint::shards::Shard;
    use crate::checkpoint::tensor::Tensor;
    use crate::checkpoint::{Picks, Storage};

    const ROWS: usize = 6;
    const WIDTH: usize = 768;

    /// Random numbers, which follow from each row's `seeds`.
    fn fill(format: BlockFormat, seeds: &[u8], mut out: BlockRows<'_>) {
        for (row, &seed) in seeds.iter().enumerate() {
            let mut bytes = (0..).map(|index| noise([seed.into(), 1], index) as u8);
            let out = out.slice(format, WIDTH, row..row + 1);
            for (code, byte) in out.codes.iter_mut().zip(&mut bytes) {
                *code = byte >> (8 - format.codes.bits());
            }
            out.factors
                .iter_mut()
                .chain(out.minimum_factors)
                .zip(&mut bytes)
                .for_each(|(out, byte)| *out = byte);
            // With so few digits that no product is rounded.
            for (scale, byte) in out.scales.iter_mut().chain(out.minimum_scales).zip(bytes) {
                *scale = f32::from(byte.cast_signed()) / 1024.0;
            }
        }
    }

    #[test]
    fn any_two_of_the_integer_formats_have_a_cover_that_keeps_every_value_of_any_cut() {
        let seeds: [u8; ROWS] = std::array::from_fn(|row| row as u8);
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, seeds).unwrap();
        let shard = Arc::new(Shard::open(file.path()).unwrap());
        let tensor = Tensor {
            name: "t".into(),
            shard,
            offset: 0,
            dtype: Dtype::U8,
            shape: vec![ROWS, 1],
            strides: None,
        };
        let rows = Picks::listed(vec![4, 0, everyarch_backend_api::NO_COLUMN, 5]);
        let swapped = Picks::listed((384..512).chain(0..128).collect());
        let formats = || BlockFormat::NAMED.into_iter().filter(|format| format.has_f16_scales());
        for (own, other) in formats().flat_map(|own| formats().map(move |other| (own, other))) {
            let matrix =
                BlockMatrix::interleaved(own, tensor.clone(), WIDTH, move |seeds, out| fill(own, seeds, out));
            let (matrix, mut whole) = (Arc::new(matrix), BlockBuffer::default());
            fill(own, &seeds, whole.rows(own, ROWS, WIDTH));
            let values: Vec<_> = whole.rows(own, ROWS, WIDTH).elements(own, WIDTH).collect();
            let cover = Storage::cover(&[own, other].map(Storage::Blocks));
            for wanted in [0..WIDTH, 192..576, 272..500].map(Picks::Run).iter().chain([&swapped]) {
                let Some((columns, Encoding::Blocks(format))) = cover.arrange(wanted) else {
                    panic!("{own:?} and {other:?} have no cover for {wanted:?}")
                };
                let (spacing, count) = (Spacing { first: 0, step: 1 }, columns.len());
                let selection =
                    Selection { rows: rows.clone(), spacing, columns: columns.clone(), width: WIDTH };
                let (part, chunks) = (BlockPart { matrix: matrix.clone(), selection }, Chunks::new(2));
                let (mut buffer, mut dense) = (BlockBuffer::default(), vec![1f32; rows.len() * count]);
                part.read_blocks(&chunks, 0, (format, DType::F16), buffer.rows(format, rows.len(), count))
                    .unwrap();
                part.read(&chunks, 0, DType::F32, bytemuck::cast_slice_mut(&mut dense)).unwrap();
                for (at, found) in buffer.rows(format, rows.len(), count).elements(format, count).enumerate()
                {
                    let Some(column) = columns.get(at % count) else { continue };
                    let value = rows.get(at / count).map_or(0.0, |row| values[row * WIDTH + column]);
                    assert_eq!(
                        [found, dense[at]],
                        [value; 2],
                        "{own:?} as {format:?}, at {at} of {wanted:?}"
                    );
                }
            }
        }
    }

    #[test]
    fn a_cover_is_no_wider_than_it_has_to_be() {
        use everyarch_backend_api::blocks::{Codes, Factors};
        let cover = |a, b| Storage::cover(&[a, b].map(Storage::Blocks));
        let k_quant =
            |codes, factors| Storage::Blocks(BlockFormat { codes, factors: Some(factors), block: 256 });
        assert_eq!(
            cover(BlockFormat::Q4_K, BlockFormat::Q6_K),
            k_quant(Codes::FromMinimum(6), Factors::Integer16)
        );
        assert_eq!(
            cover(BlockFormat::IQ4_XS, BlockFormat::Q5_K),
            k_quant(Codes::FromMinimum(8), Factors::Integer32)
        );
        assert_eq!(cover(BlockFormat::Q3_K, BlockFormat::Q6_K), Storage::Blocks(BlockFormat::Q6_K));
        assert_eq!(cover(BlockFormat::Q5_0, BlockFormat::Q8_0), Storage::Blocks(BlockFormat::Q8_0));
        assert_eq!(cover(BlockFormat::NVFP4, BlockFormat::MXFP4), Storage::Widened);
    }
}
