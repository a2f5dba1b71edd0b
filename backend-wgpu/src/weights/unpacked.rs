//! Rows of a packed matrix on their way from a reader to their slabs.

use std::ops::Range;

use everyarch_backend_api::blocks::BlockRows;
use everyarch_backend_api::sampling::noise;
use everyarch_backend_api::{Encoding, QuantisedRows, Result, Weight, WeightId, Weights, w8a8};
use rayon::prelude::*;

use super::slab::{Row, Slab};

/// The parts of [`Row`], for several.
#[derive(Default)]
pub(super) struct Unpacked {
    codes: Vec<u8>,
    scales: [Vec<f32>; 2],
    bytes: [Vec<u8>; 2],
}

impl Unpacked {
    /// Room for so many `rows`, with arbitrary contents.
    fn resize(&mut self, slab: Slab, rows: usize) -> BlockRows<'_> {
        self.codes.resize(rows * slab.columns, 0);
        for copy in 0..2 {
            self.scales[copy].resize(rows * slab.scale_counts()[copy], 0.0);
            self.bytes[copy].resize(rows * slab.byte_counts()[copy], 0);
        }
        let Self { codes, scales: [scales, minimum_scales], bytes: [factors, minimum_factors] } = self;
        BlockRows { codes, factors, scales, minimum_factors, minimum_scales }
    }

    pub(super) fn read(
        &mut self,
        source: Weights<'_>,
        (id, weight): (WeightId, Weight),
        slab: Slab,
        rows: Range<usize>,
    ) -> Result<()> {
        let out = self.resize(slab, rows.len());
        match (source, weight.encoding()) {
            (Weights::Stored(reader), Some(Encoding::Integer(_))) => {
                let BlockRows { codes, factors: zeros, scales, .. } = out;
                reader.read_quantised(id, rows, QuantisedRows { codes, zeros, scales })?;
            }
            (Weights::Stored(reader), Some(Encoding::W8A8)) => {
                let values = w8a8::read(reader, id, rows, weight.columns)?;
                let places = out.codes.par_chunks_mut(slab.columns).zip(out.scales);
                values.par_chunks(weight.columns).zip(places).for_each(|(row, (codes, scale))| {
                    let blocks = codes.as_chunks_mut().0;
                    let centred = |code: i8| code.cast_unsigned() ^ 128;
                    *scale = w8a8::round_row(row, |block, codes| blocks[block] = codes.map(centred));
                });
            }
            (Weights::Random, Some(Encoding::Integer(_) | Encoding::W8A8)) => {
                let spare_bits = 8 - slab.format.codes.bits();
                out.codes.par_chunks_mut(slab.columns).zip(rows).for_each(|(codes, row)| {
                    for (code, column) in codes.iter_mut().zip(0..) {
                        *code = noise([id.index() as u32, row as u32], column) as u8 >> spare_bits;
                    }
                });
                out.factors.fill(128 >> spare_bits);
                out.scales.fill(w8a8::random_scale(weight.columns) * (1 << spare_bits) as f32);
            }
            _ => source.read_blocks(id, weight, rows, out)?,
        }
        Ok(())
    }

    pub(super) fn row(&self, slab: Slab, row: usize) -> Row<'_> {
        let part = |each: usize| row * each..(row + 1) * each;
        Row {
            codes: &self.codes[part(slab.columns)],
            scales: [0, 1].map(|copy| &self.scales[copy][part(slab.scale_counts()[copy])]),
            bytes: [0, 1].map(|copy| &self.bytes[copy][part(slab.byte_counts()[copy])]),
        }
    }
}
