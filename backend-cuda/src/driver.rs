//! [`Driver`] over CUDA's driver API, on a card's primary context.

use std::ffi::{CString, c_void};
use std::ptr::{NonNull, null_mut};
use std::time::Duration;

use cudarc::driver::DriverError;
use cudarc::driver::sys::{self, CUevent_flags, CUfunction_attribute, CUresult};
use everyarch_backend_api::{Bytes, Error, ErrorKind, Memory, Result};
use everyarch_backend_gpu::{
    BlasLibrary, BoxedMatrix, DevicePointer, Driver, Handle, Kernel, KernelShape, created,
};

use crate::cublas::Cublas;
use crate::wsl;

/// Calls a function of the driver, and names it in any error.
macro_rules! call {
    ($function:ident($($argument:expr),*)) => {
        $crate::driver::check(stringify!($function), cudarc::driver::sys::$function($($argument),*))
    };
}
pub(crate) use call;

pub(crate) fn describe(status: CUresult) -> String {
    match DriverError(status).error_string() {
        Ok(text) => format!("{} (error {})", text.to_string_lossy(), status as u32),
        Err(_) => format!("error {}", status as u32),
    }
}

pub(crate) fn check(function: &str, status: CUresult) -> Result<()> {
    let (kind, help) = match status {
        CUresult::CUDA_SUCCESS => return Ok(()),
        CUresult::CUDA_ERROR_OUT_OF_MEMORY => (
            ErrorKind::OutOfMemory,
            "see what else `nvidia-smi` shows on the card, or lower --gpu-memory-utilization",
        ),
        CUresult::CUDA_ERROR_DEVICE_UNAVAILABLE => (
            ErrorKind::Unsupported,
            "another process holds the card in exclusive mode: stop it, or pick another card",
        ),
        CUresult::CUDA_ERROR_JIT_COMPILER_NOT_FOUND => (
            ErrorKind::Unsupported,
            "install the driver's libnvidia-ptxjitcompiler, which compiles kernels for this card",
        ),
        _ => (ErrorKind::Device, "run `everyarch check`, and look for Xid lines in `dmesg`"),
    };
    Err(Error::new(kind, format!("NVIDIA's driver failed in {function}: {}", describe(status))).help(help))
}

pub(crate) struct CudaDriver {
    device: sys::CUdevice,
    context: Handle,
}

/// `call!` in this driver's context, which is a setting of each thread.
macro_rules! call_in {
    ($driver:expr, $($call:tt)*) => {
        call!(cuCtxSetCurrent($driver.context.raw())).and_then(|()| call!($($call)*))
    };
}

impl CudaDriver {
    pub(crate) fn retain(device: sys::CUdevice) -> Result<Self> {
        // SAFETY: the device came from the driver.
        let context = created(|context| unsafe { call!(cuDevicePrimaryCtxRetain(context, device)) })?;
        Ok(Self { device, context })
    }
}

impl Drop for CudaDriver {
    fn drop(&mut self) {
        // SAFETY: this balances `retain`, and all that the context holds keeps this driver alive.
        let _ = unsafe { call!(cuDevicePrimaryCtxRelease_v2(self.device)) };
    }
}

#[expect(
    clippy::undocumented_unsafe_blocks,
    reason = "each is one driver call, whose arguments are locals or are covered by the trait's contract"
)]
impl Driver for CudaDriver {
    fn memory(&self) -> Result<Memory> {
        let (mut free, mut total) = (0, 0);
        unsafe { call_in!(self, cuMemGetInfo_v2(&mut free, &mut total)) }?;
        Ok(wsl::resident(Memory { total: Bytes(total as u64), free: Bytes(free as u64) }))
    }

    fn allocate(&self, bytes: usize) -> Result<DevicePointer> {
        let mut pointer = 0;
        unsafe { call_in!(self, cuMemAlloc_v2(&mut pointer, bytes)) }?;
        Ok(DevicePointer(pointer))
    }

    unsafe fn free(&self, memory: DevicePointer) -> Result<()> {
        unsafe { call_in!(self, cuMemFree_v2(memory.0)) }
    }

