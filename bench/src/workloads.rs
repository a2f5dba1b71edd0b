//! The workloads that `plan` and `bench` know by name, and the requests that a load stands for.

use std::sync::LazyLock;

use rand::rngs::Xoshiro256PlusPlus;
use rand::seq::SliceRandom;
use rand::{RngExt, SeedableRng};
use rand_distr::Gamma;
use serde::Deserialize;
use statrs::distribution::{Beta, ContinuousCDF};

/// A model on a rig, under a load.
#[derive(Clone, Debug, Deserialize)]
#[non_exhaustive]
pub struct Workload {
    /// What `--workload` takes.
    pub name: String,
    /// The model's name on the hub.
    pub model: String,
    /// What `--gpu` takes.
    pub card: String,
    /// How many cards the model is split over.
    pub ranks: usize,
    /// The model's shape, format and quantisation, as a `config.json`.
    pub config: serde_json::Value,
    /// The requests.
    pub load: Load,
}

impl Workload {
    /// Every preset.
    pub fn all() -> &'static [Self] {
        static ALL: LazyLock<Vec<Workload>> = LazyLock::new(|| {
            serde_json::from_str(include_str!("workloads.json")).expect("a test reads workloads.json")
        });
        &ALL
    }

    /// The preset of this name, in any letter case. It suits clap's `value_parser`.
    pub fn named(name: &str) -> Result<&'static Self, String> {
        Self::all().iter().find(|workload| workload.name.eq_ignore_ascii_case(name)).ok_or_else(|| {
            let names: Vec<_> = Self::all().iter().map(|workload| workload.name.as_str()).collect();
            format!("the workloads are {}", names.join(", "))
        })
    }
}

/// How many tokens the prompts, or the outputs, have.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq)]
pub struct Lengths {
    min: usize,
    max: usize,
    /// A beta distribution over the range, which is otherwise uniform.
    shape: Option<Shape>,
}

#[derive(Clone, Copy, Debug, Deserialize, PartialEq)]
struct Shape {
    mean: f64,
    deviation: f64,
}

impl Lengths {
    /// Always `tokens`.
    pub fn fixed(tokens: usize) -> Self {
        Self::around(tokens, 0.0)
    }

    /// Uniform within `ratio` of `tokens` on both sides, as vLLM's `--random-range-ratio` is, and at least 1.
    pub fn around(tokens: usize, ratio: f64) -> Self {
        let bound = |side: f64| tokens as f64 * (1.0 + side * ratio.abs());
        let [min, max] = [bound(-1.0).floor(), bound(1.0).ceil()].map(|bound| (bound as usize).max(1));
        Self { min, max, shape: None }
    }

    /// The mean.
    pub fn mean(&self) -> f64 {
        self.shape.map_or((self.min + self.max) as f64 / 2.0, |shape| shape.mean)
    }

    /// The longest.
    pub fn max(&self) -> usize {
        self.max
    }

    /// Evenly spaced quantiles in random order, so that even a short run has the right mean.
    fn draw(&self, count: usize, random: &mut Xoshiro256PlusPlus) -> Vec<usize> {
        let width = (self.max - self.min) as f64;
        let beta = self.shape.map(|Shape { mean, deviation }| {
            let centre = (mean - self.min as f64) / width;
            let weight = centre * (1.0 - centre) / (deviation / width).powi(2) - 1.0;
            Beta::new(centre * weight, (1.0 - centre) * weight).expect("a test draws from each preset")
        });
        let length = |index: usize| {
            let share = (index as f64 + 0.5) / count as f64;
            let above = beta.map_or(share * (width + 1.0), |beta| (beta.inverse_cdf(share) * width).round());
            self.min + above as usize
        };
        let mut lengths: Vec<_> = (0..count).map(length).collect();
        lengths.shuffle(random);
        lengths
    }
}

/// How many requests there are, how long, and when they come.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq)]
#[non_exhaustive]
pub struct Load {
    /// Tokens in each prompt.
    pub input: Lengths,
    /// Tokens that each request generates.
    pub output: Lengths,
    /// How many requests.
    pub num_prompts: usize,
    /// Requests a second, above 0. With `None` all are due at once.
    pub request_rate: Option<f64>,
    /// The gamma shape of the gaps between arrivals, above 0. `None` is 1, a Poisson process.
    pub burstiness: Option<f64>,
    /// A request that is due waits in the client until fewer than this many are open. Its clock starts then.
    pub max_concurrency: Option<usize>,
}

/// One request of a [`Load`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Arrival {
    /// When it is due, in seconds after the start.
    pub at: f64,
    /// Tokens in its prompt.
    pub input_len: usize,
    /// Tokens that it generates.
    pub output_len: usize,
}

impl Load {
    /// All requests at once.
    pub fn new(input: Lengths, output: Lengths, num_prompts: usize) -> Self {
        Self { input, output, num_prompts, request_rate: None, burstiness: None, max_concurrency: None }
    }

