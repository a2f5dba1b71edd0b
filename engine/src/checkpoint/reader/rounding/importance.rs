//! Guesses, with no calibration data, which of a matrix's columns meet large inputs.
//!
//! A few activations of a language model are hundreds of times the rest, and errors in their columns cause most of
//! the loss from rounding. Training leaves a mark on those columns. Where they read the residual stream their weights
//! are far smaller than the others', and in an MLP's down projection they are far larger.

/// A column counts for more once its size is this many standard deviations from the usual.
const OUTLIER: f32 = 3.0;
const MOST: f32 = 1000.0;
/// The standard deviation of a normal distribution, over its median deviation.
const NORMAL_SPREAD: f32 = 1.48;
/// Columns whose squares differ by a few percent are alike, however alike the others are.
const LEAST_DEVIATION: f32 = 0.01;

/// The weight of each column's squared error, where that is not one.
pub(in crate::checkpoint::reader) struct Importance(Vec<(u32, f32)>);

fn median(values: &[f32]) -> f32 {
    *values.to_vec().select_nth_unstable_by(values.len() / 2, f32::total_cmp).1
}

impl Importance {
    /// From the sum of each column's squares.
    pub(super) fn new(squares: &[f32]) -> Self {
        let sizes: Vec<_> = squares.iter().map(|sum| sum.max(f32::MIN_POSITIVE).ln()).collect();
        let usual = median(&sizes);
        let distances: Vec<_> = sizes.iter().map(|size| (size - usual).abs()).collect();
        let limit = OUTLIER * (NORMAL_SPREAD * median(&distances)).max(LEAST_DEVIATION);
        let outliers = (0..).zip(distances).filter(|&(_, distance)| distance > limit);
        Self(
            outliers
                .map(|(column, distance)| (column, (1.0 + (distance / limit).powi(4)).min(MOST)))
                .collect(),
        )
    }

    pub(super) fn of_each(&self, columns: usize) -> Vec<f32> {
        let mut all = vec![1.0; columns];
        self.0.iter().for_each(|&(column, weight)| all[column as usize] = weight);
        all
    }
}
