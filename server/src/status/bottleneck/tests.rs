use std::time::Duration;

use everyarch_engine::cost::Card;
use everyarch_engine::{Checkpoint, CheckpointOptions, DType, Work};
use serde_json::json;

use super::*;

/// Llama-2-13B on an A100, whose weights take 12.6 ms to read.
fn a100() -> Diagnosis {
    on_a100(&json!({
        "model_type": "llama", "vocab_size": 32_000, "hidden_size": 5120, "intermediate_size": 13_824,
        "num_hidden_layers": 40, "num_attention_heads": 40,
    }))
}

fn on_a100(config: &serde_json::Value) -> Diagnosis {
    let checkpoint = Checkpoint::from_config("model", config, &CheckpointOptions::default()).unwrap();
    let programs = checkpoint.programs(DType::F16, 1, &EngineOptions::default()).unwrap();
    let floors = Floors::new(&programs, Rates::of_card(Card::installed("A100-SXM4-80GB").unwrap()));
    Diagnosis {
        options: EngineOptions::default(),
        pool: 59_000,
        sequences: 1024,
        pool_sequences: 59_000 / 16,
        step_tokens: 2048,
        state_tokens: 0,
        int8_gain: Some(256.0 / 130.0),
        can_quantise: true,
        most_host: 0.8,
        collectives: Some("NCCL".into()),
        floors: Some(floors.clone()),
        balance: floors,
    }
}

/// Five busy seconds of steps that each take `ms`, with a token from each of `running` and some `prompt`.
fn load(ms: u64, running: usize, context: usize, prompt: usize) -> Stats {
    let mut stats = Stats::default();
    (stats.running, stats.kv_tokens, stats.steps) = (running, running * context, 5000 / ms);
    stats.generated_tokens = stats.steps * running as u64;
    (stats.busy, stats.host) = (Duration::from_secs(5), Duration::from_millis(100));
    for _ in 0..stats.steps {
        stats.work += Work::sequence(0, prompt, 0, None);
        (0..running).for_each(|_| stats.work += Work::sequence(context, 1, 1, None));
    }
    stats
}

fn held(mut stats: Stats, hold: Hold) -> Stats {
    (stats.waiting, stats.held_by) = (12_279, Some(hold));
    stats
}

#[track_caller]
fn assert_limit(diagnosis: &Diagnosis, stats: Stats, kind: Kind, words: &str) -> Bottleneck {
    let limit = diagnosis.bottleneck(&[(0.0, Stats::default()), (5.0, stats)], 0.0);
    assert!(limit.kind == kind && limit.to_string().contains(words), "{limit}");
    limit
}

#[test]
fn a_full_pool_is_named_with_what_int8_would_fit() {
    let stats = held(load(50, 131, 419, 138), Hold::KvPool);
    let words =
        "KV cache 93% full with 131 running and 12279 waiting; --kv-cache-dtype int8 would fit 1.9 times";
    let limit = assert_limit(&a100(), stats, Kind::KvCapacity, words);
    assert_eq!((limit.output_tokens_per_second, limit.prompt_tokens_per_second), (2620.0, 2760.0));
    // The matmuls of 269 rows take 21.9 ms, and 55,000 tokens of KV take 22.2.
    assert!((limit.floor_share.unwrap() - 44.1 / 50.0).abs() < 0.005, "{limit}");

    assert_limit(
        &a100(),
        held(load(50, 131, 300, 138), Hold::KvPool),
        Kind::KvCapacity,
        "reserved for the running",
    );

    let with_states = |state_tokens| Diagnosis { state_tokens, ..a100() };
    assert_limit(&with_states(210), stats, Kind::KvCapacity, "int8 would fit 1.3 times");
    assert_limit(&with_states(400), stats, Kind::KvCapacity, "only more memory");

    let mut capped = Diagnosis { int8_gain: None, ..a100() };
    assert_limit(&capped, stats, Kind::KvCapacity, "only more memory");
    capped.options.max_total_tokens = Some(59_000);
    assert_limit(&capped, stats, Kind::KvCapacity, "raise --max-total-tokens");
}

#[test]
fn a_host_that_is_short_of_memory_is_not_called_a_full_kv_cache() {
    let mut stats = held(load(50, 10, 400, 0), Hold::HostMemory);
    stats.host_room_tokens = Some(4096);
    let limit = assert_limit(&a100(), stats, Kind::HostMemory, "only 4096 of the KV cache's 59000 tokens");
    assert!(!limit.to_string().contains("full"), "{limit}");
}

#[test]
fn few_streams_are_bound_by_the_weights_and_long_ones_by_the_cache() {
    let limit = assert_limit(&a100(), load(20, 1, 500, 0), Kind::MemoryBandwidth, "reading the weights");
    assert!(
        limit.to_string().starts_with("Prefill 0 tokens/s, decode 50 tokens/s, 64% of the hardware's peak"),
        "{limit}"
    );
    assert_limit(&a100(), load(50, 14, 4000, 0), Kind::MemoryBandwidth, "--kv-cache-dtype int8");
}

