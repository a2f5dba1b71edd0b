//! Keeps a CPU's KV pool within the memory that its host has now, and gives back what holds nothing.

use std::time::{Duration, Instant};

use everyarch_backend_api::{Backend, Bytes, Error, ErrorKind, Memory, Result, Runner};

use crate::Hold;
use crate::scheduler::{RequestId, Scheduler};

/// The system is asked this often, and whenever the pool has grown by [`GROWTH`] bytes.
pub(super) const PERIOD: Duration = Duration::from_millis(500);
const GROWTH: u64 = 16 << 20;
/// Empty blocks keep this many bytes for the next requests, so that a steady load splits no huge page.
const SPARE: u64 = 64 << 20;
/// The most that is left to other programs, and to what is written between two looks.
const RESERVE: u64 = 1 << 30;
/// How long a request may wait for memory while none runs.
const PATIENCE: Duration = Duration::from_secs(10);
const WARNING_PERIOD: Duration = Duration::from_secs(60);

pub(super) struct HostMemory {
    /// One rank's.
    block: Bytes,
    next_look: Instant,
    /// The resident blocks, and the free memory, at the last look.
    resident: usize,
    free: Bytes,
    is_flushed: bool,
    starved_since: Option<Instant>,
    next_warning: Instant,
}

impl HostMemory {
    pub(super) fn new(block: Bytes) -> Self {
        let (block, now) = (block.max(Bytes(1)), Instant::now());
        Self {
            block,
            next_look: now,
            resident: 0,
            free: Bytes(0),
            is_flushed: false,
            starved_since: None,
            next_warning: now,
        }
    }

    fn blocks(&self, bytes: u64) -> usize {
        (bytes / self.block.0) as usize
    }

    /// Makes the next `tend` give back every empty block.
    pub(super) fn flush(&mut self) {
        (self.is_flushed, self.next_look) = (true, Instant::now());
    }

    /// Called before each step is planned, and every [`PERIOD`] while none is.
    pub(super) fn tend(
        &mut self,
        backend: &dyn Backend,
        runner: &mut Runner,
        scheduler: &mut Scheduler,
    ) -> Result<()> {
        let (now, resident) = (Instant::now(), scheduler.resident_blocks());
        if now < self.next_look && resident <= self.resident + self.blocks(GROWTH) {
            return Ok(());
        }
        let memory = backend.memory()?;
        let room = self.blocks(room(memory, self.block * resident).0);
        scheduler.set_room(room);
        let spare = if std::mem::take(&mut self.is_flushed) { 0 } else { self.blocks(SPARE) };
        scheduler.discard(spare, &mut |blocks| runner.discard(blocks));
        (self.resident, self.free) = (scheduler.resident_blocks(), memory.free);
        // The rest goes as soon as the steps in flight let go of it.
        self.next_look = if self.resident > room { now } else { now + PERIOD };

        if scheduler.stats().held_by == Some(Hold::HostMemory) && now >= self.next_warning {
            let pool = self.block * room * backend.ranks();
            tracing::warn!("the host is short of memory, so the KV pool is held to {pool} and requests wait");
            self.next_warning = now + WARNING_PERIOD;
        }
        Ok(())
    }

    /// Called after each try at a step. It gives the request that has waited too long for memory, if any.
    pub(super) fn give_up(&mut self, starved: Option<RequestId>) -> Option<(RequestId, Error)> {
        self.starved_since = starved.map(|_| self.starved_since.unwrap_or_else(Instant::now));
        let id = starved.filter(|_| self.starved_since.is_some_and(|since| since.elapsed() >= PATIENCE))?;
        let message =
            format!("the host has {} of memory free, too little for this request's KV cache", self.free);
        Some((
            id,
            Error::new(ErrorKind::OutOfMemory, message)
                .help("try again later or with fewer tokens, or free some of the host's memory"),
        ))
    }
}

/// What a pool that has `held` may have in all. On a host that is nearly full it takes no more than it
/// leaves, so short requests still run, and several servers together never take everything.
fn room(Memory { total, free }: Memory, held: Bytes) -> Bytes {
    let usable = held.0 + free.0;
    Bytes(usable - RESERVE.min(total.0 / 20).min(usable / 2))
}
