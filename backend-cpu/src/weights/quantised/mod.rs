//! Matrices of [integers](Encoding::Integer) or in [blocks](Encoding::Blocks): their layout, and in the files beside
//! this one, how they are packed and every way in which they are unpacked.
//!
//! A matrix has the same panels as a dense one, each read from front to back. A panel is a list of slabs of up to
//! 256 columns. A slab is a header of [`scales`] and then words of [`codes`], both as small as the encoding has them.
//! Its columns are in segments, within which a row has one scale and one zero or minimum.

#[macro_use]
mod codes;

#[cfg(target_arch = "x86_64")]
mod expansion;
mod fixed_point;
mod floats;
mod multiplier;
mod packing;
mod prefetch;
mod product;
mod scales;
mod tile;

use bytemuck::{Zeroable, cast};
use everyarch_backend_api::blocks::{Codes, Factors};
use everyarch_backend_api::{Encoding, GROUP_ALIGNMENT, Program, Weight, WeightId};

use self::codes::Coding;
#[cfg(target_arch = "x86_64")]
pub(crate) use self::expansion::on_amx;
pub(crate) use self::multiplier::{Multiplier, in_floats, in_integers};
pub(super) use self::packing::load_panel;
pub(super) use self::prefetch::prefetch_pair;
pub(super) use self::product::SCRATCH;
use self::scales::{Header, Scaling};
use super::PanelGrid;
use crate::simd::{LANES, Lanes, Portable, Simd};

/// The most columns in a slab, which unpacked as integers takes half of the first-level cache. A longer group is cut
/// into segments.
const SLAB_COLUMNS: usize = 256;

/// What an element has less than its code times its scale.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Offset {
    /// The scale times this number, which is the same throughout.
    Centre(u8),
    /// The scale times the segment's zero.
    Zero,
    /// The segment's minimum.
    Minimum,
}

/// The sizes of a slab's parts.
#[derive(Clone, Copy)]
struct SlabShape {
    segments: usize,
    /// In vectors.
    header: usize,
    words: usize,
}

/// The shape of one quantised matrix.
#[derive(Clone, Copy)]
pub(crate) struct QuantisedLayout {
    weight: WeightId,
    shape: Weight,
    encoding: Encoding,
    grid: PanelGrid,
    coding: Coding,
    offset: Offset,
    header: Header,
    /// Columns in every segment of a panel but the last.
    segment: usize,
    /// The same for slabs.
    slab: usize,
    slabs: usize,
    /// See [`prefetch::span_slabs`].
    span: usize,
    /// That of every slab but the last, and that of the last.
    shapes: [SlabShape; 2],
}

/// One slab of a panel.
#[derive(Clone, Copy)]
struct Slab<'a> {
    /// The panel's own scales, if each row has only one.
    row_scales: &'a [Lanes],
    header: &'a [Lanes],
    words: &'a [Lanes],
    segments: usize,
}

impl QuantisedLayout {
    pub(super) fn new(program: &Program, weight: WeightId, grid: PanelGrid) -> Self {
        let (shape, dtype) = (program.weight(weight), program.dtype());
        let encoding = shape.encoding().expect("it is a matrix");
        let longest_within = |group: usize| {
            let lengths = (1..=SLAB_COLUMNS / GROUP_ALIGNMENT).map(|units| units * GROUP_ALIGNMENT);
            let fits = |&length: &usize| group >= grid.columns || group.is_multiple_of(length);
            lengths.rev().find(fits).expect("a group is a multiple of the shortest")
        };
        let (coding, offset, segment, header) = match encoding {
            Encoding::Integer(packing) => {
                let segment = longest_within(packing.group);
                (Coding::Plain(packing.bits), Offset::Zero, segment, Header::of_integers(dtype))
            }
            Encoding::Blocks(format) => {
                let (coding, offset) = match format.codes {
                    Codes::Centred(bits) => (Coding::Plain(bits), Offset::Centre(1 << (bits - 1))),
                    Codes::FromMinimum(bits) => (Coding::Plain(bits), Offset::Minimum),
                    Codes::NonLinear | Codes::E2m1 => Coding::table(format.codes),
                    Codes::E4m3 => (Coding::E4m3, Offset::Centre(0)),
                };
                let segment = match format.factors.map(Factors::group) {
                    None if format.has_f16_scales() => format.block,
                    None => longest_within(format.block),
                    Some(group) => group,
                };
                (coding, offset, segment, Header::of_blocks(format, grid.columns))
            }
            Encoding::Dense | Encoding::W8A8 => unreachable!("{encoding:?} has a layout of its own"),
        };
        let slab = SLAB_COLUMNS / segment * segment;
        let slabs = grid.columns.div_ceil(slab);
        let shapes = [slab, grid.columns - (slabs - 1) * slab].map(|columns| {
            let segments = columns.div_ceil(segment);
            SlabShape {
                segments,
                header: header.len(segments),
                words: columns.div_ceil(LANES) * coding.bits(),
            }
        });
        let layout = Self {
            weight,
            shape,
            encoding,
            grid,
            coding,
            offset,
            header,
            segment,
            slab,
            slabs,
            span: 0,
            shapes,
        };
        Self { span: prefetch::span_slabs(&layout), ..layout }
    }

