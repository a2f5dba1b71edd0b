//! Writes a matrix's tensors in the formats that store it row by row, as their specifications have them.

use safetensors::Dtype;
use serde_json::{Value, json};

use crate::small::{Files, Pack, Random};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Scheme {
    Fp8Block([usize; 2]),
    Fp8Channel,
    Fp8Tensor,
    Mxfp8,
    ModelOptNvfp4,
    CompressedNvfp4,
    Mxfp4,
    /// In words. The group is `usize::MAX` for a whole row.
    Packed {
        bits: usize,
        group: usize,
        symmetric: bool,
        act_order: bool,
    },
    /// W8A8.
    Bytes {
        symmetric: bool,
    },
}

fn e4m3(code: u8) -> f32 {
    let (exponent, fraction) = (i32::from(code >> 3 & 15), f32::from(code & 7) / 8.0);
    let magnitude = if exponent == 0 { fraction / 64.0 } else { (1.0 + fraction) * 2f32.powi(exponent - 7) };
    if code < 128 { magnitude } else { -magnitude }
}

fn e2m1(code: u8) -> f32 {
    [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0][usize::from(code & 7)] * if code < 8 { 1.0 } else { -1.0 }
}

/// Fields of so many `bits` in a word, the first lowest.
fn word(bits: usize, fields: impl Iterator<Item = u8>) -> u32 {
    fields.enumerate().fold(0, |word, (index, field)| word | u32::from(field) << (bits * index))
}

impl Scheme {
    /// What compressed-tensors' settings say of such weights.
    pub(crate) fn weights(self) -> Value {
        let float = |bits, strategy, group| json!({ "type": "float", "num_bits": bits, "strategy": strategy, "group_size": group });
        match self {
            Self::Fp8Block(block) => {
                json!({ "type": "float", "strategy": "block", "block_structure": block })
            }
            Self::Fp8Channel => float(8, "channel", None),
            Self::Fp8Tensor => float(8, "tensor", None),
            Self::Mxfp8 => float(8, "group", Some(32)),
            Self::ModelOptNvfp4 | Self::CompressedNvfp4 => float(4, "tensor_group", Some(16)),
            Self::Mxfp4 => float(4, "group", Some(32)),
            Self::Packed { bits, group, symmetric, act_order } => json!({
                "type": "int", "num_bits": bits, "group_size": group as isize, "symmetric": symmetric,
                "actorder": if act_order { "group" } else { "weight" },
            }),
            Self::Bytes { symmetric } => json!({ "strategy": "channel", "symmetric": symmetric }),
        }
    }

    /// The rows and columns that share a scale or a factor.
    fn block(self, [rows, columns]: [usize; 2]) -> [usize; 2] {
        match self {
            Self::Fp8Block(block) => block,
            Self::Fp8Tensor => [rows, columns],
            Self::Fp8Channel | Self::Bytes { .. } => [1, columns],
            Self::Mxfp8 | Self::Mxfp4 => [1, 32],
            Self::ModelOptNvfp4 | Self::CompressedNvfp4 => [1, 16],
            Self::Packed { group, .. } => [1, group],
        }
    }

    fn bits(self) -> usize {
        match self {
            Self::ModelOptNvfp4 | Self::CompressedNvfp4 | Self::Mxfp4 => 4,
            Self::Packed { bits, .. } => bits,
            _ => 8,
        }
    }

    /// Adds a `grid` of scales, and returns what they stand for. Powers of two keep every product exact.
    fn scales(self, module: &str, grid: [usize; 2], random: &mut Random, files: &mut Files) -> Vec<f32> {
        let (name, count) = (|end| format!("{module}.weight_{end}"), grid[0] * grid[1]);
        let unit = 2f32.powi(-(self.bits() as i32) - 3);
        let mut bytes = |low: u8, kinds| Vec::from_iter((0..count).map(|_| low + random.below(kinds) as u8));
        match self {
            Self::Mxfp8 | Self::Mxfp4 => {
                let powers = bytes(if self == Self::Mxfp8 { 115 } else { 120 }, 3);
                files.add(name("scale"), Dtype::U8, &grid, &powers);
                powers.iter().map(|&power| 2f32.powi(i32::from(power) - 127)).collect()
            }
            Self::ModelOptNvfp4 | Self::CompressedNvfp4 => {
                let (factors, scale) = (bytes(0x68, 0x17), 2f32.powi(-13 - random.below(2) as i32));
                files.add(name("scale"), Dtype::F8_E4M3, &grid, &factors);
                match self {
                    Self::ModelOptNvfp4 => files.add(name("scale_2"), Dtype::F32, &[], &[scale]),
                    _ => files.add(name("global_scale"), Dtype::F32, &[1], &[1.0 / scale]),
                }
                files.add(format!("{module}.input_global_scale"), Dtype::F32, &[1], &[3f32]);
                factors.iter().map(|&factor| e4m3(factor) * scale).collect()
            }
            _ => {
                let scales = bytes(64, 128).into_iter().map(|size| f32::from(size) / 128.0 * unit);
                let scales = Vec::from_iter(scales);
                let end = if matches!(self, Self::Fp8Block(_)) { "scale_inv" } else { "scale" };
                let shape = if self == Self::Fp8Tensor { &[] } else { &grid[..] };
                files.add(name(end), Dtype::F32, shape, &scales);
                files.add(format!("{module}.input_scale"), Dtype::F32, &[], &[3f32]);
                scales
            }
        }
    }
}

