//! AVX-512: a vector is one of 32 registers.

use std::arch::x86_64::*;
use std::mem::transmute;

use bytemuck::cast;

use super::avx2::e4m3_in_f16;
use super::{Amx, LANES, Lanes, Portable, Simd, dot_i8_in_pairs};
use crate::Level;

/// AVX-512 with some of its extensions, and whether it is tuned for AMD's cores.
#[derive(Clone, Copy)]
pub(crate) struct Extended<const VNNI: bool, const BF16: bool, const AMD: bool = false>(Option<Amx>);

pub(crate) type Avx512 = Extended<false, false>;
pub(crate) type Vnni = Extended<true, false>;
pub(crate) type Avx512Bf16 = Extended<true, true>;
pub(crate) type Zen = Extended<true, true, true>;

impl<const VNNI: bool, const BF16: bool, const AMD: bool> Extended<VNNI, BF16, AMD> {
    pub(crate) fn detect() -> Option<Self> {
        let present = is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512dq")
            && is_x86_feature_detected!("avx512vl")
            && (!VNNI || is_x86_feature_detected!("avx512vnni"))
            && (!BF16 || is_x86_feature_detected!("avx512bf16"));
        present.then_some(Self(None))
    }
}

impl Avx512Bf16 {
    pub(crate) fn with(self, amx: Amx) -> Self {
        Self(Some(amx))
    }
}

/// Defines VNNI's dot products. As an intrinsic, the compiler splits one into a multiplication and an addition.
macro_rules! vnni {
    ($($name:ident)*) => {$(
        /// # Safety
        ///
        /// The processor must have AVX-512 VNNI.
        #[target_feature(enable = "avx512f")]
        #[inline]
        unsafe fn $name(a: __m512, b: __m512, mut c: __m512) -> __m512 {
            // SAFETY: the caller vouches for the instruction, which touches only these registers.
            unsafe {
                std::arch::asm!(
                    concat!(stringify!($name), " {}, {}, {}"), inout(zmm_reg) c, in(zmm_reg) a, in(zmm_reg) b,
                    options(pure, nomem, nostack, preserves_flags),
                );
            }
            c
        }
    )*};
}
vnni!(vpdpwssd vpdpbusd);

