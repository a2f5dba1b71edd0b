//! Keeps the memory busy between products: a thread that waits prefetches the start of its run of the next
//! matrix.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicPtr, AtomicUsize};

use super::first_task;
use crate::simd::{Portable, Simd};

/// What a thread fetches at most, which the smallest second-level caches hold.
const MOST_BYTES: usize = 256 << 10;
/// What it fetches between two looks for work.
const TURN_BYTES: usize = 2048;

/// Memory that a later job reads in tasks of one size. The fields may be read while they change, which at
/// worst fetches the wrong memory.
#[derive(Default)]
pub(crate) struct Forecast {
    start: AtomicPtr<u8>,
    tasks: AtomicUsize,
    task_bytes: AtomicUsize,
}

impl Forecast {
    pub(crate) fn set(&self, start: *const u8, tasks: usize, task_bytes: usize) {
        self.start.store(start.cast_mut(), Relaxed);
        self.tasks.store(tasks, Relaxed);
        self.task_bytes.store(task_bytes, Relaxed);
    }
}

/// How far one thread has fetched its run.
pub(crate) struct Warmer {
    thread: usize,
    threads: usize,
    start: usize,
    next: usize,
    end: usize,
}

impl Warmer {
    pub(crate) fn new(thread: usize, threads: usize) -> Self {
        Self { thread, threads, start: 0, next: 0, end: 0 }
    }

    /// Starts afresh if the forecast has changed.
    pub(crate) fn follow(&mut self, forecast: &Forecast) {
        let (tasks, task_bytes) = (forecast.tasks.load(Relaxed), forecast.task_bytes.load(Relaxed));
        let edge = |thread| first_task(thread, self.threads, tasks).wrapping_mul(task_bytes);
        let start = forecast.start.load(Relaxed).addr().wrapping_add(edge(self.thread));
        if start != self.start {
            let len = edge(self.thread + 1).wrapping_sub(edge(self.thread)).min(MOST_BYTES);
            (self.start, self.next, self.end) = (start, start, start.saturating_add(len));
        }
    }

    pub(crate) fn advance(&mut self) {
        if self.next < self.end {
            Portable.prefetch_all(std::ptr::without_provenance::<u8>(self.next), TURN_BYTES);
            self.next = self.next.saturating_add(TURN_BYTES);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_thread_fetches_the_start_of_its_own_run_once() {
        let (memory, forecast) = (vec![0; 5 * MOST_BYTES], Forecast::default());
        let (base, mut warmer) = (memory.as_ptr().addr(), Warmer::new(1, 2));
        let mut left_after = |turns: usize| {
            warmer.follow(&forecast);
            (0..turns).for_each(|_| warmer.advance());
            warmer.next - base..warmer.end - base
        };
        // The second of two threads is dealt the last two of five tasks.
        forecast.set(memory.as_ptr(), 5, MOST_BYTES);
        assert_eq!(left_after(0), 3 * MOST_BYTES..4 * MOST_BYTES);
        assert_eq!(left_after(1).start, 3 * MOST_BYTES + TURN_BYTES);
        assert_eq!(left_after(1).start, 3 * MOST_BYTES + 2 * TURN_BYTES);
        assert_eq!(left_after(MOST_BYTES), 4 * MOST_BYTES..4 * MOST_BYTES);
        forecast.set(memory.as_ptr(), 5, 100);
        assert_eq!(left_after(0), 300..500);
    }
}
