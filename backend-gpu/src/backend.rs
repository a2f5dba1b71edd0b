//! An open card: what it supports, and how a program gets onto it.

use std::sync::Arc;

use everyarch_backend_api::{
    Backend, Bytes, DeviceInfo, Error, ErrorKind, Executor, Footprint, Form, Limits, Memory, Peaks, Program,
    Result, Settings, Shard,
};

use crate::kernels::Modules;
use crate::launcher::MAX_GRID;
use crate::plans::Plans;
use crate::resources::{Allocation, Event, Stream};
use crate::runner::GpuRunner;
use crate::self_test::{Forms, SelfTests};
use crate::storage::{Storage, block_bytes, row_bytes, row_capacity};
use crate::tuning::Tuner;
use crate::{Driver, OpImages, weights};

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
    pub ops: &'static [OpImages],
    /// Which of each op's images to load.
    pub image: &'static str,
    /// The power of two that [`Wide`](everyarch_backend_api::Precision::Wide) values are stored
    /// times in f16. A smaller one moves overflow further off, and makes more values subnormal.
    pub wide_scale: f32,
}

pub(crate) struct Gpu {
    pub(crate) modules: Arc<Modules>,
    pub(crate) driver: Arc<dyn Driver>,
    pub(crate) card: Card,
    pub(crate) tuner: Arc<Tuner>,
    /// `None` in the copy that the self-test itself runs on.
    self_tests: Option<SelfTests>,
}

impl Gpu {
    /// Loads a card's kernels.
    pub(crate) fn new(driver: Arc<dyn Driver>, card: Card) -> Result<Self> {
        let tuner = Arc::new(Tuner::from_environment()?);
        let modules = Arc::new(Modules::load(&driver, card.ops, card.image)?);
        Ok(Self { driver, card, modules, tuner, self_tests: Some(SelfTests::default()) })
    }

    /// Loads a program's weights, and tunes its plans with them.
    pub(crate) fn load_rank(
        &self,
        stream: Arc<Stream>,
        Shard { program, weights }: Shard<'_>,
        limits: &Limits,
        plans: Plans,
        settings: Settings,
    ) -> Result<GpuRunner> {
        let mut runner = GpuRunner::new(stream, self.modules.clone(), program, weights, limits, plans)?;
        runner.tune(settings.graphs, |track| self.tuner.tune(&self.card, track))?;
        Ok(runner)
    }

    /// The kernels that will serve a program, once the self-test has had its say.
    pub(crate) fn trusted_plans(
        &self,
        program: &Program,
        limits: &Limits,
        settings: Settings,
    ) -> Result<Plans> {
        let plan = |forms| self.plans(program, limits, forms, settings);
        let mut plans = plan(Forms::both(settings.form))?;
        self.check_addressable(program, limits)?;
        if let (Some(tests), Form::Tuned) = (&self.self_tests, settings.form) {
            plans = plan(self.trusted_forms(tests, program, settings.batch_invariant)?)?;
        }
        Ok(plans)
    }

    fn unsupported(&self, what: String) -> Error {
        let DeviceInfo { backend, name, .. } = &self.card.info;
        Error::new(ErrorKind::Unsupported, format!("{name} ({backend}) cannot run {what}"))
    }

    fn plans(&self, program: &Program, limits: &Limits, forms: Forms, settings: Settings) -> Result<Plans> {
        let (dtype, dtypes) = (program.dtype(), self.card.info.dtypes);
        if !dtypes.contains(&dtype) {
            let choices: Vec<_> = dtypes.iter().map(|dtype| format!("--dtype {dtype}")).collect();
            return Err(self.unsupported(dtype.to_string()).help(format!("use {}", choices.join(" or "))));
        }
        let mut plans = Plans::new(&self.modules, &self.card, program, limits, forms, settings)?;
        plans.linear.forced = self.tuner.forced_on(&*self.driver)?;
        // A library sums in an order that depends on the batch.
        if forms.linear == Form::Tuned
            && !settings.batch_invariant
            && self.tuner.wants_library(program, limits)
        {
            plans.library = self.driver.blas();
        }
        let on_the_cpu = |what| Err(self.unsupported(what).help("use --device cpu"));
        if let Some(group) = program.kv_groups().iter().find(|group| group.key_size > plans.max_head_size()) {
            return on_the_cpu(format!(
                "heads of size {}: the most is {}",
                group.key_size,
                plans.max_head_size()
            ));
        }
        // The narrowest tile of any kernel has eight columns.
        if let Some(buffer) = program.buffers().iter().find(|buffer| buffer.width > 8 * MAX_GRID) {
            return on_the_cpu(format!("a layer {} wide: the most is {}", buffer.width, 8 * MAX_GRID));
        }
        Ok(plans)
    }

    fn check_addressable(&self, program: &Program, limits: &Limits) -> Result<()> {
        let weights = program.weights().map(|(_, weight)| weights::bytes_of(weight, program));
        let buffers =
            program.buffers().iter().map(|&buffer| row_capacity(buffer, limits) * row_bytes(buffer));
        let caches = program.kv_groups().iter().map(|group| (limits.blocks + 1) * block_bytes(group));
        match weights
            .chain(buffers)
            .chain(caches)
            .map(|bytes| Bytes(bytes as u64))
            .find(|&size| size >= MAX_TENSOR)
        {
            Some(size) => Err(self
                .unsupported(format!("a single tensor of {size}: the most is {MAX_TENSOR}"))
                .help("lower --max-total-tokens or --max-num-batched-tokens")),
            None => Ok(()),
        }
    }

    /// The forms that passed the self-test.
    fn trusted_forms(&self, tests: &SelfTests, program: &Program, invariant: bool) -> Result<Forms> {
        let untested = Self {
            modules: self.modules.clone(),
            driver: self.driver.clone(),
            card: self.card.clone(),
            tuner: self.tuner.clone(),
            self_tests: None,
        };
        tests.trusted_forms(&untested, &self.modules, program, invariant)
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
        let plans = self.plans(program, limits, Forms::both(settings.form), settings)?;
        Storage::footprint(program, limits, &plans)
    }

    fn load(&self, shards: &[Shard<'_>], limits: &Limits, settings: Settings) -> Result<Box<dyn Executor>> {
        let Shard { program, weights } = shards[0];
        let plans = self.trusted_plans(program, limits, settings)?;
        let stream = Stream::new(&self.driver)?;
        let mut runner = self.load_rank(stream, Shard { program, weights }, limits, plans, settings)?;
        if settings.graphs {
            runner.capture_graphs()?;
        }
        Ok(Box::new(runner))
    }
}
