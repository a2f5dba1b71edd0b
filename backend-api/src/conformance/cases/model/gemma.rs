//! A model with two kinds of cache in one pool, and the other features of Gemma 4.

use super::Model;
use crate::conformance::cases::rope;
use crate::conformance::data::Synthetic;
use crate::conformance::trial::Check;
use crate::ops::{Epilogue, HeadNorms, Heads, Norm};
use crate::{Activation, DType, KvFormat, KvGroup, Precision, Program, ProgramBuilder, Rank};

const HIDDEN: usize = 72;
const INNER: usize = 100;
const PER_LAYER: usize = 24;
const VOCABULARY: usize = 131;

/// The formats of its windowed cache and of its full one.
#[derive(Clone, Copy)]
pub(super) struct Gemma(pub(super) [KvFormat; 2]);

impl Model for Gemma {
    fn build(self, dtype: DType, rank: Rank) -> Check<(Program, Synthetic)> {
        let p = ProgramBuilder::for_rank(dtype, rank);
        let norm = |width| Norm { gain: p.gain(width), epsilon: 1e-6 };
        let local = KvGroup { window: Some(5), format: self.0[0], ..KvGroup::new(2, 2, 2, rope(64)) };
        let global = KvGroup { format: self.0[1], ..KvGroup::with_head_size(1, 2, 1, 128, rope(32)) };
        let [windowed, full] = [&local, &global].map(|group| p.kv_group(group.clone()));
        let layers = [
            (&local, windowed.layer(0), Heads::Qkv),
            (&global, full.layer(0), Heads::Qk),
            (&local, windowed.layer(1), Heads::Qkv),
            (&global, full.layer(0), Heads::Q),
        ];

        // The stream is larger than what each layer adds, so that errors grow as in two layers of Llama's.
        let embed = |width: usize, scale| {
            p.embed_columns(p.matrix(VOCABULARY, width.div_ceil(rank.count)), scale, width)
        };
        let mut x = embed(HIDDEN, 30.0);
        let stream = |x| p.read_residual(x, None, Precision::Wide);
        let projected = p.full_linear(stream(x), p.matrix(2 * PER_LAYER, HIDDEN));
        let projected = p.group_rms_norm(p.all_reduce(projected), 0, 2, norm(PER_LAYER));
        let per_layer = p.read_residual(p.add(embed(2 * PER_LAYER, 5.0), projected), None, Precision::Model);

        let normed = |x| p.read_residual(x, Some(norm(HIDDEN)), Precision::Model);
        let add = |x, input| {
            let delta = p.full_linear(input, p.matrix(HIDDEN, p.shape(input).width));
            p.add_normed(x, p.all_reduce(delta), Some(norm(HIDDEN)))
        };
        let gelu = Epilogue::gated(Activation::GeluTanh);
        for (index, (group, kv, heads)) in layers.into_iter().enumerate() {
            let qkv = p.linear(normed(x), p.matrix(heads.width(group), HIDDEN));
            let key = (heads != Heads::Q).then(|| p.gain(group.key_size));
            let norms = HeadNorms { query: p.gain(group.key_size), key, values: true, epsilon: 1e-6 };
            x = add(x, p.attention(p.rope_and_cache_with(qkv, heads, Some(norms), kv)));
            if index == 0 {
                x = add(x, p.linear_with(normed(x), p.matrix(2 * INNER, HIDDEN), gelu, Precision::Wide));
            } else if index == 2 {
                let ungated = Epilogue { gated: false, ..gelu };
                let gate = p.linear_with(stream(x), p.matrix(PER_LAYER, HIDDEN), ungated, Precision::Wide);
                x = add(x, p.multiply(gate, per_layer, PER_LAYER, Activation::Identity));
            }
            x = p.scale_residual(x, p.gain(1));
        }
        let capped = Epilogue { activation: Activation::SoftCap(4.0), ..Epilogue::NONE };
        let (hidden, head) = (
            p.expose_hidden(normed(p.gather_residual(x))),
            p.matrix(VOCABULARY.div_ceil(rank.count), HIDDEN),
        );
        p.sample(p.all_gather(p.linear_with(hidden, head, capped, Precision::Full), VOCABULARY));
        let program = p.finish()?;
        assert_eq!(program.caches().len(), 2, "the case is about two caches");
        let weights = Synthetic::new(&program);
        Ok((program, weights))
    }
}
