//! Recurrent state, and its snapshots.

use everyarch_backend_api::{BlockId, Cache, CacheKind, Limits, Step};

use super::{Rig, limits, request, salted};
use crate::scheduler::Scheduler;
use crate::{KvPool, Request};

const PARTS: usize = 7;
const HYBRID: [Cache; 2] = [Cache { kind: CacheKind::State, parts: PARTS }, Cache::FULL];

fn rig(tokens: usize, blocks: usize) -> Rig {
    let context = KvPool::new(&HYBRID, blocks).longest_request();
    Rig::with_caches(Limits { context, ..limits(tokens, 8, blocks) }, &HYBRID)
}

/// The rows of each step that a request takes by itself.
fn steps_of(rig: &mut Rig, request: Request) -> Vec<usize> {
    rig.add(request);
    std::iter::from_fn(|| (!rig.scheduler.is_idle()).then(|| rig.step().tokens as usize)).collect()
}

fn question(token: u32) -> Request {
    let mut request = salted("a", 400, 1);
    request.prompt[200..].fill(token);
    request
}

#[test]
fn a_prompt_takes_one_more_step_unless_a_snapshot_is_near_its_end_anyway() {
    let mut rig = rig(256, 300);
    assert_eq!(steps_of(&mut rig, request(64, 1)), [64]);
    assert_eq!(steps_of(&mut rig, request(320, 1)), [256, 64]);
    assert_eq!(steps_of(&mut rig, salted("a", 200, 1)), [160, 40]);
    assert_eq!(steps_of(&mut rig, salted("a", 224, 1)), [64]);
    assert_eq!(steps_of(&mut rig, salted("a", 300, 1)), [32, 44]);
    rig.prefix_cache = false;
    assert_eq!(steps_of(&mut rig, request(200, 1)), [200]);
}

#[test]
fn a_reply_holds_one_state_and_leaves_snapshots_in_no_more_steps() {
    let mut rig = rig(256, 300);
    rig.add(request(10, 200));
    let mut forks = Vec::new();
    while rig.plan() {
        let ((read, written), end) = (rig.step.tables[0].blocks.split_at(PARTS), rig.step.sequences[0].end());
        forks.extend((read != written).then_some(end - 1));
        assert_eq!(rig.scheduler.caches.pool.used(), PARTS + end.div_ceil(16));
        rig.commit();
    }
    assert_eq!((forks, rig.scheduler.stats().steps), (vec![48, 96, 144, 192], 200));
}

#[test]
fn a_snapshot_is_taken_where_requests_have_been_seen_to_part() {
    let mut rig = rig(512, 300);
    assert_eq!([1, 2, 3].map(|token| rig.cached_of(question(token))), [0, 0, 192]);
}

#[test]
fn requests_that_come_together_compute_their_system_prompt_once() {
    let mut rig = rig(512, 300);
    (1..5).for_each(|token| rig.add(question(token)));
    rig.finish();
    assert_eq!(rig.device.rows, 192 + 4 * 208);
}

#[test]
fn choices_of_one_prompt_share_its_snapshot_even_with_no_room_to_keep_it() {
    for blocks in [300, 10 + 8 * (PARTS + 3)] {
        let mut rig = rig(512, blocks);
        (0..8).for_each(|seed| rig.add(Request { seed: Some(seed), ..salted("a", 200, 8) }));
        rig.finish();
        assert_eq!((rig.device.rows, rig.scheduler.stats().preemptions), (160 + 8 * (40 + 7), 0));
        assert!(rig.scheduler.stats().steps <= 10);
    }
}

#[test]
fn a_request_that_needs_the_whole_pool_resumes_from_a_snapshot_in_place() {
    let mut rig = rig(512, 2 * PARTS + 13);
    rig.cached_of(salted("a", 200, 1));
    assert_eq!(steps_of(&mut rig, salted("a", 319, 1)), [159]);
    rig.finish();
}

#[test]
fn a_long_prompt_that_was_cancelled_resumes_from_its_last_chunk() {
    let mut rig = rig(300, 300);
    rig.add(salted("a", 2000, 1));
    (0..3).for_each(|_| _ = rig.step());
    rig.cancel(0);
    assert_eq!(rig.cached_of(salted("a", 2000, 1)), 3 * 288);
}

#[test]
fn a_preempted_request_resumes_from_its_last_snapshot() {
    let mut rig = rig(512, 300);
    rig.add(request(100, 400));
    (0..300).for_each(|_| _ = rig.step());
    assert!(rig.scheduler.preempt_youngest_from(0));
    rig.finish();
    assert!((499..=499 + 48).contains(&rig.device.rows), "{}", rig.device.rows);
}

