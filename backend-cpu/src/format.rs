//! The number formats of weights and of the KV cache, the square in which both are stored, and the
//! form of the activations that multiply them.

use bytemuck::{Pod, Zeroable, cast};
use everyarch_backend_api::DType;
use half::{bf16, f16};

use crate::simd::{BF16_PLACES, LANES, Lanes, Simd};

/// 16 stored elements. One step of a square is [`Left::STEP`] of these.
pub(crate) type Stored<F> = [<F as Format>::Element; LANES];

/// 16 consecutive terms of 16 sums, each at its [`Format::index`]. A lane belongs to one sum.
pub(crate) type Square<F> = [Stored<F>; LANES];

/// 16 consecutive terms of one row of activations. They are multiplied in steps.
pub(crate) trait Left: Pod + Send + Sync {
    /// Terms in a step.
    const STEP: usize;
    /// Whether AMX multiplies them.
    const AMX: bool = false;
    /// How many of one row's lie together in a tile.
    const RUN: usize = if Self::AMX { 2 } else { 1 };

    /// Where one of a row's is in a tile: by run, then by row.
    #[inline(always)]
    fn place(vector: usize, (row, rows): (usize, usize)) -> usize {
        (vector / Self::RUN * rows + row) * Self::RUN + vector % Self::RUN
    }

    /// How many a tile keeps for a row of so many `vectors`.
    #[inline(always)]
    fn row_len(vectors: usize) -> usize {
        vectors.next_multiple_of(Self::RUN)
    }

    /// Fills the last run of a row of so many `vectors` with zeros.
    #[inline(always)]
    fn pad(tile: &mut [Self], vectors: usize, row: (usize, usize)) {
        for vector in vectors..Self::row_len(vectors) {
            tile[Self::place(vector, row)] = Self::zeroed();
        }
    }

    fn new<S: Simd>(s: S, terms: S::Vector) -> Self;

    /// One step's terms, in every lane.
    fn broadcast<S: Simd>(&self, s: S, step: usize) -> S::Vector;

    /// Adds one step's products to `sums`.
    fn mul_add<S: Simd>(s: S, left: S::Vector, right: S::Vector, sums: S::Vector) -> S::Vector;
}

impl Left for Lanes {
    const STEP: usize = 1;

    #[inline(always)]
    fn new<S: Simd>(s: S, terms: S::Vector) -> Self {
        s.lanes(terms)
    }

    #[inline(always)]
    fn broadcast<S: Simd>(&self, s: S, step: usize) -> S::Vector {
        s.splat(self[step])
    }

    #[inline(always)]
    fn mul_add<S: Simd>(s: S, left: S::Vector, right: S::Vector, sums: S::Vector) -> S::Vector {
        s.mul_add(left, right, sums)
    }
}

/// Terms rounded to bf16, two in each word.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
pub(crate) struct Pairs<const AMX: bool>([u32; LANES / 2]);

impl<const AMX: bool> Left for Pairs<AMX> {
    const STEP: usize = 2;
    const AMX: bool = AMX;

    #[inline(always)]
    fn new<S: Simd>(s: S, terms: S::Vector) -> Self {
        cast(s.round_to_bf16(terms))
    }

    #[inline(always)]
    fn broadcast<S: Simd>(&self, s: S, step: usize) -> S::Vector {
        s.splat(f32::from_bits(self.0[step]))
    }

    #[inline(always)]
    fn mul_add<S: Simd>(s: S, left: S::Vector, right: S::Vector, sums: S::Vector) -> S::Vector {
        s.dot_bf16(left, right, sums)
    }
}

/// A [`DType`] and its layout, as a type.
pub(crate) trait Format: Copy + 'static {
    const DTYPE: DType;
    /// Whether an element counts multiples of a scale that is kept elsewhere.
    const SCALED: bool = false;

    type Element: Pod + Send + Sync;
    type Left: Left;

    /// Where a lane comes among those of one step.
    #[inline(always)]
    fn place(lane: usize) -> usize {
        lane
    }

    /// Where an element is in a flattened square: by step, then by place, then by term.
    #[inline(always)]
    fn index(term: usize, lane: usize) -> usize {
        let step = Self::Left::STEP;
        (term / step * LANES + Self::place(lane)) * step + term % step
    }

    /// One element's value.
    #[inline(always)]
    fn get(square: &Square<Self>, term: usize, lane: usize) -> f32 {
        Self::to_f32(square.as_flattened()[Self::index(term, lane)])
    }

    fn to_f32(element: Self::Element) -> f32;

    /// One step of a square, as [`Left::mul_add`] takes it.
    fn load<S: Simd>(s: S, step: &[Stored<Self>]) -> S::Vector;

    /// The same with only the step's first term, and zero in place of any other.
    #[inline(always)]
    fn load_first<S: Simd>(s: S, step: &[Stored<Self>]) -> S::Vector {
        Self::load(s, step)
    }

    /// Rounds each lane. The result is in lane order, which may not be the stored order.
    fn round<S: Simd>(s: S, vector: S::Vector) -> [Self::Element; LANES];
}

