//! Runs steps: one copy up, the launches or a graph, and one copy back, with two steps in flight.

mod buffers;
mod graphs;
mod parts;

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use everyarch_backend_api::{
    Buffers, Executor, Form, KernelUse, Limits, Masks, Precision, Program, Result, STEPS_IN_FLIGHT, Sampled,
    Shard, Step,
};

use self::graphs::Bucket;
pub(crate) use self::graphs::bucket_sizes;
use self::parts::SumStream;
use crate::device::{Event, Modules, Queue, Staging, Stream};
use crate::links::{Links, Watched, overlap};
use crate::lowering::{Launcher, Lowered, LoweredProgram, Target};
use crate::ops::sample::Sampler;
use crate::upload::Extent;
use crate::weights;

/// The host's side of one step in flight. Nothing in it is reused until `done` has been reached.
struct Flight {
    step: Staging,
    /// Whether a wait for another rank was given up, for a step with no results to carry that.
    stop_word: Staging,
    done: Event,
}

pub(crate) struct GpuExecutor {
    program: Program,
    limits: Limits,
    /// What [`Precision::Wide`] values are multiplied by in memory.
    wide_scale: f32,
    queue: Queue,
    /// `None` if no step is ever cut.
    sums: Option<SumStream>,
    /// Smallest first.
    buckets: Vec<Bucket>,
    /// The bucket of the step that awaits `sample`.
    bucket: Option<usize>,
    replays: u64,
    flights: Vec<Flight>,
    /// The flights of the step that is being queued, and of the one that `wait` is next for.
    newest: usize,
    oldest: usize,
    lowered: LoweredProgram,
    /// After the graphs, because NCCL does not let go of its memory while one of them uses it.
    links: Option<Links>,
    /// Last, because dropping the memory above is what waits for the kernels to end.
    _modules: Arc<Modules>,
}

impl GpuExecutor {
    /// Lowers a program, loads its weights, and tunes its ops with them.
    pub(crate) fn load(target: Target<'_>, stream: &Arc<Stream>, shard: Shard<'_>) -> Result<Self> {
        let program = shard.program;
        let mut lowered = target.lower(program, Some(stream))?;
        weights::load(stream, target.modules, shard, &lowered.storage.weights)?;
        let flight = |_| {
            let (step, stop_word) =
                (Staging::new(stream, lowered.upload.most_bytes), Staging::new(stream, 4));
            Ok(Flight { step, stop_word, done: Event::new(stream, false)? })
        };
        let flights = (0..STEPS_IN_FLIGHT).map(flight).collect::<Result<_>>()?;
        target.tuner.tune(target, program, &mut lowered, stream)?;
        Ok(Self {
            program: program.clone(),
            limits: *target.limits,
            wide_scale: target.scale_of(program.dtype(), Precision::Wide),
            queue: Queue::new(stream),
            sums: None,
            buckets: vec![],
            bucket: None,
            replays: 0,
            flights,
            newest: 0,
            oldest: 0,
            lowered,
            links: None,
            _modules: target.modules.clone(),
        })
    }

    pub(crate) fn calls_library(&self) -> bool {
        self.lowered.states.iter().any(|state| state.calls_library())
    }

    /// Makes this one rank of several. It must be on the links' stream.
    pub(crate) fn linked(mut self, links: Links) -> Result<Self> {
        let parts = overlap::parts(self.limits.tokens, self.program.rank().count, links.part_rows).len();
        self.sums = (parts > 1).then(|| SumStream::new(&links.stream, parts)).transpose()?;
        self.links = Some(links);
        Ok(self)
    }

    fn launcher(&mut self) -> (Launcher<'_>, &[Lowered]) {
        let LoweredProgram { ops, states, upload, .. } = &self.lowered;
        (Launcher { upload, states, links: self.links.as_ref(), queue: &mut self.queue, part: None }, ops)
    }

    /// The ops of `forward` and those of `sample`.
    fn phases(&self) -> [Range<usize>; 2] {
        let ops = self.program.ops().len();
        let layers = ops - usize::from(self.program.logits().is_some());
        [0..layers, layers..ops]
    }

    fn run(&mut self, range: Range<usize>) -> Result<()> {
        let (mut launcher, ops) = self.launcher();
        launcher.run(&ops[range])
    }

    fn watch(&self) -> Option<Watched> {
        self.links.as_ref().map(Links::watch)
    }

