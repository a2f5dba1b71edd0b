//! Takes a head's matrix through a chunk of tokens, one strip of its columns at a time.
//!
//! A strip has a row for each element of a key, and its lanes are elements of a value, so no sum crosses lanes. It
//! stays in the first-level cache for the chunk. One pass over it writes a token's change, and reads it with that
//! token's query and the next one's key. Decays gather in a scale beside the matrix, which leaves three multiply-adds
//! for each element and token: fewer than the triangular form of a chunk takes.

use super::Source;
use crate::block_pool::StatePage;
use crate::simd::{LANES, Lanes, Simd};

/// Below this the scale goes into the matrix, whose elements so stay far within f32's range.
const LEAST_SCALE: f32 = 1.0 / (1u64 << 60) as f32;
/// How far ahead of its reads a step's first pass prefetches, in vectors.
const AHEAD: usize = 64;

/// What one token does with the scale.
#[derive(Clone, Copy, Default)]
pub(super) struct Factors {
    /// The scale after the token's decay.
    decayed: f32,
    /// The scale from then on: the same, or 1 if the matrix takes it.
    pub(super) scale: f32,
    /// The share of the error that is corrected, over that scale.
    rate: f32,
}

impl Factors {
    /// `scale` is the one before the token.
    #[inline(always)]
    pub(super) fn new(scale: f32, [decay, rate]: [f32; 2]) -> Self {
        // Arithmetic on subnormal numbers is slow.
        let [decayed, rate] = [scale * decay, rate].map(|x| if x < f32::MIN_POSITIVE { 0.0 } else { x });
        let scale = if decayed < LEAST_SCALE { 1.0 } else { decayed };
        Self { decayed, scale, rate: rate / scale }
    }
}

/// Tokens that are ready for the matrix.
pub(super) struct Chunk<'a> {
    pub(super) page: StatePage,
    /// Each token's [channels](StatePage::channels): its query and key, normed, and its value. The result, before
    /// the scale, takes the value's place.
    pub(super) tokens: &'a mut [Lanes],
    pub(super) factors: &'a [Factors],
}