/// As an intrinsic, the compiler turns this shuffle into one that takes three times as long.
#[target_feature(enable = "avx512f,avx512bw")]
#[inline]
fn upper_halves(first: __m512, mut second: __m512) -> __m512 {
    let (lowered, low_halves) =
        (_mm512_set4_epi32(0x0f0e, 0x0b0a, 0x0706, 0x0302), 0x3333_3333_3333_3333_u64);
    // SAFETY: the function's features have the instruction, which touches only these registers.
    unsafe {
        std::arch::asm!(
            "vpshufb {0} {{{3}}}, {1}, {2}",
            inout(zmm_reg) second, in(zmm_reg) first, in(zmm_reg) lowered, in(kreg) low_halves,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    second
}

/// Defines methods whose bodies use the level's instructions.
macro_rules! instructions {
    ($(fn $name:ident($($argument:ident: $type:ty),*) -> $result:ty $body:block)*) => {$(
        #[inline(always)]
        fn $name(self, $($argument: $type),*) -> $result {
            // SAFETY: `self` comes from `detect`, no body follows a pointer, and any bits are a vector.
            unsafe { $body }
        }
    )*};
}
pub(super) use instructions;

/// Applies an instruction for integers.
macro_rules! on_bits {
    ($instruction:ident, $($operand:expr),*) => {
        _mm512_castsi512_ps($instruction($(_mm512_castps_si512($operand)),*))
    };
}

impl<const VNNI: bool, const BF16: bool, const AMD: bool> Simd for Extended<VNNI, BF16, AMD> {
    const LEVEL: Level = match (VNNI, BF16) {
        (_, true) => Level::Avx512Bf16,
        (true, _) => Level::Avx512Vnni,
        _ => Level::Avx512,
    };
    const TILE_ROWS: usize = 14;
    const PAIRED_ROWS: usize = 14;
    const PREFETCHES_TO_FIRST_LEVEL: bool = AMD;

    type Vector = __m512;

    #[inline(always)]
    fn enter<R>(self, body: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl")]
        #[inline(never)]
        fn with_avx512<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx512bf16")]
        #[inline(never)]
        fn with_bf16<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        // SAFETY: `self` comes from `detect`.
        unsafe { if const { BF16 } { with_bf16(body) } else { with_avx512(body) } }
    }

    #[inline(always)]
    fn amx(self) -> Amx {
        self.0.expect("the level has AMX")
    }

    #[inline(always)]
    fn swap<const DISTANCE: usize>(self, vector: __m512) -> __m512 {
        // SAFETY: `self` comes from `detect`.
        unsafe {
            match DISTANCE {
                1 => _mm512_permute_ps::<0b10_11_00_01>(vector),
                2 => _mm512_permute_ps::<0b01_00_11_10>(vector),
                4 => _mm512_shuffle_f32x4::<0b10_11_00_01>(vector, vector),
                _ => _mm512_shuffle_f32x4::<0b01_00_11_10>(vector, vector),
            }
        }
    }

    #[inline(always)]
    fn dot_i8(self, a: __m512, b: __m512, c: __m512) -> __m512 {
        // SAFETY: `self` comes from `detect`.
        if VNNI { unsafe { vpdpbusd(a, b, c) } } else { dot_i8_in_pairs(self, a, b, c) }
    }

    instructions! {
        fn load(lanes: &Lanes) -> __m512 { transmute::<Lanes, __m512>(*lanes) }
        fn lanes(vector: __m512) -> Lanes { transmute::<__m512, Lanes>(vector) }
        fn splat(value: f32) -> __m512 { _mm512_set1_ps(value) }
        fn load_f16(bits: &[u16; LANES]) -> __m512 { _mm512_cvtph_ps(cast(*bits)) }
        fn load_bf16(bits: &[u16; LANES]) -> __m512 {
            // Each word takes the element of this number as its high half, and zero as its low.
            const ELEMENTS: [u32; LANES] = [0, 1, 2, 3, 0, 1, 2, 3, 4, 5, 6, 7, 4, 5, 6, 7];
            let control = const {
                let (mut control, mut lane) = (ELEMENTS, 0);
                while lane < LANES {
                    control[lane] = 0x0100_8080 + ELEMENTS[lane] * 0x0202_0000;
                    lane += 1;
                }
                transmute::<[u32; LANES], __m512i>(control)
            };
            _mm512_castsi512_ps(_mm512_shuffle_epi8(_mm512_broadcast_i64x4(cast(*bits)), control))
        }
        fn load_i8(values: &[i8; LANES]) -> __m512 { _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(cast(*values))) }
        fn load_e4m3(codes: &[[u8; 2]; LANES], side: usize) -> __m512 {
            _mm512_cvtph_ps(e4m3_in_f16(codes, side))
        }
        fn widen_u8(values: &[u8; LANES]) -> __m512 { _mm512_castsi512_ps(_mm512_cvtepu8_epi32(cast(*values))) }
        fn field(words: __m512, shift: u32, mask: u32, set: u32) -> __m512 {
            let shifted = _mm512_srl_epi32(_mm512_castps_si512(words), _mm_cvtsi32_si128(shift as i32));
            let kept = _mm512_and_si512(shifted, _mm512_set1_epi32(mask as i32));
            _mm512_castsi512_ps(_mm512_or_si512(kept, _mm512_set1_epi32(set as i32)))
        }
        fn rotate_up(words: __m512, bits: u32) -> __m512 {
            _mm512_castsi512_ps(_mm512_rolv_epi32(_mm512_castps_si512(words), _mm512_set1_epi32(bits as i32)))
        }
        fn upper_halves(first: __m512, second: __m512) -> __m512 { upper_halves(first, second) }
        fn add_i32(a: __m512, b: __m512) -> __m512 { on_bits!(_mm512_add_epi32, a, b) }
        fn mul_i32(a: __m512, b: __m512) -> __m512 { on_bits!(_mm512_mullo_epi32, a, b) }
        fn max_i32(a: __m512, b: __m512) -> __m512 { on_bits!(_mm512_max_epi32, a, b) }
        fn shift_down_i32(integers: __m512, shift: u32) -> __m512 {
            _mm512_castsi512_ps(_mm512_sra_epi32(_mm512_castps_si512(integers), _mm_cvtsi32_si128(shift as i32)))
        }
        fn add_i16(a: __m512, b: __m512) -> __m512 { on_bits!(_mm512_add_epi16, a, b) }
        fn funnel_i16(low: __m512, high: __m512, shift: u32) -> __m512 {
            let low = _mm512_srl_epi16(_mm512_castps_si512(low), _mm_cvtsi32_si128(shift as i32));
            let high = _mm512_sll_epi16(_mm512_castps_si512(high), _mm_cvtsi32_si128(16 - shift as i32));
            _mm512_castsi512_ps(_mm512_or_si512(low, high))
        }
        fn look_up(table: __m512, indices: __m512) -> __m512 { on_bits!(_mm512_shuffle_epi8, table, indices) }
        fn dot_i16(a: __m512, b: __m512, c: __m512) -> __m512 {
            if VNNI {
                vpdpwssd(a, b, c)
            } else {
                on_bits!(_mm512_add_epi32, on_bits!(_mm512_madd_epi16, a, b), c)
            }
        }
        fn i32_to_f32(integers: __m512) -> __m512 { _mm512_cvtepi32_ps(_mm512_castps_si512(integers)) }
        fn narrow_to_i16(integers: __m512) -> [i16; LANES] {
            cast(_mm512_cvtepi32_epi16(_mm512_castps_si512(integers)))
        }
        fn round_to_f16(vector: __m512) -> [u16; LANES] {
            cast(_mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(vector))
        }
        fn round_to_bf16(vector: __m512) -> [u16; LANES] {
            if BF16 {
                transmute::<__m256bh, [u16; LANES]>(_mm512_cvtneps_pbh(vector))
            } else {
                Portable.round_to_bf16(transmute::<__m512, Lanes>(vector))
            }
        }
        fn dot_bf16(a: __m512, b: __m512, c: __m512) -> __m512 {
            if BF16 {
                _mm512_dpbf16_ps(c, transmute::<__m512, __m512bh>(a), transmute::<__m512, __m512bh>(b))
            } else {
                let [a, b, c] = transmute::<[__m512; 3], [Lanes; 3]>([a, b, c]);
                transmute::<Lanes, __m512>(Portable.dot_bf16(a, b, c))
            }
        }
        fn add(a: __m512, b: __m512) -> __m512 { _mm512_add_ps(a, b) }
        fn sub(a: __m512, b: __m512) -> __m512 { _mm512_sub_ps(a, b) }
        fn mul(a: __m512, b: __m512) -> __m512 { _mm512_mul_ps(a, b) }
        fn div(a: __m512, b: __m512) -> __m512 { _mm512_div_ps(a, b) }
        fn mul_add(a: __m512, b: __m512, c: __m512) -> __m512 { _mm512_fmadd_ps(a, b, c) }
        fn max(a: __m512, b: __m512) -> __m512 { _mm512_max_ps(a, b) }
        fn select_at_most(a: __m512, b: __m512, then: __m512, otherwise: __m512) -> __m512 {
            _mm512_mask_blend_ps(_mm512_cmp_ps_mask::<_CMP_LE_OQ>(a, b), otherwise, then)
        }
        fn at_most(a: __m512, b: __m512) -> u16 { _mm512_cmp_ps_mask::<_CMP_LE_OQ>(a, b) }
        fn shift_into_exponent(vector: __m512) -> __m512 {
            _mm512_castsi512_ps(_mm512_slli_epi32::<23>(_mm512_castps_si512(vector)))
        }
    }
}
