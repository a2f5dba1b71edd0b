//! The layers and the steps that attention is tried on.

use super::streams::partly_still;
use crate::conformance::cases::rope;
use crate::conformance::schedule::{Plan, alone, decode};
use crate::{KvFormat, KvGroup, LongRope, QueryGrowth, Rope};

#[derive(Clone)]
pub(in crate::conformance::cases) struct Setup {
    pub(in crate::conformance::cases) plan: Plan,
    pub(in crate::conformance::cases) layers: usize,
    /// Every block holds another sequence's NaNs at the start.
    pub(in crate::conformance::cases) poisoned: bool,
    /// Scores pass 100, where an exponential overflows unless the largest is taken off first.
    pub(in crate::conformance::cases) steep: bool,
    /// Sequences 0 and 1 have the same tokens, and must get the same bits.
    pub(in crate::conformance::cases) twins: bool,
    /// Multiplications that the reference spends on one step of one layer.
    pub(in crate::conformance::cases) budget: usize,
    pub(in crate::conformance::cases) window: Option<usize>,
    pub(in crate::conformance::cases) format: KvFormat,
    /// Sizes have norms, and the rotation has a magnitude.
    pub(in crate::conformance::cases) normed: bool,
    pub(in crate::conformance::cases) twist: Twist,
}

/// How a layer differs from Llama's, besides its window, its format and its norms.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(in crate::conformance::cases) enum Twist {
    None,
    /// As in Gemma 4's global layers: keys serve as values, which are normed if heads are, and a quarter of the
    /// pairs turn.
    KeysAsValues,
    /// Scores are not scaled, and a second layer attends to the first's cache with queries alone.
    SharedCache,
    /// No pair turns.
    NoRope,
    /// Three quarters of the pairs turn, by LongRoPE, and queries grow.
    LongRope,
    /// Scores are capped, and heads have sinks.
    CapAndSinks,
    /// Values are smaller than keys.
    SmallValues,
    /// Rows have columns after their heads, as gated attention's do.
    ExtraColumns,
}

impl Twist {
    pub(in crate::conformance::cases) fn name(self) -> &'static str {
        match self {
            Self::None => "",
            Self::KeysAsValues => "keys-as-values-",
            Self::SharedCache => "shared-cache-",
            Self::NoRope => "no-rope-",
            Self::LongRope => "long-rope-",
            Self::CapAndSinks => "cap-and-sinks-",
            Self::SmallValues => "small-values-",
            Self::ExtraColumns => "extra-columns-",
        }
    }
}

impl Setup {
    pub(in crate::conformance::cases) fn new(plan: Plan) -> Self {
        Self {
            plan,
            layers: 1,
            poisoned: true,
            steep: false,
            twins: false,
            budget: 40_000_000,
            window: None,
            format: KvFormat::Model,
            normed: false,
            twist: Twist::None,
        }
    }

    pub(in crate::conformance::cases) fn window(self, keys: usize) -> Self {
        Self { window: Some(keys), ..self }
    }

    pub(in crate::conformance::cases) fn int8(self) -> Self {
        Self { format: KvFormat::Int8, ..self }
    }

    pub(in crate::conformance::cases) fn normed(self) -> Self {
        Self { normed: true, ..self }
    }

    pub(in crate::conformance::cases) fn with(self, twist: Twist) -> Self {
        Self { twist, ..self }
    }

    /// Whether the data can be such that every backend's int8 cache holds the same codes and scales.
    pub(in crate::conformance::cases) fn is_on_grid(&self) -> bool {
        self.format == KvFormat::Int8 && !self.normed && self.twist == Twist::None
    }

    pub(in crate::conformance::cases) fn group(&self, [heads, kv_heads, size]: Sizes) -> KvGroup {
        let rope = if self.is_on_grid() { partly_still(rope(size)) } else { rope(size) };
        let rope = Rope { magnitude: if self.normed { 1.2 } else { 1.0 }, ..rope };
        let mut group = KvGroup {
            window: self.window,
            format: self.format,
            ..KvGroup::new(self.layers, heads, kv_heads, rope)
        };
        let Rope { frequencies, long, query_growth, .. } = &mut group.rope;
        match self.twist {
            Twist::None | Twist::ExtraColumns => {}
            Twist::KeysAsValues => frequencies.truncate(size / 8),
            Twist::SharedCache => group.score_scale = if self.normed { 0.6 * group.score_scale } else { 1.0 },
            Twist::NoRope => frequencies.clear(),
            Twist::LongRope => {
                frequencies.truncate(3 * size / 8);
                let stretched = frequencies.iter().zip(2..).map(|(frequency, by)| frequency / by as f32);
                *long = Some(LongRope { short_context: 40, frequencies: stretched.collect() });
                *query_growth = Some(QueryGrowth { beta: 0.3, period: 16 });
            }
            Twist::CapAndSinks => group.score_cap = Some(4.0),
            Twist::SmallValues => group.value_size = size / 3 * 2,
        }
        group
    }

    /// The least that launches every tuned kernel of one setting.
    pub(in crate::conformance::cases) fn brief() -> Self {
        let plan = vec![vec![(0, 135)], vec![(1, 3), (0, 1)], decode([0, 1])];
        Self { poisoned: false, budget: 500_000, ..Self::new(plan) }
    }

    /// About the shortest prompt whose keys a GPU splits over blocks.
    pub(in crate::conformance::cases) fn split_prompt() -> Self {
        Self { plan: vec![vec![(0, 270)]], ..Self::brief() }
    }

    /// Prompts, chunks and decodes side by side, ending on both sides of block boundaries.
    pub(in crate::conformance::cases) fn mixed() -> Self {
        Self::new(vec![
            vec![(0, 15), (1, 1), (2, 37)],
            vec![(2, 30), (0, 1), (3, 2), (1, 4)],
            decode([0, 1, 2]),
            vec![(3, 19), (2, 1), (0, 3)],
            decode([3, 2, 1, 0]),
        ])
    }

    /// A long context beside a short one, so that some of a decode's splits are empty.
    pub(in crate::conformance::cases) fn long(context: usize, chunk: usize) -> Self {
        let mut plan = alone(0, (0..context).step_by(chunk).map(|start| chunk.min(context - start)));
        plan.extend([decode([0]), vec![(1, 3), (0, 1)], decode([0, 1]), vec![(0, 2)], vec![(1, 1), (0, 21)]]);
        Self::new(plan)
    }

    /// One graph, from a context of one token to the limit. A whole model hides the loss of one key
    /// among many in its rounding, and these queries do not.
    pub(in crate::conformance::cases) fn replayed(context: usize) -> Self {
        Self { poisoned: false, ..Self::new(alone(0, vec![1; context])) }
    }

    /// One sequence in large chunks alone, and its twin in company, decoding across each of `marks`.
    pub(in crate::conformance::cases) fn twins(marks: &[usize]) -> Self {
        let mut plan = vec![];
        let mut length = 0;
        for &mark in marks {
            let gap = mark - 1 - length;
            plan.extend([vec![(2, 5), (1, gap / 3)], vec![(1, gap - gap / 3), (2, 1)]]);
            plan.extend([decode([1]), decode([2, 1]), vec![(2, 18), (1, 1)], vec![(1, 3)]]);
            length = mark + 5;
        }
        plan.extend(alone(0, (0..length).step_by(400).map(|start| 400.min(length - start))));
        Self { twins: true, budget: 4_000_000, ..Self::new(plan) }
    }
}

/// Query heads, KV heads and head size.
pub(in crate::conformance::cases) type Sizes = [usize; 3];
