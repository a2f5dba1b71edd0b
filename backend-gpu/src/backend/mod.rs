//! An open card: what it supports, and how a program gets onto it.

mod described;
mod launch_plan;
mod ranks;

use std::sync::Arc;

use everyarch_backend_api::conformance::SelfTests;
use everyarch_backend_api::{
    Backend, Bytes, DeviceInfo, Executor, Footprint, Form, LaunchPlan, Limits, Memory, OpKind, Peaks,
    Program, Result, Settings, Shard,
};

pub use self::described::describe;
pub use self::ranks::open_ranks;
use crate::device::{Allocation, Driver, Event, Images, Modules, Stream};
use crate::executor::GpuExecutor;
use crate::lowering::Target;
use crate::ops::linear::wgmma;
use crate::tuning::Tuner;

/// Kernels address a tensor in 16-byte chunks, with 32 bits.
const MAX_TENSOR: Bytes = Bytes(16 << 32);

/// What a vendor's crate knows about a card.
#[derive(Clone, Debug)]
pub struct Card {
    /// How it is shown, and its formats.
    pub info: DeviceInfo,
    /// Multiprocessors, or compute units.
    pub multiprocessors: usize,
    /// Bytes of shared memory in each.
    pub shared_per_multiprocessor: usize,
    /// Its last level of cache.
    pub l2_bytes: usize,
    /// The kernels that serve it.
    pub sources: &'static [Images],
    /// Which of each source's images to load.
    pub image: &'static str,
    /// The power of two that [`Wide`](everyarch_backend_api::Precision::Wide) values are stored
    /// times in f16. A smaller one moves overflow further off, and makes more values subnormal.
    pub wide_scale: f32,
}

#[derive(Clone)]
struct Gpu {
    modules: Arc<Modules>,
    driver: Arc<dyn Driver>,
    card: Card,
    tuner: Arc<Tuner>,
    /// What the card has shown so far. `None` in the copy that the self-test itself runs on.
    self_tests: Option<Arc<SelfTests>>,
}

impl Gpu {
    fn new(driver: Arc<dyn Driver>, card: Card) -> Result<Self> {
        let tuner = Arc::new(Tuner::from_environment()?);
        let modules = Arc::new(Modules::new(Some(driver.clone()), &card));
        // Every model needs it. A driver that refuses our images says so now, while another device can be picked.
        modules.get("gather_rows", card.info.dtypes[0])?;
        Ok(Self { driver, card, modules, tuner, self_tests: Some(Arc::default()) })
    }

    fn target<'a>(&'a self, limits: &'a Limits, settings: Settings, faulty: &'a [OpKind]) -> Target<'a> {
        let Self { card, modules, tuner, .. } = self;
        Target { card, modules, tuner, limits, settings, faulty }
    }

    /// Checks that a program can run, and gives the ops whose tuned form is wrong here in some variant that it uses.
    fn self_test(&self, program: &Program, limits: &Limits, settings: Settings) -> Result<Vec<OpKind>> {
        let target = self.target(limits, settings, &[]);
        let largest = target.lower(program, None)?.allocator.largest;
        if largest >= MAX_TENSOR {
            return Err(target
                .unsupported(format!("a single tensor of {largest}: the most is {MAX_TENSOR}"))
                .help("lower --max-total-tokens or --max-num-batched-tokens"));
        }
        let (Some(tests), Form::Tuned) = (&self.self_tests, settings.form) else { return Ok(vec![]) };
        let untested = Self { self_tests: None, ..self.clone() };
        // With one multiprocessor, a block has several tiles even of a small product.
        wgmma::self_test(target, program, |tuner| {
            let card = Card { multiprocessors: 1, ..self.card.clone() };
            Self { card, tuner: Arc::new(tuner), ..untested.clone() }
        })?;
        let faults = tests.faults(&untested, program, settings.batch_invariant)?;
        for fault in &faults {
            tracing::warn!(
                "SELF-TEST FAILED: {}, so its plain form will serve, which is right but much slower\n  \
                 help: run `everyarch check`, and report its output with the card and driver version",
                fault.detail,
            );
        }
        Ok(faults.iter().map(|fault| fault.op).collect())
    }
}

impl Backend for Gpu {
    fn info(&self) -> &DeviceInfo {
        &self.card.info
    }

    fn memory(&self) -> Result<Memory> {
        self.driver.memory()
    }

    /// Times a copy that is several times larger than any card's cache, counting reads and writes.
    fn peaks(&self) -> Result<Peaks> {
        let bytes = (self.memory()?.free.0 / 4).min(512 << 20) as usize;
        let stream = Stream::new(&self.driver)?;
        let (from, to) = (Allocation::new(&stream, bytes)?, Allocation::new(&stream, bytes)?);
        from.fill(0, 0x5a, bytes)?;
        let mut best = f64::INFINITY;
        for _ in 0..3 {
            let start = Event::now(&stream)?;
            to.copy_from(&from)?;
            best = best.min(Event::now(&stream)?.since(&start)?.as_secs_f64());
        }
        Ok(Peaks { bandwidth: 2.0 * bytes as f64 / best, arithmetic: None })
    }

    fn footprint(&self, program: &Program, limits: &Limits, settings: Settings) -> Result<Footprint> {
        Ok(self.target(limits, settings, &[]).lower(program, None)?.allocator.footprint)
    }

    fn launch_plan(
        &self,
        program: &Program,
        limits: &Limits,
        settings: Settings,
    ) -> Result<Option<Box<dyn LaunchPlan>>> {
        launch_plan::launch_plan(self.target(limits, settings, &[]), program, usize::MAX)
    }

    fn load(&self, shards: &[Shard<'_>], limits: &Limits, settings: Settings) -> Result<Box<dyn Executor>> {
        let faulty = self.self_test(shards[0].program, limits, settings)?;
        let (target, stream) = (self.target(limits, settings, &faulty), Stream::new(&self.driver)?);
        let mut executor = GpuExecutor::load(target, &stream, shards[0])?;
        if settings.graphs {
            executor.capture_graphs()?;
        }
        Ok(Box::new(executor))
    }
}
