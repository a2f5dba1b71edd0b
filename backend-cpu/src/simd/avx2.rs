//! AVX2: a vector is two of 16 registers.

use std::arch::asm;
use std::arch::x86_64::*;
use std::mem::MaybeUninit;

use bytemuck::cast;

use super::avx512::instructions;
use super::{E4M3_IN_F16, LANES, Lanes, Simd};
use crate::Level;

#[derive(Clone, Copy)]
pub(crate) struct Avx2(());

impl Avx2 {
    pub(crate) fn detect() -> Option<Self> {
        let present = is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("fma")
            && is_x86_feature_detected!("f16c");
        present.then_some(Self(()))
    }
}

type Pair = [__m256; 2];

#[inline(always)]
fn bits(vector: Pair) -> [__m256i; 2] {
    cast(vector)
}

#[target_feature(enable = "avx2")]
#[inline]
pub(super) fn e4m3_in_f16(codes: &[[u8; 2]; LANES], side: usize) -> __m256i {
    let moved = match side {
        0 => _mm256_maddubs_epi16(_mm256_set1_epi16(128), cast(*codes)),
        _ => _mm256_srai_epi16::<1>(cast(*codes)),
    };
    _mm256_and_si256(moved, _mm256_set1_epi16(E4M3_IN_F16.cast_signed()))
}

/// Widens the upper half from memory, which on Zen 3 is a third of the work of extracting and then widening it.
#[target_feature(enable = "avx2,f16c")]
#[inline]
fn widen_f16(halves: __m256i) -> Pair {
    let (mut room, upper) = (MaybeUninit::<__m256i>::uninit(), _mm256_undefined_ps());
    let mut widened = [_mm256_cvtph_ps(_mm256_castsi256_si128(halves)), upper];
    // SAFETY: the function's features have the instructions, which touch only these registers and `room`.
    unsafe {
        asm!(
            "vmovdqu [{room}], {halves}", "vcvtph2ps {upper}, [{room} + 16]",
            room = in(reg) room.as_mut_ptr(), halves = in(ymm_reg) halves, upper = lateout(ymm_reg) widened[1],
            options(nostack, preserves_flags),
        );
    }
    widened
}

#[target_feature(enable = "avx2")]
#[inline]
fn settle(mut sum: __m256) -> __m256 {
    // SAFETY: it has no instruction.
    unsafe { asm!("/* {} */", inout(ymm_reg) sum, options(nomem, nostack, preserves_flags)) };
    sum
}

/// Applies an instruction to the low halves of its operands, and then to the high.
macro_rules! both {
    ($instruction:expr, $($operand:expr),*) => {
        [$instruction($($operand[0]),*), $instruction($($operand[1]),*)]
    };
}

impl Simd for Avx2 {
    const LEVEL: Level = Level::Avx2;
    const TILE_ROWS: usize = 6;
    const PAIRED_ROWS: usize = 2;

    type Vector = Pair;

    #[inline(always)]
    fn enter<R>(self, body: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx2,fma,f16c")]
        #[inline(never)]
        fn with_avx2<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        // SAFETY: `self` comes from `detect`.
        unsafe { with_avx2(body) }
    }

    #[inline(always)]
    fn load(self, lanes: &Lanes) -> Pair {
        cast(*lanes)
    }

    #[inline(always)]
    fn lanes(self, vector: Pair) -> Lanes {
        cast(vector)
    }

    #[inline(always)]
    fn swap<const DISTANCE: usize>(self, vector: Pair) -> Pair {
        // SAFETY: `self` comes from `detect`.
        unsafe {
            match DISTANCE {
                1 => both!(_mm256_permute_ps::<0b10_11_00_01>, vector),
                2 => both!(_mm256_permute_ps::<0b01_00_11_10>, vector),
                4 => both!(_mm256_permute2f128_ps::<1>, vector, vector),
                _ => [vector[1], vector[0]],
            }
        }
    }

