//! Lets an op write its results as the tiles of bf16 that the next `Linear` multiplies. That saves a pass over
//! them and half of their bytes, and changes no bit of the product.

use bytemuck::cast;
use everyarch_backend_api::{Encoding, Op, Program};

use super::linear::even_part;
use super::tile::most_rows;
use crate::format::{Left, Pairs};
use crate::memory::Disjoint;
use crate::simd::{LANES, Simd};

/// Sixteen terms are the same with AMX and without. Only their places differ.
type Terms = Pairs<false>;

/// Fewer rows stay in f32 at every level, since a quantised product of them may not go to AMX.
pub(super) const FEWEST_ROWS: usize = 9;

/// For each op, whether it can hand tiles to the next. A buffer's last value stays in f32, for whoever reads it.
pub(crate) fn plan<L: Left>(program: &Program) -> Vec<bool> {
    if size_of::<L>() != size_of::<Terms>() {
        return Vec::new();
    }
    // Only AMX multiplies quantised weights in bf16.
    let takes_tiles = |weight| L::AMX || program.weight(weight).encoding() == Some(Encoding::Dense);
    let input = |op: &Op| match *op {
        Op::Linear(op) if takes_tiles(op.weight) => Some(op.input),
        _ => None,
    };
    let ops = program.ops();
    let hands_over = |(index, op): (usize, &Op)| {
        let out = match *op {
            Op::AddRmsNorm(op) => op.out,
            Op::Linear(op) if op.epilogue.gated => op.out,
            Op::Attention(op) if program.kv_group(op.kv).key_size.is_multiple_of(LANES) => op.out,
            _ => return false,
        };
        program.shape(out).width.is_multiple_of(L::RUN * LANES)
            && program.sole_reader(index, out) == Some(index + 1)
            && input(&ops[index + 1]) == Some(out)
    };
    ops.iter().enumerate().map(hands_over).collect()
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
    /// Those of `len` values in rows of `width`, unless there are too few.
    pub(crate) fn new<S: Simd, L: Left>(len: usize, width: usize) -> Option<Self> {
        let rows = len / width;
        (rows >= FEWEST_ROWS).then(|| Self {
            rows,
            height: even_part(rows, most_rows::<S, L>()),
            row_len: width / LANES,
            amx: L::AMX,
        })
    }

    #[inline(always)]
    pub(super) fn row(self, row: usize) -> TiledRow {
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
pub(super) struct TiledRow {
    tile: usize,
    place: (usize, usize),
    amx: bool,
}

impl TiledRow {
    const WORDS: usize = size_of::<Terms>() / size_of::<f32>();

    /// Where one of its vectors is in the buffer.
    #[inline(always)]
    pub(super) fn index(self, vector: usize) -> usize {
        let place = match self.amx {
            true => Pairs::<true>::place(vector, self.place),
            false => Pairs::<false>::place(vector, self.place),
        };
        (self.tile + place) * Self::WORDS
    }

    /// Starts to take the lines of its first `vectors` from other cores.
    #[inline(always)]
    pub(super) fn prefetch<S: Simd>(self, s: S, out: &Disjoint<'_, f32>, vectors: usize) {
        for vector in (0..vectors).step_by(if self.amx { Pairs::<true>::RUN } else { 1 }) {
            s.prefetch_to_write(out.address(self.index(vector)));
        }
    }

    /// # Safety
    ///
    /// No other thread may use this vector of this row.
    #[inline(always)]
    pub(super) unsafe fn store<S: Simd>(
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
