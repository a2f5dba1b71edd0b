//! Which prefixes are reused, and which are let go.

use everyarch_backend_api::Cache;

use super::device::POISON;
use super::{Rig, limits, request, salted};
use crate::Request;
use crate::scheduler::Scheduler;

#[test]
fn a_repeated_prompt_computes_only_its_last_block() {
    let mut rig = Rig::new(limits(256, 4, 32));
    assert_eq!(rig.cached_of(salted("a", 100, 1)), 0);
    assert_eq!(rig.cached_of(salted("a", 100, 1)), 96);
    assert_eq!(rig.device.rows, 100 + 4);
    assert_eq!(rig.cached_of(salted("a", 96, 1)), 80, "the last token must run for its logits");
}

#[test]
fn another_salt_or_an_earlier_difference_shares_nothing() {
    let mut rig = Rig::new(limits(256, 4, 64));
    rig.cached_of(salted("a", 100, 1));
    assert_eq!(rig.cached_of(salted("b", 100, 1)), 0);
    assert_eq!(rig.cached_of(Request { cache_salt: None, ..salted("a", 100, 1) }), 0);
    let mut changed = salted("a", 100, 1);
    changed.prompt[20] += 1;
    assert_eq!(rig.cached_of(changed), 16);
}

#[test]
fn the_next_turn_of_a_chat_reuses_the_reply() {
    let mut rig = Rig::new(limits(256, 4, 32));
    let mut turn = salted("a", 10, 40);
    rig.cached_of(turn.clone());
    turn.prompt.extend(rig.heard[0].iter().map(|update| update.as_ref().unwrap().token.unwrap()));
    assert_eq!(rig.cached_of(turn), 48);
}

#[test]
fn the_least_recently_used_prefix_goes_first_and_from_its_end() {
    let mut rig = Rig::new(limits(256, 4, 10));
    for salt in ["a", "b", "a"] {
        rig.cached_of(salted(salt, 65, 1));
    }
    rig.cached_of(salted("c", 49, 1));
    assert_eq!(rig.cached_of(salted("a", 65, 1)), 64);
    assert_eq!(rig.cached_of(salted("b", 65, 1)), 32);
}

#[test]
fn choices_of_one_prompt_compute_and_hold_it_once() {
    let mut rig = Rig::new(limits(64, 8, 24));
    (0..8).for_each(|seed| rig.add(Request { seed: Some(seed), ..salted("a", 200, 8) }));
    (0..6).for_each(|_| _ = rig.step());
    assert_eq!((rig.scheduler.stats().running, rig.scheduler.stats().kv_tokens), (8, 192 + 8 * 16));
    rig.finish();
    assert_eq!(rig.device.rows, 192 + 8 * (8 + 7));
}

#[test]
fn a_choice_takes_over_when_the_one_that_computes_its_prompt_leaves() {
    let mut rig = Rig::new(limits(64, 8, 24));
    (0..3).for_each(|seed| rig.add(Request { seed: Some(seed), ..salted("a", 200, 8) }));
    rig.step();
    assert_eq!(rig.scheduler.stats().running, 3);
    rig.cancel(0);
    rig.finish();
    assert_eq!((rig.cached[&1], rig.cached[&2], rig.scheduler.stats().preemptions), (64, 192, 0));
}

#[test]
fn a_prompt_that_is_scored_runs_whole_every_time() {
    let mut rig = Rig::new(limits(64, 4, 32));
    for _ in 0..2 {
        assert_eq!(rig.cached_of(Request { prompt_logprobs: Some(0), ..salted("a", 70, 1) }), 0);
    }
}

#[test]
fn a_request_that_failed_leaves_nothing_in_the_cache() {
    let mut rig = Rig::new(limits(64, 4, 32));
    let mut failing = salted("a", 70, 1);
    failing.prompt[69] = POISON;
    rig.add(failing);
    rig.finish();
    assert_eq!(rig.scheduler.stats().idle_cached_tokens, 0);
}

#[test]
fn a_reset_forgets_every_prefix() {
    let mut rig = Rig::new(limits(256, 4, 32));
    rig.cached_of(salted("a", 100, 1));
    rig.scheduler.reset_prefix_cache();
    assert_eq!(rig.cached_of(salted("a", 100, 1)), 0);
}

#[test]
fn unused_prefixes_stop_growing_at_their_limit() {
    let mut rig = Rig::new(limits(256, 4, 1000));
    rig.scheduler = Scheduler::new(rig.scheduler.limits, &[Cache::FULL], None, 20);
    (0..50).for_each(|_| _ = rig.cached_of(request(65, 1)));
    assert!((20..=25).contains(&(rig.scheduler.stats().idle_cached_tokens / 16)));
}
