//! A reply's thinking, which comes first and ends at a marker such as `</think>`.

use super::draft::Drafts;
use super::marker::{Lookahead, MarkerScanner};
use super::{Part, Parts, ThinkingFormat, ThinkingSyntax};

/// Whether a reply starts with thinking.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Thinking {
    /// It does not, and `<think>` is ordinary text.
    #[default]
    Off,
    /// It does if it opens with `<think>`.
    Possible,
    /// It does: the prompt has written `<think>`.
    Begun,
}

impl Thinking {
    /// For the reply to `prompt` of a model that can think. Templates switch thinking on by ending
    /// with `<think>`, and off by ending with an empty pair of markers.
    pub fn after(prompt: &str) -> Self {
        Self::after_in(prompt, ThinkingFormat::Tags)
    }

    /// The same for a text whose turns cannot be told apart, and which may end in the middle of a thought.
    pub fn within(text: &str, format: ThinkingFormat) -> Self {
        let [open, close] = format.markers();
        if text.rfind(open) > text.rfind(close) { Self::Begun } else { Self::after_in(text, format) }
    }

    fn after_in(prompt: &str, format: ThinkingFormat) -> Self {
        match format.markers().map(|marker| prompt.trim_end().ends_with(marker)) {
            [true, _] => Self::Begun,
            [_, true] => Self::Off,
            _ => Self::Possible,
        }
    }
}

#[derive(Clone)]
enum State {
    /// Nothing has come but white space and the start of `<think>`, which a model may repeat.
    Opening(MarkerScanner),
    /// This many bytes of the label have come.
    Label(usize),
    Inside(MarkerScanner),
    /// The answer may have a marker that opens it, and then this ending.
    BeforeAnswer(MarkerScanner, String),
    MarkedAnswer(Lookahead, String),
    Answer,
}

#[derive(Clone)]
pub(super) struct ThinkingSplitter {
    syntax: ThinkingSyntax,
    state: State,
    begun: bool,
    /// The prompt has turned thinking off, so it is not said to be possible. It is still split off if it comes.
    pub(super) is_unasked: bool,
    /// Only line ends have come since a marker. They are its layout, and belong to neither part.
    at_marker: bool,
    drafts: Option<Drafts>,
    /// The thinking is given as content, with its markers and their layout.
    pub(super) inline: bool,
}

impl ThinkingSplitter {
    pub(super) fn new(thinking: Thinking, syntax: ThinkingSyntax, drafts: Option<Drafts>) -> Self {
        let state = match thinking {
            Thinking::Off => State::Answer,
            _ => State::Opening(MarkerScanner::new([syntax.open])),
        };
        let begun = thinking == Thinking::Begun;
        Self { syntax, state, begun, is_unasked: false, at_marker: begun, drafts, inline: false }
    }

    /// Appends to `answer` what is not thinking.
    pub(super) fn push(&mut self, character: char, parts: &mut Parts, answer: &mut String) {
        self.at_marker &= character == '\n';
        let (inline, ThinkingSyntax { label, close, .. }) = (self.inline, self.syntax);
        let inside = || State::Inside(MarkerScanner::new([close]));
        let markup = match &mut self.state {
            _ if self.at_marker => Some(character.into()),
            State::Opening(opening) => {
                let mut text = String::new();
                let marker = opening.push(character, |passed| text.push_str(passed));
                if marker.is_some() {
                    (self.state, self.at_marker) = (State::Label(0), true);
                } else if !text.is_empty() {
                    text += &opening.release();
                    self.state = if self.begun { inside() } else { State::Answer };
                    text.chars().for_each(|character| self.push(character, parts, answer));
                }
                marker.map(|(_, text)| text)
            }
            &mut State::Label(seen) if label[seen..].starts_with(character) => {
                let seen = seen + character.len_utf8();
                self.at_marker = seen == label.len();
                self.state = if self.at_marker { inside() } else { State::Label(seen) };
                self.at_marker.then(|| label.to_owned())
            }
            &mut State::Label(seen) => {
                self.state = inside();
                return label[..seen]
                    .chars()
                    .chain([character])
                    .for_each(|next| self.push(next, parts, answer));
            }
            State::Inside(closing) => {
                let marker = closing.push(character, |passed| think(passed, &mut self.drafts, inline, parts));
                if marker.is_some() {
                    self.drafts.iter_mut().for_each(|drafts| show(&drafts.release(), inline, parts));
                    let marked = |[open, close]: [_; 2]| {
                        State::BeforeAnswer(MarkerScanner::new([open]), format!("{close} $"))
                    };
                    self.state = self.syntax.answer.filter(|_| !inline).map_or(State::Answer, marked);
                    self.at_marker = true;
                }
                marker.map(|(_, text)| text)
            }
            State::BeforeAnswer(opening, ending) => {
                let start = answer.len();
                if opening.push(character, |passed| answer.push_str(passed)).is_some() {
                    self.state = State::MarkedAnswer(Lookahead::default(), std::mem::take(ending));
                    self.at_marker = true;
                } else if answer.len() > start {
                    answer.push_str(&opening.release());
                    self.state = State::Answer;
                }
                None
            }
            State::MarkedAnswer(closing, ending) => {
                closing.push(character, &[ending], |passed| answer.push(passed))
            }
            State::Answer => return answer.push(character),
        };
        if let Some(markup) = markup.filter(|_| inline) {
            parts.content(&markup);
        }
    }

