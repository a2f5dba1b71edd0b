//! A vector of 16 floats on every processor: one register with AVX-512, two with AVX2, and an array
//! that the compiler vectorises elsewhere. One width gives every level the same memory layouts.
//!
//! Code that uses vectors must be inlined into [`Simd::enter`], or it is compiled without the
//! level's instructions and runs many times slower. Hence `#[inline(always)]` on all of it.

/// Repeats a block for each index below a constant. As a loop it might be kept, with its shifts as
/// variables and its sums in memory.
macro_rules! unrolled {
    ($step:ident in $steps:expr, $body:block) => {
        unrolled!($step in $steps, $body, 0 1 2 3 4 5 6 7 8 9 10 11)
    };
    ($step:ident in $steps:expr, $body:block, $($index:literal)*) => {
        $(if const { $index < $steps } {
            let $step: usize = $index;
            $body
        })*
    };
}

pub(crate) mod activation;
#[cfg(target_arch = "x86_64")]
mod amx;
#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
pub(crate) mod norm;
mod portable;

use bytemuck::cast;
use half::bf16;
pub(crate) use portable::Portable;
#[cfg(target_arch = "x86_64")]
pub(crate) use {amx::Amx, avx2::Avx2, avx512::Avx512, avx512::Avx512Bf16, avx512::Vnni, avx512::Zen};

use crate::Level;

pub(crate) const LANES: usize = 16;

/// A vector in memory.
pub(crate) type Lanes = [f32; LANES];

/// Where each lane of a bf16 vector is stored. With the middle quarters swapped, one shuffle that
/// stays within 128-bit halves widens a whole register.
pub(crate) const BF16_PLACES: [usize; LANES] = [0, 1, 2, 3, 8, 9, 10, 11, 4, 5, 6, 7, 12, 13, 14, 15];

/// An 8-bit float widens to its value over this, because its bits are put in those of an f16.
pub(crate) const E4M3_DIVISOR: f32 = 256.0;
/// Those bits, in an i16 that is the signed byte times 128.
const E4M3_IN_F16: u16 = 0xbf80;

