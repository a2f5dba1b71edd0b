//! What a decode step asks of the driver.

use everyarch_backend_api::ops::{Epilogue, HeadNorms, Heads, Norm};
use everyarch_backend_api::sampling::noise;
use everyarch_backend_api::{
    Activation, DType, KvGroup, NO_COLUMN, Precision, Probe, Program, ProgramBuilder, Rank, Rope, Rows,
    Settings, Weights, Work,
};
use everyarch_engine::{Engine, EngineOptions, Request};

use super::{Host, Model, PROMPT, assert_close, invariant, on};
use crate::rig;
use crate::trace::{take_launches, take_lines};

/// The kernels that a third layer adds to a rank's decode step.
fn launches_in_a_layer(host: &Host, settings: Settings, programs: impl Fn(usize) -> Vec<Program>) -> usize {
    let backend = host.open();
    let [two, three] = [2, 3].map(|layers| {
        let mut model = Model::new(&*backend, &programs(layers), settings);
        model.step(0, PROMPT);
        take_launches().unwrap();
        model.step(PROMPT, 1);
        take_launches().unwrap().len()
    });
    (three - two) / host.cards.len()
}

fn assert_eight_launches(host: &Host, settings: Settings) {
    let programs = |layers| {
        let mut config = rig::llama(layers, 64, 64, 32);
        (config["num_attention_heads"], config["head_dim"]) = (host.cards.len().into(), 64.into());
        host.programs(&config)
    };
    assert_eq!(launches_in_a_layer(host, settings, programs), 8);
}

#[test]
fn a_decode_layer_is_eight_launches_with_or_without_batch_invariance() {
    on("a100", &[], |host| {
        [Settings::default(), invariant()]
            .into_iter()
            .for_each(|settings| assert_eight_launches(host, settings))
    });
}

#[test]
fn a_decode_layer_is_eight_launches_on_each_of_two_amd_ranks() {
    on("mi210,mi210", &[], |host| assert_eight_launches(host, Settings::default()));
}

#[test]
fn a_decode_layer_is_eight_launches_when_sums_take_two_rounds() {
    let mut settings = Settings::default();
    settings.custom_all_reduce = false;
    on("l20,l20", &[], |host| assert_eight_launches(host, settings));
}

fn assert_planned_as_launched(host: &Host) {
    let (backend, ranks) = (host.open(), host.cards.len());
    let programs = host.programs(&rig::qwen3_5(ranks));
    let mut model = Model::new(&*backend, &programs, Settings::default());
    let mut plan = backend.launch_plan(&programs[0], &model.limits, Settings::default()).unwrap().unwrap();
    for (position, count) in [(0, PROMPT), (PROMPT, 1), (PROMPT + 1, 3)] {
        take_launches().unwrap();
        model.step(position, count);
        let planned = plan.step(&Work::sequence(position, count, 1, None));
        assert!(
            planned.iter().all(|launches| launches.useful > 0.0 && launches.useful <= 1.0),
            "{planned:?}"
        );
        let launches: usize = planned.iter().map(|launches| launches.count).sum();
        assert_eq!(ranks * launches, take_launches().unwrap().len(), "{planned:?}");
    }
}

#[test]
fn a_launch_plan_counts_the_kernels_that_a_card_is_sent() {
    on("mi210", &[], assert_planned_as_launched);
}

#[test]
fn a_launch_plan_counts_the_kernels_that_each_of_two_ranks_is_sent() {
    on("a100,a100", &[], assert_planned_as_launched);
}

/// Layers like Gemma's: a norm on each side of each block and of each head, GELU, and a factor on the stream.
pub(super) fn sandwiched(rank: Rank, layers: usize) -> Program {
    const WIDTH: usize = 64;
    let p = ProgramBuilder::for_rank(DType::F16, rank);
    let group = p.kv_group(KvGroup::new(layers, 1, 1, Rope::new(vec![0.1; 32])));
    let add = |x, input| {
        let delta = p.all_reduce(p.full_linear(input, p.matrix(WIDTH, WIDTH)));
        p.add_normed(x, delta, Some(Norm { gain: p.gain(WIDTH), epsilon: 1e-6 }))
    };
    let normed = |x| p.rms_norm(x, p.gain(WIDTH), 1e-6);
    let mut x = p.scaled_embed(p.matrix(32, WIDTH), 8.0);
    for layer in 0..layers {
        let norms = HeadNorms { query: p.gain(64), key: Some(p.gain(64)), values: false, epsilon: 1e-6 };
        let qkv = p.linear(normed(x), p.matrix(3 * 64, WIDTH));
        x = add(x, p.attention(p.rope_and_cache_with(qkv, Heads::Qkv, Some(norms), group.layer(layer))));
        let gelu = Epilogue::gated(Activation::GeluTanh);
        x = add(x, p.linear_with(normed(x), p.matrix(2 * WIDTH, WIDTH), gelu, Precision::Wide));
        x = p.scale_residual(x, p.gain(1));
    }
    let capped = Epilogue { activation: Activation::SoftCap(30.0), ..Epilogue::NONE };
    p.sample(p.linear_with(normed(p.gather_residual(x)), p.matrix(32, WIDTH), capped, Precision::Full));
    p.finish().unwrap()
}

