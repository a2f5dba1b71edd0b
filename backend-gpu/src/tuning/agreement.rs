//! Checks a faster kernel against the default one.

use everyarch_backend_api::DType;

/// Whether two results differ only as sums in f32 do in another order, and then by one rounding. The formats are
/// those of the results and of the sums' terms, which may themselves have been rounded either way.
pub(crate) fn agree(got: &[f32], wanted: &[f32], formats: [DType; 2], is_exact: bool) -> bool {
    const ORDER: f32 = 1.0 / 4096.0;
    let [(last_place, least), (of_terms, _)] = formats.map(|format| match format {
        DType::F16 => (half::f16::EPSILON.to_f32(), half::f16::MIN_POSITIVE_SUBNORMAL.to_f32()),
        DType::BF16 => (half::bf16::EPSILON.to_f32(), 0.0),
        DType::F32 => (0.0, 0.0),
    });
    let squares: f64 =
        wanted.iter().filter(|value| value.is_finite()).map(|&value| f64::from(value).powi(2)).sum();
    let typical = (squares / wanted.len() as f64).sqrt() as f32;
    got.iter().zip(wanted).all(|(got, wanted)| match wanted.is_finite() {
        false => !got.is_finite(),
        true if is_exact => got == wanted,
        true => {
            (got - wanted).abs() <= (ORDER + last_place) * wanted.abs() + (ORDER + of_terms) * typical + least
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_last_place_passes_but_not_sums_in_16_bits_a_nan_or_any_change_of_invariant_bits() {
        let wanted = [1.0, -2.0, 0.0];
        assert!(agree(&[1.0 + 1.0 / 128.0, -2.0, 1e-5], &wanted, [DType::BF16, DType::F32], false));
        assert!(!agree(&[1.0 + 1.0 / 1024.0, -2.0, 0.0], &wanted, [DType::F32, DType::F32], false));
        assert!(!agree(&[1.0, -2.0, f32::NAN], &wanted, [DType::BF16, DType::F32], false));
        assert!(!agree(&[1.0 + f32::EPSILON, -2.0, 0.0], &wanted, [DType::F32, DType::F32], true));
    }
}
