//! Rows in [blocks](crate::Encoding::Blocks) for the cases.

use super::{Numbers, Random};
use crate::blocks::random::centre_and_deviation;
use crate::blocks::{BlockFormat, BlockRows, Codes, Factors};
use crate::conformance::tolerance::underflow;
use crate::{DType, Precision};

/// The scale of [`Numbers::Tiny`]: 7.6e-6, of which f16 keeps 8 digits.
const TINY_SCALE: f32 = 1.0 / 131_072.0;

/// `value` cut to so many binary digits, or to one.
fn truncated(value: f32, digits: u32) -> f32 {
    f32::from_bits(value.to_bits() & !0 << (f32::MANTISSA_DIGITS - digits.max(1)))
}

/// How one matrix's rows are drawn. Codes take every value, scales differ fivefold, and a few factors and scales are
/// negative or zero. No element is a subnormal of the program's format, since a backend may lose those.
pub(super) struct BlockSource {
    format: BlockFormat,
    columns: usize,
    numbers: Numbers,
    /// The codes that are drawn from.
    codes: Vec<u8>,
    factor_digits: u32,
    scale_digits: u32,
    usual_factor: f32,
    usual_scale: f32,
    least: f32,
}

impl BlockSource {
    /// Elements have a deviation of about `size`, unless they are tiny.
    pub(super) fn new(
        format: BlockFormat,
        columns: usize,
        dtype: DType,
        numbers: Numbers,
        size: f32,
    ) -> Self {
        let is_drawn = |code: &u8| match (format.codes, numbers) {
            (Codes::E4m3, Numbers::Subnormal) => code & 0x70 == 0,
            (Codes::E4m3, _) => code & 0x7f != 0x7f,
            _ => true,
        };
        let codes: Vec<_> = (0..=u8::MAX >> (8 - format.codes.bits())).filter(is_drawn).collect();
        let [_, deviation] = centre_and_deviation(format.codes, codes.iter().copied());

        // An element is exact if the digits of its code, factor and scale together fit in the format.
        let code_digits = match format.codes {
            Codes::Centred(bits) => bits as u32 - 1,
            Codes::FromMinimum(bits) => bits as u32,
            Codes::NonLinear => 7,
            Codes::E2m1 => 2,
            Codes::E4m3 => 4,
        };
        let spare = if dtype == DType::BF16 { 8 } else { 11 } - code_digits;
        let (factor_digits, usual_factor) = match format.factors {
            None => (0, 1.0),
            Some(Factors::Integer16 | Factors::Integer32) => (spare - spare / 3, 74.0),
            Some(Factors::E4m3) => (4, if numbers == Numbers::Subnormal { 0.017 } else { 220.0 }),
            Some(Factors::E8m0) => (0, truncated(size / deviation, 1)),
        };
        let [factor_digits, scale_digits] = if numbers.are_exact() {
            [factor_digits, spare - factor_digits]
        } else {
            [f32::MANTISSA_DIGITS; 2]
        };
        let usual_scale =
            if numbers == Numbers::Tiny { TINY_SCALE } else { size / (deviation * usual_factor) };
        let least = underflow(dtype, Precision::Model).max(1e-30);
        Self {
            format,
            columns,
            numbers,
            codes,
            factor_digits,
            scale_digits,
            usual_factor,
            usual_scale,
            least,
        }
    }

    /// A group's factor, and a minimum factor that puts zero near the middle of its codes.
    fn factors(&self, kind: Factors, random: &mut Random) -> [u8; 2] {
        let oddity = random.below(32);
        match kind {
            _ if oddity == 0 => [0, 0],
            Factors::Integer16 | Factors::Integer32 => {
                let drawn = (random.below(256) as u8).cast_signed();
                let is_small = self.numbers == Numbers::Tiny && drawn.unsigned_abs() < 32;
                let factor =
                    truncated(f32::from(if is_small { drawn + 96 } else { drawn }), self.factor_digits);
                // The minimum is a multiple of the factor's last digit, so that the difference needs no more digits.
                let last_digit = truncated(factor.abs(), 1) / (1 << (self.factor_digits.max(1) - 1)) as f32;
                let unit = (last_digit / (1 << self.format.codes.bits()) as f32).max(1.0);
                let minimum = (factor * (0.5 + 0.06 * random.value()) / unit).trunc() * unit;
                [factor, minimum].map(|value| (value as i8).cast_unsigned())
            }
            Factors::E4m3 => {
                let size = if self.numbers == Numbers::Subnormal {
                    random.below(16)
                } else {
                    0x68 + random.below(23)
                };
                [size as u8 | u8::from(oddity == 1) << 7, 0]
            }
            Factors::E8m0 => [((self.usual_factor.to_bits() >> 23) as usize + 1 - random.below(4)) as u8, 0],
        }
    }

    /// A block's scale and minimum scale.
    fn scales(&self, random: &mut Random) -> [f32; 2] {
        let kept = if self.format.has_f16_scales() { DType::F16 } else { DType::F32 };
        let size = kept.round(truncated(self.usual_scale * (1.0 + 0.4 * random.value()), self.scale_digits));
        let scale = match random.below(32) {
            0 => 0.0,
            1 | 2 => -size,
            _ => size,
        };
        let range = (1 << self.format.codes.bits()) as f32;
        let steps = match (self.format.factors, self.numbers.are_exact()) {
            (Some(_), true) => range,
            (Some(_), false) => range * (1.0 + 0.05 * random.value()),
            (None, true) => (range * (0.5 + 0.06 * random.value())).round(),
            (None, false) => range * (0.5 + 0.06 * random.value()),
        };
        [scale, kept.round(scale * steps)]
    }

    /// Draws one row.
    pub(super) fn fill(&self, random: &mut Random, out: &mut BlockRows<'_>) {
        let Self { format, columns, .. } = *self;
        for block in 0..out.scales.len() {
            let [scale, minimum] = self.scales(random);
            out.scales[block] = scale;
            out.minimum_scales.get_mut(block).into_iter().for_each(|place| *place = minimum);
        }
        let group = format.factors.map_or(format.block, Factors::group);
        for (index, first) in (0..columns).step_by(group).enumerate() {
            let [factor, minimum] = format.factors.map_or([1.0; 2], |kind| {
                let bytes = self.factors(kind, random);
                out.factors[index] = bytes[0];
                out.minimum_factors.get_mut(index).into_iter().for_each(|place| *place = bytes[1]);
                bytes.map(|byte| kind.value(byte))
            });
            let step = factor * out.scales[first / format.block];
            let minimum = out.minimum_scales.get(first / format.block).map_or(0.0, |scale| minimum * scale);
            let survives = |code: &&u8| {
                let element = format.codes.value(**code) * step - minimum;
                element == 0.0 || element.abs() >= self.least
            };
            for code in &mut out.codes[first..columns.min(first + group)] {
                let (before, from) = self.codes.split_at(random.below(self.codes.len()));
                *code = *from.iter().chain(before).find(survives).unwrap_or(&from[0]);
            }
        }
    }
}
