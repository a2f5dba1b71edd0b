//! The shapes of attention layers' keys and values.

use super::CacheKind;
use crate::{DType, Rope};

/// An index into [`Program::kv_groups`](crate::Program::kv_groups).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct KvGroupId(pub(crate) usize);

impl KvGroupId {
    /// The position in the program's list.
    pub fn index(self) -> usize {
        self.0
    }

    /// One of this group's layers.
    pub fn layer(self, layer: usize) -> KvLayer {
        KvLayer { group: self, layer }
    }
}

/// One layer's keys and values. Later layers may attend to them too.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct KvLayer {
    /// The group that gives its shape.
    pub group: KvGroupId,
    /// Its number within the group.
    pub layer: usize,
}

/// How keys and values are kept.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum KvFormat {
    /// In the program's [`DType`].
    #[default]
    Model,
    /// As the nearest multiple of a scale. Each token's key, and its value, has a scale in each head: its
    /// largest magnitude over 127. A backend may round the scale up to the program's [`DType`], and
    /// round the multiples to it too.
    Int8,
}

/// Attention layers of one shape.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct KvGroup {
    /// How many layers keep keys and values here.
    pub layers: usize,
    /// Query heads: a multiple of `kv_heads`. Head `h` reads KV head `h / (heads / kv_heads)`.
    pub heads: usize,
    /// Key and value heads.
    pub kv_heads: usize,
    /// Elements in a query or key head: an even number.
    pub key_size: usize,
    /// Elements in a value head: an even number, no larger than `key_size`.
    pub value_size: usize,
    /// The rotation of queries and keys.
    pub rope: Rope,
    /// If set, a query sees only this many keys, its own included. A program has one size of window.
    pub window: Option<usize>,
    /// How the cache is kept.
    pub format: KvFormat,
    /// What the product of a query and a key is multiplied by: a positive number.
    pub score_scale: f32,
    /// If set, each scaled score becomes `cap * tanh(score / cap)`.
    pub score_cap: Option<f32>,
}

impl KvGroup {
    /// A group like Llama's: no window, every element of a head turns, and scores are divided by the square
    /// root of its size.
    pub fn new(layers: usize, heads: usize, kv_heads: usize, rope: Rope) -> Self {
        Self::with_head_size(layers, heads, kv_heads, 2 * rope.frequencies.len(), rope)
    }

    /// The same with heads of which only some elements may turn.
    pub fn with_head_size(layers: usize, heads: usize, kv_heads: usize, size: usize, rope: Rope) -> Self {
        Self {
            layers,
            heads,
            kv_heads,
            key_size: size,
            value_size: size,
            rope,
            window: None,
            format: KvFormat::Model,
            score_scale: 1.0 / (size as f32).sqrt(),
            score_cap: None,
        }
    }

    /// The kind of cache that holds its layers.
    pub fn kind(&self) -> CacheKind {
        self.window.map_or(CacheKind::Full, CacheKind::Window)
    }

    /// A token's keys and values in one layer, with no padding.
    pub fn token_bytes(&self, dtype: DType) -> usize {
        let elements = self.key_size + self.value_size;
        self.kv_heads
            * match self.format {
                KvFormat::Model => elements * dtype.size(),
                KvFormat::Int8 => elements + 2 * dtype.size(),
            }
    }

    /// What is wrong with it, if anything.
    pub(crate) fn check(&self) -> Result<(), String> {
        let &Self { layers, heads, kv_heads, key_size, value_size, ref rope, .. } = self;
        let pairs = rope.frequencies.len();
        let rules = [
            (
                layers > 0 && heads > 0 && heads.is_multiple_of(kv_heads),
                "its heads cannot share its KV heads",
            ),
            (key_size % 2 == 0 && value_size % 2 == 0, "a head's size is odd"),
            ((1..=key_size).contains(&value_size), "values are empty, or larger than keys"),
            (2 * pairs <= key_size, "more elements turn than a head has"),
            (
                rope.long.as_ref().is_none_or(|long| long.frequencies.len() == pairs),
                "LongRoPE's lists differ",
            ),
            (rope.query_growth.is_none_or(|growth| growth.period > 0), "queries grow with no period"),
            (self.window != Some(0), "a window holds no keys"),
            (self.score_scale > 0.0 && self.score_cap.is_none_or(|cap| cap > 0.0), "a scale is not positive"),
        ];
        let describe = |(_, fault)| {
            format!(
                "{layers} layers of {heads} heads over {kv_heads}, of {key_size} and {value_size}: {fault}"
            )
        };
        rules.into_iter().find(|(holds, _)| !holds).map(describe).map_or(Ok(()), Err)
    }
}