impl Pack for Scheme {
    fn pack(
        self,
        module: &str,
        [rows, columns]: [usize; 2],
        random: &mut Random,
        files: &mut Files,
    ) -> Vec<f32> {
        let ([height, width], bits) = (self.block([rows, columns]), self.bits());
        let (grid, fields) = ([rows.div_ceil(height), columns.div_ceil(width)], 32 / bits);
        let (name, scales) =
            (|end| format!("{module}.weight{end}"), self.scales(module, grid, random, files));
        let mut groups = Vec::from_iter((0..columns).map(|column| (column / width) as u32));
        let mut codes = Vec::from_iter((0..rows * columns).map(|_| random.below(1 << bits) as u8));
        let mut zeros = vec![1u8 << (bits - 1); scales.len()];
        let signed = |all: &[u8]| Vec::from_iter(all.iter().map(|&code| (i16::from(code) - 128) as i8));
        if let Self::Packed { symmetric: false, .. } | Self::Bytes { symmetric: false } = self {
            zeros.iter_mut().for_each(|zero| *zero = *zero - 4 + random.below(8) as u8);
        }
        let mut float: Option<fn(u8) -> f32> = None;
        match self {
            Self::Packed { symmetric, act_order, .. } => {
                let words = codes.chunks(columns).flat_map(|row| row.chunks(fields));
                let words = Vec::from_iter(words.map(|codes| word(bits, codes.iter().copied())));
                files.add(name("_packed"), Dtype::I32, &[rows, columns.div_ceil(fields)], &words);
                files.add(name("_shape"), Dtype::I64, &[2], &[rows as i64, columns as i64]);
                if !symmetric {
                    let down =
                        |rows: &[u8], group| word(bits, rows[group..].iter().copied().step_by(grid[1]));
                    let words = zeros
                        .chunks(fields * grid[1])
                        .flat_map(|rows| (0..grid[1]).map(move |it| down(rows, it)));
                    files.add(
                        name("_zero_point"),
                        Dtype::I32,
                        &[rows.div_ceil(fields), grid[1]],
                        &Vec::from_iter(words),
                    );
                }
                if act_order {
                    let mut order = Random(7);
                    groups.sort_by_cached_key(|_| order.below(1 << 30));
                    files.add(name("_g_idx"), Dtype::I32, &[columns], &groups);
                }
            }
            Self::Bytes { symmetric } => {
                files.add(name(""), Dtype::I8, &[rows, columns], &signed(&codes));
                if !symmetric {
                    files.add(name("_zero_point"), Dtype::I8, &grid, &signed(&zeros));
                }
            }
            _ if bits == 4 => {
                let pairs = Vec::from_iter(codes.chunks(2).map(|pair| pair[0] | pair[1] << 4));
                let end = if self == Self::ModelOptNvfp4 { "" } else { "_packed" };
                files.add(name(end), Dtype::U8, &[rows, columns / 2], &pairs);
                float = Some(e2m1);
            }
            _ => {
                codes.iter_mut().filter(|code| **code & 0x7f == 0x7f).for_each(|nan| *nan -= 1);
                files.add(name(""), Dtype::F8_E4M3, &[rows, columns], &codes);
                float = Some(e4m3);
            }
        }
        let value = |(at, &code): (usize, &u8)| {
            let block = at / columns / height * grid[1] + groups[at % columns] as usize;
            float.map_or(f32::from(code) - f32::from(zeros[block]), |float| float(code)) * scales[block]
        };
        codes.iter().enumerate().map(value).collect()
    }
}
