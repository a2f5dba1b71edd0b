//! Runs steps: one copy up, the launches or a graph, and one copy back, with two steps in flight.

use std::sync::Arc;
use std::time::Duration;

use everyarch_backend_api::{
    BufferId, Buffers, DType, Executor, Form, KernelUse, Limits, Masks, Op, OpKind, Precision, Program,
    Result, STEPS_IN_FLIGHT, Sampled, Step, Weights,
};

use crate::abi::{self, NONE, stride_of};
use crate::kernels::Modules;
use crate::launcher::{Launcher, Queue};
use crate::links::{Links, Watched};
use crate::plans::Plans;
use crate::resources::{Event, Graph, Staging, Stream};
use crate::storage::{Storage, history_capacity, mask_bytes, row_bytes, row_capacity};
use crate::tuning::Track;
use crate::upload::{Extent, Layout};
use crate::weights;

/// The host's side of one step in flight. Nothing in it is reused until `done` has been reached.
struct Flight {
    step: Staging,
    history: Staging,
    results: Staging,
    /// Whether a wait for another rank was given up, for a step with no results to carry that.
    stop_word: Staging,
    done: Event,
    /// How many alternatives each output will have.
    alternatives: Vec<usize>,
}

/// The graphs of decode steps of up to `extent`.
struct Bucket {
    extent: Extent,
    forward: Graph,
    sample: Option<Graph>,
    /// What one replay adds to the counts of launches.
    launches: Vec<u64>,
}

pub(crate) struct GpuRunner {
    program: Program,
    limits: Limits,
    plans: Plans,
    layout: Layout,
    queue: Queue,
    /// Smallest first.
    buckets: Vec<Bucket>,
    /// The bucket of the step that awaits `sample`.
    bucket: Option<usize>,
    replays: u64,
    flights: Vec<Flight>,
    /// With the end of their last upload.
    masks: (Staging, Event),
    /// How many steps have been given to `forward`, to `sample` and to `wait`.
    forwarded: usize,
    sampled: usize,
    collected: usize,
    storage: Storage,
    /// After the graphs, because NCCL does not let go of its memory while one of them uses it.
    links: Option<Links>,
    /// Last, because dropping the memory above is what waits for the kernels to end.
    modules: Arc<Modules>,
}

/// Batch sizes that get a graph. Up to 32 rows padding is nearly free, since weights bound the step, and
/// past 256 it only fills the products' last tile.
fn bucket_sizes(largest: usize) -> impl Iterator<Item = usize> {
    let step = |size: usize| match size {
        ..16 => size,
        16..64 => 8,
        64..256 => 32,
        _ => 128,
    };
    std::iter::successors(Some(1), move |&size| (size < largest).then(|| (size + step(size)).min(largest)))
}

/// The ops of `forward` and those of `sample`.
fn phases(program: &Program) -> (&[Op], &[Op]) {
    program.ops().split_at(program.ops().len() - usize::from(program.vocabulary().is_some()))
}

fn run(launcher: &mut Launcher<'_>, links: Option<&Links>, ops: &[Op]) -> Result<()> {
    match links {
        Some(links) => links.run(launcher, ops),
        None => launcher.run(ops),
    }
}

impl GpuRunner {
    pub(crate) fn new(
        stream: Arc<Stream>,
        modules: Arc<Modules>,
        program: &Program,
        source: Weights<'_>,
        limits: &Limits,
        mut plans: Plans,
    ) -> Result<Self> {
        let storage = Storage::allocate(&stream, program, limits, &plans)?;
        plans.linear.has_library = storage.blas.is_some();
        let mut queue = Queue::new(&stream, &modules);
        match source {
            Weights::Stored(reader) => weights::stream_from_host(&stream, program, reader, &storage.weights)?,
            Weights::Random => weights::make_random(&mut queue, &modules, program, &storage.weights)?,
        }
        stream.synchronize()?;
        let flight = |_| {
            Ok(Flight {
                step: Staging::new(&stream, Layout::most_bytes(limits, &plans.attention)),
                history: Staging::new(&stream, 4 * history_capacity(limits)),
                results: Staging::new(&stream, limits.outputs * size_of::<abi::Sampled>()),
                stop_word: Staging::new(&stream, 4),
                done: Event::new(&stream, false)?,
                alternatives: Vec::with_capacity(limits.outputs),
            })
        };
        Ok(Self {
            program: program.clone(),
            limits: *limits,
            layout: Layout::new(limits, &plans.attention),
            flights: (0..STEPS_IN_FLIGHT).map(flight).collect::<Result<_>>()?,
            masks: (Staging::new(&stream, mask_bytes(program, limits)), Event::new(&stream, false)?),
            plans,
            queue,
            buckets: vec![],
            bucket: None,
            replays: 0,
            forwarded: 0,
            sampled: 0,
            collected: 0,
            storage,
            links: None,
            modules,
        })
    }

