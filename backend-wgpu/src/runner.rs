//! Runs steps: one submission for `forward` and one for `sample`, with two steps in flight.

use std::sync::Arc;
use std::time::Duration;

use everyarch_backend_api::{
    BufferId, Buffers, Error, ErrorKind, Executor, Form, KernelUse, Limits, Masks, OpKind, Program, Result,
    STEPS_IN_FLIGHT, Sampled, Step, Weights,
};
use wgpu::{CommandEncoder, SubmissionIndex};

use crate::feed::{Section, Staging};
use crate::gpu::{Gpu, Mapping, failed};
use crate::launch::{Extent, Launch};
use crate::layout::Layout;
use crate::plan::{Choices, Plan, Tensors};
use crate::profile;
use crate::sampler::{self, Answer, Question};
use crate::tensor::Tensor;

/// What one step in flight has to itself.
struct Flight {
    staging: Staging,
    readback: wgpu::Buffer,
    /// One for each answer that is coming.
    questions: Vec<Question>,
    /// Its last submission so far.
    submission: Option<SubmissionIndex>,
    answered: Option<Mapping>,
}

pub(crate) struct WgpuRunner {
    gpu: Arc<Gpu>,
    program: Program,
    tensors: Tensors,
    plan: Plan,
    /// The work of the step last given to `forward`.
    extent: Extent,
    /// One slot's counts, on their way to the device.
    counts: Vec<u32>,
    flights: Vec<Flight>,
    /// How many steps have been through `forward`, `sample` and `wait`.
    begun: usize,
    sampled: usize,
    ended: usize,
}

fn record(encoder: &mut CommandEncoder, ops: &mut [Vec<Launch>], extent: &Extent) {
    let mut pass = encoder.begin_compute_pass(&Default::default());
    ops.iter_mut().flatten().for_each(|launch| launch.record(&mut pass, extent));
}

impl WgpuRunner {
    pub(crate) fn new(
        gpu: &Arc<Gpu>,
        program: &Program,
        weights: Weights<'_>,
        limits: &Limits,
        layout: &Layout,
        choices: Choices,
    ) -> Result<Self> {
        layout.check_cache_parts(gpu)?;
        gpu.checked(|| {
            let tensors = Tensors::new(gpu, program, limits, layout, weights)?;
            let encoder = gpu.encoder();
            let flights = (0..STEPS_IN_FLIGHT).map(|_| {
                Ok(Flight {
                    staging: Staging::new(gpu, &layout.feed, &encoder)?,
                    readback: gpu.readback(layout.answer_bytes)?,
                    questions: Vec::with_capacity(limits.outputs),
                    submission: None,
                    answered: None,
                })
            });
            let flights = flights.collect::<Result<_>>()?;
            gpu.run(encoder)?;
            Ok(Self {
                gpu: gpu.clone(),
                program: program.clone(),
                plan: Plan::new(gpu, program, &tensors, choices)?,
                tensors,
                extent: Extent::default(),
                counts: vec![0; program.vocabulary().unwrap_or(0)],
                flights,
                begun: 0,
                sampled: 0,
                ended: 0,
            })
        })
    }

    /// How many ops come before `Sample`.
    fn forward_ops(&self) -> usize {
        self.plan.ops.len() - usize::from(self.program.vocabulary().is_some())
    }

    /// An encoder that starts by putting `step` on the device.
    fn upload(&mut self, step: &Step) -> Result<CommandEncoder> {
        if let Some(counts) = &self.tensors.counts {
            for restore in &step.restores {
                sampler::count(restore, &step.history, &mut self.counts);
                counts.write(&self.gpu, restore.slot.0 as usize, bytemuck::cast_slice(&self.counts));
            }
        }
        let mut encoder = self.gpu.encoder();
        self.tensors.feed.describe(&self.program, &self.plan.tilings, step, &mut self.extent);
        let flight = &mut self.flights[self.begun % STEPS_IN_FLIGHT];
        self.tensors.feed.upload(&mut flight.staging, &mut encoder)?;
        flight.questions.clear();
        if self.program.vocabulary().is_some() {
            flight.questions.extend(step.outputs.iter().map(Question::new));
        }
        Ok(encoder)
    }

    /// Queues the ops from `first` on for the step that awaits its draws, and the copy of its answers.
    fn answer(&mut self, first: usize) -> Result<()> {
        let flight = &mut self.flights[self.sampled % STEPS_IN_FLIGHT];
        self.sampled += 1;
        if flight.questions.is_empty() {
            return Ok(());
        }
        self.gpu.checked(|| {
            let mut encoder = self.gpu.encoder();
            record(&mut encoder, &mut self.plan.ops[first..], &self.extent);
            let bytes = (flight.questions.len() * size_of::<Answer>()) as u64;
            encoder.copy_buffer_to_buffer(&self.tensors.answers, 0, &flight.readback, 0, bytes);
            flight.answered = Some(Mapping::after(&encoder, &flight.readback, wgpu::MapMode::Read, bytes));
            flight.submission = Some(self.gpu.submit(encoder)?);
            Ok(())
        })
    }

    fn at_rest(&self, buffer: BufferId) -> (&Tensor, usize) {
        (&self.tensors.buffers[buffer.index()], self.program.buffers()[buffer.index()].width)
    }

