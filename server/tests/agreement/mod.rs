//! How close a whole model's logprobs must come to a reference's in f32. `models` and `workloads` share it.

/// Absolute errors of logprobs, over the positions of one phase.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Spread {
    pub(crate) mean: f64,
    /// A mean alone would hide one wrong position among a hundred, as at the edge of a tile or a block.
    pub(crate) worst: f64,
}

impl Spread {
    /// What rounding may cost in `format`, the narrowest that weights, activations or the cache pass through.
    pub(crate) fn allowed_in(format: &str) -> Self {
        let (mean, worst) = match format {
            "float32" => (0.0005, 0.002),
            "float16" => (0.01, 0.05),
            "bfloat16" | "int8" => (0.05, 0.25),
            _ => panic!("{format} has no bounds"),
        };
        Self { mean, worst }
    }

    fn of(errors: &[f64]) -> Self {
        let mean = errors.iter().sum::<f64>() / errors.len() as f64;
        Self { mean, worst: errors.iter().copied().fold(0.0, f64::max) }
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Errors {
    prefill: Spread,
    decode: Spread,
}

impl Errors {
    pub(crate) fn new(prefill: &[f64], decode: &[f64]) -> Self {
        Self { prefill: Spread::of(prefill), decode: Spread::of(decode) }
    }

    /// A NaN, or a phase with no position, makes a mean of NaN, which is within nothing.
    pub(crate) fn are_within(self, bound: Spread) -> bool {
        [self.prefill, self.decode].iter().all(|phase| phase.mean < bound.mean && phase.worst < bound.worst)
    }

    /// Whether each phase by itself would fail in any format, and by its mean alone.
    pub(crate) fn are_plainly_wrong(self) -> bool {
        [self.prefill, self.decode].iter().all(|phase| phase.mean > Spread::allowed_in("bfloat16").mean)
    }
}

#[test]
fn one_bad_position_a_nan_or_an_empty_phase_fails_in_every_format() {
    let right = [1e-4; 200];
    for (format, error) in [("float32", 0.01), ("float16", 0.1), ("bfloat16", 0.5)] {
        let passes =
            |prefill: &[_], decode: &[_]| Errors::new(prefill, decode).are_within(Spread::allowed_in(format));
        assert!(passes(&right, &right));
        for wrong in [[&right[..], &[error]].concat(), [&right[..], &[f64::NAN]].concat(), vec![]] {
            assert!(!passes(&wrong, &right) && !passes(&right, &wrong), "{format}");
        }
    }
}
