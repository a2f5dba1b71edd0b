//! Sampling by a full sort, and the judgement of whether another answer is within rounding of it.

use std::collections::HashMap;

use crate::conformance::tolerance::{ARITHMETIC, share};
use crate::conformance::trial::{Check, require};
use crate::sampling::{Sampling, arrival, noise};
use crate::{Bias, Choice, LAST_SAMPLED, Masks, Output, Sampled, Step, TokenId};

#[derive(Clone, Default)]
struct Slot {
    last: TokenId,
    /// Each token of the prompt or the output, and how often it is in the output.
    counts: HashMap<TokenId, u32>,
}

pub(super) struct Sampler {
    slots: Vec<Slot>,
}

fn largest(logits: &[f32]) -> f32 {
    logits.iter().copied().fold(f32::NEG_INFINITY, f32::max)
}

fn log_softmax(logits: &[f32]) -> Vec<f32> {
    let largest = f64::from(largest(logits));
    let total: f64 = logits.iter().map(|&logit| (f64::from(logit) - largest).exp()).sum();
    logits.iter().map(|&logit| (f64::from(logit) - largest - total.ln()) as f32).collect()
}

/// The step with a bias of minus infinity for each token that a mask forbids.
pub(super) fn masks_as_biases(step: &Step, masks: &Masks, vocabulary: usize) -> Step {
    let mut biased = step.clone();
    for (index, words) in masks.each() {
        let start = biased.biases.len();
        biased.biases.extend_from_slice(&step.biases[step.outputs[index].biases.clone()]);
        let forbidden =
            (0..vocabulary as TokenId).filter(|token| words[*token as usize / 32] >> (token % 32) & 1 == 0);
        biased.biases.extend(forbidden.map(|token| Bias { token, value: f32::NEG_INFINITY }));
        biased.outputs[index].biases = start..biased.biases.len();
    }
    biased
}

/// What belongs to the draws that were not held, of a list with `each` items for each output.
pub(super) fn without_held<T: Clone>(items: &[T], each: usize, masks: &Masks) -> Vec<T> {
    let made = items.chunks_exact(each).enumerate().filter(|(output, _)| !masks.held.contains(output));
    made.flat_map(|(_, items)| items).cloned().collect()
}

/// One draw's logits after biases and penalties.
struct Race {
    logits: Vec<f32>,
    largest: f32,
    sampling: Sampling,
    key: [u32; 2],
}

impl Race {
    fn depth(&self, token: usize) -> f64 {
        (f64::from(self.largest) - f64::from(self.logits[token])) / f64::from(self.sampling.temperature)
    }

    fn depths(&self) -> impl Iterator<Item = f64> {
        (0..self.logits.len()).map(|token| self.depth(token)).filter(|depth| depth.is_finite())
    }

    fn finish(&self, token: usize) -> f64 {
        self.depth(token) + f64::from(arrival(noise(self.key, token as u32))).ln()
    }

    /// The depth of the last token kept, with `min_p` and `top_p` loosened by the share `lean`.
    fn cut(&self, lean: f64) -> f64 {
        let Sampling { top_k, top_p, min_p, .. } = self.sampling;
        let mut kept: Vec<_> = self.depths().collect();
        kept.sort_by(f64::total_cmp);
        kept.retain(|&depth| depth == 0.0 || (-depth).exp() >= f64::from(min_p) * (1.0 - lean));
        if let Some(&last) = (top_k as usize).checked_sub(1).and_then(|index| kept.get(index)) {
            kept.retain(|&depth| depth <= last);
        }
        let total: f64 = kept.iter().map(|depth| (-depth).exp()).sum();
        let mut held = 0.0;
        let enough = kept.iter().find(|&depth| {
            held += (-depth).exp();
            top_p < 1.0 && held >= (f64::from(top_p) + lean) * total
        });
        *enough.unwrap_or(&kept[kept.len() - 1])
    }

