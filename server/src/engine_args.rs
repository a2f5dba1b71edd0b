//! The flags that choose a model and how it runs, in vLLM's and SGLang's spellings.

use std::io::IsTerminal;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::ensure;
use clap::ValueHint;
use everyarch_engine::{
    Backend, Checkpoint, CheckpointOptions, DType, EngineOptions, LoadFormat, Quantization,
};

use crate::devices::DeviceChoice;
use crate::flags::environment::{self, is_on};
use crate::flags::overrides::Overrides;
use crate::flags::values::{
    CacheType, Cap, cache_type, cap, milliseconds, quantization, ranks, seconds, share,
};

const DEFAULT_MODEL: &str = "HuggingFaceTB/SmolLM2-360M-Instruct";

#[derive(clap::Args)]
#[command(next_help_heading = "Model")]
pub(crate) struct EngineArgs {
    /// A folder, a GGUF file, or a Hugging Face model id, with :TYPE for GGUF; also --model [default: HuggingFaceTB/SmolLM2-360M-Instruct]
    #[arg(value_name = "MODEL", conflicts_with_all = ["model", "model_path"], value_hint = ValueHint::AnyPath)]
    #[arg(help_heading = None::<&str>)]
    positional_model: Option<String>,

    /// The model, as vLLM's flag
    #[arg(long, conflicts_with = "model_path", hide = true)]
    model: Option<String>,

    /// The model, as SGLang's flag
    #[arg(long, value_name = "MODEL", hide = true)]
    pub(crate) model_path: Option<String>,

    /// A YAML file of flags; the command line wins
    #[arg(long = "config", value_name = "FILE")]
    _config: Option<PathBuf>,

    /// A branch, tag or commit on the Hugging Face Hub
    #[arg(long)]
    revision: Option<String>,

    /// Where to keep downloads [default: the Hugging Face cache]
    #[arg(long, value_name = "FOLDER")]
    download_dir: Option<PathBuf>,

    /// auto, safetensors, pt, gguf, or dummy for random weights
    #[arg(long, value_name = "FORMAT", default_value = "auto", ignore_case = true)]
    #[arg(hide_default_value = true, hide_possible_values = true)]
    load_format: Format,

