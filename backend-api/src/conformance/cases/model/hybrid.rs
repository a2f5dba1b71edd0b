//! A model like Qwen3.5 with experts: recurrent layers around one of gated attention, with one pool for both.

use super::Model;
use crate::conformance::cases::rope;
use crate::conformance::data::Synthetic;
use crate::conformance::trial::Check;
use crate::ops::{HeadNorms, Heads, Mixture, Mlps, Norm, Recurrence, Routing};
use crate::{Activation, DType, Encoding, KvGroup, Precision, Program, ProgramBuilder, Rank, StateGroup};

const VOCABULARY: usize = 131;
const EXPERTS: usize = 6;
const HEAD_SIZE: usize = 64;

#[derive(Clone, Copy)]
pub(super) struct Hybrid {
    hidden: usize,
    /// Of the recurrent layers' keys and values.
    state_size: usize,
    /// Of the routed experts.
    encoding: Encoding,
}

pub(super) const HYBRID: Hybrid = Hybrid { hidden: 72, state_size: 128, encoding: Encoding::Dense };
pub(super) const SMALL_STATES: Hybrid = Hybrid { hidden: 96, state_size: 48, ..HYBRID };

impl Hybrid {
    pub(super) fn encoded(self, encoding: Encoding) -> Self {
        Self { encoding, ..self }
    }
}

impl Model for Hybrid {
    /// Each rank has all of these heads, and experts of its own width.
    fn build(self, dtype: DType, rank: Rank) -> Check<(Program, Synthetic)> {
        let (p, hidden) = (ProgramBuilder::for_rank(dtype, rank), self.hidden);
        let norm = |width| Norm { gain: p.gain(width), epsilon: 1e-6 };
        let normed = |x| p.read_residual(x, Some(norm(hidden)), Precision::Model);
        let project = |input| p.all_reduce(p.full_linear(input, p.matrix(hidden, p.shape(input).width)));

        let recurrent = |x| {
            let size = self.state_size;
            let group = StateGroup {
                layers: 0,
                key_heads: 1,
                value_heads: 2,
                key_size: size,
                value_size: size,
                taps: 4,
            };
            let row =
                p.linear(normed(x), p.matrix(group.channels() + group.value_heads * (size + 2), hidden));
            let recurrence = Recurrence {
                layer: p.state_layer(group),
                convolution: p.gain(group.channels() * group.taps),
                log_rates: p.bias(group.value_heads),
                step_biases: p.bias(group.value_heads),
                norm: norm(size),
                gate: Activation::Silu,
            };
            p.add(x, project(p.delta_rule(row, row, recurrence)))
        };
        let attention = |x| {
            let group = KvGroup::with_head_size(1, 2, 1, HEAD_SIZE, rope(HEAD_SIZE / 4));
            let gates = Heads::Qkv.width(&group);
            let row = p.linear(normed(x), p.matrix(gates + group.heads * HEAD_SIZE, hidden));
            let norms = HeadNorms {
                query: p.gain(HEAD_SIZE),
                key: Some(p.gain(HEAD_SIZE)),
                values: false,
                epsilon: 1e-6,
            };
            let attended =
                p.attention(p.rope_and_cache_with(row, Heads::Qkv, Some(norms), p.kv_layer(group)));
            p.add(x, project(p.multiply(attended, row, gates, Activation::Sigmoid)))
        };

        let mut x = p.embed_columns(p.matrix(VOCABULARY, hidden.div_ceil(rank.count)), 16.0, hidden);
        // Routers read the embedding, which is exact. A rounded input could choose other experts than the reference.
        let token = p.read_residual(x, None, Precision::Model);
        let experts = |x| {
            let mlps = |count, width, encoding| Mlps {
                gate_up: p.stacked(count, 2 * width, hidden, encoding),
                down: p.stacked(count, hidden, width, encoding),
                biases: None,
            };
            let mixture = Mixture {
                routed: mlps(EXPERTS, 32 + 5 * rank.index, self.encoding),
                routing: Routing { chosen: 2, renormalised: true, factors: None },
                shared: Some(mlps(1, 24, Encoding::Dense)),
                activation: Activation::Silu,
                limit: None,
                scale: 1.5,
            };
            let input = normed(x);
            let scores = p.full_linear(token, p.matrix(EXPERTS + 1, hidden));
            p.add(x, p.all_reduce(p.experts(input, scores, mixture)))
        };
        x = experts(recurrent(x));
        x = experts(recurrent(attention(x)));
        let head = p.matrix(VOCABULARY.div_ceil(rank.count), hidden);
        p.sample(p.all_gather(p.full_linear(normed(p.gather_residual(x)), head), VOCABULARY));
        let program = p.finish()?;
        let weights = Synthetic::new(&program);
        Ok((program, weights))
    }
}
