//! A program with its weights and memory, run op by op.

mod plan;
mod queue;
mod values;

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use everyarch_backend_api::{
    BlockId, Buffers, Executor, Footprint, Form, KernelUse, Limits, Masks, Program, Result, Sampled,
    Settings, Shard, Step, TokenId,
};

use self::plan::{Lowered, Plan};
use self::queue::Queue;
use self::values::Values;
use crate::Level;
use crate::block_pool::BlockPool;
use crate::format::Format;
use crate::host::{self, Reading};
use crate::links::{self, Link};
use crate::matmul::handover::{TileKind, Tiling};
use crate::memory::{Region, bytes_of};
use crate::ops::{Launch, States, Target};
use crate::simd::{Lanes, Simd};
use crate::threads::{ThreadPool, Threads};
use crate::weights::PackedWeights;
use crate::weights::quantised::Multiplier;

pub(crate) fn footprint(program: &Program, limits: &Limits, form: Form, threads: usize) -> Footprint {
    // Tiles take no memory of their own.
    let plan = Plan::new(Target { program, limits, form, tiles: None });
    let scratch = [
        Values::size(program, limits),
        bytes_of::<Lanes>(plan.workspace),
        bytes_of::<Lanes>(plan.thread_scratch) * threads,
        bytes_of::<TokenId>(limits.sequences),
        States::size(program, limits),
        Queue::size(program, limits),
        links::size(program, limits),
    ];
    Footprint {
        weights: plan.weights.size(program),
        scratch: scratch.into_iter().sum(),
        block: BlockPool::block_size(program),
    }
}

/// What a program of some format runs on.
#[derive(Clone)]
pub(crate) struct Instructions<S> {
    pub(crate) level: Level,
    pub(crate) simd: S,
    pub(crate) multiplier: Arc<dyn Multiplier>,
}

/// All that ops share.
pub(crate) struct Device<S, F> {
    pub(crate) simd: S,
    pub(crate) multiplier: Arc<dyn Multiplier>,
    pub(crate) settings: Settings,
    pub(crate) reading: Reading,
    pub(crate) program: Program,
    pub(crate) threads: ThreadPool,
    pub(crate) link: Link,
    pub(crate) weights: PackedWeights<F>,
    pub(crate) values: Values,
    /// Holds nothing from one op to the next.
    pub(crate) workspace: Region<Lanes>,
    pub(crate) blocks: BlockPool,
    /// By slot.
    pub(crate) last_tokens: Vec<TokenId>,
}

/// The lowered ops, with what they run on.
struct Machine<S, F> {
    ops: Vec<Lowered>,
    states: States,
    device: Device<S, F>,
}

impl<S: Simd, F: Format> Machine<S, F> {
    /// Runs a step, and calls `done` after each op.
    fn run(
        &mut self,
        step: &Step,
        masks: &Masks,
        samples: &mut Vec<Sampled>,
        done: &mut dyn FnMut(),
    ) -> Result<()> {
        let Self { ops, states, device } = self;
        samples.clear();
        device.values.begin(step);
        states.begin(&device.program, step);
        // A redraw needs only `Sample`, which is the last op.
        let first = if step.is_redraw() { ops.len() - 1 } else { 0 };
        for op in &mut ops[first..] {
            if let Some(matrix) = op.prefetch {
                device.weights.forecast(&device.threads, matrix);
            }
            let rows = device.values.rows(op.result);
            op.launches += u64::from(rows > 0);
            let tiling = Tiling::new::<S, F::Left>(rows, device.values.width(op.result));
            let (is_tiled, tiling) = (op.reads_tiles && tiling.is_some(), tiling.filter(|_| op.writes_tiles));
            states.run(&op.op, device, Launch { step, masks, samples, is_tiled, tiling })?;
            done();
        }
        Ok(())
    }
}

struct CpuExecutor<S, F> {
    level: Level,
    queue: Queue,
    machine: Machine<S, F>,
}

impl<S: Simd> Instructions<S> {
    /// Loads one rank, whose weights and cache are kept in `F`.
    pub(crate) fn load<F: Format>(
        &self,
        threads: Threads,
        Shard { program, weights }: Shard<'_>,
        link: Link,
        limits: &Limits,
        settings: Settings,
    ) -> Result<Box<dyn Executor>> {
        let tiles = TileKind::of::<F::Left>().filter(|_| settings.form == Form::Tuned);
        let plan = Plan::new(Target { program, limits, form: settings.form, tiles });
        let (states, mut threads) =
            (States::new(program, limits)?, ThreadPool::new(threads, plan.thread_scratch)?);
        let device = Device::<S, F> {
            simd: self.simd,
            multiplier: Arc::clone(&self.multiplier),
            settings,
            reading: host::reading(),
            program: program.clone(),
            values: Values::new(program, limits)?,
            workspace: Region::new(plan.workspace)?.with_huge_pages(),
            blocks: BlockPool::new(program, limits)?,
            last_tokens: vec![0; limits.sequences],
            weights: PackedWeights::load(self.simd, &mut threads, program, plan.weights, weights)?,
            threads,
            link,
        };
        let machine = Machine { ops: plan.ops, states, device };
        Ok(Box::new(CpuExecutor { level: self.level, queue: Queue::new(program, limits), machine }))
    }
}

impl<S: Simd, F: Format> Executor for CpuExecutor<S, F> {
    fn forward(&mut self, step: &Step) -> Result<()> {
        self.queue.push(step);
        Ok(())
    }

    fn sample(&mut self, masks: &Masks) -> Result<()> {
        self.queue.mask(masks);
        Ok(())
    }

    fn wait(&mut self, samples: &mut Vec<Sampled>) -> Result<()> {
        let (step, masks) = self.queue.pop();
        self.machine.run(step, masks, samples, &mut || {})
    }

    fn profile(&mut self, step: &Step, samples: &mut Vec<Sampled>) -> Result<Vec<Duration>> {
        let (mut times, mut start) = (Vec::with_capacity(self.machine.ops.len()), Instant::now());
        self.machine.run(step, &Masks::default(), samples, &mut || {
            let end = Instant::now();
            times.push(end - std::mem::replace(&mut start, end));
        })?;
        Ok(times)
    }

    fn discard(&mut self, blocks: Range<BlockId>) {
        self.machine.device.blocks.discard(blocks);
    }

    fn buffers(&mut self) -> Option<&mut dyn Buffers> {
        Some(&mut self.machine.device.values)
    }

    fn form(&self) -> Form {
        self.machine.device.settings.form
    }

    fn kernels(&self) -> Vec<KernelUse> {
        let form = self.form();
        let version = if form == Form::Plain { "plain" } else { self.level.keyword() };
        let mut uses: Vec<KernelUse> = Vec::new();
        for lowered in self.machine.ops.iter().filter(|lowered| lowered.launches > 0) {
            let Some(variant) = &lowered.kernel else { continue };
            let (op, launches) = (lowered.op.kind(), lowered.launches);
            let kernel = format!("{}{variant}_{version}_{}", op.name().to_lowercase(), F::DTYPE);
            match uses.iter_mut().find(|known| known.kernel == kernel) {
                Some(known) => known.launches += launches,
                None => uses.push(KernelUse { op, kernel, form, launches }),
            }
        }
        uses
    }

    fn collectives(&self) -> Option<String> {
        (self.machine.device.link.ranks() > 1).then(|| "shared memory".to_owned())
    }
}
