//! LongRoPE, with a short context of 64. The fake model answers differently under each set of frequencies.

use super::{Rig, limits, request, salted};

fn rig() -> Rig {
    let mut rig = Rig::new(limits(256, 4, 64));
    rig.scheduler.short_context = 64;
    rig
}

#[test]
fn a_reply_that_passes_the_short_context_is_computed_again() {
    // The last token never runs, so it may be the 65th.
    for (prompt, max_tokens, rows) in [(60, 5, 64), (60, 6, 64 + 65), (64, 10, 64 + 73), (65, 10, 74)] {
        let mut rig = rig();
        rig.add(request(prompt, max_tokens));
        rig.finish();
        assert_eq!((rig.device.rows, rig.scheduler.stats().preemptions), (rows, 0));
    }
}

#[test]
fn short_and_long_requests_share_no_prefix() {
    let mut rig = rig();
    let hits = [60, 100, 64, 120].map(|length| rig.cached_of(salted("a", length, 1)));
    assert_eq!(hits, [0, 0, 48, 96]);
}
