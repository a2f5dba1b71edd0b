//! ggml's types of tensor, and how each packs a block of a row.

use everyarch_backend_api::blocks::{BlockFormat, BlockRows, SUPER_BLOCK};
use half::f16;
use safetensors::Dtype;

/// A type that can be read.
#[derive(Debug, PartialEq)]
pub(super) struct Type {
    pub(super) name: &'static str,
    number: u32,
    pub(super) elements: Elements,
    /// In a block.
    pub(super) columns: usize,
    pub(super) bytes: usize,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Elements {
    Floats(Dtype),
    Blocks(BlockFormat),
}

const fn floats(name: &'static str, number: u32, dtype: Dtype, bytes: usize) -> Type {
    Type { name, number, elements: Elements::Floats(dtype), columns: 1, bytes }
}

const fn blocks(name: &'static str, number: u32, format: BlockFormat, columns: usize, bytes: usize) -> Type {
    Type { name, number, elements: Elements::Blocks(format), columns, bytes }
}

pub(super) static TYPES: [Type; 16] = [
    floats("F32", 0, Dtype::F32, 4),
    floats("F16", 1, Dtype::F16, 2),
    floats("BF16", 30, Dtype::BF16, 2),
    blocks("Q8_0", 8, BlockFormat::Q8_0, 32, 34),
    blocks("Q4_0", 2, BlockFormat::Q4_0, 32, 18),
    blocks("Q4_1", 3, BlockFormat::Q4_1, 32, 20),
    blocks("Q5_0", 6, BlockFormat::Q5_0, 32, 22),
    blocks("Q5_1", 7, BlockFormat::Q5_1, 32, 24),
    blocks("Q2_K", 10, BlockFormat::Q2_K, SUPER_BLOCK, 84),
    blocks("Q3_K", 11, BlockFormat::Q3_K, SUPER_BLOCK, 110),
    blocks("Q4_K", 12, BlockFormat::Q4_K, SUPER_BLOCK, 144),
    blocks("Q5_K", 13, BlockFormat::Q5_K, SUPER_BLOCK, 176),
    blocks("Q6_K", 14, BlockFormat::Q6_K, SUPER_BLOCK, 210),
    blocks("IQ4_NL", 20, BlockFormat::IQ4_NL, 32, 18),
    blocks("IQ4_XS", 23, BlockFormat::IQ4_XS, SUPER_BLOCK, 136),
    blocks("MXFP4", 39, BlockFormat::MXFP4, 32, 17),
];

/// The numbers and names of the rest.
const OTHERS: &str = "9:Q8_1 15:Q8_K 16:IQ2_XXS 17:IQ2_XS 18:IQ3_XXS 19:IQ1_S 21:IQ3_S 22:IQ2_S 24:I8 25:I16 26:I32 \
    27:I64 28:F64 29:IQ1_M 31:Q4_0_4_4 32:Q4_0_4_8 33:Q4_0_8_8 34:TQ1_0 35:TQ2_0 40:NVFP4 41:Q1_0 42:Q2_0 43:F8_E4M3";

impl Type {
    /// The error is the name of a type that cannot be read.
    pub(super) fn numbered(number: u32) -> Result<&'static Self, String> {
        TYPES.iter().find(|kind| kind.number == number).ok_or_else(|| {
            let prefix = format!("{number}:");
            let name = OTHERS.split(' ').find_map(|entry| entry.strip_prefix(&prefix));
            name.map_or_else(|| format!("of ggml's type {number}"), Into::into)
        })
    }
}

