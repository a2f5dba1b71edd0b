//! A backend that keeps the weights and the last draw it is given, answers as told, and can fail.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use everyarch_backend_api::sampling::Sampling;
use everyarch_backend_api::*;

#[derive(Default)]
pub(crate) struct State {
    /// Each weight of the first rank, as the reader gave it.
    pub(crate) weights: Vec<Vec<f32>>,
    /// Each rank's.
    pub(crate) programs: Vec<Program>,
    /// Every draw, with its biases.
    pub(crate) draws: Vec<(Sampling, Vec<Bias>)>,
    /// Runs in each `wait`.
    pub(crate) on_wait: Option<fn() -> Result<()>>,
    pub(crate) not_finite: bool,
    pub(crate) freed: bool,
    /// The memory that others have left, if they have taken any.
    pub(crate) free: Option<Bytes>,
    pub(crate) discarded: Vec<Range<BlockId>>,
}

/// Draws the position of each token, modulo 8.
#[derive(Clone)]
pub(crate) struct Device {
    pub(crate) info: DeviceInfo,
    pub(crate) memory: Memory,
    pub(crate) ranks: usize,
    /// Whether weights are kept, or read in a GPU's large pieces and dropped.
    pub(crate) keeps_weights: bool,
    pub(crate) state: Arc<Mutex<State>>,
}

impl Device {
    pub(crate) fn with_megabytes(megabytes: u64) -> Self {
        let dtypes = &[DType::F16, DType::BF16, DType::F32];
        let info = DeviceInfo {
            backend: "fake",
            name: "Card".into(),
            detail: String::new(),
            dtypes,
            capabilities: Capabilities::NATIVE_GPU,
        };
        let total = Bytes(megabytes * 1_000_000);
        Self {
            info,
            memory: Memory { total, free: total },
            ranks: 1,
            keeps_weights: true,
            state: Arc::default(),
        }
    }

    pub(crate) fn new() -> Self {
        Self::with_megabytes(1000)
    }

    pub(crate) fn boxed(&self) -> Box<dyn Backend> {
        Box::new(self.clone())
    }

    pub(crate) fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    fn read_weights(&self, Shard { program, weights }: Shard<'_>) -> Result<Vec<Vec<f32>>> {
        let Weights::Stored(reader) = weights else { return Ok(Vec::new()) };
        let load = |(id, Weight { kind, rows, columns, .. })| {
            // Three rows at a time, so that reads straddle the seams of stacked tensors.
            let piece_rows = if self.keeps_weights { 3 } else { (32 << 20) / (2 * columns) };
            let mut values = Vec::new();
            for piece in (0..rows).step_by(piece_rows).map(|first| first..rows.min(first + piece_rows)) {
                let count = piece.len();
                if let WeightKind::Matrix(Encoding::Integer(packing)) = kind {
                    let groups = packing.groups(columns);
                    let (codes, zeros) = (&mut vec![0; count * columns], &mut vec![0; count * groups]);
                    let scales = &mut vec![0.0; count * groups];
                    reader.read_quantised(id, piece, QuantisedRows { codes, zeros, scales })?;
                    let value = |(at, &code): (usize, &u8)| {
                        let group = at / columns * groups + at % columns / packing.group;
                        (f32::from(code) - f32::from(zeros[group])) * scales[group]
                    };
                    if self.keeps_weights {
                        values.extend(codes.iter().enumerate().map(value));
                    }
                } else if let WeightKind::Matrix(Encoding::Blocks(format)) = kind {
                    let mut buffer = blocks::BlockBuffer::default();
                    reader.read_blocks(id, piece, buffer.rows(format, count, columns))?;
                    if self.keeps_weights {
                        values.extend(buffer.rows(format, count, columns).elements(format, columns));
                    }
                } else {
                    let (dtype, start) = (program.dtype(), values.len());
                    let mut bytes = vec![0; count * columns * dtype.size()];
                    reader.read(id, piece, dtype, &mut bytes)?;
                    if self.keeps_weights {
                        values.resize(start + count * columns, 0.0);
                        dtype.decode(&bytes, &mut values[start..]);
                    }
                }
            }
            Ok(values)
        };
        program.weights().map(load).collect()
    }
}

