//! Results that are the same at every level.

use everyarch_backend_api::conformance::{Scale, failures};
use everyarch_backend_api::{DType, Masks, StepResult};
use everyarch_backend_cpu::{Level, Options, open_with};

use crate::{LIMITS, VOCABULARY, model, prepare, run, step};

#[test]
fn ranks_conform_with_threads_to_share_and_with_too_few() {
    for (ranks, threads) in [(2, 4), (3, 2), (8, 1)] {
        let backend = open_with(Options::default().threads(threads).ranks(ranks)).unwrap();
        assert_eq!(backend.ranks(), ranks);
        assert_eq!(failures(&*backend, Scale::Full, None), [""; 0], "{ranks} ranks");
    }
}

/// One level only: each takes minutes, and all cut up their work with the same code.
#[test]
#[ignore = "slow: run by ci/full"]
fn the_default_level_conforms_on_the_shapes_of_real_models() {
    let backend = open_with(Options::default()).unwrap();
    assert_eq!(failures(&*backend, Scale::Card, None), [""; 0]);
}

#[test]
fn a_mask_given_after_the_last_steps_wait_leaves_one_token_and_its_own_logprob() {
    let (mut runner, mut results) = (
        prepare(
            &*open_with(Options::default().level(Level::Portable).threads(1)).unwrap(),
            DType::F16,
            &LIMITS,
        ),
        StepResult::default(),
    );
    let step = |positions| step(&model(DType::F16), positions);
    run(&mut runner, &step(0..5), &mut results);
    let free = results.samples[0];
    for (token, logprob) in free.alternatives().iter().copied() {
        let mut masks = Masks { outputs: vec![0], words: vec![0; VOCABULARY.div_ceil(32)], held: vec![] };
        masks.words[token as usize / 32] = 1 << (token % 32);
        runner.forward(&step(0..4)).unwrap();
        runner.sample(&Masks::default()).unwrap();
        runner.forward(&step(4..5)).unwrap();
        runner.wait(&mut results).unwrap();
        runner.sample(&masks).unwrap();
        runner.wait(&mut results).unwrap();
        assert_eq!((results.samples[0].token, results.samples[0].logprob), (Some(token), logprob));
    }
    for _ in 0..2 {
        run(&mut runner, &step(4..5), &mut results);
        assert_eq!(results.samples[0], free, "a mask outlived its step");
    }
}
