//! Experts: their launches, what a batch reads, their tuning, and a stack that passes 32 bits.

use std::ops::Range;

use everyarch_backend_api::ops::{Mixture, Mlps, Routing};
use everyarch_backend_api::{
    Activation, BlockId, BlockTables, DType, Encoding, Form, Limits, Masks, Precision, Probe, Program,
    ProgramBuilder, Result, Rows, Runner, Settings, Shard, SlotId, Step, StepResult, WeightId, WeightReader,
    Weights,
};
use everyarch_engine::{EngineOptions, Quantization};
use serde_json::{Value, json};

use super::graphs::assert_drafts_replay_in;
use super::{Host, Model, PROMPT, assert_close, invariant, on};
use crate::moe::Moe;
use crate::rig::{self, FAULT};
use crate::trace::{Launch, Reads, take_launches};

/// The launches of a step in which each of `sequences` brings its first token, which replays a graph.
fn decode(runner: &mut Runner, limits: &Limits, sequences: usize) -> Vec<Launch> {
    let (mut step, mut blocks) = (Step::default(), (0..limits.blocks as u32).map(BlockId));
    for slot in 0..sequences as u32 {
        let tables = BlockTables::new(runner.program().caches(), 1, 1, &mut blocks);
        step.push_sequence(SlotId(slot), 0, &[slot], tables.iter());
    }
    take_launches().unwrap();
    runner.forward(&step).unwrap();
    runner.sample(&Masks::default()).unwrap();
    runner.wait(&mut StepResult::default()).unwrap();
    take_launches().unwrap()
}

