//! Runs steps: one submission for `forward` and one for `sample`, with two steps in flight.

use std::sync::Arc;
use std::time::Duration;

use everyarch_backend_api::{
    BufferId, Buffers, Executor, Form, KernelUse, Limits, Masks, OpKind, Program, Result, STEPS_IN_FLIGHT,
    Sampled, Settings, Shard, Step,
};
use wgpu::{CommandEncoder, SubmissionIndex};

use crate::feed::{Section, Staging};
use crate::gpu::{Gpu, Mapping, failed};
use crate::launch::{Extent, Launch};
use crate::memory_plan::MemoryPlan;
use crate::ops::{Lowered, SampleParams, SampleResult, count_tokens};
use crate::profile;
use crate::storage::Storage;
use crate::tensor::Tensor;

/// What one step in flight has to itself.
struct InFlight {
    staging: Staging,
    readback: wgpu::Buffer,
    /// One for each result that is coming.
    params: Vec<SampleParams>,
    /// Its last submission so far.
    submission: Option<SubmissionIndex>,
    results: Option<Mapping>,
}

pub(crate) struct WgpuExecutor {
    gpu: Arc<Gpu>,
    program: Program,
    storage: Storage,
    lowered: Lowered,
    /// The work of the step last given to `forward`.
    extent: Extent,
    /// That step's (output, slot) pairs whose logits must be in the slot once it has sampled.
    kept: Vec<(usize, usize)>,
    /// One slot's counts, on their way to the device.
    counts: Vec<u32>,
    steps: Vec<InFlight>,
    /// How many steps have been through `sample`, and through `wait`.
    sampled: usize,
    ended: usize,
}

fn record(encoder: &mut CommandEncoder, ops: &mut [Vec<Launch>], extent: &Extent) {
    let mut pass = encoder.begin_compute_pass(&Default::default());
    ops.iter_mut().flatten().for_each(|launch| launch.record(&mut pass, extent));
}

impl WgpuExecutor {
    pub(crate) fn new(
        gpu: &Arc<Gpu>,
        Shard { program, weights }: Shard<'_>,
        limits: &Limits,
        plan: &MemoryPlan,
        settings: Settings,
        faulty: &[OpKind],
    ) -> Result<Self> {
        gpu.checked(|| {
            let storage = Storage::new(gpu, program, limits, plan, weights)?;
            let encoder = gpu.encoder();
            let steps = (0..STEPS_IN_FLIGHT).map(|_| {
                Ok(InFlight {
                    staging: Staging::new(gpu, &plan.feed, &encoder)?,
                    readback: gpu.readback(plan.result_bytes)?,
                    params: Vec::with_capacity(limits.outputs),
                    submission: None,
                    results: None,
                })
            });
            let steps = steps.collect::<Result<_>>()?;
            gpu.run(encoder)?;
            Ok(Self {
                gpu: gpu.clone(),
                program: program.clone(),
                lowered: Lowered::new(gpu, program, &storage, settings, faulty)?,
                storage,
                extent: Extent::default(),
                kept: Vec::with_capacity(limits.sequences),
                counts: vec![0; program.vocabulary().unwrap_or(0)],
                steps,
                sampled: 0,
                ended: 0,
            })
        })
    }

    /// How many ops come before `Sample`.
    fn forward_ops(&self) -> usize {
        self.lowered.ops.len() - usize::from(self.program.logits().is_some())
    }

    /// The outputs' logits and the slots', if the program samples.
    fn logits(&self) -> Option<(&Tensor, &Tensor)> {
        let buffer = self.program.buffer(self.program.logits()?);
        Some((&self.storage.buffers[buffer.index()], &self.storage.slots.as_ref()?.logits))
    }

    /// An encoder that starts by putting `step` on the device.
    fn upload(&mut self, step: &Step) -> Result<CommandEncoder> {
        if let Some(slots) = &self.storage.slots {
            for restore in &step.restores {
                count_tokens(restore, &step.history, &mut self.counts);
                slots.counts.write(&self.gpu, restore.slot.0 as usize, bytemuck::cast_slice(&self.counts));
            }
        }
        let mut encoder = self.gpu.encoder();
        self.storage.feed.describe(&self.program, &self.lowered.tilings, step, &mut self.extent);
        let flight = &mut self.steps[self.sampled % STEPS_IN_FLIGHT];
        self.storage.feed.upload(&mut flight.staging, &mut encoder)?;
        flight.params.clear();
        if self.program.logits().is_some() {
            flight.params.extend(step.outputs.iter().map(SampleParams::new));
        }
        self.kept.clear();
        Ok(encoder)
    }

    /// Records the copy of each redraw's logits from its slot. The draw works in the slot's row, so they are
    /// put back after it.
    fn recall_logits(&mut self, step: &Step, encoder: &mut CommandEncoder) {
        self.kept.extend(step.outputs.iter().map(|output| output.slot.0 as usize).enumerate());
        if let Some((logits, slots)) = self.logits() {
            self.kept.iter().for_each(|&(output, slot)| slots.copy_row(encoder, slot, logits, output));
        }
    }

