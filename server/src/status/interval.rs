//! What an engine did over some seconds, from readings of its running sums.

use everyarch_engine::cost::{FloorParts, Floors, Steps};
use everyarch_engine::{Hold, Stats};

/// Times are in seconds.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Interval {
    pub(super) seconds: f64,
    pub(super) steps: f64,
    pub(super) tokens: f64,
    pub(super) generated: f64,
    pub(super) preemptions: u64,
    pub(super) busy: f64,
    pub(super) host: f64,
    /// Whether some reading after the first found no request at all.
    pub(super) ran_dry: bool,
    /// The floor of the steps.
    pub(super) bound: FloorParts,
    /// What most kept requests waiting, if any still wait.
    pub(super) held_by: Option<Hold>,
    pub(super) running: usize,
    pub(super) waiting: usize,
    pub(super) kv_tokens: usize,
    pub(super) host_room_tokens: Option<usize>,
}

impl Interval {
    /// The quiet time before a load began is left out.
    pub(super) fn new(readings: &[(f64, Stats)], floors: &Floors) -> Self {
        let Some(&(end, now)) = readings.last() else { return Self::default() };
        let is_dry = |stats: &Stats| stats.running + stats.waiting == 0;
        let quiet =
            readings.iter().take_while(|(_, stats)| is_dry(stats) && stats.steps == readings[0].1.steps);
        let readings = &readings[quiet.count().saturating_sub(1)..];
        let (start, before) = readings[0];

        // Each pair of readings has a floor of its own, since prefill and decode are bound by different rates.
        let mut bound = FloorParts::default();
        for ((_, earlier), (_, later)) in readings.iter().zip(&readings[1..]) {
            bound += floors.steps(Steps {
                work: later.work - earlier.work,
                count: (later.steps - earlier.steps) as f64,
            });
        }
        let steps = now.steps - before.steps;
        // A full pool frees room in bursts, and during each the step's size is what holds the queue.
        let lasting = [Hold::HostMemory, Hold::KvPool, Hold::Sequences].into_iter().find(|&hold| {
            now.held_by == Some(hold) || 4 * (now.steps_held_by(hold) - before.steps_held_by(hold)) > steps
        });
        Self {
            seconds: end - start,
            steps: steps as f64,
            tokens: (now.work - before.work).tokens as f64,
            generated: (now.generated_tokens - before.generated_tokens) as f64,
            preemptions: now.preemptions - before.preemptions,
            busy: now.busy.saturating_sub(before.busy).as_secs_f64(),
            host: now.host.saturating_sub(before.host).as_secs_f64(),
            ran_dry: readings[1..].iter().any(|(_, stats)| is_dry(stats)),
            bound,
            held_by: lasting.or(now.held_by).filter(|_| now.waiting > 0),
            running: now.running,
            waiting: now.waiting,
            kv_tokens: now.kv_tokens,
            host_room_tokens: readings.iter().rev().find_map(|(_, stats)| stats.host_room_tokens),
        }
    }
}