impl Backend for Device {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn ranks(&self) -> usize {
        self.ranks
    }

    fn memory(&self) -> Result<Memory> {
        Ok(Memory { free: self.state().free.unwrap_or(self.memory.free), ..self.memory })
    }

    fn peaks(&self) -> Result<Peaks> {
        unreachable!("the engine does not ask")
    }

    fn footprint(&self, program: &Program, limits: &Limits, _: Settings) -> Result<Footprint> {
        let element = Bytes(program.dtype().size() as u64);
        let pages = |kv: &KvGroup| {
            [kv.key_size, kv.value_size]
                .map(|size| BLOCK_TOKENS * kv.kv_heads * size * program.dtype().size())
        };
        let rows = |rows| if rows == Rows::Tokens { limits.tokens } else { limits.outputs };
        let bytes = |Weight { kind, rows, columns, .. }| match kind {
            WeightKind::Matrix(Encoding::Integer(packing)) => {
                Bytes((columns * packing.bits / 8 + 3 * packing.groups(columns)) as u64) * rows
            }
            WeightKind::Matrix(Encoding::Blocks(format)) => Bytes(format.row_bits(columns) as u64 / 8) * rows,
            _ => element * rows * columns,
        };
        Ok(Footprint {
            weights: program.weights().map(|(_, weight)| bytes(weight)).sum(),
            scratch: program.buffers().iter().map(|buffer| Bytes(4) * rows(buffer.rows) * buffer.width).sum(),
            block: Bytes(PoolLayout::new(program, pages, |state| state.head_bytes()).block_bytes() as u64),
        })
    }

    fn load(&self, shards: &[Shard<'_>], _: &Limits, _: Settings) -> Result<Box<dyn Executor>> {
        let mut loaded = std::thread::scope(|scope| {
            let threads: Vec<_> =
                shards.iter().map(|&shard| scope.spawn(move || self.read_weights(shard))).collect();
            threads.into_iter().map(|thread| thread.join().unwrap()).collect::<Result<Vec<_>>>()
        })?;
        self.state().weights = loaded.remove(0);
        self.state().programs = shards.iter().map(|shard| shard.program.clone()).collect();
        Ok(Box::new(Run { device: self.clone(), steps: VecDeque::new() }))
    }
}

struct Run {
    device: Device,
    steps: VecDeque<Step>,
}

impl Executor for Run {
    fn forward(&mut self, step: &Step) -> Result<()> {
        self.steps.push_back(step.clone());
        Ok(())
    }

    fn sample(&mut self, _: &Masks) -> Result<()> {
        Ok(())
    }

    fn wait(&mut self, results: &mut Vec<Sampled>) -> Result<()> {
        let on_wait = self.device.state().on_wait;
        on_wait.map_or(Ok(()), |hook| hook())?;
        let (step, mut state) = (self.steps.pop_front().unwrap(), self.device.state());
        results.clear();
        for output in &step.outputs {
            let token = match output.choice {
                Choice::Score(token) => token,
                Choice::Draw(sampling) => {
                    state.draws.push((sampling, step.biases[output.biases.clone()].to_vec()));
                    output.position % 8
                }
            };
            results.push(Sampled { token: (!state.not_finite).then_some(token), ..Sampled::default() });
        }
        Ok(())
    }

    fn profile(&mut self, _: &Step, _: &mut Vec<Sampled>) -> Result<Vec<Duration>> {
        unreachable!("the engine does not ask")
    }

    fn discard(&mut self, blocks: Range<BlockId>) {
        self.device.state().discarded.push(blocks);
    }

    fn form(&self) -> Form {
        Form::Tuned
    }

    fn kernels(&self) -> Vec<KernelUse> {
        Vec::new()
    }
}

impl Drop for Run {
    fn drop(&mut self) {
        self.device.state().freed = true;
    }
}
