//! How full the KV pool is going to be, as running requests grow and end.

use everyarch_backend_api::BLOCK_TOKENS;

use super::RequestId;
use super::cache::{BlockPool, Tables};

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

/// What one request is expected to take of the pool.
#[derive(Clone, Copy)]
pub(super) struct Demand<'a> {
    pub(super) tables: &'a Tables,
    /// Tokens known now, and tokens in the cache at its end.
    pub(super) tokens: usize,
    pub(super) final_tokens: usize,
}

impl Demand<'_> {
    fn periods(&self) -> usize {
        (self.final_tokens.saturating_sub(self.tokens) + 1).div_ceil(BLOCK_TOKENS).min(PERIODS)
    }
}

/// The blocks that will be held in each coming period.
#[derive(Clone)]
pub(super) struct Forecast([isize; PERIODS]);

impl Forecast {
    pub(super) fn new<'a>(pool: &BlockPool, running: impl Iterator<Item = Demand<'a>>) -> Self {
        let mut forecast = Self([pool.used() as isize; PERIODS]);
        forecast.add(running);
        forecast
    }

    /// Whether the pool would stay within its capacity throughout a newcomer's life.
    pub(super) fn has_room_for(&self, pool: &BlockPool, demand: Demand<'_>) -> bool {
        let mut with = self.clone();
        with.add([demand]);
        with.0[..demand.periods()].iter().all(|&held| held <= pool.capacity() as isize)
    }

    pub(super) fn add<'a>(&mut self, demands: impl IntoIterator<Item = Demand<'a>>) {
        // Changes from one period to the next: sudden ones, and those of the rate of growth.
        let (mut jumps, mut bends) = ([0; PERIODS + 1], [0; PERIODS + 1]);
        for demand @ Demand { tables, tokens, final_tokens } in demands {
            tables.growth(tokens, final_tokens).for_each(|Growth { parts, held, now, first, last }| {
                let blocks = |entries: usize| (parts * entries) as isize;
                jumps[0] += blocks(first.max(now)) - blocks(held);
                jumps[1] -= blocks(now.saturating_sub(first));
                bends[1] += blocks(1);
                bends[(1 + last - first).min(PERIODS)] -= blocks(1);
                jumps[demand.periods()] -= blocks(last);
            });
        }
        let (mut level, mut growth) = (0, 0);
        for (period, held) in self.0.iter_mut().enumerate() {
            growth += bends[period];
            level += growth + jumps[period];
            *held += level;
        }
    }
}
