//! What goes into a step, case by case.

use everyarch_backend_api::{LAST_SAMPLED, Limits};

use super::device::POISON;
use super::{Rig, limits, request};
use crate::scheduler::NotFinite;
use crate::text::Grammar;
use crate::{FinishReason, Request};

#[test]
fn the_next_step_is_planned_before_its_token_is_seen() {
    let mut rig = Rig::new(limits(64, 4, 8));
    rig.add(request(5, 10));
    assert!(rig.plan() && rig.plan());
    assert_eq!(rig.step.tokens, [LAST_SAMPLED]);
    assert!(!rig.plan(), "a third step is in flight");
    rig.finish();
}

#[test]
fn a_long_prompt_takes_what_the_streams_leave() {
    let mut rig = Rig::new(limits(32, 4, 32));
    rig.add(request(3, 20));
    rig.add(request(4, 20));
    rig.add(request(100, 2));
    for expected in [[3, 4, 25], [1, 1, 30], [1, 1, 30], [1, 1, 15], [1, 1, 1]] {
        assert!(rig.plan());
        assert_eq!(rig.rows(), expected);
        rig.commit();
    }
    rig.finish();
}

#[test]
fn no_step_runs_past_max_tokens() {
    let mut rig = Rig::new(limits(64, 4, 8));
    rig.add(request(5, 10));
    rig.finish();
    assert_eq!((rig.scheduler.stats().steps, rig.device.rows), (10, 5 + 9));
}

#[test]
fn a_token_drawn_after_the_end_token_is_dropped() {
    let mut rig = Rig::new(limits(64, 4, 64));
    rig.add(Request { ignore_eos: false, ..request(5, 1000) });
    rig.finish();
    assert_eq!(rig.heard[0].last().unwrap().as_ref().unwrap().finish, Some(FinishReason::End));
    assert_eq!(rig.scheduler.stats().steps as usize, rig.heard[0].len() + 1);
}

#[test]
fn a_request_that_fills_the_pool_exactly_finishes() {
    for (prompt, max_tokens) in [(1, 31), (16, 16), (17, 15), (31, 1), (32, 0)] {
        let mut rig = Rig::new(limits(8, 2, 2));
        rig.add(Request { prompt_logprobs: Some(0), ..request(prompt, max_tokens) });
        rig.finish();
    }
}

#[test]
fn a_batch_that_fits_the_pool_exactly_runs_together() {
    let mut rig = Rig::new(limits(256, 4, 8));
    (0..4).for_each(|_| rig.add(request(12, 20)));
    rig.finish();
    assert_eq!((rig.scheduler.stats().steps, rig.scheduler.stats().preemptions), (20, 0));
}

#[test]
fn preempted_requests_resume_with_their_penalty_counts() {
    let mut rig = Rig::new(limits(16, 4, 8));
    // Short replies teach it to expect short ones. No draw is the poison, so none of these stops early.
    let long = |index: usize| Request {
        presence_penalty: 1.0,
        stop_token_ids: vec![POISON],
        ..request(3 + index, 90)
    };
    (0..128).for_each(|_| rig.scheduler.lengths.record(5));
    (0..6).for_each(|index| rig.add(long(index)));
    rig.finish();
    let stats = rig.scheduler.stats();
    assert!(stats.preemptions > 0);
    assert_eq!((stats.prompt_tokens, stats.generated_tokens), (33, 540));
}

#[test]
fn scoring_stays_within_the_outputs_and_skips_the_last_token() {
    let mut rig = Rig::new(Limits { outputs: 8, ..limits(64, 2, 8) });
    rig.add(Request { prompt_logprobs: Some(0), ..request(41, 0) });
    rig.finish();
    assert_eq!((rig.scheduler.stats().steps, rig.device.rows), (5, 40));
}

#[test]
fn logits_that_are_not_finite_fail_only_their_request() {
    let mut rig = Rig::new(limits(64, 4, 8));
    rig.add(request(5, 10));
    rig.add(Request { prompt: vec![1, POISON, 2], ..request(3, 10) });
    rig.finish();
    assert_eq!((rig.heard[0].len(), &rig.heard[1][..]), (10, &[Err(NotFinite)][..]));
}

#[test]
fn a_cancelled_request_keeps_its_blocks_until_its_steps_end() {
    let mut rig = Rig::new(limits(64, 4, 8));
    rig.add(request(20, 50));
    assert!(rig.plan() && rig.plan());
    rig.cancel(0);
    rig.commit();
    assert_eq!(rig.scheduler.stats().kv_tokens, 32);
    rig.commit();
    assert!(rig.scheduler.is_idle() && rig.heard[0].is_empty());
}

#[test]
fn a_late_mask_draws_from_kept_logits_and_no_row_runs_twice() {
    let mut rig = Rig::new(limits(64, 4, 32));
    let grammar = Some(Grammar::scripted(|_, _| Ok(())));
    (0..4).for_each(|index| {
        rig.add(Request {
            grammar: grammar.clone(),
            ignore_eos: false,
            presence_penalty: 1.0,
            ..request(5 + index, 20)
        })
    });
    rig.add(request(5, 20));
    rig.finish();
    let stats = rig.scheduler.stats();
    assert!(rig.device.redraws > 10 && stats.preemptions == 0);
    // A reply that ends early may have one more step in flight.
    let stopped = rig.heard.iter().filter(|heard| heard.len() < 20).count();
    let rows = (stats.prompt_tokens + stats.generated_tokens) as usize - 5;
    assert!((rows..=rows + stopped).contains(&rig.device.rows));
}