    /// Vectors of terms in a segment. The compiler sees that it is not zero.
    #[inline(always)]
    fn segment_vectors(&self) -> usize {
        (self.segment / LANES).max(1)
    }

    /// Vectors in every slab but the last.
    #[inline(always)]
    fn slab_len(&self) -> usize {
        self.shapes[0].header + self.shapes[0].words
    }

    /// Where a slab starts in its panel, and its shape.
    #[inline(always)]
    fn place(&self, slab: usize) -> (usize, SlabShape) {
        let start = self.header.row_scales + slab * self.slab_len();
        (start, self.shapes[usize::from(slab + 1 == self.slabs)])
    }

    #[inline(always)]
    pub(super) fn panel_len(&self) -> usize {
        let (start, last) = self.place(self.slabs - 1);
        start + last.header + last.words
    }

    /// A slab of the panel at the front of `panel`.
    #[inline(always)]
    fn slab<'a>(&self, panel: &'a [Lanes], slab: usize) -> Slab<'a> {
        let (start, SlabShape { segments, header, words }) = self.place(slab);
        let (header, words) = panel[start..][..header + words].split_at(header);
        Slab { row_scales: &panel[..self.header.row_scales], header, words, segments }
    }
}

#[derive(Clone, Copy)]
pub(crate) struct QuantisedMatrix<'a> {
    pub(super) layout: &'a QuantisedLayout,
    pub(super) vectors: &'a [Lanes],
}

impl<'a> QuantisedMatrix<'a> {
    #[inline(always)]
    fn panel(&self, panel: usize) -> &'a [Lanes] {
        let len = self.layout.panel_len();
        &self.vectors[panel * len..][..len]
    }

    /// The values of one row of the matrix as it was declared, a vector at a time, with any padding.
    fn row_vectors(&self, row: usize) -> impl Iterator<Item = Lanes> {
        let (layout, (panel, side, lane)) = (self.layout, self.layout.grid.locate(row));
        let (panel, bits) = (self.panel(panel), layout.coding.bits());
        let segments = (0..layout.slabs).flat_map(move |index| {
            let slab = layout.slab(panel, index);
            let words = slab.words.chunks(layout.segment / LANES * bits);
            words.enumerate().map(move |(segment, words)| (slab, segment, words))
        });
        let mut scaling = [Scaling::zeroed()];
        segments.flat_map(move |(slab, segment, words)| {
            layout.header.widen_from(Portable, &slab, segment, &mut scaling);
            let (scale, offset) = (scaling[0].scales[side][lane], scaling[0].offsets[side][lane]);
            let (zero, minimum) = match layout.offset {
                Offset::Centre(centre) => (centre.into(), 0.0),
                Offset::Zero => (cast::<_, i32>(offset) as f32, 0.0),
                Offset::Minimum => (0.0, offset),
            };
            let values =
                move |words| layout.coding.row(words, side, lane).map(|code| (code - zero) * scale - minimum);
            words.chunks(bits).map(values)
        })
    }

    /// The same, one by one.
    fn row(&self, row: usize) -> impl Iterator<Item = f32> {
        self.row_vectors(row).flatten().take(self.layout.grid.columns)
    }

    /// Writes them to `out`, times `scale`.
    pub(super) fn copy_row(&self, row: usize, scale: f32, out: &mut [f32]) {
        for (out, values) in out.chunks_mut(LANES).zip(self.row_vectors(row)) {
            Portable.store_front(values.map(|value| value * scale), out);
        }
    }
}
