//! What a step gives back.

use std::ops::Range;

use crate::TokenId;

/// The most alternatives that an output can ask for.
pub const MAX_TOP_LOGPROBS: usize = 20;

/// A step's results, in memory that is reused from step to step.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct StepResult {
    /// One for each of the step's outputs, or none if the program does not sample.
    pub samples: Vec<Sampled>,
    /// For each sequence, or each redraw, its part of `samples`. That is empty in the middle of a prompt, and
    /// leaves out a draw that was [held](crate::Masks::held).
    pub answers: Vec<Range<usize>>,
    /// If the step [asked](crate::Step::hidden), a row for each output.
    pub hidden: Vec<f32>,
}

impl StepResult {
    /// The tokens of the step's sequence, or redraw, with this index: none, one or several.
    pub fn of_sequence(&self, index: usize) -> &[Sampled] {
        &self.samples[self.answers[index].clone()]
    }
}

/// The answer to one [`Output`](crate::Output).
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Sampled {
    /// The token, or `None` if a logit was NaN or infinite, or every token was forbidden. The slot
    /// then holds some valid token, so that the step behind this one stays harmless.
    pub token: Option<TokenId>,
    /// The token's logprob, if the output asked.
    pub logprob: f32,
    /// The likeliest tokens with their logprobs, likeliest first and lowest id first among equals.
    /// A token has the same bits here as in `logprob`.
    pub top: [(TokenId, f32); MAX_TOP_LOGPROBS],
    /// How much of `top` is filled: what the output asked for, or the vocabulary if that is less.
    pub top_len: usize,
}

impl Sampled {
    /// The filled part of `top`.
    pub fn alternatives(&self) -> &[(TokenId, f32)] {
        &self.top[..self.top_len]
    }
}
