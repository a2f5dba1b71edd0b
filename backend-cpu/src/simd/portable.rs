//! Plain Rust over arrays, without branches, so that the compiler can use the target's baseline
//! vectors: NEON on 64-bit Arm, SSE2 on x86-64.

use bytemuck::cast;
use half::f16;

use super::{BF16_PLACES, E4M3_IN_F16, LANES, Lanes, Simd};
use crate::Level;

#[derive(Clone, Copy)]
pub(crate) struct Portable;

/// 64-bit Arm has 32 vector registers and a fused multiply-add. Elsewhere there may be 16, and
/// `f32::mul_add` may be a library call.
const ARM: bool = cfg!(target_arch = "aarch64");

#[inline(always)]
fn each(value: impl Fn(usize) -> f32) -> Lanes {
    let mut lanes = [0.0; LANES];
    for (lane, out) in lanes.iter_mut().enumerate() {
        *out = value(lane);
    }
    lanes
}

/// Combines the lanes of two vectors as integers.
#[inline(always)]
fn each_i32(a: Lanes, b: Lanes, combine: impl Fn(i32, i32) -> i32) -> Lanes {
    each(|i| cast(combine(cast(a[i]), cast(b[i]))))
}

/// `half` converts one value at a time, behind a check of the processor that stops vectorisation.
#[inline(always)]
fn widen_f16(bits: u16) -> f32 {
    let (sign, magnitude) = (u32::from(bits & 0x8000) << 16, i32::from(bits & 0x7fff));
    let rebias = if magnitude < 0x7c00 { 127 - 15 } else { 255 - 31 };
    let normal = f32::from_bits(((magnitude << 13) + (rebias << 23)) as u32);
    let subnormal = magnitude as f32 * f16::MIN_POSITIVE_SUBNORMAL.to_f32_const();
    f32::from_bits(sign | if magnitude < 0x400 { subnormal } else { normal }.to_bits())
}

impl Simd for Portable {
    const LEVEL: Level = Level::Portable;
    const TILE_ROWS: usize = if ARM { 6 } else { 2 };
    const PAIRED_ROWS: usize = if ARM { 2 } else { 1 };

    type Vector = Lanes;

    #[inline(never)]
    fn enter<R>(self, body: impl FnOnce() -> R) -> R {
        body()
    }

    #[cfg(all(test, target_arch = "x86_64"))]
    fn amx(self) -> super::Amx {
        // SAFETY: the only test that asks installs a model of the instructions first.
        unsafe { super::Amx::assume() }
    }

    #[inline(always)]
    fn splat(self, value: f32) -> Lanes {
        [value; LANES]
    }

    #[inline(always)]
    fn load(self, lanes: &Lanes) -> Lanes {
        *lanes
    }

    #[inline(always)]
    fn lanes(self, vector: Lanes) -> Lanes {
        vector
    }

    #[inline(always)]
    fn load_f16(self, bits: &[u16; LANES]) -> Lanes {
        each(|i| widen_f16(bits[i]))
    }

    #[inline(always)]
    fn load_bf16(self, bits: &[u16; LANES]) -> Lanes {
        each(|i| f32::from_bits(u32::from(bits[BF16_PLACES[i]]) << 16))
    }

    #[inline(always)]
    fn load_i8(self, values: &[i8; LANES]) -> Lanes {
        each(|i| values[i].into())
    }

    #[inline(always)]
    fn load_e4m3(self, codes: &[[u8; 2]; LANES], side: usize) -> Lanes {
        each(|i| widen_f16((i16::from(codes[i][side].cast_signed()) << 7).cast_unsigned() & E4M3_IN_F16))
    }

    #[inline(always)]
    fn widen_u8(self, values: &[u8; LANES]) -> Lanes {
        each(|i| f32::from_bits(values[i].into()))
    }

    #[inline(always)]
    fn field(self, words: Lanes, shift: u32, mask: u32, set: u32) -> Lanes {
        each(|i| f32::from_bits(words[i].to_bits() >> shift & mask | set))
    }

    #[inline(always)]
    fn swap<const DISTANCE: usize>(self, vector: Lanes) -> Lanes {
        each(|i| vector[i ^ DISTANCE])
    }

