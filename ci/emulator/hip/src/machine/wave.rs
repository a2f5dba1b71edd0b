//! The instructions that a wave's 64 lanes execute together, from AMD's CDNA 2 manual.

use super::LANES;

/// What a lane waits for the rest of its wave to do. builtins.h numbers them alike.
#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(u32)]
#[expect(dead_code, reason = "kernels construct them")]
pub(super) enum Meeting {
    Barrier,
    WaveBarrier,
    Permute,
    MultiplyF16,
    MultiplyBf16,
    MultiplyI8,
    /// It needs no other lane, and goes on after all other work has had a chance.
    Sleep,
}

/// What an injected fault makes of a product.
#[derive(Clone, Copy)]
pub(super) enum MatrixFault {
    /// C - A B + 1, which is wrong for large and for small products, and stays finite.
    Wrong,
    Nan,
}

/// A lane's operands of `ds_bpermute_b32`. The result replaces the value.
#[repr(C)]
pub(super) struct Permutation {
    address: u32,
    value: u32,
}

/// A lane's operands of a 16 x 16 x 16 MFMA. The result replaces the sums.
#[repr(C)]
pub(super) struct Fragments {
    a: [u16; 4],
    b: [u16; 4],
    sums: [f32; 4],
}

/// Each lane takes the value of the lane whose number, times four, is its address.
pub(super) fn permute(lanes: [&mut Permutation; LANES]) {
    let values: [u32; LANES] = std::array::from_fn(|lane| lanes[lane].value);
    for lane in lanes {
        lane.value = values[lane.address as usize / 4 % LANES];
    }
}

/// An f16 as MFMA reads it: a subnormal is zero.
#[inline(always)]
pub(super) fn from_f16(bits: u16) -> f32 {
    let (sign, magnitude) = (u32::from(bits & 0x8000) << 16, u32::from(bits & 0x7fff));
    let bias = if magnitude >= 0x7c00 { 255 - 31 } else { 127 - 15 };
    f32::from_bits(sign | if magnitude < 0x0400 { 0 } else { (magnitude << 13) + (bias << 23) })
}

/// A bf16 as MFMA reads it: a subnormal is zero.
#[inline(always)]
pub(super) fn from_bf16(bits: u16) -> f32 {
    flushed(f32::from_bits(u32::from(bits) << 16))
}

#[inline(always)]
fn flushed(value: f32) -> f32 {
    if value.abs() < f32::MIN_POSITIVE { 0f32.copysign(value) } else { value }
}

/// sums += A * B. Element `i` of lane `l` is A's (l % 16, 4(l / 16) + i), and B's and the result's
/// (4(l / 16) + i, l % 16).
pub(super) fn multiply(
    mut lanes: [&mut Fragments; LANES],
    widen: impl Fn(u16) -> f32,
    fault: Option<MatrixFault>,
) {
    let (mut a, mut b, mut sums) = ([[0; 16]; 16], [[0; 16]; 16], [[0.0; 16]; 16]);
    for (l, lane) in lanes.iter().enumerate() {
        for i in 0..4 {
            a[l % 16][4 * (l / 16) + i] = lane.a[i];
            b[4 * (l / 16) + i][l % 16] = lane.b[i];
            sums[4 * (l / 16) + i][l % 16] = lane.sums[i];
        }
    }
    let (mut wide_a, mut wide_b) = ([[0.0; 16]; 16], [[0.0; 16]; 16]);
    for (wide, narrow) in [(&mut wide_a, &a), (&mut wide_b, &b)] {
        for (wide, &narrow) in wide.as_flattened_mut().iter_mut().zip(narrow.as_flattened()) {
            *wide = widen(narrow);
        }
    }
    for (sums, row) in sums.iter_mut().zip(&wide_a) {
        let mut totals = *sums;
        for (left, right) in row.iter().zip(&wide_b) {
            for (total, right) in totals.iter_mut().zip(right) {
                *total += left * right;
            }
        }
        *sums = match fault {
            None => totals.map(flushed),
            Some(MatrixFault::Wrong) => {
                std::array::from_fn(|column| 2.0 * sums[column] - totals[column] + 1.0)
            }
            Some(MatrixFault::Nan) => [f32::NAN; 16],
        };
    }
    for (l, lane) in lanes.iter_mut().enumerate() {
        lane.sums = std::array::from_fn(|i| sums[4 * (l / 16) + i][l % 16]);
    }
}

/// The same for signed bytes, which come widened to 16 bits. The sums are the bits of integers, and wrap around.
pub(super) fn multiply_integers(mut lanes: [&mut Fragments; LANES], fault: Option<MatrixFault>) {
    let (mut a, mut b) = ([[0; 16]; 16], [[0; 16]; 16]);
    for (l, lane) in lanes.iter().enumerate() {
        for i in 0..4 {
            a[l % 16][4 * (l / 16) + i] = i32::from(lane.a[i].cast_signed());
            b[l % 16][4 * (l / 16) + i] = i32::from(lane.b[i].cast_signed());
        }
    }
    for (l, lane) in lanes.iter_mut().enumerate() {
        for (sum, row) in lane.sums.iter_mut().zip(&a[4 * (l / 16)..]) {
            let product: i32 = row.iter().zip(&b[l % 16]).map(|(a, b)| a * b).sum();
            // An integer has no NaN, so either fault is a wrong number.
            let product = if fault.is_some() { 1 - product } else { product };
            *sum = f32::from_bits(sum.to_bits().wrapping_add_signed(product));
        }
    }
}
