//! The host's side of `sample.wgsl`: its parameters, its results and its counts.

use bytemuck::{Pod, Zeroable};
use everyarch_backend_api::sampling::{MAX_DEPTH, Sampling};
use everyarch_backend_api::{Choice, MAX_TOP_LOGPROBS, Output, Restore, Sampled, TokenId};

const NONE: u32 = u32::MAX;
const IN_PROMPT: u32 = 1 << 31;

/// Mirrors `SampleParams` in `sample.wgsl`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct SampleParams {
    slot: u32,
    scored: u32,
    logprobs: u32,
    first_bias: u32,
    biases: u32,
    pub(crate) mask: u32,
    has_penalties: u32,
    repetition_penalty: f32,
    presence_penalty: f32,
    frequency_penalty: f32,
    temperature: f32,
    deepest: f32,
    top_k: u32,
    top_p: f32,
    key: [u32; 2],
}

impl SampleParams {
    pub(crate) fn new(output: &Output) -> Self {
        let (scored, sampling) = match output.choice {
            Choice::Draw(sampling) => (NONE, sampling),
            Choice::Score(token) => (token, Sampling::GREEDY),
        };
        Self {
            slot: output.slot.0,
            scored,
            logprobs: output.logprobs.map_or(NONE, u32::from),
            first_bias: output.biases.start as u32,
            biases: output.biases.len() as u32,
            mask: NONE,
            has_penalties: sampling.has_penalties().into(),
            repetition_penalty: sampling.repetition_penalty,
            presence_penalty: sampling.presence_penalty,
            frequency_penalty: sampling.frequency_penalty,
            temperature: sampling.temperature,
            deepest: sampling.min_p.ln().abs().min(MAX_DEPTH),
            top_k: sampling.top_k,
            top_p: sampling.top_p,
            key: sampling.key(output.position),
        }
    }

    /// Keeps the draw from being made, by giving it a slot that no launch has. Returns the slot that it had.
    pub(crate) fn hold(&mut self) -> usize {
        std::mem::replace(&mut self.slot, NONE) as usize
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Candidate {
    token: TokenId,
    logit: f32,
}

/// Mirrors `SampleResult` in `sample.wgsl`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct SampleResult {
    chosen: Candidate,
    largest: f32,
    total: f32,
    top: [Candidate; MAX_TOP_LOGPROBS],
}

impl SampleResult {
    /// The last subtraction is done here, so that a token has the same bits wherever it appears.
    pub(crate) fn to_sampled(self, params: &SampleParams, vocabulary: usize) -> Sampled {
        if params.slot == NONE || self.chosen.token == NONE {
            return Sampled::default();
        }
        let mut sampled = Sampled { token: Some(self.chosen.token), ..Sampled::default() };
        if params.logprobs != NONE {
            let log_total = self.total.ln();
            let logprob = |candidate: Candidate| candidate.logit - self.largest - log_total;
            sampled.logprob = logprob(self.chosen);
            sampled.top_len = vocabulary.min(params.logprobs as usize);
            for (place, candidate) in sampled.top[..sampled.top_len].iter_mut().zip(self.top) {
                *place = (candidate.token, logprob(candidate));
            }
        }
        sampled
    }
}

/// Fills `counts` with a slot's word for each token.
pub(crate) fn count_tokens(restore: &Restore, history: &[TokenId], counts: &mut [u32]) {
    counts.fill(0);
    for &token in &history[restore.prompt.clone()] {
        counts[token as usize] = IN_PROMPT;
    }
    for &token in &history[restore.generated.clone()] {
        counts[token as usize] += 1;
    }
}
