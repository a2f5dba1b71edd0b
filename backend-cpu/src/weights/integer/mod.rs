//! Matrices of [integers](everyarch_backend_api::Encoding::Integer): how they are packed, and in the files beside
//! this one, every way in which they are unpacked.
//!
//! A matrix has the same panels as a dense one, each read from front to back. A panel is a list of
//! segments, whose columns share scales. A segment is a header and then words of codes. Each is two
//! vectors, one for each side, with a 32-bit lane for each of the side's rows:
//!
//! - a lane of the header has the zero in its lowest byte, and above it the first 24 bits of the scale,
//!   which is more than f16 or bf16 has. In an f32 program the whole scales follow.
//! - a lane of a word has 4 or 8 consecutive columns, each at its [`code_place`].

#[cfg(target_arch = "x86_64")]
mod expansion;
mod fixed_point;
mod floats;
mod multiplier;
mod product;

use std::ops::Range;

use bytemuck::cast;
use everyarch_backend_api::sampling::{Sampling, noise};
use everyarch_backend_api::{DType, GROUP_ALIGNMENT, Packing, QuantisedRows, Result, WeightId, Weights};

#[cfg(target_arch = "x86_64")]
pub(crate) use self::expansion::on_amx;
pub(crate) use self::multiplier::{Multiplier, in_floats, in_integers};
pub(super) use self::product::{SCRATCH, prefetch_pair};
use super::PanelGrid;
use crate::simd::{LANES, Lanes, Simd};

/// A longer group is cut into segments, so that a slab of any matrix can be whole segments.
pub(crate) const MAX_SEGMENT_COLUMNS: usize = 256;
pub(crate) const ZERO_MASK: u32 = 0xff;

/// The lowest bit of one of a word's `bits`-bit codes. Even columns are in the low half and odd ones in
/// the high, like the terms of a pair of 16-bit integers.
#[inline(always)]
pub(crate) const fn code_place(bits: usize, column: usize) -> u32 {
    (column / 2 * bits + column % 2 * 16) as u32
}

/// The shape of one quantised matrix.
#[derive(Clone, Copy)]
pub(crate) struct IntegerLayout {
    weight: WeightId,
    pub(crate) grid: PanelGrid,
    /// Bits in a code, which is also the number of vectors that hold 16 columns of a panel.
    pub(crate) bits: usize,
    group: usize,
    /// Columns in every segment of a panel but the last.
    pub(crate) segment: usize,
    /// Vectors in a header, of which the last two have the scales.
    pub(crate) header: usize,
    /// The bits of those lanes that are the scale.
    pub(crate) scale_mask: u32,
}

impl IntegerLayout {
    pub(super) fn new(
        weight: WeightId,
        grid: PanelGrid,
        Packing { bits, group }: Packing,
        dtype: DType,
    ) -> Self {
        let mut lengths = (1..=MAX_SEGMENT_COLUMNS / GROUP_ALIGNMENT).map(|units| units * GROUP_ALIGNMENT);
        let segment = lengths.rfind(|&length| group >= grid.columns || group.is_multiple_of(length));
        let segment = segment.expect("a group is a multiple of the shortest");
        let (header, scale_mask) = if dtype == DType::F32 { (4, !0) } else { (2, !ZERO_MASK) };
        Self { weight, grid, bits, group, segment, header, scale_mask }
    }

    /// Vectors in a whole segment.
    #[inline(always)]
    pub(crate) fn segment_len(&self) -> usize {
        self.header + self.segment / LANES * self.bits
    }

    /// Vectors that hold the first `columns` of a panel.
    #[inline(always)]
    pub(crate) fn len_of(&self, columns: usize) -> usize {
        columns.div_ceil(self.segment) * self.header + columns.div_ceil(LANES) * self.bits
    }

    #[inline(always)]
    pub(crate) fn panel_len(&self) -> usize {
        self.len_of(self.grid.columns)
    }
}

#[derive(Clone, Copy)]
pub(crate) struct IntegerMatrix<'a> {
    pub(crate) layout: &'a IntegerLayout,
    pub(crate) vectors: &'a [Lanes],
}

impl IntegerMatrix<'_> {
    /// The values of one row of the matrix as it was declared.
    pub(crate) fn row(&self, row: usize) -> impl Iterator<Item = f32> {
        let IntegerLayout { grid, bits, segment, header, scale_mask, .. } = *self.layout;
        let (panel, side, lane) = grid.locate(row);
        let panel = &self.vectors[panel * self.layout.panel_len()..][..self.layout.panel_len()];
        let columns = panel.chunks(self.layout.segment_len()).flat_map(move |vectors| {
            let word = move |pair: usize| vectors[2 * pair + side][lane].to_bits();
            let (zero, scale) = (word(0) & ZERO_MASK, f32::from_bits(word(header / 2 - 1) & scale_mask));
            (0..segment).map(move |column| {
                let word = word(header / 2 + column * bits / 32);
                let code = word >> code_place(bits, column % (32 / bits)) & ((1 << bits) - 1);
                (code as f32 - zero as f32) * scale
            })
        });
        columns.take(grid.columns)
    }
}

