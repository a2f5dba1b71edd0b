//! The thinking of Qwen3 and DeepSeek-R1, which comes first and ends at `</think>`.

use super::draft::Drafts;
use super::marker::MarkerScanner;
use super::{Part, Parts, ToolFormat};

pub(in crate::text) const THINK: &str = "<think>";
pub(in crate::text) const THINK_END: &str = "</think>";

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
        match prompt.trim_end() {
            prompt if prompt.ends_with(THINK) => Self::Begun,
            prompt if prompt.ends_with(THINK_END) => Self::Off,
            _ => Self::Possible,
        }
    }

    /// The same for a text whose turns cannot be told apart, and which may end in the middle of a thought.
    pub fn within(text: &str) -> Self {
        if text.rfind(THINK) > text.rfind(THINK_END) { Self::Begun } else { Self::after(text) }
    }
}

#[derive(Clone)]
enum State {
    /// Nothing has come but white space and the start of `<think>`, which a model may repeat.
    Opening(MarkerScanner),
    Inside(MarkerScanner),
    Answer,
}

#[derive(Clone)]
pub(super) struct ThinkingSplitter {
    state: State,
    begun: bool,
    /// Only line ends have come since a marker. They are its layout, and belong to neither part.
    at_marker: bool,
    drafts: Option<Drafts>,
    /// The thinking is given as content, with its markers and their layout.
    pub(super) inline: bool,
}

impl ThinkingSplitter {
    pub(super) fn new(thinking: Thinking, format: Option<ToolFormat>) -> Self {
        let state = match thinking {
            Thinking::Off => State::Answer,
            _ => State::Opening(MarkerScanner::new(THINK)),
        };
        let begun = thinking == Thinking::Begun;
        Self { state, begun, at_marker: begun, drafts: format.map(Drafts::new), inline: false }
    }

    /// Appends to `answer` what is not thinking.
    pub(super) fn push(&mut self, character: char, parts: &mut Parts, answer: &mut String) {
        self.at_marker &= character == '\n';
        let inline = self.inline;
        let markup = match &mut self.state {
            _ if self.at_marker => Some(character.into()),
            State::Opening(opening) => {
                let mut text = String::new();
                let marker = opening.push(character, |passed| text.push_str(passed));
                let inside = State::Inside(MarkerScanner::new(THINK_END));
                if marker.is_some() {
                    (self.state, self.at_marker) = (inside, true);
                } else if !text.is_empty() {
                    text += &opening.release();
                    self.state = if self.begun { inside } else { State::Answer };
                    text.chars().for_each(|character| self.push(character, parts, answer));
                }
                marker
            }
            State::Inside(closing) => {
                let marker = closing.push(character, |passed| think(passed, &mut self.drafts, inline, parts));
                if marker.is_some() {
                    self.drafts.iter_mut().for_each(|drafts| show(&drafts.release(), inline, parts));
                    (self.state, self.at_marker) = (State::Answer, true);
                }
                marker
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
            State::Answer => return Default::default(),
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
        if let State::Opening(scanner) | State::Inside(scanner) = &mut self.state {
            scanner.forget_text();
        }
        self.drafts.iter_mut().for_each(Drafts::forget_text);
    }

    /// What the text so far means for the text to come.
    pub(super) fn thinking(&self) -> Thinking {
        match self.state {
            State::Opening(_) if !self.begun => Thinking::Possible,
            State::Opening(_) | State::Inside(_) => Thinking::Begun,
            State::Answer => Thinking::Off,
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