    /// auto, float16, bfloat16 or float32
    #[arg(
        long,
        default_value = "auto",
        ignore_case = true,
        hide_default_value = true,
        hide_possible_values = true
    )]
    dtype: Precision,

    /// int8 (or fp8) or int4 quantizes the weights at load, and w8a8 activations too; quantized checkpoints are detected
    #[arg(long, short = 'q', value_name = "METHOD", value_parser = quantization)]
    quantization: Option<Quantization>,

    #[command(flatten)]
    overrides: Overrides,

    /// auto, cpu, cuda[:N], sm75[:N], rocm[:N] or wgpu[:N]
    #[arg(long, default_value_t, hide_default_value = true, help_heading = "Devices")]
    pub(crate) device: DeviceChoice,

    /// Tensor parallelism: how many devices to split the model over; also -tp
    #[arg(long, aliases = ["tp", "tp-size"], value_name = "COUNT", value_parser = ranks, help_heading = "Devices")]
    tensor_parallel_size: Option<usize>,

    /// Do not use the custom all-reduce kernel over peer memory
    #[arg(long, help_heading = "Devices")]
    disable_custom_all_reduce: bool,

    /// Launch kernels one by one, without CUDA or HIP graphs
    #[arg(long, alias = "disable-cuda-graph", help_heading = "Devices")]
    enforce_eager: bool,

    /// Stop if a device takes this long over one step [default: 60]
    #[arg(long, alias = "watchdog-timeout", value_name = "SECONDS", value_parser = seconds, help_heading = "Devices")]
    #[arg(env = "EVERYARCH_STEP_TIMEOUT", hide_env = true)]
    step_timeout: Option<Duration>,

    /// The context length, for prompt and output together, such as 32k
    #[arg(long, alias = "context-length", value_name = "TOKENS", value_parser = cap, help_heading = "Memory")]
    max_model_len: Option<Cap>,

    /// The fraction of the device's memory to use [default: 0.9]
    #[arg(long, aliases = ["mem-fraction-static", "device-memory-utilization"], value_name = "SHARE")]
    #[arg(value_parser = share, help_heading = "Memory")]
    gpu_memory_utilization: Option<f64>,

    /// A cap on the KV cache's size
    #[arg(long, value_name = "TOKENS", value_parser = cap, help_heading = "Memory")]
    max_total_tokens: Option<Cap>,

    /// auto, or int8 (or fp8) for nearly twice the tokens
    #[arg(long, value_name = "DTYPE", default_value = "auto", hide_default_value = true)]
    #[arg(value_parser = cache_type, help_heading = "Memory")]
    kv_cache_dtype: CacheType,

    /// Turn prefix caching off
    #[arg(long, alias = "disable-radix-cache", help_heading = "Memory")]
    no_enable_prefix_caching: bool,

    /// Turn prefix caching on, as by default
    #[arg(long = "enable-prefix-caching", overrides_with = "no_enable_prefix_caching", hide = true)]
    _enable_prefix_caching: bool,

    /// The inter-token latency that chunked prefill keeps to [default: 100, or two decode steps]
    #[arg(long, value_name = "MS", value_parser = milliseconds, help_heading = "Scheduling")]
    itl_target: Option<Duration>,

    /// The most requests that run at once; the rest wait
    #[arg(long, alias = "max-running-requests", value_name = "COUNT", value_parser = cap)]
    #[arg(help_heading = "Scheduling")]
    max_num_seqs: Option<Cap>,

    /// The most requests that wait; the rest get HTTP 429 [default: 32768]
    #[arg(long, alias = "max-num-queued-reqs", value_name = "COUNT", value_parser = cap)]
    #[arg(help_heading = "Scheduling")]
    max_queued_requests: Option<Cap>,

    /// A cap on the tokens in one step, and so on a prefill chunk
    #[arg(long, value_name = "TOKENS", value_parser = cap, help_heading = "Scheduling")]
    #[arg(aliases = ["max-num-batch-tokens", "max-prefill-tokens", "chunked-prefill-size"])]
    max_num_batched_tokens: Vec<Cap>,

    /// Batch-invariant mode: outputs do not depend on what else is running
    #[arg(long, alias = "enable-deterministic-inference", help_heading = "Scheduling")]
    deterministic: bool,

    /// The random seed for requests that set none
    #[arg(long, alias = "random-seed", help_heading = "Scheduling")]
    seed: Option<u64>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    Auto,
    Safetensors,
    Pt,
    Gguf,
    Dummy,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Precision {
    Auto,
    #[value(aliases = ["half", "f16", "fp16"])]
    Float16,
    #[value(alias = "bf16")]
    Bfloat16,
    #[value(aliases = ["float", "f32", "fp32"])]
    Float32,
}

impl EngineArgs {
    /// The model that the command line names, if any.
    pub(crate) fn named_model(&self) -> Option<&str> {
        self.positional_model.as_deref().or(self.model.as_deref()).or(self.model_path.as_deref())
    }

    fn model_to_open(&self) -> anyhow::Result<&str> {
        let model = self.named_model().unwrap_or(DEFAULT_MODEL);
        if !Path::new(model).exists() {
            environment::check_for_downloading()?;
        }
        Ok(model)
    }

    /// `-tp`, if it was given.
    pub(crate) fn given_ranks(&self) -> Option<usize> {
        self.tensor_parallel_size
    }

    /// Reads the model's config, after fetching its small files if it is on the hub.
    pub(crate) fn open_checkpoint(&self) -> anyhow::Result<Checkpoint> {
        Ok(Checkpoint::open(self.model_to_open()?, &self.checkpoint_options())?)
    }

    /// The model's shape alone, with dummy weights.
    pub(crate) fn open_config(&self) -> anyhow::Result<Checkpoint> {
        Ok(Checkpoint::open_config(self.model_to_open()?, &self.checkpoint_options())?)
    }

