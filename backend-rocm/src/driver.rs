//! [`Driver`] over HIP's module interface.

use std::ffi::{CString, c_void};
use std::ptr::{NonNull, null_mut};
use std::time::Duration;

use everyarch_backend_api::{Bytes, Error, ErrorKind, Memory, Result};
use everyarch_backend_gpu::{DevicePointer, Driver, Handle, Kernel, KernelShape, created};

use crate::bindings::{self, Hip};
use crate::runtime::{call, check, lacks};

pub(crate) struct HipDriver {
    pub(crate) hip: &'static Hip,
    pub(crate) device: i32,
}

fn address(pointer: DevicePointer) -> *mut c_void {
    pointer.0 as *mut c_void
}

/// `call!` on this driver's device, which is a setting of each thread.
macro_rules! call_on {
    ($driver:expr, $($call:tt)*) => {
        call!($driver.hip, hipSetDevice($driver.device)).and_then(|()| call!($driver.hip, $($call)*))
    };
}

#[expect(
    clippy::undocumented_unsafe_blocks,
    reason = "each is one runtime call, whose arguments are locals or are covered by the trait's contract"
)]
impl Driver for HipDriver {
    fn memory(&self) -> Result<Memory> {
        let (mut free, mut total) = (0, 0);
        unsafe { call_on!(self, hipMemGetInfo(&mut free, &mut total)) }?;
        Ok(Memory { total: Bytes(total as u64), free: Bytes(free as u64) })
    }

    fn allocate(&self, bytes: usize) -> Result<DevicePointer> {
        let memory = created(|memory| unsafe { call_on!(self, hipMalloc(memory, bytes)) })?;
        Ok(DevicePointer(memory.0 as u64))
    }

    unsafe fn free(&self, memory: DevicePointer) -> Result<()> {
        unsafe { call_on!(self, hipFree(address(memory))) }
    }

    fn allocate_pinned(&self, bytes: usize, mapped: bool) -> Result<NonNull<u8>> {
        let flags = if mapped { bindings::HOST_MALLOC_SHARED } else { bindings::HOST_MALLOC_DEFAULT };
        let memory = created(|memory| unsafe { call_on!(self, hipHostMalloc(memory, bytes, flags)) })?;
        NonNull::new(memory.raw())
            .ok_or_else(|| Error::new(ErrorKind::OutOfMemory, "hipHostMalloc gave no memory"))
    }

    unsafe fn free_pinned(&self, memory: NonNull<u8>) -> Result<()> {
        unsafe { call_on!(self, hipHostFree(memory.as_ptr().cast())) }
    }

    fn make_current(&self) -> Result<()> {
        unsafe { call!(self.hip, hipSetDevice(self.device)) }
    }

    fn enable_peer(&self, index: usize) -> Result<bool> {
        const ENABLE: &str = "hipDeviceEnablePeerAccess";
        let mut can_access = 0;
        unsafe { call_on!(self, hipDeviceCanAccessPeer(&mut can_access, self.device, index as i32)) }?;
        if can_access == 0 {
            return Ok(false);
        }
        let enable = self.hip.hipDeviceEnablePeerAccess.as_ref().map_err(|_| lacks(ENABLE))?;
        match unsafe { enable(index as i32, 0) } {
            bindings::ERROR_PEER_ENABLED => Ok(true),
            status => check(self.hip, ENABLE, status).map(|()| true),
        }
    }

    fn allocate_coherent(&self, bytes: usize) -> Result<DevicePointer> {
        let flags = bindings::DEVICE_MALLOC_UNCACHED;
        match created(|memory| unsafe { call_on!(self, hipExtMallocWithFlags(memory, bytes, flags)) })? {
            Handle(0) => Err(Error::new(ErrorKind::OutOfMemory, "hipExtMallocWithFlags gave no memory")),
            Handle(memory) => Ok(DevicePointer(memory as u64)),
        }
    }

    unsafe fn mapped_address(&self, memory: NonNull<u8>) -> Result<DevicePointer> {
        let host = memory.as_ptr().cast();
        let mapped = created(|mapped| unsafe { call_on!(self, hipHostGetDevicePointer(mapped, host, 0)) })?;
        Ok(DevicePointer(mapped.0 as u64))
    }

    fn create_stream(&self, priority: i32) -> Result<Handle> {
        let flags = bindings::STREAM_NON_BLOCKING;
        created(|stream| unsafe { call_on!(self, hipStreamCreateWithPriority(stream, flags, priority)) })
    }

    unsafe fn destroy_stream(&self, stream: Handle) -> Result<()> {
        unsafe { call_on!(self, hipStreamDestroy(stream.raw())) }
    }

    unsafe fn synchronize(&self, stream: Handle) -> Result<()> {
        unsafe { call_on!(self, hipStreamSynchronize(stream.raw())) }
    }

    unsafe fn upload(&self, stream: Handle, to: DevicePointer, from: *const u8, bytes: usize) -> Result<()> {
        let from = from.cast_mut().cast();
        unsafe { call_on!(self, hipMemcpyHtoDAsync(address(to), from, bytes, stream.raw())) }
    }

