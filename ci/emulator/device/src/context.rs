//! A card in use: its memory, its streams, and the error that has killed it, if any.

use std::sync::{Arc, Mutex, OnceLock, Weak};

use crate::memory::{PINNED, Table};
use crate::{
    AddressSpace, Allocation, Code, Error, Faults, Gpu, Memory, Result, Stream, forbid_during_capture, lock,
};

/// What the driver keeps for itself on each card.
const RESERVED: usize = 400 << 20;
/// Of a card under WSL2, what Windows lets no process keep there.
const WINDOWS_PERCENT: usize = 12;
/// A pinned allocation beyond this is a mistake on any host.
const MOST_PINNED: usize = 1 << 40;

static DEVICES: Mutex<Vec<Weak<Device>>> = Mutex::new(Vec::new());

/// The part of a context that its streams need.
pub(crate) struct Device {
    pub(crate) gpu: Gpu,
    pub(crate) memory: Table,
    /// Those whose memory it may use.
    pub(crate) peers: Mutex<Vec<Weak<Device>>>,
    sticky: OnceLock<Code>,
    /// Every stream that is alive or still has work.
    pub(crate) streams: Mutex<Vec<Arc<Stream>>>,
}

impl Device {
    fn new(gpu: Gpu) -> Arc<Self> {
        let (memory, peers, sticky, streams) = Default::default();
        let device = Arc::new(Self { gpu, memory, peers, sticky, streams });
        let mut devices = lock(&DEVICES);
        devices.retain(|other| other.strong_count() > 0);
        devices.push(Arc::downgrade(&device));
        device
    }

    pub(crate) fn all() -> Vec<Arc<Self>> {
        lock(&DEVICES).iter().filter_map(Weak::upgrade).collect()
    }

    /// Starts the queued work that nobody waits for, on every card.
    pub(crate) fn run_idle_streams() {
        for device in Self::all() {
            let streams = lock(&device.streams).clone();
            streams
                .iter()
                .filter(|stream| stream.is_idle())
                .for_each(|stream| stream.mark().reach_in_background());
        }
    }

    pub(crate) fn check(&self) -> Result {
        self.sticky.get().map_or(Ok(()), |&code| Err(Error::refusal(code)))
    }

    pub(crate) fn kill(&self, error: Error) {
        let _ = self.sticky.set(error.report("on the device").code);
    }
}

/// A driver's context on one card. Dropping it frees the card's memory.
pub struct Context {
    pub(crate) device: Arc<Device>,
    default_stream: Arc<Stream>,
    free: Mutex<usize>,
}

impl Context {
    /// A fresh context.
    pub fn new(gpu: Gpu) -> Result<Self> {
        let free = Faults::get()?.free_memory.unwrap_or(usize::MAX).min(gpu.card.memory - RESERVED);
        let device = Device::new(gpu);
        Ok(Self { default_stream: Stream::new_default(&device), device, free: Mutex::new(free) })
    }

    /// The card that it is on.
    pub fn gpu(&self) -> Gpu {
        self.device.gpu
    }

    /// Fails for ever once any work has failed. Drivers check this at the start of every call.
    pub fn check(&self) -> Result {
        self.device.check()
    }

    /// The bytes that can still be allocated.
    pub fn free_memory(&self) -> usize {
        *lock(&self.free)
    }

    /// Allocates device memory, none of which counts as written.
    pub fn allocate(&self, size: usize) -> Result<u64> {
        self.allocate_as(size, Memory::Device)
    }

    /// Allocates device memory that a peer can signal through, on a card that tells the two apart.
    pub fn allocate_coherent(&self, size: usize) -> Result<u64> {
        self.allocate_as(size, Memory::Coherent)
    }