    pub(crate) fn checkpoint_options(&self) -> CheckpointOptions {
        let mut options = CheckpointOptions::default();
        options.revision.clone_from(&self.revision);
        options.download_dir.clone_from(&self.download_dir);
        options.progress = std::io::stderr().is_terminal();
        options.load_format = match self.load_format {
            Format::Auto => LoadFormat::Auto,
            Format::Safetensors => LoadFormat::Safetensors,
            Format::Pt => LoadFormat::Pt,
            Format::Gguf => LoadFormat::Gguf,
            Format::Dummy => LoadFormat::Dummy,
        };
        self.overrides.apply(&mut options);
        options
    }

    fn dtype(&self) -> Option<DType> {
        match self.dtype {
            Precision::Auto => None,
            Precision::Float16 => Some(DType::F16),
            Precision::Bfloat16 => Some(DType::BF16),
            Precision::Float32 => Some(DType::F32),
        }
    }

    /// What the flags ask of the engine for `checkpoint`. It logs where int8 stands in for fp8.
    pub(crate) fn options(&self, checkpoint: &Checkpoint) -> EngineOptions {
        if self.quantization == Some(Quantization::Fp8) {
            let what = match checkpoint.quantization() {
                Some(_) => "any 16-bit embedding and output head",
                None => "the weights",
            };
            tracing::info!("--quantization fp8 rounds {what} to int8, which is as small as fp8");
        }
        if self.kv_cache_dtype == CacheType::Fp8 {
            tracing::info!("--kv-cache-dtype fp8 keeps the KV cache in int8, which is as small as fp8");
        }
        let mut options = EngineOptions::default();
        options.dtype = self.dtype();
        options.quantization = self.quantization;
        options.kv_format = self.kv_cache_dtype.format();
        options.custom_all_reduce = !self.disable_custom_all_reduce;
        options.max_model_len = self.max_model_len.and_then(|cap| cap.0);
        options.allow_long_max_model_len =
            is_on("VLLM_ALLOW_LONG_MAX_MODEL_LEN") || is_on("SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN");
        options.max_num_seqs = self.max_num_seqs.and_then(|cap| cap.0);
        options.max_total_tokens = self.max_total_tokens.and_then(|cap| cap.0);
        options.max_batched_tokens = self.max_num_batched_tokens.iter().filter_map(|cap| cap.0).min();
        options.memory_share = self.gpu_memory_utilization.unwrap_or(options.memory_share);
        options.graphs = !self.enforce_eager;
        options.prefix_cache = !self.no_enable_prefix_caching;
        options.itl_target = self.itl_target;
        options.max_queued = self.max_queued_requests.and_then(|cap| cap.0).unwrap_or(options.max_queued);
        options.step_timeout = self.step_timeout.unwrap_or(options.step_timeout);
        options.batch_invariant = self.deterministic
            || is_on("VLLM_BATCH_INVARIANT")
            || is_on("SGLANG_ENABLE_DETERMINISTIC_INFERENCE");
        options.seed = self.seed;
        options
    }

    /// Opens a device for each rank, once it is known that the model can be split so. The phrase says why it took
    /// that device.
    pub(crate) fn open_device(&self, checkpoint: &Checkpoint) -> anyhow::Result<(Box<dyn Backend>, String)> {
        let ranks = self.tensor_parallel_size.unwrap_or(1);
        checkpoint.config().check_ranks(ranks)?;
        let (backend, reason) = self.device.open_ranks(ranks)?;
        if let CacheType::Float(wanted) = self.kv_cache_dtype {
            let dtype = checkpoint.dtype(self.dtype(), &*backend)?;
            ensure!(
                dtype == wanted,
                "--kv-cache-dtype is {wanted}, but the model runs in {dtype}\n  \
                 help: add --dtype {wanted}, or use --kv-cache-dtype auto"
            );
        }
        Ok((backend, reason))
    }
}
