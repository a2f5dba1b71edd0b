//! The scheduler with no device, for predictions on virtual time.

use everyarch_backend_api::{
    BLOCK_TOKENS, Cache, Limits, Program, STEPS_IN_FLIGHT, Sampled, Step, StepResult, TokenId,
};

use super::{Event, RequestId, Scheduler};
use crate::request::Rules;
use crate::{Cost, EngineOptions, Request, RequestError, Stats, Work};

/// The server's own scheduler, over a device that answers at once. The caller keeps the time: the
/// engine plans a step, and commits the one before it while that is queued.
#[derive(Debug)]
pub struct Simulation {
    scheduler: Scheduler,
    rules: Rules,
    step: Step,
    /// Those of the steps in flight, oldest first.
    results: [StepResult; STEPS_IN_FLIGHT],
    events: Vec<Event>,
    requests: usize,
}

impl Simulation {
    /// As if every layer kept every token, so the context is no longer than the pool. Of `options`, the pace and
    /// the prefix cache apply.
    ///
    /// # Panics
    /// If a step has fewer tokens or outputs than sequences.
    pub fn new(limits: Limits, options: &EngineOptions) -> Self {
        // `Sizing` gives a model with a window a context that its pool could not hold whole.
        let limits =
            Limits { context: limits.context.min(limits.blocks.saturating_mul(BLOCK_TOKENS)), ..limits };
        Self::over(Scheduler::new(limits, &[Cache::FULL], options.itl_target, limits.blocks), options)
    }

    /// The same for any model, with its sliding windows. It also panics if the pool is too small for the context.
    pub fn for_program(program: &Program, limits: Limits, options: &EngineOptions) -> Self {
        Self::over(Scheduler::for_program(program, limits, options.itl_target, limits.blocks), options)
    }

    fn over(scheduler: Scheduler, options: &EngineOptions) -> Self {
        let limits = scheduler.limits;
        Self {
            scheduler,
            rules: Rules {
                vocabulary: TokenId::MAX as usize,
                context: limits.context,
                end_tokens: Vec::new(),
                prefix_cache: options.prefix_cache,
            },
            step: Step::default(),
            results: std::array::from_fn(|_| StepResult {
                samples: vec![Sampled { token: Some(0), ..Sampled::default() }; limits.outputs],
                ..StepResult::default()
            }),
            events: Vec::new(),
            requests: 0,
        }
    }

    /// Queues a request that shares no prefix and runs to `output_len`. Requests are numbered from 0.
    pub fn add(&mut self, input_len: usize, output_len: usize) -> Result<usize, RequestError> {
        let number = self.requests;
        let mut request = Request::new(vec![number as TokenId; input_len.min(self.rules.context + 1)]);
        request.max_tokens = Some(output_len.max(1));
        self.scheduler.add(RequestId(number as u64), self.rules.check(request, 0)?, &mut self.events);
        self.requests += 1;
        Ok(number)
    }

    /// Plans a step, unless two are in flight or there is nothing to do before the next commit.
    pub fn plan(&mut self, cost: &dyn Cost) -> Option<Work> {
        let before = self.scheduler.totals.work;
        self.scheduler.plan(&mut self.step, cost, &mut |_, _| true).then(|| {
            list_answers(&self.step, &mut self.results[self.scheduler.flights.len() - 1]);
            self.scheduler.totals.work - before
        })
    }

    /// Ends the oldest step in flight. It gives each request that got a token, and whether that was its last.
    pub fn commit(&mut self) -> impl Iterator<Item = (usize, bool)> {
        if !self.scheduler.flights.is_empty() {
            self.scheduler.commit(&self.results[0], &mut self.events);
            self.results.rotate_left(1);
        }
        let events = self.events.drain(..);
        events.map(|(id, update)| (id.0 as usize, update.is_ok_and(|update| update.finish.is_some())))
    }

    /// The load, and the counts so far. It has no times.
    pub fn stats(&self) -> Stats {
        self.scheduler.stats()
    }
}

/// Says which of `result`'s samples are each sequence's.
pub(super) fn list_answers(step: &Step, result: &mut StepResult) {
    result.answers.clear();
    result.answers.extend(step.sequences.iter().scan(0, |end, sequence| {
        let start = *end;
        *end += step.outputs[start..].iter().take_while(|output| output.row < sequence.rows.end).count();
        Some(start..*end)
    }));
}