    fn allocate_pinned(&self, bytes: usize, mapped: bool) -> Result<NonNull<u8>> {
        let flags = if mapped { sys::CU_MEMHOSTALLOC_PORTABLE | sys::CU_MEMHOSTALLOC_DEVICEMAP } else { 0 };
        let memory = created(|memory| unsafe { call_in!(self, cuMemHostAlloc(memory, bytes, flags)) })?;
        NonNull::new(memory.raw())
            .ok_or_else(|| Error::new(ErrorKind::OutOfMemory, "cuMemHostAlloc gave no memory"))
    }

    unsafe fn free_pinned(&self, memory: NonNull<u8>) -> Result<()> {
        unsafe { call_in!(self, cuMemFreeHost(memory.as_ptr().cast())) }
    }

    fn make_current(&self) -> Result<()> {
        unsafe { call!(cuCtxSetCurrent(self.context.raw())) }
    }

    fn enable_peer(&self, index: usize) -> Result<bool> {
        let (mut device, mut can_access) = (0, 0);
        unsafe { call!(cuDeviceGet(&mut device, index as i32)) }?;
        unsafe { call!(cuDeviceCanAccessPeer(&mut can_access, self.device, device)) }?;
        if can_access == 0 {
            return Ok(false);
        }
        let peer = Self::retain(device)?;
        self.make_current()?;
        match unsafe { sys::cuCtxEnablePeerAccess(peer.context.raw(), 0) } {
            CUresult::CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED => Ok(true),
            status => check("cuCtxEnablePeerAccess", status).map(|()| true),
        }
    }

    // Peers' writes go through the owner's L2, so any allocation is coherent.
    fn allocate_coherent(&self, bytes: usize) -> Result<DevicePointer> {
        self.allocate(bytes)
    }

    unsafe fn mapped_address(&self, memory: NonNull<u8>) -> Result<DevicePointer> {
        let mut pointer = 0;
        unsafe { call_in!(self, cuMemHostGetDevicePointer_v2(&mut pointer, memory.as_ptr().cast(), 0)) }?;
        Ok(DevicePointer(pointer))
    }

    fn create_stream(&self, priority: i32) -> Result<Handle> {
        let flags = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        created(|stream| unsafe { call_in!(self, cuStreamCreateWithPriority(stream, flags, priority)) })
    }

    unsafe fn destroy_stream(&self, stream: Handle) -> Result<()> {
        unsafe { call_in!(self, cuStreamDestroy_v2(stream.raw())) }
    }

    unsafe fn synchronize(&self, stream: Handle) -> Result<()> {
        unsafe { call_in!(self, cuStreamSynchronize(stream.raw())) }
    }

    unsafe fn upload(&self, stream: Handle, to: DevicePointer, from: *const u8, bytes: usize) -> Result<()> {
        unsafe { call_in!(self, cuMemcpyHtoDAsync_v2(to.0, from.cast(), bytes, stream.raw())) }
    }

    unsafe fn download(&self, stream: Handle, to: *mut u8, from: DevicePointer, bytes: usize) -> Result<()> {
        unsafe { call_in!(self, cuMemcpyDtoHAsync_v2(to.cast(), from.0, bytes, stream.raw())) }
    }

    unsafe fn copy(
        &self,
        stream: Handle,
        to: DevicePointer,
        from: DevicePointer,
        bytes: usize,
    ) -> Result<()> {
        unsafe { call_in!(self, cuMemcpyDtoDAsync_v2(to.0, from.0, bytes, stream.raw())) }
    }

    unsafe fn fill(&self, stream: Handle, to: DevicePointer, byte: u8, bytes: usize) -> Result<()> {
        unsafe { call_in!(self, cuMemsetD8Async(to.0, byte, bytes, stream.raw())) }
    }

    fn create_event(&self, timed: bool) -> Result<Handle> {
        let flags =
            if timed { CUevent_flags::CU_EVENT_DEFAULT } else { CUevent_flags::CU_EVENT_DISABLE_TIMING };
        created(|event| unsafe { call_in!(self, cuEventCreate(event, flags as u32)) })
    }

    unsafe fn destroy_event(&self, event: Handle) -> Result<()> {
        unsafe { call_in!(self, cuEventDestroy_v2(event.raw())) }
    }

    unsafe fn record(&self, stream: Handle, event: Handle) -> Result<()> {
        unsafe { call_in!(self, cuEventRecord(event.raw(), stream.raw())) }
    }

    unsafe fn wait_in(&self, stream: Handle, event: Handle) -> Result<()> {
        unsafe { call_in!(self, cuStreamWaitEvent(stream.raw(), event.raw(), 0)) }
    }

