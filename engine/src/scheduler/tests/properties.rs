//! Random arrivals, cancels, shared prefixes, late masks, kinds of cache, LongRoPE, paces, pools and room for them.

use std::cell::Cell;
use std::time::Duration;

use everyarch_backend_api::{Cache, CacheKind, Limits};
use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::{RngSeed, TestRunner};

use super::device::POISON;
use super::{Rig, limits};
use crate::scheduler::Scheduler;
use crate::text::Grammar;
use crate::{KvPool, Request};

#[derive(Clone, Debug)]
enum Move {
    /// This many times, as for `n`.
    Add(Box<Request>, usize),
    /// An earlier request's prompt and reply, as the next turn of a chat.
    Continue(Index),
    ResetCache,
    /// For this many blocks, of which so many may be spare.
    Room(usize, usize),
    Cancel(Index),
    Plan,
    Commit,
    /// This many rounds of the step loop.
    Run(usize),
}

/// One to three kinds, in any order.
fn any_caches() -> impl Strategy<Value = Vec<Cache>> {
    let all = (2..70usize, any::<[usize; 3]>()).prop_map(|(keys, parts)| {
        let kinds = [CacheKind::Full, CacheKind::Window(keys), CacheKind::State];
        kinds
            .into_iter()
            .zip(parts)
            .map(|(kind, parts)| Cache { kind, parts: 1 + parts % 3 })
            .collect::<Vec<_>>()
    });
    all.prop_flat_map(|all| prop::sample::subsequence(all, 1..=3).prop_shuffle())
}

fn any_limits(caches: Vec<Cache>) -> impl Strategy<Value = Limits> {
    let least = KvPool::of_tokens(&caches, 1).blocks();
    let parts: usize = caches.iter().map(|cache| cache.parts).sum();
    (1..6usize, 0..40usize, 0..8usize, least..least + 13 * parts).prop_map(
        move |(sequences, more_tokens, more_outputs, blocks)| Limits {
            outputs: sequences + more_outputs,
            context: KvPool::new(&caches, blocks).longest_request().min(260),
            ..limits(sequences + more_tokens, sequences, blocks)
        },
    )
}

/// A request that fits `context`, now and then exactly.
fn any_request(context: usize) -> impl Strategy<Value = Request> {
    // Of two tokens, and nearly all the first, so that prefixes are shared and part ways anywhere.
    let prompt = prop_oneof![1 => 1..=context.min(24), 1 => 1..=context.min(70), 1 => 1..=context]
        .prop_flat_map(|length| prop::collection::vec(prop_oneof![40 => Just(1), 1 => Just(2)], length));
    let max_tokens = prop_oneof![1 => 0..3usize, 5 => 0..70usize, 1 => Just(usize::MAX)];
    let poison = prop::option::weighted(0.05, any::<Index>());
    (prompt, max_tokens, 0..20usize, any::<[bool; 7]>(), any::<u64>(), poison).prop_map(
        move |(mut prompt, max_tokens, min_tokens, choices, seed, poison)| {
            let [ignore_eos, penalty, logprobs, scores, rare, guided, salted] = choices;
            let guided = guided && rare;
            if let Some(index) = poison {
                *index.get_mut(&mut prompt) = POISON;
            }
            let max_tokens = max_tokens.min(context - prompt.len());
            Request {
                max_tokens: Some(max_tokens),
                min_tokens: if guided { 0 } else { min_tokens.min(max_tokens) },
                ignore_eos: ignore_eos && !guided,
                grammar: guided.then(|| Grammar::scripted(|_, _| Ok(()))),
                cache_salt: (salted && !rare).then(|| "salt".into()),
                presence_penalty: if penalty { 0.5 } else { 0.0 },
                logprobs: logprobs.then_some(0),
                prompt_logprobs: (scores && rare).then_some(0),
                seed: Some(seed),
                ..Request::new(prompt)
            }
        },
    )
}

fn any_history(caches: Vec<Cache>) -> impl Strategy<Value = (Vec<Cache>, Limits, Vec<Move>)> {
    any_limits(caches.clone()).prop_flat_map(move |limits| {
        let any_move = prop_oneof![
            12 => (any_request(limits.context), 1..4usize).prop_map(|(request, n)| Move::Add(Box::new(request), n)),
            3 => any::<Index>().prop_map(Move::Continue),
            1 => Just(Move::ResetCache),
            3 => (0..2 * limits.blocks, 0..3usize).prop_map(|(blocks, spare)| Move::Room(blocks, spare)),
            8 => any::<Index>().prop_map(Move::Cancel),
            12 => Just(Move::Plan),
            12 => Just(Move::Commit),
            8 => (1..25usize).prop_map(Move::Run),
        ];
        (Just(caches.clone()), Just(limits), prop::collection::vec(any_move, 1..60))
    })
}

