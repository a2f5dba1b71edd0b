//! What an engine would decide at start-up, without starting one.

use everyarch_backend_api::{Backend, Error, ErrorKind, Footprint, Limits, Program, Result, Settings};

use super::EngineOptions;
use super::memory::Planner;
use crate::Checkpoint;

/// A model's place on a device, as far as its config tells. No weights are fetched and no memory is taken.
#[derive(Debug)]
#[non_exhaustive]
pub struct Sizing {
    /// By rank.
    pub programs: Vec<Program>,
    /// As in [`EngineInfo`](super::EngineInfo).
    pub quantization: Option<String>,
    /// Those that the programs would be loaded with.
    pub settings: Settings,
    /// What the fullest rank takes: within the limits, or else with the least step.
    pub footprint: Footprint,
    /// The largest step and the pool, or the error with which the engine would run out of memory.
    pub limits: std::result::Result<Limits, Error>,
    /// In words, why the pool makes the context shorter than the model's, if it does.
    pub shortfall: Option<String>,
}

impl Sizing {
    /// Fails where [`Engine::start`](super::Engine::start) would for any reason but memory.
    pub fn new(backend: &dyn Backend, checkpoint: &Checkpoint, options: &EngineOptions) -> Result<Self> {
        let planner = Planner::new(backend, checkpoint, options)?;
        let shards = checkpoint.expected_shards(planner.placement)?;
        let (footprint, limits, shortfall) = match planner.plan(&shards) {
            Ok(plan) => (plan.footprint, Ok(plan.limits), plan.shortfall),
            Err(error) if error.kind == ErrorKind::OutOfMemory => (planner.least(&shards)?, Err(error), None),
            Err(error) => return Err(error),
        };
        let quantization = checkpoint.describe(planner.placement, &shards[0].program);
        Ok(Self {
            programs: shards.into_iter().map(|shard| shard.program).collect(),
            quantization,
            settings: planner.settings,
            footprint,
            limits,
            shortfall,
        })
    }
}
