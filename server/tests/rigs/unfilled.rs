//! Lets a backend check and allocate a model, and stops it where it would read the first weight.

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc;

use everyarch_backend_api::*;
use everyarch_engine::{Checkpoint, CheckpointOptions, Engine, EngineOptions, LoadFormat};

/// What every rank has allocated.
#[derive(Debug)]
pub(crate) struct Placed {
    pub(crate) limits: Limits,
    /// Over all ranks.
    pub(crate) weights: Bytes,
    /// The most elements in a weight, a buffer, or a layer's keys.
    pub(crate) largest_tensor: usize,
}

/// Starts an engine for a model with this config, as far as its weights.
pub(crate) fn place(
    inner: Box<dyn Backend>,
    config: &serde_json::Value,
    options: &EngineOptions,
) -> Result<Placed> {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    let mut source = CheckpointOptions::default();
    source.load_format = LoadFormat::Dummy;
    let checkpoint = Checkpoint::open(folder.path().to_str().unwrap(), &source)?;
    let (report, reports) = mpsc::channel();
    let error = Engine::start(Box::new(Unfilled { inner, report }), &checkpoint, options).unwrap_err();
    reports.try_recv().map_err(|_| error)
}

struct Unfilled {
    inner: Box<dyn Backend>,
    report: mpsc::Sender<Placed>,
}

/// Counts the ranks that ask it for a weight.
struct Empty(AtomicUsize);

impl Empty {
    fn refuse(&self) -> Result<()> {
        self.0.fetch_add(1, Ordering::Relaxed);
        Err(Error::new(ErrorKind::Weights, "there are no weights"))
    }
}

impl WeightReader for Empty {
    fn read(&self, _: WeightId, _: Range<usize>, _: DType, _: &mut [u8]) -> Result<()> {
        self.refuse()
    }

    fn read_quantised(&self, _: WeightId, _: Range<usize>, _: QuantisedRows<'_>) -> Result<()> {
        self.refuse()
    }
}

impl Backend for Unfilled {
    fn info(&self) -> &DeviceInfo {
        self.inner.info()
    }

    fn ranks(&self) -> usize {
        self.inner.ranks()
    }

    fn memory(&self) -> Result<Memory> {
        self.inner.memory()
    }

    fn peaks(&self) -> Result<Peaks> {
        self.inner.peaks()
    }

    fn footprint(&self, program: &Program, limits: &Limits, settings: Settings) -> Result<Footprint> {
        self.inner.footprint(program, limits, settings)
    }

    fn load(&self, shards: &[Shard<'_>], limits: &Limits, settings: Settings) -> Result<Box<dyn Executor>> {
        let empty = Empty(AtomicUsize::new(0));
        let shards: Vec<_> =
            shards.iter().map(|&shard| Shard { weights: Weights::Stored(&empty), ..shard }).collect();
        let outcome = self.inner.load(&shards, limits, settings);
        if empty.0.load(Ordering::Relaxed) == shards.len() {
            let programs = || shards.iter().map(|shard| shard.program);
            let weights =
                programs().map(|program| self.footprint(program, limits, settings).unwrap().weights).sum();
            let largest_tensor = programs().map(|program| largest_tensor(program, limits)).max().unwrap();
            self.report.send(Placed { limits: *limits, weights, largest_tensor }).unwrap();
        }
        outcome
    }
}

fn largest_tensor(program: &Program, limits: &Limits) -> usize {
    let weights = program.weights().map(|(_, weight)| weight.rows * weight.columns);
    let rows = |rows| if rows == Rows::Tokens { limits.tokens } else { limits.outputs };
    let buffers = program.buffers().iter().map(|buffer| rows(buffer.rows) * buffer.width);
    let keys = program.kv_groups().iter().map(|kv| limits.blocks * BLOCK_TOKENS * kv.kv_heads * kv.key_size);
    weights.chain(buffers).chain(keys).max().unwrap()
}
