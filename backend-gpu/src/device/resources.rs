//! Owners for what a driver hands out, so that every error path releases it.
//!
//! A release can fail only once the device has, and that error has been reported already.

use std::ptr::NonNull;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Once};
use std::time::Duration;

use everyarch_backend_api::Result;
use parking_lot::{Condvar, Mutex};

use crate::{DevicePointer, Driver, Handle};

static SUSPECTS: AtomicUsize = AtomicUsize::new(0);

/// Says, while it lives, that some stream may never end. A driver's free waits for every stream of the card,
/// so memory is leaked meanwhile.
pub(crate) struct StuckStream(());

impl StuckStream {
    pub(crate) fn suspect() -> Self {
        SUSPECTS.fetch_add(1, Ordering::SeqCst);
        Self(())
    }
}

impl Drop for StuckStream {
    fn drop(&mut self) {
        SUSPECTS.fetch_sub(1, Ordering::SeqCst);
    }
}

pub(crate) fn release(free: impl FnOnce() -> Result<()>) {
    if SUSPECTS.load(Ordering::SeqCst) == 0 {
        let _ = free();
    }
}

/// A queue of work. Memory belongs to a stream, and waits for it before it is freed.
pub(crate) struct Stream {
    pub(crate) driver: Arc<dyn Driver>,
    pub(crate) handle: Handle,
}

impl Stream {
    pub(crate) fn new(driver: &Arc<dyn Driver>) -> Result<Arc<Self>> {
        Self::with_priority(driver, 0)
    }

    /// See [`Driver::create_stream`].
    pub(crate) fn with_priority(driver: &Arc<dyn Driver>, priority: i32) -> Result<Arc<Self>> {
        Ok(Arc::new(Self { driver: driver.clone(), handle: driver.create_stream(priority)? }))
    }

    pub(crate) fn synchronize(&self) -> Result<()> {
        // SAFETY: the stream is alive.
        unsafe { self.driver.synchronize(self.handle) }
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        // SAFETY: this is the handle's last use.
        let _ = unsafe { self.driver.destroy_stream(self.handle) };
    }
}

/// Device memory.
pub(crate) struct Allocation {
    /// `None` if it is only planned.
    stream: Option<Arc<Stream>>,
    pointer: DevicePointer,
    bytes: usize,
}

impl Allocation {
    /// Leaves the memory unwritten, so that a sanitizer can see a read of it.
    pub(crate) fn new(stream: &Arc<Stream>, bytes: usize) -> Result<Self> {
        Ok(Self { stream: Some(stream.clone()), pointer: stream.driver.allocate(bytes.max(1))?, bytes })
    }

    /// Stands for memory in a program that is measured and never run.
    pub(crate) fn planned(bytes: usize) -> Self {
        Self { stream: None, pointer: DevicePointer::default(), bytes }
    }

    fn stream(&self) -> &Stream {
        self.stream.as_ref().expect("planned memory is never used")
    }

    pub(crate) fn zeroed(stream: &Arc<Stream>, bytes: usize) -> Result<Self> {
        let allocation = Self::new(stream, bytes)?;
        allocation.fill(0, 0, bytes)?;
        Ok(allocation)
    }

    /// Zeroed memory that others may write while a kernel reads it.
    pub(crate) fn coherent(stream: &Arc<Stream>, bytes: usize) -> Result<Self> {
        let allocation =
            Self { stream: Some(stream.clone()), pointer: stream.driver.allocate_coherent(bytes)?, bytes };
        allocation.fill(0, 0, bytes)?;
        Ok(allocation)
    }

    pub(crate) fn pointer(&self) -> DevicePointer {
        self.pointer
    }

    fn range(&self, offset: usize, bytes: usize) -> DevicePointer {
        assert!(
            offset + bytes <= self.bytes,
            "{offset} + {bytes} bytes pass an allocation of {}",
            self.bytes
        );
        self.pointer.plus(offset)
    }

    pub(crate) fn fill(&self, offset: usize, byte: u8, bytes: usize) -> Result<()> {
        if bytes == 0 {
            return Ok(());
        }
        // SAFETY: the range is checked, and the memory outlives the stream's work.
        unsafe { self.stream().driver.fill(self.stream().handle, self.range(offset, bytes), byte, bytes) }
    }

    /// Sets every byte from another stream of the same card, and waits only for that one.
    pub(crate) fn fill_beside(&self, other: &Stream, byte: u8) -> Result<()> {
        // SAFETY: the borrow lasts until that stream is idle.
        unsafe { other.driver.fill(other.handle, self.pointer, byte, self.bytes) }?;
        other.synchronize()
    }

