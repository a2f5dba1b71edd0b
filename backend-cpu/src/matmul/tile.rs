//! The inner product that `Linear` and both halves of `Attention` are made of.
//!
//! A tile is up to [`Simd::TILE_ROWS`] rows by two vectors of outputs, with its sums in registers.
//! For each step of one or two terms it loads two stored vectors, and multiplies them by one
//! broadcast from each row. Every sum takes its terms in order, so its bits do not depend on the
//! tile's height. On AMX it takes up to 32 rows and 32 terms at a time, and serves `Attention`
//! alone, since `Linear` has a kernel of its own there.

use std::array::from_fn;
use std::sync::atomic::{Ordering, compiler_fence};

use crate::format::{Format, Left, Square, Stored};
#[cfg(target_arch = "x86_64")]
use crate::simd::Amx;
use crate::simd::{LANES, Lanes, Simd};

/// A tile this low has so little to compute that the processor's own prefetcher sets its speed.
pub(crate) const LOW_ROWS: usize = 2;
/// Places that prefetches take turns at, a square at a time.
pub(crate) const STREAMS: usize = 4;
/// The most rows in a tile on any processor.
pub(crate) const MOST_ROWS: usize = 32;
#[cfg(target_arch = "x86_64")]
const _: () = assert!(MOST_ROWS == Amx::ROWS);

/// The most rows in a tile of `L`.
pub(crate) const fn most_rows<S: Simd, L: Left>() -> usize {
    if L::AMX { MOST_ROWS } else { S::TILE_ROWS }
}

/// Memory to prefetch while a tile runs, at an even pace so that it overlaps the arithmetic.
#[derive(Clone, Copy)]
pub(crate) struct Ahead {
    streams: [*const u8; STREAMS],
    /// Bytes that each stream advances at its turn.
    pace: usize,
}

impl Ahead {
    /// Streams that between them cover a `1 / share` of as many bytes as the tile reads in `F`.
    #[inline(always)]
    pub(crate) fn new<F: Format>(streams: [*const u8; STREAMS], share: usize) -> Self {
        Self { streams, pace: size_of::<Square<F>>().div_ceil(share) }
    }

    /// The same amount as one run of memory from `start`.
    #[inline(always)]
    pub(crate) fn in_line<F: Format>(start: *const u8, share: usize) -> Self {
        let part = Self::new::<F>([start; STREAMS], share).pace;
        Self { streams: from_fn(|i| start.wrapping_add(i * part)), pace: STREAMS * part }
    }

    /// Streams that stay on memory that is cached already.
    #[inline(always)]
    pub(crate) fn idle<T>(cached: &[T]) -> Self {
        Self { streams: [cached.as_ptr().cast(); STREAMS], pace: 0 }
    }

    #[inline(always)]
    fn at<F: Format>(&self, turn: usize) -> *const Stored<F> {
        self.streams[turn % STREAMS].wrapping_add(turn / STREAMS * self.pace).cast()
    }
}

/// The stored operand of a tile: for every 16 terms, one square of each side.
pub(crate) trait Right: Copy {
    type Format: Format;

    /// How many steps' room there is from one step of a square to the next.
    const STRIDE: usize;

    /// The memory from the start of one side's square. With AMX, an even group's is followed by the next group's.
    fn square(&self, group: usize, side: usize) -> &[Stored<Self::Format>];
}

/// Consecutive pairs of squares whose steps alternate, as in a panel of weights.
#[derive(Clone, Copy)]
pub(crate) struct Woven<'a, F: Format>(pub(crate) &'a [[Square<F>; 2]]);

impl<F: Format> Right for Woven<'_, F> {
    type Format = F;

    const STRIDE: usize = 2;

    #[inline(always)]
    fn square(&self, group: usize, side: usize) -> &[Stored<F>] {
        &self.0[group].as_flattened()[side * F::Left::STEP..]
    }
}

