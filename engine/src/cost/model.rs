//! The time of a step, learned from the steps that have run.

use std::time::Duration;

use everyarch_backend_api::Program;

use super::fit::{Fit, dot};
use super::{Cost, ProgramCost, Work};

/// A step is bound by reading weights up to some number of rows, and by arithmetic from there. The
/// price of a row may rise at each of these counts, and the fit finds where it does.
const KNEES: [f64; 4] = [4.0, 16.0, 64.0, 256.0];
const TERMS: usize = 6 + KNEES.len();
/// Steps of nothing but decodes are alike and many, so the fit follows only one in this many.
const DECODES_PER_FIT: u32 = 32;
/// What is left of a kind's weight after a fit without it, and the least that it keeps. So the
/// present load counts most, and an hour of decodes does not erase what prompts cost.
const FADE: f64 = 0.85;
const LEAST_WEIGHT: f64 = 0.01;
/// A step that took longer than this many times its kind's mean was probably held up from outside.
const OUTLIER: f64 = 2.0;

type Terms = [f64; TERMS];

/// A sum of terms in the counts of [`Work`], fitted to measured steps for the least relative error.
#[derive(Clone, Debug)]
pub struct CostModel {
    coefficients: Terms,
    kinds: Vec<Kind>,
    /// The most of each count that any measured step had.
    measured: Work,
    decodes: u32,
    /// The share that layers with a sliding window have of attention's reading, and of its arithmetic.
    window_shares: [f64; 2],
    /// As [`ProgramCost::unchosen_experts`].
    unchosen: f64,
    tile_ends: Vec<usize>,
}

/// The running mean of the steps whose counts are of the same orders of magnitude.
#[derive(Clone, Debug)]
struct Kind {
    key: [u32; 3],
    terms: Terms,
    seconds: f64,
    steps: u32,
    weight: f64,
}

impl CostModel {
    pub(crate) fn new(program: &Program) -> Self {
        let cost = ProgramCost::new(std::slice::from_ref(program));
        let [full, window] = cost.attention_slopes();
        let share = |window: f64, full: f64| if window > 0.0 { window / (window + full) } else { 0.0 };
        Self {
            coefficients: [0.0; TERMS],
            kinds: Vec::with_capacity(256),
            measured: Work::default(),
            decodes: 0,
            tile_ends: vec![],
            unchosen: cost.unchosen_experts(),
            window_shares: [
                share(window.cache_bytes, full.cache_bytes),
                share(window.attention_operations, full.attention_operations),
            ],
        }
    }

    /// The same on a device with these [tile ends](Cost::tile_ends).
    pub fn with_tile_ends(self, tile_ends: Vec<usize>) -> Self {
        Self { tile_ends, ..self }
    }

    /// The terms of a step that is `share` of `work`.
    fn terms(&self, work: &Work, share: f64) -> Terms {
        let [tokens, outputs, kv_reads, pairs] =
            [work.tokens, work.outputs, work.kv_reads, work.pairs].map(|count| count as f64 * share);
        let [a, b, c, d] = KNEES.map(|knee| (tokens - knee).max(0.0));
        // Each row reaches fewer new experts than the one before it.
        let experts = if self.unchosen > 0.0 { 1.0 - self.unchosen.powf(tokens) } else { 0.0 };
        [1.0, tokens, a, b, c, d, pairs, kv_reads, outputs, experts]
    }

    /// `work` with the `kv_reads` and `pairs` of the mean layer. Terms of their own for a window could not be
    /// fitted before some context had passed it.
    fn mean_layer(&self, work: &Work) -> Work {
        let mean = |full: u64, window: u64, share| full - (share * full.saturating_sub(window) as f64) as u64;
        let mut work = *work;
        work.kv_reads = mean(work.kv_reads, work.window_reads, self.window_shares[0]);
        work.pairs = mean(work.pairs, work.window_pairs, self.window_shares[1]);
        work
    }

