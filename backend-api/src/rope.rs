//! Rotary position embeddings.

/// Element `i` of a head turns with element `i + key_size / 2`, for as many pairs as there are frequencies.
/// The other pairs pass unchanged.
///
/// A model that pairs its elements in another way (partial or interleaved RoPE) reorders the rows of its
/// query and key matrices alike, which changes no score.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Rope {
    /// Radians per position for each pair that turns, with any scaling already applied. There may be none.
    pub frequencies: Vec<f32>,
    /// What the pairs that turn are multiplied by: 1, except under YaRN and LongRoPE.
    pub magnitude: f32,
    /// What long sequences use instead.
    pub long: Option<LongRope>,
    /// How queries grow with their position.
    pub query_growth: Option<QueryGrowth>,
}

/// The frequencies of every position of a sequence that sets [`long_rope`](crate::Sequence::long_rope).
#[derive(Clone, Debug, PartialEq)]
pub struct LongRope {
    /// The most tokens that a sequence may have without them.
    pub short_context: usize,
    /// As many as [`Rope::frequencies`].
    pub frequencies: Vec<f32>,
}

/// Every element of a query is multiplied by `1 + beta * ln(1 + floor(position / period))`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct QueryGrowth {
    /// How fast.
    pub beta: f32,
    /// Positions from one change to the next: at least 1.
    pub period: usize,
}

impl Rope {
    /// A rotation with nothing but its frequencies.
    pub fn new(frequencies: Vec<f32>) -> Self {
        Self { frequencies, magnitude: 1.0, long: None, query_growth: None }
    }

    /// The cosine and sine, times the magnitude, of each pair that turns.
    pub fn turns(&self, position: usize, long: bool) -> impl Iterator<Item = [f32; 2]> + '_ {
        let frequencies = self.long.as_ref().filter(|_| long).map_or(&self.frequencies, |l| &l.frequencies);
        // The angle is rounded to f32 first, because that is what the models were trained with.
        frequencies.iter().map(move |frequency| {
            let (sin, cos) = (position as f32 * frequency).sin_cos();
            [cos * self.magnitude, sin * self.magnitude]
        })
    }

    /// What a query is multiplied by, besides its rotation.
    pub fn query_scale(&self, position: usize) -> f32 {
        let grown = |QueryGrowth { beta, period }| 1.0 + beta * ((position / period) as f32).ln_1p();
        self.query_growth.map_or(1.0, grown)
    }
}