fn play(rig: &mut Rig, next: Move) {
    match next {
        Move::Add(request, n) => {
            (0..n as u64).for_each(|seed| rig.add(Request { seed: Some(seed), ..*request.clone() }))
        }
        Move::Cancel(_) | Move::Continue(_) if rig.requests.is_empty() => {}
        // Among the newest, which are likelier to be open.
        Move::Cancel(index) => rig.cancel(rig.requests.len() - 1 - index.index(rig.requests.len().min(8))),
        Move::Continue(index) => {
            let index = index.index(rig.requests.len());
            let mut request = rig.requests[index].clone();
            request.prompt.extend(rig.reply(index));
            let room = rig.scheduler.limits.context - request.prompt.len();
            (request.max_tokens, request.min_tokens) = (request.max_tokens.min(Some(room)), 0);
            rig.add(request);
        }
        Move::ResetCache => rig.scheduler.reset_prefix_cache(),
        Move::Room(blocks, spare) => rig.make_room(blocks, spare),
        Move::Plan => _ = rig.plan(),
        Move::Commit => rig.commit(),
        Move::Run(rounds) => (0..rounds).for_each(|_| rig.round()),
    }
}

#[test]
fn every_request_hears_what_it_would_alone() {
    play_histories(Just(vec![Cache::FULL]));
}

#[test]
fn every_request_hears_what_it_would_alone_with_mixed_kinds_of_cache() {
    play_histories(any_caches());
}

#[test]
fn every_request_hears_what_it_would_alone_with_a_state_of_many_blocks() {
    play_histories((4..9usize).prop_map(|parts| vec![Cache::FULL, Cache { kind: CacheKind::State, parts }]));
}

/// `EVERYARCH_TEST_SEED` tries other cases.
pub(super) fn runner(cases: u32) -> TestRunner {
    let seed = std::env::var("EVERYARCH_TEST_SEED").map_or(0, |seed| seed.parse().unwrap());
    let (rng_seed, failure_persistence) = (RngSeed::Fixed(seed), None);
    TestRunner::new(ProptestConfig { cases, rng_seed, failure_persistence, ..ProptestConfig::default() })
}

fn play_histories(caches: impl Strategy<Value = Vec<Cache>>) {
    let (hits, preemptions) = (Cell::new(0), Cell::new(0));
    let setting = (
        caches.prop_flat_map(any_history),
        prop::option::of(1..40u64),
        0..14usize,
        1..60usize,
        prop::option::weighted(0.2, 1..100usize),
        prop::option::of(prop::collection::btree_set(1..70usize, 1..12)),
    );
    let outcome = runner(1500).run(
        &setting,
        |((caches, limits, moves), target, idle_blocks, usual_reply, short_context, tile_ends)| {
            let mut rig = Rig::with_caches(limits, &caches);
            rig.scheduler = Scheduler::new(limits, &caches, target.map(Duration::from_millis), idle_blocks);
            rig.scheduler.short_context = short_context.unwrap_or(usize::MAX);
            rig.cost.0.extend(tile_ends.into_iter().flatten());
            (0..128).for_each(|_| rig.scheduler.lengths.record(usual_reply));
            moves.into_iter().for_each(|next| play(&mut rig, next));
            rig.make_room(limits.blocks, 0);
            rig.finish();
            let stats = rig.scheduler.stats();
            let tokens = rig.heard.iter().flatten().flatten().filter(|update| update.token.is_some()).count();
            prop_assert_eq!(stats.generated_tokens, tokens as u64);
            prop_assert_eq!(stats.prefix_hits, rig.cached.values().sum::<usize>() as u64);
            prop_assert_eq!(stats.work.tokens, rig.device.rows as u64);
            hits.set(hits.get() + usize::from(stats.prefix_hits > 0));
            preemptions.set(preemptions.get() + usize::from(stats.preemptions > 0));
            Ok(())
        },
    );
    outcome.unwrap();
    assert!(hits.get() > 300 && preemptions.get() > 100, "too easy: {hits:?} hit, {preemptions:?} preempted");
}
