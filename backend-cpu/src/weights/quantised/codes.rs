//! The words of a slab. 16 columns of a panel take as many vectors as a code has bits.
//!
//! A 32-bit lane belongs to one row of each side. Its low half has their even columns and its high half the odd ones,
//! like the terms of a pair of 16-bit integers, so a step is two columns. The same half of consecutive vectors is one
//! stream of bits, lowest first, in which each step has the code of side 0 and then that of side 1.
//!
//! 8-bit floats are widened from memory, so they are bytes: by column, then lane, then side.

use std::array::from_fn;

use bytemuck::{cast, cast_slice, cast_slice_mut};
use everyarch_backend_api::blocks::{Codes, E2M1_DOUBLED, NON_LINEAR, e4m3};

use super::Offset;
use crate::simd::{E4M3_DIVISOR, LANES, Lanes, Simd};

/// Steps in 16 columns.
pub(super) const STEPS: usize = LANES / 2;
/// Multiplies the low half of a lane into both.
pub(super) const BOTH_HALVES: u32 = 0x0001_0001;

/// How a code becomes a number.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Coding {
    /// It is one, of so many bits.
    Plain(usize),
    /// It has 4 bits, and chooses one of these.
    Table([u8; 16]),
    /// It is an 8-bit float, and gives that over [`E4M3_DIVISOR`].
    E4m3,
}

/// Evaluates `$body` with the [`Decoder`] of a coding as `$D`.
macro_rules! with_decoder {
    ($coding:expr, $D:ident => $body:expr) => {
        with_decoder!($coding, $D => $body, 2 3 4 5 6)
    };
    ($coding:expr, $D:ident => $body:expr, $($bits:literal)*) => {{
        use crate::weights::quantised::codes::{Coding, E4m3, Plain, Table};
        match $coding {
            $(Coding::Plain($bits) => {
                type $D = Plain<$bits>;
                $body
            })*
            Coding::Plain(_) => {
                type $D = Plain<8>;
                $body
            }
            Coding::Table(_) => {
                type $D = Table;
                $body
            }
            Coding::E4m3 => {
                type $D = E4m3;
                $body
            }
        }
    }};
}

impl Coding {
    /// The table of 4-bit `codes`, whose entries are made unsigned. Those of e2m1 are doubled.
    pub(super) fn table(codes: Codes) -> (Self, Offset) {
        const CENTRE: u8 = 128;
        let entries = if codes == Codes::E2m1 { E2M1_DOUBLED } else { NON_LINEAR };
        (Self::Table(entries.map(|entry| CENTRE.wrapping_add_signed(entry))), Offset::Centre(CENTRE))
    }

    #[inline(always)]
    pub(super) fn bits(self) -> usize {
        match self {
            Self::Plain(bits) => bits,
            Self::Table(_) => 4,
            Self::E4m3 => 8,
        }
    }

    /// See [`Decoder::RAISE`].
    #[inline(always)]
    pub(super) fn raise(self) -> usize {
        with_decoder!(self, D => D::RAISE)
    }

    /// What undoes that in one side.
    #[inline(always)]
    pub(super) fn lowering(self, side: usize) -> f32 {
        f32::from_bits(1f32.to_bits() - ((side * self.raise()) << 23) as u32)
    }

    /// The `table` that a [`Decoder`] takes.
    #[inline(always)]
    pub(super) fn entries<S: Simd>(self, s: S) -> S::Vector {
        s.load(&cast([if let Self::Table(entries) = self { entries } else { [0; 16] }; 4]))
    }

    /// The numbers of one row in 16 columns.
    pub(super) fn row(self, words: &[Lanes], side: usize, lane: usize) -> Lanes {
        if self == Self::E4m3 {
            let columns: &[[[u8; 2]; LANES]] = cast_slice(words);
            return from_fn(|column| e4m3(columns[column][lane][side]) / E4M3_DIVISOR);
        }
        let (bits, halves) = (self.bits(), words.iter().rev().map(|word| cast::<_, [u16; 2]>(word[lane])));
        let stream =
            |half: usize| halves.clone().fold(0, |stream, word| stream << 16 | u128::from(word[half]));
        let streams = [stream(0), stream(1)];
        from_fn(|column| {
            let code = (streams[column % 2] >> ((column / 2 * 2 + side) * bits)) as usize & ((1 << bits) - 1);
            if let Self::Table(entries) = self { entries[code].into() } else { code as f32 }
        })
    }

