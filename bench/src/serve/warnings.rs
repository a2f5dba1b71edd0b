//! Why requests failed, and the ways in which a result misleads.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use serde::Serialize;

use super::metrics::Latency;
use super::report::Report;
use super::request::Outcome;
use super::traffic::Traffic;
use crate::statistics::Samples;

/// The share of prompt tokens that may be cached unintended, as a chat template's opening is.
const CACHED_SHARE: f64 = 0.2;
/// The share of the tokens asked for that may be missing.
const MISSING_SHARE: f64 = 0.02;
/// How many times the median gap the mean time per token may be.
const STALL_FACTOR: f64 = 1.5;
/// The fewest requests in which a trend can be told from chance.
const TREND_REQUESTS: usize = 16;

#[derive(Serialize)]
pub(super) struct Failure {
    pub(super) count: usize,
    pub(super) cause: String,
}

/// The commonest first. Causes that differ only in their numbers are one, in the words of the first.
pub(super) fn failures(traffic: &Traffic) -> Vec<Failure> {
    let mut groups = BTreeMap::new();
    for cause in traffic.failures() {
        let (status, rest) = cause.split_once(':').unwrap_or((cause, ""));
        let key = (status, rest.replace(|c: char| c.is_ascii_digit(), ""));
        groups.entry(key).or_insert(Failure { count: 0, cause: cause.into() }).count += 1;
    }
    let mut failures: Vec<_> = groups.into_values().collect();
    failures.sort_by_key(|failure| Reverse(failure.count));
    failures
}

#[derive(Serialize)]
pub(super) struct Warning {
    kind: &'static str,
    pub(super) message: String,
}

pub(super) fn warnings(report: &Report) -> Vec<Warning> {
    let found = [
        ("interrupted", interrupted(report)),
        ("emulated", emulated(report)),
        ("profiled", profiled(report)),
        ("prefix_cache", prefix_cache(report)),
        ("cut_short", cut_short(report)),
        ("stalls", stalls(report)),
        ("queue", queue(report)),
        ("no_usage", no_usage(report)),
    ];
    found.into_iter().filter_map(|(kind, message)| Some(Warning { kind, message: message? })).collect()
}

fn interrupted(Report { traffic, .. }: &Report) -> Option<String> {
    let (unfinished, planned) = (traffic.unfinished(), traffic.planned);
    (unfinished > 0).then(|| {
        format!(
            "The run was stopped with {unfinished} of {planned} requests unfinished. They are not counted, \
             so throughput is too low and the slowest requests are missing."
        )
    })
}

fn emulated(report: &Report) -> Option<String> {
    let device = report.server.settings.get("device")?.as_str()?;
    device
        .contains("emulated")
        .then(|| "The device is emulated: these times are not any card's speed.".into())
}

fn profiled(report: &Report) -> Option<String> {
    report
        .options
        .profile
        .then(|| "The run was profiled, which slows it: compare it only with another that was.".into())
}

fn prefix_cache(report: &Report) -> Option<String> {
    let (share, metrics) = (report.cached_share()?, &report.metrics);
    let intended =
        (report.options.dataset.prefix_len() * metrics.completed) as f64 / metrics.input_tokens as f64;
    (share > intended + CACHED_SHARE * (1.0 - intended)).then(|| {
        format!(
            "The prefix cache served {:.0}% of the prompt tokens, so time to first token is lower, and throughput \
             is higher, than for new prompts. Send prompts that the server has not seen (another --seed, and \
             no repeats), or empty its cache first with POST /reset_prefix_cache.",
            100.0 * share
        )
    })
}

