//! What an op becomes, and what it has to hand when it is launched. Eager steps and graph capture both come
//! through here.

use bytemuck::Pod;
use everyarch_backend_api::{Form, Result, Rows};

use super::States;
use crate::device::{Kernel, Queue};
use crate::links::Links;
use crate::upload::Upload;

type Launch<T> = Box<dyn Fn(&mut Launcher<'_>) -> Result<T> + Send>;

/// An op's launches.
pub(crate) struct Lowered {
    alone: Launch<()>,
    /// With the count of ops that it does, from this one on.
    fused: Option<(usize, Launch<bool>)>,
    pub(crate) form: Form,
}

impl Lowered {
    pub(crate) fn new(launch: impl Fn(&mut Launcher<'_>) -> Result<()> + Send + 'static) -> Self {
        Self { alone: Box::new(launch), fused: None, form: Form::Tuned }
    }

    /// One kernel whose arguments never change, with `blocks` for each row of the step.
    pub(crate) fn by_row(kernel: Kernel, rows: Rows, blocks: usize, arguments: impl Pod + Send) -> Self {
        Self::new(move |launcher| launcher.launch(&kernel, [launcher.rows(rows), blocks, 1], &arguments))
    }

    /// Adds a way to do `ops` ops at once, from this one on. If it does not suit a step, it queues nothing and
    /// gives false.
    pub(crate) fn or_fused(
        self,
        ops: usize,
        launch: impl Fn(&mut Launcher<'_>) -> Result<bool> + Send + 'static,
    ) -> Self {
        Self { fused: Some((ops, Box::new(launch))), ..self }
    }

    pub(crate) fn in_form(self, form: Form) -> Self {
        Self { form, ..self }
    }
}

/// Launches ops for the step that `upload` was last arranged for.
pub(crate) struct Launcher<'a> {
    pub(crate) upload: &'a Upload,
    pub(crate) states: &'a States,
    /// `None` unless the program is one rank of several.
    pub(crate) links: Option<&'a Links>,
    pub(crate) queue: &'a mut Queue,
}

impl Launcher<'_> {
    pub(crate) fn launch(&mut self, kernel: &Kernel, grid: [usize; 3], arguments: &impl Pod) -> Result<()> {
        // SAFETY: each lowering pairs a kernel with its struct. The program's shapes were checked when it was
        // built, the step's indices by its `Runner`, and the memory fits the limits.
        unsafe { self.queue.launch(kernel, grid, arguments) }
    }

    /// The rows of a value in this step, with any padding.
    pub(crate) fn rows(&self, rows: Rows) -> usize {
        self.upload.extent.count(rows)
    }

    /// Queues one op by itself.
    pub(crate) fn run_alone(&mut self, op: &Lowered) -> Result<()> {
        (op.alone)(self)
    }

    /// Queues consecutive ops in the fewest launches.
    pub(crate) fn run(&mut self, mut ops: &[Lowered]) -> Result<()> {
        while let Some(op) = ops.first() {
            ops = match &op.fused {
                Some((count, fused)) if fused(self)? => &ops[*count..],
                _ => self.run_alone(op).map(|()| &ops[1..])?,
            };
        }
        Ok(())
    }
}
