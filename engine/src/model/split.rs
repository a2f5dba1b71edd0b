//! Which part of each dimension a rank holds under tensor parallelism.

use std::collections::BTreeSet;
use std::ops::Range;

use everyarch_backend_api::{Error, ErrorKind, GROUP_ALIGNMENT, KvGroup, NO_COLUMN, Rank, Result};

use crate::ModelConfig;
use crate::checkpoint::Picks;

impl ModelConfig {
    /// The numbers of ranks that the model can be split over, from 1 up. Each rank needs as many query heads
    /// as the others, and those must read whole KV heads or share one. So it is with a recurrent layer's value
    /// heads and its key heads.
    pub(crate) fn rank_counts(&self) -> impl Iterator<Item = usize> {
        (1..=self.num_attention_heads.min(self.narrowest_mlp)).filter(|&ranks| {
            self.kv_groups.iter().all(|&KvGroup { heads, kv_heads, .. }| divides(ranks, heads, kv_heads))
                && self.state.is_none_or(|state| divides(ranks, state.value_heads, state.key_heads))
        })
    }

    /// Refuses a number of ranks that the model cannot be split over, and lists those that it can.
    pub fn check_ranks(&self, ranks: usize) -> Result<()> {
        if self.rank_counts().any(|count| count == ranks) {
            return Ok(());
        }
        let kv_heads: BTreeSet<_> = self.kv_groups.iter().map(|group| group.kv_heads).collect();
        let (heads, kv_heads) =
            (self.num_attention_heads, Vec::from_iter(kv_heads.iter().map(usize::to_string)).join(" or "));
        let what = match self.state.filter(|state| !divides(ranks, state.value_heads, state.key_heads)) {
            _ if ranks > self.narrowest_mlp => format!("MLP of width {}", self.narrowest_mlp),
            Some(state) => {
                format!(
                    "{} value heads and {} key heads of linear attention",
                    state.value_heads, state.key_heads
                )
            }
            None => format!("{heads} attention heads and {kv_heads} KV heads"),
        };
        let counts: Vec<_> = self.rank_counts().map(|count| count.to_string()).collect();
        Err(Error::new(ErrorKind::Invalid, format!("-tp {ranks} cannot split the model's {what} evenly"))
            .help(format!("use -tp with one of {}", counts.join(", "))))
    }
}

fn divides(ranks: usize, heads: usize, shared_heads: usize) -> bool {
    heads.is_multiple_of(ranks) && (shared_heads.is_multiple_of(ranks) || ranks.is_multiple_of(shared_heads))
}

/// One rank's share, for a count that [`ModelConfig::check_ranks`] has passed.
#[derive(Clone, Copy)]
pub(super) struct Split(pub(super) Rank);

impl Split {
    /// Its heads, of `count`. With fewer heads than ranks, neighbours hold copies of one.
    pub(super) fn heads(self, count: usize) -> Range<usize> {
        let first = self.0.index * count / self.0.count;
        first..first + (count / self.0.count).max(1)
    }

    /// Whether it adds the bias of a product that is summed over the ranks, as only one may.
    pub(super) fn adds_bias(self) -> bool {
        self.0.index == 0
    }

    /// Its part of `width`, cut at multiples of `unit` if there are enough of those. Parts may differ.
    pub(super) fn aligned(self, width: usize, unit: usize) -> Range<usize> {
        let unit = if width / unit >= self.0.count { unit } else { 1 };
        let edge = |rank: usize| (rank * width.div_ceil(unit) / self.0.count * unit).min(width);
        edge(self.0.index)..edge(self.0.index + 1)
    }

    /// The same, but `unit` is halved until the parts are equal, or it is the least that a packed group can be.
    /// Experts are most of a model, so its fullest rank would otherwise decide what fits.
    pub(super) fn balanced(self, width: usize, mut unit: usize) -> Range<usize> {
        while unit.is_multiple_of(2 * GROUP_ALIGNMENT) && !width.is_multiple_of(unit * self.0.count) {
            unit /= 2;
        }
        self.aligned(width, unit)
    }

    /// Its part of `width`, which is padded at the end so that all parts are equal, and start at multiples of `unit`.
    pub(super) fn padded(self, width: usize, unit: usize) -> Picks {
        let each = width.div_ceil(self.0.count).next_multiple_of(unit).min(width);
        let part = self.0.index * each..(self.0.index + 1) * each;
        Picks::listed(part.map(|index| if index < width { index as u32 } else { NO_COLUMN }).collect())
    }
}
