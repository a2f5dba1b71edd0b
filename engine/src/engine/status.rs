//! What an engine says about itself.

use std::time::Duration;

use everyarch_backend_api::{Bytes, DType, DeviceInfo, Form, KernelUse, KvFormat};

use crate::{EngineOptions, KvPool, Update, Work};

/// What was decided at start-up.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct EngineInfo {
    /// The device.
    pub device: DeviceInfo,
    /// How many devices the model is split over. The sizes in bytes are for each.
    pub ranks: usize,
    /// In words, how values travel between ranks, if there are several.
    pub collectives: Option<String>,
    /// The format of activations, and of whatever is not quantised.
    pub dtype: DType,
    /// How the layers' matrices are quantised, such as `int8 g128` or `gptq 4-bit g128 act-order`.
    pub quantization: Option<String>,
    /// How keys and values are kept.
    pub kv_format: KvFormat,
    /// `Tuned`, or `Plain` if any kernel runs in that form.
    pub form: Form,
    /// How many token ids the model has.
    pub vocabulary: usize,
    /// The most tokens in a prompt and its output together.
    pub max_model_len: usize,
    /// The most requests that run at once.
    pub max_num_seqs: usize,
    /// The most tokens in one step.
    pub max_batched_tokens: usize,
    /// The KV pool's size, in tokens that every layer keeps. With sliding windows a request may be longer.
    pub max_total_tokens: usize,
    /// What the KV pool holds.
    pub kv_pool: KvPool,
    /// Device memory for the weights.
    pub weight_bytes: Bytes,
    /// Device memory for the KV pool. A CPU commits it only as it is used.
    pub kv_bytes: Bytes,
    /// The part of that which one sequence's recurrent state takes, or one snapshot of it. It is 0 if there is none.
    pub state_bytes: Bytes,
    /// Device memory for everything else.
    pub scratch_bytes: Bytes,
    /// What was asked for.
    pub options: EngineOptions,
}

/// The load at one moment, and totals since start-up.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// Requests that hold a place on the device.
    pub running: usize,
    /// Requests that wait for one.
    pub waiting: usize,
    /// The part of the KV pool that is held, in [its tokens](crate::KvPool).
    pub kv_tokens: usize,
    /// The part that nobody holds but that keeps a prefix, until it is needed.
    pub idle_cached_tokens: usize,
    /// The part that the host has memory for, if that is less than the whole pool.
    pub host_room_tokens: Option<usize>,
    /// Why requests were left waiting when the last step was planned.
    pub held_by: Option<Hold>,
    /// Steps that ran the model, apart from the warm-up.
    pub steps: u64,
    /// Prompt tokens of the requests that have been admitted, each counted once.
    pub prompt_tokens: u64,
    /// Tokens handed to callers.
    pub generated_tokens: u64,
    /// Times that a request gave up its KV blocks, to compute them again later.
    pub preemptions: u64,
    /// Prompt tokens of the requests that have had their first token.
    pub prefix_queries: u64,
    /// Those of them that came from the prefix cache.
    pub prefix_hits: u64,
    /// The sum over `steps`.
    pub work: Work,
    /// Time with a step in flight.
    pub busy: Duration,
    /// The part of `busy` in which the engine's thread was not waiting for the device. Near all of it,
    /// the host is the limit.
    pub host: Duration,
    /// By [`Hold`].
    pub(crate) held_steps: [u64; 5],
}

/// What keeps a request waiting.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Hold {
    /// The KV pool has no room for it, now or as the running requests grow.
    KvPool,
    /// As many run as may at once.
    Sequences,
    /// The step has all the tokens that it may.
    StepTokens,
    /// The step has all the prompt that the streams' pace allows.
    Pace,
    /// The same as `KvPool`, but the host has no memory for the rest of the pool.
    HostMemory,
}

impl Stats {
    /// How many of `steps` left requests waiting for this reason.
    pub fn steps_held_by(&self, hold: Hold) -> u64 {
        self.held_steps[hold as usize]
    }

    pub(crate) fn count_step(&mut self, work: Work) {
        self.steps += 1;
        self.work += work;
        if let Some(hold) = self.held_by {
            self.held_steps[hold as usize] += 1;
        }
    }

    pub(crate) fn count_update(&mut self, update: &Update, prompt_len: usize) {
        self.generated_tokens += u64::from(update.token.is_some());
        if let Some(cached) = update.cached_tokens {
            self.prefix_queries += prompt_len as u64;
            self.prefix_hits += cached as u64;
        }
    }
}

/// Which kernels have run, the warm-up included.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Kernels {
    /// Each version of `Linear` and `Attention`, with its launches.
    pub used: Vec<KernelUse>,
    /// Steps replayed from a captured graph, or `None` if the backend has no graphs.
    pub graph_replays: Option<u64>,
}