    /// Queues the copy of a step, padded to `extent`, and all else that comes before its ops.
    fn send(&mut self, step: &Step, extent: Extent) -> Result<()> {
        self.links.as_ref().map_or(Ok(()), |links| links.meet(extent))?;
        let LoweredProgram { states, upload, .. } = &mut self.lowered;
        // SAFETY: a flight is left alone until its step has ended.
        unsafe { upload.send(step, extent, states, self.flights[self.newest].step.bytes()) }?;
        let sampler = states.find_mut::<Sampler>();
        sampler.map_or(Ok(()), |sampler| sampler.begin(step, self.newest, &mut self.queue))
    }

    /// Queues the copy of the results of the step that has just been sampled.
    fn end_step(&mut self) -> Result<()> {
        let index = self.newest;
        self.newest = (index + 1) % STEPS_IN_FLIGHT;
        let sampler = self.lowered.states.find_mut::<Sampler>();
        let has_results = sampler.map_or(Ok(false), |sampler| sampler.download(index))?;
        let flight = &mut self.flights[index];
        if let (Some(links), false) = (&self.links, has_results) {
            // SAFETY: `wait` reads the word only after `done`.
            unsafe { links.report(flight.stop_word.bytes()) }?;
        }
        flight.done.record()
    }
}

impl Executor for GpuExecutor {
    fn forward(&mut self, step: &Step) -> Result<()> {
        let _watched = self.watch();
        self.bucket = self.bucket_for(step);
        self.send(step, self.bucket.map_or(Extent::of(step), |index| self.buckets[index].extent))?;
        if step.is_redraw() {
            let (launcher, _) = &mut self.launcher();
            return launcher.states.find::<Sampler>().map_or(Ok(()), |sampler| sampler.recall(launcher));
        }
        let [layers, _] = self.phases();
        let Some(index) = self.bucket else { return self.run_in_parts(layers) };
        self.replays += 1;
        self.queue.tally.add(&self.buckets[index].tally);
        // SAFETY: a valid step has just been uploaded in the layout that the graph was captured with.
        unsafe { self.buckets[index].forward.launch() }
    }

    fn sample(&mut self, masks: &Masks) -> Result<()> {
        let (_watched, [_, sample]) = (self.watch(), self.phases());
        if !masks.is_empty() {
            self.lowered.states.get_mut::<Sampler>().mask(masks, self.newest)?;
        }
        match self.bucket.and_then(|index| self.buckets[index].sample.as_ref()) {
            // SAFETY: as in `forward`.
            Some(graph) if masks.is_empty() => unsafe { graph.launch() }?,
            _ => self.run(sample)?,
        }
        self.end_step()
    }

    fn wait(&mut self, samples: &mut Vec<Sampled>) -> Result<()> {
        let (_watched, index) = (self.watch(), self.oldest);
        self.oldest = (index + 1) % STEPS_IN_FLIGHT;
        let flight = &mut self.flights[index];
        flight.done.wait()?;
        samples.clear();
        let sampler = self.lowered.states.find_mut::<Sampler>();
        let stop_word = sampler.and_then(|sampler| sampler.collect(index, samples));
        let stop_word = stop_word.unwrap_or_else(|| bytemuck::pod_read_unaligned(flight.stop_word.bytes()));
        self.links.as_ref().map_or(Ok(()), |links| links.check(stop_word))
    }

    fn profile(&mut self, step: &Step, samples: &mut Vec<Sampled>) -> Result<Vec<Duration>> {
        let events = (0..=self.program.ops().len()).map(|_| Event::new(&self.queue.stream, true));
        let events = events.collect::<Result<Vec<_>>>()?;
        let watched = self.watch();
        self.send(step, Extent::of(step))?;
        events[0].record()?;
        let (mut launcher, ops) = self.launcher();
        for (op, after) in ops.iter().zip(&events[1..]) {
            launcher.run_alone(op)?;
            after.record()?;
        }
        self.end_step()?;
        drop(watched);
        self.wait(samples)?;
        events.windows(2).map(|pair| pair[1].since(&pair[0])).collect()
    }

    fn buffers(&mut self) -> Option<&mut dyn Buffers> {
        Some(self)
    }

    fn form(&self) -> Form {
        if self.lowered.ops.iter().any(|op| op.form == Form::Plain) { Form::Plain } else { Form::Tuned }
    }

    fn kernels(&self) -> Vec<KernelUse> {
        self.queue.tally.uses()
    }

    fn graph_replays(&self) -> Option<u64> {
        Some(self.replays)
    }

    fn collectives(&self) -> Option<String> {
        self.links.as_ref().map(Links::description)
    }
}

impl Drop for GpuExecutor {
    /// Steps in flight may be waiting for other ranks, so the first wait is one that is watched.
    fn drop(&mut self) {
        let _watched = self.watch();
        let _ = self.queue.stream.synchronize();
        // After an error, the main stream may not have been told to wait for the other.
        let _ = self.sums.as_ref().map(SumStream::synchronize);
    }
}