    /// Lets `tune` change the plans, before any graph or step.
    pub(crate) fn tune(
        &mut self,
        graphs: bool,
        tune: impl FnOnce(&mut Track<'_>) -> Result<()>,
    ) -> Result<()> {
        let Self { program, limits, plans, storage, layout, queue, modules, .. } = self;
        let queue = Queue::new(&queue.stream, modules);
        tune(&mut Track { program, limits, plans, storage, layout, queue, graphs })?;
        if !self.uses_library() {
            (self.plans.linear.has_library, self.storage.blas) = (false, None);
        }
        Ok(())
    }

    pub(crate) fn uses_library(&self) -> bool {
        self.plans.linear.uses_library()
    }

    /// Makes this one rank of several. It must be on the links' stream.
    pub(crate) fn linked(mut self, links: Links) -> Self {
        self.links = Some(links);
        self
    }

    /// Captures every bucket now, so that no request waits for one.
    pub(crate) fn capture_graphs(&mut self) -> Result<()> {
        let (forward, sample) = phases(&self.program);
        let stream = self.queue.stream.clone();
        for size in bucket_sizes(self.limits.sequences.min(self.limits.tokens)) {
            let extent = Extent { rows: size, sequences: size, outputs: size.min(self.limits.outputs) };
            if self.links.as_ref().is_some_and(|links| !links.can_capture(&self.program, extent)) {
                break;
            }
            let _watched = self.watch();
            self.layout.arrange(extent, &self.plans.attention);
            let mut queue = Queue::new(&stream, &self.modules);
            let Self { program, plans, storage, layout, links, .. } = &*self;
            let stop_word = links.as_ref().map(Links::stop_word).unwrap_or_default();
            let mut launcher = Launcher { program, plans, storage, layout, queue: &mut queue, stop_word };
            launcher.warm_library()?;
            launcher.queue.launches.fill(0);
            let mut capture = |ops| Graph::capture(&stream, || run(&mut launcher, links.as_ref(), ops));
            if forward.is_empty() {
                break;
            }
            let forward = capture(forward)?;
            let sample = (!sample.is_empty()).then(|| capture(sample)).transpose()?;
            self.buckets.push(Bucket { extent, forward, sample, launches: queue.launches });
        }
        Ok(())
    }

    /// Queues the ops that `pick` takes from the program.
    fn run(&mut self, pick: impl FnOnce(&Program) -> &[Op]) -> Result<()> {
        let Self { program, plans, storage, layout, queue, links, .. } = self;
        let stop_word = links.as_ref().map(Links::stop_word).unwrap_or_default();
        run(
            &mut Launcher { program, plans, storage, layout, queue, stop_word },
            links.as_ref(),
            pick(program),
        )
    }

    fn watch(&self) -> Option<Watched> {
        self.links.as_ref().map(Links::watch)
    }

    /// Queues the copy of a valid step, padded to `extent`, and its restores.
    fn upload(&mut self, step: &Step, extent: Extent) -> Result<()> {
        let flight = &mut self.flights[self.forwarded % STEPS_IN_FLIGHT];
        flight.alternatives.clear();
        self.links.as_ref().map_or(Ok(()), |links| links.meet(extent))?;
        self.layout.arrange(extent, &self.plans.attention);
        let bytes = flight.step.bytes();
        let length = self.layout.pack(step, &self.plans.attention, self.limits.blocks as u32, bytes);
        // SAFETY: a flight is left alone until its step has ended.
        unsafe { self.storage.scratch.step.upload(0, &bytes[..length]) }?;

        let Some(vocabulary) = self.program.vocabulary() else { return Ok(()) };
        let asked = step.outputs.iter().map(|output| usize::from(output.logprobs.unwrap_or(0)));
        flight.alternatives.extend(asked.map(|asked| asked.min(vocabulary)));
        self.restore_counts(step, 4 * stride_of(vocabulary))
    }

    fn restore_counts(&mut self, step: &Step, slot_bytes: usize) -> Result<()> {
        let scratch = &self.storage.scratch;
        let staged = self.flights[self.forwarded % STEPS_IN_FLIGHT].history.bytes();
        let mut used = 0;
        for restore in &step.restores {
            let slot = restore.slot.0 as usize * slot_bytes;
            scratch.counts.fill(slot, 0, slot_bytes)?;
            for (range, are_generated) in [(&restore.prompt, 0), (&restore.generated, 1)] {
                for tokens in step.history[range.clone()].chunks(staged.len() / 4) {
                    let length = size_of_val(tokens);
                    if used + length > staged.len() {
                        self.queue.stream.synchronize()?;
                        used = 0;
                    }
                    let piece = &mut staged[used..used + length];
                    piece.copy_from_slice(bytemuck::cast_slice(tokens));
                    // SAFETY: the piece is reused only after the wait above, or by a later step.
                    unsafe { scratch.history.upload(0, piece) }?;
                    used += length;

                    let kernel = &self.plans.count_tokens;
                    let arguments = abi::CountTokens {
                        tokens: scratch.history.pointer(),
                        counts: scratch.counts.pointer().plus(slot),
                        length: tokens.len() as u32,
                        are_generated,
                    };
                    let blocks = tokens.len().div_ceil(kernel.shape.threads as usize);
                    // SAFETY: `Step::validate` has checked the slot and the tokens.
                    unsafe { self.queue.launch(kernel, [blocks, 1, 1], &arguments) }?;
                }
            }
        }
        Ok(())
    }

    /// Queues the copy of the results of the step that has just been sampled.
    fn download(&mut self) -> Result<()> {
        let flight = &mut self.flights[self.sampled % STEPS_IN_FLIGHT];
        let length = flight.alternatives.len() * size_of::<abi::Sampled>();
        // SAFETY: `wait` reads the results only after `done`.
        unsafe { self.storage.scratch.results.download(0, &mut flight.results.bytes()[..length]) }?;
        if let (Some(links), 0) = (&self.links, length) {
            // SAFETY: as above.
            unsafe { links.report(flight.stop_word.bytes()) }?;
        }
        self.sampled += 1;
        flight.done.record()
    }

    fn format_of(&self, precision: Precision) -> DType {
        if precision == Precision::Full { DType::F32 } else { self.program.dtype() }
    }
}

impl Executor for GpuRunner {
    fn forward(&mut self, step: &Step) -> Result<()> {
        let _watched = self.watch();

        let exact = Extent::of(step);
        let fits = |bucket: &Bucket| exact.rows == exact.sequences && exact.rows <= bucket.extent.rows;
        self.bucket = self.buckets.iter().position(fits);
        self.upload(step, self.bucket.map_or(exact, |index| self.buckets[index].extent))?;
        self.forwarded += 1;

        let Some(index) = self.bucket else { return self.run(|program| phases(program).0) };
        let bucket = &self.buckets[index];
        self.replays += 1;
        for (total, launches) in self.queue.launches.iter_mut().zip(&bucket.launches) {
            *total += launches;
        }
        // SAFETY: a valid step has just been uploaded in the layout that the graph was captured with.
        unsafe { bucket.forward.launch() }
    }

