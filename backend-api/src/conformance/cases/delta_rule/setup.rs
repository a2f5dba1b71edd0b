//! The layers, the steps and the tokens that the delta rule is tried on.

use crate::conformance::data::{Format, Random};
use crate::conformance::schedule::{Plan, alone, decode};
use crate::{Activation, StateGroup};

/// Key heads, value heads, key size and value size.
pub(super) type Sizes = [usize; 4];

#[derive(Clone)]
pub(super) struct Setup {
    pub(super) plan: Plan,
    pub(super) taps: usize,
    pub(super) layers: usize,
    pub(super) gate: Activation,
    pub(super) tokens: Tokens,
    /// `b` and `a` are a value of their own.
    pub(super) gates_apart: bool,
    /// An attention layer has its keys and values in the same pool.
    pub(super) with_attention: bool,
    /// Every state holds another sequence's NaNs at the start.
    pub(super) poisoned: bool,
    /// Every other state of a step is left in other blocks than it was read from.
    pub(super) moves: bool,
    /// Sequences 0 and 1 have the same tokens, and must get the same bits.
    pub(super) twins: bool,
}

impl Setup {
    pub(super) fn new(plan: Plan) -> Self {
        Self {
            plan,
            taps: 4,
            layers: 1,
            gate: Activation::Silu,
            tokens: Tokens::Ordinary,
            gates_apart: false,
            with_attention: false,
            poisoned: true,
            moves: false,
            twins: false,
        }
    }

    pub(super) fn group(&self, [key_heads, value_heads, key_size, value_size]: Sizes) -> StateGroup {
        StateGroup { layers: self.layers, key_heads, value_heads, key_size, value_size, taps: self.taps }
    }

    /// The least that launches every tuned kernel of one setting.
    pub(super) fn brief() -> Self {
        Self { poisoned: false, ..Self::new(vec![vec![(0, 67)], vec![(1, 3), (0, 1)], decode([0, 1])]) }
    }

    /// Prompts, their later chunks and decodes side by side.
    pub(super) fn mixed() -> Self {
        Self::new(vec![
            vec![(0, 15), (1, 1), (2, 66)],
            vec![(2, 17), (0, 1), (3, 2), (1, 4)],
            decode([0, 1, 2]),
            vec![(3, 9), (2, 1), (0, 3)],
            decode([3, 2, 1, 0]),
        ])
    }

    /// The convolution reaches back over several steps, and past the sequence's start.
    pub(super) fn short_steps() -> Self {
        Self::new(vec![
            vec![(0, 1)],
            vec![(0, 2), (1, 2)],
            vec![(1, 1), (0, 3)],
            vec![(0, 1), (1, 2)],
            decode([1, 0]),
        ])
    }

    /// A prompt in steps of `chunk`, and then decodes.
    pub(super) fn long(context: usize, chunk: usize) -> Self {
        let mut plan = alone(0, (0..context).step_by(chunk).map(|start| chunk.min(context - start)));
        plan.extend([decode([0]), vec![(1, 3), (0, 1)], decode([0, 1]), vec![(1, 1), (0, 21)]]);
        Self::new(plan)
    }

    /// Three decodes in a graph of four, whose last row served a sequence that now waits, and must not be advanced.
    pub(super) fn replayed() -> Self {
        let mut plan = vec![vec![(0, 2), (1, 1), (2, 1), (3, 2)], decode(0..4)];
        plan.extend([
            decode([0, 1, 2]),
            decode([2, 0, 1]),
            decode([1, 3, 0]),
            decode([3, 1, 2]),
            decode(0..4),
        ]);
        Self::new(plan)
    }

    /// One sequence in one step alone, and its twin in company, in steps of every kind.
    pub(super) fn twins(length: usize) -> Self {
        let (first, rest) = (length / 3, length - length / 3 - 8);
        let plan = vec![
            vec![(2, 5), (1, first)],
            decode([1]),
            decode([2, 1]),
            vec![(1, 2), (2, 1)],
            vec![(1, rest)],
            vec![(2, 4), (1, 1)],
            vec![(1, 3)],
            vec![(0, length)],
        ];
        Self { twins: true, ..Self::new(plan) }
    }
}

/// What the tokens are like.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Tokens {
    /// A state remembers about ten of them.
    Ordinary,
    /// A chunk's decay is far below f32's range, so its inverse overflows. So does the exponential of some gates.
    StrongDecay,
    /// A state remembers ten thousand, and each changes it little.
    SlowDecay,
    /// One key comes again and again, and replaces most of its value. The powers of a chunk's triangular matrix
    /// are then huge, though its inverse is not.
    ParallelKeys,
    /// Values are near f16's largest, so their convolution and the state pass it.
    LargeValues,
}

impl Tokens {
    /// The channels and `z`, and every `b` and `a`.
    pub(super) fn draw(self, group: &StateGroup, random: &mut Random, format: Format) -> [Vec<f32>; 2] {
        let (keys, heads) = (group.key_heads * group.key_size, group.value_heads);
        let mut row = random.values(group.channels() + heads * group.value_size, 1.0, Format::FULL);
        let mut common = Random::new(keys, 0);
        for query in 0..keys {
            if self == Self::ParallelKeys {
                row[keys + query] = common.value() + 0.02 * row[keys + query];
            }
            // A query at right angles to its key gives a result near zero, whose rounding the norm magnifies.
            row[query] = 0.8 * row[query] + 0.6 * row[keys + query];
        }
        if self == Self::LargeValues {
            row[2 * keys..group.channels()].iter_mut().for_each(|value| *value *= 30_000.0);
        }
        let gates = (0..2 * heads).map(|index| {
            let (is_b, noise) = (index < heads, random.value());
            match (self, is_b, random.below(8)) {
                (Self::StrongDecay, _, 0) => 100.0,
                (Self::StrongDecay, true, 1) => -100.0,
                (Self::StrongDecay, false, 1..4) => noise - 3.0,
                (Self::StrongDecay, false, _) => noise + 5.0,
                (Self::SlowDecay, true, _) => noise - 4.0,
                (Self::ParallelKeys, true, _) => noise + 3.0,
                (Self::SlowDecay | Self::ParallelKeys, false, _) => noise - 10.0,
                (_, true, _) => noise,
                (Self::Ordinary | Self::LargeValues, false, _) => 1.5 * noise - 3.0,
            }
        });
        [row, gates.collect()].map(|values| values.into_iter().map(|value| format.exact(value)).collect())
    }
}
