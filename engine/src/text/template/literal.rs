//! Keeps text from outside from becoming a model's control tokens, whatever a template does with it.
//!
//! Wherever such text spells one, a mark goes after its first character. The template then cannot take it for markup,
//! and the marks show where it is in the prompt.

use std::hash::{BuildHasher, RandomState};
use std::ops::Range;

use serde_json::Value;

use super::python::is_space;
use crate::text::reply::all_markers;
use crate::text::{Error, Tokenizer};

/// Bounds what the marks add to a prompt.
const MAX_MARKS: usize = 1 << 20;
/// Templates compare these fields' values, as they look up keys, so a mark there would hide a message from them.
const NAMING_KEYS: [&str; 3] = ["role", "type", "tool_call_id"];

pub(super) struct Marker<'a> {
    tokenizer: &'a Tokenizer,
    /// The markers of a reply's parts. They are marked even where they are no tokens, so that they open no thinking.
    reply_markers: Vec<&'static str>,
    /// Those and the control tokens, sorted.
    reserved: Vec<&'a str>,
    /// Digits, which no filter changes, and random ones, which no caller can send.
    mark: String,
    count: usize,
}

impl<'a> Marker<'a> {
    pub(super) fn new(tokenizer: &'a Tokenizer) -> Self {
        let reply_markers = all_markers();
        let mut reserved: Vec<_> = tokenizer.control_tokens().iter().map(String::as_str).collect();
        reserved.extend(&reply_markers);
        reserved.sort_unstable();
        let mark = format!("{:020}", RandomState::new().hash_one(()));
        Self { tokenizer, reply_markers, reserved, mark, count: 0 }
    }

    /// Where a reserved text starts that the end of `text` cuts short. What a template puts next could complete it.
    fn unfinished(&self, text: &str) -> impl Iterator<Item = usize> {
        let text = text.trim_end_matches(is_space);
        let earliest = text.len().saturating_sub(self.tokenizer.longest_token());
        (earliest..text.len()).filter(move |&start| {
            text.get(start..).is_some_and(|end| {
                let next = self.reserved.partition_point(|&reserved| reserved < end);
                self.reserved.get(next).is_some_and(|reserved| reserved.starts_with(end))
            })
        })
    }

    /// Marks every string and key of `value`, but for the plain names that give it its structure.
    pub(super) fn mark(&mut self, value: &mut Value) -> Result<(), Error> {
        match value {
            Value::String(text) => self.mark_text(text),
            Value::Array(items) => items.iter_mut().try_for_each(|item| self.mark(item)),
            Value::Object(fields) => {
                std::mem::take(fields).into_iter().try_for_each(|(mut key, mut value)| {
                    if !(NAMING_KEYS.contains(&key.as_str()) && value.as_str().is_some_and(is_name)) {
                        self.mark(&mut value)?;
                    }
                    if !is_name(&key) {
                        self.mark_text(&mut key)?;
                    }
                    fields.insert(key, value);
                    Ok(())
                })
            }
            _ => Ok(()),
        }
    }

    fn mark_text(&mut self, text: &mut String) -> Result<(), Error> {
        let tokens = self.tokenizer.find_control_tokens(text)?.into_iter().map(|range| range.start);
        let markers = self.reply_markers.iter().filter(|&marker| text.contains(marker));
        let markers = markers.flat_map(|marker| text.match_indices(marker).map(|(start, _)| start));
        let starts = tokens.chain(markers).chain(self.unfinished(text));
        let mut starts: Vec<_> = starts.take(MAX_MARKS + 1).collect();
        self.count += starts.len();
        if self.count > MAX_MARKS {
            return Err(Error::Encode(format!("it spells special tokens more than {MAX_MARKS} times")));
        }
        if starts.is_empty() {
            return Ok(());
        }
        starts.sort_unstable();
        starts.dedup();
        let (mut marked, mut done) = (String::new(), 0);
        for start in starts {
            let cut = text.ceil_char_boundary(start + 1);
            marked.extend([&text[done..cut], &self.mark]);
            done = cut;
        }
        *text = marked + &text[done..];
        Ok(())
    }

    /// `marked` without its marks, and the bytes of the character before each.
    pub(super) fn unmark(&self, marked: String) -> (String, Vec<Range<usize>>) {
        if self.count == 0 {
            return (marked, Vec::new());
        }
        let (mut text, mut literal) = (String::new(), Vec::new());
        for piece in marked.split(&self.mark) {
            literal.extend(text.char_indices().next_back().map(|(start, _)| start..text.len()));
            text += piece;
        }
        literal.dedup();
        (text, literal)
    }
}

fn is_name(text: &str) -> bool {
    text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-".contains(&byte))
}
