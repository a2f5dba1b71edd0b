//! The scheduler over a fake device, against each request run alone with no cache at all.

mod admission;
mod allocation;
mod behaviour;
mod caching;
mod chats;
mod device;
mod long_rope;
mod pacing;
mod properties;
mod room;
mod states;
mod windows;

use std::collections::{BTreeMap, HashSet};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use everyarch_backend_api::{BLOCK_TOKENS, Cache, Limits, Step, TokenId};

use self::device::{Context, END, FakeDevice, POISON, VOCABULARY};
use super::{NotFinite, RequestId, Scheduler};
use crate::request::{Rules, ValidRequest};
use crate::{Cost, FinishReason, Logprobs, Request, Update, Work};

type Answer = Vec<Result<Update, NotFinite>>;

fn limits(tokens: usize, sequences: usize, blocks: usize) -> Limits {
    Limits { tokens, sequences, outputs: sequences, context: blocks * BLOCK_TOKENS, blocks }
}

/// 10 ms for the weights, 1 ms a token, and as much again for each 1,000 of context.
fn cost(work: &Work) -> f64 {
    0.01 + 1e-3 * work.tokens as f64 + 1e-6 * work.pairs as f64
}

/// [`cost`] on a device whose tiles end at these counts of tokens.
#[derive(Default)]
struct Tiled(Vec<usize>);

impl Cost for Tiled {
    fn seconds(&self, work: &Work) -> f64 {
        cost(work)
    }

    fn tile_ends(&self) -> &[usize] {
        &self.0
    }
}

/// A request that runs to `max_tokens`, and shares no prefix.
fn request(prompt_len: usize, max_tokens: usize) -> Request {
    static SALTS: AtomicUsize = AtomicUsize::new(0);
    let prompt = (0..prompt_len).map(|index| (index * 7 + max_tokens) as u32 % POISON).collect();
    Request {
        max_tokens: Some(max_tokens),
        ignore_eos: true,
        seed: Some(prompt_len as u64),
        cache_salt: Some(SALTS.fetch_add(1, Ordering::Relaxed).to_string()),
        ..Request::new(prompt)
    }
}

/// Requests with the same `salt` and `max_tokens` start alike.
fn salted(salt: &str, prompt_len: usize, max_tokens: usize) -> Request {
    Request { cache_salt: Some(salt.into()), ..request(prompt_len, max_tokens) }
}

fn valid(request: &Request, limits: &Limits) -> ValidRequest {
    let rules =
        Rules { vocabulary: VOCABULARY, context: limits.context, end_tokens: vec![END], prefix_cache: true };
    rules.check(request.clone(), 0).unwrap()
}

/// What a request must be told.
fn alone(request: &Request, short_context: usize) -> Answer {
    let mut tokens = request.prompt.clone();
    let max_tokens = request.max_tokens.unwrap();
    let read =
        if max_tokens > 0 { tokens.len() } else { request.prompt_logprobs.map_or(0, |_| tokens.len() - 1) };
    if tokens[..read].contains(&POISON) {
        return vec![Err(NotFinite)];
    }
    let logprobs = |context: Context, token| Logprobs { token, logprob: context.logprob(token), top: vec![] };
    let is_long = tokens.len() > short_context;
    let scores = (1..tokens.len())
        .map(|position| logprobs(Context::of(&tokens[..position], is_long), tokens[position]));
    let mut prompt_logprobs = request.prompt_logprobs.map(|_| scores.collect());
    if max_tokens == 0 {
        return vec![Ok(Update { prompt_logprobs, finish: Some(FinishReason::Length), ..Update::default() })];
    }

    let mut answer = Vec::new();
    loop {
        let counts = (request.prompt.clone(), tokens[request.prompt.len()..].to_vec());
        let counts = (request.presence_penalty != 0.0).then_some(&counts);
        let forbid_end = !request.ignore_eos && answer.len() < request.min_tokens;
        let context = Context::of(&tokens, tokens.len() > short_context);
        let token = context.draw(request.seed.unwrap(), counts, forbid_end);
        let finish = match token == END && !request.ignore_eos {
            true => Some(FinishReason::End),
            false => (answer.len() + 1 == max_tokens).then_some(FinishReason::Length),
        };
        let logprobs = request.logprobs.map(|_| logprobs(context, token));
        answer.push(Ok(Update {
            prompt_logprobs: prompt_logprobs.take(),
            token: Some(token),
            logprobs,
            finish,
            cached_tokens: None,
        }));
        tokens.push(token);
        if finish.is_some() {
            return answer;
        }
    }
}

