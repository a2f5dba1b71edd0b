//! A reply's parts, sorted into a choice's text, its thinking and its tool calls.

use everyarch_engine::text::{Part, ReplyParser, Thinking};
use serde::Serialize;
use utoipa::ToSchema;

use crate::http::middleware::request_id;

/// How a reply is read. By default it is all text, which goes on from the prompt's.
#[derive(Clone)]
pub(crate) struct Splitting {
    pub(crate) parser: ReplyParser,
    /// The reply is a text of its own, so a space that the tokenizer puts before every text is no part of it.
    pub(crate) starts_a_text: bool,
    pub(crate) shows_reasoning: bool,
    pub(crate) calls: CallRules,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct CallRules {
    pub(crate) at_most_one: bool,
    pub(crate) forced: bool,
    pub(crate) id_length: Option<usize>,
}

impl Default for Splitting {
    fn default() -> Self {
        let parser = ReplyParser::new(Thinking::Off, None);
        Self { parser, starts_a_text: false, shows_reasoning: true, calls: CallRules::default() }
    }
}

/// What a piece of a reply holds besides its content.
#[derive(Default)]
pub(crate) struct Aside {
    pub(crate) reasoning: String,
    pub(crate) reasoning_tokens: usize,
    pub(crate) calls: Vec<ToolCall>,
}

/// A call, or what an event adds to one. Only its first event has the id, the type and the name.
#[derive(Serialize, ToSchema)]
pub(crate) struct ToolCall {
    index: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    r#type: Option<&'static str>,
    function: FunctionCall,
}

#[derive(Serialize, ToSchema)]
struct FunctionCall {
    #[serde(skip_serializing_if = "Option::is_none")]
    name: Option<String>,
    /// A JSON object, as text.
    arguments: String,
}

impl Aside {
    pub(crate) fn append(&mut self, next: Self) {
        self.reasoning.push_str(&next.reasoning);
        self.reasoning_tokens += next.reasoning_tokens;
        next.calls.into_iter().for_each(|call| self.add(call));
    }

    fn add(&mut self, call: ToolCall) {
        match self.calls.last_mut() {
            Some(last) if last.index == call.index => last.function.arguments += &call.function.arguments,
            _ => self.calls.push(call),
        }
    }
}

pub(crate) struct Splitter {
    shows_reasoning: bool,
    pub(crate) calls: CallRules,
    /// The model has begun a second call where only one is allowed, so the reply is over.
    pub(crate) is_full: bool,
}

impl Splitter {
    pub(crate) fn new(splitting: &Splitting) -> Self {
        Self { shows_reasoning: splitting.shows_reasoning, calls: splitting.calls, is_full: false }
    }

    /// Appends the content of `parts` to `text`, and the rest to `aside`.
    pub(crate) fn split(&mut self, parts: Vec<Part>, text: &mut String, aside: &mut Aside) {
        for part in parts {
            match part {
                _ if self.is_full => return,
                Part::Content(content) => text.push_str(&content),
                Part::Reasoning(thought) if self.shows_reasoning => aside.reasoning += &thought,
                Part::Reasoning(_) => {}
                Part::Call { index: 1.., .. } if self.calls.at_most_one => self.is_full = true,
                Part::Call { index, name } => {
                    let function = FunctionCall { name: Some(name), arguments: String::new() };
                    aside.add(ToolCall {
                        index,
                        id: Some(self.call_id()),
                        r#type: Some("function"),
                        function,
                    });
                }
                Part::Arguments { index, text } => {
                    let function = FunctionCall { name: None, arguments: text };
                    aside.add(ToolCall { index, id: None, r#type: None, function });
                }
            }
        }
    }

    fn call_id(&self) -> String {
        let unique = request_id::unique();
        self.calls.id_length.map_or_else(|| format!("call_{unique}"), |length| unique[..length].to_owned())
    }
}