impl Chunk<'_> {
    /// `first_use` is given for a step's first chunk, with the address of what is read after the matrix.
    pub(super) fn advance<S: Simd>(
        self,
        s: S,
        matrix: &mut [Lanes],
        first_use: Option<(Source<'_>, *const u8)>,
    ) {
        s.enter(
            #[inline(always)]
            || {
                // Eight sums hide the latency of a multiply-add, where the registers hold as many.
                if const { S::TILE_ROWS >= 12 } {
                    self.by_strips::<S, { StatePage::STRIP }, 2>(s, matrix, first_use);
                } else if const { S::TILE_ROWS >= 6 } {
                    self.by_strips::<S, 1, 2>(s, matrix, first_use);
                } else {
                    self.by_strips::<S, 1, 1>(s, matrix, first_use);
                }
            },
        );
    }

    /// Strips are `WIDTH` vectors wide, and `ROWS` rows in turn have sums of their own.
    #[inline(always)]
    fn by_strips<S: Simd, const WIDTH: usize, const ROWS: usize>(
        self,
        s: S,
        matrix: &mut [Lanes],
        first_use: Option<(Source<'_>, *const u8)>,
    ) {
        let Self { page, tokens, factors } = self;
        let (keys, stride, len) = (page.key_vectors, page.channels(), matrix.len());
        for (index, strip) in matrix.chunks_exact_mut(keys * LANES * WIDTH).enumerate() {
            let first = index * strip.len();
            if let Some((source, _)) = first_use {
                source.fill(page.matrix().start + first, strip);
            }
            let start = match first_use {
                Some((Source::Other(other), _)) => other[page.matrix()].as_ptr().wrapping_add(first),
                _ => strip.as_ptr(),
            };
            let strip = strip.as_chunks_mut::<WIDTH>().0.as_chunks_mut::<ROWS>().0;
            let mut recalled = read(
                s,
                strip,
                &tokens[keys..2 * keys],
                #[inline(always)]
                |vector| {
                    if let Some((_, next)) = first_use {
                        s.prefetch(match (first + vector + AHEAD).checked_sub(len) {
                            None => start.wrapping_add(vector + AHEAD).cast(),
                            Some(beyond) => next.wrapping_add(beyond * size_of::<Lanes>()),
                        });
                    }
                },
            );
            for (token, &Factors { decayed, scale, rate }) in factors.iter().enumerate() {
                let (own, next) = (token * stride, (token + 1).min(factors.len() - 1) * stride);
                let value = own + 2 * keys + index * WIDTH;
                let mut change = recalled;
                for (change, value) in change.iter_mut().zip(&tokens[value..][..WIDTH]) {
                    *change = s.mul(s.mul_add(*change, s.splat(-decayed), s.load(value)), s.splat(rate));
                }
                if scale != decayed {
                    for lanes in strip.as_flattened_mut().as_flattened_mut() {
                        *lanes = s.lanes(s.mul(s.load(lanes), s.splat(decayed)));
                    }
                }
                let (query, key, next_key) =
                    (&tokens[own..][..keys], &tokens[own + keys..][..keys], &tokens[next + keys..][..keys]);
                let result;
                [result, recalled] = write_and_read(s, strip, (key, change), [query, next_key]);
                for (value, result) in tokens[value..][..WIDTH].iter_mut().zip(result) {
                    *value = s.lanes(result);
                }
            }
        }
    }
}

#[inline(always)]
fn total<S: Simd, const WIDTH: usize, const ROWS: usize>(
    s: S,
    sums: [[S::Vector; WIDTH]; ROWS],
) -> [S::Vector; WIDTH] {
    let mut total = sums[0];
    for sums in &sums[1..] {
        for column in 0..WIDTH {
            total[column] = s.add(total[column], sums[column]);
        }
    }
    total
}

/// A strip's product with `key`, summed as [`write_and_read`] sums it. `visit` is given each vector's number.
#[inline(always)]
fn read<S: Simd, const WIDTH: usize, const ROWS: usize>(
    s: S,
    strip: &[[[Lanes; WIDTH]; ROWS]],
    key: &[Lanes],
    visit: impl Fn(usize),
) -> [S::Vector; WIDTH] {
    let mut sums = [[s.splat(0.0); WIDTH]; ROWS];
    for (index, (rows, key)) in strip.iter().zip(key.as_flattened().as_chunks::<ROWS>().0).enumerate() {
        for row in 0..ROWS {
            for column in 0..WIDTH {
                visit((index * ROWS + row) * WIDTH + column);
                sums[row][column] =
                    s.mul_add(s.load(&rows[row][column]), s.splat(key[row]), sums[row][column]);
            }
        }
    }
    total(s, sums)
}

/// Adds `key` times `change` to a strip, and gives its products with both `readers`.
#[inline(always)]
fn write_and_read<S: Simd, const WIDTH: usize, const ROWS: usize>(
    s: S,
    strip: &mut [[[Lanes; WIDTH]; ROWS]],
    (key, change): (&[Lanes], [S::Vector; WIDTH]),
    readers: [&[Lanes]; 2],
) -> [[S::Vector; WIDTH]; 2] {
    let [key, first, second] =
        [key, readers[0], readers[1]].map(|terms| &terms.as_flattened().as_chunks::<ROWS>().0[..strip.len()]);
    let mut sums = [[[s.splat(0.0); WIDTH]; ROWS]; 2];
    for (((rows, key), first), second) in strip.iter_mut().zip(key).zip(first).zip(second) {
        for row in 0..ROWS {
            let (key, first, second) = (s.splat(key[row]), s.splat(first[row]), s.splat(second[row]));
            for column in 0..WIDTH {
                let state = s.mul_add(key, change[column], s.load(&rows[row][column]));
                rows[row][column] = s.lanes(state);
                sums[0][row][column] = s.mul_add(state, first, sums[0][row][column]);
                sums[1][row][column] = s.mul_add(state, second, sums[1][row][column]);
            }
        }
    }
    [total(s, sums[0]), total(s, sums[1])]
}
