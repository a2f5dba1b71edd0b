//! A sharded prompt's all-reduces run on a second stream, beside the matmuls of its other rows.

use everyarch_backend_api::ops::Norm;
use everyarch_backend_api::{
    Activation, Backend, DType, KvGroup, Program, ProgramBuilder, Rank, Rope, Settings,
};
use serde_json::Value;

use super::experts::config;
use super::launches::{regrouped, sandwiched};
use super::{Host, Model, PROMPT, assert_close, invariant, on, shards};
use crate::rig::{self, FAULT};
use crate::trace::take_lines;

const COPIES: &str = "no-peer,no-pinned";

/// The logits after a prompt in one step, and what the first card was asked to do for them.
fn serve(
    backend: &dyn Backend,
    programs: &[Program],
    settings: Settings,
    rows: &str,
) -> (Vec<f32>, Vec<Value>) {
    rig::set("EVERYARCH_OVERLAP_ROWS", rows);
    let mut model = Model::new(backend, programs, settings);
    take_lines("call").unwrap();
    let logits = model.logits(PROMPT);
    (logits, take_lines("call").unwrap().into_iter().filter(|call| call["card"] == 0).collect())
}

fn is_wait(call: &Value) -> bool {
    call["call"] == "wait"
}

/// Gives the calls of the step that was cut.
fn assert_cutting_changes_nothing(
    backend: &dyn Backend,
    programs: &[Program],
    settings: Settings,
) -> Vec<Value> {
    let [(serial, serial_calls), (cut, calls)] =
        ["off", "16"].map(|rows| serve(backend, programs, settings, rows));
    assert!(!serial_calls.iter().any(is_wait) && calls.iter().any(is_wait));
    assert_close(&cut, &serial);
    assert!(!settings.batch_invariant || cut == serial, "{cut:?}\n{serial:?}");
    calls
}

/// Checks the waits of a Llama of two layers, whose last one sums only its outputs. `sum` is the name of the call
/// or kernel that starts a sum.
fn assert_only_the_needed_waits(calls: &[Value], parts: usize, sum: &str) {
    let main = &calls[0]["place"][0];
    let is = |call: &Value, name: &str| {
        call["call"] == name || call["of"].as_str().is_some_and(|of| of.starts_with(name))
    };
    let count_before = |place: &Value, name| {
        let is_before =
            |call: &&Value| call["place"][0] == place[0] && call["place"][1].as_u64() < place[1].as_u64();
        calls.iter().filter(is_before).filter(|call| is(call, name)).count()
    };
    // For each wait of a stream, the matmuls and the sums that are on either side of it.
    let waits = |in_main: bool| {
        let waits = calls.iter().filter(|call| is_wait(call) && (call["place"][0] == *main) == in_main);
        Vec::from_iter(waits.map(|wait| {
            let [matmuls, sums] = if in_main { ["place", "of"] } else { ["of", "place"] };
            (count_before(&wait[matmuls], "linear_"), count_before(&wait[sums], sum))
        }))
    };
    // The matmuls are QKV, then each part's output projection, then each part's two of the MLP, then each part's QKV.
    let projections = (0..parts).map(|part| 1 + part + 1);
    let downs = (0..parts).map(|part| 1 + parts + 2 * (part + 1));
    assert_eq!(
        waits(false),
        Vec::from_iter(projections.chain(downs).zip(0..)),
        "a sum waits for its own terms"
    );
    let mlps = (0..parts).map(|part| 1 + parts + 2 * part);
    let next_layer = (0..parts).map(|part| 1 + 3 * parts + part);
    assert_eq!(waits(true), Vec::from_iter(mlps.chain(next_layer).zip(1..)), "a norm waits for its own sum");

    // A route may block the host, so the matmuls that can run beside a sum are queued before it.
    let mut queued = 0;
    let starts = calls.iter().filter_map(|call| {
        queued += usize::from(is(call, "linear_"));
        (call["place"][0] != *main && is(call, sum)).then_some(queued)
    });
    assert!(starts.eq(waits(true).into_iter().map(|(matmuls, _)| matmuls)));
}

fn llama(host: &Host) -> Vec<Program> {
    let mut config = rig::llama(2, 64, 32 * host.cards.len(), 32);
    (config["num_attention_heads"], config["head_dim"]) = (host.cards.len().into(), 64.into());
    host.programs(&config)
}

fn assert_overlaps(host: &Host, settings: Settings, sum: &str) {
    let calls = assert_cutting_changes_nothing(&*host.open(), &llama(host), settings);
    assert_only_the_needed_waits(&calls, host.cards.len(), sum);
}

#[test]
fn peer_memory_overlaps_four_parts_with_the_same_bits() {
    on("l20,l20,l20,l20", &[], |host| assert_overlaps(host, invariant(), "all_reduce_push_narrow"));
}

#[test]
fn pinned_host_memory_overlaps_sums_of_two_rounds_with_the_same_bits() {
    let mut settings = invariant();
    settings.custom_all_reduce = false;
    on("mi210,mi210,mi210", &[], |host| assert_overlaps(host, settings, "all_reduce_scatter_narrow"));
}