    /// Fitted to these steps of `program` alone, which all count alike.
    pub fn fitted(program: &Program, steps: &[(Work, Duration)]) -> Self {
        let mut model = Self::new(program);
        let counts = steps.iter().map(|(work, _)| model.mean_layer(work));
        model.measured = counts.fold(model.measured, |most, work| most.zip(work, u64::max));
        // Errors relative to the measured times would favour the fast steps, so later passes use the fitted ones.
        for pass in 0..64 {
            let mut fit = Fit::new();
            for (work, took) in steps {
                let scale = if pass == 0 { took.as_secs_f64() } else { model.seconds(work) };
                fit.add(
                    &model.terms(&model.mean_layer(work), 1.0),
                    took.as_secs_f64(),
                    scale.max(1e-7).powi(-2),
                );
            }
            fit.improve(&mut model.coefficients);
        }
        model
    }

    pub(crate) fn observe(&mut self, work: &Work, took: Duration) {
        let work = &self.mean_layer(work);
        let (terms, seconds) = (self.terms(work, 1.0), took.as_secs_f64().max(1e-7));
        self.measured = self.measured.zip(*work, u64::max);
        let key =
            [work.tokens.ilog2(), (work.outputs + 1).ilog2() / 2, (work.pairs / work.tokens).max(1).ilog2()];
        let Some(kind) = self.kinds.iter_mut().find(|kind| kind.key == key) else {
            self.kinds.push(Kind { key, terms, seconds, steps: 1, weight: 1.0 });
            return self.refit();
        };
        let only_decodes = work.tokens == work.sequences;
        kind.steps = kind.steps.saturating_add(1);
        let rate = 1.0 / f64::from(kind.steps.min(if only_decodes { 16 } else { 3 }));
        kind.seconds += rate * (seconds.min(OUTLIER * kind.seconds) - kind.seconds);
        kind.terms.iter_mut().zip(terms).for_each(|(mean, term)| *mean += rate * (term - *mean));
        kind.weight = 1.0;
        self.decodes += 1;
        if !only_decodes || self.decodes >= DECODES_PER_FIT {
            self.refit();
        }
    }

    fn refit(&mut self) {
        let mut fit = Fit::new();
        for kind in &mut self.kinds {
            fit.add(&kind.terms, kind.seconds, kind.weight / kind.seconds.powi(2));
            kind.weight = (kind.weight * FADE).max(LEAST_WEIGHT);
        }
        fit.improve(&mut self.coefficients);
        self.decodes = 0;
    }
}

impl Cost for CostModel {
    fn seconds(&self, work: &Work) -> f64 {
        dot(&self.coefficients, &self.terms(&self.mean_layer(work), 1.0))
    }

    /// It does not extrapolate: a step larger than any measured so far is the sum of smaller ones.
    fn cautious_seconds(&self, work: &Work) -> f64 {
        let (work, Work { tokens, outputs, pairs, .. }) = (&self.mean_layer(work), self.measured);
        let counts = [(work.tokens, tokens), (work.outputs, outputs), (work.pairs, pairs)];
        let parts = counts.iter().map(|&(now, most)| now as f64 / most.max(1) as f64).fold(1.0, f64::max);
        parts * dot(&self.coefficients, &self.terms(work, 1.0 / parts))
    }

