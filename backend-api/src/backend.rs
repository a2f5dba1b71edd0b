//! An open device, and what it is asked to prepare.

use crate::{
    Bytes, DeviceInfo, Error, ErrorKind, Executor, LaunchPlan, Memory, Peaks, Program, Result, Rows, Runner,
    Weights,
};

/// The largest step that a runner will see, which sizes all its memory up front. Each is at least 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    /// Tokens in a step.
    pub tokens: usize,
    /// Sequences in a step, which is also the number of slots.
    pub sequences: usize,
    /// Outputs in a step.
    pub outputs: usize,
    /// Tokens in a sequence.
    pub context: usize,
    /// Blocks in the pool that all caches share.
    pub blocks: usize,
}

impl Limits {
    /// The most rows of a value.
    pub fn rows(&self, rows: Rows) -> usize {
        match rows {
            Rows::Tokens => self.tokens,
            Rows::Outputs => self.outputs,
        }
    }
}

/// Which version runs, of the ops that have two.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Form {
    /// The fastest that the backend has.
    Tuned,
    /// The short one, with no matrix or hand-written vector instructions.
    Plain,
}

/// Choices that hold for a runner's life.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Settings {
    /// A row's results have the same bits whatever else is in the step, and however its sequence
    /// was cut into steps.
    pub batch_invariant: bool,
    /// Decode steps replay captured graphs, where the backend has them.
    pub graphs: bool,
    /// The form to use. A backend may fall back to plain, and [`Runner::form`] then says so.
    pub form: Form,
    /// Small sums over ranks may go through peer memory in our own kernel.
    pub custom_all_reduce: bool,
    /// In f16, [`Wide`](crate::Precision::Wide) values may pass 65,504. Without it they keep their
    /// smallest values better.
    pub headroom: bool,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            batch_invariant: false,
            graphs: true,
            form: Form::Tuned,
            custom_all_reduce: true,
            headroom: true,
        }
    }
}

/// The device memory that a program needs.
#[derive(Clone, Copy, Debug)]
pub struct Footprint {
    /// The weights, in the backend's layout.
    pub weights: Bytes,
    /// Buffers, slots, tables and workspace, at no more than the given [`Limits::blocks`].
    pub scratch: Bytes,
    /// One block of the pool.
    pub block: Bytes,
}

/// One rank's part of a model.
#[derive(Clone, Copy)]
pub struct Shard<'a> {
    /// Its ops.
    pub program: &'a Program,
    /// Its weights.
    pub weights: Weights<'a>,
}

/// An open device, or several of one kind that run a model together.
pub trait Backend: Send {
    /// What the device is.
    fn info(&self) -> &DeviceInfo;

    /// How many ranks it was opened for.
    fn ranks(&self) -> usize {
        1
    }

    /// Its memory now. With several ranks, what each can have.
    fn memory(&self) -> Result<Memory>;

    /// Measures its rates, in about a second.
    fn peaks(&self) -> Result<Peaks>;

    /// The same for the products of one program, on a device whose rate depends on their formats.
    fn peaks_for(&self, _program: &Program) -> Result<Peaks> {
        self.peaks()
    }

    /// What one rank would allocate for a program, or why the program cannot run here.
    fn footprint(&self, program: &Program, limits: &Limits, settings: Settings) -> Result<Footprint>;

    /// How one rank would launch a program's steps. `None` if each op is one launch that wastes nothing.
    fn launch_plan(
        &self,
        _program: &Program,
        _limits: &Limits,
        _settings: Settings,
    ) -> Result<Option<Box<dyn LaunchPlan>>> {
        Ok(None)
    }

    /// Loads the weights and allocates all that any step within `limits` needs. There is one shard for each
    /// of [`Self::ranks`], in rank order. Callers use [`Self::prepare_shards`].
    fn load(&self, shards: &[Shard<'_>], limits: &Limits, settings: Settings) -> Result<Box<dyn Executor>>;

    /// [`Self::prepare_shards`] for a program that is a whole model.
    fn prepare(
        &self,
        program: &Program,
        weights: Weights<'_>,
        limits: &Limits,
        settings: Settings,
    ) -> Result<Runner> {
        self.prepare_shards(&[Shard { program, weights }], limits, settings)
    }

    /// Loads one shard on each of [`Self::ranks`], in rank order. The runner gives each step to all, and
    /// answers from the first.
    fn prepare_shards(&self, shards: &[Shard<'_>], limits: &Limits, settings: Settings) -> Result<Runner> {
        let count = shards.len();
        if count != self.ranks() {
            let message = format!("the {} device was not opened for {count} ranks", self.info().backend);
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        let is_in_place = |(index, Shard { program, .. }): (usize, &Shard<'_>)| {
            program.rank() == crate::Rank { index, count } && program.caches() == shards[0].program.caches()
        };
        if !shards.iter().enumerate().all(is_in_place) {
            return Err(Error::new(
                ErrorKind::Invalid,
                format!("these are not the {count} shards of one model"),
            ));
        }
        Ok(Runner::new(self.load(shards, limits, settings)?, shards[0].program, limits))
    }
}
