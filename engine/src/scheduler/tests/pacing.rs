//! How prompts share steps with streams and with each other, priced by [`cost`].

use super::{Rig, cost, limits, request};
use crate::{EngineOptions, Hold, Simulation, Work};

/// A rig with `streams` that have each had a token.
fn streaming(target: Option<u64>, streams: usize) -> Rig {
    let mut rig = Rig::paced(limits(2048, 256, 4096), target);
    (0..streams).for_each(|_| rig.add(request(1, 200)));
    rig.step();
    rig
}

/// The price of each step until request `index` has a token.
fn steps_until_heard(rig: &mut Rig, index: usize) -> Vec<f64> {
    std::iter::from_fn(|| rig.heard[index].is_empty().then(|| cost(&rig.step()))).collect()
}

#[test]
fn beside_a_stream_each_step_fills_the_target_however_long_the_context() {
    for (target, seconds) in [(Some(200), 0.2), (None, 0.1)] {
        let mut rig = streaming(target, 1);
        rig.add(request(3000, 1));
        let steps = steps_until_heard(&mut rig, 1);
        assert!(steps.iter().all(|&step| step <= seconds), "{steps:?}");
        assert!(steps[..steps.len() - 1].iter().all(|&step| step > 0.85 * seconds), "{steps:?}");
        assert_eq!(rig.heard[0].len(), 1 + steps.len());
    }
}

#[test]
fn the_default_target_follows_a_slow_decode_step() {
    let mut rig = streaming(None, 200);
    let decodes = cost(&rig.step());
    rig.add(request(1000, 1));
    let ratio = cost(&rig.step()) / decodes;
    assert!(decodes > 0.2 && (1.7..=2.0).contains(&ratio), "{ratio}");
}

#[test]
fn prompts_advance_under_a_target_that_nothing_can_meet() {
    let mut rig = streaming(Some(1), 1);
    rig.add(request(50, 1));
    assert!(steps_until_heard(&mut rig, 1).len() <= 50);
}

#[test]
fn with_no_stream_prompts_go_at_full_speed() {
    let mut rig = Rig::paced(limits(2048, 4, 512), Some(1));
    rig.add(request(3000, 1));
    assert_eq!(steps_until_heard(&mut rig, 0).len(), 3000usize.div_ceil(512));

    let mut scheduler = Simulation::new(limits(2048, 4, 512), &EngineOptions::default());
    scheduler.add(3000, 1).unwrap();
    let fast_card = |work: &Work| cost(work) / 10.0;
    assert_eq!(scheduler.plan(&fast_card).unwrap().tokens, 2048);
}

#[test]
fn twins_that_wait_for_their_prefix_keep_nobody_else_waiting() {
    let mut rig = Rig::new(limits(128, 128, 512));
    let twin = request(1000, 1);
    (0..100).for_each(|_| rig.add(twin.clone()));
    rig.add(request(8, 1));
    assert_eq!(steps_until_heard(&mut rig, 100).len(), 1);
    rig.finish();
}

#[test]
fn a_short_prompt_passes_long_ones_that_run_and_that_wait() {
    let mut rig = Rig::new(limits(64, 8, 512));
    (0..4).for_each(|_| rig.add(request(1000, 1)));
    rig.step();
    rig.add(request(20, 1));
    assert!(steps_until_heard(&mut rig, 4).len() <= 2);
    assert_eq!(rig.scheduler.stats().held_by, Some(Hold::StepTokens));
    rig.finish();
}

#[test]
fn prompts_of_one_length_run_one_after_another() {
    let mut rig = Rig::new(limits(100, 8, 512));
    (0..3).for_each(|_| rig.add(request(1000, 1)));
    assert_eq!([0, 1, 2].map(|index| steps_until_heard(&mut rig, index).len()), [10; 3]);
}

#[test]
fn a_flood_of_short_prompts_starves_no_long_one() {
    let mut rig = Rig::new(limits(64, 8, 512));
    (0..2).for_each(|_| rig.add(request(640, 1)));
    // Alone they take 20 steps. They have at least one step in four.
    for _ in 0..90 {
        (0..5).for_each(|_| rig.add(request(16, 1)));
        rig.step();
    }
    assert!(!rig.heard[0].is_empty() && !rig.heard[1].is_empty());
}

#[test]
fn a_queue_behind_the_pace_is_reported_as_such() {
    let mut rig = streaming(Some(50), 1);
    (0..3).for_each(|_| rig.add(request(500, 1)));
    rig.step();
    assert_eq!(rig.scheduler.stats().held_by, Some(Hold::Pace));
}

/// The tokens of each sequence in the first step that has these prompts, beside `streams`.
fn first_step(target: u64, streams: usize, tile_ends: &[usize], prompts: &[usize]) -> Vec<usize> {
    let mut rig = streaming(Some(target), streams);
    rig.cost.0.extend(tile_ends);
    prompts.iter().for_each(|&length| rig.add(request(length, 1)));
    rig.step();
    let rows = rig.rows();
    rig.finish();
    rows[streams..].into()
}

#[test]
fn a_chunk_ends_where_a_tile_does_and_no_later_prompt_starts_another() {
    // 180 ms is 10 for the weights, 3 for the streams, and 154 tokens with their 11,935 pairs.
    let uncut = first_step(200, 3, &[], &[1000]);
    assert!((140..160).contains(&uncut[0]), "{uncut:?}");
    assert_eq!(first_step(200, 3, &[64, 128, 256], &[1000]), [125]);
    assert_eq!(first_step(200, 3, &[64, 128, 256], &[20, 1000, 400]), [20, 105]);
}

#[test]
fn a_chunk_is_not_cut_if_it_ends_its_prompt_nearly_fills_its_tile_or_would_be_halved() {
    assert_eq!(first_step(200, 3, &[64, 128, 256], &[135]), [135]);
    for (streams, tile_ends) in [(3, [96, 160]), (120, [128, 256])] {
        assert_eq!(first_step(200, streams, &tile_ends, &[1000]), first_step(200, streams, &[], &[1000]));
    }
}
