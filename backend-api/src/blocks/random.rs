//! [Random](crate::Weights::Random) matrices in blocks, made on the host for every backend.

use super::{BlockFormat, BlockRows, Codes, Factors};
use crate::sampling::noise;
use crate::{DType, WeightId};

/// The mean of some `codes`' values if they count from a minimum or else zero, and their deviation around that.
pub(crate) fn centre_and_deviation(
    kind: Codes,
    codes: impl ExactSizeIterator<Item = u8> + Clone,
) -> [f32; 2] {
    let (count, values) = (codes.len() as f32, codes.map(|code| kind.value(code)));
    let centre =
        if matches!(kind, Codes::FromMinimum(_)) { values.clone().sum::<f32>() / count } else { 0.0 };
    [centre, (values.map(|value| (value - centre).powi(2)).sum::<f32>() / count).sqrt()]
}

impl BlockRows<'_> {
    /// Makes these the rows of `weight` from `first_row` on, whichever way the matrix is cut into calls.
    pub(crate) fn randomise(self, format: BlockFormat, columns: usize, weight: WeightId, first_row: usize) {
        // An e4m3 code with an even exponent is never NaN.
        let mask = if format.codes == Codes::E4m3 { 0xf7 } else { u8::MAX >> (8 - format.codes.bits()) };
        for (row, codes) in (first_row..).zip(self.codes.chunks_mut(columns)) {
            let key = [noise([1, 2], weight.index() as u32), noise([3, 4], row as u32)];
            let draw =
                |index: usize| (noise(key, index as u32) & u32::from_ne_bytes([mask; 4])).to_le_bytes();
            let (words, rest) = codes.as_chunks_mut();
            words.iter_mut().enumerate().for_each(|(index, word)| *word = draw(index));
            rest.copy_from_slice(&draw(words.len())[..rest.len()]);
        }
        let one = match format.factors {
            Some(Factors::E4m3) => 7 << 3,
            Some(Factors::E8m0) => 127,
            Some(Factors::Integer16 | Factors::Integer32) | None => 1,
        };
        self.factors.fill(one);
        self.minimum_factors.fill(one);
        let [centre, deviation] = centre_and_deviation(format.codes, (0..=u8::MAX).map(|code| code & mask));
        let kept = if format.has_f16_scales() { DType::F16 } else { DType::F32 };
        let scale = kept.round(1.0 / (deviation * (columns as f32).sqrt()));
        self.scales.fill(scale);
        self.minimum_scales.fill(kept.round(centre * scale));
    }
}
