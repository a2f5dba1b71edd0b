//! What a vendor's driver must do. CUDA and HIP each have one call for nearly every method.

use std::ptr::{NonNull, null_mut};
use std::time::Duration;

use everyarch_backend_api::{Error, ErrorKind, Memory, Result};

use crate::{BlasLibrary, Kernel};

/// An address in device memory. Zero is null.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(transparent)]
pub struct DevicePointer(pub u64);

impl DevicePointer {
    pub(crate) fn plus(self, bytes: usize) -> Self {
        Self(self.0 + bytes as u64)
    }
}

/// A row-major matrix of 16-bit elements, as a card's copy engine reads it: a box at a time, with zeros for what is
/// outside the matrix, into rows of 128 bytes that are swizzled.
#[derive(Clone, Copy, Debug)]
pub struct BoxedMatrix {
    /// Its first element.
    pub start: DevicePointer,
    /// Its rows.
    pub rows: usize,
    /// The elements of a row, which are a multiple of eight.
    pub columns: usize,
    /// The rows of a box.
    pub box_rows: usize,
    /// The elements in each of them.
    pub box_columns: usize,
}

/// The driver's name for a stream, event, module, function or graph.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Handle(pub usize);

impl Handle {
    /// The pointer that the driver's functions take.
    pub fn raw<T>(self) -> *mut T {
        self.0 as *mut T
    }
}

/// The handle that `create` writes.
pub fn created<T>(create: impl FnOnce(*mut *mut T) -> Result<()>) -> Result<Handle> {
    let mut handle = null_mut();
    create(&mut handle).map(|()| Handle(handle as usize))
}

/// One open device. Any thread may call any method, so each makes the device current first.
///
/// # Safety
///
/// The unsafe methods share one contract. Every handle and pointer came from this driver, is of the
/// kind that the parameter names, and has not been released. Every range lies inside one allocation.
/// Memory that queued work uses stays valid, and the host leaves it alone, until that work has ended.
#[expect(clippy::missing_safety_doc, reason = "the trait states the one contract")]
pub trait Driver: Send + Sync {
    /// The device's memory now.
    fn memory(&self) -> Result<Memory>;
    /// Device memory, aligned to 256 bytes. `bytes` is not zero.
    fn allocate(&self, bytes: usize) -> Result<DevicePointer>;
    /// Releases what `allocate` gave.
    unsafe fn free(&self, memory: DevicePointer) -> Result<()>;
    /// Page-locked host memory, aligned to 16 bytes at least. Some hosts refuse, which is no fault.
    /// If it is `mapped`, running kernels of all devices see each other's writes in it.
    fn allocate_pinned(&self, bytes: usize, mapped: bool) -> Result<NonNull<u8>>;
    /// Releases what `allocate_pinned` gave.
    unsafe fn free_pinned(&self, memory: NonNull<u8>) -> Result<()>;

    /// Makes the device this thread's own, for a library that is called next.
    fn make_current(&self) -> Result<()>;
    /// Lets kernels write to the device that the driver numbers `index`, or says that they cannot.
    fn enable_peer(&self, index: usize) -> Result<bool>;
    /// Device memory in which a running kernel sees what others write. `free` releases it.
    fn allocate_coherent(&self, bytes: usize) -> Result<DevicePointer>;
    /// This device's address for mapped memory that `allocate_pinned` gave, on this or another device.
    unsafe fn mapped_address(&self, memory: NonNull<u8>) -> Result<DevicePointer>;

    /// A stream that does not synchronise with the default one. Of the blocks that wait for a place, those of
    /// the stream with the lowest `priority` start first. 0 is the usual one.
    fn create_stream(&self, priority: i32) -> Result<Handle>;
    /// Releases a stream.
    unsafe fn destroy_stream(&self, stream: Handle) -> Result<()>;
    /// Waits for all of a stream's work.
    unsafe fn synchronize(&self, stream: Handle) -> Result<()>;
    /// Queues a copy from host memory, pinned or not.
    unsafe fn upload(&self, stream: Handle, to: DevicePointer, from: *const u8, bytes: usize) -> Result<()>;
    /// Queues a copy to host memory, pinned or not.
    unsafe fn download(&self, stream: Handle, to: *mut u8, from: DevicePointer, bytes: usize) -> Result<()>;
    /// Queues a copy within the device.
    unsafe fn copy(&self, stream: Handle, to: DevicePointer, from: DevicePointer, bytes: usize)
    -> Result<()>;
    /// Queues the setting of every byte of a range.
    unsafe fn fill(&self, stream: Handle, to: DevicePointer, byte: u8, bytes: usize) -> Result<()>;

    /// An event, which notes the time only if `timed`.
    fn create_event(&self, timed: bool) -> Result<Handle>;
    /// Releases an event.
    unsafe fn destroy_event(&self, event: Handle) -> Result<()>;
    /// Queues an event.
    unsafe fn record(&self, stream: Handle, event: Handle) -> Result<()>;
    /// Makes a stream's later work wait for the event's latest record, without blocking the host.
    unsafe fn wait_in(&self, stream: Handle, event: Handle) -> Result<()>;
    /// Waits until a recorded event has been reached.
    unsafe fn wait(&self, event: Handle) -> Result<()>;
    /// The device's time between two timed events that have been reached.
    unsafe fn elapsed(&self, start: Handle, end: Handle) -> Result<Duration>;

    /// Loads an image, which is followed by a zero byte, is aligned to 16, and outlives the module.
    unsafe fn load_module(&self, image: &[u8]) -> Result<Handle>;
    /// Releases a module and its functions.
    unsafe fn unload_module(&self, module: Handle) -> Result<()>;
    /// A module's kernel, allowed to take `shared_bytes` of dynamic shared memory.
    unsafe fn function(&self, module: Handle, name: &str, shared_bytes: u32) -> Result<Handle>;
    /// Queues a kernel, whose one parameter is the struct in `argument`. The bytes are copied.
    unsafe fn launch(&self, stream: Handle, kernel: &Kernel, grid: [u32; 3], argument: &[u8]) -> Result<()>;

    /// The tensor map through which a kernel copies from a matrix. It queues nothing, and reads no device memory.
    fn tensor_map(&self, _matrix: &BoxedMatrix) -> Result<[u64; 16]> {
        Err(Error::new(ErrorKind::Unsupported, "this driver has no tensor maps"))
    }

    /// The vendor's library of products, if it is installed. The first call loads it.
    fn blas(&self) -> Option<&'static dyn BlasLibrary> {
        None
    }

    /// Starts to record this thread's launches on a stream, in place of running them.
    unsafe fn begin_capture(&self, stream: Handle) -> Result<()>;
    /// Stops recording, and gives a graph that is ready to launch.
    unsafe fn end_capture(&self, stream: Handle) -> Result<Handle>;
    /// Queues a graph.
    unsafe fn launch_graph(&self, stream: Handle, graph: Handle) -> Result<()>;
    /// Releases a graph.
    unsafe fn destroy_graph(&self, graph: Handle) -> Result<()>;
}
