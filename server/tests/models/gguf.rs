//! Puts a GGUF file together. `ci/fixtures/gguf_families.py` keeps all but its large tensors in `gguf/`, and makes
//! the same bits from their recipes.

use serde::Deserialize;

use crate::recipe::random_bits;

/// A tensor of random blocks.
#[derive(Deserialize)]
pub(crate) struct Gap {
    /// Its first byte in the whole file.
    at: usize,
    seed: u64,
    blocks: usize,
    /// In a block.
    bytes: usize,
    /// A block's scales: the place of each 16-bit word, which bits of it stay random, and what is added to them.
    fields: Vec<(usize, u16, u16)>,
}

/// The file of the case `gguf-NAME`.
pub(crate) fn file<'a>(case: &str, gaps: impl Iterator<Item = &'a Gap>) -> Vec<u8> {
    let name = case.strip_prefix("gguf-").unwrap();
    let mut file =
        std::fs::read(format!("{}/tests/models/gguf/{name}.bin", env!("CARGO_MANIFEST_DIR"))).unwrap();
    let mut gaps = Vec::from_iter(gaps);
    gaps.sort_by_key(|gap| gap.at);
    for Gap { at, seed, blocks, bytes, fields } in gaps {
        let mut tensor = Vec::from_iter((0..blocks * bytes).map(|index| random_bits(*seed, index) as u8));
        for block in tensor.chunks_mut(*bytes) {
            for &(place, mask, base) in fields {
                let word = block[place..].first_chunk_mut().unwrap();
                *word = ((u16::from_le_bytes(*word) & mask) + base).to_le_bytes();
            }
        }
        file.splice(*at..*at, tensor);
    }
    file
}