fn is_unlucky(luck: &mut u64) -> bool {
    *luck += 1;
    device::hash(*luck).is_multiple_of(3)
}

/// A scheduler and a fake device, checked after every move.
struct Rig {
    scheduler: Scheduler,
    device: FakeDevice,
    cost: Tiled,
    step: Step,
    prefix_cache: bool,
    requests: Vec<Request>,
    heard: Vec<Answer>,
    /// How much each cancelled request had heard by then.
    cancelled: BTreeMap<usize, usize>,
    /// What each request was told came from the cache.
    cached: BTreeMap<usize, usize>,
    /// Decides which masks are late.
    luck: u64,
    /// Where each request's last step ended, and how many preemptions there had been before that step.
    ends: BTreeMap<RequestId, (usize, u64)>,
}

impl Rig {
    fn new(limits: Limits) -> Self {
        Self::with_caches(limits, &[Cache::FULL])
    }

    /// Its pace holds nothing back.
    fn with_caches(limits: Limits, caches: &[Cache]) -> Self {
        let scheduler = Scheduler::new(limits, caches, Some(Duration::from_secs(1000)), limits.blocks);
        let (step, requests, heard, cancelled, cached, luck, ends) = Default::default();
        Self {
            scheduler,
            device: FakeDevice::new(limits, caches),
            cost: Tiled::default(),
            step,
            prefix_cache: true,
            requests,
            heard,
            cancelled,
            cached,
            luck,
            ends,
        }
    }

    fn paced(limits: Limits, milliseconds: Option<u64>) -> Self {
        let mut rig = Self::new(limits);
        rig.scheduler.itl_target = milliseconds.map(Duration::from_millis);
        rig
    }

    /// A freed block may still have the right bytes, so each request must be seen to hold the keys that its steps name.
    fn check(&self) {
        self.scheduler.check();
        for step in self.device.steps() {
            for (index, sequence) in step.sequences.iter().enumerate() {
                let tables = &self.scheduler.slots[sequence.slot].tables;
                let held: HashSet<_> = tables.entries().flatten().collect();
                assert!(
                    self.device.blocks(step, index, false).iter().all(|(block, _)| held.contains(block)),
                    "a freed block is in flight"
                );
            }
        }
    }

    /// Only a preemption, or the change to LongRoPE's long frequencies, makes a position run again.
    fn check_positions(&mut self) {
        let Scheduler { slots, totals, short_context, .. } = &self.scheduler;
        for sequence in &self.step.sequences {
            let id = slots[sequence.slot].progress.id;
            assert!(sequence.long_rope || sequence.end() <= *short_context);
            if let Some((end, preemptions)) = self.ends.insert(id, (sequence.end(), totals.preemptions)) {
                let may_restart = preemptions < totals.preemptions || end == *short_context;
                assert!(sequence.position as usize == end || may_restart, "a position runs twice");
            }
        }
    }

    fn hear(&mut self, events: Vec<super::Event>) {
        self.check();
        for (RequestId(id), mut outcome) in events {
            let index = id as usize;
            if let Ok(update) = &mut outcome {
                assert_eq!(update.cached_tokens.is_some(), self.heard[index].is_empty());
                self.cached.extend(update.cached_tokens.take().map(|tokens| (index, tokens)));
            }
            self.heard[index].push(outcome);
        }
    }