    fn winner_within(&self, cut: f64) -> Option<usize> {
        let kept = (0..self.logits.len()).filter(|&token| self.depth(token) <= cut);
        kept.map(|token| (token, self.finish(token))).min_by(|a, b| a.1.total_cmp(&b.1)).map(|won| won.0)
    }

    fn winner(&self) -> Option<usize> {
        if self.largest == f32::NEG_INFINITY {
            None
        } else if self.sampling.temperature == 0.0 {
            self.logits.iter().position(|&logit| logit == self.largest)
        } else {
            self.winner_within(self.cut(0.0))
        }
    }

    /// Whether `token` could win if the arithmetic were rounded and each logit off by `slack`.
    fn could_win(&self, token: usize, slack: f32) -> bool {
        let blur = 2.0 * slack + 4.0 * f32::EPSILON * self.largest.abs();
        if self.sampling.temperature == 0.0 {
            // Among exact equals there is no excuse: the lowest id wins.
            let behind = self.largest - self.logits[token];
            return behind <= blur && (behind > 0.0 || slack > 0.0);
        }
        let blur = f64::from(ARITHMETIC + blur / self.sampling.temperature);
        let strict = self.cut(-blur);
        let contested = self.depths().any(|depth| depth != strict && (depth - strict).abs() <= blur);
        let rival = self.winner_within(if contested { strict - blur } else { strict });
        self.depth(token) <= self.cut(blur) + blur
            && rival.is_none_or(|rival| self.finish(token) <= self.finish(rival) + blur)
    }
}

impl Sampler {
    pub(super) fn new(slots: usize) -> Self {
        Self { slots: vec![Slot::default(); slots] }
    }

    /// A step's tokens, with [`LAST_SAMPLED`] looked up.
    pub(super) fn tokens(&self, step: &Step) -> Vec<TokenId> {
        let mut tokens = step.tokens.clone();
        for sequence in step.sequences.iter().filter(|s| step.tokens[s.rows.start] == LAST_SAMPLED) {
            tokens[sequence.rows.start] = self.slots[sequence.slot.0 as usize].last;
        }
        tokens
    }

    fn restore(&mut self, step: &Step) {
        for restore in &step.restores {
            let counts = &mut self.slots[restore.slot.0 as usize].counts;
            *counts = step.history[restore.prompt.clone()].iter().map(|&token| (token, 0)).collect();
            for &token in &step.history[restore.generated.clone()] {
                *counts.entry(token).or_default() += 1;
            }
        }
    }

    fn race(&self, step: &Step, output: &Output, sampling: Sampling, logits: &[f32]) -> Race {
        let mut logits = logits.to_vec();
        for bias in &step.biases[output.biases.clone()] {
            logits[bias.token as usize] += bias.value;
        }
        for (&token, &count) in &self.slots[output.slot.0 as usize].counts {
            let (logit, penalty) = (&mut logits[token as usize], sampling.repetition_penalty);
            *logit = if *logit > 0.0 { *logit / penalty } else { *logit * penalty };
            if count > 0 {
                *logit -= count as f32 * sampling.frequency_penalty + sampling.presence_penalty;
            }
        }
        Race { largest: largest(&logits), logits, sampling, key: sampling.key(output.position) }
    }

    fn answer(&self, step: &Step, output: &Output, logits: &[f32]) -> Sampled {
        let mut answer = Sampled::default();
        if logits.iter().all(|logit| logit.is_finite()) {
            answer.token = match output.choice {
                Choice::Score(token) => Some(token),
                Choice::Draw(sampling) => {
                    self.race(step, output, sampling, logits).winner().map(|t| t as u32)
                }
            };
        }
        if let (Some(token), Some(alternatives)) = (answer.token, output.logprobs) {
            let logprobs = log_softmax(logits);
            let mut ranked: Vec<_> = (0..).zip(logprobs.iter().copied()).collect();
            ranked.sort_by(|a, b| b.1.total_cmp(&a.1));
            answer.logprob = logprobs[token as usize];
            answer.top_len = ranked.len().min(alternatives.into());
            answer.top[..answer.top_len].copy_from_slice(&ranked[..answer.top_len]);
        }
        answer
    }