fn cut_short(report: &Report) -> Option<String> {
    // Without the server's count, a chunk of several tokens would look like a short output.
    let is_short = |done: &&Outcome| done.counted_output().is_some_and(|count| count < done.output_len);
    let short: Vec<_> = report.traffic.done().filter(is_short).collect();
    let asked: usize = report.traffic.done().map(|done| done.output_len).sum();
    let missing: usize = short.iter().map(|done| done.output_len - done.output_tokens()).sum();
    let at_limit = short.iter().filter(|done| done.finish_reason.as_deref() == Some("length")).count();
    let why = if 2 * at_limit > short.len() {
        "They met the server's limit on length: raise its --max-model-len, or send shorter prompts."
    } else if report.options.body.get("ignore_eos").is_some_and(|ignore| *ignore == true) {
        "The server ended them although ignore_eos was sent."
    } else {
        "The model ended them: add --ignore-eos."
    };
    (missing as f64 > MISSING_SHARE * asked as f64).then(|| {
        format!(
            "Outputs were cut short: {} of {} requests ended early, leaving {} of the {asked} tokens asked \
             for, so the load was lighter than it seems. {why}",
            short.len(),
            report.metrics.completed,
            asked - missing,
        )
    })
}

fn stalls(Report { traffic, metrics, .. }: &Report) -> Option<String> {
    let (gaps, mean) = (metrics.samples(Latency::Itl)?, metrics.samples(Latency::Tpot)?.mean());
    let (median, least) = (gaps.median(), metrics.stall());
    let stalls: Vec<_> = traffic.done().flat_map(Outcome::gaps).filter(|&(_, gap)| gap > least).collect();
    let stalled: f64 = stalls.iter().map(|(_, gap)| gap).sum();
    let share = 1e3 * stalled / gaps.sorted().iter().sum::<f64>();
    if stalls.is_empty() || mean < STALL_FACTOR * median || share < 1.0 - 1.0 / STALL_FACTOR {
        return None;
    }
    let firsts = Samples::of(traffic.done().map(Outcome::first))?;
    let chunks = Samples::of(traffic.done().flat_map(|done| done.chunks.iter().copied()))?;
    let blamed: f64 = traffic.done().map(|done| stalled_by_prompts(done, &chunks, &firsts, least)).sum();
    let why = if 2.0 * blamed >= stalled {
        "Mostly all streams stood still until a new one began: one request's prefill froze the others' streams. \
         Give the server a lower --max-num-batched-tokens (or --itl-target, for everyarch)."
    } else {
        "Look for preemptions in the server's log, a busy host, or a proxy that buffers streams."
    };
    Some(format!(
        "Mean time per output token is {mean:.1} ms, far above the median inter-token latency of {median:.1} ms, because of stalls: \
         {} gaps over {:.0} ms, the longest {:.0} ms, took {:.0}% of the streaming time. {why}",
        stalls.len(),
        1e3 * least,
        gaps.percentile(100.0),
        100.0 * share,
    ))
}

/// The seconds of a stream's stalls that look like prompts' steps, given the times of all `chunks` and `firsts`.
/// No stream moves during such a step. A prompt takes one or several, and the last makes its first token.
fn stalled_by_prompts(stream: &Outcome, chunks: &Samples, firsts: &Samples, least: f64) -> f64 {
    let any_between = |times: &Samples, from: f64, to: f64| {
        let next = times.sorted().partition_point(|&time| time <= from);
        times.sorted().get(next).is_some_and(|&time| time <= to)
    };
    let (mut blamed, mut pending) = (0.0, 0.0);
    for (start, gap) in stream.gaps() {
        let (early, late) = (start + 0.25 * gap, start + 0.75 * gap);
        pending = if gap > least && !any_between(chunks, early, late) { pending + gap } else { 0.0 };
        if any_between(firsts, late, start + gap + least / 2.0) {
            blamed += std::mem::take(&mut pending);
        }
    }
    blamed
}

/// The requests that were due and had no token yet, after a quarter of them and after all, if that count grew
/// throughout. Unlike their waits, it does not depend on the order in which a server takes them.
fn growing_backlog(done: &[&Outcome]) -> Option<[usize; 2]> {
    let [first, second, third, last] = [1, 2, 3, 4].map(|quarter| {
        let due = &done[..quarter * done.len() / 4];
        due.iter().filter(|done| done.first() > due[due.len() - 1].due).count()
    });
    // By chance alone, a queue wanders by about the root of the number of arrivals.
    let chance = 2.0 * (0.75 * done.len() as f64).sqrt();
    (third > first && last > second && last as f64 > first as f64 + chance).then_some([first, last])
}