/// Unpacks whole rows that are in `format`, which is that of one of [`TYPES`].
pub(super) fn unpack(format: BlockFormat, bytes: &[u8], out: BlockRows<'_>) {
    let BlockRows { codes, factors, scales, minimum_factors, minimum_scales } = out;
    match format {
        BlockFormat::Q8_0 => each::<34, 32>(bytes, codes, |index, block, codes| {
            scales[index] = half(block, 0);
            *codes = std::array::from_fn(|column| block[2 + column] ^ 0x80);
        }),
        BlockFormat::Q4_0 | BlockFormat::IQ4_NL => each::<18, 32>(bytes, codes, |index, block, codes| {
            scales[index] = half(block, 0);
            spread::<4, 16>(&block[2..], 0, codes);
        }),
        BlockFormat::Q4_1 => each::<20, 32>(bytes, codes, |index, block, codes| {
            (scales[index], minimum_scales[index]) = (half(block, 0), -half(block, 2));
            spread::<4, 16>(&block[4..], 0, codes);
        }),
        BlockFormat::Q5_0 => each::<22, 32>(bytes, codes, |index, block, codes| {
            scales[index] = half(block, 0);
            five_bits(&block[2..], codes);
        }),
        BlockFormat::Q5_1 => each::<24, 32>(bytes, codes, |index, block, codes| {
            (scales[index], minimum_scales[index]) = (half(block, 0), -half(block, 2));
            five_bits(&block[4..], codes);
        }),
        BlockFormat::Q2_K => each::<84, SUPER_BLOCK>(bytes, codes, |index, block, codes| {
            factors.as_chunks_mut::<16>().0[index] = std::array::from_fn(|group| block[group] & 15);
            minimum_factors.as_chunks_mut::<16>().0[index] = std::array::from_fn(|group| block[group] >> 4);
            spread::<2, 32>(&block[16..80], 0, codes);
            (scales[index], minimum_scales[index]) = (half(block, 80), half(block, 82));
        }),
        BlockFormat::Q3_K => each::<110, SUPER_BLOCK>(bytes, codes, |index, block, codes| {
            spread::<1, 32>(&block[..32], 2, codes);
            spread::<2, 32>(&block[32..96], 0, codes);
            let mut own = [0; 16];
            spread::<4, 8>(&block[96..104], 0, &mut own);
            spread::<2, 4>(&block[104..108], 4, &mut own);
            factors.as_chunks_mut().0[index] = own.map(|factor| factor.wrapping_sub(32));
            scales[index] = half(block, 108);
        }),
        BlockFormat::Q4_K => each::<144, SUPER_BLOCK>(bytes, codes, |index, block, codes| {
            (scales[index], minimum_scales[index]) = (half(block, 0), half(block, 2));
            [factors.as_chunks_mut().0[index], minimum_factors.as_chunks_mut().0[index]] =
                six_bits(&block[4..16]);
            spread::<4, 32>(&block[16..], 0, codes);
        }),
        BlockFormat::Q5_K => each::<176, SUPER_BLOCK>(bytes, codes, |index, block, codes| {
            (scales[index], minimum_scales[index]) = (half(block, 0), half(block, 2));
            [factors.as_chunks_mut().0[index], minimum_factors.as_chunks_mut().0[index]] =
                six_bits(&block[4..16]);
            spread::<1, 32>(&block[16..48], 4, codes);
            spread::<4, 32>(&block[48..], 0, codes);
        }),
        BlockFormat::Q6_K => each::<210, SUPER_BLOCK>(bytes, codes, |index, block, codes| {
            spread::<4, 64>(&block[..128], 0, codes);
            spread::<2, 32>(&block[128..192], 4, codes);
            factors.as_chunks_mut::<16>().0[index].copy_from_slice(&block[192..208]);
            scales[index] = half(block, 208);
        }),
        BlockFormat::IQ4_XS => each::<136, SUPER_BLOCK>(bytes, codes, |index, block, codes| {
            scales[index] = half(block, 0);
            let mut own = [0; 8];
            spread::<2, 1>(&block[2..4], 4, &mut own);
            spread::<4, 1>(&block[4..8], 0, &mut own);
            factors.as_chunks_mut().0[index] = own.map(|factor| factor.wrapping_sub(32));
            spread::<4, 16>(&block[8..], 0, codes);
        }),
        BlockFormat::MXFP4 => {
            scales.fill(1.0);
            each::<17, 32>(bytes, codes, |index, block, codes| {
                factors[index] = block[0];
                spread::<4, 16>(&block[1..], 0, codes);
            });
        }
        _ => unreachable!("GGUF has no type in {format:?}"),
    }
}

/// Gives `unpack` each block's index, its bytes, and its codes, which are zero.
#[inline(always)]
fn each<const BYTES: usize, const COLUMNS: usize>(
    bytes: &[u8],
    codes: &mut [u8],
    mut unpack: impl FnMut(usize, &[u8; BYTES], &mut [u8; COLUMNS]),
) {
    for (index, (block, codes)) in bytes.as_chunks().0.iter().zip(codes.as_chunks_mut().0).enumerate() {
        // Copies, which the compiler knows not to overlap.
        let (block, mut own) = (*block, [0; COLUMNS]);
        unpack(index, &block, &mut own);
        *codes = own;
    }
}

#[inline(always)]
fn half(block: &[u8], at: usize) -> f32 {
    f16::from_le_bytes([block[at], block[at + 1]]).to_f32_const()
}

/// Adds fields of `BITS` to `codes`, from their bit `place` up. Of each `RUN` bytes, the lowest fields are for
/// `RUN` codes, the next fields for the next `RUN` codes, and so on.
#[inline(always)]
fn spread<const BITS: usize, const RUN: usize>(bytes: &[u8], place: u32, codes: &mut [u8]) {
    let mask = u8::MAX >> (8 - BITS);
    let runs = codes.as_chunks_mut::<RUN>().0.chunks_exact_mut(8 / BITS);
    for (bytes, runs) in bytes.as_chunks::<RUN>().0.iter().zip(runs) {
        for (field, run) in runs.iter_mut().enumerate() {
            let shift = (field * BITS) as u32;
            for (code, byte) in run.iter_mut().zip(bytes) {
                *code |= (byte.wrapping_shr(shift) & mask).wrapping_shl(place);
            }
        }
    }
}

/// Four bytes hold each code's highest bit, in order, and sixteen the rest.
#[inline(always)]
fn five_bits(bytes: &[u8], codes: &mut [u8; 32]) {
    const ONES: u64 = u64::from_le_bytes([1; 8]);
    for (codes, &bits) in codes.as_chunks_mut().0.iter_mut().zip(&bytes[..4]) {
        // Byte i keeps bit i, and the sum carries it to the top of the byte.
        let tops = ((u64::from(bits) * ONES) & 0x8040_2010_0804_0201) + 0x7f * ONES;
        *codes = (tops >> 3 & ONES << 4).to_le_bytes();
    }
    spread::<4, 16>(&bytes[4..], 0, codes);
}

/// Eight factors and eight minimum factors from twelve bytes. The first four of each have a byte's low six bits.
/// The last four have the two bits above those, over a nibble of the last bytes.
#[inline(always)]
fn six_bits(bytes: &[u8]) -> [[u8; 8]; 2] {
    [0, 4].map(|own: usize| {
        std::array::from_fn(|group| match group.checked_sub(4) {
            None => bytes[own + group] & 63,
            Some(later) => bytes[own + later] >> 6 << 4 | bytes[8 + later] >> own & 15,
        })
    })
}
