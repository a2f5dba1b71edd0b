//! A program before its first step, on which launches are timed.

use std::time::Duration;

use everyarch_backend_api::{DType, Precision, Program, Result, Value};

use crate::abi::RandomMatrixArguments;
use crate::device::{Allocation, Event, Graph, Queue};
use crate::lowering::{Launcher, Lowered, States, Storage, Target, row_bytes, stored_shape};
use crate::upload::Upload;

/// Rows of a result that are compared, in every column.
const COMPARED_ROWS: usize = 8;

pub(crate) struct Trial<'a> {
    pub(crate) target: Target<'a>,
    pub(crate) program: &'a Program,
    pub(crate) ops: &'a [Lowered],
    pub(crate) storage: &'a Storage,
    pub(crate) states: &'a mut States,
    pub(crate) upload: &'a mut Upload,
    /// Not the executor's, whose counts are of the caller's steps.
    pub(crate) queue: Queue,
}

impl Trial<'_> {
    pub(crate) fn launcher(&mut self) -> Launcher<'_> {
        Launcher { upload: self.upload, states: self.states, links: None, queue: &mut self.queue, part: None }
    }

    pub(crate) fn buffer(&self, value: Value) -> &Allocation {
        &self.storage.buffers[self.program.buffer(value).index()]
    }

    pub(crate) fn format_of(&self, value: Value) -> DType {
        if stored_shape(self.program, value).precision == Precision::Full {
            DType::F32
        } else {
            self.program.dtype()
        }
    }

    /// Some of the `rows` that `launch` leaves in `out`, from the last one back.
    pub(crate) fn result_of(
        &mut self,
        out: Value,
        rows: usize,
        launch: impl FnOnce(&mut Launcher<'_>) -> Result<()>,
    ) -> Result<Vec<f32>> {
        let (shape, format) = (stored_shape(self.program, out), self.format_of(out));
        self.buffer(out).fill(0, 0, rows * row_bytes(shape))?;
        launch(&mut self.launcher())?;
        let mut bytes = vec![];
        // An odd step visits different rows of a tile.
        for row in (0..rows).rev().step_by((rows / COMPARED_ROWS) | 1) {
            let start = bytes.len();
            bytes.resize(start + shape.width * format.size(), 0);
            self.buffer(out).read(row * row_bytes(shape), &mut bytes[start..])?;
        }
        let mut values = vec![0.0; bytes.len() / format.size()];
        format.decode(&bytes, &mut values);
        Ok(values)
    }

    /// Fills the first rows of a 16-bit value. Zeros would flatter a kernel, since a card multiplies them on less
    /// power.
    pub(crate) fn randomise(&mut self, value: Value, rows: usize) -> Result<()> {
        self.randomiser(value, rows)?(&mut self.launcher())
    }

    fn randomiser(
        &self,
        value: Value,
        rows: usize,
    ) -> Result<impl Fn(&mut Launcher<'_>) -> Result<()> + use<>> {
        let out = self.buffer(value).pointer();
        let width = self.program.shape(value).width as u32;
        let kernel = self.target.modules.get("random_matrix", self.program.dtype())?;
        let arguments = RandomMatrixArguments { out, width, seed: u32::MAX, bound: 1.0, unused: 0 };
        Ok(move |launcher: &mut Launcher<'_>| launcher.launch(&kernel, [rows, 1, 1], &arguments))
    }

    /// The device's time for `ops`, each after another kernel that writes the rows of its `input`. That is how
    /// a step meets them. Launched back to back, a kernel would keep its code in the instruction cache, which
    /// flatters a long one.
    pub(crate) fn time<T>(
        &mut self,
        (input, rows): (Value, usize),
        ops: &[T],
        launch: impl Fn(&mut Launcher<'_>, &T) -> Result<()>,
    ) -> Result<Duration> {
        let write = self.randomiser(input, rows)?;
        self.time_queue(|launcher| {
            ops.iter().try_for_each(|op| write(launcher).and_then(|()| launch(launcher, op)))
        })
    }

    /// The device's time for what `launch` queues. An untimed run comes first, which the timed one is queued
    /// behind, so that the card does not wait for the host.
    fn time_queue(&mut self, launch: impl Fn(&mut Launcher<'_>) -> Result<()>) -> Result<Duration> {
        let stream = self.queue.stream.clone();
        let graph = self
            .target
            .settings
            .graphs
            .then(|| Graph::capture(&stream, || launch(&mut self.launcher())))
            .transpose()?;
        let mut run = || {
            match &graph {
                // SAFETY: nothing has changed since the capture.
                Some(graph) => unsafe { graph.launch() },
                None => launch(&mut self.launcher()),
            }?;
            Event::now(&stream)
        };
        let start = run()?;
        run()?.since(&start)
    }
}
