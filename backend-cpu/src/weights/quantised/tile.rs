//! One tile's operands, and the choice of its kernel by height and coding.

use super::QuantisedLayout;
use super::codes::Decoder;
use super::prefetch::Prefetcher;
use super::product::Products;
use super::scales::Scaling;
use crate::host::Reading;
use crate::simd::{Lanes, Simd};

/// The operands of `totals[side][row][lane] += Σ scale * Σ left[row][term] * (code - zero)`, in one slab.
pub(super) struct ScaledTile<'a, L> {
    pub(super) layout: &'a QuantisedLayout,
    /// For each segment any summary of each row, and after them for every 16 terms those of each row. It may go on.
    pub(super) left: &'a [L],
    /// The words, packed or unpacked.
    pub(super) right: &'a [Lanes],
    pub(super) scalings: &'a [Scaling],
    pub(super) totals: &'a mut [Lanes],
}

/// Calls `$kernel` with a tile's height and the sides whose sums fit in registers together, up to `$most` rows.
macro_rules! by_height {
    ($s:ident: $S:ident, $rows:expr, $most:expr, $kernel:ident) => {
        by_height!($s: $S, $rows, $most, $kernel, 1 2 3 4 5 6 7 8 9 10 11 12)
    };
    ($s:ident: $S:ident, $rows:expr, $most:expr, $kernel:ident, $($height:literal)*) => {{
        match $rows {
            $($height => if const { $height <= $most && $height <= $S::PAIRED_ROWS } {
                return $s.enter(#[inline(always)] || $kernel!($height, 2));
            } else if const { $height <= $most && $height <= $S::TILE_ROWS } {
                return $s.enter(#[inline(always)] || $kernel!($height, 1));
            })*
            _ => {}
        }
        unreachable!("a tile of {} rows", $rows)
    }};
}

impl<L> ScaledTile<'_, L> {
    /// Multiplies unpacked words, while it prefetches from `ahead` so many lines for every 16 terms.
    #[inline(never)]
    pub(super) fn multiply<S: Simd, P: Products<Left = L>>(&mut self, s: S, ahead: (*const Lanes, usize)) {
        macro_rules! kernel {
            ($rows:literal, $sides:literal) => {
                P::add_unpacked::<S, $rows, $sides>(s, self, ahead)
            };
        }
        by_height!(s: S, self.totals.len() / 2, P::MOST_ROWS, kernel)
    }
}

/// The most rows that unpack in registers. Any more would leave too few.
pub(super) const fn packed_rows<S: Simd, P: Products, D: Decoder>() -> usize {
    match (D::IS_INTEGER || P::STEP == 1, D::IS_COMMON) {
        (false, _) => 0,
        (true, false) => P::STEP,
        (true, true) => S::TILE_ROWS / 2 + 1,
    }
}

/// A low tile, and a whole panel as it is stored.
pub(super) struct PackedTile<'a, L> {
    pub(super) layout: &'a QuantisedLayout,
    pub(super) left: &'a [L],
    /// How many of those a row has in a slab.
    pub(super) slab_left: usize,
    pub(super) panel: &'a [Lanes],
    /// Room for a slab's.
    pub(super) scalings: &'a mut [Scaling],
    pub(super) totals: &'a mut [Lanes],
    pub(super) reading: Reading,
}

impl<L> PackedTile<'_, L> {
    #[inline(never)]
    pub(super) fn multiply<S: Simd, P: Products<Left = L>>(&mut self, s: S) {
        with_decoder!(self.layout.coding, D => self.multiply_with::<S, P, D>(s));
    }

    #[inline(always)]
    fn multiply_with<S: Simd, P: Products<Left = L>, D: Decoder>(&mut self, s: S) {
        macro_rules! kernel {
            ($rows:literal, $sides:literal) => {
                self.add_slabs::<S, P, D, $rows, $sides>(s)
            };
        }
        by_height!(s: S, self.totals.len() / 2, packed_rows::<S, P, D>(), kernel)
    }

    #[inline(always)]
    fn add_slabs<S: Simd, P: Products<Left = L>, D: Decoder, const ROWS: usize, const SIDES: usize>(
        &mut self,
        s: S,
    ) {
        let Self { layout, left, slab_left, panel, reading, .. } = *self;
        let mut before = 0;
        for index in 0..layout.slabs {
            let slab = layout.slab(panel, index);
            let ahead = Prefetcher::new::<S, D>(s, reading, layout, (&slab, before));
            before = if before + 1 == layout.span { 0 } else { before + 1 };
            let (left, scalings) =
                (&left[index * slab_left * ROWS..], layout.header.widen(s, &slab, self.scalings));
            let mut tile = ScaledTile { layout, left, right: slab.words, scalings, totals: self.totals };
            P::add_packed::<S, D, ROWS, SIDES>(s, &mut tile, ahead);
        }
    }
}