/// Squares anywhere in the KV cache.
#[derive(Clone, Copy)]
pub(crate) struct Paged<'a, F: Format> {
    pub(crate) cache: &'a [Square<F>],
    /// For every 16 terms, each side's place in `cache`.
    pub(crate) squares: &'a [[usize; 2]],
}

impl<F: Format> Right for Paged<'_, F> {
    type Format = F;

    const STRIDE: usize = 1;

    #[inline(always)]
    fn square(&self, group: usize, side: usize) -> &[Stored<F>] {
        self.cache[self.squares[group][side]..].as_flattened()
    }
}

/// The operands of `sums[side][row][lane] = Σ left[row][term] * right[side][term][lane]`.
pub(crate) struct Tile<'a, R: Right> {
    pub(crate) rows: usize,
    pub(crate) terms: usize,
    /// Every 16 terms of each row, at their [`Left::place`]. Any after the last must be zero.
    pub(crate) left: &'a [<R::Format as Format>::Left],
    pub(crate) right: R,
    pub(crate) sums: &'a mut [Lanes],
    /// Whether `sums` holds earlier terms to go on from.
    pub(crate) resume: bool,
    pub(crate) ahead: Ahead,
}

impl<F: Format, R: Right<Format = F>> Tile<'_, R> {
    #[inline(never)]
    pub(crate) fn multiply<S: Simd>(&mut self, s: S) {
        #[cfg(target_arch = "x86_64")]
        if const { F::Left::AMX } {
            return s.enter(
                #[inline(always)]
                || self.accumulate_on_amx(s),
            );
        }
        macro_rules! by_height {
            ($($rows:literal)*) => {
                match self.rows {
                    $($rows => if const { !F::Left::AMX && $rows <= S::PAIRED_ROWS } {
                        return s.enter(#[inline(always)] || self.accumulate::<S, $rows, 2>(s));
                    } else if const { !F::Left::AMX && $rows <= S::TILE_ROWS } {
                        return s.enter(#[inline(always)] || self.accumulate::<S, $rows, 1>(s));
                    })*
                    _ => {}
                }
            };
        }
        by_height!(1 2 3 4 5 6 7 8 9 10 11 12 13 14);
        unreachable!("a tile of {} rows", self.rows);
    }

    /// Two consecutive squares are already the right operand of one of AMX's products, and a run of `left` the other.
    #[cfg(target_arch = "x86_64")]
    #[inline(always)]
    fn accumulate_on_amx<S: Simd>(&mut self, s: S) {
        let Self { rows, terms, left, right, ahead, .. } = *self;
        assert!(R::STRIDE == 1, "woven weights have a kernel of their own");
        let (whole, rest) = (terms / Amx::TERMS, terms % Amx::TERMS);
        // SAFETY: a thread multiplies one tile at a time.
        let mut sums = unsafe { s.amx().begin(&mut self.sums[..2 * rows], self.resume) };
        for run in 0..whole {
            if ahead.pace > 0 {
                for turn in 0..STREAMS {
                    s.prefetch_all(ahead.at::<F>(run * STREAMS + turn), LANES);
                }
            }
            sums.add(
                &left[2 * run * rows..],
                [right.square(2 * run, 0), right.square(2 * run, 1)],
                1,
                |_| Amx::pause(),
            );
        }
        if rest > 0 {
            let mut squares = [[[0.0; LANES]; Amx::TERMS / 2]; 2];
            for (side, squares) in squares.iter_mut().enumerate() {
                copy_terms::<S, F>(s, right.square(2 * whole, side), rest, squares);
            }
            sums.add(&left[2 * whole * rows..], [&squares[0], &squares[1]], 1, |_| Amx::pause());
        }
    }

    /// Works on `SIDES` sides at a time.
    #[inline(always)]
    fn accumulate<S: Simd, const ROWS: usize, const SIDES: usize>(&mut self, s: S) {
        let (left, right) = (self.left.as_chunks::<ROWS>().0, self.right);
        let mut turn = 0;
        let (whole, rest) = (self.terms / LANES, self.terms % LANES);
        let steps = LANES / F::Left::STEP;
        let sides = self.sums[..2 * ROWS].as_chunks_mut::<ROWS>().0;
        for (pass, stored) in sides.as_chunks_mut::<SIDES>().0.iter_mut().enumerate() {
            let mut sums = [[s.splat(0.0); ROWS]; SIDES];
            if self.resume {
                for side in 0..SIDES {
                    for row in 0..ROWS {
                        sums[side][row] = s.load(&stored[side][row]);
                    }
                }
            }
            for (group, left) in left[..whole].iter().enumerate() {
                let squares = Self::squares::<SIDES>(&right, group, pass);
                if const { ROWS <= LOW_ROWS && 2 * ROWS <= S::PAIRED_ROWS } {
                    // Loads and prefetches stay in the order of their addresses.
                    let ahead = [self.ahead.at::<F>(turn), self.ahead.at::<F>(turn + 1)];
                    for step in 0..steps {
                        let vector = 2 * step * F::Left::STEP;
                        s.prefetch_all(ahead[vector / LANES].wrapping_add(vector % LANES), 2 * F::Left::STEP);
                        Self::add_step(s, left, squares, step, true, &mut sums);
                        compiler_fence(Ordering::Acquire);
                    }
                } else {
                    // The compiler finishes every load before a later prefetch, and would spill them.
                    for side in 0..SIDES {
                        s.prefetch_all(self.ahead.at::<F>(turn + side), LANES);
                    }
                    for step in 0..steps {
                        Self::add_step(s, left, squares, step, true, &mut sums);
                    }
                }
                turn += SIDES;
            }
            for step in 0..rest.div_ceil(F::Left::STEP) {
                // What is stored after the last term may be NaN.
                let all = (step + 1) * F::Left::STEP <= rest;
                Self::add_step(s, &left[whole], Self::squares(&right, whole, pass), step, all, &mut sums);
            }
            for side in 0..SIDES {
                for row in 0..ROWS {
                    stored[side][row] = s.lanes(sums[side][row]);
                }
            }
        }
    }

    /// The squares from side `first` on, cut to a constant length so that no step checks its bounds.
    #[inline(always)]
    fn squares<const SIDES: usize>(right: &R, group: usize, first: usize) -> [&[Stored<F>]; SIDES] {
        let mut squares = [&[][..]; SIDES];
        for (side, square) in squares.iter_mut().enumerate() {
            *square =
                &right.square(group, first + side)[..(LANES - F::Left::STEP) * R::STRIDE + F::Left::STEP];
        }
        squares
    }

    /// Adds the products of `all` the terms of a step, or else of its first.
    #[inline(always)]
    fn add_step<S: Simd, const ROWS: usize, const SIDES: usize>(
        s: S,
        left: &[F::Left; ROWS],
        squares: [&[Stored<F>]; SIDES],
        step: usize,
        all: bool,
        sums: &mut [[S::Vector; ROWS]; SIDES],
    ) {
        let mut loaded = [s.splat(0.0); SIDES];
        for side in 0..SIDES {
            let stored = &squares[side][step * R::STRIDE * F::Left::STEP..][..F::Left::STEP];
            loaded[side] = if all { F::load(s, stored) } else { F::load_first(s, stored) };
        }
        for row in 0..ROWS {
            let value = left[row].broadcast(s, step);
            for side in 0..SIDES {
                sums[side][row] = F::Left::mul_add(s, value, loaded[side], sums[side][row]);
            }
        }
    }
}

/// Copies the first `terms` of steps of pairs, and fills `out` with zeros. What is stored after the last term may
/// be NaN.
#[inline(always)]
pub(crate) fn copy_terms<S: Simd, F: Format>(s: S, stored: &[Stored<F>], terms: usize, out: &mut [Lanes]) {
    for (step, out) in out.iter_mut().enumerate() {
        *out = s.lanes(match terms.saturating_sub(2 * step) {
            0 => s.splat(0.0),
            1 => F::load_first(s, &stored[2 * step..][..2]),
            _ => F::load(s, &stored[2 * step..][..2]),
        });
    }
}
