//! The memory that all of a model's compiled grammars share, whether cached, waiting or running.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

/// A holding of up to this fraction of the budget is small.
const SMALL: usize = 512;

pub(super) struct Budget {
    pub(super) total: usize,
    used: AtomicUsize,
}

/// Bytes of a budget, which go back when it is dropped.
pub(super) struct Charge {
    budget: Arc<Budget>,
    bytes: AtomicUsize,
}

impl Budget {
    pub(super) fn new(total: usize) -> Arc<Self> {
        Arc::new(Self { total, used: AtomicUsize::new(0) })
    }

    pub(super) fn used(&self) -> usize {
        self.used.load(Ordering::Relaxed)
    }

    pub(super) fn charge(self: &Arc<Self>, bytes: usize) -> Result<Charge, String> {
        let charge = Charge { budget: Arc::clone(self), bytes: AtomicUsize::new(0) };
        charge.raise_to(bytes).map(|()| charge)
    }
}

impl Charge {
    pub(super) fn bytes(&self) -> usize {
        self.bytes.load(Ordering::Relaxed)
    }

    /// The last quarter is for small holdings, so that large ones cannot end the replies of others.
    pub(super) fn raise_to(&self, bytes: usize) -> Result<(), String> {
        let Budget { total, used } = &*self.budget;
        let more = bytes.saturating_sub(self.bytes.fetch_max(bytes, Ordering::Relaxed));
        let limit = if bytes <= total / SMALL { *total } else { total - total / 4 };
        // It counts even if it is refused, since growth is measured after the fact.
        if used.fetch_add(more, Ordering::Relaxed) + more > limit && more > 0 {
            return Err(format!(
                "the grammars in use fill the {} MiB that they share; try again later, or with a smaller one",
                total >> 20
            ));
        }
        Ok(())
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.budget.used.fetch_sub(self.bytes(), Ordering::Relaxed);
    }
}
