//! The one place that checks steps, masks and the order of calls, for every backend.

use std::ops::Range;
use std::time::Duration;

use crate::{
    BlockId, Buffers, Choice, Error, ErrorKind, Executor, Form, KernelUse, Limits, Masks, Program, Result,
    SlotId, Step, StepResult, Value,
};

/// How many steps may have been given to [`Runner::forward`] and not yet collected by [`Runner::wait`].
pub const STEPS_IN_FLIGHT: usize = 2;

/// What is remembered of a step until its results are collected.
#[derive(Default)]
struct InFlight {
    /// As in [`StepResult`].
    answers: Vec<Range<usize>>,
    /// For each output, its slot if it is a draw.
    draws: Vec<Option<SlotId>>,
    wants_hidden: bool,
}

/// A program on a device. Steps run in the order given, each as `forward`, `sample`, and later `wait`.
pub struct Runner {
    executor: Box<dyn Executor>,
    program: Program,
    limits: Limits,
    steps: [InFlight; STEPS_IN_FLIGHT],
    /// How many steps have been given to `forward`, to `sample` and to `wait`.
    forwarded: usize,
    sampled: usize,
    collected: usize,
    /// For each slot, whether logits are kept for it.
    holds_logits: Vec<bool>,
}

fn require(holds: bool, fault: &str) -> Result<()> {
    match holds {
        true => Ok(()),
        false => Err(Error::new(ErrorKind::Invalid, format!("a runner was misused: {fault}"))),
    }
}

impl Runner {
    /// Guards an executor that was loaded with `program` as its first rank, and with `limits`.
    pub fn new(executor: Box<dyn Executor>, program: &Program, limits: &Limits) -> Self {
        Self {
            executor,
            program: program.clone(),
            limits: *limits,
            steps: Default::default(),
            forwarded: 0,
            sampled: 0,
            collected: 0,
            holds_logits: vec![false; limits.sequences],
        }
    }

    /// The first rank's program.
    pub fn program(&self) -> &Program {
        &self.program
    }

    fn require_idle(&self) -> Result<()> {
        require(self.collected == self.forwarded, "a step is in flight")
    }

    /// Checks a step, and remembers it as the next.
    fn admit(&mut self, step: &Step) -> Result<()> {
        require(self.sampled == self.forwarded, "the last step was not given to `sample`")?;
        require(self.forwarded - self.collected < STEPS_IN_FLIGHT, "too many steps are in flight")?;
        let wants_hidden = |number: usize| self.steps[number % STEPS_IN_FLIGHT].wants_hidden;
        require(!(self.collected..self.forwarded).any(wants_hidden), "hidden rows wait to be collected")?;
        step.validate(&self.program, &self.limits)?;
        let is_held = |slot: SlotId| self.holds_logits[slot.0 as usize];
        require(
            !step.is_redraw() || step.outputs.iter().all(|output| is_held(output.slot)),
            "no logits are kept",
        )?;

        let InFlight { answers, draws, wants_hidden } = &mut self.steps[self.forwarded % STEPS_IN_FLIGHT];
        *wants_hidden = step.hidden;
        draws.clear();
        draws
            .extend(step.outputs.iter().map(|out| matches!(out.choice, Choice::Draw(_)).then_some(out.slot)));
        answers.clear();
        let answered = if self.program.logits().is_some() { &step.outputs[..] } else { &[] };
        let mut end = 0;
        for sequence in &step.sequences {
            let start = end;
            end += answered[start..].iter().take_while(|output| output.row < sequence.rows.end).count();
            answers.push(start..end);
            self.holds_logits[sequence.slot.0 as usize] = false;
        }
        answers.extend((end..answered.len()).map(|redraw| redraw..redraw + 1));
        Ok(())
    }

    /// Queues every op but `Sample`, without waiting for earlier steps.
    pub fn forward(&mut self, step: &Step) -> Result<()> {
        self.admit(step)?;
        self.executor.forward(step)?;
        self.forwarded += 1;
        Ok(())
    }

