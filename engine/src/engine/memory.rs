//! Divides a device's memory among the weights, the working buffers and the KV pool.

use everyarch_backend_api::{
    Backend, Bytes, Cache, DeviceClass, Error, ErrorKind, Footprint, KvFormat, Limits, Result, Settings,
};

use super::EngineOptions;
use super::budget::Budget;
use crate::checkpoint::MAX_POSITIONS;
use crate::model::{Model, Placement};
use crate::{Checkpoint, KvPool, Quantization};

/// Outputs that a step has at least, so that scoring a prompt moves at a useful pace.
const SCORES_PER_STEP: usize = 128;
/// Requests that can run at once by default. The pool runs out first unless they are very short.
const USUAL_SEQUENCES: usize = 1024;
const FEWEST_SEQUENCES: usize = 16;
/// Where memory is scarce, a place for a request is kept only if the pool has this many tokens for it.
const SHORT_REQUEST: usize = 128;
/// Bounds on the options, far past any use, which keep indices within 32 bits.
const MAX_SEQUENCES: usize = 1 << 14;
const MAX_STEP_TOKENS: usize = 1 << 16;
const MAX_BLOCKS: usize = 1 << 26;
/// The most cards that an error suggests.
const MAX_CARDS: usize = 8;
const LEAST: Limits = Limits { tokens: 1, sequences: 1, outputs: 1, context: 1, blocks: 1 };

/// The largest step and pool that fit, and what they take.
pub(super) struct MemoryPlan {
    pub(super) limits: Limits,
    pub(super) footprint: Footprint,
    /// In words, why the context is shorter than the model's, if it is.
    pub(super) shortfall: Option<String>,
}

/// All that a plan depends on, but for the model's shards.
pub(super) struct Planner<'a> {
    pub(super) backend: &'a dyn Backend,
    pub(super) checkpoint: &'a Checkpoint,
    pub(super) placement: Placement,
    pub(super) settings: Settings,
    pub(super) options: &'a EngineOptions,
}

impl<'a> Planner<'a> {
    pub(super) fn new(
        backend: &'a dyn Backend,
        checkpoint: &'a Checkpoint,
        options: &'a EngineOptions,
    ) -> Result<Self> {
        let placement =
            checkpoint.placement(checkpoint.dtype(options.dtype, backend)?, backend.ranks(), options)?;
        let mut settings = Settings::default();
        settings.batch_invariant = options.batch_invariant;
        settings.graphs = options.graphs;
        settings.form = options.form;
        settings.custom_all_reduce = options.custom_all_reduce;
        // A model that was published in f16 fits its range, and needs its small values more.
        settings.headroom = !(backend.info().capabilities.flushes_f16 && checkpoint.config().fits_f16);
        Ok(Self { backend, checkpoint, placement, settings, options })
    }

    /// What the smallest step takes.
    pub(super) fn least(&self, shards: &[Model]) -> Result<Footprint> {
        self.footprint(shards, &Limits { blocks: fewest_blocks(shards), ..LEAST })
    }

