//! Times steps of many sizes on a device that is here, and fits the engine's cost model to them.

use std::time::{Duration, Instant};

use everyarch_backend_api::{Backend, Result};
use everyarch_engine::{Cost, CostModel, Engine};

use super::Scenario;
use crate::batch::{Batcher, RequestShape};

/// No batch starts after this long, or after this many rounds.
const BUDGET: Duration = Duration::from_secs(5);
const ROUNDS: usize = 16;
/// The most requests in a batch, and the most prompt tokens.
const MOST_REQUESTS: usize = 32;
const MOST_TOKENS: usize = 2048;
const LEAST_OUTPUT: usize = 24;

pub(super) fn measure(scenario: &Scenario<'_>, backend: Box<dyn Backend>) -> Result<CostModel> {
    let (load, device) = (scenario.load, &backend.info().name);
    tracing::info!("calibrating: running the model on {device} with random weights, for some seconds");
    let engine = Engine::start(backend, scenario.checkpoint, scenario.options)?;
    let shape = |input: usize, output: usize| {
        let input = input.clamp(1, MOST_TOKENS);
        RequestShape { input, output: output.min(engine.info().max_model_len - input), copies: 1 }
    };
    // One request shows the price of a context. In the crowd, prompts share steps with decodes, and then
    // the batch shrinks by one request at a time.
    let alone = vec![shape(load.input.max(), LEAST_OUTPUT)];
    let count = load.max_concurrency.unwrap_or(usize::MAX).min(load.num_prompts).min(MOST_REQUESTS);
    let input = (load.input.mean() as usize).min(MOST_TOKENS / count);
    let crowd = (0..count).map(|index| shape(input, LEAST_OUTPUT + index)).collect();

    let mut batcher = Batcher::new(&engine)?;
    batcher.run(&[shape(input, 2)])?;
    let (started, tracing) = (Instant::now(), engine.trace(usize::MAX));
    for batch in [alone, crowd].iter().cycle().take(2 * ROUNDS).take_while(|_| started.elapsed() < BUDGET) {
        batcher.run(batch)?;
    }
    let steps: Vec<_> = tracing.finish().steps.iter().map(|step| (step.work, step.duration)).collect();
    Ok(CostModel::fitted(&engine.programs()[0], &steps).with_tile_ends(engine.cost()?.tile_ends().into()))
}
