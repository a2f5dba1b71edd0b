//! A conversation as a model's prompt: its text, which of that is only text, and where it leaves the reply.

use std::ops::Range;

use everyarch_backend_api::TokenId;
use serde_json::Value;

use super::literal::Marker;
use super::python::is_space;
use super::{ChatOptions, ChatTemplate, Ending, calls, messages};
use crate::text::reply::{ThinkingSyntax, all_markers, harmony};
use crate::text::{Error, ReplyParser, Thinking, ThinkingFormat, Tokenizer, Tool, ToolFormat};

/// What [`ChatTemplate::prompt`] makes of a conversation.
pub struct Prompt {
    text: String,
    /// No control token may overlap these bytes.
    literal: Vec<Range<usize>>,
    /// Where the text begins of the message that is continued. Without one, the end.
    continued: usize,
    /// Where the open turn's thinking stands after its last marker, and where that marker ends.
    marker: Option<(Thinking, usize)>,
    thinking_format: ThinkingFormat,
}

impl ChatTemplate {
    /// The prompt for `messages` as a client sends them. Unlike [`Self::render`], it first puts them in the form that
    /// the template reads, and it keeps users' messages, tools' arguments and results, and `documents` from spelling
    /// special tokens.
    pub fn prompt(
        &self,
        messages: &[Value],
        options: &ChatOptions,
        tokenizer: &Tokenizer,
    ) -> Result<Prompt, Error> {
        let reading = self.variant(options).reading(self, &options.variables);
        let (mut marker, mut options, mut messages) =
            (Marker::new(tokenizer), options.clone(), messages.to_vec());
        if options.variables.contains_key("tools") || messages.iter().any(calls::has_calls) {
            let reading = self.variant(&options).call_reading(self, &reading);
            for arguments in messages.iter_mut().flat_map(calls::arguments) {
                // In this order, because JSON's escapes can spell a special token.
                reading.close_arguments(arguments);
                marker.mark(arguments)?;
            }
            reading.adapt(&mut messages, &mut options.variables, self.tool_format, |value| self.dumps(value));
        }
        if self.thinking_format == Some(ThinkingFormat::Harmony) {
            options.variables.get_mut("reasoning_effort").into_iter().for_each(fit_effort);
        }
        let mut messages = messages::adapt(messages, &reading, self.content_format);
        let (last, earlier) = match messages.split_last().filter(|_| options.ending == Ending::Open) {
            Some((last, earlier)) => (Some(last), earlier.last()),
            None => (None, messages.last()),
        };
        let [last, earlier] =
            [last, earlier].map(|message| message.and_then(|message| messages::joined(&message["content"])));

        let outside = messages.iter_mut().filter(|message| messages::is_from_outside(message));
        outside.chain(options.variables.get_mut("documents")).try_for_each(|value| marker.mark(value))?;
        let (text, literal) = marker.unmark(self.fill(messages, &options)?);

        let mut prompt = Prompt {
            continued: start_of_ending(&text, &last.unwrap_or_default()),
            text,
            literal,
            marker: None,
            thinking_format: self.thinking_format.unwrap_or_default(),
        };
        prompt.marker = prompt.last_marker(tokenizer, &earlier.unwrap_or_default());
        Ok(prompt)
    }
}

/// Harmony's models know three efforts, and always think.
fn fit_effort(effort: &mut Value) {
    match effort.as_str() {
        Some("none" | "minimal") => *effort = "low".into(),
        Some("xhigh" | "max") => *effort = "high".into(),
        _ => {}
    }
}

/// Where `content` starts, if `text` ends with it. Templates may trim it.
fn start_of_ending(text: &str, content: &str) -> usize {
    let trimmed = content.trim_matches(is_space);
    let before = text.trim_end_matches(is_space).strip_suffix(trimmed).filter(|_| !trimmed.is_empty());
    before.map_or(text.len(), str::len)
}

impl Prompt {
    /// The prompt as text, in which what came from outside can no longer be told apart.
    pub fn text(&self) -> &str {
        &self.text
    }

    /// Its ids. A template writes its own special tokens, so `add_special_tokens` is false as a rule.
    pub fn encode(&self, tokenizer: &Tokenizer, add_special_tokens: bool) -> Result<Vec<TokenId>, Error> {
        tokenizer.encode_literal(&self.text, &self.literal, add_special_tokens)
    }

    /// Whether the reply goes on with a message's words, so that a space at its start is its own.
    pub fn is_mid_message(&self) -> bool {
        self.continued < self.text.len()
    }

    /// A parser for the reply, which starts from all that the open turn holds.
    pub fn reply_parser(&self, thinks: bool, format: Option<ToolFormat>) -> ReplyParser {
        self.reply_parser_with_tools(thinks, format, &[])
    }

    /// The same with the request's tools: see [`ReplyParser::with_tools`].
    pub fn reply_parser_with_tools(
        &self,
        thinks: bool,
        format: Option<ToolFormat>,
        tools: &[Tool],
    ) -> ReplyParser {
        let parser = |thinking| ReplyParser::with_tools(thinking, self.thinking_format, format, tools);
        if self.thinking_format == ThinkingFormat::Harmony {
            let mut starts =
                self.text[..self.continued].rmatch_indices(harmony::START).map(|(start, _)| start);
            let message =
                starts.find(|&start| !self.is_literal(start)).map_or("", |start| &self.text[start..]);
            let is_open = message.starts_with(&[harmony::START, harmony::ROLE].concat());
            return parser(Thinking::Possible).after(if is_open { message } else { "" });
        }
        let unmarked = (if thinks { Thinking::Possible } else { Thinking::Off }, self.continued);
        let (thinking, start) = self.marker.filter(|_| thinks).unwrap_or(unmarked);
        let written = self.text[start..].trim_start_matches('\n');
        if thinks && thinking == Thinking::Off && self.thinking_format.syntax().may_reopen {
            return parser(Thinking::Possible).after(written).unasked();
        }
        parser(thinking).after(written)
    }

    fn is_literal(&self, start: usize) -> bool {
        self.literal.binary_search_by_key(&start, |range| range.start).is_ok()
    }

    /// The open turn starts after the last control token that is no marker, and after the `earlier` message's text.
    fn last_marker(&self, tokenizer: &Tokenizer, earlier: &str) -> Option<(Thinking, usize)> {
        let (lead, continued) = self.text.split_at(self.continued);
        let ThinkingSyntax { open, label, close, .. } = self.thinking_format.syntax();
        // Qwen3's template writes an empty thought before a message that opens its own.
        if continued.starts_with(open) {
            return None;
        }
        let ends = [([open, label].concat(), Thinking::Begun), (close.into(), Thinking::Off)]
            .into_iter()
            .filter_map(|(marker, thinking)| {
                let (start, _) = lead.rmatch_indices(&marker).find(|&(start, _)| !self.is_literal(start))?;
                Some((thinking, start + marker.len()))
            });
        let (thinking, end) = ends.max_by_key(|&(_, end)| end)?;
        let (after, markers, earlier) = (&lead[end..], all_markers(), earlier.trim_matches(is_space));
        let ends_a_turn =
            |found: Range<usize>| !self.is_literal(end + found.start) && !markers.contains(&&after[found]);
        let is_earlier = tokenizer.find_control_tokens(after).ok()?.into_iter().any(ends_a_turn)
            || (!earlier.is_empty() && after.contains(earlier));
        (!is_earlier).then_some((thinking, end))
    }
}