/// A small model of a family. Those with two kinds of layer alternate.
pub(super) fn config(family: &str, layers: usize, ranks: usize) -> Value {
    let mut config = json!({
        "architectures": [format!("{family}ForCausalLM")], "num_hidden_layers": layers, "hidden_size": 64,
        "intermediate_size": 32 * ranks, "num_attention_heads": ranks, "num_key_value_heads": ranks, "head_dim": 64,
        "vocab_size": 32,
    });
    let own = match family {
        "Qwen3_5Moe" => json!({
            "num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32 * ranks,
            "shared_expert_intermediate_size": 32 * ranks, "full_attention_interval": 2,
            "linear_num_key_heads": ranks, "linear_num_value_heads": ranks,
        }),
        "Gemma4" => json!({
            "enable_moe_block": true, "num_experts": 8, "top_k_experts": 2, "moe_intermediate_size": 32 * ranks,
            "layer_types": (["sliding_attention", "full_attention"].repeat(layers / 2)), "global_head_dim": 64,
            "hidden_size_per_layer_input": 0, "sliding_window": 16,
        }),
        "Qwen3Moe" => {
            json!({ "num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32 * ranks })
        }
        _ => json!({ "num_local_experts": 8, "num_experts_per_tok": 2 }),
    };
    config.as_object_mut().unwrap().extend(own.as_object().unwrap().clone());
    config
}

/// Every family with experts, and the launches in two of its layers.
const LAUNCHES: [(&str, usize); 6] = [
    ("Gemma4", 22),
    ("Qwen3_5Moe", 18),
    ("Qwen3Moe", 18),
    ("GptOss", 18),
    ("Mixtral", 18),
    ("GraniteMoe", 18),
];

/// The launches that two more layers add to a rank's decode step, for one sequence and for ten.
fn launches_in_two_layers(host: &Host, family: &str, options: &EngineOptions) -> [usize; 2] {
    let (backend, ranks) = (host.open(), host.cards.len());
    let [two, four] = [2, 4].map(|layers| {
        let programs =
            rig::dummy(&config(family, layers, ranks)).unwrap().programs(DType::F16, ranks, options).unwrap();
        let shards =
            Vec::from_iter(programs.iter().map(|program| Shard { program, weights: Weights::Random }));
        let blocks = 10 * BlockTables::blocks(programs[0].caches(), 1, 1);
        let limits = Limits { tokens: 10, sequences: 10, outputs: 1, context: 1, blocks };
        let mut runner = backend.prepare_shards(&shards, &limits, Settings::default()).unwrap();
        [1, 10].map(|sequences| decode(&mut runner, &limits, sequences).len())
    });
    [0, 1].map(|batch| (four[batch] - two[batch]) / ranks)
}

#[test]
fn a_decode_layer_with_experts_takes_at_most_eleven_launches() {
    on("a100", &[], |host| {
        for (family, launches) in LAUNCHES {
            assert_eq!(
                launches_in_two_layers(host, family, &EngineOptions::default()),
                [launches; 2],
                "{family}"
            );
        }
    });
}

#[test]
#[ignore = "slow"]
fn two_ranks_of_quantised_experts_also_take_at_most_eleven_launches() {
    on("2080ti,2080ti", &[], |host| {
        let mut options = EngineOptions::default();
        options.quantization = Some(Quantization::Int4);
        for (family, launches) in LAUNCHES {
            // A recurrent layer's gates are not rounded, and so have a matmul of their own.
            let launches = launches + usize::from(family == "Qwen3_5Moe");
            assert_eq!(launches_in_two_layers(host, family, &options), [launches; 2], "{family}");
        }
    });
}

#[test]
fn two_sums_in_the_launch_of_their_norm_have_the_bits_of_three_launches() {
    // Only a graph fuses a step in which a sequence has several rows.
    on("2080ti,2080ti", &[], |host| assert_drafts_replay_in(host, &config("Gemma4", 2, 2)));
}

#[test]
fn a_padded_batch_reads_each_chosen_expert_once_and_no_other() {
    const MOE: Moe =
        Moe { chosen: 2, count: 40, width: 32, hidden: 64, routed: Encoding::Dense, shared: Encoding::Dense };
    on("2080ti", &[], |host| {
        let (program, op) = MOE.program(DType::F16).unwrap();
        let limits = Limits { tokens: 16, sequences: 16, outputs: 1, context: 1, blocks: 1 };
        let mut runner =
            host.open().prepare(&program, Weights::Random, &limits, Settings::default()).unwrap();
        // Each row shares an expert with the next, and those of the padding would choose others.
        Probe(&mut runner).write(op.input, &[1.0; 16 * MOE.hidden]).unwrap();
        Probe(&mut runner)
            .write(op.scores, &Vec::from_iter((0..16).flat_map(|row| MOE.scores(row))))
            .unwrap();
        for rows in [5, 11] {
            let launches = decode(&mut runner, &limits, rows);
            let is_stack = |bytes: usize| move |reads: &Reads| reads.fetched == ((rows + 1) * bytes) as f64;
            let [.., gate_up, down] = &launches[..] else { panic!("{launches:?}") };
            assert!(gate_up.reads.iter().any(is_stack(4 * MOE.width * MOE.hidden)), "{gate_up:?}");
            assert!(down.reads.iter().any(is_stack(2 * MOE.width * MOE.hidden)), "{down:?}");
        }
        assert_eq!(runner.graph_replays(), Some(2));
    });
}

/// A model whose experts, and nothing else, are large enough to be tuned. Only its first layer's meet every token.
fn tunable(host: &Host) -> Vec<Program> {
    let mut config = config("Mixtral", 2, 1);
    config["intermediate_size"] = 256.into();
    host.programs(&config)
}

#[test]
fn the_fastest_kernel_for_experts_is_cached_and_serves_later_starts() {
    on("a100", &[(FAULT, "slow:experts_tile_small")], |host| {
        let start = || Model::new(&*host.open(), &tunable(host), Settings::default());
        let mut untuned = start();
        let wanted = untuned.logits(PROMPT);
        assert!(untuned.has_run("experts_tile_small"));

        rig::set("EVERYARCH_TUNE_SECONDS", "600");
        start();
        assert!(host.winners()["experts float16 70 rows 2 of 8 256x64 16+16-bit"].starts_with("stream/"));
        rig::set("EVERYARCH_TUNE_SECONDS", "0");
        let mut tuned = start();
        assert_close(&tuned.logits(PROMPT), &wanted);
        assert!(!tuned.has_run("experts_tile_small"));
    });
}

#[test]
#[ignore = "slow"]
fn the_self_test_finds_a_fault_in_any_kernel_for_experts() {
    for fault in [
        "matrix:experts_stream",
        "matrix:experts_tile_small",
        "matrix:experts_tile_large",
        "matrix:experts_router",
    ] {
        on("t4", &[(FAULT, fault)], |host| {
            let mut model =
                Model::new(&*host.open(), &host.programs(&config("Mixtral", 2, 1)), Settings::default());
            model.step(0, 20);
            assert!(host.take_log().contains("SELF-TEST FAILED: the tuned Experts kernel"));
            assert!(
                model.runner.form() == Form::Plain
                    && model.has_run("experts_plain")
                    && !model.has_run("router")
            );
        });
    }
}

#[test]
fn a_model_with_experts_gives_the_same_bits_in_any_steps_when_batch_invariant() {
    on("2080ti", &[], |host| {
        let mut model = Model::new(&*host.open(), &host.programs(&config("GptOss", 2, 1)), invariant());
        assert_eq!(model.logits(PROMPT), model.logits(9));
    });
}

/// Stacks in which only the last expert is not zero: each of its units is its input's first element.
struct LastExpert<'a>(&'a Program);

impl WeightReader for LastExpert<'_> {
    fn read(&self, id: WeightId, rows: Range<usize>, dtype: DType, out: &mut [u8]) -> Result<()> {
        out.fill(0);
        let (stack, row_bytes) = (self.0.weight(id), out.len() / rows.len());
        for (row, out) in rows.zip(out.chunks_mut(row_bytes)) {
            dtype.encode(
                &[f32::from(row >= stack.rows - stack.rows / stack.matrices)],
                &mut out[..dtype.size()],
            );
        }
        Ok(())
    }
}

