//! `Sample`, as [`everyarch_backend_api::sampling`] defines it. Each row is one task, made of
//! vector passes over the vocabulary; only the few tokens that a pass singles out get scalar work.

mod draw;
mod slots;

use everyarch_backend_api::ops::Sample;
use everyarch_backend_api::{Choice, Output, Result, Sampled, Step, TokenId};

use self::slots::Slots;
use super::{Launch, Lower, Needs, Target};
use crate::executor::Device;
use crate::format::Format;
use crate::memory::{Disjoint, carve};
use crate::simd::{LANES, Lanes, Simd, set_lanes};

/// Vectors that are summed in f32 before the sum moves to f64, where small weights are not lost.
const SUM_VECTORS: usize = 64;

impl Lower for Sample {
    type State = Slots;

    /// A row's logits, and two more rows for the draw.
    fn needs(&self, target: Target<'_>) -> Needs {
        Needs {
            thread_scratch: 3 * target.program.shape(self.logits).width.div_ceil(LANES),
            ..Needs::default()
        }
    }

    fn run<S: Simd, F: Format>(
        &self,
        slots: &mut Slots,
        device: &mut Device<S, F>,
        Launch { step, masks, samples, .. }: Launch<'_>,
    ) -> Result<()> {
        let Device { simd, threads, values, last_tokens, .. } = device;
        let (s, logits, vocabulary) = (*simd, &mut *values.get_mut(self.logits), values.width(self.logits));
        let is_held = |row: usize| masks.held.binary_search(&row).is_ok();
        for (row, (output, logits)) in
            step.outputs.iter().zip(logits.chunks_exact_mut(vocabulary)).enumerate()
        {
            if step.is_redraw() {
                logits.copy_from_slice(slots.held(output.slot));
            } else if is_held(row) {
                slots.held(output.slot).copy_from_slice(logits);
            }
        }
        slots.restore(step);
        samples.resize(step.outputs.len(), Sampled::default());
        let answers = Disjoint::new(samples);
        threads.run(step.outputs.len(), |row, scratch| {
            if is_held(row) {
                return;
            }
            let (logits, words) = (&logits[row * vocabulary..][..vocabulary], vocabulary.div_ceil(32));
            let mask =
                masks.outputs.binary_search(&row).map_or(&[][..], |at| &masks.words[at * words..][..words]);
            let answer = s.enter(
                #[inline(always)]
                || answer(s, step, slots, &step.outputs[row], mask, logits, scratch),
            );
            // SAFETY: each row is one task.
            unsafe { answers.part(row, 1)[0] = answer.unwrap_or_default() };
        })?;
        for (row, (output, sample)) in step.outputs.iter().zip(samples).enumerate() {
            if let (Choice::Draw(sampling), false) = (&output.choice, is_held(row)) {
                last_tokens[output.slot.0 as usize] = sample.token.unwrap_or(0);
                slots.record(output.slot, sample.token, sampling);
            }
        }
        Ok(())
    }
}

#[inline(always)]
fn answer<S: Simd>(
    s: S,
    step: &Step,
    slots: &Slots,
    output: &Output,
    mask: &[u32],
    logits: &[f32],
    mut scratch: &mut [Lanes],
) -> Option<Sampled> {
    let row = carve(&mut scratch, logits.len().div_ceil(LANES));
    // Any finite value times 0 is 0, and anything else gives NaN.
    let mut zeros = s.splat(0.0);
    for (out, values) in row.iter_mut().zip(logits.chunks(LANES)) {
        let values = s.load_front(values, 0.0);
        zeros = s.mul_add(values, s.splat(0.0), zeros);
        *out = s.lanes(values);
    }
    if s.sum(zeros).is_nan() {
        return None;
    }
    row.as_flattened_mut()[logits.len()..].fill(f32::NEG_INFINITY);

    let mut answer = Sampled::default();
    let mut softmax = None;
    if let Some(alternatives) = output.logprobs {
        let (largest, log_total) = *softmax.insert(normaliser(s, row));
        answer.top_len = logits.len().min(alternatives.into());
        likeliest(s, row, &mut answer.top[..answer.top_len]);
        for (_, logit) in &mut answer.top[..answer.top_len] {
            *logit = (*logit - largest) - log_total;
        }
    }
    let token = match &output.choice {
        Choice::Score(token) => *token,
        Choice::Draw(sampling) => {
            let adjusted = row.as_flattened_mut();
            for bias in &step.biases[output.biases.clone()] {
                adjusted[bias.token as usize] += bias.value;
            }
            slots.penalise(output.slot, sampling, adjusted);
            forbid(mask, row);
            draw::draw(s, sampling, output.position, row, scratch)?
        }
    };
    answer.token = Some(token);
    if let Some((largest, log_total)) = softmax {
        answer.logprob = (logits[token as usize] - largest) - log_total;
    }
    Some(answer)
}

/// Gives minus infinity to each token whose bit is clear. An empty mask forbids nothing.
#[inline(always)]
fn forbid(mask: &[u32], row: &mut [Lanes]) {
    for (word, vectors) in mask.iter().zip(row.chunks_mut(2)) {
        for (half, logits) in vectors.iter_mut().enumerate() {
            for (lane, logit) in logits.iter_mut().enumerate() {
                *logit = if word >> (half * LANES) & 1 << lane == 0 { f32::NEG_INFINITY } else { *logit };
            }
        }
    }
}

#[inline(always)]
fn largest<S: Simd>(s: S, row: &[Lanes]) -> f32 {
    let mut largest = s.splat(f32::NEG_INFINITY);
    for values in row {
        largest = s.max(s.load(values), largest);
    }
    s.largest(largest)
}

/// The largest logit, and the logarithm of the softmax's denominator relative to it.
#[inline(always)]
fn normaliser<S: Simd>(s: S, row: &[Lanes]) -> (f32, f32) {
    let (largest, mut total) = (largest(s, row), 0.0);
    for part in row.chunks(SUM_VECTORS) {
        let mut sum = s.splat(0.0);
        for values in part {
            sum = s.add(sum, s.exp(s.sub(s.load(values), s.splat(largest))));
        }
        total += f64::from(s.sum(sum));
    }
    (largest, total.ln() as f32)
}

/// Fills `top` with the largest logits: largest first, and lowest id first among equals.
#[inline(always)]
fn likeliest<S: Simd>(s: S, row: &[Lanes], top: &mut [(TokenId, f32)]) {
    top.fill((0, f32::NEG_INFINITY));
    let Some(last) = top.len().checked_sub(1) else { return };
    for (vector, values) in row.iter().enumerate() {
        for lane in set_lanes(!s.at_most(s.load(values), s.splat(top[last].1))) {
            let rank = top.partition_point(|&(_, logit)| logit >= values[lane]);
            if rank <= last {
                top.copy_within(rank..last, rank + 1);
                top[rank] = ((vector * LANES + lane) as TokenId, values[lane]);
            }
        }
    }
}
