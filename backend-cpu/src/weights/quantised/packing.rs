//! From a reader's rows to a panel.

use std::ops::Range;

use bytemuck::cast;
use everyarch_backend_api::blocks::{BlockBuffer, BlockFormat};
use everyarch_backend_api::sampling::{Sampling, noise};
use everyarch_backend_api::{Encoding, Packing, QuantisedRows, Result, Weights};

use super::QuantisedLayout;
use crate::simd::{LANES, Lanes, Simd};

/// `out` starts as zeros, which stand for the rows past the matrix's edge.
pub(crate) fn load_panel<S: Simd>(
    s: S,
    source: Weights<'_>,
    layout: &QuantisedLayout,
    panel: usize,
    out: &mut [Lanes],
) -> Result<()> {
    for side in 0..2 {
        let rows = layout.grid.rows(panel, side);
        let mut side = Side { s, layout, side, rows, panel: out };
        match layout.encoding {
            _ if side.rows.is_empty() => {}
            Encoding::Integer(packing) => side.load_integers(source, packing)?,
            Encoding::Blocks(format) => side.load_blocks(source, format)?,
            Encoding::Dense | Encoding::W8A8 => unreachable!("it has a layout of its own"),
        }
    }
    Ok(())
}

/// One side of a panel that is being filled.
struct Side<'a, S> {
    s: S,
    layout: &'a QuantisedLayout,
    side: usize,
    rows: Range<usize>,
    panel: &'a mut [Lanes],
}

impl<S: Simd> Side<'_, S> {
    fn load_integers(&mut self, source: Weights<'_>, packing: Packing) -> Result<()> {
        let (layout, lanes, columns) = (self.layout, self.rows.len(), self.layout.grid.columns);
        let (groups, levels) = (packing.groups(columns), 1u32 << packing.bits);
        let (mut codes, mut zeros) = (vec![0; lanes * columns], vec![(levels / 2) as u8; lanes * groups]);
        let mut scales = vec![(12.0 / columns as f32).sqrt() / levels as f32; lanes * groups];
        match source {
            Weights::Stored(reader) => {
                let rows = QuantisedRows { codes: &mut codes, zeros: &mut zeros, scales: &mut scales };
                reader.read_quantised(layout.weight, self.rows.clone(), rows)?;
            }
            Weights::Random => self.random_codes(&mut codes),
        }
        let first_row = self.side * LANES;
        self.each_segment(|(_, header), segment, column| {
            let own = (column / packing.group..).step_by(groups);
            for (row, group) in (first_row..first_row + lanes).zip(own) {
                layout.header.put_integer(header, segment, row, zeros[group], scales[group]);
            }
        });
        self.pack(&codes);
        Ok(())
    }

    fn load_blocks(&mut self, source: Weights<'_>, format: BlockFormat) -> Result<()> {
        let (layout, lanes, columns) = (self.layout, self.rows.len(), self.layout.grid.columns);
        let mut buffer = BlockBuffer::default();
        let mut rows = buffer.rows(format, lanes, columns);
        source.read_blocks(
            layout.weight,
            layout.shape,
            self.rows.clone(),
            rows.slice(format, columns, 0..lanes),
        )?;
        let copies = [(&*rows.factors, &*rows.scales), (&*rows.minimum_factors, &*rows.minimum_scales)];
        let (groups, blocks, first_row) = (format.groups(columns), format.blocks(columns), self.side * LANES);
        self.each_segment(|(row_scales, header), segment, column| {
            let (group, block) = (column / layout.segment, column / format.block);
            for (copy, (factors, scales)) in copies[..1 + usize::from(format.has_minima())].iter().enumerate()
            {
                for lane in 0..lanes {
                    let values = (factors.get(lane * groups + group).copied(), scales[lane * blocks + block]);
                    layout.header.put_block((row_scales, header), (segment, copy), first_row + lane, values);
                }
            }
        });
        self.pack(rows.codes);
        Ok(())
    }

    /// Calls `put` with the panel's own scales and a slab's header, and with a segment's place there and first column.
    fn each_segment(&mut self, mut put: impl FnMut((&mut [Lanes], &mut [Lanes]), usize, usize)) {
        for slab in 0..self.layout.slabs {
            let (start, shape) = self.layout.place(slab);
            let (before, rest) = self.panel.split_at_mut(start);
            for segment in 0..shape.segments {
                let column = slab * self.layout.slab + segment * self.layout.segment;
                put((before, &mut rest[..shape.header]), segment, column);
            }
        }
    }

    fn pack(&mut self, codes: &[u8]) {
        let Self { s, layout, side, .. } = *self;
        s.enter(
            #[inline(always)]
            || {
                for slab in 0..layout.slabs {
                    let (start, shape) = layout.place(slab);
                    let words = &mut self.panel[start + shape.header..][..shape.words];
                    let columns = (slab * layout.slab..).step_by(LANES);
                    for (words, column) in words.chunks_exact_mut(layout.coding.bits()).zip(columns) {
                        let mut square = [[0; LANES]; LANES];
                        for (lane, out) in square.iter_mut().enumerate().take(self.rows.len()) {
                            let row = &codes[lane * layout.grid.columns..][column..layout.grid.columns];
                            match row.first_chunk() {
                                Some(whole) => *out = *whole,
                                None => out[..row.len()].copy_from_slice(row),
                            }
                        }
                        layout.coding.pack(&square, side, words);
                    }
                }
            },
        );
    }

    fn random_codes(&self, out: &mut [u8]) {
        let QuantisedLayout { weight, grid, coding, .. } = *self.layout;
        let mask = u32::from_ne_bytes([u8::MAX >> (8 - coding.bits()); 4]);
        self.s.enter(
            #[inline(always)]
            || {
                for (row, codes) in self.rows.clone().zip(out.chunks_exact_mut(grid.columns)) {
                    let key = Sampling { seed: weight.index() as u64, ..Sampling::GREEDY }.key(row as u32);
                    let four = |index: usize| cast::<_, [u8; 4]>(noise(key, index as u32) & mask);
                    let (whole, rest) = codes.as_chunks_mut();
                    for (index, codes) in whole.iter_mut().enumerate() {
                        *codes = four(index);
                    }
                    rest.copy_from_slice(&four(whole.len())[..rest.len()]);
                }
            },
        );
    }
}
