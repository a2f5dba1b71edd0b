//! Lets an op write its results as the tiles of bf16 that their sole reader multiplies. That saves a pass over
//! them and half of their bytes, and changes no bit of the product.

use bytemuck::cast;

use super::even_part;
use super::tile::most_rows;
use crate::format::{Left, Pairs};
use crate::memory::Disjoint;
use crate::simd::{LANES, Simd};

/// Sixteen terms are the same with AMX and without. Only their places differ.
type Terms = Pairs<false>;

/// Fewer rows stay in f32 at every level, since a quantised product of them may not go to AMX.
pub(crate) const FEWEST_ROWS: usize = 9;

/// The kinds of tile that can be handed over.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum TileKind {
    Pairs,
    Amx,
}

impl TileKind {
    /// The kind that holds `L`, if that is bf16.
    pub(crate) fn of<L: Left>() -> Option<Self> {
        (size_of::<L>() == size_of::<Terms>()).then_some(if L::AMX { Self::Amx } else { Self::Pairs })
    }

    /// Whether rows of this width need no padding.
    pub(crate) fn fits(self, width: usize) -> bool {
        width.is_multiple_of(LANES * if self == Self::Amx { Pairs::<true>::RUN } else { Pairs::<false>::RUN })
    }
}

/// The tiles of a buffer's rows.
#[derive(Clone, Copy)]
pub(crate) struct Tiling {
    rows: usize,
    height: usize,
    row_len: usize,
    amx: bool,
}

impl Tiling {
    /// Those of so many `rows` of `width`, unless there are too few.
    pub(crate) fn new<S: Simd, L: Left>(rows: usize, width: usize) -> Option<Self> {
        (rows >= FEWEST_ROWS).then(|| Self {
            rows,
            height: even_part(rows, most_rows::<S, L>()),
            row_len: width / LANES,
            amx: L::AMX,
        })
    }

    #[inline(always)]
    pub(crate) fn row(self, row: usize) -> TiledRow {
        let within = (row as u32 % self.height as u32) as usize;
        TiledRow {
            tile: (row - within) * self.row_len,
            place: (within, self.height.min(self.rows + within - row)),
            amx: self.amx,
        }
    }
}

/// Where one row is among tiles.
#[derive(Clone, Copy)]
pub(crate) struct TiledRow {
    tile: usize,
    place: (usize, usize),
    amx: bool,
}

impl TiledRow {
    const WORDS: usize = size_of::<Terms>() / size_of::<f32>();

    /// Where one of its vectors is in the buffer.
    #[inline(always)]
    pub(crate) fn index(self, vector: usize) -> usize {
        let place = match self.amx {
            true => Pairs::<true>::place(vector, self.place),
            false => Pairs::<false>::place(vector, self.place),
        };
        (self.tile + place) * Self::WORDS
    }

    /// Starts to take the lines of its first `vectors` from other cores.
    #[inline(always)]
    pub(crate) fn prefetch<S: Simd>(self, s: S, out: &Disjoint<'_, f32>, vectors: usize) {
        for vector in (0..vectors).step_by(if self.amx { Pairs::<true>::RUN } else { 1 }) {
            s.prefetch_to_write(out.address(self.index(vector)));
        }
    }

    /// # Safety
    ///
    /// No other thread may use this vector of this row.
    #[inline(always)]
    pub(crate) unsafe fn store<S: Simd>(
        self,
        s: S,
        out: &Disjoint<'_, f32>,
        vector: usize,
        values: S::Vector,
    ) {
        let words: [f32; Self::WORDS] = cast(Terms::new(s, values));
        // SAFETY: each vector of each row has a place of its own.
        unsafe { out.part(self.index(vector), Self::WORDS) }.copy_from_slice(&words);
    }
}
