//! Cards that are not here: enough of a backend for the engine to plan their memory.

use everyarch_backend_api::{
    BLOCK_TOKENS, Backend, Bytes, Capabilities, DType, DeviceInfo, Error, ErrorKind, Executor, Footprint,
    Limits, Memory, Peaks, Precision, Program, Result, Rows, Settings, Shard,
};

use everyarch_engine::cost::Card;

/// What a driver takes for itself and for a context.
const DRIVER: u64 = 600 << 20;
/// What the GPU backends keep for graphs, workspaces and the rounding of allocations to pages.
const RESERVE: Bytes = Bytes(384 << 20);
/// What they keep for mailboxes and for NCCL.
const LINK_RESERVE: Bytes = Bytes(832 << 20);

pub(super) struct AbsentCards {
    info: DeviceInfo,
    memory: u64,
    ranks: usize,
}

impl AbsentCards {
    pub(super) fn new(card: &Card, ranks: usize) -> Self {
        let (backend, dtypes): (_, &[_]) = match &*card.backend.to_lowercase() {
            "cuda" => ("cuda", &[DType::BF16, DType::F16]),
            "sm75" => ("sm75", &[DType::F16]),
            _ => ("rocm", &[DType::BF16, DType::F16]),
        };
        let capabilities = Capabilities { flushes_f16: backend == "rocm", ..Capabilities::NATIVE_GPU };
        let info =
            DeviceInfo { backend, name: card.name.clone(), detail: String::new(), dtypes, capabilities };
        Self { info, memory: (card.memory_gib * f64::from(1 << 30)) as u64, ranks }
    }

    fn absent(&self) -> Error {
        Error::new(ErrorKind::Unsupported, format!("{} is only planned for", self.info.name))
    }
}

impl Backend for AbsentCards {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn ranks(&self) -> usize {
        self.ranks
    }

    fn memory(&self) -> Result<Memory> {
        Ok(Memory { total: Bytes(self.memory), free: Bytes(self.memory.saturating_sub(DRIVER)) })
    }

    fn peaks(&self) -> Result<Peaks> {
        Err(self.absent())
    }

    /// A test holds the pool that results to within 2% of the real backends'.
    fn footprint(&self, program: &Program, limits: &Limits, _: Settings) -> Result<Footprint> {
        let (bytes, element) = (|count: usize| Bytes(count as u64), program.dtype().size());
        let buffers = program.buffers().iter().map(|buffer| {
            let rows = if buffer.rows == Rows::Tokens { limits.tokens } else { limits.outputs };
            bytes(buffer.width * if buffer.precision == Precision::Full { 4 } else { element }) * rows
        });
        let penalty_counts = bytes(4 * program.vocabulary().unwrap_or(0)) * limits.sequences;
        let links = if self.ranks > 1 { LINK_RESERVE } else { Bytes(0) };
        let layers =
            program.kv_groups().iter().map(|group| bytes(group.token_bytes(program.dtype())) * group.layers);
        Ok(Footprint {
            weights: program.weights().map(|(_, weight)| bytes(weight.stored_bytes(program.dtype()))).sum(),
            scratch: buffers.sum::<Bytes>() + penalty_counts + RESERVE + links,
            block: layers.sum::<Bytes>() * BLOCK_TOKENS,
        })
    }

    fn load(&self, _: &[Shard<'_>], _: &Limits, _: Settings) -> Result<Box<dyn Executor>> {
        Err(self.absent())
    }
}
