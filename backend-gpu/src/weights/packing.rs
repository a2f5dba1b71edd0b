//! Writes a matrix in the layout that `kernels/ops/linear_weights.h` reads.

use everyarch_backend_api::{DType, Packing, QuantisedRows};

use crate::abi::{self, ROW_ALIGNMENT};

/// Rows that are stored together.
pub(crate) const SLAB_ROWS: usize = abi::SLAB_ROWS as usize;
pub(super) const CHUNK_BYTES: usize = 16;
/// Four chunks of 4-bit codes, which a quad of streaming lanes loads at once.
const COLUMN_ALIGNMENT: usize = 128;

/// The sizes of one slab of a quantised weight.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Slab {
    pub(super) packing: Packing,
    columns: usize,
    pub(crate) code_bytes: usize,
    pub(crate) bytes: usize,
}

/// A scale in `dtype` and a zero, as a kernel's `Affine`.
pub(crate) fn affine(dtype: DType, scale: f32, zero: u8) -> u32 {
    let mut bytes = [0, 0, zero, 0];
    dtype.encode(&[scale], &mut bytes[..2]);
    u32::from_le_bytes(bytes)
}

/// What a step's number is multiplied by, and then shifted down 31 bits, to give its group of so many `columns`.
pub(super) fn groups_per_step(columns: usize) -> u32 {
    (1u32 << 31).div_ceil(columns as u32 / ROW_ALIGNMENT)
}

impl Slab {
    pub(crate) fn new(packing: Packing, columns: usize) -> Self {
        let padded = columns.next_multiple_of(COLUMN_ALIGNMENT);
        let packing = Packing { group: packing.group.min(padded), ..packing };
        let code_bytes = SLAB_ROWS * padded * packing.bits / 8;
        // Kernels find a row's place in its slab from the low bits of its first chunk's number.
        let groups = packing.groups(padded).next_multiple_of(4);
        Self { packing, columns, code_bytes, bytes: code_bytes + groups * SLAB_ROWS * size_of::<u32>() }
    }

    /// Fills whole slabs. Padding is finite, and meets only zeros of the input.
    pub(crate) fn pack(&self, rows: &QuantisedRows<'_>, dtype: DType, out: &mut [u8]) {
        out.fill(0);
        let groups = self.packing.groups(self.columns);
        for (row, codes) in rows.codes.chunks(self.columns).enumerate() {
            let slab = &mut out[row / SLAB_ROWS * self.bytes..][..self.bytes];
            let (units, affines) = slab.split_at_mut(self.code_bytes);
            let units =
                units.as_chunks_mut::<CHUNK_BYTES>().0.iter_mut().skip(row % SLAB_ROWS).step_by(SLAB_ROWS);
            match self.packing.bits {
                4 => pack_row::<32>(codes, units),
                _ => pack_row::<16>(codes, units),
            }
            let places = affines.as_chunks_mut().0.iter_mut().skip(row % SLAB_ROWS).step_by(SLAB_ROWS);
            for (place, group) in places.zip(row * groups..(row + 1) * groups) {
                *place = affine(dtype, rows.scales[group], rows.zeros[group]).to_le_bytes();
            }
        }
    }
}

/// Turns row-major 16-bit rows into slabs of `slab_rows`, as `kernels/ops/dense_layout.h` has them.
pub(super) fn interleave(rows: &mut [u8], row_bytes: usize, slab_rows: usize, spare: &mut Vec<u8>) {
    for slab in rows.chunks_exact_mut(slab_rows * row_bytes).filter(|_| slab_rows > 1) {
        spare.clear();
        spare.extend_from_slice(slab);
        let chunks = slab.as_chunks_mut::<CHUNK_BYTES>().0;
        for (row, bytes) in spare.chunks_exact(row_bytes).enumerate() {
            for (place, chunk) in chunks[row..].iter_mut().step_by(slab_rows).zip(bytes.as_chunks().0) {
                *place = *chunk;
            }
        }
    }
}

/// Packs `N` codes to a chunk. Pairs are dealt to its four words in turn: the even code to the low half, and the
/// odd one to the high.
pub(super) fn pack_unit<const N: usize>(codes: &[u8; N]) -> [u32; 4] {
    let mut words = [0u32; 4];
    for (slot, piece) in codes.as_chunks::<8>().0.iter().enumerate() {
        for (word, &[even, odd]) in words.iter_mut().zip(piece.as_chunks().0) {
            *word |= (u32::from(even) | (u32::from(odd) << 16)) << (slot * (128 / N));
        }
    }
    words
}

fn pack_row<'a, const N: usize>(codes: &[u8], units: impl Iterator<Item = &'a mut [u8; CHUNK_BYTES]>) {
    let (whole, rest) = codes.as_chunks::<N>();
    let mut last = [0; N];
    last[..rest.len()].copy_from_slice(rest);
    for (unit, codes) in units.zip(whole.iter().chain([&last])) {
        unit.copy_from_slice(pack_unit(codes).map(u32::to_le_bytes).as_flattened());
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::device::MAX_GRID;

    #[test]
    fn the_multiplier_finds_the_group_of_every_step_of_the_widest_weight() {
        let columns = 8 * MAX_GRID;
        for group in [32, 96, 128, 4128, columns.next_multiple_of(32), usize::MAX - 31] {
            let multiplier =
                u64::from(groups_per_step(Slab::new(Packing { bits: 4, group }, columns).packing.group));
            for step in 0..columns.div_ceil(ROW_ALIGNMENT as usize) {
                assert_eq!((step as u64 * multiplier) >> 31, (step * ROW_ALIGNMENT as usize / group) as u64);
            }
        }
    }
}
