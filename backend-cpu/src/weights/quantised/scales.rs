//! The header of a slab, and the f32 scales that every kernel widens it to.
//!
//! A header is made of entries, which have a value for each row of side 0 and then of side 1. Only 8-bit floats
//! alternate between the sides.
//!
//! - Integers have an entry for each segment, with the zero in its lowest byte and above it the first 24 bits of the
//!   scale, which is more than f16 or bf16 has. In an f32 program the whole scale follows.
//! - Blocks have, for each block, its scale and any minimum scale, and then for each segment any factor and any
//!   minimum factor. A scale for the whole row comes before the panel's first slab instead.

use bytemuck::{Pod, Zeroable, cast, cast_ref, cast_slice, cast_slice_mut};
use everyarch_backend_api::DType;
use everyarch_backend_api::blocks::{BlockFormat, Codes, Factors, e8m0};
use half::f16;

use super::{SLAB_COLUMNS, Slab};
use crate::simd::{E4M3_DIVISOR, LANES, Lanes, Simd};

const ZERO_MASK: u32 = 0xff;

/// An entry of bytes. One of wider values takes as many of these as a value has bytes.
type Bytes = [u32; LANES / 2];

/// What scales one segment of a panel, by side.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Scaling {
    pub(super) scales: [Lanes; 2],
    /// Zeros as i32, or minima. With a centre they are not written.
    pub(super) offsets: [Lanes; 2],
    /// For whoever unpacks the segment.
    pub(super) crosses: [Lanes; 2],
}

/// The form of a matrix's headers.
#[derive(Clone, Copy)]
pub(super) struct Header {
    has_zeros: bool,
    factors: Option<Factors>,
    /// Bytes in a scale, with any zero.
    scale: usize,
    /// Entries of each kind: 2 with minima, and otherwise 1.
    copies: usize,
    /// The logarithm of the segments in a block.
    block_shift: u32,
    /// Vectors before a panel's first slab.
    pub(super) row_scales: usize,
    /// What makes up for codes and factors that are widened to a multiple of their values.
    gain: f32,
}

impl Header {
    pub(super) fn of_integers(dtype: DType) -> Self {
        let scale = if dtype == DType::F32 { 8 } else { 4 };
        Self { has_zeros: true, factors: None, scale, copies: 1, block_shift: 0, row_scales: 0, gain: 1.0 }
    }

    pub(super) fn of_blocks(format: BlockFormat, columns: usize) -> Self {
        let BlockFormat { codes, factors, block } = format;
        let (scale, row_scales) = match format.has_f16_scales() {
            true => (2, 0),
            false if block < columns => (4, 0),
            false => (0, 2),
        };
        let block_shift = factors.map_or(0, |factors| (block.min(SLAB_COLUMNS) / factors.group()).ilog2());
        let is_e4m3 = codes == Codes::E4m3 || factors == Some(Factors::E4m3);
        let gain = if is_e4m3 { E4M3_DIVISOR } else { 1.0 } * if codes == Codes::E2m1 { 0.5 } else { 1.0 };
        let copies = 1 + usize::from(format.has_minima());
        Self { has_zeros: false, factors, scale, copies, block_shift, row_scales, gain }
    }

    /// The [`Bytes`] of so many blocks' scales and so many segments' factors.
    #[inline(always)]
    fn entries(&self, blocks: usize, segments: usize) -> usize {
        self.copies * (blocks * self.scale + segments * usize::from(self.factors.is_some()))
    }

    /// Vectors in the header of so many `segments`.
    pub(super) fn len(&self, segments: usize) -> usize {
        self.entries(segments.div_ceil(1 << self.block_shift), segments).div_ceil(2)
    }

    /// Where a segment's scales and its factors are.
    #[inline(always)]
    fn places(&self, segment: usize) -> (usize, usize) {
        let block = segment >> self.block_shift;
        (self.entries(block, block << self.block_shift), self.entries(block + 1, segment))
    }

    /// Writes the zero and the scale of a segment, for a panel's `row`.
    pub(super) fn put_integer(&self, header: &mut [Lanes], segment: usize, row: usize, zero: u8, scale: f32) {
        let (place, rounded) =
            (self.places(segment).0, scale.to_bits().saturating_add(ZERO_MASK.div_ceil(2)));
        put(header, place + self.scale - size_of::<f32>(), row, scale);
        put(header, place, row, rounded & !ZERO_MASK | u32::from(zero));
    }

    /// The same for a factor and a scale, or as the second `copy`, for those of the minimum.
    pub(super) fn put_block(
        &self,
        (row_scales, header): (&mut [Lanes], &mut [Lanes]),
        (segment, copy): (usize, usize),
        row: usize,
        (factor, scale): (Option<u8>, f32),
    ) {
        let (scales, factors) = self.places(segment);
        if let Some(factor) = factor {
            let in_pairs = self.factors == Some(Factors::E4m3);
            put(header, factors + copy, if in_pairs { row % LANES * 2 + row / LANES } else { row }, factor);
        }
        match self.scale {
            _ if !segment.is_multiple_of(1 << self.block_shift) => {}
            0 => put(row_scales, 0, row, scale),
            2 => put(header, scales + 2 * copy, row, f16::from_f32(scale)),
            _ => put(header, scales, row, scale),
        }
    }

