//! The masks of requests that have a grammar or a thinking budget, made on other threads while the device works.
//!
//! A step waits a moment for its masks, and then goes on without the late ones. A request whose mask
//! took longer than that joins a step only once it has the next, so it delays the others once.

use std::collections::HashMap;
use std::sync::mpsc;
use std::time::{Duration, Instant};

use everyarch_backend_api::{Error, ErrorKind, Masks, Result, TokenId};
use rayon::{ThreadPool, ThreadPoolBuilder};

use super::step_loop::Command;
use crate::Request;
use crate::scheduler::{GuidedDraw, RequestId};
use crate::text::{self, Matcher, ThinkingBudget};

/// A step waits this share of its own time for masks, and at least [`LEAST_PATIENCE`].
const PATIENCE: f64 = 0.25;
const LEAST_PATIENCE: Duration = Duration::from_millis(3);
/// Matchers recurse over their grammars.
const STACK_BYTES: usize = 16 << 20;

/// What decides a request's masks.
pub(super) struct Guidance {
    matcher: Option<Matcher>,
    budget: Option<ThinkingBudget>,
}

impl Guidance {
    pub(super) fn of(request: &Request) -> Option<Box<Self>> {
        let (matcher, budget) =
            (request.grammar.as_ref().map(text::Grammar::matcher), request.thinking_budget.clone());
        (matcher.is_some() || budget.is_some()).then(|| Box::new(Self { matcher, budget }))
    }

    fn next_mask(
        &mut self,
        previous: Option<TokenId>,
        words: &mut [u32],
    ) -> std::result::Result<(), text::Error> {
        match &mut self.matcher {
            Some(matcher) => matcher.next_mask(previous, words)?,
            None => words.fill(u32::MAX),
        }
        if let Some(token) = self.budget.as_mut().and_then(|budget| budget.next_token(previous)) {
            let (word, bit) = (token as usize / 32, 1 << (token % 32));
            // A grammar first has its reply finish a character.
            if words.get(word).is_some_and(|allowed| allowed & bit != 0) {
                words.fill(0);
                words[word] = bit;
            }
        }
        Ok(())
    }
}

enum State {
    /// No step has asked for its first mask.
    Unstarted(Box<Guidance>),
    Making,
    Made(Box<Guidance>, Vec<u32>),
}

struct Guide {
    state: State,
    /// Its last mask took longer to make than a step waits.
    is_slow: bool,
    /// A step gave up on the mask that is being made, perhaps only because the threads were busy.
    is_late: bool,
}

struct Made {
    id: RequestId,
    outcome: Result<(Box<Guidance>, Vec<u32>)>,
    took: Duration,
}

pub(super) struct Guides {
    words: usize,
    by_id: HashMap<RequestId, Guide>,
    /// For quick grammars and for slow ones, so that those cannot hold up these. Started at first use.
    pools: Option<[ThreadPool; 2]>,
    made: (mpsc::Sender<Made>, mpsc::Receiver<Made>),
    wake: mpsc::Sender<Command>,
    patience: Duration,
    /// Requests whose grammar has given up, for the step loop to end.
    pub(super) failed: Vec<(RequestId, Error)>,
}

impl Guides {
    pub(super) fn new(vocabulary: usize, wake: mpsc::Sender<Command>) -> Self {
        let (by_id, pools, failed) = Default::default();
        let (words, made) = (vocabulary.div_ceil(32), mpsc::channel());
        Self { words, by_id, pools, made, wake, patience: LEAST_PATIENCE, failed }
    }

    pub(super) fn add(&mut self, id: RequestId, guidance: Box<Guidance>) {
        self.by_id.insert(id, Guide { state: State::Unstarted(guidance), is_slow: false, is_late: false });
    }

    pub(super) fn remove(&mut self, id: RequestId) {
        self.by_id.remove(&id);
    }

    pub(super) fn is_empty(&self) -> bool {
        self.by_id.is_empty()
    }

