//! Changes floats from one format to another.

use everyarch_backend_api::{DType, Error, ErrorKind};
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

/// Elements converted at a time, few enough to stay in the first-level cache.
const LANE: usize = 2048;

/// The error for a tensor that [`convert`] found too large.
pub(super) fn overflow(tensor: &str, dtype: DType) -> Error {
    Error::new(ErrorKind::Weights, format!("{tensor} has a value that {dtype} cannot hold"))
        .help("use --dtype bfloat16, on a device that has it")
}

/// Rounds to the nearest, and says whether every finite value stayed finite. It goes through
/// `half`'s slice conversions, which are vectorised: a model has billions of elements.
pub(super) fn convert(from: DType, raw: &[u8], to: DType, out: &mut [u8]) -> bool {
    /// The least magnitude that rounds to infinity in f16.
    const F16_OVERFLOW: f32 = 65_520.0;
    if from == to {
        out.copy_from_slice(raw);
        return true;
    }
    if (from, to) == (DType::BF16, DType::F32) {
        // Rounding at load starts with this, so it takes no detour.
        for (out, &bits) in out.as_chunks_mut().0.iter_mut().zip(raw.as_chunks().0) {
            *out = (u32::from(u16::from_ne_bytes(bits)) << 16).to_ne_bytes();
        }
        return true;
    }
    let (mut wide, mut narrow) = ([0f32; LANE], [0u16; LANE]);
    let mut overflow = false;
    for (raw, out) in raw.chunks(LANE * from.size()).zip(out.chunks_mut(LANE * to.size())) {
        let count = raw.len() / from.size();
        let (wide, narrow) = (&mut wide[..count], &mut narrow[..count]);
        match from {
            DType::F32 => bytemuck::cast_slice_mut(wide).copy_from_slice(raw),
            DType::F16 | DType::BF16 => bytemuck::cast_slice_mut(narrow).copy_from_slice(raw),
        }
        match from {
            DType::F32 => {}
            DType::F16 => bytemuck::cast_slice::<_, f16>(narrow).convert_to_f32_slice(wide),
            DType::BF16 => bytemuck::cast_slice::<_, bf16>(narrow).convert_to_f32_slice(wide),
        }
        match to {
            DType::F32 => {}
            DType::F16 => {
                overflow = wide
                    .iter()
                    .fold(overflow, |any, value| any | (value.is_finite() & (value.abs() >= F16_OVERFLOW)));
                bytemuck::cast_slice_mut::<_, f16>(narrow).convert_from_f32_slice(wide);
            }
            DType::BF16 => bytemuck::cast_slice_mut::<_, bf16>(narrow).convert_from_f32_slice(wide),
        }
        out.copy_from_slice(if to == DType::F32 {
            bytemuck::cast_slice(wide)
        } else {
            bytemuck::cast_slice(narrow)
        });
    }
    !overflow
}

#[cfg(test)]
mod tests {
    use super::*;

    fn encoded(dtype: DType, values: &[f32]) -> Vec<u8> {
        let mut bytes = vec![0; values.len() * dtype.size()];
        dtype.encode(values, &mut bytes);
        bytes
    }

    #[test]
    fn every_pair_of_formats_converts_as_one_element_at_a_time_does() {
        let formats = [DType::F16, DType::BF16, DType::F32];
        for (from, to) in formats.into_iter().flat_map(|from| formats.map(|to| (from, to))) {
            let values: Vec<_> =
                (0..2 * LANE + 3).map(|i| from.round((i as f32).sin() * 1.002f32.powi(i as i32))).collect();
            let mut out = vec![0; values.len() * to.size()];
            assert!(convert(from, &encoded(from, &values), to, &mut out));
            assert!(out == encoded(to, &values), "{from} to {to}");
        }
    }

    #[test]
    fn a_value_past_the_range_of_f16_is_noticed() {
        let fits = |value| convert(DType::F32, &encoded(DType::F32, &[1.0, value]), DType::F16, &mut [0; 4]);
        assert!(fits(65_519.0) && !fits(65_520.0) && !fits(-1e30));
    }
}