    fn tile_ends(&self) -> &[usize] {
        &self.tile_ends
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cost::program::tests::{hybrid, model as program};

    /// A card that takes 16 ms to read its weights, and is bound by arithmetic from 150 rows.
    fn card(work: &Work) -> f64 {
        (work.tokens as f64 * 1.07e-4).max(0.016) + work.pairs as f64 * 8e-9 + work.kv_reads as f64 * 7e-8
    }

    fn teach(model: &mut CostModel, work: Work, slowdown: f64) {
        model.observe(&work, Duration::from_secs_f64(card(&work) * slowdown));
    }

    fn warm() -> CostModel {
        let mut model = CostModel::new(&program(&[None]));
        for (context, tokens) in [(0, 1), (0, 32), (0, 128), (0, 512), (2048, 1), (2048, 16)] {
            teach(&mut model, Work::sequence(context, tokens, 1, None), 1.0);
        }
        model
    }

    fn read_a_prompt(model: &mut CostModel, slowdown: f64) {
        (0..20).for_each(|chunk| teach(model, Work::sequence(chunk * 600, 600, 1, None), slowdown));
    }

    #[track_caller]
    fn assert_near(model: &CostModel, work: Work, slowdown: f64) {
        let ratio = model.seconds(&work) / (card(&work) * slowdown);
        assert!((0.9..1.1).contains(&ratio), "{ratio} of the truth for {work:?}");
    }

    #[test]
    fn the_cost_of_a_long_context_is_learned() {
        let mut model = warm();
        read_a_prompt(&mut model, 1.0);
        assert_near(&model, Work::sequence(20_000, 400, 1, None), 1.0);
        assert_near(&model, Work::sequence(0, 800, 1, None), 1.0);
    }

    #[test]
    fn a_window_is_priced_rightly_before_any_context_has_passed_it() {
        const WINDOW: Option<usize> = Some(4096);
        for layers in [&[WINDOW][..], &[WINDOW, WINDOW, WINDOW, WINDOW, WINDOW, None]] {
            let truth = |context, tokens| {
                let layer = |&window: &Option<usize>| {
                    let mut work = Work::sequence(context, tokens, 1, window.or(Some(usize::MAX)));
                    (work.kv_reads, work.pairs) = (work.window_reads, work.window_pairs);
                    card(&work)
                };
                layers.iter().map(layer).sum::<f64>() / layers.len() as f64
            };
            let mut model = CostModel::new(&program(layers));
            let chunks = (0..30).map(|chunk| (chunk % 6 * 600, 600));
            for (context, tokens) in
                [(0, 1), (0, 128), (0, 512), (2048, 1), (2048, 16)].into_iter().chain(chunks)
            {
                model.observe(
                    &Work::sequence(context, tokens, 1, WINDOW),
                    Duration::from_secs_f64(truth(context, tokens)),
                );
            }
            let work = Work::sequence(100_000, 600, 1, WINDOW);
            let ratio = model.seconds(&work) / truth(100_000, 600);
            assert!((0.9..1.1).contains(&ratio), "{ratio} of the truth for {layers:?}");
        }
    }

    #[test]
    fn the_falling_price_of_a_row_among_experts_is_learned() {
        let truth =
            |tokens: usize| 0.002 + 0.03 * (1.0 - 0.875f64.powi(tokens as i32)) + 2e-5 * tokens as f64;
        let work = |tokens| Work::sequence(0, tokens, 1, None);
        let steps = [1, 4, 32, 128, 512].map(|tokens| (work(tokens), Duration::from_secs_f64(truth(tokens))));
        let model = CostModel::fitted(&hybrid(), &steps);
        for tokens in [2, 10, 70, 300] {
            let ratio = model.seconds(&work(tokens)) / truth(tokens);
            assert!((0.9..1.1).contains(&ratio), "{ratio} of the truth for {tokens} tokens");
        }
    }

    #[test]
    fn steps_larger_than_any_measured_are_not_underpriced() {
        for (context, tokens) in [(0, 4096), (30_000, 512), (100_000, 64)] {
            let work = Work::sequence(context, tokens, 1, None);
            assert!(warm().cautious_seconds(&work) >= card(&work), "{work:?}");
        }
    }

    #[test]
    fn a_long_run_of_decodes_does_not_erase_the_price_of_prompts() {
        let mut model = warm();
        read_a_prompt(&mut model, 1.0);
        (0..50_000).for_each(|step| teach(&mut model, Work::sequence(step % 4000, 1, 1, None), 1.0));
        assert_near(&model, Work::sequence(6000, 600, 1, None), 1.0);
    }

    #[test]
    fn a_device_that_slows_down_is_followed() {
        let mut model = warm();
        read_a_prompt(&mut model, 1.0);
        read_a_prompt(&mut model, 1.5);
        assert_near(&model, Work::sequence(12_000, 600, 1, None), 1.5);
    }
}