#[test]
fn the_snapshot_of_a_prompt_outlasts_those_of_its_reply() {
    for states in 2..5 {
        let mut rig = rig(512, states * PARTS + 45);
        rig.cached_of(salted("a", 200, 500));
        assert_eq!(rig.cached_of(salted("a", 200, 500)), 160);
    }
}

#[test]
fn a_long_reply_does_not_evict_other_chats() {
    let mut rig = rig(512, 6 * PARTS + 13 + 70);
    rig.cached_of(salted("a", 200, 1));
    rig.cached_of(request(100, 1000));
    assert_eq!(rig.cached_of(salted("a", 200, 1)), 160);
}

#[test]
fn a_long_reply_does_not_fill_a_hosts_memory_with_snapshots() {
    let mut rig = rig(512, 1000);
    rig.scheduler = Scheduler::new(rig.scheduler.limits, &HYBRID, None, 200);
    rig.cached_of(request(100, 1000));
    assert!(rig.device.resident() <= 69 + 200 / 8 + 3 * PARTS, "{}", rig.device.resident());
}

#[test]
fn snapshots_change_no_step_before_the_first_preemption() {
    // These prompts are too short to be cut.
    for blocks in (PARTS + 16..12 * PARTS + 60).step_by(3) {
        let [with, without] = [true, false].map(|prefix_cache| {
            let (mut rig, mut steps) = (rig(512, blocks), Vec::new());
            rig.prefix_cache = prefix_cache;
            (0..128).for_each(|_| rig.scheduler.lengths.record(100));
            for round in 0..400 {
                if round % 19 == 0 {
                    rig.add(Request {
                        ignore_eos: round % 3 > 0,
                        ..request(1 + round % 64, 30 + round % 150)
                    });
                }
                while rig.scheduler.stats().preemptions == 0 && rig.plan() {
                    steps.push((round, rig.step.sequences.clone()));
                }
                rig.commit();
            }
            steps
        });
        assert!(with == without, "in a pool of {blocks}");
    }
}

/// Runs the last step of a request that resumes at 256, after `fault` has changed it. That is given the snapshots
/// of the same prompt at 160, and of another at 256.
fn run_with(caches: &[Cache], fault: fn(&mut Step, [&[BlockId]; 2])) {
    let mut rig = Rig::with_caches(Limits { context: 512, ..limits(512, 8, 300) }, caches);
    let mut other = salted("b", 300, 1);
    other.prompt[0] += 1;
    let [earlier, foreign, _] = [salted("a", 200, 1), other, salted("a", 300, 1)].map(|request| {
        rig.add(request);
        let mut last_read = Vec::new();
        while !rig.scheduler.is_idle() {
            rig.step();
            last_read = rig.step.tables[0].blocks[..PARTS].to_vec();
        }
        last_read
    });
    rig.add(salted("a", 300, 1));
    assert!(rig.scheduler.plan(&mut rig.step, &super::cost, &mut |_, _| true));
    fault(&mut rig.step, [&earlier, &foreign]);
    rig.device.forward(&rig.step);
    rig.commit();
    rig.add(salted("a", 300, 1));
    rig.finish();
}

#[test]
fn the_fake_device_accepts_a_step_with_no_fault() {
    run_with(&HYBRID, |step, _| assert_eq!(step.sequences[0].position, 256));
}

#[test]
#[should_panic = "is from the wrong place"]
fn the_fake_device_notices_an_earlier_snapshot() {
    run_with(&HYBRID, |step, [earlier, _]| step.tables[0].blocks[..PARTS].copy_from_slice(earlier));
}

#[test]
#[should_panic = "the caches disagree"]
fn the_fake_device_notices_one_block_of_another_chats_snapshot() {
    run_with(&HYBRID, |step, [_, foreign]| step.tables[0].blocks[3] = foreign[3]);
}

#[test]
#[should_panic = "request 3"]
fn the_rig_notices_another_chats_snapshot_with_no_keys_to_compare() {
    run_with(&HYBRID[..1], |step, [_, foreign]| step.tables[0].blocks[..PARTS].copy_from_slice(foreign));
}

#[test]
#[should_panic = "a state was advanced twice"]
fn the_fake_device_notices_a_snapshot_that_was_advanced_in_place() {
    run_with(&HYBRID, |step, _| {
        step.tables[0].blocks[PARTS] = step.tables[0].blocks[0];
    });
}

#[test]
#[should_panic = "a state was advanced twice"]
fn the_fake_device_notices_a_row_that_runs_twice() {
    let mut rig = rig(256, 200);
    rig.add(request(5, 10));
    (0..2).for_each(|_| _ = rig.step());
    rig.device.forward(&rig.step);
    rig.device.wait();
}