    fn sample(&mut self, masks: &Masks) -> Result<()> {
        if !masks.is_empty() {
            self.mask(masks)?;
        }
        let _watched = self.watch();
        match self.bucket.and_then(|index| self.buckets[index].sample.as_ref()) {
            // SAFETY: as in `forward`.
            Some(graph) if !self.layout.is_masked => unsafe { graph.launch() }?,
            _ => self.run(|program| phases(program).1)?,
        }
        self.download()
    }

    fn wait(&mut self, results: &mut Vec<Sampled>) -> Result<()> {
        let _watched = self.watch();
        let flight = &mut self.flights[self.collected % STEPS_IN_FLIGHT];
        flight.done.wait()?;
        let answers: &[abi::Sampled] = bytemuck::cast_slice(flight.results.bytes());
        if let Some(links) = &self.links {
            links.check(match flight.alternatives.is_empty() {
                true => bytemuck::pod_read_unaligned(flight.stop_word.bytes()),
                false => answers[0].stop_word,
            })?;
        }
        self.collected += 1;
        results.clear();
        results.extend(answers.iter().zip(&flight.alternatives).map(|(answer, &top_len)| {
            if answer.chosen.token == NONE {
                return Sampled::default();
            }
            let mut sampled = Sampled {
                token: Some(answer.chosen.token),
                logprob: answer.chosen.value,
                top_len,
                ..Sampled::default()
            };
            for (top, alternative) in sampled.top.iter_mut().zip(&answer.alternatives[..top_len]) {
                *top = (alternative.token, alternative.value);
            }
            sampled
        }));
        Ok(())
    }

    fn profile(&mut self, step: &Step, results: &mut Vec<Sampled>) -> Result<Vec<Duration>> {
        let events = (0..=self.program.ops().len()).map(|_| Event::new(&self.queue.stream, true));
        let events = events.collect::<Result<Vec<_>>>()?;
        let watched = self.watch();
        self.upload(step, Extent::of(step))?;
        self.forwarded += 1;
        events[0].record()?;
        for (index, after) in events[1..].iter().enumerate() {
            self.run(|program| &program.ops()[index..=index])?;
            after.record()?;
        }
        self.download()?;
        drop(watched);
        self.wait(results)?;
        events.windows(2).map(|pair| pair[1].since(&pair[0])).collect()
    }

