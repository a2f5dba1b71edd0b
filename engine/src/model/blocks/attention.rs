//! Causal self-attention over the KV cache. A rank holds some of the heads.

use std::ops::Range;

use everyarch_backend_api::ops::{HeadNorms, Heads};
use everyarch_backend_api::{
    Activation, ErrorKind, KvGroup, KvLayer, Precision, ProgramBuilder, Result, Rope, Value,
};

use super::{Block, Config, Layer};
use crate::checkpoint::{Part, Picks};
use crate::model::rope::RopeConfig;

/// `q_proj`, `k_proj`, `v_proj` and `o_proj`, under `self_attn`.
#[derive(Clone, Copy)]
pub(crate) struct Attention<'a> {
    pub(crate) kv_heads: usize,
    pub(crate) head_size: usize,
    /// Without one, nothing turns.
    pub(crate) rope: Option<&'a RopeConfig>,
    /// How many keys a query sees, if not all.
    pub(crate) window: Option<usize>,
    pub(crate) qkv_bias: bool,
    pub(crate) out_bias: bool,
    /// The first three matrices are one tensor, `qkv_proj`.
    pub(crate) fused: bool,
    pub(crate) qk_norm: Option<QkNorm>,
    pub(crate) kv_source: KvSource,
    /// What scores are multiplied by, in place of `1 / sqrt(head_size)`.
    pub(crate) score_scale: Option<f32>,
    /// If set, each scaled score becomes `cap * tanh(score / cap)`.
    pub(crate) score_cap: Option<f32>,
    /// The tensor `sinks` gives each head one more score, whose value is zero.
    pub(crate) sinks: bool,
    /// In `q_proj` a gate follows each query head, and its sigmoid multiplies the head's result. Not with `fused`.
    pub(crate) gated: bool,
}

/// What `q_norm` and `k_norm` normalise, before RoPE.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum QkNorm {
    /// Each head by itself.
    PerHead,
    /// The same, and each value head too, with gains of one.
    PerHeadWithValues,
    /// All query heads together, and all key heads together.
    AcrossHeads,
}

/// Where keys and values come from.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum KvSource {
    /// `k_proj` and `v_proj`.
    Own,
    /// `k_proj` gives both. It cannot go with a RoPE that reorders a head.
    KeysAsValues,
    /// The cache of the latest layer that has the same window and stores its own.
    EarlierLayer,
}

impl Attention<'_> {
    /// Llama's, with no RoPE yet, and with all four biases if the config has `attention_bias`.
    pub(crate) fn new(config: &Config) -> Result<Self> {
        let bias = config.flag("attention_bias")?;
        Ok(Self {
            kv_heads: config.shape.num_key_value_heads,
            head_size: config.shape.head_dim,
            rope: None,
            window: None,
            qkv_bias: bias,
            out_bias: bias,
            fused: false,
            qk_norm: None,
            kv_source: KvSource::Own,
            score_scale: None,
            score_cap: None,
            sinks: false,
            gated: false,
        })
    }

    /// The rows of some query or key heads, in the order in which RoPE pairs them. Since queries and keys are
    /// reordered alike, no score changes.
    fn turning_rows(&self, heads: Range<usize>) -> Picks {
        let size = self.head_size;
        let order = self.rope.map_or_else(|| (0..size).collect(), |rope| rope.order(size));
        Picks::listed(
            heads.flat_map(|head| order.iter().map(move |row| (head * size + row) as u32)).collect(),
        )
    }

    fn rows(&self, heads: Range<usize>) -> Range<usize> {
        heads.start * self.head_size..heads.end * self.head_size
    }

    /// What a row of the first product holds, and how many of queries, keys and values that is.
    fn projected(&self) -> (Heads, usize) {
        match self.kv_source {
            KvSource::Own => (Heads::Qkv, 3),
            KvSource::KeysAsValues => (Heads::Qk, 2),
            KvSource::EarlierLayer => (Heads::Q, 1),
        }
    }
}

const NORMS: [&str; 2] = ["self_attn.q_norm", "self_attn.k_norm"];

impl Block for Attention<'_> {
    fn run(self, layer: &Layer<'_>, input: Value) -> Result<Value> {
        let (load, p, heads) = (layer.load, &layer.load.program, layer.load.config.shape.num_attention_heads);
        let own = load.split.heads(heads);

        let qkv = layer.qkv(&self, input)?;
        let norms = layer.head_norms(&self);
        let queries = p.rope_and_cache_with(qkv, self.projected().0, norms, layer.cache(&self)?);
        let sinks =
            || load.parameter(ProgramBuilder::bias, layer.name("self_attn.sinks"), heads, own.clone());
        let mut attended = p.attention_with(queries, self.sinks.then(sinks));
        if self.gated {
            attended =
                p.multiply(attended, qkv, p.shape(qkv).width - p.shape(attended).width, Activation::Sigmoid);
        }
        layer.project_heads(
            attended,
            "self_attn.o_proj",
            (self.rows(own), heads * self.head_size),
            self.out_bias,
        )
    }
}