    /// Gives what was held back of the answer. If the reply `is_whole`, also the calls of a thinking that it never closed.
    pub(super) fn finish(&mut self, is_whole: bool, parts: &mut Parts) -> (String, Vec<Part>) {
        let held = match &mut self.state {
            State::Opening(scanner) if !self.begun => return (scanner.release(), Vec::new()),
            State::Opening(scanner) | State::Inside(scanner) => scanner.release(),
            State::Label(_) => String::new(),
            State::BeforeAnswer(scanner, _) => return (scanner.release(), Vec::new()),
            State::MarkedAnswer(closing, ending) if !closing.has_marker(&[ending]) => {
                return (closing.release(), Vec::new());
            }
            State::MarkedAnswer(..) | State::Answer => return Default::default(),
        };
        think(&held, &mut self.drafts, self.inline, parts);
        let (thought, calls) = match &mut self.drafts {
            Some(drafts) if is_whole => drafts.promote(),
            Some(drafts) => (drafts.release(), Vec::new()),
            None => Default::default(),
        };
        show(&thought, self.inline, parts);
        (String::new(), calls)
    }

    pub(super) fn forget_text(&mut self) {
        match &mut self.state {
            State::Opening(scanner) | State::Inside(scanner) | State::BeforeAnswer(scanner, _) => {
                scanner.forget_text()
            }
            State::MarkedAnswer(closing, _) => *closing = Lookahead::default(),
            State::Label(_) | State::Answer => {}
        }
        self.drafts.iter_mut().for_each(Drafts::forget_text);
    }

    /// Whether `marker` is one of thinking that would now be only text.
    pub(super) fn ignores(&self, marker: &str) -> bool {
        match self.state {
            State::Opening(_) if !self.begun => marker == self.syntax.close,
            State::Answer => marker == self.syntax.open || marker == self.syntax.close,
            _ => false,
        }
    }

    /// What the text so far means for the text to come.
    pub(super) fn thinking(&self) -> Thinking {
        match self.state {
            State::Opening(_) if self.is_unasked => Thinking::Off,
            State::Opening(_) if !self.begun => Thinking::Possible,
            State::Opening(_) | State::Label(_) | State::Inside(_) => Thinking::Begun,
            State::BeforeAnswer(..) | State::MarkedAnswer(..) | State::Answer => Thinking::Off,
        }
    }
}

fn think(text: &str, drafts: &mut Option<Drafts>, inline: bool, parts: &mut Parts) {
    match drafts {
        Some(drafts) => {
            text.chars().for_each(|next| drafts.push(next, &mut |text| show(text, inline, parts)))
        }
        None => show(text, inline, parts),
    }
}

fn show(thought: &str, inline: bool, parts: &mut Parts) {
    if inline { parts.content(thought) } else { parts.reasoning(thought) }
}
