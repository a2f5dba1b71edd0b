//! Queues a step that [`overlap`] cuts: its arithmetic on the main stream, and its all-reduces on a second.

use std::ops::Range;
use std::sync::Arc;

use everyarch_backend_api::Result;

use super::GpuExecutor;
use crate::device::{Event, Queue, Stream};
use crate::links::overlap::{self, Task};
use crate::lowering::{Launcher, LoweredProgram, Part};

/// Above the usual, so that a sum's few blocks do not wait for every block of the matmul beside it.
const PRIORITY: i32 = -1;

pub(super) struct SumStream {
    queue: Queue,
    /// In the main stream, for each part.
    ready: Vec<Event>,
    /// In this one. A wait is for the record before it, so one event serves every part.
    summed: Event,
}

impl SumStream {
    pub(super) fn new(main: &Arc<Stream>, parts: usize) -> Result<Self> {
        let stream = Stream::with_priority(&main.driver, PRIORITY)?;
        let ready = (0..parts).map(|_| Event::new(main, false)).collect::<Result<_>>()?;
        Ok(Self { queue: Queue::new(&stream), ready, summed: Event::new(&stream, false)? })
    }

    pub(super) fn synchronize(&self) -> Result<()> {
        self.queue.stream.synchronize()
    }
}

impl GpuExecutor {
    /// Queues ops of the step that was sent last. The main stream ends after every sum.
    pub(super) fn run_in_parts(&mut self, range: Range<usize>) -> Result<()> {
        let (Some(links), Some(sums)) = (&self.links, &mut self.sums) else { return self.run(range) };
        let LoweredProgram { ops: lowered, states, upload, storage, .. } = &self.lowered;
        let parts = overlap::parts(upload.extent.rows, self.program.rank().count, links.part_rows);
        let run = |queue: &mut Queue, ops: Range<usize>, part: Option<usize>| {
            let part = part.map(|part| Part { rows: parts[part].clone(), storage });
            Launcher { upload, states, links: Some(links), queue, part }.run(&lowered[ops])
        };
        for task in overlap::schedule(&self.program, range, parts.len()) {
            match task {
                Task::Whole(ops) => run(&mut self.queue, ops, None)?,
                Task::Compute { ops, part } => run(&mut self.queue, ops, Some(part))?,
                Task::Ready { part } => sums.ready[part].record()?,
                Task::Sum { ops, part } => {
                    sums.ready[part].hold_back(&sums.queue.stream)?;
                    run(&mut sums.queue, ops, Some(part))?;
                    sums.summed.record()?;
                    sums.summed.hold_back(&self.queue.stream)?;
                }
            }
        }
        Ok(())
    }
}
