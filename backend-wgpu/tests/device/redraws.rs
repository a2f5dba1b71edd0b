//! Held logits share their memory with the sampler's scratch.

use everyarch_backend_api::sampling::Sampling;
use everyarch_backend_api::{
    Choice, DType, Limits, Masks, Precision, Probe, ProgramBuilder, Rows, Settings, SlotId, Step, StepResult,
    Weights,
};

use crate::open;

#[test]
fn held_logits_outlast_a_masked_draw_from_them() {
    let p = ProgramBuilder::new(DType::BF16);
    let logits = p.input(Rows::Outputs, 3, Precision::Full);
    p.sample(logits);
    let limits = Limits { tokens: 1, sequences: 1, outputs: 1, context: 1, blocks: 1 };
    let mut runner =
        open(|_| {}).prepare(&p.finish().unwrap(), Weights::Random, &limits, Settings::default()).unwrap();
    Probe(&mut runner).write(logits, &[1.0, 2.0, 3.0]).unwrap();
    let mut draw = |step: &Step, masks: Masks| {
        let mut result = StepResult::default();
        runner
            .forward(step)
            .and_then(|()| runner.sample(&masks))
            .and_then(|()| runner.wait(&mut result))
            .unwrap();
        result.samples[0].token
    };

    let (mut first, mut redraw) = (Step::default(), Step::default());
    first.push_sequence(SlotId(0), 0, &[0], []);
    first.push_output(0, Choice::Draw(Sampling::GREEDY), None, &[]);
    redraw.push_redraw(SlotId(0), 1, Sampling::GREEDY, None, &[]);
    assert_eq!(draw(&first, Masks { held: vec![0], ..Masks::default() }), None);
    assert_eq!(draw(&redraw, Masks { outputs: vec![0], words: vec![0b011], held: vec![] }), Some(1));
    assert_eq!(draw(&redraw, Masks::default()), Some(2));
}