    /// The queue makes these writes after all that has been submitted, and before the draws.
    fn write_masks(&mut self, masks: &Masks) -> Result<()> {
        let params = &mut self.steps[self.sampled % STEPS_IN_FLIGHT].params;
        for (number, (output, words)) in masks.each().enumerate() {
            params[output].mask = (number * words.len()) as u32;
        }
        self.kept.extend(masks.held.iter().map(|&output| (output, params[output].hold())));
        let (queue, storage) = (&self.gpu.queue, &self.storage);
        self.gpu.checked(|| {
            queue.write_buffer(storage.feed.buffer(Section::SampleParams), 0, bytemuck::cast_slice(params));
            queue.write_buffer(&storage.masks, 0, bytemuck::cast_slice(&masks.words));
            Ok(())
        })
    }

    /// Queues the ops from `first` on for the step that awaits its draws, and the copy of its results.
    fn finish(&mut self, first: usize) -> Result<()> {
        let (gpu, index) = (self.gpu.clone(), self.sampled % STEPS_IN_FLIGHT);
        self.sampled += 1;
        if self.steps[index].params.is_empty() {
            return Ok(());
        }
        gpu.checked(|| {
            let mut encoder = gpu.encoder();
            record(&mut encoder, &mut self.lowered.ops[first..], &self.extent);
            if let Some((logits, slots)) = self.logits() {
                self.kept
                    .iter()
                    .for_each(|&(output, slot)| logits.copy_row(&mut encoder, output, slots, slot));
            }
            let flight = &mut self.steps[index];
            let bytes = (flight.params.len() * size_of::<SampleResult>()) as u64;
            encoder.copy_buffer_to_buffer(&self.storage.results, 0, &flight.readback, 0, bytes);
            flight.results = Some(Mapping::after(&encoder, &flight.readback, wgpu::MapMode::Read, bytes));
            flight.submission = Some(gpu.submit(encoder)?);
            Ok(())
        })
    }

    /// A buffer's tensor, and its width without padding.
    fn buffer(&self, buffer: BufferId) -> (&Tensor, usize) {
        (&self.storage.buffers[buffer.index()], self.program.buffers()[buffer.index()].width)
    }
}

impl Executor for WgpuExecutor {
    fn forward(&mut self, step: &Step) -> Result<()> {
        let (gpu, ops) = (self.gpu.clone(), self.forward_ops());
        gpu.checked(|| {
            let mut encoder = self.upload(step)?;
            if step.is_redraw() {
                self.recall_logits(step, &mut encoder);
            } else {
                record(&mut encoder, &mut self.lowered.ops[..ops], &self.extent);
            }
            self.steps[self.sampled % STEPS_IN_FLIGHT].submission = Some(gpu.submit(encoder)?);
            Ok(())
        })
    }

    fn sample(&mut self, masks: &Masks) -> Result<()> {
        if !masks.is_empty() {
            self.write_masks(masks)?;
        }
        self.finish(self.forward_ops())
    }

    fn wait(&mut self, samples: &mut Vec<Sampled>) -> Result<()> {
        let flight = &mut self.steps[self.ended % STEPS_IN_FLIGHT];
        self.ended += 1;
        samples.clear();
        self.gpu.checked(|| {
            flight.submission.take().map_or(Ok(()), |submission| self.gpu.wait(submission))?;
            let Some(mapping) = flight.results.take() else { return Ok(()) };
            mapping.finish()?;
            let bytes = (flight.params.len() * size_of::<SampleResult>()) as u64;
            let view = flight.readback.get_mapped_range(..bytes).map_err(failed)?;
            let results = bytemuck::cast_slice::<u8, SampleResult>(&view).iter().zip(&flight.params);
            samples.extend(results.map(|(result, params)| result.to_sampled(params, self.counts.len())));
            drop(view);
            flight.readback.unmap();
            Ok(())
        })
    }

    fn profile(&mut self, step: &Step, samples: &mut Vec<Sampled>) -> Result<Vec<Duration>> {
        let gpu = self.gpu.clone();
        let times = gpu.checked(|| {
            gpu.run(self.upload(step)?)?;
            profile::time_ops(&gpu, &mut self.lowered.ops, &self.extent)
        })?;
        self.finish(self.lowered.ops.len())?;
        self.wait(samples)?;
        Ok(times)
    }

    fn buffers(&mut self) -> Option<&mut dyn Buffers> {
        Some(self)
    }

    fn form(&self) -> Form {
        let is_plain = self.lowered.ops.iter().flatten().any(|launch| launch.form == Some(Form::Plain));
        if is_plain { Form::Plain } else { Form::Tuned }
    }

    fn kernels(&self) -> Vec<KernelUse> {
        let mut uses: Vec<KernelUse> = Vec::new();
        for (op, launches) in self.program.ops().iter().zip(&self.lowered.ops) {
            for &Launch { kernel, form, count, .. } in launches.iter().filter(|launch| launch.count > 0) {
                let Some(form) = form else { continue };
                match uses.iter_mut().find(|known| known.kernel == kernel) {
                    Some(known) => known.launches += count,
                    None => {
                        uses.push(KernelUse { op: op.kind(), kernel: kernel.into(), form, launches: count })
                    }
                }
            }
        }
        uses
    }
}

impl Buffers for WgpuExecutor {
    fn write(&mut self, buffer: BufferId, values: &[f32]) -> Result<()> {
        let (tensor, width) = self.buffer(buffer);
        let stride = tensor.split.row_bytes / size_of::<f32>();
        let mut padded = vec![0f32; values.len() / width * stride];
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
        let (tensor, width) = self.buffer(buffer);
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