    /// Queues `Sample` for the step last given to `forward`. It is called for every step, also one with no
    /// outputs. The step before may be waited for first, since its tokens decide the masks.
    pub fn sample(&mut self, masks: &Masks) -> Result<()> {
        require(self.sampled < self.forwarded, "no step is waiting for `sample`")?;
        let InFlight { answers, draws, .. } = &mut self.steps[self.sampled % STEPS_IN_FLIGHT];
        let fit = masks.is_empty() || masks.fit(draws.len(), &self.program, &self.limits);
        let are_draws = || masks.outputs.iter().chain(&masks.held).all(|&output| draws[output].is_some());
        require(fit && are_draws(), "masks do not match their step's draws")?;
        self.executor.sample(masks)?;
        for (held, slot) in masks.held.iter().filter_map(|&held| Some((held, draws[held]?))) {
            self.holds_logits[slot.0 as usize] = true;
            let sequence = answers.partition_point(|answers| answers.end <= held);
            answers[sequence].end = held;
        }
        self.sampled += 1;
        Ok(())
    }

    /// Waits for the oldest step, and replaces `result` with what it gave.
    pub fn wait(&mut self, result: &mut StepResult) -> Result<()> {
        require(self.collected < self.sampled, "no step is ready for `wait`")?;
        let outcome = self.executor.wait(&mut result.samples);
        self.collected += 1;
        outcome.and_then(|()| self.describe(self.collected - 1, result))
    }

    /// Runs a step by itself, with none in flight, and gives the device's time for each op. The
    /// step counts like any other, and `result` is as for `wait`.
    pub fn profile(&mut self, step: &Step, result: &mut StepResult) -> Result<Vec<Duration>> {
        self.require_idle()?;
        require(!step.is_redraw(), "a redraw has no ops to time")?;
        self.admit(step)?;
        let times = self.executor.profile(step, &mut result.samples)?;
        self.describe(self.forwarded, result).map(|()| times)
    }

    /// Fills in all but the samples, for a step that has ended.
    fn describe(&mut self, number: usize, result: &mut StepResult) -> Result<()> {
        let step = &self.steps[number % STEPS_IN_FLIGHT];
        result.answers.clone_from(&step.answers);
        result.hidden.clear();
        let rows = step.draws.len();
        if let Some(hidden) = self.program.hidden().filter(|_| step.wants_hidden) {
            result.hidden = Probe(self).read(hidden, rows)?;
        }
        Ok(())
    }

    /// Lets go of the contents of blocks that no step in flight names. A backend that
    /// [commits on use](crate::Capabilities::commits_on_use) gives their memory back to the system.
    pub fn discard(&mut self, blocks: Range<BlockId>) {
        let within = |block: BlockId| block.min(BlockId(self.limits.blocks as u32));
        self.executor.discard(within(blocks.start)..within(blocks.end));
    }

    /// `Tuned`, or `Plain` if any op of this program runs in that form.
    pub fn form(&self) -> Form {
        self.executor.form()
    }

    /// The kernels that have run.
    pub fn kernels(&self) -> Vec<KernelUse> {
        self.executor.kernels()
    }

    /// How many steps were replayed from a captured graph, or `None` if the backend has no graphs.
    pub fn graph_replays(&self) -> Option<u64> {
        self.executor.graph_replays()
    }

    /// In words, how values travel between ranks, if there are several.
    pub fn collectives(&self) -> Option<String> {
        self.executor.collectives()
    }
}

/// Writes a runner's inputs and reads its results between steps, to test or time ops by themselves.
pub struct Probe<'a>(pub &'a mut Runner);

impl Probe<'_> {
    fn buffers(&mut self, value: Value, elements: usize) -> Result<&mut dyn Buffers> {
        self.0.require_idle()?;
        let shape = self.0.program.shape(value);
        let fits =
            elements.is_multiple_of(shape.width) && elements / shape.width <= self.0.limits.rows(shape.rows);
        require(fits, &format!("{elements} values are not whole rows of a buffer {} wide", shape.width))?;
        self.0
            .executor
            .buffers()
            .ok_or_else(|| Error::new(ErrorKind::Unsupported, "the device has no buffers"))
    }

    /// Sets a value's first rows from row-major elements, on every rank.
    pub fn write(&mut self, value: Value, elements: &[f32]) -> Result<()> {
        let buffer = self.0.program.buffer(value);
        self.buffers(value, elements.len())?.write(buffer, elements)
    }

    /// The first `rows` rows of a value that no op reads, or that is [kept](crate::ProgramBuilder::keep).
    pub fn read(&mut self, value: Value, rows: usize) -> Result<Vec<f32>> {
        let (buffer, width) = (self.0.program.buffer(value), self.0.program.shape(value).width);
        self.buffers(value, rows.saturating_mul(width))?.read(buffer, rows)
    }
}
