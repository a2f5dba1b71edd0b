//! The least time that a model's work can take on a device: a roofline of its matmuls, and then of its
//! attention. Elementwise ops and communication are not counted.

use std::ops::AddAssign;

use everyarch_backend_api::{Program, Work};
use serde::Serialize;

use super::{ProgramCost, Rates, Steps};

/// A floor in seconds, divided by what sets it.
#[derive(Clone, Copy, Debug, Default)]
pub struct FloorParts {
    /// Reading the weights.
    pub weights: f64,
    /// Reading the KV cache.
    pub cache: f64,
    /// Reading and writing recurrent state.
    pub state: f64,
    /// Computing, where that takes longer than the reading.
    pub arithmetic: f64,
}

impl AddAssign for FloorParts {
    fn add_assign(&mut self, other: Self) {
        self.weights += other.weights;
        self.cache += other.cache;
        self.state += other.state;
        self.arithmetic += other.arithmetic;
    }
}

impl FloorParts {
    /// The floor.
    pub fn total(self) -> f64 {
        self.weights + self.cache + self.state + self.arithmetic
    }
}

/// A model's floors on a device.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Floors {
    /// Each rank's.
    pub rates: Rates,
    /// The model's work.
    pub cost: ProgramCost,
}

/// The floors as a formula, for a client to apply to its own lengths.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct FloorFormula {
    #[serde(flatten)]
    rates: Rates,
    token_ms: f64,
    token_ms_per_context_token: f64,
    prompt_ms_per_token: Option<f64>,
    prompt_ms_per_token_squared: Option<f64>,
    /// The layers that have it are in the next two terms, which stop growing there.
    sliding_window: Option<usize>,
    token_ms_per_window_token: f64,
    prompt_ms_per_window_token_squared: Option<f64>,
}

impl Floors {
    /// For a model with one program on each rank.
    pub fn new(programs: &[Program], rates: Rates) -> Self {
        Self { rates, cost: ProgramCost::new(programs) }
    }

    /// Seconds for a prompt's arithmetic, if the device's rate of it is known.
    pub fn prefill(&self, tokens: usize) -> Option<f64> {
        let totals = self.cost.totals(Steps::one(Work::sequence(0, tokens, 1, self.cost.window())));
        Some(
            (self.rates.matmul_operations(&totals) + totals.attention_operations)
                / self.rates.operations_per_second?,
        )
    }

    /// Seconds for a step with a token of each of `sequences`, which then have `context` tokens.
    pub fn decode(&self, sequences: usize, context: usize) -> f64 {
        let each = Work::sequence(context.saturating_sub(1), 1, 1, self.cost.window());
        self.steps(Steps::one(each * sequences as u64)).total()
    }

    /// Matmuls and attention run one after the other, and each is bound by the slower of its two rates.
    pub fn steps(&self, steps: Steps) -> FloorParts {
        let (totals, mut arithmetic) = (self.cost.totals(steps), 0.0);
        // Seconds for each of the bytes, or none if the arithmetic takes longer.
        let mut per_byte = |bytes: f64, operations: f64| {
            let computing = self.rates.operations_per_second.map_or(0.0, |rate| operations / rate);
            if computing * self.rates.bytes_per_second <= bytes {
                return self.rates.bytes_per_second.recip();
            }
            arithmetic += computing;
            0.0
        };
        let weights =
            totals.weight_bytes * per_byte(totals.weight_bytes, self.rates.matmul_operations(&totals));
        let mixing = per_byte(totals.cache_bytes + totals.state_bytes, totals.attention_operations);
        FloorParts {
            weights,
            cache: totals.cache_bytes * mixing,
            state: totals.state_bytes * mixing,
            arithmetic,
        }
    }

    /// [`Self::prefill`], and [`Self::decode`] for one sequence, in terms of their lengths.
    pub fn formula(&self) -> FloorFormula {
        let reading = |bytes: f64| 1e3 * bytes / self.rates.bytes_per_second;
        let computing = |operations: f64| Some(1e3 * operations / self.rates.operations_per_second?);
        let token = |outputs| self.cost.totals(Steps::one(Work::sequence(0, 1, outputs, self.cost.window())));
        let [full, window] = self.cost.attention_slopes();
        let recurrent =
            token(0).attention_operations - full.attention_operations - window.attention_operations;
        FloorFormula {
            rates: self.rates,
            token_ms: reading(token(1).weight_bytes + token(1).state_bytes),
            token_ms_per_context_token: reading(full.cache_bytes),
            prompt_ms_per_token: computing(self.rates.matmul_operations(&token(0)) + recurrent),
            prompt_ms_per_token_squared: computing(full.attention_operations / 2.0),
            sliding_window: self.cost.window(),
            token_ms_per_window_token: reading(window.cache_bytes),
            prompt_ms_per_window_token_squared: computing(window.attention_operations / 2.0),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cost::Card;
    use crate::cost::program::tests::{hybrid, model};

    fn floors(windows: &[Option<usize>]) -> Floors {
        Floors::new(&[model(windows)], Rates::of_card(Card::installed("Tesla T4").unwrap()))
    }

    #[test]
    fn nothing_outside_a_window_counts() {
        let floors = floors(&[Some(1000); 2]);
        assert!(floors.decode(1, 999) < floors.decode(1, 1000));
        assert_eq!(floors.decode(1, 1000), floors.decode(1, 9000));
        let [a, b, c] = [2000, 3000, 4000].map(|tokens| floors.prefill(tokens).unwrap());
        assert!(((c - b) / (b - a) - 1.0).abs() < 1e-9);
    }

    #[test]
    fn the_formula_counts_state_and_active_experts_at_any_length() {
        let floors = Floors::new(&[hybrid()], floors(&[None]).rates);
        let terms = floors.formula();
        assert!((terms.token_ms / 1e3 / floors.decode(1, 6700) - 1.0).abs() < 1e-9);
        assert!(
            (6.7 * terms.prompt_ms_per_token.unwrap() / floors.prefill(6700).unwrap() - 1.0).abs() < 1e-9
        );
    }

    #[test]
    fn the_formula_gives_the_same_floors() {
        let (floors, tokens) = (floors(&[Some(1000), Some(1000), None]), 6700.0_f64);
        let terms = floors.formula();
        let prefill = terms.prompt_ms_per_token.unwrap() * tokens
            + terms.prompt_ms_per_token_squared.unwrap() * tokens.powi(2)
            + terms.prompt_ms_per_window_token_squared.unwrap()
                * (tokens.powi(2) - (tokens - 1000.0).powi(2));
        let decode = terms.token_ms
            + terms.token_ms_per_context_token * tokens
            + terms.token_ms_per_window_token * 1000.0;
        assert!((prefill / 1e3 / floors.prefill(6700).unwrap() - 1.0).abs() < 1e-3);
        assert!((decode / 1e3 / floors.decode(1, 6700) - 1.0).abs() < 1e-9);
    }
}