    fn roles(&self) -> impl Iterator<Item = (&Launch, (OpKind, Form))> {
        self.plan.ops.iter().flatten().filter_map(|launch| Some((launch, launch.call.kernel.role()?)))
    }
}

impl Executor for WgpuRunner {
    fn forward(&mut self, step: &Step) -> Result<()> {
        let (gpu, ops) = (self.gpu.clone(), self.forward_ops());
        gpu.checked(|| {
            let mut encoder = self.upload(step)?;
            record(&mut encoder, &mut self.plan.ops[..ops], &self.extent);
            self.flights[self.begun % STEPS_IN_FLIGHT].submission = Some(gpu.submit(encoder)?);
            self.begun += 1;
            Ok(())
        })
    }

    fn sample(&mut self, masks: &Masks) -> Result<()> {
        if !masks.held.is_empty() {
            return Err(Error::new(ErrorKind::Unsupported, "the wgpu backend does not hold logits"));
        }
        if masks.is_empty() {
            return self.answer(self.forward_ops());
        }
        let questions = &mut self.flights[self.sampled % STEPS_IN_FLIGHT].questions;
        let masked = masks.each();
        for (number, (output, words)) in masked.enumerate() {
            questions[output].mask = (number * words.len()) as u32;
        }
        // The queue makes these writes after all that has been submitted, and before the draws.
        let (queue, tensors) = (&self.gpu.queue, &self.tensors);
        self.gpu.checked(|| {
            queue.write_buffer(tensors.feed.buffer(Section::Questions), 0, bytemuck::cast_slice(questions));
            queue.write_buffer(&tensors.masks, 0, bytemuck::cast_slice(&masks.words));
            Ok(())
        })?;
        self.answer(self.forward_ops())
    }

    fn wait(&mut self, results: &mut Vec<Sampled>) -> Result<()> {
        let flight = &mut self.flights[self.ended % STEPS_IN_FLIGHT];
        self.ended += 1;
        results.clear();
        self.gpu.checked(|| {
            flight.submission.take().map_or(Ok(()), |submission| self.gpu.wait(submission))?;
            let Some(answered) = flight.answered.take() else { return Ok(()) };
            answered.finish()?;
            let bytes = (flight.questions.len() * size_of::<Answer>()) as u64;
            let view = flight.readback.get_mapped_range(..bytes).map_err(failed)?;
            let answers = bytemuck::cast_slice::<u8, Answer>(&view).iter().zip(&flight.questions);
            results.extend(answers.map(|(answer, question)| answer.to_sampled(question, self.counts.len())));
            drop(view);
            flight.readback.unmap();
            Ok(())
        })
    }

    fn profile(&mut self, step: &Step, results: &mut Vec<Sampled>) -> Result<Vec<Duration>> {
        let gpu = self.gpu.clone();
        let times = gpu.checked(|| {
            gpu.run(self.upload(step)?)?;
            profile::time_ops(&gpu, &mut self.plan.ops, &self.extent)
        })?;
        self.begun += 1;
        self.answer(self.plan.ops.len())?;
        self.wait(results)?;
        Ok(times)
    }

    fn buffers(&mut self) -> Option<&mut dyn Buffers> {
        Some(self)
    }

    fn form(&self) -> Form {
        if self.roles().any(|(_, (_, form))| form == Form::Plain) { Form::Plain } else { Form::Tuned }
    }

    fn kernels(&self) -> Vec<KernelUse> {
        let mut uses: Vec<KernelUse> = Vec::new();
        for (launch, (op, form)) in self.roles().filter(|(launch, _)| launch.count > 0) {
            let name = launch.call.kernel.name();
            match uses.iter_mut().find(|known| known.kernel == name) {
                Some(known) => known.launches += launch.count,
                None => uses.push(KernelUse { op, kernel: name.into(), form, launches: launch.count }),
            }
        }
        uses
    }
}

impl Buffers for WgpuRunner {
    fn write(&mut self, buffer: BufferId, values: &[f32]) -> Result<()> {
        let rows = values.len() / self.at_rest(buffer).1;
        let (tensor, width) = self.at_rest(buffer);
        let stride = tensor.split.row_bytes / size_of::<f32>();
        let mut padded = vec![0f32; rows * stride];
        for (place, row) in padded.chunks_exact_mut(stride).zip(values.chunks_exact(width)) {
            place[..width].copy_from_slice(row);
        }
        self.gpu.checked(|| {
            for (part, values) in tensor.parts.iter().zip(padded.chunks(tensor.split.part_rows * stride)) {
                tensor.write(&self.gpu, part.rows.start, bytemuck::cast_slice(values));
            }
            self.gpu.run(self.gpu.encoder())
        })
    }

    fn read(&mut self, buffer: BufferId, rows: usize) -> Result<Vec<f32>> {
        let (tensor, width) = self.at_rest(buffer);
        let row_bytes = tensor.split.row_bytes;
        self.gpu.checked(|| {
            let mut values = Vec::with_capacity(rows * width);
            for part in tensor.parts.iter().take_while(|part| part.rows.start < rows) {
                let bytes = part.within(rows).len() * row_bytes;
                let padded: Vec<f32> = self.gpu.download(self.gpu.encoder(), &part.buffer, bytes)?;
                values
                    .extend(padded.chunks_exact(row_bytes / size_of::<f32>()).flat_map(|row| &row[..width]));
            }
            Ok(values)
        })
    }
}