#[test]
fn a_hybrid_is_bound_by_its_active_experts_and_in_a_large_batch_by_its_state() {
    let hybrid = on_a100(&json!({
        "model_type": "qwen3_5_moe_text", "num_hidden_layers": 40, "hidden_size": 2048, "vocab_size": 32_000,
        "num_experts": 16, "num_experts_per_tok": 2, "moe_intermediate_size": 512, "linear_num_value_heads": 32,
    }));
    assert_limit(&hybrid, load(4, 1, 500, 0), Kind::MemoryBandwidth, "weights of the active experts");
    // Each request reads and writes 63 MB of state, and all the weights are 7 GB.
    assert_limit(&hybrid, load(20, 128, 100, 0), Kind::MemoryBandwidth, "reading the recurrent state");
}

#[test]
fn steps_far_above_their_floor_are_not_put_down_to_the_rates_alone() {
    assert_limit(&a100(), load(100, 1, 500, 0), Kind::MemoryBandwidth, "far slower than");
    assert!(
        !assert_limit(&a100(), load(25, 1, 500, 0), Kind::MemoryBandwidth, "").message.contains("slower")
    );
}

#[test]
fn prompts_are_bound_by_arithmetic_even_if_they_fill_a_large_cap() {
    let stats = held(load(250, 2, 100, 2046), Hold::StepTokens);
    let mut diagnosis = a100();
    assert_limit(&diagnosis, stats, Kind::Arithmetic, "12279 waiting");
    diagnosis.options.max_batched_tokens = Some(2048);
    assert_limit(&diagnosis, stats, Kind::Arithmetic, "The bottleneck is compute");
    assert_limit(&diagnosis, held(load(100, 2, 100, 700), Hold::Pace), Kind::Arithmetic, "");
}

#[test]
fn a_flag_that_keeps_steps_small_is_named() {
    let few = Diagnosis { sequences: 8, ..a100() };
    assert_limit(
        &few,
        held(load(20, 8, 100, 0), Hold::Sequences),
        Kind::Flag,
        "--max-num-seqs caps the running requests at 8",
    );
    assert_limit(&few, load(20, 8, 100, 0), Kind::MemoryBandwidth, "");

    let mut short = Diagnosis { step_tokens: 64, ..a100() };
    short.options.max_batched_tokens = Some(64);
    assert_limit(&short, load(20, 1, 100, 63), Kind::Flag, "--max-num-batched-tokens caps a step at 64");

    let mut paced = a100();
    paced.options.itl_target = Some(Duration::from_millis(20));
    assert_limit(
        &paced,
        held(load(20, 4, 100, 20), Hold::Pace),
        Kind::Flag,
        "--itl-target 20 keeps steps to 24",
    );
}

#[test]
fn places_that_ran_out_with_the_blocks_are_the_pools_fault() {
    let tiny = Diagnosis { sequences: 4, pool_sequences: 4, pool: 64, ..a100() };
    assert_limit(&tiny, held(load(20, 4, 16, 0), Hold::Sequences), Kind::KvCapacity, "100% full");
}

#[test]
fn a_device_that_waits_for_the_engines_thread_blames_the_host() {
    let (mut stats, mut diagnosis) = (load(20, 1, 500, 0), a100());
    stats.host = Duration::from_millis(4750);
    diagnosis.options.graphs = false;
    assert_limit(
        &diagnosis,
        stats,
        Kind::Host,
        "95% of a step, with 1 running and 0 waiting; drop --enforce-eager",
    );
}

#[test]
fn slow_collectives_are_named_with_their_route() {
    let readings = [(0.0, Stats::default()), (5.0, load(50, 1, 500, 0))];
    let limit = a100().bottleneck(&readings, 0.55);
    assert!(limit.kind == Kind::Communication && limit.message.contains("(NCCL) take 55%"), "{limit}");
    assert_eq!(a100().bottleneck(&readings, 0.1).kind, Kind::MemoryBandwidth);
}

#[test]
fn gaps_between_requests_are_too_little_load_but_the_quiet_before_them_is_not() {
    let (quiet, mut stats) = (Stats::default(), load(20, 1, 500, 0));
    let kind = |readings: &[_]| a100().bottleneck(readings, 0.0).kind;
    assert_eq!([kind(&[]), kind(&[(0.0, quiet)]), kind(&[(0.0, quiet), (5.0, quiet)])], [Kind::Idle; 3]);
    assert_eq!(kind(&[(0.0, quiet), (60.0, quiet), (65.0, stats)]), Kind::MemoryBandwidth);
    stats.running = 0;
    let limit = a100().bottleneck(&[(0.0, quiet), (20.0, stats)], 0.0);
    assert!(limit.kind == Kind::TooLittleLoad && limit.message.contains("75% of the time"), "{limit}");
}

#[test]
fn a_device_of_unknown_rates_has_a_limit_but_no_share() {
    let limit =
        assert_limit(&Diagnosis { floors: None, ..a100() }, load(20, 1, 500, 0), Kind::MemoryBandwidth, "");
    assert!(limit.floor_share.is_none() && !limit.to_string().contains("peak"), "{limit}");
}
