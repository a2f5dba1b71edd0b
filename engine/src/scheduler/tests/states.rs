//! Recurrent state, and its snapshots.

use everyarch_backend_api::{Cache, CacheKind, Limits};

use super::{Rig, limits, request, salted};
use crate::Request;

const HYBRID: [Cache; 2] = [Cache { kind: CacheKind::State, parts: 7 }, Cache::FULL];

fn rig() -> Rig {
    Rig::with_caches(Limits { context: 512, ..limits(256, 8, 200) }, &HYBRID)
}

#[test]
fn a_prompt_is_cut_at_its_last_block_and_the_reply_advances_one_state_in_place() {
    let mut rig = rig();
    rig.add(request(100, 50));
    for (rows, is_in_place) in [(96, true), (4, false), (1, true), (1, true)] {
        rig.step();
        let (read, written) = rig.step.tables[0].blocks.split_at(7);
        assert_eq!((rig.rows(), read == written), (vec![rows], is_in_place));
    }
    assert_eq!(rig.scheduler.caches.pool.used(), 7 + 7);
    rig.finish();
}

#[test]
fn a_longer_prompt_resumes_from_the_snapshot_of_a_shorter_one() {
    let mut rig = rig();
    rig.cached_of(salted("a", 100, 30));
    let mut turn = salted("a", 100, 30);
    turn.prompt.extend([1; 100]);
    assert_eq!(rig.cached_of(turn.clone()), 96);
    assert_eq!(rig.cached_of(turn), 192);
}

#[test]
fn a_snapshot_is_taken_where_requests_have_been_seen_to_part() {
    let mut rig = rig();
    let hits = [1, 2, 3].map(|token| {
        let mut request = salted("a", 200, 1);
        request.prompt[70..].fill(token);
        rig.cached_of(request)
    });
    assert_eq!(hits, [0, 0, 64]);
}

#[test]
fn choices_of_one_prompt_share_its_snapshot() {
    let mut rig = rig();
    (0..8).for_each(|seed| rig.add(Request { seed: Some(seed), ..salted("a", 200, 8) }));
    rig.finish();
    assert_eq!(rig.device.rows, 192 + 8 * (8 + 7));
}

#[test]
#[should_panic = "a state was advanced twice"]
fn the_fake_device_notices_a_row_that_runs_twice() {
    let mut rig = Rig::with_caches(limits(256, 8, 200), &HYBRID[..1]);
    rig.add(request(5, 10));
    (0..2).for_each(|_| _ = rig.step());
    rig.device.forward(&rig.step);
    rig.device.wait();
}
