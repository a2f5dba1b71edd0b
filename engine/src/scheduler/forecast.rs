//! How full the KV pool is going to be, as running requests grow and end.

use everyarch_backend_api::BLOCK_TOKENS;

use super::RequestId;
use super::cache::{Caches, KINDS, Tables};

/// How many periods of [`BLOCK_TOKENS`] steps are looked ahead. A table gains an entry in each.
const PERIODS: usize = 256;
/// How many recent replies' lengths are kept, and what stands in until there are that many.
const HISTORY: usize = 128;
const USUAL_REPLY: usize = 256;

/// The lengths of the last replies that could have ended early. `max_tokens` is usually far above
/// them, and reserving it would leave the pool mostly empty.
#[derive(Debug)]
pub(super) struct Lengths {
    recent: [usize; HISTORY],
    next: usize,
}

impl Lengths {
    pub(super) fn new() -> Self {
        Self { recent: [USUAL_REPLY; HISTORY], next: 0 }
    }

    pub(super) fn record(&mut self, length: usize) {
        self.recent[self.next] = length;
        self.next = (self.next + 1) % HISTORY;
    }

    /// A length for a reply that has `generated` tokens and goes on. Each request takes a different
    /// one of those that are longer, so that a batch has the spread of real ones.
    pub(super) fn guess(&self, id: RequestId, generated: usize) -> usize {
        let (before, after) = self.recent.split_at(id.0 as usize % HISTORY);
        let longer = after.iter().chain(before).find(|&&length| length > generated);
        longer.copied().unwrap_or(generated + generated / 2 + BLOCK_TOKENS)
    }
}

/// The entries of one of its tables that a request answers for. Others account for those that it shares.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Growth {
    /// Blocks in an entry.
    pub(super) parts: usize,
    /// What the pool counts already.
    pub(super) held: usize,
    /// What it holds or is about to take. A prompt's window has more than its reply will need.
    pub(super) now: usize,
    /// What it holds as it decodes: by the end of the first period, and at its own end.
    pub(super) first: usize,
    pub(super) last: usize,
}

impl Growth {
    fn blocks_in(&self, period: usize) -> usize {
        self.parts * if period == 0 { self.first.max(self.now) } else { (self.first + period).min(self.last) }
    }
}

/// What one request is expected to take of the pool.
#[derive(Clone, Copy, Debug)]
pub(super) struct Demand {
    /// Tokens that it will add to those that are known.
    pub(super) more_tokens: usize,
    tables: [Growth; KINDS],
}

impl Demand {
    /// Of a request that has `tokens` now, and will have `final_tokens` in its cache at its end.
    pub(super) fn new(tables: &Tables, caches: &Caches, tokens: usize, final_tokens: usize) -> Self {
        Self {
            more_tokens: final_tokens.saturating_sub(tokens),
            tables: tables.growth(caches, tokens, final_tokens),
        }
    }

    fn periods(&self) -> usize {
        (self.more_tokens + 1).div_ceil(BLOCK_TOKENS)
    }

    /// The blocks that it answers for in each period of its life.
    fn by_period(&self) -> impl Iterator<Item = isize> {
        let blocks = |period| self.tables.iter().map(|table| table.blocks_in(period)).sum::<usize>();
        (0..self.periods()).map(move |period| blocks(period) as isize)
    }
}

/// The blocks that will be held in each coming period.
pub(super) struct Forecast([isize; PERIODS]);

impl Forecast {
    /// `used` blocks are held now.
    pub(super) fn new(used: usize, running: impl Iterator<Item = Demand>) -> Self {
        // Changes from one period to the next: sudden ones, and those of the rate of growth.
        let (mut jumps, mut bends) = ([0; PERIODS + 1], [0; PERIODS + 1]);
        for demand in running {
            for &Growth { parts, held, now, first, last } in
                demand.tables.iter().take_while(|table| table.parts > 0)
            {
                let blocks = |entries: usize| (parts * entries) as isize;
                jumps[0] += blocks(first.max(now)) - blocks(held);
                jumps[1] -= blocks(now.saturating_sub(first));
                bends[1] += blocks(1);
                bends[(1 + last - first).min(PERIODS)] -= blocks(1);
                jumps[demand.periods().min(PERIODS)] -= blocks(last);
            }
        }
        let (mut level, mut growth) = (used as isize, 0);
        Self(std::array::from_fn(|period| {
            growth += bends[period];
            level += growth + jumps[period];
            level
        }))
    }

    /// Whether the pool would stay within `size` throughout a newcomer's life.
    pub(super) fn has_room_for(&self, demand: &Demand, size: usize) -> bool {
        self.0.iter().zip(demand.by_period()).all(|(held, more)| held + more <= size as isize)
    }

    pub(super) fn add(&mut self, demand: &Demand) {
        self.0.iter_mut().zip(demand.by_period()).for_each(|(held, more)| *held += more);
    }
}
