//! Writes a matrix in [blocks](everyarch_backend_api::blocks) in the layout that `kernels/ops/block_weights.h` reads.
//!
//! Factors and scales take the bytes that they do in the format. Codes take 4, 6 or 8 bits.

use everyarch_backend_api::blocks::{BlockFormat, BlockRows, Codes, NON_LINEAR};
use rayon::prelude::*;

use super::MatrixFormat;
use super::block_scales::{Row, RowWords};
use super::packing::{CHUNK_BYTES, SLAB_ROWS, groups_per_step, pack_unit};
use crate::abi::{BlockLayout, FIRST_SCALE_WORD, LinearArguments, ROW_ALIGNMENT};

/// The columns in a step of the kernels.
const STEP: usize = ROW_ALIGNMENT as usize;
/// Slabs start on a cache line.
const LINE_BYTES: usize = 128;

/// The sizes of one slab.
#[derive(Clone, Copy)]
pub(super) struct BlockSlab {
    format: BlockFormat,
    columns: usize,
    pub(super) kernels: MatrixFormat,
    layout: BlockLayout,
    code_bytes: usize,
    pub(super) bytes: usize,
}

impl BlockSlab {
    pub(super) fn new(format: BlockFormat, columns: usize) -> Self {
        let (suffix, bits) = match (format.codes, format.codes.bits()) {
            (Codes::E4m3, _) => ("_fp8", 8),
            (Codes::E2m1, _) => ("_fp4", 4),
            (Codes::NonLinear, _) | (_, 8) => ("_q8", 8),
            (_, ..=4) => ("_q4", 4),
            _ => ("_q6", 6),
        };
        let (steps, copies) = (columns.div_ceil(STEP), 1 + usize::from(format.has_minima()));
        let code_bytes =
            SLAB_ROWS * CHUNK_BYTES * if bits == 6 { 3 * steps.div_ceil(2) } else { steps * bits / 4 };
        let step_groups = format.factors.map_or(0, |factors| STEP / factors.group());
        // FP4's only scale is the row's.
        let scales = if format.codes == Codes::E2m1 { 0 } else { format.blocks(columns) * copies };
        let (first_word, step_bits) =
            (FIRST_SCALE_WORD as usize + scales.div_ceil(2), 8 * copies * step_groups);
        let factor_words = (steps * step_bits).div_ceil(32);
        let (has_minima, has_factors) = (format.has_minima(), step_groups > 0);
        let scale_step_bits =
            if format.has_f16_scales() { 16 * copies * STEP / format.block } else { 0 } as u32;
        let factor_step_bits = if has_factors { step_bits as u32 } else { scale_step_bits };
        let layout = BlockLayout {
            first_factor_word: if has_factors { first_word as u32 } else { FIRST_SCALE_WORD },
            factor_step_bits,
            factor_half_bits: (8 * copies * (step_groups / 2)) as u32,
            factor_mask: if has_factors { u32::MAX } else { 0 },
            scale_step_bits,
            factor_step_words: factor_step_bits << 26,
            scale_step_words: scale_step_bits << 26,
            scale_shift_mask: if has_minima { 0 } else { 16 },
            scale_mask: if has_minima { u32::MAX } else { 0xffff },
            code_zero: if has_minima { 0 } else { 1 << (bits - 1) },
        };
        let bytes = (code_bytes + (first_word + factor_words) * SLAB_ROWS * size_of::<u32>())
            .next_multiple_of(LINE_BYTES);
        Self { format, columns, kernels: MatrixFormat { suffix, bits }, layout, code_bytes, bytes }
    }

    pub(super) fn format(self) -> BlockFormat {
        self.format
    }

    /// Those of `Linear`'s arguments that describe the weight.
    pub(super) fn linear_arguments(self) -> LinearArguments {
        LinearArguments {
            slab_chunks: (self.bytes / CHUNK_BYTES) as u32,
            code_chunks: (self.code_bytes / CHUNK_BYTES) as u32,
            groups_per_step: groups_per_step(
                self.format.block.min(self.columns.next_power_of_two().max(STEP)),
            ),
            blocks: self.layout,
            ..Default::default()
        }
    }

