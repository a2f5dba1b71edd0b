//! Finding the allocation that an address belongs to.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, LazyLock, Mutex, Once};

use crate::allocation::GUARD;
use crate::context::Device;
use crate::{Allocation, Code, Error, Faults, LinkFault, Memory, Result, lock, work};

/// Allocations in address order. A launch keeps a copy, and so takes no lock while it runs.
type Sorted = Arc<Vec<Arc<Allocation>>>;

/// Pinned memory belongs to the process: with unified addressing every card can use it.
pub(crate) static PINNED: LazyLock<Table> = LazyLock::new(Table::default);

/// The live allocations of a card, or of the host.
#[derive(Default)]
pub(crate) struct Table(Mutex<Sorted>);

impl Table {
    pub(crate) fn insert(&self, allocation: Allocation) -> u64 {
        let address = allocation.address();
        let mut sorted = lock(&self.0);
        let index = sorted.partition_point(|other| other.address() < address);
        Arc::make_mut(&mut sorted).insert(index, Arc::new(allocation));
        address
    }

    pub(crate) fn remove(&self, address: u64) -> Result<Arc<Allocation>> {
        let mut sorted = lock(&self.0);
        let index = sorted.binary_search_by_key(&address, |other| other.address()).map_err(|_| {
            let cause = format!("{address:#x} is not the start of a live allocation of this kind and card");
            Error::violation(Code::INVALID_VALUE, cause)
        })?;
        let allocation = Arc::make_mut(&mut sorted).remove(index);
        allocation.is_freed.store(true, Relaxed);
        Ok(allocation)
    }

    pub(crate) fn snapshot(&self) -> Sorted {
        Arc::clone(&lock(&self.0))
    }
}

/// Everything that a card can address at one moment: its own memory, pinned host memory, and the memory of
/// the peers that it has enabled.
pub struct AddressSpace {
    device: Arc<Device>,
    own: Sorted,
    pinned: Sorted,
    peers: Vec<Sorted>,
    pub(crate) link_fault: Option<LinkFault>,
    /// The delay of a slow link.
    pub(crate) delay: Once,
}

impl AddressSpace {
    pub(crate) fn new(device: &Arc<Device>) -> Self {
        let peers: Vec<_> =
            lock(&device.peers).iter().filter_map(|peer| Some(peer.upgrade()?.memory.snapshot())).collect();
        let link_fault = Faults::get().ok().filter(|_| !peers.is_empty()).and_then(Faults::link);
        let (own, pinned) = (device.memory.snapshot(), PINNED.snapshot());
        Self { device: Arc::clone(device), own, pinned, peers, link_fault, delay: Once::new() }
    }

    /// Fails once any work on the card has failed, which ends all of its kernels.
    pub fn check(&self) -> Result {
        self.device.check()
    }

    /// The allocation that holds all of a kernel's access, or in words why none does.
    pub fn find(&self, address: u64, size: usize) -> std::result::Result<&Allocation, String> {
        let allocation = self.holder(address, size)?;
        if let Memory::Pinned { only_for, .. } = allocation.kind {
            if only_for.is_some_and(|slot| slot != self.device.gpu.slot) {
                return Err(format!("{address:#x} was pinned for another card, without the portable flag"));
            }
            allocation.is_device_target.store(true, Relaxed);
        }
        Ok(allocation)
    }

    /// A range's bytes, as a copy would deliver them.
    pub fn read(&self, address: u64, size: usize) -> Result<Vec<u8>> {
        let (from, mut bytes) = (self.span(address, size)?, vec![0; size]);
        // SAFETY: the vector is as long as the span.
        unsafe { work::read(&from, bytes.as_mut_ptr()) }.map(|()| bytes)
    }

    /// Stores bytes, as a copy would.
    pub fn write(&self, address: u64, bytes: &[u8]) -> Result {
        let to = self.span(address, bytes.len())?;
        to.allocation.is_device_target.store(true, Relaxed);
        to.write(bytes)
    }

    /// One side of a copy.
    pub(crate) fn span(&self, address: u64, size: usize) -> Result<Span> {
        let allocation = self.holder(address, size).map_err(|why| {
            Error::violation(Code::INVALID_VALUE, format!("a range of {size} bytes is out of bounds: {why}"))
        })?;
        let offset = (address - allocation.address()) as usize;
        Ok(Span { allocation: Arc::clone(allocation), range: offset..offset + size })
    }

    pub(crate) fn pinned(&self, address: u64) -> Option<&Arc<Allocation>> {
        holding(&self.pinned, address, 1)
    }

    pub(crate) fn of_peer(&self, address: u64) -> Option<&Arc<Allocation>> {
        self.peers.iter().find_map(|peer| holding(peer, address, 1))
    }

    fn tables(&self) -> impl Iterator<Item = &Sorted> {
        [&self.own, &self.pinned].into_iter().chain(&self.peers)
    }

    fn holder(&self, address: u64, size: usize) -> std::result::Result<&Arc<Allocation>, String> {
        self.tables().find_map(|table| holding(table, address, size)).ok_or_else(|| self.whereabouts(address))
    }

    #[cold]
    fn whereabouts(&self, address: u64) -> String {
        for allocation in self.tables().flat_map(|table| table.iter()) {
            let (offset, size) = (address.wrapping_sub(allocation.address()) as i64, allocation.size());
            if (-(GUARD as i64)..(size + GUARD) as i64).contains(&offset) {
                return format!("{address:#x} is at offset {offset} of an allocation of {size} bytes");
            }
        }
        let is_elsewhere =
            Device::all().iter().any(|other| holding(&other.memory.snapshot(), address, 1).is_some());
        let hint = if is_elsewhere { ", and peer access to the card that has it is not enabled" } else { "" };
        format!("{address:#x} is in no live allocation of this card{hint}")
    }
}

fn holding(sorted: &[Arc<Allocation>], address: u64, size: usize) -> Option<&Arc<Allocation>> {
    let below = sorted[..sorted.partition_point(|other| other.address() <= address)].last()?;
    let end = (address - below.address()).checked_add(size as u64)?;
    (end <= below.size() as u64).then_some(below)
}

/// A range of bytes that is known to lie in an allocation.
pub(crate) struct Span {
    pub(crate) allocation: Arc<Allocation>,
    pub(crate) range: Range<usize>,
}

impl Span {
    /// Its first byte, unless it has been freed since the work was queued or captured.
    pub(crate) fn pointer(&self) -> Result<*mut u8> {
        if self.allocation.is_freed.load(Relaxed) {
            let cause = format!("a copy or fill uses {:#x}, which has been freed", self.allocation.address());
            return Err(Error::violation(Code::ILLEGAL_ADDRESS, cause));
        }
        Ok(self.allocation.pointer(self.range.start))
    }

    pub(crate) fn write(&self, bytes: &[u8]) -> Result {
        assert_eq!(bytes.len(), self.range.len());
        // SAFETY: the span is as long as the bytes.
        unsafe { self.pointer()?.copy_from(bytes.as_ptr(), bytes.len()) };
        self.allocation.mark_range(self.range.clone());
        Ok(())
    }

    pub(crate) fn bytes(&self) -> Result<&[u8]> {
        // SAFETY: the range is inside the allocation, which `self` keeps mapped.
        Ok(unsafe { std::slice::from_raw_parts(self.pointer()?, self.range.len()) })
    }
}