    /// Adds one side's codes in 16 columns to `words`, which start as zeros.
    #[inline(always)]
    pub(super) fn pack(self, rows: &[[u8; LANES]; LANES], side: usize, words: &mut [Lanes]) {
        if self == Self::E4m3 {
            for (column, lanes) in cast_slice_mut::<_, [[u8; 2]; LANES]>(words).iter_mut().enumerate() {
                lanes.iter_mut().zip(rows).for_each(|(sides, row)| sides[side] = row[column]);
            }
            return;
        }
        let (bits, words) = (self.bits(), cast_slice_mut::<_, [u16; 2 * LANES]>(words));
        let rows: [[u16; STEPS]; LANES] = cast(*rows);
        for step in 0..STEPS {
            let codes: [u8; 2 * LANES] = cast::<[u16; LANES], _>(rows.map(|row| row[step]));
            let (word, place) = ((2 * step + side) * bits / 16, (2 * step + side) * bits % 16);
            words[word].iter_mut().zip(codes).for_each(|(half, code)| *half |= u16::from(code) << place);
            if place + bits > 16 {
                let upper = words[word + 1].iter_mut().zip(codes);
                upper.for_each(|(half, code)| *half |= u16::from(code) >> (16 - place));
            }
        }
    }
}

/// A [`Coding`] as a type. Its functions take the `words` of 16 columns. They repeat work, which the compiler does once
/// where the step and the side are constants.
pub(super) trait Decoder {
    const BITS: usize;
    /// How many bits too high side 1's numbers may be left, which saves their shift.
    const RAISE: usize = 0;
    const IS_INTEGER: bool = true;
    /// Whether it has a kernel for every height that can unpack in registers. The others save time in the build.
    const IS_COMMON: bool = false;

    /// The numbers of one step, as pairs of i16.
    fn pair<S: Simd>(s: S, words: &[Lanes], table: S::Vector, at: (usize, usize), raised: bool) -> S::Vector;

    /// Those of one column as floats, raised.
    #[inline(always)]
    fn float<S: Simd>(s: S, words: &[Lanes], table: S::Vector, (column, side): (usize, usize)) -> S::Vector {
        let pair = Self::pair(s, words, table, (column / 2, side), true);
        s.i32_to_f32(s.field(pair, column as u32 % 2 * 16, 0xffff, 0))
    }
}

pub(super) struct Plain<const BITS: usize>;

impl<const BITS: usize> Decoder for Plain<BITS> {
    const BITS: usize = BITS;
    // Any more would overflow a segment's sum.
    const RAISE: usize = if BITS <= 5 { BITS } else { 0 };
    const IS_COMMON: bool = BITS == 4 || BITS == 8;

    #[inline(always)]
    fn pair<S: Simd>(
        s: S,
        words: &[Lanes],
        _: S::Vector,
        (step, side): (usize, usize),
        raised: bool,
    ) -> S::Vector {
        // Raised, both sides are cut from one window of the stream.
        let spare = if raised { Self::RAISE } else { 0 };
        let start = (2 * step + side) * BITS - side * spare;
        let (word, shift) = (s.load(&words[start / 16]), (start % 16) as u32);
        let mask = (((1 << BITS) - 1) << (side * spare)) * BOTH_HALVES;
        match start % 16 + BITS + spare <= 16 {
            true => s.field(word, shift, mask, 0),
            false => s.field(s.funnel_i16(word, s.load(&words[start / 16 + 1]), shift), 0, mask, 0),
        }
    }
}

pub(super) struct Table;

impl Decoder for Table {
    const BITS: usize = 4;

    #[inline(always)]
    fn pair<S: Simd>(
        s: S,
        words: &[Lanes],
        table: S::Vector,
        (step, side): (usize, usize),
        _: bool,
    ) -> S::Vector {
        let two_steps = s.look_up(table, s.field(s.load(&words[step / 2]), 4 * side as u32, 0x0f0f_0f0f, 0));
        s.field(two_steps, step as u32 % 2 * 8, 0xff * BOTH_HALVES, 0)
    }
}

pub(super) struct E4m3;

impl Decoder for E4m3 {
    const BITS: usize = 8;
    const IS_INTEGER: bool = false;
    const IS_COMMON: bool = true;

    fn pair<S: Simd>(_: S, _: &[Lanes], _: S::Vector, _: (usize, usize), _: bool) -> S::Vector {
        unreachable!("8-bit floats span 18 bits")
    }

    #[inline(always)]
    fn float<S: Simd>(s: S, words: &[Lanes], _: S::Vector, (column, side): (usize, usize)) -> S::Vector {
        s.load_e4m3(&cast_slice::<_, [[u8; 2]; LANES]>(words)[column], side)
    }
}
