//! What a backend implements to run a program.

use std::ops::Range;
use std::time::Duration;

use crate::{BlockId, BufferId, Form, Masks, OpKind, Result, Sampled, Step};

/// How often one version of an op that has two [forms](Form) has run in the caller's steps.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct KernelUse {
    /// The op.
    pub op: OpKind,
    /// The kernel's name.
    pub kernel: String,
    /// Its form.
    pub form: Form,
    /// Launches, at least one. Those inside a replayed graph count.
    pub launches: u64,
}

/// A program on a device, with its weights, caches and slots.
///
/// Only a [`Runner`](crate::Runner) calls it, which says what each call means. That checks every step, every
/// mask and the order of calls, so an executor checks none, and its kernels need no bounds checks.
pub trait Executor: Send {
    /// Queues every op but `Sample`. For a [redraw](Step::is_redraw) it runs no op, and fills each output's row
    /// of the logits from those that were kept for its slot.
    fn forward(&mut self, step: &Step) -> Result<()>;

    /// Queues `Sample` for the step last given to `forward`. The masks are usually empty.
    fn sample(&mut self, masks: &Masks) -> Result<()>;

    /// Waits for the oldest step, and replaces `samples` with one answer per output, or none if the
    /// program does not sample.
    fn wait(&mut self, samples: &mut Vec<Sampled>) -> Result<()>;

    /// Runs a step by itself, and gives the device's time for each op. `samples` is as for `wait`.
    fn profile(&mut self, step: &Step, samples: &mut Vec<Sampled>) -> Result<Vec<Duration>>;

    /// Gives the memory of some blocks back to the system, if the backend
    /// [commits on use](crate::Capabilities::commits_on_use).
    fn discard(&mut self, _blocks: Range<BlockId>) {}

    /// The program's buffers, if it has real ones.
    fn buffers(&mut self) -> Option<&mut dyn Buffers> {
        None
    }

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

/// The host's way to a program's buffers. No step is in flight, and the rows exist.
pub trait Buffers {
    /// Sets a buffer's first rows from row-major values.
    fn write(&mut self, buffer: BufferId, values: &[f32]) -> Result<()>;

    /// A buffer's first `rows` rows.
    fn read(&mut self, buffer: BufferId, rows: usize) -> Result<Vec<f32>>;
}