#[test]
fn sandwich_norms_add_no_launch_and_change_no_bit_when_fused_with_sums() {
    on("a100,a100", &[], |host| {
        let programs =
            |layers| Vec::from_iter((0..2).map(|index| sandwiched(Rank { index, count: 2 }, layers)));
        assert_eq!(launches_in_a_layer(host, Settings::default(), programs), 8);
        let mut model = Model::new(&*host.open(), &programs(2), invariant());
        assert_eq!(model.logits(PROMPT), model.logits(1));
    });
}

/// Layers in which, as under act-order, three products take their input's columns in another order.
pub(super) fn regrouped(rank: Rank, layers: usize) -> Program {
    const WIDTH: usize = 128;
    let order = |zeros| {
        Vec::from_iter(
            (0..WIDTH as u32).map(|column| column * 5 % WIDTH as u32).chain(vec![NO_COLUMN; zeros]),
        )
    };
    let p = ProgramBuilder::for_rank(DType::F16, rank);
    let group = p.kv_group(KvGroup::new(layers, 2, 1, Rope::new(vec![0.1; 32])));
    let mut x = p.embed(p.matrix(32, WIDTH));
    for layer in 0..layers {
        let normed = |x| p.gather_columns(p.rms_norm(x, p.gain(WIDTH), 1e-5), order(0));
        let heads =
            p.attention(p.rope_and_cache(p.linear(normed(x), p.matrix(256, WIDTH)), group.layer(layer)));
        // With no zeros the result shares the queries' buffer. With them it shares the dead values of the gate.
        let zeros = layer % 2 * 32;
        x = p.add(
            x,
            p.all_reduce(
                p.full_linear(p.gather_columns(heads, order(zeros)), p.matrix(WIDTH, WIDTH + zeros)),
            ),
        );
        let gated = p.linear(normed(x), p.matrix(WIDTH + 32, WIDTH));
        x = p.add(x, p.all_reduce(p.full_linear(gated, p.matrix(WIDTH, WIDTH + 32))));
    }
    p.sample(p.full_linear(p.rms_norm(p.gather_residual(x), p.gain(WIDTH), 1e-5), p.matrix(32, WIDTH)));
    p.finish().unwrap()
}

#[test]
fn act_order_adds_no_launch_and_fusion_changes_no_bit() {
    on("2080ti,2080ti", &[], |host| {
        let programs =
            |layers| Vec::from_iter((0..2).map(|index| regrouped(Rank { index, count: 2 }, layers)));
        assert_eq!(launches_in_a_layer(host, Settings::default(), programs), 8);

        // A prompt's step fuses neither sums nor attention, and single tokens fuse everything.
        let mut model = Model::new(&*host.open(), &programs(2), invariant());
        assert_eq!(model.logits(PROMPT), model.logits(1));
    });
}

#[test]
fn a_context_that_is_merged_in_two_levels_agrees_with_one_that_is_not() {
    const CONTEXT: usize = 600;
    on("2080ti", &[], |host| {
        let p = ProgramBuilder::new(DType::F16);
        let group = p.kv_group(KvGroup::new(1, 8, 1, Rope::new(vec![0.1; 32])));
        let qkv = p.input(Rows::Tokens, 10 * 64, Precision::Model);
        let out = p.attention(p.rope_and_cache(qkv, group.layer(0)));
        let (program, limits) =
            (p.finish().unwrap(), rig::limits(CONTEXT - 1, CONTEXT, CONTEXT.div_ceil(16)));
        let values =
            Vec::from_iter((0..CONTEXT as u32 * 640).map(|at| noise([0, 0], at) as i32 as f32 / 6e8));

        // Eight queries of 19 parts, against two segments. The second decode finds the counters at rest.
        let backend = host.open();
        let [levels, segments] = [Settings::default(), invariant()].map(|settings| {
            let mut runner = backend.prepare(&program, Weights::Random, &limits, settings).unwrap();
            for (position, count) in [(0, CONTEXT - 2), (CONTEXT - 2, 1), (CONTEXT - 1, 1)] {
                Probe(&mut runner).write(qkv, &values[640 * position..][..640 * count]).unwrap();
                rig::step(&mut runner, &limits, position, count).unwrap();
            }
            Probe(&mut runner).read(out, 1).unwrap()
        });
        assert_close(&levels, &segments);
    });
}

#[test]
fn a_decode_step_through_the_engine_is_two_graphs_and_one_small_copy_each_way() {
    on("a100", &[], |host| {
        let checkpoint = rig::dummy(&rig::llama(2, 128, 64, 32)).unwrap();
        let mut options = EngineOptions::default();
        (options.max_num_seqs, options.max_batched_tokens) = (Some(2), Some(16));
        let engine = Engine::start(host.open(), &checkpoint, &options).unwrap();
        take_lines("call").unwrap();
        let mut request = Request::new(vec![1, 2, 3]);
        (request.max_tokens, request.ignore_eos, request.frequency_penalty) = (Some(5), true, 0.5);
        assert_eq!(engine.submit(request).unwrap().map(Result::unwrap).count(), 5);

        let calls = take_lines("call").unwrap();
        let decodes = &calls[1 + calls.iter().position(|call| call["call"] == "download").unwrap()..];
        let names: Vec<_> = decodes.iter().map(|call| call["call"].as_str().unwrap()).collect();
        assert_eq!(names, ["upload", "graph", "graph", "download"].repeat(4));
        assert!(decodes.iter().all(|call| call["bytes"].as_u64().unwrap() < 4096), "{decodes:?}");
    });
}
