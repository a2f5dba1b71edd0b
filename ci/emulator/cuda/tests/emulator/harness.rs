//! A process for each test, and short forms of the driver's calls.

use std::ffi::{CString, c_void};
use std::mem::MaybeUninit;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs, ptr, thread};

use bytemuck::Pod;
use everyarch_emulator_cuda::api::*;

const VIOLATIONS: &str = "EVERYARCH_EMULATOR_VIOLATIONS";
const CHILD: &str = "EVERYARCH_EMULATOR_TEST_CHILD";
const NON_BLOCKING: u32 = 1;
pub(crate) const GLOBAL: u32 = 0;
pub(crate) const THREAD_LOCAL: u32 = 1;

/// A `CUresult` that is not success.
pub(crate) type Status<T = ()> = Result<T, u32>;

pub(crate) fn repository() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../..")
}

pub(crate) fn is_child() -> bool {
    env::var_os(CHILD).is_some()
}

/// Makes `command`, which ends in this program, run the calling test alone.
pub(crate) fn this_test(command: &mut Command) -> &mut Command {
    let current = thread::current();
    command.args(["--exact", current.name().unwrap(), "--nocapture", "--test-threads=1"]).env(CHILD, "1")
}

/// Runs `body` in a process of its own, because a driver reads its settings once and its errors stick.
/// It fails if the emulator reports a violation that `body` does not take.
pub(crate) fn with_settings(cards: &str, variables: &[(&str, &str)], body: impl FnOnce()) {
    if is_child() {
        body();
        return assert_eq!(take_violations(), "");
    }
    let scratch = tempfile::tempdir().unwrap();
    let images = ["backend-cuda/images", "backend-sm75/images"].map(|folder| repository().join(folder));
    let output = this_test(&mut Command::new(env::current_exe().unwrap()))
        .current_dir(&scratch)
        .env_remove("CUDA_VISIBLE_DEVICES")
        .env_remove("EVERYARCH_EMULATOR_FAULT")
        .env_remove("NCCL_P2P_DISABLE")
        .env("EVERYARCH_EMULATOR_CARDS", cards)
        .env("EVERYARCH_EMULATOR_IMAGES", env::join_paths(images).unwrap())
        .env(VIOLATIONS, "violations")
        .envs(variables.iter().copied())
        .output()
        .unwrap();
    let [stdout, stderr] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    assert!(output.status.success() && stdout.contains(" 1 passed"), "{stdout}{stderr}");
}

/// Like `with_settings`, with the first card's context current.
pub(crate) fn on(cards: &str, body: impl FnOnce()) {
    with_fault(cards, "", body);
}

pub(crate) fn with_fault(cards: &str, fault: &str, body: impl FnOnce()) {
    with_settings(cards, &[("EVERYARCH_EMULATOR_FAULT", fault)], || {
        enter(0);
        body();
    });
}

fn take_violations() -> String {
    let path = env::var_os(VIOLATIONS).unwrap();
    let text = fs::read_to_string(&path).unwrap_or_default();
    fs::write(path, "").unwrap();
    text
}

/// Asserts that a call failed with this code, and that the emulator reported a violation in these words.
#[track_caller]
pub(crate) fn assert_violation<T>(outcome: Status<T>, code: u32, words: &str) {
    let reported = take_violations();
    assert_eq!(outcome.err(), Some(code), "{reported}");
    assert!(reported.contains(words), "expected `{words}` in `{reported}`");
}

pub(crate) fn status(code: u32) -> Status {
    if code == 0 { Ok(()) } else { Err(code) }
}

/// What a call writes to its result pointer.
pub(crate) fn result<T>(call: impl FnOnce(Out<T>) -> u32) -> Status<T> {
    let mut value = MaybeUninit::uninit();
    status(call(Some(&mut value))).map(|()| unsafe { value.assume_init() })
}

/// Makes a card's primary context current, and gives its handle.
pub(crate) fn enter(device: i32) -> usize {
    status(unsafe { cuInit(0) }).unwrap();
    let context = result(|out| unsafe { cuDevicePrimaryCtxRetain(out, device) }).unwrap();
    status(unsafe { cuCtxSetCurrent(context) }).unwrap();
    context
}

/// Replaces the first card's context, which an error has killed.
pub(crate) fn restart() {
    status(unsafe { cuDevicePrimaryCtxRelease_v2(0) }).unwrap();
    enter(0);
}

pub(crate) fn synchronize() -> Status {
    status(unsafe { cuCtxSynchronize() })
}

pub(crate) fn allocate(bytes: usize) -> Status<u64> {
    result(|out| unsafe { cuMemAlloc_v2(out, bytes) })
}

pub(crate) fn upload<T: Pod>(values: &[T]) -> u64 {
    let address = allocate(size_of_val(values)).unwrap();
    status(unsafe { cuMemcpyHtoDAsync_v2(address, values.as_ptr().cast(), size_of_val(values), 0) }).unwrap();
    synchronize().unwrap();
    address
}

