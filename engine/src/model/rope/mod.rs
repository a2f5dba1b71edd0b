//! The frequencies of rotary position embeddings, and the ways of stretching them to a longer context.

mod config;

use std::f32::consts::TAU;

use everyarch_backend_api::{LongRope, QueryGrowth, Rope};

pub(super) use self::config::RopeOptions;

/// How a layer's queries and keys turn, for heads of any size.
#[derive(Clone, Debug)]
pub(crate) struct RopeConfig {
    /// The base of the geometric series of wavelengths.
    theta: f32,
    scaling: RopeScaling,
    /// `partial_rotary_factor`: the share of a head that turns.
    share: f64,
    /// Whether neighbouring elements turn together.
    interleaved: bool,
    query_growth: Option<QueryGrowth>,
    /// The longest context that it is meant for.
    pub(super) context: usize,
}

#[derive(Clone, Debug)]
enum RopeScaling {
    None,
    /// Every pair turns `factor` times slower.
    Linear {
        factor: f32,
    },
    /// The same, but with the frequencies and the pairs of a whole head, of which only the first turn.
    Proportional {
        factor: f32,
    },
    /// Each pair turns its own factor slower: a `long` one in a sequence that passes the original context.
    LongRope {
        short: Vec<f32>,
        long: Vec<f32>,
        /// What queries and keys are multiplied by.
        magnitude: f32,
        original_context: usize,
    },
    /// A pair that made fewer than `low_freq_factor` turns over the original context is slowed, one
    /// that made more than `high_freq_factor` is kept, and those between are blended.
    Llama3 {
        factor: f32,
        low_freq_factor: f32,
        high_freq_factor: f32,
        original_context: usize,
    },
    /// The same between `beta_slow` and `beta_fast` turns, but blended by the pair's index.
    Yarn {
        factor: f32,
        beta_slow: f32,
        beta_fast: f32,
        /// Whether the blend's ends move outwards to whole pairs.
        truncate: bool,
        /// What queries and keys are multiplied by.
        magnitude: f32,
        original_context: usize,
    },
}

impl RopeConfig {
    fn pairs(&self, head_size: usize) -> usize {
        (head_size as f64 * self.share) as usize / 2
    }

    /// The first elements of a head, within which the checkpoint's pairs lie.
    fn span(&self, head_size: usize) -> usize {
        match self.scaling {
            RopeScaling::Proportional { .. } => head_size,
            _ => 2 * self.pairs(head_size),
        }
    }

    pub(super) fn rope(&self, head_size: usize) -> Rope {
        let (pairs, span) = (self.pairs(head_size), self.span(head_size));
        let mut rope = Rope::new((0..pairs).map(|pair| self.frequency(pair, span)).collect());
        rope.query_growth = self.query_growth;
        if let RopeScaling::Yarn { magnitude, .. } | RopeScaling::LongRope { magnitude, .. } = self.scaling {
            rope.magnitude = magnitude;
        }
        if let RopeScaling::LongRope { ref short, ref long, original_context, .. } = self.scaling {
            let slowed =
                |factors: &[f32]| rope.frequencies.iter().zip(factors).map(|(f, by)| f / by).collect();
            let frequencies = slowed(long);
            rope.frequencies = slowed(short);
            rope.long = (short != long).then_some(LongRope { short_context: original_context, frequencies });
        }
        rope
    }

    /// The order in which a [`Rope`] wants a head's elements: each half a head from its partner.
    pub(super) fn order(&self, head_size: usize) -> Vec<usize> {
        let span = self.span(head_size);
        let (pairs, still) = (span / 2, (head_size - span) / 2);
        let half = |half: usize| {
            let turning = move |pair| if self.interleaved { 2 * pair + half } else { half * pairs + pair };
            (0..pairs).map(turning).chain((span + half * still..).take(still))
        };
        half(0).chain(half(1)).collect()
    }

    fn frequency(&self, pair: usize, span: usize) -> f32 {
        // In f32, as in training: the rounding of a frequency is multiplied by the position.
        let frequency = 1.0 / self.theta.powf((2 * pair) as f32 / span as f32);
        let blend = |kept: f32, factor: f32| kept * frequency + (1.0 - kept) * frequency / factor;
        match self.scaling {
            RopeScaling::None | RopeScaling::LongRope { .. } => frequency,
            RopeScaling::Linear { factor } | RopeScaling::Proportional { factor } => frequency / factor,
            RopeScaling::Llama3 {
                factor,
                low_freq_factor: low,
                high_freq_factor: high,
                original_context,
            } => {
                let turns = original_context as f32 * frequency / TAU;
                blend(if turns >= high { 1.0 } else { ((turns - low) / (high - low)).max(0.0) }, factor)
            }
            RopeScaling::Yarn { factor, beta_slow, beta_fast, truncate, original_context, .. } => {
                let pair_with = |turns: f32| {
                    let wavelength = original_context as f64 / (f64::from(turns) * std::f64::consts::TAU);
                    span as f64 / 2.0 * wavelength.log(self.theta.into())
                };
                let (low, high) = (pair_with(beta_fast), pair_with(beta_slow));
                let (low, high) = if truncate { (low.floor(), high.ceil()) } else { (low, high) };
                let (low, high) = (low.max(0.0), high.min(span as f64 - 1.0));
                let width = if low == high { 0.001 } else { high - low };
                blend(1.0 - ((pair as f64 - low) / width).clamp(0.0, 1.0) as f32, factor)
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn partners_end_up_half_a_head_apart() {
        let order = |share, interleaved| {
            let scaling = RopeScaling::None;
            RopeConfig { theta: 1e4, scaling, share, interleaved, query_growth: None, context: 1 }.order(8)
        };
        assert_eq!(order(1.0, false), [0, 1, 2, 3, 4, 5, 6, 7]);
        assert_eq!(order(1.0, true), [0, 2, 4, 6, 1, 3, 5, 7]);
        assert_eq!(order(0.5, false), [0, 1, 4, 5, 2, 3, 6, 7]);
        assert_eq!(order(0.5, true), [0, 2, 4, 5, 1, 3, 6, 7]);
    }
}