    /// Whether a step may count on this request's mask. `is_drawing` is whether the token that the mask
    /// follows is still on the device.
    pub(super) fn may_draw(&mut self, id: RequestId, is_drawing: bool) -> bool {
        let Some(guide) = self.by_id.get(&id) else { return false };
        let is_ready = !is_drawing && matches!(guide.state, State::Made(..));
        let is_quick = !guide.is_slow && !guide.is_late;
        if matches!(guide.state, State::Unstarted(_)) {
            self.advance(id, None);
        }
        is_ready || is_quick
    }

    /// Starts on the mask that follows `token`, or on the first.
    pub(super) fn advance(&mut self, id: RequestId, token: Option<TokenId>) {
        let Some(guide) = self.by_id.get_mut(&id) else { return };
        let (state, words) = (std::mem::replace(&mut guide.state, State::Making), self.words);
        let make = move || {
            let (mut guidance, mut mask) = match state {
                State::Unstarted(guidance) => (guidance, vec![0; words]),
                State::Made(guidance, mask) => (guidance, mask),
                State::Making => return Err(gave_up("a token was drawn without its mask".into())),
            };
            guidance.next_mask(token, &mut mask).map_err(|error| gave_up(error.to_string()))?;
            Ok((guidance, mask))
        };
        let pools = match &mut self.pools {
            Some(pools) => pools,
            none => match start_pools() {
                Ok(pools) => none.insert(pools),
                Err(error) => return self.failed.push((id, error)),
            },
        };
        let (made, wake) = (self.made.0.clone(), self.wake.clone());
        pools[usize::from(guide.is_slow)].spawn_fifo(move || {
            let started = Instant::now();
            let outcome = make();
            // Either fails only if the engine has stopped.
            let _ = made.send(Made { id, outcome, took: started.elapsed() });
            let _ = wake.send(Command::Wake);
        });
    }

    /// Takes in the masks that are done.
    pub(super) fn collect(&mut self) {
        while let Ok(made) = self.made.1.try_recv() {
            self.take(made);
        }
    }

    fn take(&mut self, Made { id, outcome, took }: Made) {
        match (self.by_id.get_mut(&id), outcome) {
            (Some(guide), Ok((guidance, mask))) => {
                let is_slow = took > self.patience;
                *guide = Guide { state: State::Made(guidance, mask), is_slow, is_late: false };
            }
            (Some(_), Err(error)) => {
                self.by_id.remove(&id);
                self.failed.push((id, error));
            }
            (None, _) => {}
        }
    }

    /// Fills the empty `masks` for a step of about `seconds`. Draws that have none are held.
    pub(super) fn masks(&mut self, draws: &[GuidedDraw], seconds: f64, masks: &mut Masks) {
        self.patience =
            LEAST_PATIENCE.max(Duration::try_from_secs_f64(PATIENCE * seconds).unwrap_or_default());
        let deadline = Instant::now() + self.patience;
        for &draw in draws {
            while self.by_id.get(&draw.id).is_some_and(|guide| matches!(guide.state, State::Making))
                && let Ok(made) = self.made.1.recv_timeout(deadline.saturating_duration_since(Instant::now()))
            {
                self.take(made);
            }
            match self.by_id.get_mut(&draw.id) {
                Some(Guide { state: State::Made(_, mask), .. }) => {
                    masks.outputs.push(draw.output);
                    masks.words.extend_from_slice(mask);
                }
                guide => {
                    guide.into_iter().for_each(|guide| guide.is_late = true);
                    masks.held.push(draw.output);
                }
            }
        }
    }
}

fn start_pools() -> Result<[ThreadPool; 2]> {
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let pool = |threads| {
        let builder = ThreadPoolBuilder::new()
            .num_threads(threads)
            .stack_size(STACK_BYTES)
            .thread_name(|_| "everyarch-masks".into());
        builder.build().map_err(|error| {
            Error::new(ErrorKind::OutOfMemory, format!("cannot start the threads for grammars: {error}"))
        })
    };
    Ok([pool((cores / 2).clamp(4, 16))?, pool((cores / 4).clamp(1, 8))?])
}

fn gave_up(message: String) -> Error {
    Error::new(ErrorKind::Unsupported, message)
}
