//! `Sample`, with what each slot keeps between steps, and the copies that serve it: masks and penalty history
//! up, and results down.

use everyarch_backend_api::ops::Sample;
use everyarch_backend_api::{Masks, Result, Rows, STEPS_IN_FLIGHT, Sampled, Step};

use crate::abi::{self, CountTokensArguments, HELD, NONE, SampleArguments, stride_of};
use crate::device::{Allocation, DevicePointer, Event, Kernel, Queue, Staging};
use crate::links::Links;
use crate::lowering::{Launcher, Lowered, Lowering, State};

pub(super) fn lower(op: Sample, cx: &mut Lowering<'_>) -> Result<Lowered> {
    let (kernel, logits) = (cx.kernel("sample")?, cx.value(op.logits));
    cx.state::<Sampler>()?.arguments.logits = logits;
    Ok(Lowered::new(move |launcher| launcher.states.get::<Sampler>().launch(&kernel, launcher)))
}

/// The last token that was drawn into each slot.
pub(super) struct LastTokens(pub(super) Allocation);

impl State for LastTokens {
    fn new(cx: &mut Lowering<'_>) -> Result<Self> {
        cx.allocator.zeroed(4 * cx.target.limits.sequences).map(Self)
    }
}

/// The host's side of one step in flight, which is left alone until that step has ended.
struct Flight {
    history: Staging,
    results: Staging,
    /// How many alternatives each output will have.
    alternatives: Vec<usize>,
}

/// The executor tells it of each step, by the index of its flight.
pub(crate) struct Sampler {
    arguments: SampleArguments,
    count_tokens: Kernel,
    recall_logits: Kernel,
    counts: Allocation,
    _held_logits: Allocation,
    history: Allocation,
    masks: Allocation,
    results: Allocation,
    /// Whether masks have been uploaded for this step.
    is_masked: bool,
    /// These two are empty while memory is only planned.
    flights: Vec<Flight>,
    /// With the end of their last upload.
    staged_masks: Option<(Staging, Event)>,
}

impl State for Sampler {
    fn new(cx: &mut Lowering<'_>) -> Result<Self> {
        let (limits, vocabulary) = (cx.target.limits, cx.program.vocabulary().unwrap_or(0));
        let slots_bytes = limits.sequences * 4 * stride_of(vocabulary);
        // What one step can upload without waiting for the device.
        let history_bytes = 4 * (limits.context + limits.tokens);
        // A place for each output, and the words of each draw.
        let mask_bytes =
            4 * (limits.outputs + limits.outputs.min(limits.sequences) * vocabulary.div_ceil(32));
        let result_bytes = limits.outputs * size_of::<abi::Sampled>();
        let (counts, held_logits) = (cx.allocator.scratch(slots_bytes)?, cx.allocator.scratch(slots_bytes)?);
        let (masks, results) = (cx.allocator.scratch(mask_bytes)?, cx.allocator.zeroed(result_bytes)?);
        let stream = cx.allocator.stream.clone();
        let flight = |stream| Flight {
            history: Staging::new(stream, history_bytes),
            results: Staging::new(stream, result_bytes),
            alternatives: Vec::with_capacity(limits.outputs),
        };
        let staged_masks =
            |stream| Event::new(stream, false).map(|event| (Staging::new(stream, mask_bytes), event));
        Ok(Self {
            arguments: SampleArguments {
                counts: counts.pointer(),
                held_logits: held_logits.pointer(),
                last_tokens: cx.state::<LastTokens>()?.0.pointer(),
                results: results.pointer(),
                vocabulary: vocabulary as u32,
                ..Default::default()
            },
            count_tokens: cx.kernel("count_tokens")?,
            recall_logits: cx.kernel("recall_logits")?,
            counts,
            _held_logits: held_logits,
            history: cx.allocator.scratch(history_bytes)?,
            masks,
            results,
            is_masked: false,
            flights: stream.iter().cycle().take(STEPS_IN_FLIGHT).map(flight).collect(),
            staged_masks: stream.as_ref().map(staged_masks).transpose()?,
        })
    }
}

impl Sampler {
    fn launch(&self, kernel: &Kernel, launcher: &mut Launcher<'_>) -> Result<()> {
        let upload = launcher.upload;
        let arguments = SampleArguments {
            outputs: upload.at(upload.outputs),
            biases: upload.at(upload.tail),
            masks: if self.is_masked { self.masks.pointer() } else { DevicePointer::default() },
            stop: launcher.links.map(Links::stop_word).unwrap_or_default(),
            ..self.arguments
        };
        launcher.launch(kernel, [launcher.rows(Rows::Outputs), 1, 1], &arguments)
    }