    pub(crate) fn copy_from(&self, other: &Self) -> Result<()> {
        let from = other.range(0, self.bytes);
        // SAFETY: as in `fill`.
        unsafe { self.stream().driver.copy(self.stream().handle, self.pointer, from, self.bytes) }
    }

    /// Queues a copy from the host.
    ///
    /// # Safety
    ///
    /// `from` must stay as it is until the stream has passed this point.
    pub(crate) unsafe fn upload(&self, offset: usize, from: &[u8]) -> Result<()> {
        if from.is_empty() {
            return Ok(());
        }
        let to = self.range(offset, from.len());
        // SAFETY: the range is checked, and the caller vouches for the host's side.
        unsafe { self.stream().driver.upload(self.stream().handle, to, from.as_ptr(), from.len()) }
    }

    /// Queues a copy to the host.
    ///
    /// # Safety
    ///
    /// `to` must be left alone until the stream has passed this point.
    pub(crate) unsafe fn download(&self, offset: usize, to: &mut [u8]) -> Result<()> {
        if to.is_empty() {
            return Ok(());
        }
        let from = self.range(offset, to.len());
        // SAFETY: as in `upload`.
        unsafe { self.stream().driver.download(self.stream().handle, to.as_mut_ptr(), from, to.len()) }
    }

    /// Sets the first bytes, and waits.
    pub(crate) fn write(&self, from: &[u8]) -> Result<()> {
        // SAFETY: the borrow lasts until the stream is idle.
        unsafe { self.upload(0, from) }?;
        self.stream().synchronize()
    }

    /// Waits, and gives the bytes from `offset` on.
    pub(crate) fn read(&self, offset: usize, to: &mut [u8]) -> Result<()> {
        // SAFETY: the borrow lasts until the stream is idle.
        unsafe { self.download(offset, to) }?;
        self.stream().synchronize()
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        let Some(stream) = &self.stream else { return };
        let _ = stream.synchronize();
        // SAFETY: no work that uses the memory is left.
        release(|| unsafe { stream.driver.free(self.pointer) });
    }
}

/// Host memory for copies, aligned to 16 bytes: pinned where the host allows, so that they overlap
/// with the host's work, and ordinary where it does not, as under WSL2.
pub(crate) struct Staging {
    stream: Arc<Stream>,
    pinned: Option<NonNull<u8>>,
    pageable: Vec<u128>,
    bytes: usize,
}

// SAFETY: the pinned memory has no other owner, and no tie to a thread.
unsafe impl Send for Staging {}

impl Staging {
    pub(crate) fn new(stream: &Arc<Stream>, bytes: usize) -> Self {
        static WARNING: Once = Once::new();
        let mut staging = Self { stream: stream.clone(), pinned: None, pageable: vec![], bytes };
        match stream.driver.allocate_pinned(bytes.max(1), false) {
            Ok(pinned) => {
                // SAFETY: the driver has just given this many bytes.
                unsafe { pinned.write_bytes(0, bytes) };
                staging.pinned = Some(pinned);
            }
            Err(error) => {
                WARNING.call_once(|| {
                    tracing::warn!(
                        "pinned memory was refused, so copies will not overlap with steps: {}",
                        error.message
                    );
                });
                staging.pageable = vec![0; bytes.div_ceil(16)];
            }
        }
        staging
    }

    pub(crate) fn bytes(&mut self) -> &mut [u8] {
        match self.pinned {
            // SAFETY: `new` allocated and initialised this many bytes, and `self` is borrowed.
            Some(pinned) => unsafe { std::slice::from_raw_parts_mut(pinned.as_ptr(), self.bytes) },
            None => &mut bytemuck::cast_slice_mut(&mut self.pageable)[..self.bytes],
        }
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        let _ = self.stream.synchronize();
        if let Some(pinned) = self.pinned {
            // SAFETY: no copy that uses the memory is left.
            release(|| unsafe { self.stream.driver.free_pinned(pinned) });
        }
    }
}

/// Host memory that the kernels of several cards share. Its owner must outlast their work.
pub(crate) struct Mapped {
    driver: Arc<dyn Driver>,
    memory: NonNull<u8>,
}

// SAFETY: the host never touches the memory after it has been cleared.
unsafe impl Send for Mapped {}
// SAFETY: as above.
unsafe impl Sync for Mapped {}

