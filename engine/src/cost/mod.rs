//! How long a step takes.

mod fit;
mod model;

use everyarch_backend_api::Work;

pub use self::model::CostModel;

/// Prices a step. More work must never cost less.
pub trait Cost {
    /// The likeliest time.
    fn seconds(&self, work: &Work) -> f64;

    /// A time that is safe to promise, which is longer where the likeliest is a guess.
    fn cautious_seconds(&self, work: &Work) -> f64 {
        self.seconds(work)
    }
}

impl<F: Fn(&Work) -> f64> Cost for F {
    fn seconds(&self, work: &Work) -> f64 {
        self(work)
    }
}
