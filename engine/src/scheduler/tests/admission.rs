//! How full the pool runs, and how seldom it overflows.

use everyarch_backend_api::{BLOCK_TOKENS, Cache, Choice, Limits, Output, Sampled, Step, StepResult};

use super::device::{END, hash};
use super::{Rig, cost, limits, request, valid};
use crate::scheduler::simulation::list_answers;
use crate::scheduler::{RequestId, Scheduler};
use crate::{Hold, Request, Stats};

/// Serves 3,000 chat-like requests that come at once, over a device that ends each reply where it is
/// meant to end. Gives the totals, and the mean share of the pool that is held while requests wait.
fn flood(lengths_are_known: bool) -> (Stats, f64) {
    let limits = Limits { context: 4096, ..limits(2048, 1024, 3700) };
    let (mut scheduler, mut step, mut events) =
        (Scheduler::new(limits, &[Cache::FULL], None, 0), Step::default(), Vec::new());
    // Exponential, with a mean of 240.
    let length = |key: (u64, u8)| (1.0 - 240.0 * ((hash(key) % 999 + 1) as f64 / 1000.0).ln()) as usize;
    let mut ends = Vec::new();
    for id in 0..3000 {
        let mut request = Request { seed: Some(id), ..request(length((id, 0)), length((id, 1))) };
        ends.push(request.prompt.len() + length((id, 1)) - 1);
        if !lengths_are_known {
            (request.max_tokens, request.ignore_eos) = (None, false);
        }
        scheduler.add(RequestId(id), valid(&request, &limits), &mut events);
    }
    let mut shares = Vec::new();
    while scheduler.plan(&mut step, &|work: &_| cost(work) / 100.0, &mut |_, _| true) {
        let answer = |output: &Output| {
            let Choice::Draw(sampling) = output.choice else { unreachable!() };
            let is_end = output.position as usize == ends[sampling.seed as usize];
            Sampled { token: Some(if is_end { END } else { 1 }), ..Sampled::default() }
        };
        let mut result =
            StepResult { samples: step.outputs.iter().map(answer).collect(), ..StepResult::default() };
        list_answers(&step, &mut result);
        scheduler.commit(&result, &mut events);
        events.clear();
        let stats = scheduler.stats();
        shares.extend((stats.waiting > 0).then_some(stats.kv_tokens as f64 / (3700 * BLOCK_TOKENS) as f64));
    }
    assert!(scheduler.is_idle());
    (scheduler.stats(), shares.iter().sum::<f64>() / shares.len() as f64)
}

#[test]
fn replies_of_known_length_fill_the_pool_with_no_preemption() {
    let (stats, full) = flood(true);
    eprintln!("{:.1}% full, {} preemptions", 100.0 * full, stats.preemptions);
    assert!(full > 0.9 && stats.preemptions == 0);
    assert!(stats.steps_held_by(Hold::KvPool) > stats.steps / 2);
}

#[test]
fn replies_of_unknown_length_fill_it_with_little() {
    let (stats, full) = flood(false);
    let again = stats.work.tokens as f64 / (stats.prompt_tokens + stats.generated_tokens - 3000) as f64 - 1.0;
    eprintln!(
        "{:.1}% full, {} preemptions, {:.1}% computed again",
        100.0 * full,
        stats.preemptions,
        100.0 * again
    );
    assert!(full > 0.9 && again < 0.05);
}

#[test]
fn a_request_that_needs_the_whole_pool_is_not_starved_by_small_ones() {
    let mut rig = Rig::new(limits(64, 8, 16));
    rig.add(request(4, 8));
    rig.add(request(250, 6));
    for _ in 0..60 {
        rig.add(request(4, 8));
        rig.step();
    }
    assert_eq!(rig.heard[1].len(), 6);
}

#[test]
fn a_cap_on_running_requests_is_reported_as_such() {
    let mut rig = Rig::new(limits(64, 2, 16));
    (0..3).for_each(|_| rig.add(request(4, 8)));
    rig.step();
    assert_eq!(rig.scheduler.stats().held_by, Some(Hold::Sequences));
}
