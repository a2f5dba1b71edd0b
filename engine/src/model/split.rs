//! Which part of each dimension a rank holds under tensor parallelism.

use std::collections::BTreeSet;
use std::ops::Range;

use everyarch_backend_api::{Error, ErrorKind, KvGroup, NO_COLUMN, Rank, Result};

use crate::ModelConfig;
use crate::checkpoint::Picks;

impl ModelConfig {
    /// The numbers of ranks that the model can be split over, from 1 up. Each rank needs as many query heads
    /// as the others, and those must read whole KV heads or share one.
    pub(crate) fn rank_counts(&self) -> impl Iterator<Item = usize> {
        (1..=self.num_attention_heads.min(self.intermediate_size)).filter(|&ranks| {
            self.kv_groups.iter().all(|&KvGroup { heads, kv_heads, .. }| {
                heads.is_multiple_of(ranks)
                    && (kv_heads.is_multiple_of(ranks) || ranks.is_multiple_of(kv_heads))
            })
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
        let what = match ranks > self.intermediate_size {
            true => format!("MLP of width {}", self.intermediate_size),
            false => format!("{heads} attention heads and {kv_heads} KV heads"),
        };
        let counts: Vec<_> = self.rank_counts().map(|count| count.to_string()).collect();
        Err(Error::new(ErrorKind::Invalid, format!("-tp {ranks} cannot split the model's {what} evenly"))
            .help(format!("use -tp with one of {}", counts.join(", "))))
    }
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

    /// Its part of `width`, which is padded at the end so that all parts are equal.
    pub(super) fn padded(self, width: usize) -> Picks {
        let each = width.div_ceil(self.0.count);
        let part = self.0.index * each..(self.0.index + 1) * each;
        Picks::listed(part.map(|index| if index < width { index as u32 } else { NO_COLUMN }).collect())
    }
}
