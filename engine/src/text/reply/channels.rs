//! A reply in Harmony: messages whose headers say whether each is thinking, an answer or a call.
//!
//! ```text
//! <|channel|>analysis<|message|>...<|end|><|start|>assistant<|channel|>commentary to=functions.f<|message|>{}<|call|>
//! ```

use std::mem::{replace, take};

use super::calls::{CallParser, is_in_name};
use super::format::harmony::{
    ANALYSIS, CHANNEL, ENDINGS, FUNCTIONS, MARKERS, MESSAGE, RECIPIENT, ROLE, START, WORDS,
};
use super::marker::Lookahead;
use super::{Parts, Thinking};

/// A longer one is no header.
const MAX_HEADER: usize = 512;

#[derive(Clone)]
enum State {
    Header(String),
    /// After the header of a call of this tool, whose arguments have not begun.
    Addressed(String),
    Arguments,
    AfterCall,
    Body {
        is_thought: bool,
        has_text: bool,
    },
}

const CONTENT: State = State::Body { is_thought: false, has_text: false };

#[derive(Clone)]
pub(super) struct Channels {
    state: State,
    /// The text of the header, for as long as it may turn out to be none.
    held: String,
    ending: Lookahead,
    /// How much of that the prompt wrote.
    forgotten: usize,
    /// Whether any content, and any thinking, has gone out. A line end parts the next message from it.
    has_shown: [bool; 2],
    /// All but the calls is given as content, with its markers.
    pub(super) inline: bool,
}

impl Channels {
    /// A reply that may think starts in a header, and any other in the body of a message.
    pub(super) fn new(thinking: Thinking) -> Self {
        let state = match thinking {
            Thinking::Possible => State::Header(String::new()),
            _ => State::Body { is_thought: thinking == Thinking::Begun, has_text: false },
        };
        let (held, ending) = Default::default();
        Self { state, held, ending, forgotten: 0, has_shown: [false; 2], inline: false }
    }

    /// Without `calls`, a call is a message like any other.
    pub(super) fn push(&mut self, character: char, calls: &mut Option<CallParser>, parts: &mut Parts) {
        let rest = match (&mut self.state, calls.as_mut()) {
            (State::Header(header), calls) => {
                header.push(character);
                self.held.push(character);
                if header.ends_with(MESSAGE) {
                    self.state = read(header, calls.as_deref());
                    if matches!(self.state, State::Body { .. }) {
                        self.markup(parts);
                    }
                } else if !may_be_header(header) {
                    self.give_up(parts);
                }
                return;
            }
            (State::Addressed(_), _) if character.is_whitespace() => return self.held.push(character),
            (State::Addressed(name), Some(calls)) if character == '{' => {
                calls.begin_addressed(take(name));
                self.held.clear();
                self.state = State::Arguments;
                character.into()
            }
            (State::Addressed(_), _) => {
                self.give_up(parts);
                character.into()
            }
            (State::Arguments, Some(calls)) => {
                let Some(rest) = calls.take_in_arguments(character, parts) else { return };
                self.state = State::AfterCall;
                rest
            }
            (State::AfterCall, _) if character.is_whitespace() || character == '}' => return,
            (State::AfterCall, _) => {
                self.state = CONTENT;
                character.into()
            }
            _ => {
                let mut passed = String::new();
                let ending = self.ending.push(character, ENDINGS, |character| passed.push(character));
                let passed = self.unforgotten(&passed);
                self.show(passed, parts);
                let Some(ending) = ending else { return };
                self.held = self.unforgotten(&ending).into();
                self.markup(parts);
                // The last marker of the ending is the next header's first.
                self.state = State::Header(ending[ending.rfind('<').unwrap_or(0)..].into());
                return;
            }
        };
        rest.chars().for_each(|character| self.push(character, calls, parts));
    }

    pub(super) fn finish(&mut self, is_whole: bool, calls: &mut Option<CallParser>, parts: &mut Parts) {
        match &self.state {
            State::Addressed(_) if is_whole => "{}".chars().for_each(|brace| self.push(brace, calls, parts)),
            State::Header(header) if is_only_markup(header) => self.markup(parts),
            State::Header(_) | State::Addressed(_) => self.give_up(parts),
            State::Arguments => calls.iter_mut().for_each(|calls| calls.finish(is_whole, parts)),
            State::AfterCall | State::Body { .. } => {
                let (is_markup, held) = (self.ending.has_marker(ENDINGS), self.ending.release());
                let held = self.unforgotten(&held);
                if self.inline || !is_markup {
                    self.show(held, parts);
                }
            }
        }
    }

    pub(super) fn forget_text(&mut self) {
        self.held.clear();
        self.forgotten = self.ending.held().len();
        self.has_shown = [false; 2];
    }

    pub(super) fn thinking(&self) -> Thinking {
        match self.state {
            State::Header(_) => Thinking::Possible,
            State::Body { .. } if self.ending.has_marker(ENDINGS) => Thinking::Possible,
            State::Body { is_thought: true, .. } => Thinking::Begun,
            _ => Thinking::Off,
        }
    }

    fn unforgotten<'a>(&mut self, text: &'a str) -> &'a str {
        let skipped = self.forgotten.min(text.len());
        self.forgotten -= skipped;
        &text[skipped..]
    }

    fn show(&mut self, text: &str, parts: &mut Parts) {
        let State::Body { is_thought, has_text } = &mut self.state else { return };
        if self.inline || text.is_empty() {
            return parts.content(text);
        }
        let is_parted =
            !replace(has_text, true) && replace(&mut self.has_shown[usize::from(*is_thought)], true);
        for text in [if is_parted { "\n" } else { "" }, text] {
            if *is_thought { parts.reasoning(text) } else { parts.content(text) }
        }
    }

    fn markup(&mut self, parts: &mut Parts) {
        let held = take(&mut self.held);
        parts.content(if self.inline { &held } else { "" });
    }

    fn give_up(&mut self, parts: &mut Parts) {
        self.state = CONTENT;
        let held = take(&mut self.held);
        self.show(&held, parts);
    }
}

/// What follows a whole header. The recipient may come before the channel or after it.
fn read(header: &str, calls: Option<&CallParser>) -> State {
    let after = |marker: &str| {
        let text = header.split_once(marker)?.1.trim_start();
        text.split(|character| !is_in_name(character)).next().filter(|word| !word.is_empty())
    };
    // Others, such as `python` and `browser.search`, are tools that the model was trained with and was not given.
    let name = after(RECIPIENT).zip(calls).and_then(|(recipient, calls)| {
        recipient.strip_prefix(FUNCTIONS).or(calls.knows(recipient).then_some(recipient))
    });
    match name.filter(|name| !name.is_empty()) {
        Some(name) => State::Addressed(name.into()),
        None => State::Body { is_thought: after(CHANNEL) == Some(ANALYSIS), has_text: false },
    }
}

fn may_be_header(header: &str) -> bool {
    let text = header.trim_start();
    let fits = |start: &str| text.starts_with(start) || start.starts_with(text);
    header.len() < MAX_HEADER && [START, CHANNEL, MESSAGE, RECIPIENT, ROLE].into_iter().any(fits)
}

/// Whether a header that was cut short has nothing of the model's own.
fn is_only_markup(header: &str) -> bool {
    let words = MARKERS.iter().fold(header.to_owned(), |text, marker| text.replace(marker, " "));
    words != header && words.split_whitespace().all(|word| WORDS.iter().any(|known| known.starts_with(word)))
}
