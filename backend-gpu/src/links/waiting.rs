//! Waits that end: on the host, for other ranks, and for calls that may never return.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{RecvTimeoutError, Sender, channel};
use std::thread::JoinHandle;
use std::time::Duration;

use everyarch_backend_api::{Error, ErrorKind, Result};
use parking_lot::{Condvar, Mutex};

use super::{another_rank_failed, timed_out};

/// Seconds that a rank waits for another while serving.
pub(super) const TIMEOUT_VARIABLE: &str = "EVERYARCH_LINK_TIMEOUT";
pub(super) const DEFAULT_TIMEOUT: Duration = Duration::from_secs(60);

pub(super) fn spawn(work: impl FnOnce() + Send + 'static) -> Result<JoinHandle<()>> {
    let started = std::thread::Builder::new().name("links".into()).spawn(work);
    started.map_err(|error| Error::new(ErrorKind::Device, format!("cannot start a thread: {error}")))
}

/// Does `work` on a thread that is abandoned, with all that it owns, if it takes too long.
pub(super) fn within<T: Send + 'static>(
    patience: Duration,
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let (answer, answers) = channel();
    spawn(move || _ = answer.send(work()))?;
    answers.recv_timeout(patience).map_err(|_| timed_out("it did not answer", patience))?
}

/// A barrier for the ranks' threads, which can time out and be called off.
pub(super) struct Meeting {
    ranks: usize,
    /// Arrivals at all meetings so far, or `None` once they are called off.
    arrivals: Mutex<Option<usize>>,
    changed: Condvar,
}

impl Meeting {
    pub(super) fn new(ranks: usize) -> Self {
        Self { ranks, arrivals: Mutex::new(Some(0)), changed: Condvar::new() }
    }

    pub(super) fn attend(&self, patience: Duration) -> Result<()> {
        let mut arrivals = self.arrivals.lock();
        let count = arrivals.as_mut().ok_or_else(another_rank_failed)?;
        *count += 1;
        let quorum = count.next_multiple_of(self.ranks);
        if *count == quorum {
            self.changed.notify_all();
            return Ok(());
        }
        let is_short = |arrivals: &mut Option<usize>| arrivals.is_some_and(|count| count < quorum);
        self.changed.wait_while_for(&mut arrivals, is_short, patience);
        match *arrivals {
            None => Err(another_rank_failed()),
            Some(count) if count < quorum => Err(timed_out("not every rank arrived", patience)),
            Some(_) => Ok(()),
        }
    }

    pub(super) fn call_off(&self) {
        *self.arrivals.lock() = None;
        self.changed.notify_all();
    }
}

/// Notices a rank that stays in one call for too long. Its thread ends with it.
pub(super) struct Watchdog {
    /// Each rank's entries and exits, so odd while it is in a call.
    crossings: Vec<Arc<AtomicU64>>,
    _leash: Sender<()>,
}

/// A rank is in a call until this is dropped. It must not enter another meanwhile.
pub(crate) struct Watched(Arc<AtomicU64>);

impl Drop for Watched {
    fn drop(&mut self) {
        self.0.fetch_add(1, Ordering::Relaxed);
    }
}

impl Watchdog {
    /// Barks when a call has lasted half as long again as `patience`, which leaves time for a more exact
    /// error, and again each time that as long has passed. `bark` is told whether it is the first time.
    pub(super) fn start(
        ranks: usize,
        patience: Duration,
        bark: impl Fn(bool) + Send + 'static,
    ) -> Result<Self> {
        // It counts looks and not time, so that a process that was suspended is not taken for stuck.
        const LOOKS: u32 = 6;
        let crossings: Vec<Arc<AtomicU64>> = (0..ranks).map(|_| Arc::default()).collect();
        let (leash, held) = channel();
        let mut seen: Vec<_> = crossings.iter().map(|count| (count.clone(), 0, 0)).collect();
        spawn(move || {
            while held.recv_timeout(patience / 4) == Err(RecvTimeoutError::Timeout) {
                for (count, last, looks) in &mut seen {
                    let now = count.load(Ordering::Relaxed);
                    *looks = if now == *last && now % 2 == 1 { *looks + 1 } else { 0 };
                    *last = now;
                    if *looks > 0 && *looks % LOOKS == 0 {
                        bark(*looks == LOOKS);
                    }
                }
            }
        })?;
        Ok(Self { crossings, _leash: leash })
    }

    pub(super) fn watch(&self, rank: usize) -> Watched {
        self.crossings[rank].fetch_add(1, Ordering::Relaxed);
        Watched(self.crossings[rank].clone())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LONG: Duration = Duration::from_secs(600);

    #[test]
    fn nobody_leaves_a_meeting_before_all_have_arrived() {
        let (meeting, arrived) = (Meeting::new(3), AtomicU64::new(0));
        std::thread::scope(|scope| {
            for _ in 0..3 {
                scope.spawn(|| {
                    for round in 1..=100 {
                        arrived.fetch_add(1, Ordering::Relaxed);
                        meeting.attend(LONG).unwrap();
                        assert!(arrived.load(Ordering::Relaxed) >= 3 * round);
                    }
                });
            }
        });
    }

    #[test]
    fn a_meeting_that_somebody_misses_times_out_or_is_called_off() {
        let alone = Meeting::new(2).attend(Duration::from_millis(1)).unwrap_err();
        assert!(alone.message.contains("not every rank arrived"), "{alone}");
        let meeting = Meeting::new(2);
        std::thread::scope(|scope| {
            let waiter = scope.spawn(|| meeting.attend(LONG));
            meeting.call_off();
            assert_eq!(waiter.join().unwrap().unwrap_err().message, "another rank failed");
        });
    }

    #[test]
    fn the_watchdog_barks_at_a_rank_in_a_call_and_not_at_an_idle_one() {
        let (bark, barks) = channel();
        let watchdog =
            Watchdog::start(2, Duration::from_millis(4), move |first| _ = bark.send(first)).unwrap();
        assert_eq!(barks.recv_timeout(Duration::from_millis(50)), Err(RecvTimeoutError::Timeout));
        let _call = watchdog.watch(1);
        assert_eq!([barks.recv_timeout(LONG), barks.recv_timeout(LONG)], [Ok(true), Ok(false)]);
    }
}