    /// Fills whole slabs, on every core. Padding is finite, and meets only zeros of the input.
    pub(super) fn pack(self, rows: &BlockRows<'_>, out: &mut [u8]) {
        let count = rows.codes.len() / self.columns;
        out.par_chunks_mut(self.bytes).enumerate().for_each(|(index, slab)| {
            slab.fill(0);
            let (units, words) = slab.split_at_mut(self.code_bytes);
            let (units, words) = (units.as_chunks_mut().0, words.as_chunks_mut::<4>().0);
            let (mut codes, mut own) = (vec![], RowWords::default());
            for (place, row) in (index * SLAB_ROWS..count).take(SLAB_ROWS).enumerate() {
                let row = Row::of(rows, self.format, self.columns, row);
                self.recode(&row, &mut codes);
                self.pack_codes(&codes, units[place..].iter_mut().step_by(SLAB_ROWS));
                own.make(self.format, self.kernels.bits, &row);
                for (to, word) in words[place..].iter_mut().step_by(SLAB_ROWS).zip(own.words()) {
                    *to = word;
                }
            }
        });
    }

    /// A row's codes as the kernels take them, in whole pairs of steps.
    fn recode(self, row: &Row<'_>, codes: &mut Vec<u8>) {
        codes.clear();
        codes.extend_from_slice(row.codes);
        match (self.format.codes, self.format.factors) {
            (Codes::Centred(bits), _) => {
                let shift = (1 << (self.kernels.bits - 1)) - (1 << (bits - 1));
                codes.iter_mut().for_each(|code| *code += shift);
            }
            (Codes::NonLinear, _) => {
                codes
                    .iter_mut()
                    .for_each(|code| *code = NON_LINEAR[usize::from(*code & 15)].cast_unsigned() ^ 128);
            }
            // The kernels' factors have no sign.
            (Codes::E2m1, Some(factors)) => {
                let groups = codes.chunks_mut(factors.group()).zip(row.factors);
                for (group, _) in groups.filter(|(_, byte)| factors.value(**byte) < 0.0) {
                    group.iter_mut().for_each(|code| *code ^= 8);
                }
            }
            _ => {}
        }
        codes.resize(self.columns.next_multiple_of(2 * STEP), 0);
    }

    fn pack_codes<'a>(self, codes: &[u8], chunks: impl Iterator<Item = &'a mut [u8; CHUNK_BYTES]>) {
        fn fill<'a>(
            chunks: impl Iterator<Item = &'a mut [u8; CHUNK_BYTES]>,
            words: impl Iterator<Item = [u32; 4]>,
        ) {
            chunks
                .zip(words)
                .for_each(|(chunk, words)| chunk.copy_from_slice(words.map(u32::to_le_bytes).as_flattened()));
        }
        match self.kernels.bits {
            4 => fill(chunks, codes.as_chunks().0.iter().map(pack_unit::<32>)),
            6 => fill(chunks, codes.as_chunks().0.as_chunks().0.iter().flat_map(pack_six_bits)),
            _ => fill(chunks, codes.as_chunks().0.iter().map(pack_unit::<16>)),
        }
    }
}

/// Two units: the low bits of each, and then the high bits of both.
fn pack_six_bits(codes: &[[u8; 16]; 4]) -> [[u32; 4]; 3] {
    let bytes = codes.each_ref().map(pack_unit);
    let low = |unit: usize| {
        std::array::from_fn(|i| {
            (bytes[2 * unit][i] & 0x0f0f_0f0f) | ((bytes[2 * unit + 1][i] & 0x0f0f_0f0f) << 4)
        })
    };
    [low(0), low(1), bytes.map(|words| (0..4).map(|i| (words[i] >> 4 & 0x0303_0303) << (2 * i)).sum())]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_common_formats_take_their_own_bytes_and_at_most_ten_more_for_each_row() {
        let formats = [
            BlockFormat::fp8(128),
            BlockFormat::fp8(BlockFormat::WHOLE_ROW),
            BlockFormat::NVFP4,
            BlockFormat::MXFP4,
            BlockFormat::Q4_0,
            BlockFormat::Q4_K,
            BlockFormat::Q6_K,
            BlockFormat::Q8_0,
        ];
        for (format, columns) in
            formats.into_iter().flat_map(|format| [512, 2880, 4096].map(|columns| (format, columns)))
        {
            let row_bytes = BlockSlab::new(format, columns).bytes / SLAB_ROWS;
            assert!(
                row_bytes <= format.row_bits(columns) / 8 + 10,
                "{format:?} takes {row_bytes} bytes for {columns}"
            );
        }
    }
}
