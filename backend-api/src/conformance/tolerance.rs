//! How far a device may be from the reference. Every bound of the suite is built from these.

use crate::{DType, Precision};

/// The relative error of f32 arithmetic: sums in any order, on matrix units that truncate, and the
/// devices' approximate `exp`, `log` and `rsqrt`. It is an eighth of f16's last place, so sums kept
/// in 16 bits fail.
pub(super) const ARITHMETIC: f32 = 1.0 / 8192.0;

/// Last places that rounding in between may cost two products in a row.
pub(super) const TWO_PRODUCTS: f32 = 2.0;
/// The same for a product whose weights are differences from a minimum, where both terms are rounded and each is
/// twice as large as the weight.
pub(super) const MINIMA: f32 = 2.0 * TWO_PRODUCTS;
/// The same for attention, which may round queries, keys, probabilities and its result.
pub(super) const ATTENTION: f32 = 4.0;
/// The same for the delta rule, whose chunks may round queries, keys, two triangular matrices, the changes and a
/// copy of the state. Its gain and gate then make some elements' errors four times the typical.
pub(super) const DELTA_RULE: f32 = 8.0;
/// The same where the keys are all alike, so that the sum of a chunk's 64 rounded changes cancels to about two.
pub(super) const PARALLEL_KEYS: f32 = 4.0 * DELTA_RULE;
/// The same for the logits of a model of two layers.
pub(super) const MODEL: f32 = 12.0;

/// What an int8 cache may cost, as a share of a result, where a backend's rounding of the scale gives
/// other codes than the reference's. A value is then a whole step off, which is 1/127 of its largest element,
/// and that is four times a typical result of attention. A key's step costs about as much again. So it is with
/// W8A8 in a model, where an op's input has already been rounded differently.
const INT8: f32 = 8.0 / 127.0;

/// One unit in the last place, relative to the value at most.
pub(super) fn last_place(dtype: DType) -> f32 {
    match dtype {
        DType::F16 => 1.0 / 1024.0,
        DType::BF16 => 1.0 / 128.0,
        DType::F32 => f32::EPSILON,
    }
}

/// The magnitude below which a value may become zero. Some matrix units flush f16's subnormals, and
/// a wide value may have been scaled down first.
pub(super) fn underflow(dtype: DType, precision: Precision) -> f32 {
    match (dtype, precision) {
        (DType::F16, Precision::Model) => half::f16::MIN_POSITIVE.to_f32(),
        (DType::F16, Precision::Wide) => half::f16::MIN_POSITIVE.to_f32() * 64.0,
        _ => 0.0,
    }
}

/// The error allowed in an element, given its own size and the typical size of those around it.
/// The latter matters because a sum can cancel while the errors of its terms do not.
#[derive(Clone, Copy, Debug)]
pub(super) struct Tolerance {
    of_value: f32,
    of_typical: f32,
    floor: f32,
}

impl Tolerance {
    /// For copies, and a single f32 addition.
    pub(super) const EXACT: Self = Self { of_value: 0.0, of_typical: 0.0, floor: 0.0 };

    /// For f32 arithmetic on exact inputs, rounded once as it is stored.
    pub(super) fn stored(dtype: DType, precision: Precision) -> Self {
        let rounding = if precision == Precision::Full { 0.0 } else { last_place(dtype) };
        Self { of_value: ARITHMETIC + rounding, of_typical: ARITHMETIC, floor: underflow(dtype, precision) }
    }

    /// For a result whose intermediate values were rounded too, at a cost of `places`.
    pub(super) fn chained(dtype: DType, places: f32) -> Self {
        let share = ARITHMETIC + places * last_place(dtype);
        Self { of_value: share, of_typical: share, floor: underflow(dtype, Precision::Model) }
    }

    /// For a sum whose terms, and whose partial sums, may each be rounded to a wide value.
    pub(super) fn summed(dtype: DType, ranks: usize) -> Self {
        let floor = ranks as f32 * underflow(dtype, Precision::Wide);
        Self { floor, ..Self::chained(dtype, 1.0 + ranks as f32 / 2.0) }
    }

    /// The same, and what an int8 cache or W8A8 costs if its codes may differ.
    pub(super) fn and_int8(self, codes_may_differ: bool) -> Self {
        let share = if codes_may_differ { INT8 } else { 0.0 };
        Self { of_value: self.of_value + share, of_typical: self.of_typical + share, ..self }
    }

    pub(super) fn allowed(self, value: f32, typical: f32) -> f32 {
        self.of_value * value.abs() + self.of_typical * typical + self.floor
    }
}

/// The root mean square.
pub(super) fn typical(values: impl ExactSizeIterator<Item = f32>) -> f32 {
    let count = values.len().max(1) as f64;
    (values.map(|value| f64::from(value).powi(2)).sum::<f64>() / count).sqrt() as f32
}

/// An error as a share of what is allowed. A NaN is infinitely wrong.
pub(super) fn share(got: f32, wanted: f32, allowed: f32) -> f32 {
    let share = if got == wanted { 0.0 } else { (got - wanted).abs() / allowed };
    if share.is_nan() { f32::INFINITY } else { share }
}
