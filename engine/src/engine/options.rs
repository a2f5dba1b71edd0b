//! What a caller chooses when it starts an engine.

use std::time::Duration;

use everyarch_backend_api::{DType, Form, KvFormat};

use crate::Quantization;

/// How to run a model. `None` lets the engine choose for the model and the device.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct EngineOptions {
    /// The format of activations, and of whatever is not quantised. See
    /// [`Checkpoint::dtype`](crate::Checkpoint::dtype).
    pub dtype: Option<DType>,
    /// The form of the layers' matrices; by default the checkpoint's own.
    pub quantization: Option<Quantization>,
    /// How keys and values are kept.
    pub kv_format: KvFormat,
    /// Small sums over ranks may go through peer memory in our own kernel.
    pub custom_all_reduce: bool,
    /// The most tokens in a prompt and its output together. By default the model's own, or the longest
    /// that the KV pool holds if that is less.
    pub max_model_len: Option<usize>,
    /// Lets `max_model_len` pass the model's own. The server sets it from
    /// `VLLM_ALLOW_LONG_MAX_MODEL_LEN=1`.
    pub allow_long_max_model_len: bool,
    /// The most requests that run at once; the rest wait.
    pub max_num_seqs: Option<usize>,
    /// A cap on the KV pool, in tokens that every layer keeps. It is rounded up to whole blocks. A recurrent model gets
    /// one state on top, so that a request of this length still fits.
    pub max_total_tokens: Option<usize>,
    /// A cap on the tokens in one step.
    pub max_batched_tokens: Option<usize>,
    /// The longest gap between a stream's tokens that prompts may cause. By default the larger of 100 ms
    /// and twice a decode step.
    pub itl_target: Option<Duration>,
    /// Requests reuse the keys and values of a prefix that an earlier one computed.
    pub prefix_cache: bool,
    /// The most requests that may be waiting for their first token. More are refused.
    pub max_queued: usize,
    /// A step that takes longer than this, and ten times what was expected, stops the engine.
    pub step_timeout: Duration,
    /// The share of the device's memory that the engine may take, in (0, 1]; never more than is free.
    pub memory_share: f64,
    /// Decode steps replay captured graphs, where the backend has them.
    pub graphs: bool,
    /// A request's tokens and logprobs have the same bits whatever else is running.
    pub batch_invariant: bool,
    /// Which form of the kernels to ask for.
    pub form: Form,
    /// Where the seeds of requests that bring none come from; by default, the operating system.
    pub seed: Option<u64>,
}

impl Default for EngineOptions {
    fn default() -> Self {
        Self {
            dtype: None,
            quantization: None,
            kv_format: KvFormat::Model,
            custom_all_reduce: true,
            max_model_len: None,
            allow_long_max_model_len: false,
            max_num_seqs: None,
            max_total_tokens: None,
            max_batched_tokens: None,
            itl_target: None,
            prefix_cache: true,
            max_queued: 32_768,
            step_timeout: Duration::from_secs(60),
            memory_share: 0.9,
            graphs: true,
            batch_invariant: false,
            form: Form::Tuned,
            seed: None,
        }
    }
}
