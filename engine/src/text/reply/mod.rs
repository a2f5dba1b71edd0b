//! A reply, split as it arrives into thinking, content and tool calls, and ended at its stop strings.
//!
//! Every parser here takes one character at a time and never looks back, so the work is linear and
//! the result is the same however the text is cut into pieces.

mod budget;
mod call_object;
mod calls;
mod channels;
mod draft;
mod format;
mod json_value;
mod kinds;
mod marker;
mod part;
mod reader;
mod repair;
mod tagged;
mod thinking;

use std::mem::take;
use std::sync::Arc;

pub use budget::ThinkingBudget;
pub(super) use call_object::CALL_KEYS;
pub(super) use calls::is_in_name;
pub(super) use format::{Body, CallSyntax, Notation, Several, ThinkingSyntax, all_markers, harmony};
pub use format::{ThinkingFormat, ToolFormat};
pub(super) use kinds::{Kinds, Parameters};
pub use part::Part;
pub use reader::{ReplyReader, Stops};
pub(super) use repair::{WORDS, closed_object};
pub use thinking::Thinking;

use super::{StopScanner, Tool};
use calls::{CallParser, Tools};
use channels::Channels;
use draft::Drafts;
use part::Parts;
use thinking::ThinkingSplitter;

/// How a reply parts its thinking from the rest.
#[derive(Clone)]
#[expect(clippy::large_enum_variant, reason = "a reply has only one")]
enum Framing {
    Markers(ThinkingSplitter),
    Channels(Channels),
}

/// Splits the text of one reply: first its thinking, and then an answer of content and calls.
#[derive(Clone)]
pub struct ReplyParser {
    framing: Framing,
    marking: ThinkingFormat,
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
        Self::with_tools(thinking, ThinkingFormat::Tags, format, &[])
    }

    /// The same for a model that may mark its thinking otherwise than with `<think>`, and with the request's tools.
    /// Where a format writes strings without quotes, their schemas give each argument its type. Without one, an
    /// argument is JSON if it can be read as JSON.
    pub fn with_tools(
        thinking: Thinking,
        marking: ThinkingFormat,
        format: Option<ToolFormat>,
        tools: &[Tool],
    ) -> Self {
        let parameters =
            |tool: &Tool| Arc::new(Parameters::new(tool.parameters.as_ref().unwrap_or_default()));
        let tools = Tools::new(tools.iter().map(|tool| (tool.name.clone(), parameters(tool))).collect());
        let (framing, markers) = if marking == ThinkingFormat::Harmony || format == Some(ToolFormat::Harmony)
        {
            (Framing::Channels(Channels::new(thinking)), harmony::MARKERS.into())
        } else {
            let drafts = format.map(|format| Drafts::new(format, tools.clone()));
            let mut markers = if thinking == Thinking::Off { Vec::new() } else { marking.markers().into() };
            markers.extend(format.into_iter().flat_map(|format| format.syntax().markers()));
            (Framing::Markers(ThinkingSplitter::new(thinking, marking.syntax(), drafts)), markers)
        };
        Self {
            framing,
            marking,
            calls: format.map(|format| CallParser::new(format, tools)),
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
        match &mut self.framing {
            Framing::Markers(thinking) => thinking.forget_text(),
            Framing::Channels(channels) => channels.forget_text(),
        }
        self.count = 0;
        if self.calls.as_mut().is_some_and(CallParser::forget_text) {
            let start = parts.iter().rposition(|part| matches!(part, Part::Call { .. })).unwrap_or(0);
            self.resumed = parts.split_off(start);
            self.resumed.retain(|part| matches!(part, Part::Call { .. } | Part::Arguments { .. }));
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
        if let Framing::Markers(thinking) = &mut self.framing {
            thinking.is_unasked = true;
        }
        self
    }

    /// Gives the thinking as content, with its markers.
    #[must_use]
    pub fn with_inline_thinking(mut self) -> Self {
        match &mut self.framing {
            Framing::Markers(thinking) => thinking.inline = true,
            Framing::Channels(channels) => channels.inline = true,
        }
        self
    }

    /// The texts that it must see even where they are special tokens: see [`super::Decoder::showing`].
    pub fn markers(&self) -> Vec<&'static str> {
        self.markers.clone()
    }

    /// Takes the next piece of text, and appends to `parts` what is now certain.
    pub fn push(&mut self, text: &str, parts: &mut Vec<Part>) {
        let (parts, mut found) = (&mut Parts(parts), take(&mut self.resumed));
        match &mut self.framing {
            Framing::Markers(thinking) => {
                let mut answer = String::new();
                text.chars().for_each(|character| thinking.push(character, parts, &mut answer));
                self.answer(&answer, &mut Parts(&mut found));
            }
            Framing::Channels(channels) => {
                text.chars().for_each(|next| channels.push(next, &mut self.calls, &mut Parts(&mut found)));
            }
        }
        self.emit(found, parts);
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
        match &self.framing {
            Framing::Markers(thinking) => thinking.thinking(),
            Framing::Channels(channels) => channels.thinking(),
        }
    }

    /// Whether `marker` would now mark nothing. In a call's arguments it is part of their text.
    fn ignores(&self, marker: &str) -> bool {
        matches!(&self.framing, Framing::Markers(thinking) if thinking.ignores(marker))
            && !self.is_in_arguments()
    }

    fn end(&mut self, is_whole: bool, parts: &mut Vec<Part>) {
        self.push("", parts);
        let (parts, mut found) = (&mut Parts(parts), Vec::new());
        match &mut self.framing {
            Framing::Markers(thinking) => {
                let answer;
                (answer, found) = thinking.finish(is_whole, parts);
                self.answer(&answer, &mut Parts(&mut found));
                self.calls.iter_mut().for_each(|calls| calls.finish(is_whole, &mut Parts(&mut found)));
            }
            Framing::Channels(channels) => channels.finish(is_whole, &mut self.calls, &mut Parts(&mut found)),
        }
        self.emit(found, parts);
        self.release_stops(parts);
    }

    fn answer(&mut self, text: &str, found: &mut Parts) {
        match &mut self.calls {
            Some(calls) => text.chars().for_each(|character| calls.push(character, found)),
            None => found.content(text),
        }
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
                (Part::Reasoning(text), _) => parts.reasoning(&text),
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
