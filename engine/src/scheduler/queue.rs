//! The requests that wait. Every operation is logarithmic in their number.

use std::collections::{BTreeMap, BTreeSet};

use super::RequestId;
use super::progress::Progress;

#[derive(Debug, Default)]
pub(super) struct Queue {
    /// A preempted request keeps its number, which puts it back at the front.
    by_age: BTreeMap<RequestId, (usize, Progress)>,
    /// By the tokens that the cache lacked when they came.
    by_length: BTreeSet<(usize, RequestId)>,
}

impl Queue {
    pub(super) fn insert(&mut self, progress: Progress, length: usize) {
        self.by_length.insert((length, progress.id));
        self.by_age.insert(progress.id, (length, progress));
    }

    pub(super) fn remove(&mut self, id: RequestId) -> Option<Progress> {
        let (length, progress) = self.by_age.remove(&id)?;
        self.by_length.remove(&(length, id));
        Some(progress)
    }

    pub(super) fn oldest(&self) -> Option<&Progress> {
        self.by_age.first_key_value().map(|(_, (_, progress))| progress)
    }

    pub(super) fn shortest(&self) -> Option<&Progress> {
        self.by_length.first().map(|(_, id)| &self.by_age[id].1)
    }

    pub(super) fn len(&self) -> usize {
        self.by_age.len()
    }
}