    /// Queues all that a redraw does before it samples.
    pub(crate) fn recall(&self, launcher: &mut Launcher<'_>) -> Result<()> {
        self.launch(&self.recall_logits, launcher)
    }

    /// Notes what a step asks for, and queues its restores.
    pub(crate) fn begin(&mut self, step: &Step, flight: usize, queue: &mut Queue) -> Result<()> {
        let (Flight { history, alternatives, .. }, vocabulary) =
            (&mut self.flights[flight], self.arguments.vocabulary as usize);
        self.is_masked = false;
        alternatives.clear();
        alternatives
            .extend(step.outputs.iter().map(|output| vocabulary.min(output.logprobs.unwrap_or(0).into())));

        let (staged, slot_bytes, mut used) = (history.bytes(), 4 * stride_of(vocabulary), 0);
        for restore in &step.restores {
            let slot = restore.slot.0 as usize * slot_bytes;
            self.counts.fill(slot, 0, slot_bytes)?;
            for (range, are_generated) in [(&restore.prompt, 0), (&restore.generated, 1)] {
                for tokens in step.history[range.clone()].chunks(staged.len() / 4) {
                    let length = size_of_val(tokens);
                    if used + length > staged.len() {
                        queue.stream.synchronize()?;
                        used = 0;
                    }
                    let piece = &mut staged[used..used + length];
                    piece.copy_from_slice(bytemuck::cast_slice(tokens));
                    // SAFETY: the piece is reused only after the wait above, or by a later step.
                    unsafe { self.history.upload(0, piece) }?;
                    used += length;

                    let kernel = &self.count_tokens;
                    let arguments = CountTokensArguments {
                        tokens: self.history.pointer(),
                        counts: self.counts.pointer().plus(slot),
                        length: tokens.len() as u32,
                        are_generated,
                    };
                    let blocks = tokens.len().div_ceil(kernel.threads());
                    // SAFETY: the `Runner` has checked the slot and the tokens.
                    unsafe { queue.launch(kernel, [blocks, 1, 1], &arguments) }?;
                }
            }
        }
        Ok(())
    }

    /// Queues the copy of a step's masks, which the launches after it then follow.
    pub(crate) fn mask(&mut self, masks: &Masks, flight: usize) -> Result<()> {
        let outputs = self.flights[flight].alternatives.len();
        let (staging, uploaded) = self.staged_masks.as_mut().expect("a program that runs has a stream");
        uploaded.wait()?;
        let bytes = &mut staging.bytes()[..4 * (outputs + masks.words.len())];
        let (starts, words) = bytemuck::cast_slice_mut::<_, u32>(bytes).split_at_mut(outputs);
        starts.fill(NONE);
        masks.held.iter().for_each(|&output| starts[output] = HELD);
        for (number, (output, mask)) in masks.each().enumerate() {
            starts[output] = (outputs + number * mask.len()) as u32;
        }
        words.copy_from_slice(&masks.words);
        // SAFETY: the bytes are not touched again until `uploaded` has been reached.
        unsafe { self.masks.upload(0, bytes) }?;
        self.is_masked = true;
        uploaded.record()
    }

    /// Queues the copy of a step's results, and says whether it has any.
    pub(crate) fn download(&mut self, flight: usize) -> Result<bool> {
        let Flight { results, alternatives, .. } = &mut self.flights[flight];
        let length = alternatives.len() * size_of::<abi::Sampled>();
        // SAFETY: `collect` reads them only once the step has ended.
        unsafe { self.results.download(0, &mut results.bytes()[..length]) }.map(|()| length > 0)
    }

    /// Appends the results of a step that has ended. If it has any, they bring the ranks' stop word.
    pub(crate) fn collect(&mut self, flight: usize, samples: &mut Vec<Sampled>) -> Option<u32> {
        let Flight { results, alternatives, .. } = &mut self.flights[flight];
        let answers: &[abi::Sampled] = &bytemuck::cast_slice(results.bytes())[..alternatives.len()];
        samples.extend(answers.iter().zip(&*alternatives).map(|(answer, &top_len)| {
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
        answers.first().map(|answer| answer.stop_word)
    }
}