impl Mapped {
    pub(crate) fn zeroed(driver: &Arc<dyn Driver>, bytes: usize) -> Result<Self> {
        let memory = driver.allocate_pinned(bytes, true)?;
        // SAFETY: the driver has just given this many bytes.
        unsafe { memory.write_bytes(0, bytes) };
        Ok(Self { driver: driver.clone(), memory })
    }

    pub(crate) fn address_for(&self, card: &dyn Driver) -> Result<DevicePointer> {
        // SAFETY: the memory is alive.
        unsafe { card.mapped_address(self.memory) }
    }
}

impl Drop for Mapped {
    fn drop(&mut self) {
        // SAFETY: the owner has waited for every kernel that uses the memory.
        release(|| unsafe { self.driver.free_pinned(self.memory) });
    }
}

/// A point in a stream.
pub(crate) struct Event {
    stream: Arc<Stream>,
    handle: Handle,
}

impl Event {
    pub(crate) fn new(stream: &Arc<Stream>, timed: bool) -> Result<Self> {
        Ok(Self { stream: stream.clone(), handle: stream.driver.create_event(timed)? })
    }

    /// A timed event at the stream's present end.
    pub(crate) fn now(stream: &Arc<Stream>) -> Result<Self> {
        let event = Self::new(stream, true)?;
        event.record()?;
        Ok(event)
    }

    pub(crate) fn record(&self) -> Result<()> {
        // SAFETY: both handles are alive.
        unsafe { self.stream.driver.record(self.stream.handle, self.handle) }
    }

    pub(crate) fn wait(&self) -> Result<()> {
        // SAFETY: the handle is alive.
        unsafe { self.stream.driver.wait(self.handle) }
    }

    /// Makes the later work of another stream of the card wait for the latest record.
    pub(crate) fn hold_back(&self, other: &Stream) -> Result<()> {
        // SAFETY: both handles are alive.
        unsafe { other.driver.wait_in(other.handle, self.handle) }
    }

    pub(crate) fn since(&self, start: &Self) -> Result<Duration> {
        self.wait()?;
        // SAFETY: both handles are alive.
        unsafe { self.stream.driver.elapsed(start.handle, self.handle) }
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: this is the handle's last use.
        let _ = unsafe { self.stream.driver.destroy_event(self.handle) };
    }
}

/// How many captures are under way, and word of each that ends. A read-write lock would not do: NCCL may make
/// one rank's capture wait for another's, which a waiting writer would keep from starting.
static CAPTURES: (Mutex<usize>, Condvar) = (Mutex::new(0), Condvar::new());

struct Capturing(());

impl Capturing {
    fn begin() -> Self {
        *CAPTURES.0.lock() += 1;
        Self(())
    }
}

impl Drop for Capturing {
    fn drop(&mut self) {
        *CAPTURES.0.lock() -= 1;
        CAPTURES.1.notify_all();
    }
}

/// For a call that synchronises the whole card, which invalidates any thread's capture on it.
pub(crate) fn between_captures<T>(call: impl FnOnce() -> T) -> T {
    let mut count = CAPTURES.0.lock();
    CAPTURES.1.wait_while(&mut count, |count| *count > 0);
    call()
}

/// Launches that replay as one.
pub(crate) struct Graph {
    stream: Arc<Stream>,
    handle: Handle,
}

impl Graph {
    /// Records what `launch` puts on the stream.
    pub(crate) fn capture(stream: &Arc<Stream>, launch: impl FnOnce() -> Result<()>) -> Result<Self> {
        let _capturing = Capturing::begin();
        // SAFETY: the stream is alive, and the capture ends below on every path.
        unsafe { stream.driver.begin_capture(stream.handle) }?;
        let launched = launch();
        // SAFETY: as above.
        let graph = unsafe { stream.driver.end_capture(stream.handle) }
            .map(|handle| Self { stream: stream.clone(), handle });
        launched.and(graph)
    }

    /// # Safety
    ///
    /// The contract of every launch that was captured must hold now.
    pub(crate) unsafe fn launch(&self) -> Result<()> {
        // SAFETY: both handles are alive, and the caller vouches for the rest.
        unsafe { self.stream.driver.launch_graph(self.stream.handle, self.handle) }
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        let _ = self.stream.synchronize();
        // SAFETY: this is the handle's last use.
        let _ = unsafe { self.stream.driver.destroy_graph(self.handle) };
    }
}
