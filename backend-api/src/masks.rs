//! What grammars say of a step's draws, which is known only while its layers run.

use crate::{Limits, Program};

/// The tokens that some of a step's draws may take. The others count as if biased by minus infinity,
/// so logprobs stay the model's own.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Masks {
    /// Ascending indices into [`Step::outputs`](crate::Step::outputs), each of a draw.
    pub outputs: Vec<usize>,
    /// For each of them, `vocabulary.div_ceil(32)` words. Token `t` is bit `t % 32` of word `t / 32`.
    pub words: Vec<u32>,
    /// Ascending indices of other draws, whose masks are late. They are not made: each one's logits are kept
    /// for its slot, as the model gave them, until a [redraw](crate::Step::push_redraw). The slot's last token
    /// and counts stay as they are, and the answer has no token.
    pub held: Vec<usize>,
}

impl Masks {
    /// Whether they leave every draw alone.
    pub fn is_empty(&self) -> bool {
        self.outputs.is_empty() && self.held.is_empty()
    }

    /// Empties them and keeps their memory.
    pub fn clear(&mut self) {
        self.outputs.clear();
        self.words.clear();
        self.held.clear();
    }

    /// Becomes a copy of `other` in the memory that it has.
    pub fn copy_from(&mut self, other: &Self) {
        self.outputs.clone_from(&other.outputs);
        self.words.clone_from(&other.words);
        self.held.clone_from(&other.held);
    }

    /// Each masked output's index, with its words.
    pub fn each(&self) -> impl Iterator<Item = (usize, &[u32])> {
        let words = self.words.len().checked_div(self.outputs.len()).unwrap_or(1);
        self.outputs.iter().copied().zip(self.words.chunks_exact(words))
    }

    /// Whether they fit a step with this many outputs.
    pub(crate) fn fit(&self, outputs: usize, program: &Program, limits: &Limits) -> bool {
        let are_outputs = |indices: &[usize]| {
            indices.is_sorted_by(|a, b| a < b) && indices.last().is_none_or(|&last| last < outputs)
        };
        are_outputs(&self.outputs)
            && are_outputs(&self.held)
            && self.outputs.len() + self.held.len() <= limits.sequences
            && self.held.iter().all(|held| self.outputs.binary_search(held).is_err())
            && program
                .vocabulary()
                .is_some_and(|size| self.words.len() == self.outputs.len() * size.div_ceil(32))
    }
}
