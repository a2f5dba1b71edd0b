//! Unpacks a rank's columns of some rows of a GPTQ or AWQ matrix, in one pass through its tensors.
//!
//! The files keep a matrix transposed, so even one row has a piece in every part of them.

use std::ops::Range;

use everyarch_backend_api::{DType, Result};

use super::chunks::Chunks;
use super::convert::convert;
use crate::checkpoint::Picks;
use crate::checkpoint::packed::PackedMatrix;
use crate::checkpoint::settings::Method;

/// Rows whose codes in one column are kept together: a cache line, for both writing and reading.
pub(super) const TILE: usize = 64;

/// Padding has codes of zero, and a padding row has scales of zero too.
pub(super) struct Slab {
    columns: usize,
    /// By tile of rows, then by column. The columns are padded to a multiple of eight.
    codes: Vec<[u8; TILE]>,
    /// By row, then by the file's group.
    pub(super) zeros: Vec<u8>,
    pub(super) scales: Vec<f32>,
}

impl Slab {
    pub(super) fn row_bytes(matrix: &PackedMatrix, columns: &Picks) -> usize {
        columns.len() + matrix.grouping.groups * (1 + size_of::<f32>())
    }

    pub(super) fn read(
        chunks: &Chunks,
        matrix: &PackedMatrix,
        rows: &Picks,
        columns: &Picks,
    ) -> Result<Self> {
        let groups = rows.len() * matrix.grouping.groups;
        let codes = bytemuck::zeroed_vec(rows.len().div_ceil(TILE) * columns.len().next_multiple_of(8));
        let mut slab =
            Self { columns: columns.len(), codes, zeros: vec![0; groups], scales: vec![0.0; groups] };
        slab.read_codes(chunks, matrix, rows, columns)?;
        slab.read_groups(chunks, matrix, rows)?;
        Ok(slab)
    }

    fn read_codes(
        &mut self,
        chunks: &Chunks,
        matrix: &PackedMatrix,
        rows: &Picks,
        columns: &Picks,
    ) -> Result<()> {
        let (bits, stride) = (matrix.grouping.bits, self.columns.next_multiple_of(8));
        let mut wanted: Vec<_> =
            columns.iter().enumerate().filter_map(|(at, column)| Some((column?, at))).collect();
        wanted.sort_unstable();
        let mut source = chunks.rows(&matrix.codes);
        let padded = rows.len().next_multiple_of(TILE);

        if matrix.method == Method::Awq {
            let (mut all, mut own) = (vec![0; matrix.rows.next_multiple_of(8)], vec![0; padded]);
            for (column, at) in wanted {
                unpack_across(matrix, source.get(column)?, &mut all);
                rows.take(&all, &mut own[..rows.len()]);
                for (tile, own) in self.codes[at..].iter_mut().step_by(stride).zip(own.as_chunks().0) {
                    *tile = *own;
                }
            }
            return Ok(());
        }
        let (fields, mask) = (32 / bits, (1u32 << bits) - 1);
        let mut words = vec![[0; 4]; padded];
        for neighbours in wanted.chunk_by(|a, b| a.0 / fields == b.0 / fields) {
            rows.take(source.get(neighbours[0].0 / fields)?.as_chunks().0, &mut words[..rows.len()]);
            for &(column, at) in neighbours {
                let shift = (column % fields * bits) as u32;
                for (tile, words) in
                    self.codes[at..].iter_mut().step_by(stride).zip(words.as_chunks::<TILE>().0)
                {
                    for (code, &word) in tile.iter_mut().zip(words) {
                        *code = (u32::from_le_bytes(word).wrapping_shr(shift) & mask) as u8;
                    }
                }
            }
        }
        Ok(())
    }

