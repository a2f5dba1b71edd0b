//! The least time that a model's work can take on a device. Communication is not counted.
//!
//! A token costs the bytes of the layers, the output head and the context's KV, over the bandwidth. A prompt
//! of n tokens costs `2 x layer weights x n + 2 x layers x heads x head size x n^2` operations, over the
//! matrix rate.

use everyarch_backend_api::{Op, Program};
use serde::Serialize;

use crate::amount::Amount;
use crate::rates::Rates;

#[derive(Clone, Copy, Debug, Default)]
struct Matrices {
    bytes: f64,
    weights: f64,
}

/// The layers that have one window.
#[derive(Clone, Copy, Debug, Default)]
struct Cache {
    bytes_per_token: f64,
    /// For one query and one key.
    operations_per_pair: f64,
    window: f64,
}

/// Bytes read and operations done, by one rank. The two can overlap.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Demand {
    pub(crate) bytes: f64,
    pub(crate) operations: f64,
}

/// A floor in seconds, divided by what sets it.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Bound {
    pub(crate) weights: f64,
    pub(crate) cache: f64,
    pub(crate) arithmetic: f64,
}

impl std::ops::AddAssign for Bound {
    fn add_assign(&mut self, other: Self) {
        self.weights += other.weights;
        self.cache += other.cache;
        self.arithmetic += other.arithmetic;
    }
}

impl Bound {
    pub(crate) fn total(self) -> f64 {
        self.weights + self.cache + self.arithmetic
    }
}

/// A model's floors on a device.
#[derive(Clone, Debug)]
pub(crate) struct Floors {
    pub(crate) rates: Rates,
    layers: Matrices,
    head: Matrices,
    caches: Vec<Cache>,
}

/// The floors as a formula, for a client to apply to its own lengths. Layers with a window are left out
/// of the terms that grow with the context.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Coefficients {
    #[serde(flatten)]
    rates: Rates,
    token_ms: f64,
    token_ms_per_context_token: f64,
    prompt_ms_per_token: Option<f64>,
    prompt_ms_per_token_squared: Option<f64>,
}

impl Floors {
    /// For a model with one program on each rank, and the rates of each. The ranks share the work equally.
    pub(crate) fn new(programs: &[Program], rates: Rates) -> Self {
        let share = |count: usize| count as f64 / programs.len() as f64;
        let (mut layers, mut head) = (Matrices::default(), Matrices::default());
        let mut caches = vec![Cache::default(); programs.first().map_or(0, |first| first.kv_groups().len())];
        for program in programs {
            let last_first = program.ops().iter().rev().filter_map(|op| match *op {
                Op::Linear(linear) => Some(program.weight(linear.weight)),
                _ => None,
            });
            for (place, weight) in last_first.enumerate() {
                let matrices = if place == 0 { &mut head } else { &mut layers };
                matrices.bytes += share(weight.stored_bytes(program.dtype()));
                matrices.weights += share(weight.rows * weight.columns);
            }
            for (cache, group) in caches.iter_mut().zip(program.kv_groups()) {
                cache.bytes_per_token += share(group.layers * group.token_bytes(program.dtype()));
                cache.operations_per_pair += share(4 * group.layers * group.heads * group.key_size);
                cache.window = group.window.map_or(f64::INFINITY, |window| window as f64);
            }
        }
        Self { rates, layers, head, caches }
    }

    /// Seconds for a prompt, if the matrix rate is known.
    pub(crate) fn prompt(&self, tokens: f64) -> Option<f64> {
        let pairs = |cache: &Cache| (tokens.powi(2) - (tokens - cache.window).max(0.0).powi(2)) / 2.0;
        let attention: f64 = self.caches.iter().map(|cache| cache.operations_per_pair * pairs(cache)).sum();
        Some((2.0 * self.layers.weights * tokens + attention) / self.rates.operations_per_second?)
    }

    /// Seconds for one token of one request.
    pub(crate) fn token(&self, context: f64) -> f64 {
        let step = Amount::decode(1.0, context);
        (self.products(step).bytes + self.attention(step).bytes) / self.rates.bytes_per_second
    }

    /// A step with no outputs does not read the head.
    pub(crate) fn products(&self, Amount { steps, tokens, outputs, .. }: Amount) -> Demand {
        Demand {
            bytes: steps * self.layers.bytes + steps.min(outputs) * self.head.bytes,
            operations: 2.0 * (tokens * self.layers.weights + outputs * self.head.weights),
        }
    }

    pub(crate) fn attention(&self, Amount { sequences, tokens, keys, pairs, .. }: Amount) -> Demand {
        let mut demand = Demand::default();
        for cache in &self.caches {
            // An endless window times no tokens is NaN, which `min` passes over.
            demand.bytes += cache.bytes_per_token * keys.min(sequences * (cache.window - 1.0) + tokens);
            demand.operations += cache.operations_per_pair * pairs.min(tokens * cache.window);
        }
        demand
    }

