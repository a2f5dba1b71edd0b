//! Sliding windows: what they hold, and what the prefix cache keeps of them.

use everyarch_backend_api::{Cache, CacheKind, Limits};

use super::{Rig, limits, request, salted};
use crate::{EngineOptions, KvPool, Request, Simulation};

const WINDOW: Cache = Cache { kind: CacheKind::Window(40), parts: 1 };
/// Like Gemma's: most layers have a window.
const MIXED: [Cache; 2] = [Cache { parts: 5, ..WINDOW }, Cache::FULL];

fn rig(caches: &[Cache], tokens: usize, blocks: usize) -> Rig {
    let context = KvPool::new(caches, blocks).longest_request().min(4096);
    Rig::with_caches(Limits { context, ..limits(tokens, 16, blocks) }, caches)
}

#[test]
fn a_request_longer_than_the_pool_runs_in_chunks_that_fit() {
    for blocks in [6, 32] {
        let mut rig = rig(&[WINDOW], 512, blocks);
        rig.add(request(1000, 200));
        rig.finish();
        assert_eq!((rig.device.rows, rig.scheduler.stats().preemptions), (1199, 0));
    }
}

#[test]
fn a_roomy_pool_keeps_two_whole_chunks_in_flight() {
    let mut rig = rig(&MIXED, 128, 1000);
    rig.add(request(1024, 1));
    assert!(rig.plan());
    for _ in 1..8 {
        assert!(rig.plan());
        assert_eq!(rig.rows(), [128]);
        rig.commit();
    }
}

#[test]
fn a_decoding_request_holds_one_window_and_all_of_its_full_cache() {
    let mut rig = rig(&MIXED, 128, 1000);
    rig.add(request(600, 100));
    while rig.heard[0].len() < 40 {
        rig.step();
    }
    // The next token is at 639 and sees the keys from 600 on: entries 37 to 39.
    assert_eq!(rig.scheduler.caches.pool.used(), 5 * 3 + 40);
}

#[test]
fn admission_counts_a_window_and_not_a_whole_reply() {
    let mut rig = rig(&[WINDOW], 256, 8 * 4);
    (0..8).for_each(|_| rig.add(request(10, 300)));
    rig.finish();
    assert_eq!((rig.scheduler.stats().steps, rig.scheduler.stats().preemptions), (300, 0));
}

#[test]
fn entries_that_the_window_has_passed_still_serve_a_shorter_prompt() {
    let mut rig = rig(&MIXED, 128, 1000);
    assert_eq!(rig.cached_of(salted("a", 600, 1)), 0);
    assert_eq!(rig.cached_of(salted("a", 300, 1)), 288);
}

#[test]
fn the_windows_at_the_ends_of_a_prompt_and_its_reply_outlive_the_rest() {
    // The reply ends at every place in a block.
    for reply in 400..416 {
        for keeps_reply in [false, true] {
            let mut rig = rig(&MIXED, 64, 170);
            let mut turn = salted("a", 400, reply);
            rig.cached_of(turn.clone());
            let tokens = rig.heard[0].iter().map(|update| update.as_ref().unwrap().token.unwrap());
            turn.prompt.extend(tokens.filter(|_| keeps_reply));
            let expected = (turn.prompt.len() - usize::from(keeps_reply)) / 16 * 16;
            turn.prompt.extend([1; 5]);
            assert_eq!(rig.cached_of(Request { max_tokens: Some(1), ..turn }), expected);
        }
    }
}

#[test]
fn a_hit_needs_every_cache_and_the_window_is_kept_where_requests_part() {
    let mut rig = rig(&MIXED, 64, 260);
    let question = |token| {
        let mut request = salted("a", 900, 1);
        request.prompt[320..].fill(token);
        request
    };
    rig.cached_of(question(1));
    // This takes the blocks that the window left behind, but none of the full cache's.
    rig.add(request(40, 1));
    (0..3).for_each(|_| rig.add(request(130, 1)));
    rig.finish();
    assert!(rig.cached_of(question(2)) < 320);
    assert_eq!(rig.cached_of(question(3)), 320);
}

#[test]
fn choices_of_a_prompt_that_is_longer_than_the_pool_compute_it_once() {
    let mut rig = rig(&[WINDOW], 64, 32);
    (0..8).for_each(|seed| rig.add(Request { seed: Some(seed), ..salted("a", 1000, 8) }));
    rig.finish();
    assert_eq!(rig.device.rows, 992 + 8 * (8 + 7));
}

#[test]
#[should_panic = "another layer's block is read"]
fn the_fake_device_notices_a_block_of_another_cache() {
    let mut rig = rig(&MIXED, 128, 100);
    rig.add(request(100, 10));
    (0..2).for_each(|_| _ = rig.step());
    rig.step.tables[0].blocks[0] = rig.step.tables[1].blocks[0];
    rig.device.forward(&rig.step);
    rig.device.wait();
}

#[test]
#[should_panic = "a freed block is in flight"]
fn the_rig_notices_a_block_that_the_window_has_given_back() {
    let mut rig = rig(&[WINDOW], 128, 100);
    rig.add(request(100, 10));
    rig.step();
    rig.device.forward(&rig.step);
    rig.check();
}

#[test]
fn a_simulation_with_no_window_refuses_what_only_a_window_would_fit() {
    let mut simulation =
        Simulation::new(Limits { context: 4096, ..limits(64, 4, 32) }, &EngineOptions::default());
    assert!(simulation.add(500, 12).is_ok());
    assert!(simulation.add(1000, 12).is_err());
}
