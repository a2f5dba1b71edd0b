//! Faults injected on request, from `EVERYARCH_EMULATOR_FAULT`.

use std::path::PathBuf;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::{Code, Error, Result};

const USAGE: &str = "matrix:NAME, nan:NAME, slow:NAME, image:NAME, copy:lost, launch:N, launch:N@CARD, \
    hang, idle, while:FILE, no-pinned, no-peer, link:lost, link:hang, link:slow, nccl:init, nccl:init-hang, \
    nccl:hang, nccl:wrong, nccl:no-capture, cublas:init, cublas:refuse, cublas:no-capture, \
    driver:VERSION, init:CODE, free:MIB, wsl, lost-waits or eager";

/// What becomes of a write to a peer, over a link that is advertised all the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LinkFault {
    /// `link:lost`: it never arrives.
    Lost,
    /// `link:hang`: it never ends.
    Hang,
    /// `link:slow`: a kernel that makes any takes longer, as between two sockets.
    Slow,
}

/// What is wrong with NCCL or RCCL.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NcclFault {
    /// `nccl:init`: making communicators fails.
    Init,
    /// `nccl:init-hang`: making communicators never returns.
    InitHang,
    /// `nccl:hang`: a collective ends only when its communicator is aborted.
    Hang,
    /// `nccl:wrong`: a sum lacks the last rank's term.
    Wrong,
    /// `nccl:no-capture`: a collective is refused during capture.
    NoCapture,
}

/// What is wrong with cuBLAS.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CublasFault {
    /// `cublas:init`: making a handle fails.
    Init,
    /// `cublas:refuse`: no product is supported.
    Refuse,
    /// `cublas:no-capture`: a product is refused during capture.
    NoCapture,
}

/// What is made to go wrong in this process.
#[derive(Debug, Default, PartialEq)]
pub struct Faults {
    /// `matrix:NAME`, any number of times.
    wrong_matrix: Vec<String>,
    /// `nan:NAME`, any number of times.
    nan_matrix: Vec<String>,
    /// `slow:NAME`, any number of times.
    slow: Vec<String>,
    /// `image:NAME`, any number of times.
    refused: Vec<String>,
    /// `copy:lost`: bulk tensor copies never arrive.
    lost_copies: bool,
    /// `while:FILE`: the faults in kernels, links and NCCL act only while this exists, so a test can choose the moment.
    switch: Option<PathBuf>,
    /// `no-pinned`: pinned host memory is refused, as it can be on WSL2.
    pub(crate) no_pinned: bool,
    /// `no-peer`: no card can access another.
    pub(crate) no_peer: bool,
    link: Option<LinkFault>,
    nccl: Vec<NcclFault>,
    cublas: Option<CublasFault>,
    /// `driver:VERSION`: the number that the driver gives as its version, such as 11040.
    pub driver_version: Option<u32>,
    /// `init:CODE`: the driver's initialisation fails with this code.
    pub init: Option<Code>,
    /// `launch:N`: the Nth kernel that runs in the process, counted from 1, kills its context.
    failing_launch: Option<u64>,
    /// `launch:N@CARD`: only the kernels of the card in this slot count.
    failing_slot: Option<u8>,
    /// `hang`: a kernel that starts never ends.
    hang: bool,
    /// `idle`: kernels, graphs, copies and fills are accepted and dropped.
    idle: bool,
    /// `free:MIB`: other programs hold all of each card's memory but this many bytes.
    pub(crate) free_memory: Option<usize>,
    /// `wsl`: Windows keeps less on each card than the driver reports as free.
    pub(crate) wsl: bool,
    /// `lost-waits`: outside a capture, no stream waits for an event.
    pub(crate) lost_waits: bool,
    /// `eager`: work runs as soon as it is queued, the opposite extreme to the default.
    pub(crate) eager: bool,
}

static FAULTS: OnceLock<Result<Faults>> = OnceLock::new();