    instructions! {
        fn splat(value: f32) -> Pair { [_mm256_set1_ps(value); 2] }
        fn load_f16(bits: &[u16; LANES]) -> Pair {
            let halves: [__m128i; 2] = cast(*bits);
            both!(_mm256_cvtph_ps, halves)
        }
        fn load_bf16(bits: &[u16; LANES]) -> Pair {
            let (zero, bits) = (_mm256_setzero_si256(), cast(*bits));
            [cast(_mm256_unpacklo_epi16(zero, bits)), cast(_mm256_unpackhi_epi16(zero, bits))]
        }
        fn load_i8(values: &[i8; LANES]) -> Pair {
            let [low, high]: [i64; 2] = cast(*values);
            let halves = both!(_mm256_cvtepi8_epi32, [_mm_cvtsi64_si128(low), _mm_cvtsi64_si128(high)]);
            both!(_mm256_cvtepi32_ps, halves)
        }
        fn load_e4m3(codes: &[[u8; 2]; LANES], side: usize) -> Pair { widen_f16(e4m3_in_f16(codes, side)) }
        fn settle(sum: Pair) -> Pair { both!(settle, sum) }
        fn widen_u8(values: &[u8; LANES]) -> Pair {
            let [low, high]: [i64; 2] = cast(*values);
            cast(both!(_mm256_cvtepu8_epi32, [_mm_cvtsi64_si128(low), _mm_cvtsi64_si128(high)]))
        }
        fn field(words: Pair, shift: u32, mask: u32, set: u32) -> Pair {
            let shifted = both!(_mm256_srl_epi32, bits(words), [_mm_cvtsi32_si128(shift as i32); 2]);
            let kept = both!(_mm256_and_si256, shifted, [_mm256_set1_epi32(mask as i32); 2]);
            cast(both!(_mm256_or_si256, kept, [_mm256_set1_epi32(set as i32); 2]))
        }
        fn add_i32(a: Pair, b: Pair) -> Pair { cast(both!(_mm256_add_epi32, bits(a), bits(b))) }
        fn mul_i32(a: Pair, b: Pair) -> Pair { cast(both!(_mm256_mullo_epi32, bits(a), bits(b))) }
        fn max_i32(a: Pair, b: Pair) -> Pair { cast(both!(_mm256_max_epi32, bits(a), bits(b))) }
        fn shift_down_i32(integers: Pair, shift: u32) -> Pair {
            cast(both!(_mm256_sra_epi32, bits(integers), [_mm_cvtsi32_si128(shift as i32); 2]))
        }
        fn add_i16(a: Pair, b: Pair) -> Pair { cast(both!(_mm256_add_epi16, bits(a), bits(b))) }
        fn funnel_i16(low: Pair, high: Pair, shift: u32) -> Pair {
            let low = both!(_mm256_srl_epi16, bits(low), [_mm_cvtsi32_si128(shift as i32); 2]);
            let high = both!(_mm256_sll_epi16, bits(high), [_mm_cvtsi32_si128(16 - shift as i32); 2]);
            cast(both!(_mm256_or_si256, low, high))
        }
        fn look_up(table: Pair, indices: Pair) -> Pair {
            cast(both!(_mm256_shuffle_epi8, [bits(table)[0]; 2], bits(indices)))
        }
        fn dot_i16(a: Pair, b: Pair, c: Pair) -> Pair {
            let products = both!(_mm256_madd_epi16, bits(a), bits(b));
            cast(both!(_mm256_add_epi32, products, bits(c)))
        }
        fn i32_to_f32(integers: Pair) -> Pair { both!(_mm256_cvtepi32_ps, bits(integers)) }
        fn narrow_to_i16(integers: Pair) -> [i16; LANES] {
            let [low, high] = bits(integers);
            cast(_mm256_permute4x64_epi64::<0b11_01_10_00>(_mm256_packs_epi32(low, high)))
        }
        fn round_to_f16(vector: Pair) -> [u16; LANES] {
            cast(both!(_mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>, vector))
        }
        fn add(a: Pair, b: Pair) -> Pair { both!(_mm256_add_ps, a, b) }
        fn sub(a: Pair, b: Pair) -> Pair { both!(_mm256_sub_ps, a, b) }
        fn mul(a: Pair, b: Pair) -> Pair { both!(_mm256_mul_ps, a, b) }
        fn div(a: Pair, b: Pair) -> Pair { both!(_mm256_div_ps, a, b) }
        fn mul_add(a: Pair, b: Pair, c: Pair) -> Pair { both!(_mm256_fmadd_ps, a, b, c) }
        fn max(a: Pair, b: Pair) -> Pair { both!(_mm256_max_ps, a, b) }
        fn select_at_most(a: Pair, b: Pair, then: Pair, otherwise: Pair) -> Pair {
            let mask = both!(_mm256_cmp_ps::<_CMP_LE_OQ>, a, b);
            both!(_mm256_blendv_ps, otherwise, then, mask)
        }
        fn at_most(a: Pair, b: Pair) -> u16 {
            let mask = both!(_mm256_cmp_ps::<_CMP_LE_OQ>, a, b);
            let [low, high] = both!(_mm256_movemask_ps, mask);
            (low | high << 8) as u16
        }
        fn shift_into_exponent(vector: Pair) -> Pair {
            cast(both!(_mm256_slli_epi32::<23>, bits(vector)))
        }
    }
}
