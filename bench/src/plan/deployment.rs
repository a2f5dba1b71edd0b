//! One way to serve the model: a device, a split and the formats.

use everyarch_backend_api::{
    BLOCK_TOKENS, Backend, Cache, CacheKind, Error, ErrorKind, Limits, Program, Result, Work,
};
use everyarch_engine::cost::{Floors, Link, Rates, Steps};
use everyarch_engine::{Cost, EngineOptions, KvPool, Sizing};
use serde::Serialize;

use super::Scenario;
use super::prediction::Prediction;
use super::roofline::Roofline;
use crate::workloads::Arrival;

/// The steps of a full server are taken to vary evenly about their mean, by up to this share. One size alone
/// could lie at the best or the worst place in a tile.
const SPREAD: f64 = 0.3;
const SIZES: [f64; 7] = [-1.0, -0.67, -0.33, 0.0, 0.33, 0.67, 1.0];

pub(super) struct Deployment<'a> {
    pub(super) scenario: &'a Scenario<'a>,
    pub(super) arrivals: &'a [Arrival],
    pub(super) options: &'a EngineOptions,
    pub(super) sizing: Sizing,
    pub(super) floors: Floors,
    pub(super) link: Option<Link>,
    pub(super) roofline: Option<Roofline>,
}

/// The speeds by which deployments are compared.
#[derive(Clone, Copy, Debug, Serialize)]
pub(super) struct Speeds {
    pub(super) ttft_ms: f64,
    pub(super) tpot_ms: f64,
    pub(super) output_throughput: f64,
}

impl<'a> Deployment<'a> {
    pub(super) fn new(
        scenario: &'a Scenario<'a>,
        arrivals: &'a [Arrival],
        backend: &dyn Backend,
        options: &'a EngineOptions,
        rates: impl FnOnce(&Program) -> Result<Rates>,
        link: Option<Link>,
    ) -> Result<Self> {
        let sizing = Sizing::new(backend, scenario.checkpoint, options)?;
        let floors = Floors::new(&sizing.programs, rates(&sizing.programs[0])?);
        let plan = |limits| backend.launch_plan(&sizing.programs[0], limits, sizing.settings);
        let plan = sizing.limits.as_ref().map_or(Ok(None), plan)?;
        let roofline = Roofline::new(&floors, plan, link.clone(), scenario.efficiencies);
        Ok(Self { scenario, arrivals, options, sizing, floors, link, roofline })
    }

    /// The engine's limits, or why it could not serve the longest request.
    pub(super) fn limits(&self) -> Result<Limits> {
        let (limits, longest) = (self.sizing.limits.clone()?, self.scenario.longest());
        if longest > limits.context {
            let message =
                format!("a request has {longest} tokens, but the KV cache has room for {}", limits.context);
            return Err(Error::new(ErrorKind::OutOfMemory, message));
        }
        Ok(limits)
    }

    /// Empty if the model does not fit.
    pub(super) fn kv_pool(&self) -> KvPool {
        KvPool::new(
            self.sizing.programs[0].caches(),
            self.sizing.limits.as_ref().map_or(0, |limits| limits.blocks),
        )
    }

    /// The mean prompt and reply.
    pub(super) fn lengths(&self) -> (usize, usize) {
        (self.scenario.load.input.mean() as usize, self.scenario.load.output.mean() as usize)
    }

    /// How many requests of the mean size can all reach their ends together.
    pub(super) fn concurrent_requests(&self) -> usize {
        let (input, output) = self.lengths();
        self.limits().map_or(0, |limits| self.kv_pool().requests(input + output).min(limits.sequences))
    }

    /// The steps of a request's prefill by itself.
    pub(super) fn prefill(&self) -> impl Iterator<Item = Work> {
        let ((input, _), window) = (self.lengths(), self.floors.cost.window());
        let most = self.sizing.limits.as_ref().map_or(input, |limits| limits.tokens);
        (0..input).step_by(most).map(move |done| {
            Work::sequence(done, most.min(input - done), usize::from(done + most >= input), window)
        })
    }

    /// Its mean decode step.
    pub(super) fn decode(&self) -> Work {
        let (input, output) = self.lengths();
        Work::sequence(input + output / 2 - 1, 1, 1, self.floors.cost.window())
    }

    /// All the requests, in as few steps as the KV cache allows. Each output is a token of some reply.
    pub(super) fn saturated(&self) -> Option<Steps> {
        let (limits, window) = (self.limits().ok()?, self.floors.cost.window());
        let (mut prefills, mut decodes) = (Work::default(), Work::default());
        for &Arrival { input_len, output_len, .. } in self.arrivals {
            prefills += Work::sequence(0, input_len, 0, window);
            decodes += Work::decodes(input_len, output_len, window);
        }
        // A running request holds the tokens that its step reads.
        let held = |cache: &Cache| {
            let entries = match cache.kind {
                CacheKind::Full => decodes.kv_reads as f64 / BLOCK_TOKENS as f64,
                // A window seldom starts with a block.
                CacheKind::Window(_) => {
                    decodes.window_reads as f64 / BLOCK_TOKENS as f64 + decodes.tokens as f64
                }
                CacheKind::State => decodes.tokens as f64,
            };
            cache.parts as f64 * entries
        };
        let work = prefills + decodes;
        let count = (self.sizing.programs[0].caches().iter().map(held).sum::<f64>() / limits.blocks as f64)
            .max(decodes.sequences as f64 / limits.sequences as f64)
            .max(work.tokens as f64 / limits.tokens as f64);
        Some(Steps { work, count })
    }

    /// At the assumed efficiencies.
    pub(super) fn speeds(&self) -> Option<Speeds> {
        self.speeds_by(self.roofline.as_ref()?)
    }

    /// For a request alone, and for the server with a full KV cache.
    pub(super) fn speeds_by(&self, cost: &dyn Cost) -> Option<Speeds> {
        let (full, limits) = (self.saturated()?, self.limits().ok()?);
        let room = |most: usize, sum: u64| (most as f64 * full.count / sum as f64 - 1.0).max(0.0);
        let spread = SPREAD
            .min(room(limits.tokens, full.work.tokens))
            .min(room(limits.sequences, full.work.sequences));
        let seconds = SIZES
            .map(|size| cost.seconds(&Steps { count: full.count / (1.0 + size * spread), ..full }.mean()));
        let mean = seconds.iter().sum::<f64>() / seconds.len() as f64;
        Some(Speeds {
            ttft_ms: 1e3 * self.prefill().map(|work| cost.seconds(&work)).sum::<f64>(),
            tpot_ms: 1e3 * cost.seconds(&self.decode()),
            output_throughput: full.work.outputs as f64 / (full.count * mean),
        })
    }

    /// The load at the assumed efficiencies, if there is one to predict and it fits.
    pub(super) fn prediction(&self) -> Result<Option<Prediction>> {
        let roofline = self.roofline.as_ref().filter(|_| self.scenario.predicts && self.limits().is_ok());
        roofline.map(|roofline| self.prediction_by(roofline)).transpose()
    }

    /// The load, if each step takes as long as `cost` says.
    pub(super) fn prediction_by(&self, cost: &dyn Cost) -> Result<Prediction> {
        let (load, program) = (&self.scenario.load, &self.sizing.programs[0]);
        Prediction::new(load, self.arrivals, program, self.limits()?, self.options, cost)
    }
}
