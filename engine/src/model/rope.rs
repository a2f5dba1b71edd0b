//! The frequencies of rotary position embeddings, and the ways of stretching them to a longer context.

use std::f32::consts::TAU;

use everyarch_backend_api::Rope;

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct RopeConfig {
    /// The base of the geometric series of wavelengths.
    pub(crate) theta: f32,
    pub(crate) scaling: RopeScaling,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum RopeScaling {
    None,
    /// Every pair turns `factor` times slower.
    Linear {
        factor: f32,
    },
    /// Each pair turns its own factor slower.
    PerPair {
        factors: Vec<f32>,
        /// What queries and keys are multiplied by.
        magnitude: f32,
        context: usize,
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
    pub(crate) fn rope(&self, head_size: usize) -> Rope {
        let mut rope = Rope::new((0..head_size / 2).map(|pair| self.frequency(pair, head_size)).collect());
        if let RopeScaling::Yarn { magnitude, .. } | RopeScaling::PerPair { magnitude, .. } = self.scaling {
            rope.magnitude = magnitude;
        }
        rope
    }

    /// The context of a model whose `max_position_embeddings` is `positions`. As vLLM reads it, that
    /// number is from before linear scaling, but from after Llama 3's, and YaRN's own replaces it.
    pub(crate) fn context(&self, positions: usize) -> usize {
        let scaled = |positions: usize, factor: f32| ((positions as f64 * f64::from(factor)) as usize).max(1);
        match self.scaling {
            RopeScaling::Linear { factor } => scaled(positions, factor),
            RopeScaling::Yarn { factor, original_context, .. } => scaled(original_context, factor),
            RopeScaling::PerPair { context, .. } => context,
            RopeScaling::None | RopeScaling::Llama3 { .. } => positions,
        }
    }

    fn frequency(&self, pair: usize, head_size: usize) -> f32 {
        // In f32, as in training: the rounding of a frequency is multiplied by the position.
        let frequency = 1.0 / self.theta.powf((2 * pair) as f32 / head_size as f32);
        let blend = |kept: f32, factor: f32| kept * frequency + (1.0 - kept) * frequency / factor;
        match self.scaling {
            RopeScaling::None => frequency,
            RopeScaling::Linear { factor } => frequency / factor,
            RopeScaling::PerPair { ref factors, .. } => frequency / factors[pair],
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
                    head_size as f64 / 2.0 * wavelength.log(self.theta.into())
                };
                let (low, high) = (pair_with(beta_fast), pair_with(beta_slow));
                let (low, high) = if truncate { (low.floor(), high.ceil()) } else { (low, high) };
                let (low, high) = (low.max(0.0), high.min(head_size as f64 - 1.0));
                let span = if low == high { 0.001 } else { high - low };
                blend(1.0 - ((pair as f64 - low) / span).clamp(0.0, 1.0) as f32, factor)
            }
        }
    }
}