impl Layer<'_> {
    /// The rank's queries, then any keys and values, then any gates.
    fn qkv(&self, attention: &Attention<'_>, input: Value) -> Result<Value> {
        let (load, p, shape) = (self.load, &self.load.program, &self.load.config.shape);
        let (hidden, size, count) = (shape.hidden_size, attention.head_size, attention.projected().1);
        let counts = [shape.num_attention_heads, attention.kv_heads, attention.kv_heads];
        let first_row = |part: usize| counts[..part].iter().sum::<usize>() * size;
        let own = |part: usize| load.split.heads(counts[part]);
        // A norm across heads needs all of them, so each rank computes them all and then keeps its own.
        let whole = if attention.qk_norm == Some(QkNorm::AcrossHeads) { count.min(2) } else { 0 };
        let rows = |part: usize| match part {
            2 => Picks::Run(attention.rows(own(part))),
            _ => attention.turning_rows(if part < whole { 0..counts[part] } else { own(part) }),
        };
        let with_gates = |rows: &Picks, half: usize| {
            let rows = rows.iter().flatten().map(|row| (row + (row / size + half) * size) as u32).collect();
            Part::matrix(self.name("self_attn.q_proj"), [2 * counts[0] * size, hidden], Picks::listed(rows))
        };
        let gates = attention.gated.then(|| with_gates(&Picks::Run(attention.rows(own(0))), 1));
        let part = |part: usize| match attention.fused {
            true => Part::matrix(
                self.name("self_attn.qkv_proj"),
                [first_row(count), hidden],
                rows(part).after(first_row(part)),
            ),
            false if part == 0 && attention.gated => with_gates(&rows(0), 0),
            false => {
                let module = ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"][part];
                Part::matrix(self.name(module), [counts[part] * size, hidden], rows(part))
            }
        };
        let projection =
            load.projection((0..count).map(part).chain(gates).collect(), 0..hidden, attention.qkv_bias)?;
        let mut qkv = projection.apply(p, input, Precision::Model);
        for part in 0..whole {
            let norm = self.decoder.norm(self.name(NORMS[part]), counts[part] * size, rows(part));
            qkv = p.group_rms_norm(qkv, first_row(part), 1, norm);
        }
        if whole == 0 || load.split.0.count == 1 {
            return Ok(qkv);
        }
        let normed =
            (0..whole).flat_map(|part| attention.rows(own(part)).map(move |row| first_row(part) + row));
        let columns = normed.chain(first_row(whole)..p.shape(qkv).width);
        Ok(p.gather_columns(qkv, columns.map(|column| column as u32).collect()))
    }

    fn head_norms(&self, attention: &Attention<'_>) -> Option<HeadNorms> {
        let style = attention.qk_norm.filter(|&style| style != QkNorm::AcrossHeads)?;
        let norm =
            |module| self.decoder.norm(self.name(module), attention.head_size, attention.turning_rows(0..1));
        let (query, has_keys) = (norm(NORMS[0]), attention.kv_source != KvSource::EarlierLayer);
        Some(HeadNorms {
            query: query.gain,
            key: has_keys.then(|| norm(NORMS[1]).gain),
            values: has_keys && style == QkNorm::PerHeadWithValues,
            epsilon: query.epsilon,
        })
    }

    /// Where the layer's keys and values are kept.
    fn cache(&self, attention: &Attention<'_>) -> Result<KvLayer> {
        let (load, latest) = (self.load, &mut *self.decoder.latest_kv.borrow_mut());
        let &Attention { kv_heads, head_size, rope, window, .. } = attention;
        if attention.kv_source == KvSource::EarlierLayer {
            let message =
                format!("layer {} shares its KV cache, but no earlier layer is of its type", self.index);
            return latest
                .get(&window)
                .copied()
                .ok_or_else(|| load.config.error(ErrorKind::Weights, message));
        }
        load.context.update(|longest| longest.max(rope.map(|rope| rope.context)));
        let rope = rope.map_or(Rope::new(Vec::new()), |rope| rope.rope(head_size));
        let [heads, kv_heads] =
            [load.config.shape.num_attention_heads, kv_heads].map(|all| load.split.heads(all).len());
        let mut group = KvGroup::with_head_size(1, heads, kv_heads, head_size, rope);
        (group.window, group.format, group.score_cap) = (window, load.kv_format, attention.score_cap);
        group.score_scale = attention.score_scale.unwrap_or(group.score_scale);
        let kv = load.program.kv_layer(group);
        latest.insert(window, kv);
        Ok(kv)
    }
}
