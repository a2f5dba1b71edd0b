//! How long a step takes: at least, from its ops' costs and a device's rates, and as measured.

mod datasheet;
mod fit;
mod floors;
mod model;
mod op_times;
mod program;
mod rates;

use everyarch_backend_api::Work;

pub use self::datasheet::{Card, CardFile, Link};
pub use self::floors::{FloorFormula, FloorParts, Floors};
pub use self::model::CostModel;
pub use self::op_times::{OpGroups, collective_time};
pub use self::program::{ProgramCost, Steps, Totals};
pub use self::rates::{Rates, is_emulated};

/// Prices a step. A search for the most work that fits a time may miss it where more work costs less.
pub trait Cost {
    /// The likeliest time.
    fn seconds(&self, work: &Work) -> f64;

    /// A time that is safe to promise, which is longer where the likeliest is a guess.
    fn cautious_seconds(&self, work: &Work) -> f64 {
        self.seconds(work)
    }

    /// As [`LaunchPlan::tile_ends`](everyarch_backend_api::LaunchPlan::tile_ends). None if every row costs alike.
    fn tile_ends(&self) -> &[usize] {
        &[]
    }
}

impl<F: Fn(&Work) -> f64> Cost for F {
    fn seconds(&self, work: &Work) -> f64 {
        self(work)
    }
}
