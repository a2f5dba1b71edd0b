//! Quantised matrices in the order in which `Linear` reads them, packed as they are loaded.
//!
//! A matrix has the same panels as a dense one, each read from front to back. A panel is a list of
//! segments, whose columns share scales. A segment is a header and then words of codes. Each is two
//! vectors, one for each side, with a 32-bit lane for each of the side's rows:
//!
//! - a lane of the header has the zero in its lowest byte, and above it the first 24 bits of the scale,
//!   which is more than f16 or bf16 has. In an f32 program the whole scales follow.
//! - a lane of a word has 4 or 8 consecutive columns, each at its [`code_place`].

use std::ops::Range;
use std::sync::OnceLock;

use bytemuck::{cast, cast_slice_mut};
use everyarch_backend_api::sampling::{Sampling, noise};
use everyarch_backend_api::{
    Bytes, DType, Encoding, GROUP_ALIGNMENT, Op, Program, QuantisedRows, Result, WeightId, WeightKind,
    Weights,
};

use crate::memory::{Disjoint, Region, bytes_of};
use crate::pool::Pool;
use crate::simd::{LANES, Lanes, Simd};
use crate::weights::Packing;

/// A longer group is cut into segments, so that a slab of any matrix can be whole segments.
pub(crate) const MAX_SEGMENT_COLUMNS: usize = 256;
pub(crate) const ZERO_MASK: u32 = 0xff;

/// The lowest bit of one of a word's `bits`-bit codes. Even columns are in the low half and odd ones in
/// the high, like the terms of a pair of 16-bit integers.
#[inline(always)]
pub(crate) const fn code_place(bits: usize, column: usize) -> u32 {
    (column / 2 * bits + column % 2 * 16) as u32
}

/// The shape and the place of one quantised matrix.
#[derive(Clone, Copy)]
pub(crate) struct Layout {
    weight: WeightId,
    pub(crate) packing: Packing,
    /// Bits in a code, which is also the number of vectors that hold 16 columns of a panel.
    pub(crate) bits: usize,
    group: usize,
    /// Columns in every segment of a panel but the last.
    pub(crate) segment: usize,
    /// Vectors in a header, of which the last two have the scales.
    pub(crate) header: usize,
    /// The bits of those lanes that are the scale.
    pub(crate) scale_mask: u32,
    first: usize,
}

impl Layout {
    fn new(program: &Program, weight: WeightId, gated: bool, first: usize) -> Option<Self> {
        let shape = program.weight(weight);
        let WeightKind::Matrix(Encoding::Integer(everyarch_backend_api::Packing { bits, group })) =
            shape.kind
        else {
            return None;
        };
        let mut lengths = (GROUP_ALIGNMENT..=MAX_SEGMENT_COLUMNS).rev();
        let segment = lengths.find(|&length| {
            length.is_multiple_of(GROUP_ALIGNMENT) && (group >= shape.columns || group.is_multiple_of(length))
        })?;
        let (header, scale_mask) = if program.dtype() == DType::F32 { (4, !0) } else { (2, !ZERO_MASK) };
        let packing = Packing::new(program, weight, gated);
        Some(Self { weight, packing, bits, group, segment, header, scale_mask, first })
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
        self.len_of(self.packing.columns)
    }

    fn len(&self) -> usize {
        self.packing.panels().saturating_mul(self.panel_len())
    }
}

/// Each `Linear`'s matrix that is quantised, once, in the order of use.
fn layouts(program: &Program) -> Vec<Layout> {
    let (mut layouts, mut len) = (Vec::<Layout>::new(), 0usize);
    for op in program.ops() {
        let Op::Linear(op) = *op else { continue };
        let (weight, gated) = (op.weight, op.epilogue.gated);
        if !layouts.iter().any(|known| (known.weight, known.packing.gated) == (weight, gated))
            && let Some(layout) = Layout::new(program, weight, gated, len)
        {
            len = len.saturating_add(layout.len());
            layouts.push(layout);
        }
    }
    layouts
}

fn total_len(layouts: &[Layout]) -> usize {
    layouts.last().map_or(0, |last| last.first.saturating_add(last.len()))
}

/// The memory of all a program's quantised matrices.
pub(crate) fn size(program: &Program) -> Bytes {
    bytes_of::<Lanes>(total_len(&layouts(program)))
}

#[derive(Clone, Copy)]
pub(crate) struct QuantisedMatrix<'a> {
    pub(crate) layout: &'a Layout,
    pub(crate) vectors: &'a [Lanes],
}

impl QuantisedMatrix<'_> {
    /// The values of one row of the matrix as it was declared.
    pub(crate) fn row(&self, row: usize) -> impl Iterator<Item = f32> {
        let Layout { packing, bits, segment, header, scale_mask, .. } = *self.layout;
        let (panel, side, lane) = packing.locate(row);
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
        columns.take(packing.columns)
    }
}

pub(crate) struct QuantisedWeights {
    /// For each weight, its layout when it is not gated and when it is.
    layouts: Vec<[Option<Layout>; 2]>,
    vectors: Region<Lanes>,
}

impl QuantisedWeights {
    /// One matrix at a time, because the reader holds on to what it has begun.
    pub(crate) fn load<S: Simd>(
        s: S,
        pool: &mut Pool,
        program: &Program,
        source: Weights<'_>,
    ) -> Result<Self> {
        let in_order = layouts(program);
        let mut vectors = Region::new(total_len(&in_order))?.with_huge_pages();
        let mut layouts = vec![[None; 2]; program.weights().len()];
        let out = Disjoint::new(&mut vectors);
        for layout in in_order {
            let failure = OnceLock::new();
            pool.run(layout.packing.panels(), |panel, _| {
                // SAFETY: panels do not overlap, and each is one task.
                let out = unsafe { out.part(layout.first + panel * layout.panel_len(), layout.panel_len()) };
                if failure.get().is_none()
                    && let Err(error) = load_panel(s, source, &layout, panel, cast_slice_mut(out))
                {
                    _ = failure.set(error);
                }
            })?;
            failure.into_inner().map_or(Ok(()), Err)?;
            layouts[layout.weight.index()][usize::from(layout.packing.gated)] = Some(layout);
        }
        Ok(Self { layouts, vectors })
    }

    /// The matrix of a `Linear`, unless it is dense.
    pub(crate) fn matrix(&self, weight: WeightId, gated: bool) -> Option<QuantisedMatrix<'_>> {
        let layout = self.layouts[weight.index()][usize::from(gated)].as_ref()?;
        Some(QuantisedMatrix { layout, vectors: &self.vectors[layout.first..][..layout.len()] })
    }
}

/// `out` starts as zeros, which stand for the rows past the matrix's edge.
fn load_panel<S: Simd>(
    s: S,
    source: Weights<'_>,
    layout: &Layout,
    panel: usize,
    out: &mut [[u32; LANES]],
) -> Result<()> {
    let (columns, groups) = (layout.packing.columns, layout.packing.columns.div_ceil(layout.group));
    let (mut codes, mut zeros) = (vec![0; LANES * columns], vec![0; LANES * groups]);
    let mut scales = vec![0.0; LANES * groups];
    for side in 0..2 {
        let rows = layout.packing.rows(panel, side);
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
fn random_rows(layout: &Layout, rows: Range<usize>, out: QuantisedRows<'_>) {
    let (columns, levels) = (layout.packing.columns, 1u32 << layout.bits);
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
