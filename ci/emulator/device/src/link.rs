//! Peer access: which cards can reach each other's memory, and what a broken link does to a write.

use std::sync::Arc;

use crate::work::DELAY;
use crate::{AddressSpace, Code, Context, Error, Faults, Gpu, LinkFault, Result, lock, pause};

impl Gpu {
    /// Whether the driver advertises access to `peer`. It takes two cards of one architecture.
    pub fn can_access(&self, peer: Self) -> Result<bool> {
        Ok(self.slot != peer.slot && self.card.arch == peer.card.arch && !Faults::get()?.no_peer)
    }
}

impl Context {
    /// Lets this card's kernels and copies use all of `peer`'s memory. It gives `peer` nothing.
    pub fn enable_peer_access(&self, peer: &Self) -> Result {
        if self.gpu().slot == peer.gpu().slot {
            return Err(Error::violation(Code::INVALID_DEVICE, "a card cannot be its own peer"));
        }
        if !self.gpu().can_access(peer.gpu())? {
            return Err(Error::refusal(Code::PEER_ACCESS_UNSUPPORTED));
        }
        let (mut peers, peer) = (lock(&self.device.peers), Arc::downgrade(&peer.device));
        if peers.iter().any(|known| known.ptr_eq(&peer)) {
            return Err(Error::refusal(Code::PEER_ACCESS_ALREADY_ENABLED));
        }
        peers.push(peer);
        Ok(())
    }
}

impl AddressSpace {
    /// Whether writes must be put to [`Self::delivers`].
    #[inline]
    pub fn has_broken_link(&self) -> bool {
        self.link_fault.is_some()
    }

    /// Whether a write to this address arrives. Over a link that hangs, this waits while the fault lasts.
    pub fn delivers(&self, address: u64) -> bool {
        match self.link_fault.filter(|_| self.of_peer(address).is_some()) {
            None => true,
            Some(LinkFault::Lost) => false,
            Some(LinkFault::Slow) => {
                self.delay.call_once(|| std::thread::sleep(DELAY));
                true
            }
            Some(LinkFault::Hang) => {
                while self.check().is_ok() && Faults::get().is_ok_and(|faults| faults.link().is_some()) {
                    pause();
                }
                true
            }
        }
    }

    /// Whether this is a peer's memory that was not allocated as coherent.
    pub fn is_cached_by_peer(&self, address: u64) -> bool {
        self.of_peer(address).is_some_and(|allocation| allocation.kind == crate::Memory::Device)
    }
}