fn queue(Report { traffic, options, metrics, .. }: &Report) -> Option<String> {
    let done: Vec<_> = traffic.done().collect();
    if done.len() < TREND_REQUESTS {
        return None;
    }
    let Some(rate) = options.load.request_rate else {
        let first_end = done.iter().map(|done| done.last()).fold(f64::MAX, f64::min);
        let queued = done.iter().filter(|done| done.first() > first_end).count();
        let is_open = options.load.max_concurrency.is_none_or(|most| most >= traffic.planned);
        return (is_open && 2 * queued > done.len()).then(|| {
            format!(
                "All requests were sent at once, and {queued} of {} began only after another had ended, so \
                 time to first token reflects the run's length. The throughput holds; for latency, set \
                 --request-rate or --max-concurrency.",
                done.len()
            )
        });
    };
    let [early, late] = growing_backlog(&done)?;
    Some(format!(
        "The queue grew throughout, so latency reflects the run's length: {early} requests were waiting for a \
         first token when a quarter had come, and {late} when all had. They came at {rate} a second and the \
         server finished {:.2}; for latency, set --request-rate below that.",
        metrics.completed as f64 / traffic.duration,
    ))
}

fn no_usage(report: &Report) -> Option<String> {
    let uncounted = report.traffic.done().filter(|done| done.counted_output().is_none()).count();
    (uncounted > 0).then(|| {
        format!(
            "The server sent no usage for {uncounted} requests, so each of their chunks counts as one token. \
             If its chunks hold more, throughput is too low."
        )
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::workloads::{Lengths, Load};

    /// In how many of 100 runs the backlog is said to grow, when requests take turns for a second each.
    fn alarms(requests: usize, rate: f64) -> usize {
        let mut load = Load::new(Lengths::fixed(1), Lengths::fixed(1), requests);
        load.request_rate = Some(rate);
        let grows = |&seed: &u64| {
            let mut free = 0.0_f64;
            let serve = |due: f64| {
                free = free.max(due) + 1.0;
                Outcome { due, chunks: vec![free], ..Outcome::default() }
            };
            let outcomes: Vec<_> = load.arrivals(seed).iter().map(|arrival| arrival.at).map(serve).collect();
            growing_backlog(&outcomes.iter().collect::<Vec<_>>()).is_some()
        };
        (0..100).filter(grows).count()
    }

    #[test]
    fn a_queue_grows_when_the_server_is_too_slow_and_not_when_it_is_only_busy() {
        for (requests, rate) in [(16, 0.7), (100, 0.9), (5000, 0.98)] {
            assert!(alarms(requests, rate) <= 2, "{requests} at {rate}: {}", alarms(requests, rate));
        }
        // The last is the 2080ti workload's user, who sent 4 a second to a server that finished 3.5.
        for (requests, rate) in [(16, 20.0), (100, 2.0), (5000, 4.0 / 3.5)] {
            assert!(alarms(requests, rate) >= 98, "{requests} at {rate}: {}", alarms(requests, rate));
        }
    }

    #[test]
    fn a_prompt_is_blamed_for_each_of_its_steps_but_not_for_a_stall_that_others_stream_through() {
        let stream = Outcome { chunks: vec![0.0, 3.0, 3.25, 4.25, 5.25, 5.5, 7.5], ..Outcome::default() };
        let blamed = |firsts: &[f64], others: &[f64]| {
            let [chunks, firsts] =
                [[&stream.chunks[..], firsts, others].concat(), firsts.into()].map(Samples::of);
            stalled_by_prompts(&stream, &chunks.unwrap(), &firsts.unwrap(), 0.5)
        };
        assert_eq!(blamed(&[0.0, 5.3], &[]), 2.0);
        assert_eq!(blamed(&[0.0], &[]), 0.0);
        assert_eq!(blamed(&[0.0, 5.3], &[4.75]), 0.0);
    }
}