/// An instruction set. A value of the type proves that the processor has it.
pub(crate) trait Simd: Copy + Send + Sync + 'static {
    const LEVEL: Level;
    /// The most rows of a tile whose sums stay in registers.
    const TILE_ROWS: usize;
    /// The most rows for which two vectors of sums a row stay there.
    const PAIRED_ROWS: usize;
    /// On Zen 5, this makes a step of 4 to 32 rows 5% to 15% shorter than prefetching to the second-level cache does.
    #[cfg(target_arch = "x86_64")]
    const PREFETCHES_TO_FIRST_LEVEL: bool = false;

    type Vector: Copy;

    /// Calls `body` in a function that may use the level's instructions.
    fn enter<R>(self, body: impl FnOnce() -> R) -> R;

    /// What multiplies a format that is [for AMX](crate::format::Left::AMX), which no other level is given.
    #[cfg(target_arch = "x86_64")]
    fn amx(self) -> Amx {
        unreachable!("{} has no AMX", Self::LEVEL)
    }

    fn splat(self, value: f32) -> Self::Vector;
    fn load(self, lanes: &Lanes) -> Self::Vector;
    fn lanes(self, vector: Self::Vector) -> Lanes;
    fn load_f16(self, bits: &[u16; LANES]) -> Self::Vector;
    /// Reads lanes that are stored at [`BF16_PLACES`].
    fn load_bf16(self, bits: &[u16; LANES]) -> Self::Vector;
    fn load_i8(self, values: &[i8; LANES]) -> Self::Vector;
    /// One `side` of each pair. See [`E4M3_DIVISOR`]. A subnormal code takes no longer than any other.
    fn load_e4m3(self, codes: &[[u8; 2]; LANES], side: usize) -> Self::Vector;
    /// Gives each lane the bits of an integer.
    fn widen_u8(self, values: &[u8; LANES]) -> Self::Vector;
    fn round_to_f16(self, vector: Self::Vector) -> [u16; LANES];

    fn add(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn sub(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn mul(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn div(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// `a * b + c`.
    fn mul_add(self, a: Self::Vector, b: Self::Vector, c: Self::Vector) -> Self::Vector;
    /// `a` where `a > b`, and otherwise `b`.
    fn max(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// `then` where `a <= b`, and `otherwise` elsewhere, as where either is NaN.
    fn select_at_most(
        self,
        a: Self::Vector,
        b: Self::Vector,
        then: Self::Vector,
        otherwise: Self::Vector,
    ) -> Self::Vector;
    /// One bit for each lane where `a <= b`.
    fn at_most(self, a: Self::Vector, b: Self::Vector) -> u16;
    /// Moves each lane's lowest bits up into its exponent.
    fn shift_into_exponent(self, vector: Self::Vector) -> Self::Vector;
    /// `words >> shift & mask | set`, on the bits of each lane.
    fn field(self, words: Self::Vector, shift: u32, mask: u32, set: u32) -> Self::Vector;

    /// Exchanges lanes that are 1, 2, 4 or 8 apart.
    fn swap<const DISTANCE: usize>(self, vector: Self::Vector) -> Self::Vector;

    // These take the bits of a lane as an i32, or as two i16. They wrap around.
    fn add_i32(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn mul_i32(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn max_i32(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn shift_down_i32(self, integers: Self::Vector, shift: u32) -> Self::Vector;
    fn add_i16(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// For each i16, the 16 bits from `shift` on of `low` followed by `high`. The shift is from 1 to 15.
    fn funnel_i16(self, low: Self::Vector, high: Self::Vector, shift: u32) -> Self::Vector;
    /// For each byte of `indices`, which is below 16, that byte of a `table` that repeats every 16.
    fn look_up(self, table: Self::Vector, indices: Self::Vector) -> Self::Vector;
    /// The i32 in `c`, plus the two products of the i16 in `a` and `b`.
    fn dot_i16(self, a: Self::Vector, b: Self::Vector, c: Self::Vector) -> Self::Vector;
    fn i32_to_f32(self, integers: Self::Vector) -> Self::Vector;
    /// For integers that fit.
    fn narrow_to_i16(self, integers: Self::Vector) -> [i16; LANES];

    /// Makes the compiler finish a sum here. Where registers are few, it would reorder the additions of an unrolled
    /// loop and spill their products.
    #[inline(always)]
    fn settle(self, sum: Self::Vector) -> Self::Vector {
        sum
    }

    /// The i32 in `c`, plus the four products of the u8 in `a` and the i8 in `b`.
    #[inline(always)]
    fn dot_i8(self, a: Self::Vector, b: Self::Vector, c: Self::Vector) -> Self::Vector {
        dot_i8_in_pairs(self, a, b, c)
    }

    /// Rounds to nearest even, for magnitudes below 2²².
    #[inline(always)]
    fn round_to_i32(self, vector: Self::Vector) -> Self::Vector {
        // Adding this rounds to an integer, and leaves it in the lowest bits.
        const ROUNDER: f32 = 12_582_912.0;
        let less_rounder = self.splat(f32::from_bits(ROUNDER.to_bits().wrapping_neg()));
        self.add_i32(self.add(vector, self.splat(ROUNDER)), less_rounder)
    }

    /// Rounds to nearest even. A subnormal number may become zero.
    #[inline(always)]
    fn round_to_bf16(self, vector: Self::Vector) -> [u16; LANES] {
        let mut rounded = [0; LANES];
        for (bits, value) in rounded.iter_mut().zip(self.lanes(vector)) {
            *bits = bf16::from_f32(value).to_bits();
        }
        rounded
    }

    /// `c` plus two products in each lane, where a lane of `a` or `b` holds the bits of two bf16.
    #[inline(always)]
    fn dot_bf16(self, a: Self::Vector, b: Self::Vector, c: Self::Vector) -> Self::Vector {
        let term = |pairs, term: usize| {
            self.load(&cast::<_, [[bf16; 2]; LANES]>(self.lanes(pairs)).map(|pair| pair[term].to_f32()))
        };
        self.mul_add(term(a, 0), term(b, 0), self.mul_add(term(a, 1), term(b, 1), c))
    }

    /// Rotates the bits of each lane towards the highest.
    #[inline(always)]
    fn rotate_up(self, words: Self::Vector, bits: u32) -> Self::Vector {
        self.load(&cast(cast::<_, [u32; LANES]>(self.lanes(words)).map(|word| word.rotate_left(bits))))
    }

    /// Each lane of two vectors, truncated to a pair of bf16.
    #[inline(always)]
    fn upper_halves(self, first: Self::Vector, second: Self::Vector) -> Self::Vector {
        let [first, second]: [[[u16; 2]; LANES]; 2] = cast([self.lanes(first), self.lanes(second)]);
        self.load(&cast::<[_; LANES], _>(std::array::from_fn(|lane| [first[lane][1], second[lane][1]])))
    }

    /// Starts to bring a line into the core's caches. Any address is allowed.
    #[inline(always)]
    fn prefetch(self, address: *const u8) {
        cfg_select! {
            target_arch = "x86_64" => {
                use std::arch::x86_64::{_MM_HINT_T0, _MM_HINT_T1, _mm_prefetch};
                // SAFETY: every x86-64 processor has the instruction, and it never faults.
                unsafe {
                    match Self::PREFETCHES_TO_FIRST_LEVEL {
                        true => _mm_prefetch::<_MM_HINT_T0>(address.cast()),
                        false => _mm_prefetch::<_MM_HINT_T1>(address.cast()),
                    }
                }
            }
            _ => { _ = address; }
        }
    }

    /// Starts to take a line from any other core that has it, so that a store need not wait for that.
    #[inline(always)]
    fn prefetch_to_write(self, address: *const u8) {
        cfg_select! {
            target_arch = "x86_64" => if Self::LEVEL != Level::Portable {
                // SAFETY: a processor with AVX2 runs the instruction or ignores it, and it never faults.
                unsafe {
                    std::arch::asm!("prefetchw [{}]", in(reg) address, options(readonly, nostack, preserves_flags));
                }
            }
            _ => { _ = address; }
        }
    }

    /// Prefetches `len` values from `start`.
    #[inline(always)]
    fn prefetch_all<T>(self, start: *const T, len: usize) {
        const LINE_BYTES: usize = 64;
        for line in 0..(len * size_of::<T>()).div_ceil(LINE_BYTES) {
            self.prefetch(start.cast::<u8>().wrapping_add(line * LINE_BYTES));
        }
    }

    /// Up to 16 values from the front of `values`, and `padding` in the other lanes.
    #[inline(always)]
    fn load_front(self, values: &[f32], padding: f32) -> Self::Vector {
        if let Some(lanes) = values.first_chunk() {
            return self.load(lanes);
        }
        let mut lanes = [padding; LANES];
        lanes[..values.len()].copy_from_slice(values);
        self.load(&lanes)
    }

    /// Calls `body` with the number and the lanes of each vector of `values`. The last is filled with zeros.
    #[inline(always)]
    fn each_vector(self, values: &[f32], mut body: impl FnMut(usize, Self::Vector)) {
        let (whole, rest) = values.as_chunks();
        for (vector, lanes) in whole.iter().enumerate() {
            body(vector, self.load(lanes));
        }
        if !rest.is_empty() {
            std::hint::cold_path();
            body(whole.len(), self.load_front(rest, 0.0));
        }
    }

    /// Writes as many lanes as fit at the front of `out`.
    #[inline(always)]
    fn store_front(self, vector: Self::Vector, out: &mut [f32]) {
        match out.first_chunk_mut() {
            Some(lanes) => *lanes = self.lanes(vector),
            None => out.copy_from_slice(&self.lanes(vector)[..out.len()]),
        }
    }

    /// Adds the lanes as a tree, in the same order on every level.
    #[inline(always)]
    fn sum(self, mut vector: Self::Vector) -> f32 {
        vector = self.add(vector, self.swap::<8>(vector));
        vector = self.add(vector, self.swap::<4>(vector));
        vector = self.add(vector, self.swap::<2>(vector));
        self.lanes(self.add(vector, self.swap::<1>(vector)))[0]
    }

    #[inline(always)]
    fn largest(self, mut vector: Self::Vector) -> f32 {
        vector = self.max(vector, self.swap::<8>(vector));
        vector = self.max(vector, self.swap::<4>(vector));
        vector = self.max(vector, self.swap::<2>(vector));
        self.lanes(self.max(vector, self.swap::<1>(vector)))[0]
    }

    /// `e^x` for `x <= 0`: exactly 1 at 0, and 0 from -64 down, which keeps subnormal numbers and
    /// their slow arithmetic out of whatever it multiplies.
    #[inline(always)]
    fn exp(self, x: Self::Vector) -> Self::Vector {
        self.exp_each([x])[0]
    }

    /// The same of several vectors, step by step. Alone, each step waits for the one before.
    #[inline(always)]
    fn exp_each<const N: usize>(self, mut x: [Self::Vector; N]) -> [Self::Vector; N] {
        // Adding this rounds to an integer n, and leaves n + 127 in the lowest bits.
        const ROUNDER: f32 = 12_582_912.0 + 127.0;
        const LN_2: [f32; 2] = [355.0 / 512.0, (std::f64::consts::LN_2 - 355.0 / 512.0) as f32];
        let (floor, mut biased, mut rest) = (self.splat(-64.0), x, x);
        for i in 0..N {
            rest[i] = self.max(floor, x[i]);
            biased[i] = self.mul_add(rest[i], self.splat(std::f32::consts::LOG2_E), self.splat(ROUNDER));
        }
        for part in LN_2 {
            for i in 0..N {
                rest[i] = self.mul_add(self.sub(biased[i], self.splat(ROUNDER)), self.splat(-part), rest[i]);
            }
        }
        let mut series = [self.splat(1.0 / 720.0); N];
        for factorial in [120.0, 24.0, 6.0, 2.0, 1.0, 1.0] {
            for i in 0..N {
                series[i] = self.mul_add(series[i], rest[i], self.splat(1.0 / factorial));
            }
        }
        for i in 0..N {
            let power = self.mul(series[i], self.shift_into_exponent(biased[i]));
            x[i] = self.select_at_most(x[i], floor, self.splat(0.0), power);
        }
        x
    }
}

/// [`Simd::dot_i8`] with no instruction for it. A byte of `b` keeps its sign as the high half of an i16.
#[inline(always)]
fn dot_i8_in_pairs<S: Simd>(s: S, a: S::Vector, b: S::Vector, c: S::Vector) -> S::Vector {
    const LOW: u32 = 0x00ff_00ff;
    let even = s.dot_i16(s.field(a, 0, LOW, 0), s.field(s.rotate_up(b, 8), 0, !LOW, 0), s.splat(0.0));
    s.add_i32(c, s.shift_down_i32(s.dot_i16(s.field(a, 8, LOW, 0), s.field(b, 0, !LOW, 0), even), 8))
}

/// The lanes that a mask names, lowest first.
#[inline(always)]
pub(crate) fn set_lanes(mut mask: u16) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let lane = (mask != 0).then_some(mask.trailing_zeros() as usize);
        mask &= mask.wrapping_sub(1);
        lane
    })
}

#[cfg(test)]
mod tests {
    use std::array::from_fn;

    use everyarch_backend_api::Activation;
    use everyarch_backend_api::blocks::e4m3;
    use half::f16;

    use super::*;

    macro_rules! on_every_level {
        ($check:ident) => {
            $check(Portable);
            #[cfg(target_arch = "x86_64")]
            {
                Avx2::detect().map_or_else(|| eprintln!("skipped: no AVX2 here"), $check);
                Avx512::detect().map_or_else(|| eprintln!("skipped: no AVX-512 here"), $check);
                Vnni::detect().map_or_else(|| eprintln!("skipped: no AVX-512 VNNI here"), $check);
                Avx512Bf16::detect().map_or_else(|| eprintln!("skipped: no AVX-512 BF16 here"), $check);
            }
        };
    }

    #[test]
    fn every_16_bit_pattern_widens_exactly() {
        fn check<S: Simd>(s: S) {
            let same = |a: f32, b: f32| a.to_bits() == b.to_bits() || (a.is_nan() && b.is_nan());
            for first in (0..=u16::MAX).step_by(LANES) {
                let bits = from_fn(|lane| first + lane as u16);
                let (halves, brains) = (s.lanes(s.load_f16(&bits)), s.lanes(s.load_bf16(&bits)));
                for lane in 0..LANES {
                    assert!(same(halves[lane], f16::from_bits(bits[lane]).to_f32()), "{}", S::LEVEL);
                    assert!(same(brains[lane], bf16::from_bits(bits[BF16_PLACES[lane]]).to_f32()));
                }
            }
        }
        on_every_level!(check);
    }

    #[test]
    fn every_byte_widens_exactly() {
        fn check<S: Simd>(s: S) {
            for first in (0..=u8::MAX).step_by(LANES) {
                let bytes = from_fn(|lane| first + lane as u8);
                let pairs = bytes.map(|byte| [byte, !byte]);
                for side in 0..2 {
                    let floats = s.lanes(s.load_e4m3(&pairs, side)).map(|value| value * E4M3_DIVISOR);
                    assert_eq!(floats, pairs.map(|pair| e4m3(pair[side])), "{}", S::LEVEL);
                }
                assert_eq!(
                    s.lanes(s.widen_u8(&bytes)).map(f32::to_bits),
                    bytes.map(u32::from),
                    "{}",
                    S::LEVEL
                );
            }
        }
        on_every_level!(check);
    }

    #[test]
    fn integers_wrap_around_as_scalar_ones_do() {
        fn check<S: Simd>(s: S) {
            let words = |seed: i32| -> [i32; LANES] { from_fn(|i| seed.wrapping_pow(3 + i as u32)) };
            let (a, b, c) = (words(-40_503), words(69_069), words(1_664_525));
            let [x, y, z] = [a, b, c].map(|words| s.load(&cast(words)));
            let got = |vector| cast::<_, [i32; LANES]>(s.lanes(vector));
            let halves = |word: i32| cast::<_, [i16; 2]>(word);
            let product =
                |i: usize, half: usize| i32::from(halves(a[i])[half]) * i32::from(halves(b[i])[half]);
            let sum = |i: usize| cast([0, 1].map(|half| halves(a[i])[half].wrapping_add(halves(b[i])[half])));
            let dot = |i: usize| c[i].wrapping_add(product(i, 0)).wrapping_add(product(i, 1));
            assert_eq!(got(s.dot_i16(x, y, z)), from_fn(dot), "{}", S::LEVEL);
            let bytes = |i: usize| cast::<_, [u8; 4]>(a[i]).into_iter().zip(cast::<_, [i8; 4]>(b[i]));
            let dot = |i: usize| c[i].wrapping_add(bytes(i).map(|(a, b)| i32::from(a) * i32::from(b)).sum());
            assert_eq!(got(s.dot_i8(x, y, z)), from_fn(dot), "{}", S::LEVEL);
            assert_eq!(got(s.add_i16(x, y)), from_fn(sum), "{}", S::LEVEL);
            assert_eq!(got(s.mul_i32(x, y)), from_fn(|i| a[i].wrapping_mul(b[i])), "{}", S::LEVEL);
            assert_eq!(got(s.max_i32(x, y)), from_fn(|i| a[i].max(b[i])), "{}", S::LEVEL);
            assert_eq!(got(s.shift_down_i32(x, 4)), a.map(|word| word >> 4), "{}", S::LEVEL);
            let joined = |i: usize, half: usize| cast::<_, u32>([halves(a[i])[half], halves(b[i])[half]]);
            let funnel = |i: usize| cast([0, 1].map(|half| (joined(i, half) >> 11) as u16));
            assert_eq!(got(s.funnel_i16(x, y, 11)), from_fn(funnel), "{}", S::LEVEL);
            let table: [u8; 16] = from_fn(|i| 255 - 13 * i as u8);
            let entries =
                |word: i32| cast(cast::<_, [u8; 4]>(word).map(|byte| table[usize::from(byte & 15)]));
            let found = s.look_up(s.load(&cast([table; 4])), s.field(x, 0, 0x0f0f_0f0f, 0));
            assert_eq!(got(found), a.map(entries), "{}", S::LEVEL);
            let swaps = [s.swap::<1>(x), s.swap::<2>(x), s.swap::<4>(x), s.swap::<8>(x)];
            assert_eq!(swaps.map(got), [1, 2, 4, 8].map(|bit| from_fn(|i| a[i ^ bit])), "{}", S::LEVEL);
            assert_eq!(got(s.rotate_up(x, 15)), a.map(|word| word.rotate_left(15)), "{}", S::LEVEL);
            let upper = |i: usize| cast([halves(a[i])[1], halves(b[i])[1]]);
            assert_eq!(got(s.upper_halves(x, y)), from_fn(upper), "{}", S::LEVEL);
            assert_eq!(s.lanes(s.i32_to_f32(x)), a.map(|word| word as f32), "{}", S::LEVEL);
            let values: Lanes = from_fn(|i| (i as f32 - 7.0) * 4000.5);
            let rounded = s.narrow_to_i16(s.round_to_i32(s.load(&values)));
            assert_eq!(rounded, values.map(|value| value.round_ties_even() as i16), "{}", S::LEVEL);
        }
        on_every_level!(check);
    }

    #[test]
    fn a_dot_product_adds_both_halves_of_each_lane() {
        fn check<S: Simd>(s: S) {
            let pairs = |value: fn(f32) -> [f32; 2]| {
                s.load(&cast::<[_; LANES], _>(from_fn(|lane| value(lane as f32).map(bf16::from_f32))))
            };
            let sums = s.dot_bf16(pairs(|x| [x, 3.0]), pairs(|x| [-0.5, x * x]), s.splat(7.0));
            let wanted = from_fn(|lane| lane as f32).map(|x| 7.0 - 0.5 * x + 3.0 * x * x);
            assert_eq!(s.lanes(sums), wanted, "{}", S::LEVEL);
        }
        on_every_level!(check);
    }

    #[test]
    fn exp_and_silu_are_within_a_few_roundings_of_f64() {
        fn check<S: Simd>(s: S) {
            for step in 0..4000 {
                let x: Lanes = from_fn(|lane| -((step * LANES + lane) as f32) / 1001.0);
                let signed: Lanes = from_fn(|lane| if lane % 2 == 0 { x[lane] } else { -x[lane] });
                let (exp, silu) =
                    (s.lanes(s.exp(s.load(&x))), s.lanes(activation::silu(s, [s.load(&signed)])[0]));
                for lane in 0..LANES {
                    let near = |got: f32, want: f64| (f64::from(got) - want).abs() <= 5e-7 * want.abs();
                    let y = f64::from(signed[lane]);
                    assert!(near(exp[lane], f64::from(x[lane]).exp()), "{}: exp({})", S::LEVEL, x[lane]);
                    assert!(near(silu[lane], y / (1.0 + (-y).exp())), "{}: silu({y})", S::LEVEL);
                }
            }
            let exp = |x| s.lanes(s.exp(s.splat(x)))[0];
            assert_eq!([exp(0.0), exp(-1e30), exp(f32::NEG_INFINITY)], [1.0, 0.0, 0.0]);
            assert!(exp(f32::NAN).is_nan());
        }
        on_every_level!(check);
    }

    #[test]
    fn every_activation_follows_its_definition_and_keeps_a_nan() {
        use Activation::*;
        fn check<S: Simd>(s: S) {
            let far = [1e-30, 1e-6, 1e-3, 70.0, 1e4, 1e15].into_iter().flat_map(|size| [size, -size]);
            let inputs: Vec<f32> = (-12_000..=12_000).map(|step| step as f32 / 1001.0).chain(far).collect();
            for kind in [Identity, Silu, Gelu, GeluTanh, QuickGelu, Relu, ReluSquared, Sigmoid, SoftCap(30.0)]
            {
                let apply = |x| s.lanes(activation::apply(s, kind, [s.splat(x)])[0])[0];
                for &x in &inputs {
                    let (got, wanted) = (f64::from(apply(x)), kind.reference(x.into()));
                    // Far down a tail, the rounding of the exponent outweighs the last places of the result.
                    let allowed = 1e-6 * wanted.abs() + 1e-9 * f64::from(x.abs().min(1.0));
                    assert!(
                        (got - wanted).abs() <= allowed,
                        "{}: {kind:?}({x}) is {got}, not {wanted}",
                        S::LEVEL
                    );
                }
                assert!(apply(f32::NAN).is_nan(), "{}: {kind:?}", S::LEVEL);
            }
        }
        on_every_level!(check);
    }
}