    fn commit(&mut self, output: &Output, token: Option<TokenId>) {
        if let (Choice::Draw(sampling), Some(token)) = (output.choice, token) {
            let slot = &mut self.slots[output.slot.0 as usize];
            slot.last = token;
            if sampling.has_penalties() {
                *slot.counts.entry(token).or_default() += 1;
            }
        }
    }

    /// Answers a step's outputs from their rows of logits.
    #[cfg(test)]
    pub(super) fn sample(&mut self, step: &Step, logits: &[f32], width: usize) -> Vec<Sampled> {
        self.restore(step);
        let answer = |(output, logits)| {
            let answer = self.answer(step, output, logits);
            self.commit(output, answer.token);
            answer
        };
        step.outputs.iter().zip(logits.chunks_exact(width)).map(answer).collect()
    }

    /// Checks a device's answers, whose logits may each have been off by `slack`, and goes on from
    /// the device's tokens. Returns the worst logprob's share of its tolerance.
    pub(super) fn judge(
        &mut self,
        step: &Step,
        logits: &[f32],
        answers: &[Sampled],
        slack: f32,
    ) -> Check<f32> {
        self.restore(step);
        let width = logits.len().checked_div(answers.len()).unwrap_or(1);
        let mut worst = 0f32;
        for (index, (logits, got)) in logits.chunks_exact(width).zip(answers).enumerate() {
            let output = &step.outputs[index];
            let error = self.judge_one(step, output, logits, got, slack).map_err(|stop| {
                stop.within(&format!("output {index}, {:?} at position {}", output.choice, output.position))
            })?;
            worst = worst.max(error);
            self.commit(output, got.token);
        }
        Ok(worst)
    }

    fn judge_one(
        &self,
        step: &Step,
        output: &Output,
        logits: &[f32],
        got: &Sampled,
        slack: f32,
    ) -> Check<f32> {
        let wanted = self.answer(step, output, logits);
        let excused = || match (output.choice, got.token, wanted.token) {
            (Choice::Draw(sampling), Some(token), Some(_)) if (token as usize) < logits.len() => {
                self.race(step, output, sampling, logits).could_win(token as usize, slack)
            }
            _ => false,
        };
        require(got.token == wanted.token || excused(), || {
            format!("the token is {:?}, not {:?}", got.token, wanted.token)
        })?;
        let Some(token) = got.token else { return Ok(0.0) };
        require(got.top_len == wanted.top_len, || {
            format!("there are {} alternatives, not {}", got.top_len, wanted.top_len)
        })?;
        if output.logprobs.is_none() {
            return Ok(0.0);
        }

        let logprobs = log_softmax(logits);
        let mut worst = 0f32;
        let mut close = |token: TokenId, got: f32, wanted: f32| {
            let error = share(got, wanted, ARITHMETIC * (1.0 + wanted.abs()) + slack);
            worst = worst.max(error);
            require(error <= 1.0, || format!("token {token} has the logprob {got}, not {wanted}"))
        };
        close(token, got.logprob, logprobs[token as usize])?;
        for (rank, (&(id, logprob), due)) in got.alternatives().iter().zip(wanted.alternatives()).enumerate()
        {
            let fresh = got.top[..rank].iter().all(|earlier| earlier.0 != id);
            require(id == due.0 || (slack > 0.0 && fresh && (id as usize) < logits.len()), || {
                format!("alternative {rank} is token {id}, not {}", due.0)
            })?;
            close(id, logprob, logprobs[id as usize])?;
            close(id, logprob, due.1)?;
            require(id != token || logprob.to_bits() == got.logprob.to_bits(), || {
                format!("token {id} has the logprob {:e}, but {logprob:e} as an alternative", got.logprob)
            })?;
        }
        Ok(worst)
    }
}