    fn read_groups(&mut self, chunks: &Chunks, matrix: &PackedMatrix, rows: &Picks) -> Result<()> {
        let groups = matrix.grouping.groups;
        let (mut zero_rows, mut scale_rows) = (chunks.rows(&matrix.zeros), chunks.rows(&matrix.scales));
        let (mut zeros, mut scales) = (vec![0; matrix.rows.next_multiple_of(8)], vec![0f32; matrix.rows]);
        for group in 0..groups {
            unpack_across(matrix, zero_rows.get(group)?, &mut zeros);
            restore_zeros(matrix, &mut zeros);
            convert(
                matrix.scale_type,
                scale_rows.get(group)?,
                DType::F32,
                bytemuck::cast_slice_mut(&mut scales),
            );
            for (at, row) in rows.iter().enumerate().filter_map(|(at, row)| Some((at, row?))) {
                if !scales[row].is_finite() {
                    return Err(matrix.scales.damaged(format!("has a scale of {}", scales[row])));
                }
                self.zeros[at * groups + group] = zeros[row];
                self.scales[at * groups + group] = scales[row];
            }
        }
        Ok(())
    }

    /// Fills `out` with the codes of `rows`, row by row.
    pub(super) fn codes(&self, rows: Range<usize>, out: &mut [u8]) {
        let stride = self.columns.next_multiple_of(8);
        let mut turned = vec![[0; 8]; stride];
        for first in (rows.start - rows.start % 8..rows.end).step_by(8) {
            let (tile, eighth) = (&self.codes[first / TILE * stride..][..stride], first % TILE / 8);
            for (index, columns) in tile.as_chunks::<8>().0.iter().enumerate() {
                let square = std::array::from_fn(|i| u64::from_le_bytes(columns[i].as_chunks().0[eighth]));
                for (row, codes) in transpose(square).into_iter().enumerate() {
                    turned[row * (stride / 8) + index] = codes.to_le_bytes();
                }
            }
            for row in first.max(rows.start)..rows.end.min(first + 8) {
                let codes = &turned.as_flattened()[(row - first) * stride..][..self.columns];
                out[(row - rows.start) * self.columns..][..self.columns].copy_from_slice(codes);
            }
        }
    }
}

/// Unpacks words that each hold one field for several of the matrix's rows.
fn unpack_across(matrix: &PackedMatrix, words: &[u8], out: &mut [u8]) {
    if matrix.grouping.bits == 8 {
        return out[..words.len()].copy_from_slice(words);
    }
    let pairs = words.as_chunks::<4>().0.iter().zip(out.as_chunks_mut().0);
    match matrix.method {
        // A word holds rows 0, 2, 4, 6, 1, 3, 5 and 7.
        Method::Awq => pairs.for_each(|(&[a, b, c, d], out)| {
            *out = [a & 15, c & 15, a >> 4, c >> 4, b & 15, d & 15, b >> 4, d >> 4];
        }),
        Method::Gptq | Method::GptqBorrowing | Method::GptqV2 => pairs.for_each(|(&[a, b, c, d], out)| {
            *out = [a & 15, a >> 4, b & 15, b >> 4, c & 15, c >> 4, d & 15, d >> 4];
        }),
    }
}

/// Adds back the one that GPTQ's first format takes from each zero. A 0 is stored as all ones, so it wraps.
fn restore_zeros(matrix: &PackedMatrix, zeros: &mut [u8]) {
    let (bits, carries) = match matrix.method {
        Method::Gptq | Method::GptqBorrowing => {
            (matrix.grouping.bits, matrix.method == Method::GptqBorrowing)
        }
        Method::GptqV2 | Method::Awq => return,
    };
    for word in zeros.chunks_mut(32 / bits) {
        let mut carry = 0;
        for zero in word {
            let sum = u32::from(*zero) + 1 + carry;
            *zero = (sum % (1 << bits)) as u8;
            carry = if carries { sum >> bits } else { 0 };
        }
    }
}

/// Transposes a square of bytes by swapping its off-diagonal chunks, at each of three sizes.
#[inline(always)]
fn transpose(mut square: [u64; 8]) -> [u64; 8] {
    let mut swap = |size: usize, mask: u64, rows: [usize; 4]| {
        for row in rows {
            let difference = ((square[row] >> (8 * size)) ^ square[row + size]) & mask;
            square[row] ^= difference << (8 * size);
            square[row + size] ^= difference;
        }
    };
    swap(1, 0x00ff_00ff_00ff_00ff, [0, 2, 4, 6]);
    swap(2, 0x0000_ffff_0000_ffff, [0, 1, 4, 5]);
    swap(4, 0x0000_0000_ffff_ffff, [0, 1, 2, 3]);
    square
}