    /// The products and attention run one after the other, and each is bound by the slower of its two rates.
    pub(crate) fn steps(&self, amount: Amount) -> Bound {
        let mut bound = Bound::default();
        for (demand, memory) in
            [(self.products(amount), &mut bound.weights), (self.attention(amount), &mut bound.cache)]
        {
            let reading = demand.bytes / self.rates.bytes_per_second;
            match self.rates.operations_per_second.map(|rate| demand.operations / rate) {
                Some(computing) if computing > reading => bound.arithmetic += computing,
                _ => *memory = reading,
            }
        }
        bound
    }

    pub(crate) fn coefficients(&self) -> Coefficients {
        let unbounded = || self.caches.iter().filter(|cache| cache.window.is_infinite());
        let reading = |bytes: f64| 1e3 * bytes / self.rates.bytes_per_second;
        let computing = |operations: f64| Some(1e3 * operations / self.rates.operations_per_second?);
        Coefficients {
            rates: self.rates,
            token_ms: reading(self.layers.bytes + self.head.bytes),
            token_ms_per_context_token: reading(unbounded().map(|cache| cache.bytes_per_token).sum()),
            prompt_ms_per_token: computing(2.0 * self.layers.weights),
            prompt_ms_per_token_squared: computing(
                unbounded().map(|cache| cache.operations_per_pair / 2.0).sum(),
            ),
        }
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use everyarch_engine::{Checkpoint, CheckpointOptions, DType, EngineOptions};
    use serde_json::json;

    use super::*;
    use crate::datasheet::Card;
    use crate::workloads::Workload;

    fn floors(config: &serde_json::Value, card: &str, ranks: usize) -> Floors {
        let checkpoint = Checkpoint::from_config("model", config, &CheckpointOptions::default()).unwrap();
        let programs = checkpoint.programs(DType::F16, ranks, &EngineOptions::default()).unwrap();
        Floors::new(&programs, Rates::of_card(&Card::named(card, None).unwrap()))
    }

    pub(crate) fn of_preset(name: &str) -> Floors {
        let workload = Workload::named(name).unwrap();
        floors(&workload.config, &workload.card, workload.ranks)
    }

    #[test]
    fn floors_are_those_worked_out_for_the_rigs() {
        let ms = |seconds: f64, digits: usize| format!("{:.digits$}", seconds * 1e3);
        let [l20, pair, mi210] = ["l20", "a100-pair", "mi210"].map(of_preset);
        assert_eq!([ms(l20.prompt(1024.0).unwrap(), 0), ms(l20.token(1049.0), 1)], ["151", "21.0"]);
        assert_eq!([ms(pair.prompt(6700.0).unwrap(), 0), ms(pair.token(6705.0), 1)], ["746", "16.1"]);
        assert_eq!(ms(mi210.prompt(512.0).unwrap() + 31.0 * mi210.token(528.0), 0), "292");
    }

    #[test]
    fn ceilings_are_those_worked_out_for_the_rigs() {
        let rigs = [
            ("a100", 59_000.0, 450.0, 249.0 / 237.0, 29.0),
            ("2080ti", 26_000.0, 400.0, 247.0 / 152.0, 11.0),
        ];
        for (name, pool, context, prompt_share, hundreds) in rigs {
            let running = pool / context;
            let step = Amount::decode(running, context).with_prompts(running * prompt_share, 250.0);
            assert_eq!((running / of_preset(name).steps(step).total() / 100.0).round(), hundreds, "{name}");
        }
    }

    #[test]
    fn the_formula_gives_the_same_floors() {
        let (floors, tokens) = (of_preset("a100-pair"), 6700.0);
        let terms = floors.coefficients();
        let prompt = tokens
            * (terms.prompt_ms_per_token.unwrap() + tokens * terms.prompt_ms_per_token_squared.unwrap());
        assert_eq!(prompt.round(), 746.0);
        assert_eq!(((terms.token_ms + tokens * terms.token_ms_per_context_token) * 10.0).round(), 161.0);
    }

    #[test]
    fn nothing_outside_a_window_counts() {
        let config = json!({
            "model_type": "mistral", "vocab_size": 100, "hidden_size": 128, "intermediate_size": 128,
            "num_hidden_layers": 2, "num_attention_heads": 2, "sliding_window": 1000,
        });
        let floors = floors(&config, "t4", 1);
        assert!(floors.token(999.0) < floors.token(1000.0));
        assert_eq!(floors.token(1000.0), floors.token(9000.0));
        let [a, b, c] = [2000.0, 3000.0, 4000.0].map(|tokens| floors.prompt(tokens).unwrap());
        assert!(((c - b) / (b - a) - 1.0).abs() < 1e-9);
    }
}