    fn buffers(&mut self) -> Option<&mut dyn Buffers> {
        Some(self)
    }

    fn form(&self) -> Form {
        self.plans.form(&self.program)
    }

    fn kernels(&self) -> Vec<KernelUse> {
        let used = self.modules.all().iter().zip(&self.queue.launches).filter(|(_, launches)| **launches > 0);
        let calls = self.queue.launches.last().copied().filter(|&calls| calls > 0);
        let library = self.storage.blas.as_ref().zip(calls).map(|(blas, launches)| KernelUse {
            op: OpKind::Linear,
            kernel: blas.library.title().into(),
            form: Form::Tuned,
            launches,
        });
        used.filter_map(|(kernel, &launches)| {
            let name = kernel.shape.name;
            let (op, variant) = match name.split_once('_')? {
                ("linear", variant) => (OpKind::Linear, variant),
                ("attention", variant) => (OpKind::Attention, variant),
                _ => return None,
            };
            let form = if variant.starts_with("plain") { Form::Plain } else { Form::Tuned };
            Some(KernelUse { op, kernel: name.to_owned(), form, launches })
        })
        .chain(library)
        .collect()
    }

    fn graph_replays(&self) -> Option<u64> {
        Some(self.replays)
    }

    fn collectives(&self) -> Option<String> {
        self.links.as_ref().map(Links::description)
    }
}

impl GpuRunner {
    fn mask(&mut self, masks: &Masks) -> Result<()> {
        let outputs = self.flights[self.sampled % STEPS_IN_FLIGHT].alternatives.len();
        let masked = masks.each();
        let _watched = self.watch();
        let (staging, uploaded) = &mut self.masks;
        uploaded.wait()?;
        let bytes = &mut staging.bytes()[..4 * (outputs + masks.words.len())];
        let (starts, words) = bytemuck::cast_slice_mut::<_, u32>(bytes).split_at_mut(outputs);
        starts.fill(NONE);
        for (number, (output, mask)) in masked.enumerate() {
            starts[output] = (outputs + number * mask.len()) as u32;
        }
        words.copy_from_slice(&masks.words);
        // SAFETY: the bytes are not touched again until `uploaded` has been reached.
        unsafe { self.storage.scratch.masks.upload(0, bytes) }?;
        self.layout.is_masked = true;
        uploaded.record()
    }
}

impl Buffers for GpuRunner {
    fn write(&mut self, id: BufferId, values: &[f32]) -> Result<()> {
        let buffer = self.program.buffers()[id.index()];
        let (rows, capacity) = (values.len() / buffer.width, row_capacity(buffer, &self.limits));
        // The rows that pad a step to its graph are inputs too.
        let padded = self.buckets.iter().map(|bucket| bucket.extent.rows).max().unwrap_or(0);
        let mut bytes = vec![0; rows.max(padded.min(capacity)) * row_bytes(buffer)];
        let (format, scale) = (self.format_of(buffer.precision), self.plans.scale_of(buffer.precision));
        for (row, out) in values.chunks(buffer.width).zip(bytes.chunks_mut(row_bytes(buffer))) {
            let scaled: Vec<f32> = row.iter().map(|value| value * scale).collect();
            format.encode(&scaled, &mut out[..row.len() * format.size()]);
        }
        self.storage.scratch.buffers[id.index()].write(&bytes)
    }

    fn read(&mut self, id: BufferId, rows: usize) -> Result<Vec<f32>> {
        let buffer = self.program.buffers()[id.index()];
        let mut bytes = vec![0; rows * row_bytes(buffer)];
        self.storage.scratch.buffers[id.index()].read(&mut bytes)?;
        let (format, scale) = (self.format_of(buffer.precision), self.plans.scale_of(buffer.precision));
        let mut values = vec![0.0; rows * buffer.width];
        for (row, stored) in values.chunks_mut(buffer.width).zip(bytes.chunks(row_bytes(buffer))) {
            format.decode(&stored[..row.len() * format.size()], row);
        }
        values.iter_mut().for_each(|value| *value /= scale);
        Ok(values)
    }
}

impl Drop for GpuRunner {
    /// Steps in flight may be waiting for other ranks, so the first wait is one that is watched.
    fn drop(&mut self) {
        let _watched = self.watch();
        let _ = self.queue.stream.synchronize();
    }
}