    fn allocate_as(&self, size: usize, kind: Memory) -> Result<u64> {
        check_allocation(size)?;
        let mut free = lock(&self.free);
        let left = footprint(size).and_then(|taken| free.checked_sub(taken));
        let left = left.ok_or(Error::refusal(Code::OUT_OF_MEMORY))?;
        if Faults::get()?.wsl && left < self.gpu().card.memory / 100 * WINDOWS_PERCENT {
            let cause = "under WSL2 this allocation would fail at its first use, or spill to the host";
            return Err(Error::violation(Code::OUT_OF_MEMORY, cause));
        }
        let address = self.device.memory.insert(Allocation::new(size, kind)?);
        *free = left;
        Ok(address)
    }

    /// Frees device memory, after waiting for the card as the drivers do.
    pub fn free(&self, address: u64) -> Result {
        self.wait_before_freeing()?;
        let size = self.device.memory.remove(address)?.size();
        *lock(&self.free) += footprint(size).unwrap_or_default();
        Ok(())
    }

    /// Allocates pinned host memory. Other cards' kernels may use it only if it is portable.
    pub fn allocate_pinned(&self, size: usize, is_portable: bool, is_mapped: bool) -> Result<u64> {
        check_allocation(size)?;
        if Faults::get()?.no_pinned || size > MOST_PINNED {
            return Err(Error::refusal(Code::OUT_OF_MEMORY));
        }
        let only_for = (!is_portable).then_some(self.gpu().slot);
        Ok(PINNED.insert(Allocation::new(size, Memory::Pinned { only_for, is_mapped })?))
    }

    /// The address by which this card's kernels know mapped host memory. It is the host's own.
    pub fn device_pointer(&self, host: u64) -> Result<u64> {
        match self.address_space().find(host, 1).map(|allocation| allocation.kind) {
            Ok(Memory::Pinned { is_mapped: true, .. }) => Ok(host),
            Ok(_) => Err(Error::violation(Code::INVALID_VALUE, "this is not mapped host memory")),
            Err(why) => Err(Error::violation(Code::INVALID_VALUE, why)),
        }
    }

    /// What the card can address now.
    pub fn address_space(&self) -> AddressSpace {
        AddressSpace::new(&self.device)
    }

    /// Frees pinned host memory, after waiting for the card.
    pub fn free_pinned(&self, address: u64) -> Result {
        self.wait_before_freeing()?;
        PINNED.remove(address).map(drop)
    }

    /// The legacy default stream, which a null handle names.
    pub fn default_stream(&self) -> Arc<Stream> {
        Arc::clone(&self.default_stream)
    }

    /// A new stream. A blocking one takes turns with the default stream.
    pub fn create_stream(&self, is_blocking: bool) -> Arc<Stream> {
        Stream::new(&self.device, is_blocking)
    }

    /// Whether a stream was made in this context.
    pub fn owns(&self, stream: &Stream) -> bool {
        stream.is_beside(&self.default_stream)
    }

    /// Waits for every stream.
    pub fn synchronize(&self) -> Result {
        let streams = lock(&self.device.streams).clone();
        streams.iter().try_for_each(|stream| stream.synchronize())
    }

    /// What the drivers do before they free anything that queued work may use.
    pub fn wait_before_freeing(&self) -> Result {
        forbid_during_capture()?;
        self.drain()
    }

    /// Like `synchronize`, but other threads' captures are left alone.
    fn drain(&self) -> Result {
        let streams = lock(&self.device.streams).clone();
        streams.iter().try_for_each(|stream| stream.mark().reach())
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // Work that nobody waited for still runs on a card, so its violations count.
        let _ = self.drain();
        let _ = self.device.sticky.set(Code::CONTEXT_IS_DESTROYED);
        lock(&self.device.streams).clear();
        for allocation in self.device.memory.snapshot().iter() {
            let _ = self.device.memory.remove(allocation.address());
        }
    }
}

fn check_allocation(size: usize) -> Result {
    forbid_during_capture()?;
    if size == 0 { Err(Error::violation(Code::INVALID_VALUE, "an allocation of 0 bytes")) } else { Ok(()) }
}

/// Large allocations take whole 2 MiB pages, so a plan that counts exact bytes runs out here too.
fn footprint(size: usize) -> Option<usize> {
    size.checked_next_multiple_of(if size > 1 << 20 { 2 << 20 } else { 512 })
}
