//! What a step holds, and the least work that an op must do for it.

use std::ops::{Add, AddAssign, Mul, Sub};

use crate::{Rows, Step};

/// The counts that a step's time depends on, or their sums over several steps.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Work {
    /// Rows that go through the layers.
    pub tokens: u64,
    /// Requests that take part.
    pub sequences: u64,
    /// Rows that go through the output head.
    pub outputs: u64,
    /// Tokens whose keys and values a layer with no window reads: each sequence's context, new tokens
    /// included, once.
    pub kv_reads: u64,
    /// Pairs of a query and a key that it sees, in a layer with no window.
    pub pairs: u64,
    /// As `kv_reads`, in a layer with the program's [window](crate::Program::window). 0 if there is none.
    pub window_reads: u64,
    /// As `pairs`, in such a layer.
    pub window_pairs: u64,
}

impl Work {
    /// One sequence's: `tokens` new ones after `context` cached ones, of which `outputs` need logits.
    #[inline]
    pub fn sequence(context: usize, tokens: usize, outputs: usize, window: Option<usize>) -> Self {
        let [context, tokens, outputs] = [context, tokens, outputs].map(|count| count as u64);
        // The pairs of a sequence's first `length` queries, if each sees at most `keys`.
        let pairs_up_to = |length: u64, keys: u64| {
            let growing = length.min(keys);
            growing * (growing + 1) / 2 + (length - growing) * keys
        };
        let pairs = |keys| pairs_up_to(context + tokens, keys) - pairs_up_to(context, keys);
        let window = window.map(|keys| keys as u64);
        Self {
            tokens,
            sequences: 1,
            outputs,
            kv_reads: context + tokens,
            pairs: pairs(u64::MAX),
            window_reads: window.map_or(0, |keys| context.min(keys - 1) + tokens),
            window_pairs: window.map_or(0, pairs),
        }
    }

    /// The sum over the steps in which one sequence decodes `tokens`, one at a time, after `context`.
    pub fn decodes(context: usize, tokens: usize, window: Option<usize>) -> Self {
        let work = Self::sequence(context, tokens, tokens, window);
        Self { sequences: work.tokens, kv_reads: work.pairs, window_reads: work.window_pairs, ..work }
    }

    /// A whole step's.
    pub fn of(step: &Step, window: Option<usize>) -> Self {
        let outputs = Self { outputs: step.outputs.len() as u64, ..Self::default() };
        let each =
            step.sequences.iter().map(|s| Self::sequence(s.position as usize, s.rows.len(), 0, window));
        each.fold(outputs, Add::add)
    }

    /// The rows of a value.
    pub fn rows(&self, rows: Rows) -> u64 {
        match rows {
            Rows::Tokens => self.tokens,
            Rows::Outputs => self.outputs,
        }
    }

    /// Joins each count with the same count of `other`.
    pub fn zip(self, other: Self, join: impl Fn(u64, u64) -> u64) -> Self {
        Self {
            tokens: join(self.tokens, other.tokens),
            sequences: join(self.sequences, other.sequences),
            outputs: join(self.outputs, other.outputs),
            kv_reads: join(self.kv_reads, other.kv_reads),
            pairs: join(self.pairs, other.pairs),
            window_reads: join(self.window_reads, other.window_reads),
            window_pairs: join(self.window_pairs, other.window_pairs),
        }
    }
}

impl Add for Work {
    type Output = Self;

    #[inline]
    fn add(self, other: Self) -> Self {
        self.zip(other, u64::wrapping_add)
    }
}

impl AddAssign for Work {
    #[inline]
    fn add_assign(&mut self, other: Self) {
        *self = *self + other;
    }
}

/// The work between two readings of a running sum.
impl Sub for Work {
    type Output = Self;

    fn sub(self, earlier: Self) -> Self {
        self.zip(earlier, u64::wrapping_sub)
    }
}

impl Mul<u64> for Work {
    type Output = Self;

    fn mul(self, copies: u64) -> Self {
        self.zip(self, |count, _| count.saturating_mul(copies))
    }
}

/// The least that an op must do in one step: each operand moved once, and no padding.
///
/// Only `weight_bytes` may depend on how work is divided among steps. The other fields add up, so they hold
/// for the sum of several steps' [`Work`] too.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Cost {
    /// Bytes of weights that are read.
    pub weight_bytes: f64,
    /// Bytes of the cache that are read or written.
    pub cache_bytes: f64,
    /// Bytes of values that are read or written.
    pub value_bytes: f64,
    /// Multiplications and additions that a matrix unit can do.
    pub operations: f64,
    /// Those of the `operations` that are on 8-bit integers, which many devices do faster.
    pub int8_operations: f64,
    /// Bytes that this rank sends to the others.
    pub link_bytes: f64,
}

impl Cost {
    /// All that goes to or from memory.
    pub fn bytes(&self) -> f64 {
        self.weight_bytes + self.cache_bytes + self.value_bytes
    }
}