    /// The requests, in the order that they are due. A seed gives the same ones on every machine.
    pub fn arrivals(&self, seed: u64) -> Vec<Arrival> {
        let mut random = Xoshiro256PlusPlus::seed_from_u64(seed);
        let inputs = self.input.draw(self.num_prompts, &mut random);
        let outputs = self.output.draw(self.num_prompts, &mut random);
        let arrival = |((at, input_len), output_len)| Arrival { at, input_len, output_len };
        self.times(&mut random).into_iter().zip(inputs).zip(outputs).map(arrival).collect()
    }

    /// As in vLLM, the gaps are scaled so that the last request is due at exactly `num_prompts / rate`.
    fn times(&self, random: &mut Xoshiro256PlusPlus) -> Vec<f64> {
        let span = self.request_rate.map_or(0.0, |rate| self.num_prompts as f64 / rate);
        let shape = self.burstiness.unwrap_or(1.0);
        // An infinite shape is the limit in which all gaps are equal.
        let gamma = Gamma::new(shape, 1.0 / shape).ok().filter(|_| shape.is_finite());
        let mut reached = 0.0;
        let mut next = || {
            reached += gamma.map_or(1.0, |gamma| random.sample(gamma)).max(f64::MIN_POSITIVE);
            reached
        };
        let times: Vec<_> = (0..self.num_prompts).map(|_| next()).collect();
        times.iter().map(|time| time / reached * span).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn mean(values: impl ExactSizeIterator<Item = f64>) -> f64 {
        let count = values.len() as f64;
        values.sum::<f64>() / count
    }

    #[test]
    fn presets_have_the_lengths_that_their_users_reported() {
        let reported = [
            ("l20", 1024, 50),
            ("a100-pair", 6735, 10),
            ("mi210", 512, 32),
            ("a100", 249, 237),
            ("2080TI", 247, 152),
            ("2080ti-27b", 4096, 128),
            ("2080ti-moe", 4096, 128),
        ];
        for (name, input, output) in reported {
            let arrivals = Workload::named(name).unwrap().load.arrivals(0);
            let means = [
                mean(arrivals.iter().map(|arrival| arrival.input_len as f64)) / f64::from(input),
                mean(arrivals.iter().map(|arrival| arrival.output_len as f64)) / f64::from(output),
            ];
            assert!(means.iter().all(|ratio| (ratio - 1.0).abs() < 0.005), "{name}: {means:?}");
        }
        assert!(Workload::named("l40").unwrap_err().contains("l20, a100-pair, mi210, a100, 2080ti"));
    }

    #[test]
    fn conversations_hold_the_context_that_the_ceilings_assume() {
        for (name, context) in [("a100", 450.0), ("2080ti", 400.0)] {
            let arrivals = Workload::named(name).unwrap().load.arrivals(0);
            let held = |a: &Arrival| a.output_len as f64 * (a.input_len as f64 + a.output_len as f64 / 2.0);
            let live = mean(arrivals.iter().map(held)) / mean(arrivals.iter().map(|a| a.output_len as f64));
            assert!((live / context - 1.0).abs() < 0.03, "{name}: {live}");
        }
    }

    #[test]
    fn gaps_have_the_rate_and_the_burstiness() {
        let mut load = Load::new(Lengths::fixed(1), Lengths::fixed(1), 20_000);
        assert!(load.arrivals(0).iter().all(|arrival| arrival.at == 0.0));
        load.request_rate = Some(4.0);
        // A gamma distribution's variance is its squared mean over its shape.
        for (burstiness, variance) in [(None, 1.0), (Some(0.25), 4.0), (Some(f64::INFINITY), 0.0)] {
            load.burstiness = burstiness;
            let arrivals = load.arrivals(7);
            let measured =
                mean(arrivals.windows(2).map(|pair| (4.0 * (pair[1].at - pair[0].at) - 1.0).powi(2)));
            assert!((measured - variance).abs() <= 0.1 * variance + 1e-9, "{burstiness:?}: {measured}");
            assert_eq!(arrivals[19_999].at, 5000.0);
        }
    }

    #[test]
    fn a_range_covers_both_of_its_ends_and_a_seed_repeats() {
        let load = Load::new(Lengths::around(10, 0.2), Lengths::around(1, 0.9), 50);
        let mut inputs: Vec<_> = load.arrivals(1).iter().map(|arrival| arrival.input_len).collect();
        inputs.sort();
        assert_eq!(inputs, [8, 9, 10, 11, 12].map(|length| [length; 10]).concat());
        assert!(load.arrivals(1).iter().all(|arrival| (1..=2).contains(&arrival.output_len)));
        assert!(load.arrivals(1) == load.arrivals(1) && load.arrivals(1) != load.arrivals(2));
    }
}