    /// Widens a whole slab's header to the front of `out`. All the kernels of a level call one copy of it.
    #[inline(always)]
    pub(super) fn widen<'a, S: Simd>(
        &self,
        s: S,
        slab: &Slab<'_>,
        out: &'a mut [Scaling],
    ) -> &'a mut [Scaling] {
        let out = &mut out[..slab.segments];
        s.enter(
            #[inline(always)]
            || self.widen_from(s, slab, 0, out),
        );
        out
    }

    /// Fills `out` with the segments from `first` on.
    #[inline(always)]
    pub(super) fn widen_from<S: Simd>(&self, s: S, slab: &Slab<'_>, first: usize, out: &mut [Scaling]) {
        let Some(factors) = self.factors else {
            let each = self.copies * self.scale / 2;
            return self.widen_scales(s, slab, &slab.header[first * each..], out);
        };
        match (factors, self.copies) {
            (Factors::Integer16 | Factors::Integer32, 1) => self.widen_factors::<S, 1>(
                s,
                slab,
                (first, out),
                #[inline(always)]
                |entry, side| s.load_i8(&cast_ref::<_, [_; 2]>(entry)[side]),
            ),
            (Factors::Integer16 | Factors::Integer32, _) => self.widen_factors::<S, 2>(
                s,
                slab,
                (first, out),
                #[inline(always)]
                |entry, side| s.load_i8(&cast_ref::<_, [_; 2]>(entry)[side]),
            ),
            (Factors::E4m3, _) => self.widen_factors::<S, 1>(
                s,
                slab,
                (first, out),
                #[inline(always)]
                |entry, side| s.load_e4m3(cast_ref(entry), side),
            ),
            (Factors::E8m0, _) => self.widen_factors::<S, 1>(
                s,
                slab,
                (first, out),
                #[inline(always)]
                |entry, side| {
                    let powers = s.shift_into_exponent(s.widen_u8(&cast_ref::<_, [_; 2]>(entry)[side]));
                    s.max_i32(powers, s.splat(e8m0(0)))
                },
            ),
        }
    }

    /// Without factors, each segment has scales of its own at the front of `rest`.
    #[inline(always)]
    fn widen_scales<S: Simd>(&self, s: S, slab: &Slab<'_>, rest: &[Lanes], out: &mut [Scaling]) {
        match (self.scale, self.copies) {
            (2, 1) => {
                for (out, scales) in out.iter_mut().zip(rest) {
                    out.scales = widen_f16(s, cast(*scales));
                }
            }
            (2, _) => {
                for (out, [scales, minima]) in out.iter_mut().zip(rest.as_chunks().0) {
                    (out.scales, out.offsets) = (widen_f16(s, cast(*scales)), widen_f16(s, cast(*minima)));
                }
            }
            _ if self.has_zeros => {
                let (each, mask) = if self.scale == 8 { (4, !0) } else { (2, !ZERO_MASK) };
                for (segment, out) in out.iter_mut().enumerate() {
                    let entries = &rest[segment * each..][..each];
                    for side in 0..2 {
                        out.scales[side] = s.lanes(s.field(s.load(&entries[each - 2 + side]), 0, mask, 0));
                        out.offsets[side] = s.lanes(s.field(s.load(&entries[side]), 0, ZERO_MASK, 0));
                    }
                }
            }
            _ => {
                for (segment, out) in out.iter_mut().enumerate() {
                    out.scales = self
                        .widen_f32(s, if self.scale == 0 { slab.row_scales } else { &rest[2 * segment..] });
                }
            }
        }
    }

    #[inline(always)]
    fn widen_factors<S: Simd, const COPIES: usize>(
        &self,
        s: S,
        slab: &Slab<'_>,
        (mut segment, mut rest): (usize, &mut [Scaling]),
        value: impl Fn(&Bytes, usize) -> S::Vector,
    ) {
        let (entries, block) = (cast_slice::<_, Bytes>(slab.header), 1 << self.block_shift);
        while !rest.is_empty() {
            let (out, later) = rest.split_at_mut(rest.len().min(block - (segment & (block - 1))));
            let (first_scale, first_factor) = self.places(segment);
            let mut scales = [[[0.0; LANES]; 2]; COPIES];
            for (copy, scales) in scales.iter_mut().enumerate() {
                *scales = match self.scale {
                    0 => self.widen_f32(s, slab.row_scales),
                    _ => widen_f16(s, cast(entries[first_scale..].as_chunks::<2>().0[copy])),
                };
            }
            for (out, factors) in out.iter_mut().zip(entries[first_factor..].as_chunks::<COPIES>().0) {
                for (copy, out) in [&mut out.scales, &mut out.offsets].into_iter().enumerate().take(COPIES) {
                    for (side, out) in out.iter_mut().enumerate() {
                        *out = s.lanes(s.mul(value(&factors[copy], side), s.load(&scales[copy][side])));
                    }
                }
            }
            (segment, rest) = (segment + out.len(), later);
        }
    }

    #[inline(always)]
    fn widen_f32<S: Simd>(&self, s: S, entry: &[Lanes]) -> [Lanes; 2] {
        let gain = s.splat(self.gain);
        [s.lanes(s.mul(s.load(&entry[0]), gain)), s.lanes(s.mul(s.load(&entry[1]), gain))]
    }
}

#[inline(always)]
fn widen_f16<S: Simd>(s: S, entry: [[u16; LANES]; 2]) -> [Lanes; 2] {
    [s.lanes(s.load_f16(&entry[0])), s.lanes(s.load_f16(&entry[1]))]
}

/// Writes one row's value in the entry that starts after so many [`Bytes`].
fn put<T: Pod>(header: &mut [Lanes], place: usize, row: usize, value: T) {
    cast_slice_mut(header)[place * size_of::<Bytes>() / size_of::<T>() + row] = value;
}
