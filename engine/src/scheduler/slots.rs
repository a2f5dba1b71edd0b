//! The running requests, by their place on the device and by age.

use std::ops::{Index, IndexMut};

use everyarch_backend_api::SlotId;

use super::running::Running;

#[derive(Debug)]
pub(super) struct Slots {
    places: Vec<Option<Running>>,
    free: Vec<SlotId>,
    order: Vec<SlotId>,
}

impl Slots {
    pub(super) fn new(count: usize) -> Self {
        Self {
            places: (0..count).map(|_| None).collect(),
            free: (0..count as u32).rev().map(SlotId).collect(),
            order: Vec::with_capacity(count),
        }
    }

    /// The slots in use, oldest first. The last is the first to be preempted.
    pub(super) fn order(&self) -> &[SlotId] {
        &self.order
    }

    pub(super) fn get(&self, slot: SlotId) -> Option<&Running> {
        self.places[slot.0 as usize].as_ref()
    }

    pub(super) fn are_full(&self) -> bool {
        self.free.is_empty()
    }

    /// Oldest first.
    pub(super) fn iter(&self) -> impl Iterator<Item = &Running> {
        self.order.iter().map(|&slot| &self[slot])
    }

    /// In no order.
    pub(super) fn iter_mut(&mut self) -> impl Iterator<Item = &mut Running> {
        self.places.iter_mut().flatten()
    }

    pub(super) fn insert(&mut self, running: Running) -> SlotId {
        let slot = self.free.pop().expect("a slot is free");
        self.places[slot.0 as usize] = Some(running);
        self.order.push(slot);
        slot
    }

    /// Frees the slot of each request that `leaves`, and gives the request to `left`.
    pub(super) fn remove(&mut self, leaves: impl Fn(&Running) -> bool, mut left: impl FnMut(Running)) {
        self.order.retain(|&slot| {
            let Some(running) = self.places[slot.0 as usize].take_if(|running| leaves(running)) else {
                return true;
            };
            self.free.push(slot);
            left(running);
            false
        });
    }

    /// Panics unless each slot is either free or in use.
    #[cfg(test)]
    pub(super) fn check(&self) {
        let mut all: Vec<_> = self.order.iter().chain(&self.free).map(|slot| slot.0 as usize).collect();
        all.sort_unstable();
        assert!(all.into_iter().eq(0..self.places.len()));
        assert_eq!(self.places.iter().flatten().count(), self.order.len());
    }
}

impl Index<SlotId> for Slots {
    type Output = Running;

    fn index(&self, slot: SlotId) -> &Running {
        self.get(slot).expect("the slot is in use")
    }
}

impl IndexMut<SlotId> for Slots {
    fn index_mut(&mut self, slot: SlotId) -> &mut Running {
        self.places[slot.0 as usize].as_mut().expect("the slot is in use")
    }
}