/// Copies on the default stream, which does not wait for non-blocking ones.
pub(crate) fn download<T: Pod>(address: u64, count: usize) -> Status<Vec<T>> {
    let mut values = vec![T::zeroed(); count];
    let bytes = size_of_val(&values[..]);
    status(unsafe { cuMemcpyDtoHAsync_v2(values.as_mut_ptr().cast(), address, bytes, 0) }).map(|()| values)
}

pub(crate) fn new_stream() -> usize {
    result(|out| unsafe { cuStreamCreateWithPriority(out, NON_BLOCKING, 0) }).unwrap()
}

pub(crate) fn finish(stream: usize) -> Status {
    status(unsafe { cuStreamSynchronize(stream) })
}

/// Adds its first argument to the word that its second points to.
pub(crate) fn adder(stream: usize) -> Kernel {
    Kernel { threads: 1, stream, ..Kernel::assemble("red.global.add.u32 [%out], %in;") }
}

pub(crate) fn word(address: u64) -> u32 {
    download(address, 1).unwrap()[0]
}

pub(crate) fn pinned_word() -> *mut c_void {
    result(|out| unsafe { cuMemHostAlloc(out, 4, 0) }).unwrap()
}

pub(crate) fn begin_capture(stream: usize, mode: u32) {
    status(unsafe { cuStreamBeginCapture_v2(stream, mode) }).unwrap();
}

pub(crate) fn end_capture(stream: usize) -> Status<usize> {
    let graph = result(|out| unsafe { cuStreamEndCapture(stream, out) })?;
    result(|out| unsafe { cuGraphInstantiateWithFlags(out, graph, 0) })
}

pub(crate) fn load(image: &[u8]) -> Status<usize> {
    let terminated = [image, &[0]].concat();
    result(|out| unsafe { cuModuleLoadData(out, terminated.as_ptr().cast()) })
}

#[derive(Clone, Copy)]
pub(crate) struct Kernel {
    pub(crate) handle: usize,
    pub(crate) grid: [u32; 2],
    pub(crate) threads: u32,
    pub(crate) shared_bytes: u32,
    pub(crate) stream: usize,
}

impl Kernel {
    /// One warp, on the default stream.
    pub(crate) fn find(module: usize, name: &str) -> Status<Self> {
        let name = CString::new(name).unwrap();
        let handle = result(|out| unsafe { cuModuleGetFunction(out, module, name.as_ptr()) })?;
        Ok(Self { handle, grid: [1, 1], threads: 32, shared_bytes: 0, stream: 0 })
    }

    /// A kernel called `probe` around a few instructions. `%in` and `%out` hold its two arguments, `%t`
    /// the thread's number, `%tile` a shared address, and `%mine` is `%out + 4 %t`.
    pub(crate) fn assemble(body: &str) -> Self {
        Self::find(load(ptx(80, body).as_bytes()).unwrap(), "probe").unwrap()
    }

    pub(crate) fn launch(self, arguments: &[u64]) -> Status {
        let pointers: Vec<*const c_void> =
            arguments.iter().map(|value| ptr::from_ref(value).cast()).collect();
        let Self { handle, grid: [x, y], threads, shared_bytes, stream } = self;
        status(unsafe {
            cuLaunchKernel(
                handle,
                x,
                y,
                1,
                threads,
                1,
                1,
                shared_bytes,
                stream,
                pointers.as_ptr(),
                ptr::null(),
            )
        })
    }

    /// Runs it over `input`, and returns the first `count` words that it stored.
    pub(crate) fn run(self, input: &[u32], count: usize) -> Status<Vec<u32>> {
        let out = allocate(4 * count)?;
        self.launch(&[if input.is_empty() { 0 } else { upload(input) }, out])?;
        download(out, count)
    }
}

pub(crate) fn ptx(sm: u32, body: &str) -> String {
    format!(
        ".version 7.8
        .target sm_{sm}
        .address_size 64
        .visible .entry probe(.param .u64 in, .param .u64 out) {{
            .reg .pred %p<4>; .reg .b16 %h<4>; .reg .b32 %r<16>, %t, %tile; .reg .b64 %d<4>, %in, %out, %mine;
            .shared .align 16 .b8 tile[1024];
            ld.param.u64 %in, [in]; ld.param.u64 %out, [out];
            mov.u32 %t, %tid.x; mov.u32 %tile, tile; mad.wide.u32 %mine, %t, 4, %out;
            {body}
            ret;
        }}"
    )
}

pub(crate) fn new_event() -> usize {
    result(|out| unsafe { cuEventCreate(out, 0) }).unwrap()
}

pub(crate) fn record(event: usize, stream: usize) -> Status {
    status(unsafe { cuEventRecord(event, stream) })
}