#[test]
fn copies_overlap_with_the_same_bits() {
    on("2080ti,2080ti", &[(FAULT, COPIES)], |host| assert_overlaps(host, invariant(), "download"));
}

#[test]
fn nccl_overlaps() {
    on("a100,a100", &[("EVERYARCH_EMULATOR_NCCL", "1"), (FAULT, "no-peer")], |host| {
        assert_overlaps(host, Settings::default(), "nccl");
    });
}

#[test]
fn cublas_multiplies_a_part_while_rounding_its_terms() {
    on("a100,a100", &[("EVERYARCH_EMULATOR_CUBLAS", "1")], |host| {
        let (ours, _) = serve(&*host.open(), &llama(host), Settings::default(), "off");
        rig::set("EVERYARCH_LINEAR", "blas");
        let (cut, calls) = serve(&*host.open(), &llama(host), Settings::default(), "35");
        assert!(calls.iter().any(is_wait) && calls.iter().any(|call| call["of"] == "linear_finish_f16"));
        assert_close(&cut, &ours);
    });
}

#[test]
fn the_results_are_wrong_without_the_waits() {
    on("2080ti,2080ti", &[(FAULT, &format!("{COPIES},lost-waits"))], |host| {
        let backend = host.open();
        let [serial, cut] = ["off", "16"].map(|rows| serve(&*backend, &llama(host), invariant(), rows).0);
        assert!(serial.iter().all(|logit| logit.is_finite()));
        assert_ne!(cut, serial);
    });
}

/// Layers with the ops that other models do not have between two sums, and rows with padding.
fn gated_by_columns(rank: Rank, layers: usize) -> Program {
    const WIDTH: usize = 72;
    let p = ProgramBuilder::for_rank(DType::F16, rank);
    let group = p.kv_group(KvGroup::new(layers, 1, 1, Rope::new(vec![0.1; 32])));
    let normed = |x| p.rms_norm(x, p.gain(WIDTH), 1e-6);
    let mut x = p.embed(p.matrix(32, WIDTH));
    for layer in 0..layers {
        let heads =
            p.attention(p.rope_and_cache(p.linear(normed(x), p.matrix(3 * 64, WIDTH)), group.layer(layer)));
        x = p.add(x, p.all_reduce(p.full_linear(heads, p.matrix(WIDTH, 64))));
        let input = normed(x);
        let norm = Norm { gain: p.gain(32), epsilon: 1e-6 };
        let factors = p.group_rms_norm(p.linear(input, p.matrix(160, WIDTH)), 96, 2, norm);
        let gated = p.multiply(p.linear(input, p.matrix(64, WIDTH)), factors, 96, Activation::Silu);
        x = p.add(x, p.all_reduce(p.full_linear(gated, p.matrix(WIDTH, 64))));
    }
    p.sample(p.full_linear(normed(p.gather_residual(x)), p.matrix(32, WIDTH)));
    p.finish().unwrap()
}

#[test]
fn every_op_that_is_cut_gives_the_same_bits() {
    on("mi210,mi210", &[], |host| {
        let backend = host.open();
        for model in [sandwiched, regrouped, gated_by_columns] {
            let programs = [0, 1].map(|index| model(Rank { index, count: 2 }, 2));
            assert_cutting_changes_nothing(&*backend, &programs, invariant());
        }
    });
}

#[test]
fn experts_and_recurrent_layers_run_whole_between_the_parts_with_the_same_bits() {
    on("mi210,mi210", &[], |host| {
        let backend = host.open();
        for family in ["Qwen3_5Moe", "Gemma4"] {
            assert_cutting_changes_nothing(&*backend, &host.programs(&config(family, 2, 2)), invariant());
        }
    });
}

#[test]
fn a_prompt_is_cut_from_512_rows_on_unless_its_ranks_share_a_card() {
    on("mi210,mi210", &[], |host| {
        let waits = |backend: &dyn Backend, rows| {
            let mut model =
                Model::within(backend, &llama(host), rig::limits(512, 512, 64), Settings::default());
            take_lines("call").unwrap();
            model.step(0, rows);
            take_lines("call").unwrap().into_iter().filter(is_wait).count()
        };
        // Each rank has two sums of two parts, with a wait before and after.
        let backend = host.open();
        assert_eq!([511, 512].map(|rows| waits(&*backend, rows)), [0, 2 * 2 * 2 * 2]);
        assert_eq!(waits(&*everyarch_backend_rocm::open_ranks(&[0, 0]).unwrap(), 512), 0);
    });
}

#[test]
fn a_count_of_rows_that_is_not_positive_is_refused() {
    on("mi210,mi210", &[("EVERYARCH_OVERLAP_ROWS", "0")], |host| {
        let programs = llama(host);
        let error = host.open().prepare_shards(&shards(&programs), &rig::limits(4, 16, 2), invariant());
        let error = error.err().unwrap().to_string();
        assert!(error.contains("EVERYARCH_OVERLAP_ROWS is \"0\"") && error.contains("or off"), "{error}");
    });
}
