//! The flags of vLLM and SGLang that we lack, and what becomes of each.
//!
//! One that tunes those servers' speed or logs is accepted with a note. One that changes answers, or who
//! can reach them, is refused.

use serde_json::Value;

use super::given::Given;

/// Flags that get the same answer. Names are parted by spaces, and one that ends in `*` is a prefix.
/// Flags that are accepted with a value are never listed by prefix: a switch among them would take the
/// model for its value.
pub(super) struct Group {
    switches: &'static str,
    with_values: &'static str,
    pub(super) verdict: Verdict,
    /// Why it is not needed, or what to do in its place.
    pub(super) advice: &'static str,
}

pub(super) enum Verdict {
    Needless,
    /// Refused, but for these values, which ask for what we do anyway.
    Unsupported(&'static [&'static str]),
}

impl Group {
    pub(super) fn is_always_refused(&self) -> bool {
        matches!(self.verdict, Verdict::Unsupported([]))
    }
}

/// Keys that change answers, in the JSON of flags that otherwise tune only speed, with the values that do not.
const LOSSY_KEYS: [(&[&str], &str, &[&str]); 3] = [
    (&["speculative-config", "sc"], "rejection_sample_method", &[r#""standard""#, r#""block""#]),
    (&["speculative-config", "sc"], "acceptance_method", &[r#""rejection_sampler""#]),
    (&["attention-config", "ac"], "use_non_causal", &["false"]),
];

/// The key with which a flag that is not needed asks for other answers than the model's own.
pub(super) fn lossy_key(given: &Given) -> Option<&'static str> {
    let mut object = Value::Null;
    given.merge_into(&mut object);
    LOSSY_KEYS.into_iter().find_map(|(flags, key, exact)| {
        let value = object.get(key).filter(|_| flags.contains(&given.flag()))?;
        (!exact.contains(&value.to_string().as_str())).then_some(key)
    })
}

/// The group of a flag, and whether the flag is a switch.
pub(super) fn find(name: &str) -> Option<(&'static Group, bool)> {
    let lists = |names: &str| {
        names
            .split_whitespace()
            .any(|known| known.strip_suffix('*').map_or(known == name, |start| name.starts_with(start)))
    };
    let with = |switch: bool| {
        GROUPS.iter().find(|group| lists(if switch { group.switches } else { group.with_values }))
    };
    [true, false].into_iter().find_map(|switch| Some((with(switch)?, switch)))
}

/// Every name and prefix that is listed.
pub(super) fn names<'a>() -> impl Iterator<Item = &'a str> {
    GROUPS.iter().flat_map(|group| [group.switches, group.with_values]).flat_map(str::split_whitespace)
}

const fn needless(advice: &'static str, switches: &'static str, with_values: &'static str) -> Group {
    Group { switches, with_values, verdict: Verdict::Needless, advice }
}

const fn refused(advice: &'static str, switches: &'static str, with_values: &'static str) -> Group {
    Group { switches, with_values, verdict: Verdict::Unsupported(&[]), advice }
}

const fn only(values: &'static [&'static str], advice: &'static str, with_values: &'static str) -> Group {
    Group { switches: "", with_values, verdict: Verdict::Unsupported(values), advice }
}

const GROUPS: &[Group] = &[
    needless("no code of a model's is ever run", "trust-remote-code", "code-revision model-impl"),
    needless(
        "there is one tokenizer, and it follows the model's files",
        "enable-dynamic-batch-tokenizer enable-tokenizer-batch-encode",
        "tokenizer-backend tokenizer-worker-num tokenizer-pool-size tokenizer-pool-type \
         tokenizer-pool-extra-config detokenizer-worker-num api-server-count",
    ),
    needless(
        "the kernels are compiled ahead of time",
        "enable-torch-compile",
        "torch-compile-max-bs compilation-config cc optimization-level O",
    ),
    needless(
        "the kernels are chosen for the device",
        "disable-cascade-attn enable-flashinfer enable-flashinfer-autotune disable-flashinfer*",
        "attention-backend attention-config ac prefill-attention-backend decode-attention-backend sampling-backend \
         moe-backend moe-runner-backend",
    ),
    needless(
        "graphs are captured for every size of batch",
        "disable-cuda-graph-padding",
        "cuda-graph-backend-decode cuda-graph-backend-prefill cuda-graph-bs cuda-graph-bs-decode \
         cuda-graph-bs-prefill cuda-graph-config cuda-graph-max-bs cuda-graph-max-bs-decode \
         cuda-graph-max-bs-prefill cuda-graph-max-seq-len-prefill cuda-graph-persistence \
         cuda-graph-persistence-config cuda-graph-prefill-max-context cuda-graph-sizes \
         cudagraph-capture-sizes max-cudagraph-capture-size max-seq-len-to-capture",
    ),
    needless(
        "prompts are never logged",
        "disable-log-requests enable-log-requests log-requests enable-log-outputs",
        "max-log-len log-requests-level",
    ),
    needless(
        "--log-level sets how much is logged",
        "disable-log-stats disable-uvicorn-access-log use-tqdm-on-load show-time-cost",
        "uvicorn-log-level log-level-http decode-log-interval disable-access-log-for-endpoints",
    ),
    needless("/metrics is always on", "enable-metrics enable-server-load-tracking", ""),
    needless("replies always report cached tokens", "enable-prompt-tokens-details enable-cache-report", ""),
    needless("replies always carry x-request-id", "enable-request-id-headers", ""),
    needless(
        "requests are admitted as the KV cache has room",
        "",
        "schedule-conservativeness schedule-policy num-continuous-decode-steps",
    ),
    needless(
        "prompts are always chunked, at the pace of --itl-target",
        "enable-chunked-prefill enable-mixed-chunk",
        "long-prefill-token-threshold max-num-partial-prefills max-long-partial-prefills",
    ),
    needless(
        "the next step is always planned while one runs",
        "async-scheduling disable-overlap-schedule disable-async-output-proc disable-frontend-multiprocessing",
        "num-scheduler-steps",
    ),
    needless("each token is streamed at once", "", "stream-interval"),
    needless("an idle server sleeps", "sleep-on-idle", ""),
    needless("warm-up is short, and fits the scheduler's cost model", "skip-server-warmup", ""),
    needless("a preempted request is recomputed, never swapped", "", "swap-space preemption-mode"),
    needless("blocks always hold 16 tokens", "use-v2-block-manager", "block-size page-size"),
    needless(
        "recurrent states and their snapshots share the KV cache, and the prefix cache always covers them",
        "enable-mamba-shared-prefix-checkpoint",
        "mamba-block-size mamba-cache-mode mamba-full-memory-ratio mamba-max-states-per-path \
         mamba-radix-cache-strategy mamba-scheduler-strategy mamba-track-interval max-mamba-cache-size",
    ),
    needless(
        "recurrent state is always kept in float32",
        "enable-int8-mamba-checkpoint enable-mamba-cache-stochastic-rounding",
        "int8-mamba-ckpt-size mamba-cache-dtype mamba-cache-philox-rounds mamba-ssm-cache-dtype mamba-ssm-dtype",
    ),
    needless(
        "the delta rule's kernels are chosen for the device",
        "",
        "gdn-prefill-backend linear-attn-backend linear-attn-decode-backend linear-attn-prefill-backend \
         linear-attn-verify-backend mamba-backend mamba-prefill-backend mamba-ssu-algorithm",
    ),
    needless("blocks are always named by SHA-256", "", "prefix-caching-hash-algo"),
    needless(
        "ranks are threads of one process",
        "worker-use-ray use-ray",
        "distributed-executor-backend max-parallel-loading-workers nccl-port dist-timeout",
    ),
    needless(
        "-tp gives each rank a slice of every expert, so ranks have equal work and exchange no tokens",
        "enable-expert-parallel enable-ep-moe enable-eplb",
        "expert-parallel-size ep-size ep",
    ),
    needless("the links between cards are always tested at start-up", "enable-p2p-check", ""),
    needless("structured output always uses llguidance", "", "grammar-backend"),
    needless(
        "there is no speculative decoding, which changes only speed",
        "speculative-adaptive speculative-disable-mqa-scorer \
         speculative-dspark-align-verify-tokens-to-graph-tier speculative-enable-w4a4-mxfp4-megamoe \
         speculative-use-block-verification speculative-use-rejection-sampling",
        "num-speculative-tokens sc spec-method spec-model spec-tokens speculative-adaptive-config \
         speculative-algorithm speculative-attention-mode speculative-config speculative-dflash-block-size \
         speculative-dfly-block-size speculative-disable-by-batch-size \
         speculative-domino-candidate-pool-size speculative-draft-attention-backend \
         speculative-draft-kv-cache-dtype speculative-draft-load-format speculative-draft-model \
         speculative-draft-model-path speculative-draft-model-quantization \
         speculative-draft-model-revision speculative-draft-sink-size \
         speculative-draft-tensor-parallel-size speculative-draft-window-size speculative-dsa-topk-backend \
         speculative-dspark-block-size speculative-dspark-confidence-sts-path \
         speculative-dspark-lm-head-dtype speculative-dspark-sps-table-path speculative-eagle-topk \
         speculative-max-model-len speculative-model speculative-model-quantization \
         speculative-moe-a2a-backend speculative-moe-runner-backend speculative-ngram-branch-length \
         speculative-ngram-capacity speculative-ngram-external-corpus-max-tokens \
         speculative-ngram-external-corpus-path speculative-ngram-external-sam-budget \
         speculative-ngram-match-type speculative-ngram-max-bfs-breadth \
         speculative-ngram-max-match-window-size speculative-ngram-max-trie-depth \
         speculative-ngram-min-bfs-breadth speculative-ngram-min-match-window-size \
         speculative-num-draft-tokens speculative-num-steps speculative-token-map",
    ),
    needless(
        "only text is served",
        "language-model-only disable-multimodal skip-mm-profiling",
        "limit-mm-per-prompt mm-processor-cache-gb mm-processor-cache-type mm-processor-device \
         mm-processor-kwargs mm-processor-worker-num",
    ),
    only(
        &["auto", "hf", "slow"],
        "the model's Hugging Face tokenizer and template are used",
        "tokenizer-mode",
    ),
    // Options after a colon, such as `xgrammar:disable-any-whitespace`, change what may be written.
    only(
        &["auto", "guidance", "xgrammar", "outlines", "lm-format-enforcer"],
        "structured output always uses llguidance",
        "guided-decoding-backend",
    ),
    only(
        &["1", "1.0"],
        "tokens are always drawn from the model's own distribution",
        "speculative-accept-threshold-single speculative-accept-threshold-acc",
    ),
    only(
        &["1"],
        "split the model with -tp",
        "pipeline-parallel-size pp-size pp decode-context-parallel-size dcp-size dcp prefill-context-parallel-size pcp",
    ),
    only(&["1"], "run one server for each replica, behind a router", "data-parallel-size dp-size dp"),
    only(&["1"], "a model runs on the cards of one machine", "nnodes"),
    only(&["0"], "a model runs on the cards of one machine", "node-rank"),
    only(&["0"], "choose the first card with --device cuda:N", "base-gpu-id"),
    only(&["0"], "make the weights fit with -tp or --quantization", "cpu-offload-gb"),
    only(&["auto", "generate"], "only text generation is served", "task runner"),
    only(&["auto", "none"], "only text generation is served", "convert"),
    only(&["auto", "hf"], "use a checkpoint in Hugging Face's format", "config-format"),
    only(&["fcfs"], "requests have no priorities", "scheduling-policy"),
    only(&["20"], "a request gets up to 20 logprobs a token", "max-logprobs"),
    only(&["raw_logprobs"], "logprobs are always the model's own", "logprobs-mode"),
    only(&["assistant"], "replies always come from the assistant", "response-role"),
    refused(
        "merge the adapter into the model's weights",
        "enable-lora fully-sharded-loras enable-prompt-adapter",
        "lora-* max-lora* max-cpu-loras",
    ),
    refused("split the model with -tp", "enable-dp-attention", ""),
    refused("-tp gives each rank a slice of every expert", "", "moe-*"),
    refused(
        "only text generation is served",
        "is-embedding enable-multimodal enable-prompt-embeds",
        "pooler-config override-pooler-config",
    ),
    refused("end TLS at a proxy in front of the server", "enable-ssl-refresh", "ssl-*"),
    refused("do this at a proxy in front of the server", "", "root-path fastapi-root-path middleware uds"),
    refused("--api-key guards every route alike", "", "admin-api-key"),
    refused(
        "no Python is run",
        "enable-custom-logit-processor",
        "logits-processor* tool-parser-plugin reasoning-parser-plugin worker-cls worker-extension-cls scheduler-cls",
    ),
    refused(
        "the KV cache stays on the server's own devices",
        "enable-hierarchical-cache enable-lmcache",
        "kv-transfer-config kv-events-config kv-offloading-* hicache-* disaggregation-*",
    ),
    refused("cap the KV cache with --max-total-tokens", "", "num-gpu-blocks-override kv-cache-memory-bytes"),
    refused("--kv-cache-dtype int8 needs no scales", "calculate-kv-scales", "quantization-param-path"),
    refused("use --quantization int8 or int4", "", "torchao-config"),
    refused("a model's sliding window always applies", "disable-sliding-window", ""),
    refused("requests have no priorities", "enable-priority-scheduling", ""),
    refused("a prompt that is too long is refused, never cut", "allow-auto-truncate", ""),
    refused(
        "the weights stay on the device while the server runs",
        "enable-sleep-mode enable-memory-saver",
        "",
    ),
    refused("leave it out; prompts may be token ids all the same", "skip-tokenizer-init", ""),
    refused("clients ask for usage with stream_options", "enable-force-include-usage", ""),
    refused("clients ask for ids with return_token_ids", "return-tokens-as-token-ids", ""),
    refused("use --override-generation-config", "", "preferred-sampling-params"),
    refused("download that revision, and give its folder to --tokenizer", "", "tokenizer-revision"),
    refused("set HF_TOKEN, which other users of the machine cannot see", "", "hf-token"),
    refused(
        "there are /metrics and /start_profile, but no OpenTelemetry",
        "enable-trace",
        "otlp-* collect-detailed-traces",
    ),
];
