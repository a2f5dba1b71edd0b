//! NCCL as a carrier, or RCCL, which has the same interface. It is loaded at run time.

use std::ffi::{CStr, c_char, c_int};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{Receiver, channel};
use std::time::Duration;

use everyarch_backend_api::{DType, Error, ErrorKind, Result};
use parking_lot::Mutex;

use super::message::CHUNK;
use super::waiting::{spawn, within};
use super::wire::Carrier;
use super::{Call, Member, another_rank_failed};
use crate::{DevicePointer, Driver, find_library};

const PATH_VARIABLE: &str = "VLLM_NCCL_SO_PATH";

// From nccl.h.
const SUCCESS: c_int = 0;
const SUM: c_int = 0;
const FLOAT16: c_int = 6;
const FLOAT32: c_int = 7;
const BFLOAT16: c_int = 9;

/// `ncclComm_t` and the driver's stream: both are pointers.
type Opaque = usize;

/// A vendor's library of collectives.
#[derive(Clone, Debug)]
pub struct CollectiveLibrary {
    /// `NCCL` or `RCCL`.
    pub name: &'static str,
    /// Where to look for it, in order. A bare name is left to the loader's search.
    pub paths: fn() -> Vec<PathBuf>,
}

/// The functions of a library that stays loaded, because it starts threads of its own.
#[derive(Clone, Copy)]
pub(super) struct Api {
    pub(super) name: &'static str,
    version: c_int,
    error_string: unsafe extern "C" fn(c_int) -> *const c_char,
    init_all: unsafe extern "C" fn(*mut Opaque, c_int, *const c_int) -> c_int,
    abort: unsafe extern "C" fn(Opaque) -> c_int,
    all_reduce:
        unsafe extern "C" fn(DevicePointer, DevicePointer, usize, c_int, c_int, Opaque, Opaque) -> c_int,
    all_gather: unsafe extern "C" fn(DevicePointer, DevicePointer, usize, c_int, Opaque, Opaque) -> c_int,
}

impl Api {
    /// The library, if it is installed.
    pub(super) fn find(&CollectiveLibrary { name, paths }: &CollectiveLibrary) -> Option<Self> {
        find_library(name, PATH_VARIABLE, paths, |path| Self::load(name, path))
    }

    fn load(name: &'static str, path: &Path) -> std::result::Result<Self, libloading::Error> {
        // SAFETY: loading it runs only its own initialisers, and each type is that of nccl.h.
        unsafe {
            let library = Box::leak(Box::new(libloading::Library::new(path)?));
            let mut version = 0;
            library.get::<unsafe extern "C" fn(*mut c_int) -> c_int>(b"ncclGetVersion")?(&mut version);
            Ok(Self {
                name,
                version,
                error_string: *library.get(b"ncclGetErrorString")?,
                init_all: *library.get(b"ncclCommInitAll")?,
                abort: *library.get(b"ncclCommAbort")?,
                all_reduce: *library.get(b"ncclAllReduce")?,
                all_gather: *library.get(b"ncclAllGather")?,
            })
        }
    }

    /// Such as `NCCL 2.21.5`.
    pub(super) fn title(&self) -> String {
        // Releases up to 2.8 have one digit for the minor number.
        let major = if self.version < 10_000 { 1000 } else { 10_000 };
        format!(
            "{} {}.{}.{}",
            self.name,
            self.version / major,
            self.version % major / 100,
            self.version % 100
        )
    }

    fn check(&self, function: &str, status: c_int) -> Result<()> {
        if status == SUCCESS {
            return Ok(());
        }
        // SAFETY: the function takes any number, and gives a static C string.
        let text = unsafe { CStr::from_ptr((self.error_string)(status)) }.to_string_lossy();
        let message = format!("{} failed in {function}: {text} (error {status})", self.name);
        Err(Error::new(ErrorKind::Device, message).help("set NCCL_DEBUG=WARN to see why"))
    }
}

struct Communicator {
    handle: Opaque,
    driver: Arc<dyn Driver>,
    /// Held during a call, which an abort should not cut into.
    in_use: Mutex<()>,
}

