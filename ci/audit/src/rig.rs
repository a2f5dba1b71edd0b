//! Emulated cards, and models to put on them.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use everyarch_backend_api::ops::{Norm, Recurrence};
use everyarch_backend_api::sampling::Sampling;
use everyarch_backend_api::{
    Activation, BLOCK_TOKENS, Backend, BlockId, Cache, CacheKind, Choice, DType, Limits, Masks, Precision,
    Program, ProgramBuilder, Rows, Runner, SlotId, StateGroup, Step, StepResult,
};
use everyarch_emulator_device::{Arch, CARDS, Card};
use everyarch_engine::{Checkpoint, CheckpointOptions, KvPool, LoadFormat};
use serde_json::{Value, json};

pub(crate) const FAULT: &str = "EVERYARCH_EMULATOR_FAULT";

pub(crate) fn in_repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..").join(path)
}

pub(crate) fn is_emulated() -> bool {
    std::env::var_os("EVERYARCH_EMULATOR_CARDS").is_some()
}

/// This program again, on a host that has only `cards`.
pub(crate) fn emulate(cards: &str) -> Result<Command> {
    let mut command = Command::new(in_repository("ci/emulate"));
    for name in ["CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"] {
        command.env_remove(name);
    }
    command.args([cards, "--"]).arg(std::env::current_exe()?);
    Ok(command)
}

pub(crate) fn card(key: &str) -> Result<&'static Card> {
    CARDS.iter().find(|card| card.key == key).with_context(|| format!("there is no card called {key}"))
}

pub(crate) fn open(card: &Card, ranks: usize) -> Result<Box<dyn Backend>> {
    let open = match card.arch {
        Arch::Gfx(_) => everyarch_backend_rocm::open_ranks,
        Arch::Sm(..80) => everyarch_backend_sm75::open_ranks,
        Arch::Sm(_) => everyarch_backend_cuda::open_ranks,
    };
    Ok(open(&Vec::from_iter(0..ranks))?)
}

/// Sets one of the product's variables, for the cards that are opened from now on.
pub(crate) fn set(name: &str, value: impl AsRef<std::ffi::OsStr>) {
    // SAFETY: an emulated process does one thing, and calls this while it has no runner and so no other thread.
    unsafe { std::env::set_var(name, value) };
}

/// A model with random weights.
pub(crate) fn dummy(config: &Value) -> Result<Checkpoint> {
    let mut options = CheckpointOptions::default();
    options.load_format = LoadFormat::Dummy;
    Ok(Checkpoint::from_config("dummy", config, &options)?)
}

/// The config of a Llama whose heads have 128 elements.
pub(crate) fn llama(layers: usize, hidden: usize, inner: usize, vocabulary: usize) -> Value {
    json!({
        "architectures": ["LlamaForCausalLM"], "model_type": "llama", "torch_dtype": "float16",
        "num_hidden_layers": layers, "hidden_size": hidden, "intermediate_size": inner,
        "num_attention_heads": hidden / 128, "vocab_size": vocabulary, "max_position_embeddings": 4096,
    })
}

/// The size of keys and of values that the delta rule is tuned for.
pub(crate) const DELTA_HEAD: usize = 128;

/// One recurrent layer, with its input and its result.
pub(crate) fn delta_rule(
    dtype: DType,
    [key_heads, value_heads]: [usize; 2],
) -> Result<(Program, everyarch_backend_api::Value, everyarch_backend_api::Value)> {
    let p = ProgramBuilder::new(dtype);
    let group = StateGroup {
        layers: 1,
        key_heads,
        value_heads,
        key_size: DELTA_HEAD,
        value_size: DELTA_HEAD,
        taps: 4,
    };
    let input = p.input(Rows::Tokens, group.channels() + value_heads * (DELTA_HEAD + 2), Precision::Model);
    let recurrence = Recurrence {
        layer: p.state_layer(group),
        convolution: p.gain(group.channels() * group.taps),
        log_rates: p.bias(value_heads),
        step_biases: p.bias(value_heads),
        norm: Norm { gain: p.gain(DELTA_HEAD), epsilon: 1e-6 },
        gate: Activation::Silu,
    };
    let out = p.delta_rule(input, input, recurrence);
    Ok((p.finish()?, input, out))
}

/// The config of a Qwen3.5 with one recurrent layer and one of attention, and a key head for each rank.
#[cfg(test)]
pub(crate) fn qwen3_5(ranks: usize) -> Value {
    json!({
        "architectures": ["Qwen3_5ForCausalLM"], "num_hidden_layers": 2, "full_attention_interval": 2,
        "hidden_size": 128, "intermediate_size": 512 * ranks, "num_attention_heads": 2 * ranks,
        "num_key_value_heads": ranks, "head_dim": 64, "linear_num_key_heads": ranks,
        "linear_num_value_heads": 2 * ranks, "vocab_size": 64,
    })
}

/// For one sequence. Any state has the first of `blocks`, and its keys go round the rest.
pub(crate) fn limits(tokens: usize, context: usize, blocks: usize) -> Limits {
    Limits { tokens, sequences: 1, outputs: 1, context, blocks }
}

/// Runs `count` tokens of one sequence from `position` on, and draws after the last.
pub(crate) fn step(runner: &mut Runner, limits: &Limits, position: usize, count: usize) -> Result<()> {
    let caches = runner.program().caches();
    let blocks = Vec::from_iter((0..limits.blocks as u32).map(BlockId));
    let (state, paged) = blocks.split_at(KvPool::new(caches, 0).state_blocks());
    let mut paged = paged.iter().copied().cycle();
    let table = |cache: &Cache| match cache.kind {
        CacheKind::State => state.repeat(2),
        _ => paged.by_ref().take(cache.parts * limits.context.div_ceil(BLOCK_TOKENS)).collect(),
    };
    let tables = Vec::from_iter(caches.iter().map(table));
    let tokens: Vec<_> = (position..position + count).map(|position| position as u32 % 7).collect();
    let mut step = Step::default();
    step.push_sequence(
        SlotId(0),
        position as u32,
        &tokens,
        caches.iter().copied().zip(tables.iter().map(Vec::as_slice)),
    );
    step.push_output(count - 1, Choice::Draw(Sampling::GREEDY), None, &[]);
    runner.forward(&step)?;
    runner.sample(&Masks::default())?;
    Ok(runner.wait(&mut StepResult::default())?)
}