#[derive(Clone, Copy)]
pub(crate) struct F16;

impl Format for F16 {
    const DTYPE: DType = DType::F16;

    type Element = u16;
    type Left = Lanes;

    #[inline(always)]
    fn to_f32(bits: u16) -> f32 {
        f16::from_bits(bits).to_f32()
    }

    #[inline(always)]
    fn load<S: Simd>(s: S, step: &[Stored<Self>]) -> S::Vector {
        s.load_f16(&step[0])
    }

    #[inline(always)]
    fn round<S: Simd>(s: S, vector: S::Vector) -> [u16; LANES] {
        s.round_to_f16(vector)
    }
}

/// bf16 that is widened to f32 and then multiplied.
#[derive(Clone, Copy)]
pub(crate) struct Bf16;

impl Format for Bf16 {
    const DTYPE: DType = DType::BF16;

    type Element = u16;
    type Left = Lanes;

    #[inline(always)]
    fn place(lane: usize) -> usize {
        BF16_PLACES[lane]
    }

    #[inline(always)]
    fn to_f32(bits: u16) -> f32 {
        bf16::from_bits(bits).to_f32()
    }

    #[inline(always)]
    fn load<S: Simd>(s: S, step: &[Stored<Self>]) -> S::Vector {
        s.load_bf16(&step[0])
    }

    #[inline(always)]
    fn round<S: Simd>(s: S, vector: S::Vector) -> [u16; LANES] {
        s.round_to_bf16(vector)
    }
}

/// bf16 that is multiplied as it is stored, two terms at a time.
#[derive(Clone, Copy)]
pub(crate) struct PairedBf16<const AMX: bool>;

impl<const AMX: bool> Format for PairedBf16<AMX> {
    const DTYPE: DType = DType::BF16;

    type Element = u16;
    type Left = Pairs<AMX>;

    #[inline(always)]
    fn to_f32(bits: u16) -> f32 {
        Bf16::to_f32(bits)
    }

    #[inline(always)]
    fn load<S: Simd>(s: S, step: &[Stored<Self>]) -> S::Vector {
        s.load(&cast([step[0], step[1]]))
    }

    #[inline(always)]
    fn load_first<S: Simd>(s: S, step: &[Stored<Self>]) -> S::Vector {
        let mut pairs: [u32; LANES] = cast([step[0], step[1]]);
        for pair in &mut pairs {
            *pair &= cast::<_, u32>([u16::MAX, 0]);
        }
        s.load(&cast(pairs))
    }

    #[inline(always)]
    fn round<S: Simd>(s: S, vector: S::Vector) -> [u16; LANES] {
        s.round_to_bf16(vector)
    }
}

#[derive(Clone, Copy)]
pub(crate) struct F32;

impl Format for F32 {
    const DTYPE: DType = DType::F32;

    type Element = f32;
    type Left = Lanes;

    #[inline(always)]
    fn to_f32(value: f32) -> f32 {
        value
    }

    #[inline(always)]
    fn load<S: Simd>(s: S, step: &[Stored<Self>]) -> S::Vector {
        s.load(&step[0])
    }

    #[inline(always)]
    fn round<S: Simd>(s: S, vector: S::Vector) -> [f32; LANES] {
        s.lanes(vector)
    }
}

/// Multiples of a scale, which are widened to f32 and then multiplied. Only the KV cache has them.
#[derive(Clone, Copy)]
pub(crate) struct Int8;

impl Format for Int8 {
    const DTYPE: DType = DType::F32;
    const SCALED: bool = true;

    type Element = i8;
    type Left = Lanes;

    #[inline(always)]
    fn to_f32(multiple: i8) -> f32 {
        multiple.into()
    }

    #[inline(always)]
    fn load<S: Simd>(s: S, step: &[Stored<Self>]) -> S::Vector {
        s.load_i8(&step[0])
    }

    /// For magnitudes up to 127.
    #[inline(always)]
    fn round<S: Simd>(s: S, vector: S::Vector) -> [i8; LANES] {
        let mut rounded = [0; LANES];
        for (multiple, value) in rounded.iter_mut().zip(s.lanes(s.round_to_i32(vector))) {
            *multiple = value.to_bits() as i8;
        }
        rounded
    }
}
