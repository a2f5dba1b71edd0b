//! The two traits that a device implements.

use std::ops::Range;
use std::time::Duration;

use crate::{
    BlockId, BufferId, Bytes, DeviceInfo, Error, ErrorKind, Masks, Memory, Peaks, Program, Result, Sampled,
    Step, Weights,
};

/// How many steps may have been given to [`Runner::forward`] and not yet collected by [`Runner::wait`].
pub const STEPS_IN_FLIGHT: usize = 2;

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
    /// Blocks in the KV cache.
    pub blocks: usize,
}

/// Which version of `Linear` and `Attention` runs.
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
    /// One block of the KV cache, in every layer.
    pub block: Bytes,
}

/// How often one version of `Linear` or `Attention` has run in the caller's steps.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct KernelUse {
    /// The op's [`name`](crate::Op::name).
    pub op: &'static str,
    /// The kernel's name.
    pub kernel: String,
    /// Its form.
    pub form: Form,
    /// Launches, at least one. Those inside a replayed graph count.
    pub launches: u64,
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

    /// Whether its products read f16 subnormals as zero, which leaves f16 too little range for both the
    /// largest and the smallest activations of real models.
    fn flushes_f16(&self) -> bool {
        false
    }

    /// How many ranks it was opened for.
    fn ranks(&self) -> usize {
        1
    }

    /// Its memory now. With several ranks, what each can have.
    fn memory(&self) -> Result<Memory>;

    /// Whether a KV block takes memory only once it is written, and until [`Runner::discard`]. The memory
    /// that was free at start-up may then be gone when a step needs it.
    fn commits_on_use(&self) -> bool {
        false
    }

    /// Measures its rates, in about a second.
    fn peaks(&self) -> Result<Peaks>;

    /// The same for the products of one program, on a device whose rate depends on their formats.
    fn peaks_for(&self, _program: &Program) -> Result<Peaks> {
        self.peaks()
    }

    /// What one rank would allocate for a program, or why the program cannot run here.
    fn footprint(&self, program: &Program, limits: &Limits, settings: Settings) -> Result<Footprint>;

    /// Loads the weights and allocates all that any step within `limits` needs, for a program that
    /// is a whole model.
    fn prepare(
        &self,
        program: &Program,
        weights: Weights<'_>,
        limits: &Limits,
        settings: Settings,
    ) -> Result<Box<dyn Runner>>;

    /// The same for one shard on each of [`Self::ranks`], in rank order. The runner gives each step and
    /// [`write`](Runner::write) to all, and answers from the first.
    fn prepare_shards(
        &self,
        shards: &[Shard<'_>],
        limits: &Limits,
        settings: Settings,
    ) -> Result<Box<dyn Runner>> {
        match shards {
            [whole] => self.prepare(whole.program, whole.weights, limits, settings),
            _ => Err(Error::new(
                ErrorKind::Unsupported,
                format!("the {} device was not opened for {} ranks", self.info().backend, shards.len()),
            )),
        }
    }
}

/// A program on a device, with its weights, KV cache and slots. Steps run in the order given, each
/// as `forward`, `sample`, and later `wait`.
pub trait Runner: Send {
    /// Queues every op but `Sample`, without waiting for earlier steps.
    fn forward(&mut self, step: &Step) -> Result<()>;

    /// Narrows the draws of the step last given to `forward`, before its `sample`. The step before it
    /// may be waited for first, since its tokens decide the masks. Most steps have no such call.
    fn mask(&mut self, _masks: &Masks) -> Result<()> {
        Err(Error::new(ErrorKind::Unsupported, "this device cannot constrain its draws"))
    }

    /// Queues `Sample` for the step last given to `forward`. It is called for every step, also one
    /// with no outputs.
    fn sample(&mut self) -> Result<()>;

    /// Waits for the oldest step, and replaces `results` with one answer per output, or none if the
    /// program does not sample.
    fn wait(&mut self, results: &mut Vec<Sampled>) -> Result<()>;

    /// Runs a step by itself, with none in flight, and gives the device's time for each op. The
    /// step counts like any other, and `results` is as for `wait`.
    fn profile(&mut self, step: &Step, results: &mut Vec<Sampled>) -> Result<Vec<Duration>>;

    /// Lets go of the contents of KV blocks that no step in flight names. A backend that
    /// [commits on use](Backend::commits_on_use) gives their memory back to the system.
    fn discard(&mut self, _blocks: Range<BlockId>) {}

    /// Sets a buffer's first rows from row-major values, with no step in flight.
    fn write(&mut self, buffer: BufferId, values: &[f32]) -> Result<()>;

    /// A buffer's first `rows` rows, with no step in flight.
    fn read(&mut self, buffer: BufferId, rows: usize) -> Result<Vec<f32>>;

    /// `Tuned`, or `Plain` if any op of this program runs in that form.
    fn form(&self) -> Form;

    /// The kernels that have run.
    fn kernels(&self) -> Vec<KernelUse>;

    /// How many steps were replayed from a captured graph, or `None` if the backend has no graphs.
    fn graph_replays(&self) -> Option<u64> {
        None
    }

    /// In words, how values travel between ranks, if there are several.
    fn collectives(&self) -> Option<String> {
        None
    }
}
