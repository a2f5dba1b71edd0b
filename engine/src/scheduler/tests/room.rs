//! A pool whose memory comes and goes. The device forgets what is discarded, so no answer may need it.

use everyarch_backend_api::Cache;

use super::{Rig, limits, request};
use crate::Hold;
use crate::scheduler::{RequestId, Scheduler};

#[test]
fn a_flushed_cache_gives_back_all_its_memory() {
    let mut rig = Rig::new(limits(256, 4, 1000));
    (0..10).for_each(|_| rig.add(request(64, 2)));
    rig.finish();
    rig.make_room(1000, 0);
    assert_eq!(rig.device.resident(), 40, "full blocks keep their prefixes, and the rest hold nothing");
    rig.scheduler.reset_prefix_cache();
    rig.make_room(1000, 40);
    assert_eq!(rig.device.resident(), 40, "that many may be spare");
    rig.make_room(1000, 0);
    assert_eq!(rig.device.resident(), 0);
}

#[test]
fn after_a_burst_unused_prefixes_shrink_to_their_limit() {
    let mut rig = Rig::new(limits(4096, 32, 1000));
    rig.scheduler = Scheduler::new(rig.scheduler.limits, &[Cache::FULL], None, 20);
    (0..32).for_each(|_| rig.add(request(64, 30)));
    rig.finish();
    assert!(rig.device.resident() > 150);
    rig.make_room(1000, 0);
    assert_eq!(rig.device.resident(), 20);
}

#[test]
fn less_room_evicts_unused_prefixes_before_it_preempts() {
    let mut rig = Rig::new(limits(256, 4, 1000));
    rig.add(request(160, 1));
    rig.finish();
    (0..4).for_each(|_| rig.add(request(60, 40)));
    rig.step();
    rig.make_room(18, 1000);
    assert_eq!((rig.device.resident(), rig.scheduler.stats().preemptions), (18, 0));
    rig.make_room(9, 1000);
    let stats = rig.scheduler.stats();
    assert_eq!((stats.running, stats.waiting, stats.preemptions), (2, 2, 2));
    while !rig.scheduler.is_idle() {
        assert!(rig.device.resident() <= 9);
        rig.step();
    }
    rig.finish();
}

#[test]
fn blocks_that_a_prompt_has_yet_to_write_are_not_resident() {
    let mut rig = Rig::new(limits(32, 1, 1000));
    rig.add(request(320, 1));
    rig.step();
    assert_eq!((rig.scheduler.stats().kv_tokens, rig.scheduler.resident_blocks()), (320, 2));
}

#[test]
fn a_request_that_has_no_room_is_named_and_goes_on_once_there_is() {
    let mut rig = Rig::new(limits(256, 4, 1000));
    rig.add(request(100, 40));
    rig.step();
    assert_eq!(rig.scheduler.starved(), None);
    rig.make_room(3, 1000);
    assert!(!rig.plan());
    assert_eq!((rig.scheduler.starved(), rig.device.resident()), (Some(RequestId(0)), 3));
    let stats = rig.scheduler.stats();
    assert_eq!((stats.held_by, stats.host_room_tokens), (Some(Hold::HostMemory), Some(48)));
    rig.make_room(1000, 1000);
    rig.finish();
}