    /// The tokens that a request has heard.
    fn reply(&self, index: usize) -> impl Iterator<Item = TokenId> {
        self.heard[index].iter().flatten().filter_map(|update| update.token)
    }

    /// One round of the step loop.
    fn round(&mut self) {
        while self.plan() {}
        self.commit();
    }

    /// The new tokens of each sequence of the last step.
    fn rows(&self) -> Vec<usize> {
        self.step.sequences.iter().map(|sequence| sequence.rows.len()).collect()
    }

    /// Plans a step and commits it.
    fn step(&mut self) -> Work {
        assert!(self.plan());
        self.commit();
        Work::of(&self.step, self.scheduler.caches.window())
    }

    fn add(&mut self, request: Request) {
        let mut events = Vec::new();
        let id = RequestId(self.requests.len() as u64);
        let mut valid = valid(&request, &self.scheduler.limits);
        valid.chain.take_if(|_| !self.prefix_cache);
        self.scheduler.add(id, valid, &mut events);
        self.requests.push(request);
        self.heard.push(Vec::new());
        self.hear(events);
    }

    fn cancel(&mut self, index: usize) {
        self.scheduler.cancel(RequestId(index as u64));
        self.check();
        self.cancelled.entry(index).or_insert(self.heard[index].len());
    }

    /// Gives the pool room for this many blocks, and lets `spare` empty ones keep their memory.
    fn make_room(&mut self, blocks: usize, spare: usize) {
        self.scheduler.set_room(blocks);
        self.scheduler.discard(spare, &mut |run| self.device.discard(run));
        self.check();
        assert_eq!(self.scheduler.resident_blocks(), self.device.resident());
        assert!(self.scheduler.steps_in_flight() > 0 || self.device.resident() <= blocks);
    }

    /// Plans as the step loop does. A third of the masks are expected late, and a third of the rest are.
    fn plan(&mut self) -> bool {
        let mut was_refused = false;
        let luck = &mut self.luck;
        let planned = self.scheduler.plan(&mut self.step, &self.cost, &mut |_, _| {
            let refused = is_unlucky(luck);
            was_refused |= refused;
            !refused
        });
        self.check();
        let can_run = self.scheduler.steps_in_flight() > 0
            || self.scheduler.is_idle()
            || was_refused
            || self.scheduler.starved().is_some();
        assert!(can_run, "nothing can run");
        if planned {
            self.device.forward(&self.step);
            self.check();
            self.check_positions();
            let draws = self.scheduler.guided_draws().to_vec();
            if !draws.is_empty() && self.scheduler.steps_in_flight() > 1 {
                self.commit();
            }
            let late: Vec<_> =
                draws.iter().map(|draw| draw.output).filter(|_| is_unlucky(&mut self.luck)).collect();
            self.scheduler.hold(&late);
            late.into_iter().for_each(|output| self.device.hold(output));
        }
        planned
    }

    fn commit(&mut self) {
        if self.scheduler.steps_in_flight() > 0 {
            let mut events = Vec::new();
            self.scheduler.commit(&self.device.wait(), &mut events);
            self.hear(events);
        }
    }

    /// Runs a request by itself, and gives how much of it the cache had.
    fn cached_of(&mut self, request: Request) -> usize {
        self.add(request);
        self.finish();
        self.cached[&(self.requests.len() - 1)]
    }

    /// Runs to the end with two steps in flight, and compares every answer.
    fn finish(&mut self) {
        for _ in 0..100_000 {
            self.round();
            if self.scheduler.is_idle() {
                break;
            }
        }
        assert!(self.scheduler.is_idle(), "it makes no progress");
        assert_eq!(self.scheduler.stats().kv_tokens, 0);
        for (index, (request, heard)) in self.requests.iter().zip(&self.heard).enumerate() {
            let mut expected = alone(request, self.scheduler.short_context);
            expected.truncate(self.cancelled.get(&index).copied().unwrap_or(usize::MAX));
            assert_eq!(heard, &expected, "request {index}");
        }
    }
}