impl Faults {
    /// The faults of this process, or why the variable cannot be understood.
    pub fn get() -> Result<&'static Self> {
        let read = || Self::parse(&std::env::var("EVERYARCH_EMULATOR_FAULT").unwrap_or_default());
        FAULTS.get_or_init(read).as_ref().map_err(Error::clone)
    }

    /// Whether matrix instructions give wrong results in the kernel of this name.
    pub fn corrupts_matrix_results_of(&self, kernel: &str) -> bool {
        self.wrong_matrix.iter().any(|part| kernel.contains(part)) && self.is_on()
    }

    /// Whether matrix instructions give NaN in the kernel of this name.
    pub fn gives_nan_in(&self, kernel: &str) -> bool {
        self.nan_matrix.iter().any(|part| kernel.contains(part)) && self.is_on()
    }

    /// Whether NVIDIA's driver refuses an image that holds the kernel of this name.
    pub fn refuses_image_of(&self, kernel: &str) -> bool {
        self.refused.iter().any(|part| kernel.contains(part)) && self.is_on()
    }

    /// Whether bulk tensor copies never arrive.
    pub fn loses_copies(&self) -> bool {
        self.lost_copies && self.is_on()
    }

    /// What is wrong with the links between cards.
    pub fn link(&self) -> Option<LinkFault> {
        self.link.filter(|_| self.is_on())
    }

    /// Whether NCCL has this fault.
    pub fn nccl_has(&self, fault: NcclFault) -> bool {
        self.nccl.contains(&fault) && self.is_on()
    }

    /// Whether cuBLAS has this fault.
    pub fn cublas_has(&self, fault: CublasFault) -> bool {
        self.cublas == Some(fault) && self.is_on()
    }

    /// Whether the kernel of this name takes longer than it needs.
    pub(crate) fn slows(&self, kernel: &str) -> bool {
        self.slow.iter().any(|part| kernel.contains(part)) && self.is_on()
    }

    /// Whether work that is queued now is dropped.
    pub(crate) fn is_idle(&self) -> bool {
        self.idle && self.is_on()
    }

    /// Counts a kernel that is about to run, and says whether it is the one that fails.
    pub(crate) fn fails_this_launch(&self, slot: u8) -> bool {
        static LAUNCHES: AtomicU64 = AtomicU64::new(0);
        let counts = || self.failing_slot.is_none_or(|failing| failing == slot) && self.is_on();
        self.failing_launch.is_some_and(|n| counts() && LAUNCHES.fetch_add(1, Ordering::Relaxed) + 1 == n)
    }

    /// Whether a kernel that starts now never ends.
    pub(crate) fn hangs(&self) -> bool {
        self.hang && self.is_on()
    }

    fn is_on(&self) -> bool {
        self.switch.as_ref().is_none_or(|file| file.exists())
    }

    fn parse(list: &str) -> Result<Self> {
        let mut faults = Self::default();
        for item in list.split(',').map(str::trim).filter(|item| !item.is_empty()) {
            faults.add(item).ok_or_else(|| {
                let cause = format!("EVERYARCH_EMULATOR_FAULT has `{item}`; a fault is {USAGE}");
                Error::violation(Code::INVALID_VALUE, cause)
            })?;
        }
        Ok(faults)
    }

    fn add(&mut self, item: &str) -> Option<()> {
        match item.split_once(':') {
            None if item == "no-pinned" => self.no_pinned = true,
            None if item == "wsl" => self.wsl = true,
            None if item == "hang" => self.hang = true,
            None if item == "idle" => self.idle = true,
            None if item == "lost-waits" => self.lost_waits = true,
            None if item == "eager" => self.eager = true,
            None if item == "no-peer" => self.no_peer = true,
            Some(("link", "lost")) => self.link = Some(LinkFault::Lost),
            Some(("link", "hang")) => self.link = Some(LinkFault::Hang),
            Some(("link", "slow")) => self.link = Some(LinkFault::Slow),
            Some(("nccl", "init")) => self.nccl.push(NcclFault::Init),
            Some(("nccl", "init-hang")) => self.nccl.push(NcclFault::InitHang),
            Some(("nccl", "hang")) => self.nccl.push(NcclFault::Hang),
            Some(("nccl", "wrong")) => self.nccl.push(NcclFault::Wrong),
            Some(("nccl", "no-capture")) => self.nccl.push(NcclFault::NoCapture),
            Some(("cublas", "init")) => self.cublas = Some(CublasFault::Init),
            Some(("cublas", "refuse")) => self.cublas = Some(CublasFault::Refuse),
            Some(("cublas", "no-capture")) => self.cublas = Some(CublasFault::NoCapture),
            Some(("copy", "lost")) => self.lost_copies = true,
            Some(("image", part)) => self.refused.push(part.to_owned()),
            Some(("slow", part)) => self.slow.push(part.to_owned()),
            Some(("matrix", part)) => self.wrong_matrix.push(part.to_owned()),
            Some(("nan", part)) => self.nan_matrix.push(part.to_owned()),
            Some(("while", file)) if !file.is_empty() => self.switch = Some(file.into()),
            Some(("driver", version)) => self.driver_version = Some(version.parse().ok()?),
            Some(("init", code)) => self.init = Some(Code(code.parse().ok().filter(|&code| code != 0)?)),
            Some(("launch", which)) => {
                let (n, slot) = which.split_once('@').map_or((which, None), |(n, slot)| (n, Some(slot)));
                self.failing_launch = Some(n.parse().ok().filter(|&n| n != 0)?);
                self.failing_slot = slot.map(str::parse).transpose().ok()?;
            }
            Some(("free", mib)) => self.free_memory = Some(mib.parse::<usize>().ok()?.checked_mul(1 << 20)?),
            _ => return None,
        }
        Some(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn faults_combine() {
        let faults = Faults::parse("matrix:linear, no-pinned,launch:3").unwrap();
        assert!(faults.corrupts_matrix_results_of("linear_f16"));
        assert!(!faults.corrupts_matrix_results_of("attention_f16"));
        assert!(faults.no_pinned);
        assert_eq!(faults.failing_launch, Some(3));
    }

    #[test]
    fn a_misspelt_fault_is_refused_so_that_no_test_passes_without_it() {
        for list in [
            "matrx:linear",
            "launch:0",
            "launch:x",
            "init:0",
            "no-pinned:1",
            "driver",
            "while:",
            "launch:1@",
            "link:up",
            "nccl",
        ] {
            assert!(Faults::parse(list).is_err(), "{list}");
        }
    }
}
