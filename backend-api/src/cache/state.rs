//! The shape of recurrent layers' state.

/// One recurrent layer's state.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct StateLayer(pub(crate) usize);

impl StateLayer {
    /// Its number among the program's recurrent layers.
    pub fn index(self) -> usize {
        self.0
    }
}

/// A program's [`DeltaRule`](crate::ops::DeltaRule) layers, which all have one shape.
///
/// A layer's state is larger than a block, so it is paged by value head. A head keeps its matrix, and the last
/// inputs of its query, key and value. Heads that share a key each keep a copy of those inputs, so that no head
/// reads what another writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StateGroup {
    /// How many layers there are.
    pub layers: usize,
    /// Query and key heads.
    pub key_heads: usize,
    /// A multiple of `key_heads`. Value head `h` reads key head `h / (value_heads / key_heads)`.
    pub value_heads: usize,
    /// Elements in a query or key head.
    pub key_size: usize,
    /// Elements in a value head.
    pub value_size: usize,
    /// The tokens that the convolution sees, the present one included.
    pub taps: usize,
}

impl StateGroup {
    /// The most elements in a head.
    pub const MAX_HEAD_SIZE: usize = 128;
    /// The most [`taps`](Self::taps).
    pub const MAX_TAPS: usize = 4;

    /// Its layers, in order.
    pub fn layer_ids(&self) -> impl ExactSizeIterator<Item = StateLayer> + use<> {
        (0..self.layers).map(StateLayer)
    }

    /// The columns that are convolved: all queries, then all keys, then all values.
    pub fn channels(&self) -> usize {
        2 * self.key_heads * self.key_size + self.value_heads * self.value_size
    }

    /// The first channels of a value head's query, its key and its value.
    pub fn head_channels(&self, head: usize) -> [usize; 3] {
        let query = head / (self.value_heads / self.key_heads) * self.key_size;
        let queries = self.key_heads * self.key_size;
        [query, queries + query, 2 * queries + head * self.value_size]
    }

    /// One value head's state in f32, with no padding.
    pub fn head_bytes(&self) -> usize {
        4 * (self.key_size * self.value_size + (self.taps - 1) * (2 * self.key_size + self.value_size))
    }

    /// What is wrong with it, if anything.
    pub(crate) fn check(&self) -> Result<(), String> {
        let fits = self.value_heads > 0
            && self.value_heads.is_multiple_of(self.key_heads)
            && [self.key_size, self.value_size].iter().all(|size| (1..=Self::MAX_HEAD_SIZE).contains(size))
            && (1..=Self::MAX_TAPS).contains(&self.taps);
        crate::ops::require(fits, || format!("no backend has {self:?}"))
    }
}
