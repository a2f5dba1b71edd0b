//! Drives the stand-in through its C interface, over the kernels of planted.cu.

#![expect(clippy::undocumented_unsafe_blocks, reason = "each is one call with locals for arguments")]

use std::ffi::CString;
use std::fs;
use std::mem::MaybeUninit;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::ptr::null;
use std::sync::{LazyLock, Mutex, MutexGuard};

use everyarch_emulator_device::lock;
use everyarch_emulator_hip::*;

pub(crate) const MI210: i32 = 0;
pub(crate) const MI50: i32 = 1;
const SECOND_MI210: i32 = 2;

pub(crate) const DEPTH: usize = 32;
const OUTPUTS: usize = 32 * 16;

/// What the emulator reported.
pub(crate) type Outcome<T> = Result<T, String>;

/// The process's one emulated host: a folder of sources, and the real code object built from them.
struct Host {
    violations: PathBuf,
    /// While this file exists, writes to a peer are lost.
    switch: PathBuf,
    image: Vec<u8>,
}

static HOST: LazyLock<Mutex<Host>> = LazyLock::new(|| {
    let crate_root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let kernels = crate_root.join("../../../kernels");
    let root = Path::new(env!("CARGO_TARGET_TMPDIR")).join("planted-amd");
    let _ = fs::remove_dir_all(&root);
    fs::create_dir_all(root.join("ops")).unwrap();
    symlink(kernels.join("arch"), root.join("arch")).unwrap();
    fs::copy(kernels.join("ops/kernel.h"), root.join("ops/kernel.h")).unwrap();
    fs::copy(crate_root.join("tests/kernels/planted.cu"), root.join("ops/planted.cu")).unwrap();

    let flags = "-x hip -std=c++20 -O3 --cuda-device-only --offload-arch=gfx90a -nogpuinc -nogpulib \
        -mcode-object-version=4 --no-gpu-bundle-output -include arch/gfx90a.h ops/planted.cu -o planted.hsaco";
    let clang = std::env::var("EVERYARCH_CLANG").unwrap_or("clang-19".into());
    let built = Command::new(clang).current_dir(&root).args(flags.split_whitespace()).status();
    assert!(built.expect("these tests need clang-19 and lld-19").success());

    let (violations, switch) = (root.join("violations"), root.join("switch"));
    // No other thread reads the environment: every test waits for this first.
    unsafe {
        std::env::set_var("EVERYARCH_EMULATOR_CARDS", "mi210,mi50,mi210");
        std::env::set_var("EVERYARCH_EMULATOR_FAULT", format!("link:lost,while:{}", switch.display()));
        std::env::set_var("EVERYARCH_EMULATOR_KERNELS", &root);
        std::env::set_var("EVERYARCH_EMULATOR_VIOLATIONS", &violations);
        for filter in ["ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"] {
            std::env::remove_var(filter);
        }
    }
    Mutex::new(Host { violations, switch, image: fs::read(root.join("planted.hsaco")).unwrap() })
});

/// One launch. The default is what the kernels were written for.
pub(crate) struct Launch {
    pub(crate) card: i32,
    pub(crate) threads: u32,
    pub(crate) shared_bytes: u32,
    pub(crate) argument_bytes: usize,
    /// The operands' bits. One that is shorter than its allocation leaves the rest unwritten.
    pub(crate) left: Vec<u16>,
    pub(crate) right: Vec<u16>,
}

impl Default for Launch {
    fn default() -> Self {
        let (left, right) = (vec![0; 32 * DEPTH], vec![0; 16 * DEPTH]);
        Self { card: MI210, threads: 128, shared_bytes: 48 * 48, argument_bytes: 24, left, right }
    }
}

