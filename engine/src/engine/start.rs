//! From a checkpoint and a device to an engine that can answer.

use std::hash::{BuildHasher, RandomState};
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, mpsc};

use everyarch_backend_api::{Backend, Error, ErrorKind, Limits, Result, Shard, Weights};
use tokio::sync::watch;

use super::callers::Callers;
use super::guides::Guides;
use super::host_memory::HostMemory;
use super::memory::{MemoryPlan, Planner};
use super::step_loop::{Parts, StepLoop};
use super::warm_up::warm_up;
use super::watchdog::Watchdog;
use super::{Engine, EngineInfo, EngineOptions, Shared, Stats};
use crate::request::Rules;
use crate::scheduler::Scheduler;
use crate::{Checkpoint, KvPool, LoadFormat};

/// The memory that unused prefixes may take on a CPU, unless one context takes more.
const CPU_CACHE_BYTES: u64 = 1 << 30;
/// On top of that, so many chats may keep their snapshots of recurrent state.
const CPU_CACHED_CHATS: usize = 4;

impl Engine {
    /// Sizes the KV pool, loads the weights (downloading them first if need be) and warms up. It
    /// blocks until the engine can answer. The model is split over the backend's ranks.
    pub fn start(
        backend: Box<dyn Backend>,
        checkpoint: &Checkpoint,
        options: &EngineOptions,
    ) -> Result<Self> {
        let planner = Planner::new(backend.as_ref(), checkpoint, options)?;
        let Planner { placement, settings, .. } = planner;

        // Planned before the weights are fetched, so that a model that cannot fit costs no download,
        // and again after, because only the tensors tell exactly how they are packed.
        let (mut models, mut readers) = (checkpoint.expected_shards(placement)?, Vec::new());
        let mut plan = planner.plan(&models)?;
        if checkpoint.load_format() != LoadFormat::Dummy {
            (models, readers) = checkpoint.stored_shards(placement)?;
            plan = planner.plan(&models)?;
        }
        if let Some(shortfall) = &plan.shortfall {
            tracing::warn!("{shortfall}");
        }
        let weights =
            |rank: usize| readers.get(rank).map_or(Weights::Random, |reader| Weights::Stored(reader));
        let shards = models
            .iter()
            .enumerate()
            .map(|(rank, model)| Shard { program: &model.program, weights: weights(rank) });
        let mut runner = backend.prepare_shards(&shards.collect::<Vec<_>>(), &plan.limits, settings)?;
        let launches = backend.launch_plan(&models[0].program, &plan.limits, settings)?;
        let tile_ends = launches.map(|mut launches| launches.tile_ends()).unwrap_or_default();
        let cost = warm_up(&mut runner, &plan.limits)?.with_tile_ends(tile_ends);

        let vocabulary = checkpoint.config().vocab_size;
        let MemoryPlan { limits, footprint, .. } = plan;
        let kv_pool = KvPool::new(models[0].program.caches(), limits.blocks);
        let info = EngineInfo {
            device: backend.info().clone(),
            ranks: placement.ranks,
            collectives: runner.collectives(),
            dtype: placement.dtype,
            quantization: checkpoint.describe(placement, &models[0].program),
            kv_format: placement.kv_format,
            form: runner.form(),
            vocabulary,
            max_model_len: limits.context,
            max_num_seqs: limits.sequences,
            max_batched_tokens: limits.tokens,
            max_total_tokens: kv_pool.tokens(),
            state_bytes: footprint.block * kv_pool.state_blocks(),
            kv_pool,
            weight_bytes: footprint.weights,
            kv_bytes: footprint.block * limits.blocks,
            scratch_bytes: footprint.scratch,
            options: options.clone(),
        };
        let end_tokens = checkpoint.generation().end_tokens.clone();
        let rules =
            Rules { vocabulary, context: limits.context, end_tokens, prefix_cache: options.prefix_cache };
        let (commands, inbox) = mpsc::channel();
        let (stats_out, stats) = watch::channel(Stats::default());
        let callers = Arc::new(Callers::new(options.max_queued));
        let host_memory = info.device.capabilities.commits_on_use.then(|| HostMemory::new(footprint.block));
        let idle_blocks = if host_memory.is_some() { idle_blocks(&info, &limits) } else { limits.blocks };
        let step_loop = StepLoop::new(Parts {
            inbox,
            runner,
            backend,
            scheduler: Scheduler::for_program(&models[0].program, limits, options.itl_target, idle_blocks),
            host_memory,
            cost,
            guides: Guides::new(vocabulary, commands.clone()),
            watchdog: Watchdog::start(options.step_timeout, Arc::clone(&callers)).map_err(no_thread)?,
            callers: Arc::clone(&callers),
            stats: stats_out,
        });
        let thread = std::thread::Builder::new().name("everyarch-steps".into());
        let thread = thread.spawn(move || step_loop.run()).map_err(no_thread)?;

        Ok(Self(Arc::new(Shared {
            info,
            programs: models.into_iter().map(|model| model.program).collect(),
            rules,
            seed: options.seed.unwrap_or_else(|| RandomState::new().hash_one(0)),
            submitted: AtomicU64::new(0),
            commands,
            stats,
            callers,
            thread,
        })))
    }
}

/// How many blocks may keep a prefix that nobody uses, on a CPU. Its pool is the
/// machine's memory, which a cache should not fill unless the pool's size was chosen.
fn idle_blocks(info: &EngineInfo, limits: &Limits) -> usize {
    if info.options.max_total_tokens.is_some() {
        return limits.blocks;
    }
    let block = info.kv_bytes.0 * info.ranks as u64 / limits.blocks as u64;
    let prefixes =
        ((CPU_CACHE_BYTES / block.max(1)) as usize).max(info.kv_pool.request_blocks(limits.context));
    prefixes + CPU_CACHED_CHATS * info.kv_pool.snapshot_blocks()
}

fn no_thread(error: std::io::Error) -> Error {
    Error::new(ErrorKind::Device, format!("cannot start the engine's threads: {error}"))
}
