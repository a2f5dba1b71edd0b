//! Carries the parts of collectives between ranks, which are threads of this process.
//!
//! Each rank copies its part to an outbox, waits for the others, and reads every outbox. A rank has
//! two and uses them in turn: nobody reaches the collective after next until all have read this one.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, PoisonError, RwLock, RwLockReadGuard};

use everyarch_backend_api::{Bytes, Error, ErrorKind, Limits, Op, OpKind, Program, Result, Shape, Shard};

use crate::memory::{Region, bytes_of};
use crate::threads::{Signal, Threads};

/// Each collective in a program, and the shape of what it sends, which is its first operand.
fn messages(program: &Program) -> impl Iterator<Item = (OpKind, Shape)> {
    let message = |op: &Op| (op.kind(), program.shape(op.operands()[0].0));
    program.ops().iter().filter(|op| op.is_collective()).map(message)
}

fn outbox_len(program: &Program, limits: &Limits) -> usize {
    messages(program).map(|(_, sent)| limits.rows(sent.rows).saturating_mul(sent.width)).max().unwrap_or(0)
}

/// The memory of one rank's outboxes.
pub(crate) fn size(program: &Program, limits: &Limits) -> Bytes {
    bytes_of::<f32>(outbox_len(program, limits)) * 2
}

/// What all the ranks share.
pub(crate) struct Exchange {
    outboxes: Vec<[RwLock<Region<f32>>; 2]>,
    /// Parts that have been posted, over all ranks and collectives.
    posted: AtomicUsize,
    closed: AtomicBool,
    changed: Signal,
}

impl Exchange {
    /// Refuses shards that would leave a rank waiting for ever.
    pub(crate) fn new(shards: &[Shard<'_>], limits: &Limits, threads: Threads) -> Result<Arc<Self>> {
        let mut outboxes = Vec::new();
        for (index, Shard { program, .. }) in shards.iter().enumerate() {
            if !messages(program).eq(messages(shards[0].program)) {
                let message = format!("rank {index} has other collectives than rank 0");
                return Err(Error::new(ErrorKind::Invalid, message));
            }
            let outbox = || Region::new(outbox_len(program, limits)).map(RwLock::new);
            outboxes.push([outbox()?, outbox()?]);
        }
        let (posted, closed) = Default::default();
        Ok(Arc::new(Self { outboxes, posted, closed, changed: Signal::new(threads) }))
    }

    /// Ends every wait, now and later, for a part that has not been posted.
    pub(crate) fn close(&self) {
        self.closed.store(true, SeqCst);
        self.changed.notify();
    }
}

/// One rank's end of an [`Exchange`], which closes when any end is dropped.
pub(crate) struct Link {
    exchange: Arc<Exchange>,
    rank: usize,
    collectives: usize,
}

impl Link {
    pub(crate) fn new(exchange: &Arc<Exchange>, rank: usize) -> Self {
        Self { exchange: exchange.clone(), rank, collectives: 0 }
    }

    pub(crate) fn ranks(&self) -> usize {
        self.exchange.outboxes.len()
    }

    /// Posts this rank's part, and returns when all have.
    pub(crate) fn meet(&mut self, part: &[f32]) -> Result<()> {
        self.collectives += 1;
        let Exchange { outboxes, posted, closed, changed } = &*self.exchange;
        let outbox = &outboxes[self.rank][self.collectives % 2];
        outbox.write().unwrap_or_else(PoisonError::into_inner)[..part.len()].copy_from_slice(part);
        let all = self.collectives * self.ranks();
        if posted.fetch_add(1, SeqCst) + 1 == all {
            changed.notify();
        }
        changed.wait_until(|| posted.load(SeqCst) >= all || closed.load(SeqCst));
        match posted.load(SeqCst) >= all {
            true => Ok(()),
            false => Err(Error::new(ErrorKind::Device, "another rank has stopped")),
        }
    }

    /// What a rank posted for the last meeting.
    #[inline(always)]
    pub(crate) fn part(&self, rank: usize) -> RwLockReadGuard<'_, Region<f32>> {
        self.exchange.outboxes[rank][self.collectives % 2].read().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        self.exchange.close();
    }
}

#[cfg(test)]
mod tests {
    use std::thread;

    use everyarch_backend_api::{DType, ProgramBuilder, Rank, Weights};

    use super::*;

    fn exchange(count: usize) -> Arc<Exchange> {
        let program = |index| ProgramBuilder::for_rank(DType::F32, Rank { index, count }).finish().unwrap();
        let programs: Vec<_> = (0..count).map(program).collect();
        let shards: Vec<_> =
            programs.iter().map(|program| Shard { program, weights: Weights::Random }).collect();
        let limits = Limits { tokens: 1, sequences: 1, outputs: 1, context: 1, blocks: 1 };
        Exchange::new(&shards, &limits, Threads::shared(1, count)).unwrap()
    }

    #[test]
    fn an_abort_or_a_drop_ends_the_waits_for_a_rank() {
        for drops in [false, true] {
            let exchange = exchange(3);
            let [absent, mut present @ ..] = [0, 1, 2].map(|rank| Link::new(&exchange, rank));
            thread::scope(|scope| {
                let waits = present.each_mut().map(|link| scope.spawn(|| link.meet(&[])));
                while exchange.posted.load(SeqCst) < 2 {
                    thread::yield_now();
                }
                if drops {
                    drop(absent)
                } else {
                    exchange.close()
                }
                for wait in waits {
                    assert_eq!(wait.join().unwrap().unwrap_err().kind, ErrorKind::Device);
                }
            });
        }
    }
}
