//! Tensors from short recipes. `ci/fixtures/recipes.py` makes the same bits from them.

use half::{bf16, f16};
use safetensors::Dtype;
use serde::Deserialize;

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Values {
    /// Real numbers between these two.
    Uniform(f64, f64),
    /// The random bits under a mask, plus a base.
    Words(u32, u32),
    /// One of so many bytes from the first, with the random bits under a mask.
    Bytes(u32, u32, u32),
    /// These, in 64 bits.
    Integers(Vec<i64>),
    /// The group of each input, with this many to a group.
    Groups(usize),
    ShuffledGroups(usize),
}

#[derive(Deserialize)]
struct Recipe {
    dtype: Dtype,
    shape: Vec<usize>,
    seed: u64,
    values: Values,
}

#[derive(Deserialize)]
#[serde(from = "Recipe")]
pub(crate) struct Tensor {
    pub(crate) dtype: Dtype,
    pub(crate) shape: Vec<usize>,
    pub(crate) bytes: Vec<u8>,
}

/// The high half of SplitMix64's output function, applied to the seed and an element's index.
pub(crate) fn random_bits(seed: u64, index: usize) -> u32 {
    let bits = (seed << 32 | index as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let bits = (bits ^ bits >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let bits = (bits ^ bits >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    (bits >> 32) as u32
}

pub(crate) fn group_bytes(ranks: impl IntoIterator<Item = usize>, size: usize) -> Vec<u8> {
    ranks.into_iter().flat_map(|rank| ((rank / size) as u32).to_le_bytes()).collect()
}

impl From<Recipe> for Tensor {
    fn from(Recipe { dtype, shape, seed, values }: Recipe) -> Self {
        let indices = 0..shape.iter().product();
        let bits = indices.clone().map(|index| random_bits(seed, index));
        let bytes = match values {
            Values::Uniform(low, high) => {
                let reals = bits.map(|bits| (low + (high - low) * (f64::from(bits) / 2f64.powi(32))) as f32);
                match dtype {
                    Dtype::F16 => reals.flat_map(|real| f16::from_f32(real).to_le_bytes()).collect(),
                    Dtype::BF16 => reals.flat_map(|real| bf16::from_f32(real).to_le_bytes()).collect(),
                    _ => reals.flat_map(f32::to_le_bytes).collect(),
                }
            }
            Values::Words(mask, base) => bits.flat_map(|bits| ((bits & mask) + base).to_le_bytes()).collect(),
            Values::Bytes(low, count, mask) => {
                bits.map(|bits| ((low + (bits >> 8) % count) | (bits & mask)) as u8).collect()
            }
            Values::Integers(all) => all.into_iter().flat_map(i64::to_le_bytes).collect(),
            Values::Groups(size) => group_bytes(indices, size),
            Values::ShuffledGroups(size) => {
                let mut ranks: Vec<_> = indices.collect();
                ranks.sort_by_key(|&index| random_bits(seed, index));
                group_bytes(ranks, size)
            }
        };
        Self { dtype, shape, bytes }
    }
}