/// `out` starts as zeros, which stand for the rows past the matrix's edge.
pub(super) fn load_panel<S: Simd>(
    s: S,
    source: Weights<'_>,
    layout: &IntegerLayout,
    panel: usize,
    out: &mut [[u32; LANES]],
) -> Result<()> {
    let (columns, groups) = (layout.grid.columns, layout.grid.columns.div_ceil(layout.group));
    let (mut codes, mut zeros) = (vec![0; LANES * columns], vec![0; LANES * groups]);
    let mut scales = vec![0.0; LANES * groups];
    for side in 0..2 {
        let rows = layout.grid.rows(panel, side);
        let lanes = rows.len();
        let unpacked = QuantisedRows {
            codes: &mut codes[..lanes * columns],
            zeros: &mut zeros[..lanes * groups],
            scales: &mut scales[..lanes * groups],
        };
        match source {
            _ if rows.is_empty() => continue,
            Weights::Stored(reader) => reader.read_quantised(layout.weight, rows, unpacked)?,
            Weights::Random => s.enter(
                #[inline(always)]
                || random_rows(layout, rows, unpacked),
            ),
        }
        for (index, segment) in out.chunks_mut(layout.segment_len()).enumerate() {
            let (header, words) = segment.split_at_mut(layout.header);
            let (first, words) = (index * layout.segment, words.as_chunks_mut().0);
            for lane in 0..lanes {
                let group = lane * groups + first / layout.group;
                let scale = scales[group].to_bits();
                let rounded = scale.saturating_add(ZERO_MASK.div_ceil(2)) & !ZERO_MASK;
                header[layout.header - 2 + side][lane] = scale;
                header[side][lane] = rounded | u32::from(zeros[group]);
                let codes = &codes[lane * columns..][first..columns.min(first + layout.segment)];
                match layout.bits {
                    4 => pack::<8>(codes, words, side, lane),
                    _ => pack::<4>(codes, words, side, lane),
                }
            }
        }
    }
    Ok(())
}

/// Writes one row's codes in a segment, `CODES` to a word.
fn pack<const CODES: usize>(codes: &[u8], words: &mut [[[u32; LANES]; 2]], side: usize, lane: usize) {
    // One multiplication moves every other code to its place in a half of the word.
    let word = |codes: [u8; CODES]| {
        let mut bytes = [0; 8];
        bytes[..CODES].copy_from_slice(&codes);
        let bytes = u64::from_le_bytes(bytes);
        let half = |first: u32| {
            let spread = bytes >> (8 * first) & 0x00ff_00ff_00ff_00ff;
            let gather = if CODES == 8 { 1 << 48 | 1 << 36 | 1 << 24 | 1 << 12 } else { 1 << 48 | 1 << 40 };
            (spread.wrapping_mul(gather) >> 48) as u32
        };
        half(0) | half(1) << 16
    };
    let (whole, rest) = codes.as_chunks::<CODES>();
    for (&codes, words) in whole.iter().zip(&mut *words) {
        words[side][lane] = word(codes);
    }
    if !rest.is_empty() {
        words[whole.len()][side][lane] = word(std::array::from_fn(|i| rest.get(i).copied().unwrap_or(0)));
    }
}

#[inline(always)]
fn random_rows(layout: &IntegerLayout, rows: Range<usize>, out: QuantisedRows<'_>) {
    let (columns, levels) = (layout.grid.columns, 1u32 << layout.bits);
    out.zeros.fill((levels / 2) as u8);
    out.scales.fill((12.0 / columns as f32).sqrt() / levels as f32);
    for (row, codes) in rows.zip(out.codes.chunks_exact_mut(columns)) {
        let key = Sampling { seed: layout.weight.index() as u64, ..Sampling::GREEDY }.key(row as u32);
        let four = |index: usize| cast::<_, [u8; 4]>(noise(key, index as u32) & ((levels - 1) * 0x0101_0101));
        let (whole, rest) = codes.as_chunks_mut();
        for (index, codes) in whole.iter_mut().enumerate() {
            *codes = four(index);
        }
        rest.copy_from_slice(&four(whole.len())[..rest.len()]);
    }
}
