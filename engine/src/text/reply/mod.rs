//! A reply, split as it arrives into thinking, content and tool calls, and ended at its stop strings.
//!
//! Every parser here takes one character at a time and never looks back, so the work is linear and
//! the result is the same however the text is cut into pieces.

mod budget;
mod call_object;
mod calls;
mod draft;
mod format;
mod json_value;
mod marker;
mod part;
mod reader;
mod thinking;

use std::mem::take;

pub use budget::ThinkingBudget;
pub(super) use call_object::CALL_KEYS;
pub(super) use calls::is_in_name;
pub(super) use format::{Body, CallSyntax, Several, ThinkingSyntax, all_markers};
pub use format::{ThinkingFormat, ToolFormat};
pub use part::Part;
pub use reader::{ReplyReader, Stops};
pub use thinking::Thinking;

use super::StopScanner;
use calls::CallParser;
use part::Parts;
use thinking::ThinkingSplitter;

/// Splits the text of one reply: first its thinking, and then an answer of content and calls.
#[derive(Clone)]
pub struct ReplyParser {
    thinking: ThinkingSplitter,
    calls: Option<CallParser>,
    /// Sees the answer's content, so a stop string cuts neither the thinking nor a call.
    stops: Option<StopScanner>,
    stops_are_armed: bool,
    stop: Option<String>,
    count: usize,
    /// The call that the prompt began, which the first parts repeat so that it is whole.
    resumed: Vec<Part>,
    markers: Vec<&'static str>,
}

impl ReplyParser {
    /// Without a `format`, all that follows the thinking is content.
    pub fn new(thinking: Thinking, format: Option<ToolFormat>) -> Self {
        Self::with_formats(thinking, ThinkingFormat::Tags, format)
    }

    /// The same for a model that may mark its thinking otherwise than with `<think>`.
    pub fn with_formats(thinking: Thinking, marking: ThinkingFormat, format: Option<ToolFormat>) -> Self {
        let mut markers = if thinking == Thinking::Off { Vec::new() } else { marking.markers().into() };
        markers.extend(format.into_iter().flat_map(|format| format.syntax().markers()));
        Self {
            thinking: ThinkingSplitter::new(thinking, marking.syntax(), format),
            calls: format.map(CallParser::new),
            stops: None,
            stops_are_armed: true,
            stop: None,
            count: 0,
            resumed: Vec::new(),
            markers,
        }
    }

    /// Goes on from `text`, which the prompt has written of the reply. None of it is given again, but for a call
    /// that it leaves unfinished.
    #[must_use]
    pub fn after(mut self, text: &str) -> Self {
        let mut parts = Vec::new();
        self.push(text, &mut parts);
        self.thinking.forget_text();
        self.count = 0;
        if self.calls.as_mut().is_some_and(CallParser::forget_text) {
            let start = parts.iter().rposition(|part| matches!(part, Part::Call { .. })).unwrap_or(0);
            self.resumed = parts.split_off(start);
            for part in &mut self.resumed {
                if let Part::Call { index, .. } | Part::Arguments { index, .. } = part {
                    *index = 0;
                }
            }
        }
        self
    }

    /// For a reply whose thinking is possible, although its prompt has turned it off.
    pub(super) fn unasked(mut self) -> Self {
        self.thinking.is_unasked = true;
        self
    }

    /// Gives the thinking as content, with its markers.
    #[must_use]
    pub fn with_inline_thinking(mut self) -> Self {
        self.thinking.inline = true;
        self
    }

    /// The texts that it must see even where they are special tokens: see [`super::Decoder::showing`].
    pub fn markers(&self) -> Vec<&'static str> {
        self.markers.clone()
    }

    /// Takes the next piece of text, and appends to `parts` what is now certain.
    pub fn push(&mut self, text: &str, parts: &mut Vec<Part>) {
        let (parts, resumed, mut answer) = (&mut Parts(parts), take(&mut self.resumed), String::new());
        self.emit(resumed, parts);
        text.chars().for_each(|character| self.thinking.push(character, parts, &mut answer));
        self.answer(answer, false, parts);
    }

    /// Ends a reply that the model ended, and appends what was held back.
    pub fn finish(&mut self, parts: &mut Vec<Part>) {
        self.end(true, parts);
    }

    /// The same for one that a limit cut short, so a call in its thinking may have been only a thought.
    pub fn cut(&mut self, parts: &mut Vec<Part>) {
        self.end(false, parts);
    }

    /// How many tool calls have begun.
    pub fn calls(&self) -> usize {
        self.count
    }

    /// Whether the text so far ends inside a call's arguments.
    pub fn is_in_arguments(&self) -> bool {
        self.calls.as_ref().is_some_and(CallParser::is_in_arguments)
    }

    /// Whether the text so far ends inside the thinking.
    pub fn is_thinking(&self) -> bool {
        self.thinking() == Thinking::Begun
    }

    /// Whether the rest of the reply starts with thinking.
    pub fn thinking(&self) -> Thinking {
        self.thinking.thinking()
    }

    fn end(&mut self, is_whole: bool, parts: &mut Vec<Part>) {
        self.push("", parts);
        let parts = &mut Parts(parts);
        let (answer, unclosed_calls) = self.thinking.finish(is_whole, parts);
        self.emit(unclosed_calls, parts);
        self.answer(answer, true, parts);
        self.release_stops(parts);
    }

    fn answer(&mut self, text: String, is_last: bool, parts: &mut Parts) {
        let Some(calls) = &mut self.calls else { return self.emit([Part::Content(text)], parts) };
        let mut found = Vec::new();
        text.chars().for_each(|character| calls.push(character, &mut Parts(&mut found)));
        if is_last {
            calls.finish(&mut Parts(&mut found));
        }
        self.emit(found, parts);
    }

    /// Passes the answer's parts on, up to a stop string.
    fn emit(&mut self, found: impl IntoIterator<Item = Part>, parts: &mut Parts) {
        for part in found {
            match (part, &mut self.stops) {
                _ if self.stop.is_some() => return,
                (Part::Content(text), Some(stops)) => {
                    let mut shown = String::new();
                    self.stop = stops.push(&text, self.stops_are_armed, &mut shown).map(str::to_owned);
                    parts.content(&shown);
                }
                (Part::Content(text), None) => parts.content(&text),
                (Part::Arguments { index, text }, _) => parts.arguments(index, &text),
                (call, _) => {
                    self.release_stops(parts);
                    self.count += 1;
                    parts.0.push(call);
                }
            }
        }
    }

    fn release_stops(&mut self, parts: &mut Parts) {
        let mut held = String::new();
        self.stops.iter_mut().for_each(|stops| stops.finish(&mut held));
        parts.content(&held);
    }
}
