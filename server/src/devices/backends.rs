//! The only place that knows the backends: their crates, and the words that `--device` takes for them.

use everyarch_backend_api::{Backend, Bytes, DeviceClass, Error, ErrorKind, Found, PlannedCards, Result};
use everyarch_engine::cost::Card;
use {
    everyarch_backend_cpu as cpu, everyarch_backend_cuda as cuda, everyarch_backend_rocm as rocm,
    everyarch_backend_sm75 as sm75, everyarch_backend_wgpu as wgpu,
};

type Opened = Result<Box<dyn Backend>>;
type Describe = fn(&PlannedCards) -> Opened;

/// What is known of a backend before any device has been found.
pub(super) struct Entry {
    pub(super) name: &'static str,
    pub(super) class: DeviceClass,
    /// What it runs on, and what that needs installed.
    pub(super) needs: [&'static str; 2],
    /// For a backend of older cards: the backend whose driver lists them and whose cards can run these
    /// kernels too, and the older cards' architecture.
    pub(super) older_than: Option<(&'static str, &'static str)>,
    /// What its driver can see.
    pub(super) probe: fn() -> Vec<Found>,
    pub(super) open: fn(usize) -> Opened,
    /// With one index for each rank, if it has tensor parallelism.
    pub(super) open_ranks: Option<fn(&[usize]) -> Opened>,
    describe: Option<Describe>,
}

const NVIDIA: [&str; 2] = ["NVIDIA card", "NVIDIA's driver"];

/// The best first.
pub(super) const ALL: &[Entry] = &[
    Entry {
        name: "cuda",
        class: DeviceClass::NativeGpu,
        needs: NVIDIA,
        older_than: None,
        probe: cuda::probe,
        open: cuda::open,
        open_ranks: Some(cuda::open_ranks),
        describe: Some(cuda::describe),
    },
    Entry {
        name: "sm75",
        class: DeviceClass::NativeGpu,
        needs: NVIDIA,
        older_than: Some(("cuda", "Turing")),
        probe: cuda::probe,
        open: sm75::open,
        open_ranks: Some(sm75::open_ranks),
        describe: Some(sm75::describe),
    },
    Entry {
        name: "rocm",
        class: DeviceClass::NativeGpu,
        needs: ["AMD card", "ROCm 5.7 or later"],
        older_than: None,
        probe: rocm::probe,
        open: rocm::open,
        open_ranks: Some(rocm::open_ranks),
        describe: Some(rocm::describe),
    },
    Entry {
        name: "wgpu",
        class: DeviceClass::PortableGpu,
        needs: ["Vulkan adapter", "the card's Vulkan driver"],
        older_than: None,
        probe: wgpu::probe,
        open: wgpu::open,
        open_ranks: None,
        describe: None,
    },
    CPU,
];

pub(super) const CPU: Entry = Entry {
    name: "cpu",
    class: DeviceClass::Cpu,
    needs: ["CPU", "nothing"],
    older_than: None,
    probe: cpu::probe,
    open: |_| cpu::open(),
    open_ranks: Some(|indices| cpu::open_ranks(indices.len())),
    describe: None,
};

/// In any letter case.
pub(super) fn find(name: &str) -> Option<&'static Entry> {
    ALL.iter().find(|entry| entry.name.eq_ignore_ascii_case(name))
}

/// The entry of a name that [`find`] or a backend gave.
pub(super) fn entry(name: &str) -> &'static Entry {
    find(name).expect("every backend is listed")
}

/// A backend that sizes a model for `ranks` of a card exactly as the real one would, with no driver.
pub(crate) fn describe(card: &Card, ranks: usize) -> Opened {
    let describe = find(&card.backend).and_then(|entry| entry.describe).ok_or_else(|| {
        let names: Vec<_> =
            ALL.iter().filter(|entry| entry.describe.is_some()).map(|entry| entry.name).collect();
        Error::new(ErrorKind::Invalid, format!("the card {:?} has the backend {:?}", card.name, card.backend))
            .help(format!("give it one of {}", names.join(", ")))
    })?;
    let memory = Bytes((card.memory_gib * f64::from(1 << 30)) as u64);
    let multiprocessors = card.multiprocessors.map(usize::from);
    let (name, architecture) = (card.name.clone(), card.architecture.clone());
    describe(&PlannedCards { name, architecture, memory, multiprocessors, ranks })
}

/// What the drivers of one class see, with each driver asked once.
pub(super) fn probe(class: DeviceClass) -> impl Iterator<Item = Found> {
    let drivers = ALL.iter().filter(move |entry| entry.class == class && entry.older_than.is_none());
    drivers.flat_map(|entry| (entry.probe)())
}