    pub(super) fn plan(&self, shards: &[Model]) -> Result<MemoryPlan> {
        let &Self { backend, checkpoint, options, .. } = self;
        check_options(options)?;
        let budget = Budget::new(backend, checkpoint.name(), options.memory_share)?;
        let footprint = |limits: &Limits| self.footprint(shards, limits);
        let (least, caches) = (self.least(shards)?, shards[0].program.caches());
        let pool = |blocks| KvPool::new(caches, blocks);
        let fewest_blocks = fewest_blocks(shards);
        let too_small = |taken: Footprint, ways_out: &[String]| {
            budget.too_small(&Footprint { block: taken.block * fewest_blocks, ..taken }, ways_out)
        };
        let blocks_beside = |taken: Bytes| budget.blocks(taken, least.block);
        if blocks_beside(least.weights + least.scratch) < fewest_blocks {
            return Err(too_small(least, &self.smaller_placements(&budget)));
        }

        let usual_tokens = backend.info().capabilities.step_tokens;
        let context = wanted_context(checkpoint, options)?;
        let mut sequences = options.max_num_seqs.unwrap_or(USUAL_SEQUENCES).min(MAX_SEQUENCES);
        let tokens = options.max_batched_tokens.unwrap_or(usual_tokens.max(sequences)).min(MAX_STEP_TOKENS);
        let cap = options
            .max_total_tokens
            .map_or(MAX_BLOCKS, |tokens| KvPool::of_tokens(caches, tokens).blocks().min(MAX_BLOCKS));
        let mut limits = fit(caches, tokens, sequences, context, cap.min(blocks_beside(least.weights)));

        // The step's size is only a cap, and must not take the memory that the pool is for.
        let allowance = (budget.bytes.0 - least.weights.0) / 8;
        let mut taken = footprint(&limits)?;
        loop {
            let blocks = blocks_beside(taken.weights + taken.scratch);
            let mut tokens = limits.tokens;
            if taken.scratch.0 > allowance && tokens > usual_tokens.max(limits.sequences) {
                tokens /= 2;
            } else if options.max_num_seqs.is_none()
                // Each place has logits and penalty counts as wide as the vocabulary.
                && taken.scratch.0 > least.scratch.0 + allowance
                && blocks < limits.blocks
                && pool(blocks).tokens() < limits.sequences * SHORT_REQUEST
                && limits.sequences > FEWEST_SEQUENCES
            {
                sequences = (limits.sequences * 3 / 4).max(FEWEST_SEQUENCES);
            } else {
                break;
            }
            let tokens = tokens.max(usual_tokens).max(limits.sequences).min(limits.tokens);
            limits = fit(caches, tokens, sequences, context, limits.blocks);
            taken = footprint(&limits)?;
        }
        let blocks = blocks_beside(taken.weights + taken.scratch).min(limits.blocks);
        if blocks < fewest_blocks {
            return Err(too_small(taken, &["a lower --max-num-seqs or --max-model-len".into()]));
        }
        let limits = fit(caches, limits.tokens, sequences, context, blocks);

        let mut shortfall = None;
        if limits.context < context {
            let state = pool(blocks).state_blocks();
            let (pool, size, longest) =
                (pool(blocks).tokens(), taken.block * (blocks - state), limits.context);
            let mut cause = match blocks == cap {
                true => format!("--max-total-tokens caps the KV pool at {pool} tokens"),
                false => format!("{} has room for a KV pool of {pool} tokens ({size})", budget.device),
            };
            if state > 0 {
                cause += &format!(" beside one recurrent state of {}", taken.block * state);
            }
            if longest > pool {
                cause += ", and only layers with a sliding window give theirs back";
            }
            if options.max_model_len.is_some() {
                let more = match (blocks == cap, options.kv_format) {
                    (true, _) => "raise --max-total-tokens",
                    (false, KvFormat::Model) => "nearly double the pool with --kv-cache-dtype int8",
                    (false, KvFormat::Int8) => "free some of its memory",
                };
                return Err(Error::new(
                    ErrorKind::OutOfMemory,
                    format!("--max-model-len is {context}, but {cause}"),
                )
                .help(format!("use --max-model-len {longest} or less, or {more}")));
            }
            shortfall = Some(format!(
                "the context is {longest} tokens rather than the model's {context}, because {cause}"
            ));
        }
        Ok(MemoryPlan { limits, footprint: footprint(&limits)?, shortfall })
    }

    /// The most that any rank takes of each kind. All ranks have the same pool.
    fn footprint(&self, shards: &[Model], limits: &Limits) -> Result<Footprint> {
        let mut most = Footprint { weights: Bytes(0), scratch: Bytes(0), block: Bytes(0) };
        for shard in shards {
            let Footprint { weights, scratch, block } =
                self.backend.footprint(&shard.program, limits, self.settings)?;
            most.weights = most.weights.max(weights);
            most.scratch = most.scratch.max(scratch);
            most.block = most.block.max(block);
        }
        Ok(most)
    }