    unsafe fn wait(&self, event: Handle) -> Result<()> {
        unsafe { call_in!(self, cuEventSynchronize(event.raw())) }
    }

    unsafe fn elapsed(&self, start: Handle, end: Handle) -> Result<Duration> {
        let mut milliseconds = 0.0;
        unsafe { call_in!(self, cuEventElapsedTime(&mut milliseconds, start.raw(), end.raw())) }?;
        Ok(Duration::try_from_secs_f32(milliseconds / 1e3).unwrap_or_default())
    }

    unsafe fn load_module(&self, image: &[u8]) -> Result<Handle> {
        created(|module| unsafe { call_in!(self, cuModuleLoadData(module, image.as_ptr().cast())) })
    }

    unsafe fn unload_module(&self, module: Handle) -> Result<()> {
        unsafe { call_in!(self, cuModuleUnload(module.raw())) }
    }

    unsafe fn function(&self, module: Handle, name: &str, shared_bytes: u32) -> Result<Handle> {
        let name = CString::new(name).unwrap_or_default();
        let function = created(|function| unsafe {
            call_in!(self, cuModuleGetFunction(function, module.raw(), name.as_ptr()))
        })?;
        // A block gets more than 48 KB only by asking.
        let limit = CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
        unsafe { call_in!(self, cuFuncSetAttribute(function.raw(), limit, shared_bytes as i32)) }?;
        Ok(function)
    }

    unsafe fn launch(&self, stream: Handle, kernel: &Kernel, grid: [u32; 3], argument: &[u8]) -> Result<()> {
        let ([x, y, z], KernelShape { threads, shared_bytes, .. }) = (grid, kernel.shape);
        let mut parameter = argument.as_ptr() as *mut c_void;
        let (function, stream) = (kernel.function.raw(), stream.raw());
        unsafe {
            call_in!(
                self,
                cuLaunchKernel(
                    function,
                    x,
                    y,
                    z,
                    threads,
                    1,
                    1,
                    shared_bytes,
                    stream,
                    &mut parameter,
                    null_mut()
                )
            )
        }
    }

    fn tensor_map(&self, matrix: &BoxedMatrix) -> Result<[u64; 16]> {
        let mut map = sys::CUtensorMap { opaque: [0; 16] };
        // The dimension that is contiguous comes first, and has no stride.
        let (sides, strides) = ([matrix.columns as u64, matrix.rows as u64], [2 * matrix.columns as u64]);
        let (box_sides, steps) = ([matrix.box_columns as u32, matrix.box_rows as u32], [1; 2]);
        unsafe {
            call_in!(
                self,
                cuTensorMapEncodeTiled(
                    &mut map,
                    sys::CUtensorMapDataType::CU_TENSOR_MAP_DATA_TYPE_UINT16,
                    2,
                    matrix.start.0 as *mut c_void,
                    sides.as_ptr(),
                    strides.as_ptr(),
                    box_sides.as_ptr(),
                    steps.as_ptr(),
                    sys::CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE,
                    sys::CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_128B,
                    sys::CUtensorMapL2promotion::CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                    sys::CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE
                )
            )
        }?;
        Ok(map.opaque)
    }

    fn blas(&self) -> Option<&'static dyn BlasLibrary> {
        Some(Cublas::get()?)
    }

    unsafe fn begin_capture(&self, stream: Handle) -> Result<()> {
        let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
        unsafe { call_in!(self, cuStreamBeginCapture_v2(stream.raw(), mode)) }
    }

    unsafe fn end_capture(&self, stream: Handle) -> Result<Handle> {
        let graph = created(|graph| unsafe { call_in!(self, cuStreamEndCapture(stream.raw(), graph)) })?;
        let ready =
            created(|ready| unsafe { call_in!(self, cuGraphInstantiateWithFlags(ready, graph.raw(), 0)) });
        unsafe { call_in!(self, cuGraphDestroy(graph.raw())) }.and(ready)
    }

    unsafe fn launch_graph(&self, stream: Handle, graph: Handle) -> Result<()> {
        unsafe { call_in!(self, cuGraphLaunch(graph.raw(), stream.raw())) }
    }

    unsafe fn destroy_graph(&self, graph: Handle) -> Result<()> {
        unsafe { call_in!(self, cuGraphExecDestroy(graph.raw())) }
    }
}
