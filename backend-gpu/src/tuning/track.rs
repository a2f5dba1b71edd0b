//! A runner before its first step, on which launches are timed.

use std::time::Duration;

use everyarch_backend_api::{Limits, Program, Result, Value};

use crate::DevicePointer;
use crate::abi::RandomMatrix;
use crate::launcher::{Launcher, Queue};
use crate::plans::Plans;
use crate::resources::{Event, Graph};
use crate::storage::Storage;
use crate::upload::Layout;

pub(crate) struct Track<'a> {
    pub(crate) program: &'a Program,
    pub(crate) limits: &'a Limits,
    pub(crate) plans: &'a mut Plans,
    pub(crate) storage: &'a Storage,
    pub(crate) layout: &'a mut Layout,
    /// Not the runner's, whose counts are of the caller's steps.
    pub(crate) queue: Queue,
    pub(crate) graphs: bool,
}

impl Track<'_> {
    pub(super) fn launcher(&mut self) -> Launcher<'_> {
        let Self { program, plans, storage, layout, queue, .. } = self;
        Launcher { program, plans, storage, layout, queue, stop_word: DevicePointer::default() }
    }

    /// Zeros would flatter a kernel, since a card multiplies them on less power.
    pub(super) fn randomise(&mut self, buffer: Value, rows: usize) -> Result<()> {
        let out = self.storage.scratch.buffers[self.program.buffer(buffer).index()].pointer();
        let width = self.program.shape(buffer).width as u32;
        let arguments = RandomMatrix { out, width, seed: u32::MAX, bound: 1.0, unused: 0 };
        // SAFETY: callers name a 16-bit buffer with this many rows.
        unsafe { self.queue.launch(&self.plans.random_matrix, [rows, 1, 1], &arguments) }
    }

    /// The device's time for what `launch` queues. An untimed run comes first, which the timed one is queued
    /// behind, so that the card does not wait for the host.
    pub(super) fn time(&mut self, launch: impl Fn(&mut Launcher<'_>) -> Result<()>) -> Result<Duration> {
        let stream = self.queue.stream.clone();
        let graph =
            self.graphs.then(|| Graph::capture(&stream, || launch(&mut self.launcher()))).transpose()?;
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
