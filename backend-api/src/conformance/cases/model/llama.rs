//! Models with one kind of layer.

use super::Model;
use crate::blocks::BlockFormat;
use crate::conformance::cases::{formats, rope};
use crate::conformance::data::{Random, Synthetic};
use crate::conformance::trial::Check;
use crate::ops::{Epilogue, HeadNorms, Heads};
use crate::{
    DType, Encoding, KvFormat, KvGroup, NO_COLUMN, Packing, Precision, Program, ProgramBuilder, Rank, Rope,
};

#[derive(Clone, Copy)]
pub(super) struct Llama {
    layers: usize,
    hidden: usize,
    inner: usize,
    heads: usize,
    kv_heads: usize,
    head_size: usize,
    vocabulary: usize,
    tied: bool,
    /// The MLPs take the residual stream far beyond 65,504.
    huge: bool,
    /// Heads have norms, the rotation has a magnitude, and attention has a window.
    modern: bool,
    /// Of the layers' matrices. In groups of integers, the last of each MLP takes its inputs in another order.
    encoding: Encoding,
    /// Of the token table and the head.
    table: Encoding,
    cache: KvFormat,
}

pub(super) const SMALL: Llama = Llama {
    layers: 2,
    hidden: 72,
    inner: 100,
    heads: 2,
    kv_heads: 1,
    head_size: 64,
    vocabulary: 131,
    tied: true,
    huge: false,
    modern: false,
    encoding: Encoding::Dense,
    table: Encoding::Dense,
    cache: KvFormat::Model,
};
pub(super) const SHALLOW: Llama = Llama { layers: 1, tied: false, ..SMALL };
/// Its rows need no padding, as real models' do not, so ranks keep their partial sums in 16 bits.
pub(super) const ALIGNED: Llama = Llama { hidden: 96, ..SHALLOW };
pub(super) const MODERN: Llama = Llama { modern: true, ..SHALLOW };
pub(super) const INT4: Llama = Llama { encoding: Encoding::Integer(Packing { bits: 4, group: 32 }), ..SMALL };
/// Attention regroups its columns as it stores them, and here several warps share a head.
pub(super) const WIDE_INT4: Llama = Llama { layers: 1, head_size: 256, ..INT4 };
pub(super) const INT8: Llama =
    Llama { encoding: Encoding::Integer(Packing { bits: 8, group: 64 }), cache: KvFormat::Int8, ..MODERN };
pub(super) const W8A8: Llama = Llama { encoding: Encoding::W8A8, ..SHALLOW };
/// As a GGUF file of Q4_K_M has it.
pub(super) const K_QUANTS: Llama = Llama {
    encoding: Encoding::Blocks(BlockFormat::Q4_K),
    table: Encoding::Blocks(BlockFormat::Q6_K),
    layers: 1,
    ..SMALL
};
pub(super) const FP8: Llama = Llama {
    encoding: Encoding::Blocks(formats::FP8),
    table: Encoding::Integer(Packing { bits: 8, group: 32 }),
    ..K_QUANTS
};
pub(super) const MEDIUM: Llama =
    Llama { hidden: 256, inner: 1088, heads: 4, head_size: 128, vocabulary: 1003, ..SMALL };
pub(super) const LARGE: Llama =
    Llama { hidden: 1024, inner: 2816, heads: 8, kv_heads: 2, vocabulary: 8003, ..MEDIUM };
pub(super) const BEYOND_F16: Llama = Llama { huge: true, ..SHALLOW };

impl Model for Llama {
    /// Each rank has all of these heads, weights of its own, and an MLP of its own width. Only the first
    /// has a bias.
    fn build(self, dtype: DType, rank: Rank) -> Check<(Program, Synthetic)> {
        let Self { hidden, heads, kv_heads, head_size, vocabulary, .. } = self;
        let inner = self.inner + 9 * rank.index;
        let p = ProgramBuilder::for_rank(dtype, rank);
        let rope = Rope { magnitude: if self.modern { 1.1 } else { 1.0 }, ..rope(head_size) };
        let group = KvGroup::new(self.layers, heads, kv_heads, rope);
        let cache = p.kv_group(KvGroup { window: self.modern.then_some(20), format: self.cache, ..group });
        let table = p.encoded(vocabulary, hidden.div_ceil(rank.count), self.table);
        let norm = |x| p.rms_norm(x, p.gain(hidden), 1e-5);
        let matrix = |rows, columns| p.encoded(rows, columns, self.encoding);
        let qkv_width = (heads + 2 * kv_heads) * head_size;
        let mut x = p.embed_columns(table, 1.0, hidden);
        let mut mlps = vec![];
        for layer in 0..self.layers {
            let bias = Epilogue { bias: (rank.index == 0).then(|| p.bias(qkv_width)), ..Epilogue::NONE };
            let qkv = p.linear_with(norm(x), matrix(qkv_width, hidden), bias, Precision::Model);
            let norms = self.modern.then(|| HeadNorms {
                query: p.gain(head_size),
                key: Some(p.gain(head_size)),
                values: false,
                epsilon: 1e-6,
            });
            let attended = p.attention(p.rope_and_cache_with(qkv, Heads::Qkv, norms, cache.layer(layer)));
            x = p.add(x, p.all_reduce(p.full_linear(attended, matrix(hidden, heads * head_size))));
            let gate_up = matrix(2 * inner, hidden);
            let (mut gated, mut depth) = (p.gated_linear(norm(x), gate_up), inner);
            if matches!(self.encoding, Encoding::Integer(_)) {
                let mut order = Random::new(layer, inner).permutation(inner);
                order.splice(10..10, [NO_COLUMN; 22]);
                (depth, gated) = (order.len(), p.gather_columns(gated, order));
            }
            let down = matrix(hidden, depth);
            x = p.add(x, p.all_reduce(p.full_linear(gated, down)));
            mlps.push((gate_up, down));
        }
        let is_tied = self.tied && rank.count == 1;
        let head =
            if is_tied { table } else { p.encoded(vocabulary.div_ceil(rank.count), hidden, self.table) };
        p.sample(p.all_gather(p.full_linear(norm(p.gather_residual(x)), head), vocabulary));
        let program = p.finish()?;
        let mut weights = Synthetic::new(&program);
        for &(gate_up, down) in mlps.iter().filter(|_| self.huge) {
            weights.scale(gate_up, 200.0);
            weights.scale(down, 10.0);
        }
        Ok((program, weights))
    }
}