#[test]
#[ignore = "takes over 6 GB of memory"]
fn the_last_expert_of_a_stack_larger_than_that_of_gpt_oss_120b_is_found() {
    // Its gates and ups start past 2^31 elements and 2^32 bytes.
    const SIZES: [usize; 2] = [136, 2880];
    on("a100", &[], |host| {
        let (p, [count, width]) = (ProgramBuilder::new(DType::F16), SIZES);
        let stack = |rows| p.stacked(count, rows, width, Encoding::Dense);
        let mixture = Mixture {
            routed: Mlps { gate_up: stack(2 * width), down: stack(width), biases: None },
            routing: Routing { chosen: 1, renormalised: true, factors: None },
            shared: None,
            activation: Activation::Identity,
            limit: None,
            scale: 1.0,
        };
        let (input, scores) =
            (p.input(Rows::Tokens, width, Precision::Model), p.input(Rows::Tokens, count, Precision::Full));
        let out = p.experts(input, scores, mixture);
        let (program, limits) = (p.finish().unwrap(), rig::limits(1, 1, 1));
        for settings in [Settings::default(), invariant()] {
            let weights = Weights::Stored(&LastExpert(&program));
            let mut runner = host.open().prepare(&program, weights, &limits, settings).unwrap();
            Probe(&mut runner).write(input, &vec![3.0; width]).unwrap();
            Probe(&mut runner)
                .write(scores, &Vec::from_iter((0..count).map(|expert| expert as f32)))
                .unwrap();
            rig::step(&mut runner, &limits, 0, 1).unwrap();
            assert_eq!(Probe(&mut runner).read(out, 1).unwrap(), vec![9.0; width]);
        }
    });
}