    #[inline(always)]
    fn add_i32(self, a: Lanes, b: Lanes) -> Lanes {
        each_i32(a, b, i32::wrapping_add)
    }

    #[inline(always)]
    fn mul_i32(self, a: Lanes, b: Lanes) -> Lanes {
        each_i32(a, b, i32::wrapping_mul)
    }

    #[inline(always)]
    fn max_i32(self, a: Lanes, b: Lanes) -> Lanes {
        each_i32(a, b, i32::max)
    }

    #[inline(always)]
    fn shift_down_i32(self, integers: Lanes, shift: u32) -> Lanes {
        each(|i| cast(cast::<_, i32>(integers[i]) >> shift))
    }

    #[inline(always)]
    fn add_i16(self, a: Lanes, b: Lanes) -> Lanes {
        let [mut a, b]: [[i16; 2 * LANES]; 2] = cast([a, b]);
        for (a, b) in a.iter_mut().zip(b) {
            *a = a.wrapping_add(b);
        }
        cast(a)
    }

    #[inline(always)]
    fn funnel_i16(self, low: Lanes, high: Lanes, shift: u32) -> Lanes {
        let [mut low, high]: [[u16; 2 * LANES]; 2] = cast([low, high]);
        for (low, high) in low.iter_mut().zip(high) {
            *low = *low >> shift | high << (16 - shift);
        }
        cast(low)
    }

    #[inline(always)]
    fn look_up(self, table: Lanes, indices: Lanes) -> Lanes {
        let [table, mut bytes]: [[u8; 4 * LANES]; 2] = cast([table, indices]);
        for byte in &mut bytes {
            *byte = table[usize::from(*byte & 15)];
        }
        cast(bytes)
    }

    #[inline(always)]
    fn dot_i16(self, a: Lanes, b: Lanes, c: Lanes) -> Lanes {
        let [a, b]: [[i16; 2 * LANES]; 2] = cast([a, b]);
        let product = |i: usize| i32::from(a[i]) * i32::from(b[i]);
        self.add_i32(each(|i| cast(product(2 * i).wrapping_add(product(2 * i + 1)))), c)
    }

    #[inline(always)]
    fn i32_to_f32(self, integers: Lanes) -> Lanes {
        each(|i| integers[i].to_bits().cast_signed() as f32)
    }

    #[inline(always)]
    fn narrow_to_i16(self, integers: Lanes) -> [i16; LANES] {
        integers.map(|lane| lane.to_bits() as i16)
    }

    #[inline(always)]
    fn round_to_f16(self, vector: Lanes) -> [u16; LANES] {
        vector.map(|value| f16::from_f32(value).to_bits())
    }

    #[inline(always)]
    fn add(self, a: Lanes, b: Lanes) -> Lanes {
        each(|i| a[i] + b[i])
    }

    #[inline(always)]
    fn sub(self, a: Lanes, b: Lanes) -> Lanes {
        each(|i| a[i] - b[i])
    }

    #[inline(always)]
    fn mul(self, a: Lanes, b: Lanes) -> Lanes {
        each(|i| a[i] * b[i])
    }

    #[inline(always)]
    fn div(self, a: Lanes, b: Lanes) -> Lanes {
        each(|i| a[i] / b[i])
    }

    #[inline(always)]
    fn mul_add(self, a: Lanes, b: Lanes, c: Lanes) -> Lanes {
        each(|i| if ARM { a[i].mul_add(b[i], c[i]) } else { a[i] * b[i] + c[i] })
    }

    #[inline(always)]
    fn max(self, a: Lanes, b: Lanes) -> Lanes {
        each(|i| if a[i] > b[i] { a[i] } else { b[i] })
    }

    #[inline(always)]
    fn select_at_most(self, a: Lanes, b: Lanes, then: Lanes, otherwise: Lanes) -> Lanes {
        each(|i| if a[i] <= b[i] { then[i] } else { otherwise[i] })
    }

    #[inline(always)]
    fn at_most(self, a: Lanes, b: Lanes) -> u16 {
        (0..LANES).fold(0, |mask, i| mask | u16::from(a[i] <= b[i]) << i)
    }

    #[inline(always)]
    fn shift_into_exponent(self, vector: Lanes) -> Lanes {
        each(|i| f32::from_bits(vector[i].to_bits() << 23))
    }
}
