//! The runner's checks, which stand between the engine and every backend.

use super::device::Device;
use crate::sampling::Sampling;
use crate::{
    Backend, BlockId, Cache, CacheKind, Choice, DType, ErrorKind, KvGroup, Limits, Masks, ProgramBuilder,
    Result, Rope, Runner, Settings, SlotId, Step, StepResult, Weights,
};

const WINDOW: Cache = Cache { kind: CacheKind::Window(20), parts: 1 };
const TABLE: [BlockId; 4] = [BlockId(99), BlockId(0), BlockId(1), BlockId(2)];

fn runner() -> Runner {
    let p = ProgramBuilder::new(DType::F32);
    let cache = p.kv_group(KvGroup { window: Some(20), ..KvGroup::new(1, 1, 1, Rope::new(vec![1.0])) });
    let (table, norm) = (p.matrix(9, 8), |x| p.rms_norm(x, p.gain(8), 1e-5));
    let x = p.embed(table);
    _ = p.attention(p.rope_and_cache(p.linear(norm(x), p.matrix(6, 8)), cache.layer(0)));
    p.sample(p.full_linear(p.expose_hidden(norm(p.gather_residual(x))), table));
    let limits = Limits { tokens: 8, sequences: 3, outputs: 8, context: 64, blocks: 3 };
    let device = Device::new(&[DType::F32], None);
    device.prepare(&p.finish().unwrap(), Weights::Random, &limits, Settings::default()).unwrap()
}

/// Three sequences: one with no output, one with two scores and a draw, and one with a draw.
fn step() -> Step {
    let mut step = Step::default();
    let draw = Choice::Draw(Sampling::GREEDY);
    for (slot, choices) in
        [&[][..], &[Choice::Score(1), Choice::Score(2), draw], &[draw]].into_iter().enumerate()
    {
        let rows = step.push_sequence(
            SlotId(slot as u32),
            40,
            &vec![1; choices.len().max(1)],
            [(WINDOW, &TABLE[..])],
        );
        rows.zip(choices).for_each(|(row, &choice)| step.push_output(row, choice, None, &[]));
    }
    step
}

fn redraw(slot: u32) -> Step {
    let mut step = Step::default();
    step.push_redraw(SlotId(slot), 41, Sampling::GREEDY, None, &[]);
    step
}

fn run(runner: &mut Runner, step: &Step, held: &[usize]) -> StepResult {
    let mut result = StepResult::default();
    runner.forward(step).unwrap();
    runner.sample(&Masks { held: held.to_vec(), ..Masks::default() }).unwrap();
    runner.wait(&mut result).unwrap();
    result
}

#[track_caller]
fn assert_refused(outcome: Result<()>, words: &str) {
    let error = outcome.unwrap_err();
    assert!(error.kind == ErrorKind::Invalid && error.message.contains(words), "{error}");
}

#[test]
fn each_sequence_gets_its_own_answers_and_a_held_draw_comes_with_its_redraw() {
    let runner = &mut runner();
    let whole = run(runner, &step(), &[]);
    assert_eq!(whole.answers, [0..0, 0..3, 3..4]);
    assert_refused(runner.forward(&redraw(2)), "no logits are kept");

    assert_eq!(run(runner, &step(), &[2, 3]).answers, [0..0, 0..2, 3..3]);
    assert_eq!(run(runner, &redraw(2), &[]).of_sequence(0), whole.of_sequence(2));
    run(runner, &step(), &[]);
    assert_refused(runner.forward(&redraw(1)), "no logits are kept");
}

#[test]
fn calls_out_of_turn_are_refused_and_harm_nothing() {
    let (runner, none, result) = (&mut runner(), &Masks::default(), &mut StepResult::default());
    assert_refused(runner.sample(none), "no step is waiting");
    assert_refused(runner.wait(result), "no step is ready");
    runner.forward(&step()).unwrap();
    assert_refused(runner.forward(&step()), "not given to `sample`");
    assert_refused(runner.sample(&Masks { held: vec![0], ..Masks::default() }), "do not match");
    runner.sample(none).unwrap();
    assert_refused(runner.profile(&step(), result).map(drop), "in flight");
    runner.forward(&Step { hidden: true, ..step() }).unwrap();
    runner.sample(none).unwrap();
    assert_refused(runner.forward(&step()), "too many steps");
    runner.wait(result).unwrap();
    assert_refused(runner.forward(&step()), "hidden rows wait");
    runner.wait(result).unwrap();
    assert_eq!(result.hidden.len(), 4 * 8);
}

#[test]
fn a_table_must_hold_exactly_the_window() {
    let runner = &mut runner();
    for (position, cache, table, words) in [
        (34, WINDOW, &TABLE[..], "a block is out of range"),
        (40, WINDOW, &TABLE[..2], "wrong length"),
        (40, Cache::FULL, &TABLE[1..], "wrong length"),
    ] {
        let mut step = Step::default();
        step.push_sequence(SlotId(0), position, &[1], [(cache, table)]);
        assert_refused(runner.forward(&step), words);
    }
}
