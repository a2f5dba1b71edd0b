//! Random chats with a recurrent model, in a pool that holds few of the snapshots that they leave.

use std::cell::Cell;

use everyarch_backend_api::{Cache, CacheKind, Limits, TokenId};
use proptest::prelude::*;

use super::device::{END, hash};
use super::properties::runner;
use super::{Rig, limits};
use crate::Request;

const PARTS: usize = 24;
const STATES_PER_CHAT: usize = 10;
const CONTEXT: usize = 4096;
/// Tokens of a template like Qwen's. Two newlines are one token.
const ASSISTANT: TokenId = 30;
const THINK: TokenId = 31;
const NEWLINE: TokenId = 32;
const NEWLINES: TokenId = 33;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Template {
    KeepsReplies,
    /// Thinking stays only until the user next speaks.
    DropsThinking,
    /// The same, with a client that never sends thinking back.
    GetsNoThinking,
}

#[derive(Clone, Copy, Debug)]
enum Ending {
    StopToken,
    Length,
    /// By a stop string or a client that hangs up. So many of the last tokens are not kept.
    Cancel(usize),
}

#[derive(Clone, Copy, Debug)]
struct Turn {
    is_from_user: bool,
    message: usize,
    reply: usize,
    ending: Ending,
}

struct Chat {
    template: Template,
    /// The next is last.
    turns: Vec<Turn>,
    /// All that has been said, with and without the thinking since the user last spoke.
    text: Vec<TokenId>,
    plain: Vec<TokenId>,
    /// Each earlier prompt, with what was kept of its reply.
    earlier: Vec<Vec<TokenId>>,
    open: Option<(usize, Turn)>,
}

fn words(count: usize, seed: usize) -> impl Iterator<Item = TokenId> + Clone {
    (0..count).map(move |index| 1 + (hash((seed, index)) % 20) as TokenId)
}

impl Chat {
    fn ask(&mut self, rig: &mut Rig, turn: Turn) {
        if turn.is_from_user && self.template != Template::KeepsReplies {
            self.text.clone_from(&self.plain);
        }
        let number = rig.requests.len();
        let message = words(turn.message, number + 1).chain([ASSISTANT]);
        self.text.extend(message.clone());
        self.plain.extend(message);
        rig.add(Request {
            max_tokens: Some(turn.reply + if matches!(turn.ending, Ending::Length) { 0 } else { 40 }),
            min_tokens: turn.reply,
            ignore_eos: !matches!(turn.ending, Ending::StopToken),
            seed: Some(number as u64),
            ..Request::new([&self.text[..], &[THINK, NEWLINE]].concat())
        });
        self.open = Some((number, turn));
    }

    /// Takes in a reply once it has ended, and gives how many shared tokens its prompt recomputed.
    fn listen(&mut self, rig: &mut Rig) -> Option<usize> {
        let (number, turn) = self.open?;
        let mut reply: Vec<_> = rig.reply(number).collect();
        match turn.ending {
            Ending::Cancel(lost) if reply.len() >= turn.reply => {
                rig.cancel(number);
                reply.truncate(reply.len().saturating_sub(lost));
            }
            _ => _ = rig.heard[number].last()?.as_ref().unwrap().finish?,
        }
        let prompt = &rig.requests[number].prompt;
        let common = |other: &Vec<_>| prompt.iter().zip(other).take_while(|(a, b)| a == b).count();
        let shared = self.earlier.iter().map(common).max().unwrap_or(0);
        self.earlier.push([&prompt[..], &reply].concat());

        // A parser leaves no opening of thinking in an answer.
        let answer: Vec<_> =
            reply[reply.len() / 2..].iter().copied().filter(|&token| token != THINK).collect();
        self.plain.extend(answer.iter().chain(&[END]));
        self.text.extend(match self.template {
            Template::GetsNoThinking => [&[THINK, NEWLINES], &answer[..], &[END]].concat(),
            _ => [&[THINK, NEWLINE], &reply[..], &[END]].concat(),
        });
        self.open = None;
        Some(shared.saturating_sub(rig.cached[&number]))
    }
}

fn any_chat() -> impl Strategy<Value = (Template, Vec<Turn>)> {
    let length = || prop_oneof![1..30usize, 1..130usize];
    let ending =
        prop_oneof![Just(Ending::StopToken), Just(Ending::Length), (0..32usize).prop_map(Ending::Cancel)];
    let turn = (prop::bool::weighted(0.2), length(), length(), ending)
        .prop_map(|(is_from_user, message, reply, ending)| Turn { is_from_user, message, reply, ending });
    let templates = vec![Template::KeepsReplies, Template::DropsThinking, Template::GetsNoThinking];
    (prop::sample::select(templates), prop::collection::vec(turn, 2..20))
}

#[test]
fn the_next_turn_recomputes_at_most_64_tokens_of_what_it_shares() {
    let caches = [Cache::FULL, Cache { kind: CacheKind::State, parts: PARTS }];
    let (worst, full_pools) = (Cell::new(0), Cell::new(0));
    let setting = (prop::collection::vec(any_chat(), 1..4), 0..200usize, prop_oneof![8..64usize, Just(512)]);
    let outcome = runner(60).run(&setting, |(chats, system, step_tokens)| {
        let blocks = chats.len() * (STATES_PER_CHAT * PARTS + CONTEXT / 16);
        let mut rig =
            Rig::with_caches(Limits { context: CONTEXT, ..limits(step_tokens, 8, blocks) }, &caches);
        let start = |(template, turns)| {
            let text: Vec<_> = words(system, 0).collect();
            Chat { template, turns, plain: text.clone(), text, earlier: Vec::new(), open: None }
        };
        let mut chats: Vec<_> = chats.into_iter().map(start).collect();
        while chats.iter().any(|chat| chat.open.is_some() || !chat.turns.is_empty()) {
            while rig.plan() {}
            for chat in &mut chats {
                let recomputed = chat.listen(&mut rig).unwrap_or(0);
                prop_assert!(recomputed <= 64, "{recomputed} tokens in turn {}", chat.earlier.len());
                worst.set(worst.get().max(recomputed));
                if chat.open.is_none()
                    && let Some(turn) = chat.turns.pop()
                {
                    chat.ask(&mut rig, turn);
                }
            }
            rig.commit();
        }
        full_pools.set(full_pools.get() + usize::from(rig.scheduler.caches.pool.idle() > blocks * 3 / 4));
        rig.finish();
        Ok(())
    });
    outcome.unwrap();
    assert!(
        worst.get() > 48 && full_pools.get() > 20,
        "too easy: {worst:?} tokens, {full_pools:?} pools filled"
    );
}