struct Session(MutexGuard<'static, Host>);

impl Session {
    fn check(&self, status: u32) -> Outcome<()> {
        let reported = fs::read_to_string(&self.0.violations).unwrap();
        assert_eq!(status == 0, reported.is_empty(), "status {status}: {reported}");
        if status == 0 { Ok(()) } else { Err(reported) }
    }

    fn made<T>(&self, make: impl FnOnce(Out<T>) -> u32) -> Outcome<T> {
        let mut value = MaybeUninit::uninit();
        self.check(make(Some(&mut value))).map(|()| unsafe { value.assume_init() })
    }

    fn upload(&self, elements: &[u16], capacity: usize) -> Outcome<u64> {
        let address = self.made(|out| unsafe { hipMalloc(out, 2 * capacity) })?;
        self.check(unsafe { hipMemcpyHtoDAsync(address, elements.as_ptr().cast(), 2 * elements.len(), 0) })?;
        Ok(address)
    }
}

impl Launch {
    /// Runs a kernel on a fresh card, and gives its output.
    pub(crate) fn run(&self, kernel: &str) -> Outcome<Vec<f32>> {
        let session = Session(lock(&HOST));
        fs::write(&session.0.violations, "").unwrap();
        session.check(unsafe { hipSetDevice(self.card) })?;
        session.check(unsafe { hipDeviceReset() })?;

        let module = session.made(|out| unsafe { hipModuleLoadData(out, session.0.image.as_ptr()) })?;
        let name = CString::new(kernel).unwrap();
        let function = session.made(|out| unsafe { hipModuleGetFunction(out, module, name.as_ptr()) })?;
        let out = session.upload(&[], 2 * OUTPUTS)?;
        let argument =
            [session.upload(&self.left, 32 * DEPTH)?, session.upload(&self.right, 16 * DEPTH)?, out];
        let extra = [1, argument.as_ptr() as usize, 2, &raw const self.argument_bytes as usize, 3];
        let Self { threads, shared_bytes, .. } = *self;
        session.check(unsafe {
            hipModuleLaunchKernel(function, 1, 1, 1, threads, 1, 1, shared_bytes, 0, null(), &extra)
        })?;

        let mut output = vec![0f32; OUTPUTS];
        session.check(unsafe { hipMemcpyDtoHAsync(output.as_mut_ptr().cast(), out, 4 * OUTPUTS, 0) })?;
        Ok(output)
    }
}

/// Two ranks that run `exchange`, launched and awaited by one thread.
pub(crate) struct Exchange {
    pub(crate) cards: [i32; 2],
    pub(crate) enables_access: bool,
    /// For `hipExtMallocWithFlags`.
    pub(crate) memory_flags: u32,
    pub(crate) loses_writes: bool,
}

impl Default for Exchange {
    fn default() -> Self {
        Self { cards: [MI210, SECOND_MI210], enables_access: true, memory_flags: 3, loses_writes: false }
    }
}

impl Exchange {
    const WORDS: usize = 3 * 128;

    /// What each rank's mailbox holds afterwards.
    pub(crate) fn run(&self) -> Outcome<Vec<Vec<u32>>> {
        let session = Session(lock(&HOST));
        fs::write(&session.0.violations, "").unwrap();
        if self.loses_writes {
            fs::write(&session.0.switch, "").unwrap();
        }
        let outcome = self.run_in(&session);
        let _ = fs::remove_file(&session.0.switch);
        outcome
    }

    fn run_in(&self, session: &Session) -> Outcome<Vec<Vec<u32>>> {
        let enter = |rank: usize| session.check(unsafe { hipSetDevice(self.cards[rank]) });
        for rank in 0..2 {
            enter(rank).and_then(|()| session.check(unsafe { hipDeviceReset() }))?;
        }
        let (mut streams, mut mailboxes) = ([0; 2], [0; 2]);
        for rank in 0..2 {
            enter(rank)?;
            if self.enables_access {
                let [own, peer] = [rank, 1 - rank].map(|rank| self.cards[rank]);
                assert_eq!(session.made(|out| unsafe { hipDeviceCanAccessPeer(out, own, peer) })?, 1);
                session.check(unsafe { hipDeviceEnablePeerAccess(peer, 0) })?;
            }
            streams[rank] = session.made(|out| unsafe { hipStreamCreateWithPriority(out, 1, 0) })?;
            mailboxes[rank] = session
                .made(|out| unsafe { hipExtMallocWithFlags(out, 4 * Self::WORDS, self.memory_flags) })?;
            session.check(unsafe { hipMemsetD8Async(mailboxes[rank], 0, 4 * Self::WORDS, streams[rank]) })?;
            session.check(unsafe { hipStreamSynchronize(streams[rank]) })?;
        }
        let patience_ns = if self.loses_writes { 1_000_000 } else { 600_000_000_000 };
        for rank in 0..2 {
            enter(rank)?;
            let module = session.made(|out| unsafe { hipModuleLoadData(out, session.0.image.as_ptr()) })?;
            let function =
                session.made(|out| unsafe { hipModuleGetFunction(out, module, c"exchange".as_ptr()) })?;
            let argument = [mailboxes[rank], mailboxes[1 - rank], 1000 * (rank as u64 + 1), patience_ns];
            let size = size_of_val(&argument);
            let extra = [1, argument.as_ptr() as usize, 2, &raw const size as usize, 3];
            session.check(unsafe {
                hipModuleLaunchKernel(function, 1, 1, 1, 128, 1, 1, 0, streams[rank], null(), &extra)
            })?;
        }
        let statuses = [0, 1]
            .map(|rank| unsafe { hipSetDevice(self.cards[rank]) | hipStreamSynchronize(streams[rank]) });
        session.check(statuses[0] | statuses[1])?;
        let download = |rank| {
            let mut words = vec![0_u32; Self::WORDS];
            enter(rank)?;
            session.check(unsafe {
                hipMemcpyDtoHAsync(words.as_mut_ptr().cast(), mailboxes[rank], 4 * Self::WORDS, 0)
            })?;
            Ok(words)
        };
        (0..2).map(download).collect()
    }
}