    unsafe fn download(&self, stream: Handle, to: *mut u8, from: DevicePointer, bytes: usize) -> Result<()> {
        unsafe { call_on!(self, hipMemcpyDtoHAsync(to.cast(), address(from), bytes, stream.raw())) }
    }

    unsafe fn copy(
        &self,
        stream: Handle,
        to: DevicePointer,
        from: DevicePointer,
        bytes: usize,
    ) -> Result<()> {
        unsafe { call_on!(self, hipMemcpyDtoDAsync(address(to), address(from), bytes, stream.raw())) }
    }

    unsafe fn fill(&self, stream: Handle, to: DevicePointer, byte: u8, bytes: usize) -> Result<()> {
        unsafe { call_on!(self, hipMemsetD8Async(address(to), byte, bytes, stream.raw())) }
    }

    fn create_event(&self, timed: bool) -> Result<Handle> {
        let flags = if timed { bindings::EVENT_DEFAULT } else { bindings::EVENT_DISABLE_TIMING };
        created(|event| unsafe { call_on!(self, hipEventCreateWithFlags(event, flags)) })
    }

    unsafe fn destroy_event(&self, event: Handle) -> Result<()> {
        unsafe { call_on!(self, hipEventDestroy(event.raw())) }
    }

    unsafe fn record(&self, stream: Handle, event: Handle) -> Result<()> {
        unsafe { call_on!(self, hipEventRecord(event.raw(), stream.raw())) }
    }

    unsafe fn wait_in(&self, stream: Handle, event: Handle) -> Result<()> {
        unsafe { call_on!(self, hipStreamWaitEvent(stream.raw(), event.raw(), 0)) }
    }

    unsafe fn wait(&self, event: Handle) -> Result<()> {
        unsafe { call_on!(self, hipEventSynchronize(event.raw())) }
    }

    unsafe fn elapsed(&self, start: Handle, end: Handle) -> Result<Duration> {
        let mut milliseconds = 0.0;
        unsafe { call_on!(self, hipEventElapsedTime(&mut milliseconds, start.raw(), end.raw())) }?;
        Ok(Duration::try_from_secs_f32(milliseconds / 1e3).unwrap_or_default())
    }

    unsafe fn load_module(&self, image: &[u8]) -> Result<Handle> {
        created(|module| unsafe { call_on!(self, hipModuleLoadData(module, image.as_ptr().cast())) })
    }

    unsafe fn unload_module(&self, module: Handle) -> Result<()> {
        unsafe { call_on!(self, hipModuleUnload(module.raw())) }
    }

    // A block may take all 64 KB of shared memory without asking.
    unsafe fn function(&self, module: Handle, name: &str, _shared_bytes: u32) -> Result<Handle> {
        let name = CString::new(name).unwrap_or_default();
        created(|function| unsafe {
            call_on!(self, hipModuleGetFunction(function, module.raw(), name.as_ptr()))
        })
    }

    unsafe fn launch(&self, stream: Handle, kernel: &Kernel, grid: [u32; 3], argument: &[u8]) -> Result<()> {
        let ([x, y, z], KernelShape { threads, shared_bytes, .. }) = (grid, kernel.shape);
        // HIP's header documents only this way of passing arguments.
        let mut size = argument.len();
        let mut extra = [
            bindings::LAUNCH_BUFFER as usize as *mut c_void,
            argument.as_ptr().cast_mut().cast(),
            bindings::LAUNCH_BUFFER_SIZE as usize as *mut c_void,
            (&raw mut size).cast(),
            bindings::LAUNCH_END as usize as *mut c_void,
        ];
        let (function, stream, extra) = (kernel.function.raw(), stream.raw(), extra.as_mut_ptr());
        unsafe {
            call_on!(
                self,
                hipModuleLaunchKernel(
                    function,
                    x,
                    y,
                    z,
                    threads,
                    1,
                    1,
                    shared_bytes,
                    stream,
                    null_mut(),
                    extra
                )
            )
        }
    }

    unsafe fn begin_capture(&self, stream: Handle) -> Result<()> {
        unsafe { call_on!(self, hipStreamBeginCapture(stream.raw(), bindings::CAPTURE_THREAD_LOCAL)) }
    }

    unsafe fn end_capture(&self, stream: Handle) -> Result<Handle> {
        let graph = created(|graph| unsafe { call_on!(self, hipStreamEndCapture(stream.raw(), graph)) })?;
        let ready = created(|ready| unsafe {
            call_on!(self, hipGraphInstantiate(ready, graph.raw(), null_mut(), null_mut(), 0))
        });
        unsafe { call_on!(self, hipGraphDestroy(graph.raw())) }.and(ready)
    }

    unsafe fn launch_graph(&self, stream: Handle, graph: Handle) -> Result<()> {
        unsafe { call_on!(self, hipGraphLaunch(graph.raw(), stream.raw())) }
    }

    unsafe fn destroy_graph(&self, graph: Handle) -> Result<()> {
        unsafe { call_on!(self, hipGraphExecDestroy(graph.raw())) }
    }
}
