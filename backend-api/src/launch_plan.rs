//! How a backend would launch the steps of a program, told without running one.

use std::ops::Range;

use crate::Work;

/// The launches of one op, or of several that are fused.
#[derive(Clone, Debug, PartialEq)]
pub struct Launches {
    /// Their places in the program.
    pub ops: Range<usize>,
    /// The step's tokens that they cover. Ops on outputs cover all.
    pub tokens: Range<usize>,
    /// The rows that they compute, with any padding.
    pub rows: usize,
    /// How many kernels they start. A collective counts as one.
    pub count: usize,
    /// The share of the matrix units' time that those rows need. The rest goes to padding in tiles, and to
    /// multiprocessors that idle in the last wave.
    pub useful: f64,
    /// The bytes of their matrices on the device, over the [stored](crate::Weight::stored_bytes) bytes that costs count.
    pub widening: f64,
    /// They go on the link's own queue, after all that comes before them. Later launches wait for them only if
    /// they cover some of the same tokens.
    pub overlaps: bool,
}

/// A program's launches, from the code that makes the real ones. Kernels are those that serve before any tuning.
pub trait LaunchPlan {
    /// In the order in which they are queued, for a step within the limits. It is taken to be single tokens and at
    /// most one chunk of a prompt, all with the same context.
    fn step(&mut self, work: &Work) -> Vec<Launches>;

    /// The counts of tokens, in rising order, at which the matmuls that read most of the weights have only full
    /// tiles. A step that passes one pays for a whole tile more.
    fn tile_ends(&mut self) -> Vec<usize>;
}