impl Communicator {
    fn abort(&self, api: Api) {
        // A call that lasts longer is waiting for a rank that has failed, and only the abort will end it.
        drop(self.in_use.try_lock_for(Duration::from_secs(1)));
        let _ = self.driver.make_current();
        // SAFETY: no call starts once the abort has been announced, and there is only one abort.
        unsafe { (api.abort)(self.handle) };
    }
}

pub(super) struct Nccl {
    api: Api,
    dtype: DType,
    communicators: Vec<Arc<Communicator>>,
    is_aborted: AtomicBool,
    /// Closed when every abort has returned.
    aborts: Mutex<Option<Receiver<()>>>,
}

impl Nccl {
    /// Each member must have a card of its own.
    pub(super) fn start(api: Api, members: &[Member], dtype: DType, patience: Duration) -> Result<Self> {
        let members = members.to_vec();
        within(patience, move || {
            let cards: Vec<_> = members.iter().map(|member| member.index as c_int).collect();
            let mut handles = vec![0; cards.len()];
            members[0].driver.make_current()?;
            // SAFETY: both lists have an entry for each rank.
            let status =
                unsafe { (api.init_all)(handles.as_mut_ptr(), cards.len() as c_int, cards.as_ptr()) };
            api.check("ncclCommInitAll", status)?;
            let communicator = |(handle, member): (_, Member)| {
                Arc::new(Communicator { handle, driver: member.driver, in_use: Mutex::new(()) })
            };
            let communicators = handles.into_iter().zip(members).map(communicator).collect();
            Ok(Self { api, dtype, communicators, is_aborted: false.into(), aborts: Mutex::default() })
        })
    }

    fn enqueue(
        &self,
        call: &Call<'_>,
        function: &str,
        run: impl FnOnce(Opaque, Opaque) -> c_int,
    ) -> Result<()> {
        let communicator = &self.communicators[call.rank];
        let _in_use = communicator.in_use.lock();
        if self.is_aborted.load(Ordering::SeqCst) {
            return Err(another_rank_failed());
        }
        communicator.driver.make_current()?;
        self.api.check(function, run(communicator.handle, call.queue.stream.handle.0))
    }
}

impl Carrier for Nccl {
    unsafe fn sum(&self, call: &Call<'_>, wire: DevicePointer, chunks: usize) -> Result<()> {
        let format = if self.dtype == DType::BF16 { BFLOAT16 } else { FLOAT16 };
        // SAFETY: the communicator is alive, and the caller vouches for the wire.
        self.enqueue(call, "ncclAllReduce", |communicator, stream| unsafe {
            (self.api.all_reduce)(wire, wire, chunks * CHUNK / 2, format, SUM, communicator, stream)
        })
    }

    unsafe fn gather(
        &self,
        call: &Call<'_>,
        input: DevicePointer,
        wire: DevicePointer,
        chunks: usize,
    ) -> Result<()> {
        // SAFETY: as in `sum`.
        self.enqueue(call, "ncclAllGather", |communicator, stream| unsafe {
            (self.api.all_gather)(input, wire, chunks * CHUNK / 4, FLOAT32, communicator, stream)
        })
    }

    /// An abort ends its communicator's kernels at once, but may then wait for the other ranks' aborts and
    /// for the graphs that use it. So each has a thread.
    fn stop(&self) {
        if self.is_aborted.swap(true, Ordering::SeqCst) {
            return;
        }
        let (running, aborts) = channel::<()>();
        *self.aborts.lock() = Some(aborts);
        for communicator in &self.communicators {
            let (api, communicator, running) = (self.api, communicator.clone(), running.clone());
            let _ = spawn(move || {
                communicator.abort(api);
                drop((communicator, running));
            });
        }
    }
}

impl Drop for Nccl {
    /// With no work left an abort only frees, and unlike `ncclCommDestroy` it needs no healthy peer.
    fn drop(&mut self) {
        self.stop();
        if let Some(aborts) = self.aborts.lock().take() {
            let _ = aborts.recv_timeout(Duration::from_secs(10));
        }
    }
}
