//! What an op becomes, and what it has to hand when it is launched. Eager steps and graph capture both come
//! through here.

use std::ops::Range;

use bytemuck::Pod;
use everyarch_backend_api::{Form, Result, Rows};

use super::{States, Storage};
use crate::device::{DevicePointer, Kernel, Queue};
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

    /// One kernel, with `blocks` for each row.
    pub(crate) fn by_row<A: Pod>(
        kernel: Kernel,
        rows: Rows,
        blocks: usize,
        arguments: impl Fn(&Launcher<'_>) -> A + Send + 'static,
    ) -> Self {
        Self::new(move |launcher| {
            launcher.launch(&kernel, [launcher.rows(rows), blocks, 1], &arguments(launcher))
        })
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
    /// `None` unless the step is [cut](crate::links::overlap), and these launches are for some of its rows.
    pub(crate) part: Option<Part<'a>>,
}

/// Some of a step's tokens.
pub(crate) struct Part<'a> {
    pub(crate) rows: Range<usize>,
    pub(crate) storage: &'a Storage,
}

impl Launcher<'_> {
    pub(crate) fn launch(&mut self, kernel: &Kernel, grid: [usize; 3], arguments: &impl Pod) -> Result<()> {
        // SAFETY: each lowering pairs a kernel with its struct. The program's shapes were checked when it was
        // built, the step's indices by its `Runner`, and the memory fits the limits.
        unsafe { self.queue.launch(kernel, grid, arguments) }
    }

    /// The rows of a value in this step or part, with any padding.
    pub(crate) fn rows(&self, rows: Rows) -> usize {
        match (&self.part, rows) {
            (Some(part), Rows::Tokens) => part.rows.len(),
            _ => self.upload.extent.count(rows),
        }
    }

    /// Moves an address in a value's first row to the first of [`Self::rows`]. Null stays null.
    pub(crate) fn in_part(&self, value: DevicePointer) -> DevicePointer {
        match &self.part {
            Some(part) if value.0 != 0 => value.plus(part.rows.start * part.storage.row_bytes_at(value)),
            _ => value,
        }
    }

    /// Queues one op by itself.
    pub(crate) fn run_alone(&mut self, op: &Lowered) -> Result<()> {
        (op.alone)(self)
    }

    /// Queues the first op, and as many more as fuse with it in this step. It gives how many that makes.
    pub(crate) fn run_first(&mut self, ops: &[Lowered]) -> Result<usize> {
        match &ops[0].fused {
            Some((count, fused)) if *count <= ops.len() && fused(self)? => Ok(*count),
            _ => self.run_alone(&ops[0]).map(|()| 1),
        }
    }

    /// Queues consecutive ops in the fewest launches.
    pub(crate) fn run(&mut self, mut ops: &[Lowered]) -> Result<()> {
        while !ops.is_empty() {
            ops = &ops[self.run_first(ops)?..];
        }
        Ok(())
    }
}
