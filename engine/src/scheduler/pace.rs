//! How much prompt a step may take.

use std::time::Duration;

use everyarch_backend_api::Limits;

use crate::{Cost, Work};

/// The default target, unless a decode step takes more than half of it.
const USUAL_TARGET: f64 = 0.1;
/// Steps aim at this share of the target, which leaves room for the cost model's error.
const AIM: f64 = 0.9;
/// Where the decodes alone miss the target, prompts may still lengthen the step by this factor.
const LEAST_STRETCH: f64 = 1.1;
/// With no stream, a step may take this many rows, at which any device is near its full speed. It takes more
/// only within this time, since a request that arrives has to wait for it.
const FULL_SPEED_ROWS: u64 = 512;
const LONG_STEP: f64 = 0.5;
/// A chunk keeps a last tile that is this full, which wastes less than a smaller step would.
const NEARLY_FULL: f64 = 0.75;

/// What is left of one step.
pub(super) struct Budget<'a> {
    limits: &'a Limits,
    cost: &'a dyn Cost,
    pub(super) work: Work,
    /// The most tokens that it may have in all.
    tokens: usize,
    /// The time that the step must keep to, if a stream waits for it.
    seconds: Option<f64>,
}

impl<'a> Budget<'a> {
    pub(super) fn new(limits: &'a Limits, cost: &'a dyn Cost) -> Self {
        Self { limits, cost, work: Work::default(), tokens: limits.tokens, seconds: None }
    }

    /// Bounds the step's time, once it has its decodes.
    pub(super) fn pace(&mut self, target: Option<Duration>) {
        let decodes = self.cost.seconds(&self.work);
        let target = target.map_or(USUAL_TARGET.max(2.0 * decodes), |target| target.as_secs_f64());
        self.seconds = Some((AIM * target).max(LEAST_STRETCH * decodes));
    }

    /// The tokens that the step still has rows for.
    pub(super) fn rows(&self) -> usize {
        self.tokens - self.work.tokens as usize
    }

    /// The most tokens, up to `wanted`, whose `work` fits. `least` of them need not fit the time.
    pub(super) fn fit(&self, wanted: usize, least: usize, work: impl Fn(usize) -> Work) -> usize {
        let fits = |tokens: usize| {
            let total = self.work + work(tokens);
            let in_time = |seconds| tokens <= least || self.cost.cautious_seconds(&total) <= seconds;
            total.outputs as usize <= self.limits.outputs
                && self.seconds.map_or_else(|| total.tokens <= FULL_SPEED_ROWS || in_time(LONG_STEP), in_time)
        };
        let (mut fitting, mut most) = (0, wanted.min(self.rows()));
        let mut tried = most;
        while fitting < most {
            if fits(tried) {
                fitting = tried
            } else {
                most = tried - 1
            }
            tried = (fitting + most).div_ceil(2);
        }
        fitting
    }

    /// For a prompt that must go on in a later step anyway: how many of the `tokens` that fit it should take, so that
    /// the step ends where a tile does. It keeps over half. After a cut, no other prompt may start a new tile.
    pub(super) fn cut_at_tile(&mut self, tokens: usize) -> usize {
        let (ends, total) = (self.cost.tile_ends(), self.work.tokens as usize + tokens);
        let (passed, ahead) = ends.split_at(ends.partition_point(|&end| end <= total));
        let Some(&end) = passed.last() else { return tokens };
        let spill = total - end;
        let is_nearly_full =
            ahead.first().is_some_and(|next| spill as f64 >= NEARLY_FULL * (next - end) as f64);
        if is_nearly_full || 2 * spill >= tokens {
            return tokens;
        }
        self.tokens = end;
        tokens - spill
    }
}