    /// The flags with which the model would fit, and the size of its weights under each.
    fn smaller_placements(&self, budget: &Budget<'_>) -> Vec<String> {
        let fitting_weights = |placement| {
            let shards = self.checkpoint.expected_shards(placement).ok()?;
            let least = self.least(&shards).ok()?;
            (budget.blocks(least.weights + least.scratch, least.block) >= fewest_blocks(&shards))
                .then_some(least.weights)
        };
        let mut ways_out = Vec::new();
        let capabilities = self.backend.info().capabilities;
        // The CPU's ranks share one memory.
        if capabilities.tensor_parallel && capabilities.class != DeviceClass::Cpu {
            let counts = self.checkpoint.config().rank_counts();
            ways_out.extend(
                counts.filter(|&ranks| ranks > self.placement.ranks && ranks <= MAX_CARDS).find_map(
                    |ranks| {
                        let weights = fitting_weights(Placement { ranks, ..self.placement })?;
                        Some(format!("{ranks} cards with -tp {ranks} ({weights} on each)"))
                    },
                ),
            );
        }
        if self.checkpoint.quantization().is_none() {
            ways_out.extend([Quantization::Int8, Quantization::Int4].into_iter().filter_map(|mode| {
                let (rounding, w8a8, rounds_tables) = (mode.rounding(), false, mode.rounds_tables());
                let weights = fitting_weights(Placement { rounding, w8a8, rounds_tables, ..self.placement })?;
                Some(format!("--quantization {mode} ({weights})"))
            }));
        }
        if ways_out.is_empty() {
            ways_out.push("a smaller model".into());
        }
        ways_out
    }
}

/// The pool of the shortest request.
fn fewest_blocks(shards: &[Model]) -> usize {
    KvPool::of_tokens(shards[0].program.caches(), 1).blocks()
}

/// Lowers each number to what the others let it use.
fn fit(caches: &[Cache], tokens: usize, sequences: usize, context: usize, blocks: usize) -> Limits {
    let pool = KvPool::new(caches, blocks);
    let context = context.min(pool.longest_request());
    let sequences = sequences.min(tokens).min(pool.requests(1));
    let blocks = blocks.min(sequences * pool.written_blocks(context));
    let tokens = tokens.min(pool.tokens_in(blocks));
    Limits { tokens, sequences, outputs: sequences.max(SCORES_PER_STEP).min(tokens), context, blocks }
}

fn check_options(options: &EngineOptions) -> Result<()> {
    let counts = [
        ("--max-model-len", options.max_model_len),
        ("--max-num-seqs", options.max_num_seqs),
        ("--max-total-tokens", options.max_total_tokens),
        ("--max-num-batched-tokens", options.max_batched_tokens),
    ];
    if let Some((flag, _)) = counts.iter().find(|(_, count)| *count == Some(0)) {
        return Err(Error::new(ErrorKind::Invalid, format!("{flag} is 0, but must be at least 1")));
    }
    match options.memory_share {
        share if share > 0.0 && share <= 1.0 => Ok(()),
        share => Err(Error::new(
            ErrorKind::Invalid,
            format!("--gpu-memory-utilization is {share}, but must be above 0 and at most 1"),
        )),
    }
}

fn wanted_context(checkpoint: &Checkpoint, options: &EngineOptions) -> Result<usize> {
    let own = checkpoint.config().context;
    let wanted = options.max_model_len.unwrap_or(own);
    let refuse =
        |why: String| Error::new(ErrorKind::Invalid, format!("--max-model-len is {wanted}, but {why}"));
    if wanted > own && !options.allow_long_max_model_len {
        return Err(refuse(format!("{} is made for {own} tokens", checkpoint.name())).help(format!(
            "use {own} or less, or set VLLM_ALLOW_LONG_MAX_MODEL_LEN=1 and expect poor answers past {own}"
        )));
    }
    if wanted > MAX_POSITIONS {
        return Err(refuse(format!("must be at most {MAX_POSITIONS}")));
    }
    Ok(wanted)
}
