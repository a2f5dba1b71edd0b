//! Arguments written as tags, such as `<parameter=city>Oslo</parameter>`, passed on as a JSON object.

use std::mem::{replace, take};
use std::sync::Arc;

use super::format::Tags;
use super::kinds::{Kinds, Parameters};
use super::marker::Lookahead;
use super::repair::{JsonRepair, as_json, escape, quote};

/// What the arguments' text has become so far.
#[derive(Default)]
pub(super) struct Output {
    pub(super) json: String,
    /// Words that have no place in it.
    pub(super) stray: String,
}

#[derive(Clone)]
enum Place {
    /// With the start of the next tag.
    Between(String),
    Key(String),
    Value(Value),
}

#[derive(Clone)]
pub(super) struct TaggedArguments {
    tags: &'static Tags,
    /// The marker that ends the call, and with it any arguments that are not closed.
    close: &'static str,
    parameters: Option<Arc<Parameters>>,
    place: Place,
    ending: Lookahead,
    /// The opening brace has gone out. Until then, the text may yet be no call.
    has_begun: bool,
    has_members: bool,
}

impl TaggedArguments {
    pub(super) fn new(tags: &'static Tags, close: &'static str, parameters: Option<Arc<Parameters>>) -> Self {
        let (place, ending) = (Place::Between(String::new()), Lookahead::default());
        Self { tags, close, parameters, place, ending, has_begun: false, has_members: false }
    }

    /// Takes the text after the tool's name. Once the arguments are over, gives what it took that is no part of them.
    pub(super) fn push(&mut self, character: char, out: &mut Output) -> Option<String> {
        let Tags { key: [key_open, key_close], value: [value_open, _], end, value_ends, .. } = *self.tags;
        match &mut self.place {
            Place::Between(tag) if tag.is_empty() && character.is_whitespace() => None,
            Place::Between(tag) => {
                tag.push(character);
                let known = [key_open, end, self.close].into_iter().find(|known| known.starts_with(&**tag));
                if known.is_some_and(|known| known != tag) {
                    return None;
                }
                let tag = take(tag);
                if known.is_some() && !replace(&mut self.has_begun, true) {
                    out.json.push('{');
                }
                if tag == key_open {
                    self.place = Place::Key(String::new());
                    return None;
                }
                Some(self.end(if tag == end { String::new() } else { tag }, out))
            }
            Place::Key(key) => {
                let ending = if value_open.is_empty() {
                    key_close.into()
                } else {
                    format!("{key_close} {value_open}")
                };
                let mut is_broken = false;
                let found = self.ending.push(character, &[&ending], |passed| {
                    is_broken |= "<\n".contains(passed);
                    key.push(passed);
                });
                let key = (is_broken || found.is_some()).then(|| take(key))?;
                if is_broken {
                    let rest = [key_open, &key, &found.unwrap_or_else(|| self.ending.release())].concat();
                    return Some(self.end(rest, out));
                }
                self.write_key(key.trim(), out);
                out.json.push_str("\": ");
                let kinds = self.parameters.as_ref().map_or(Kinds::ANY, |known| known.kinds(key.trim()));
                self.place = Place::Value(Value::new(kinds, !self.tags.padding.is_empty(), out));
                None
            }
            Place::Value(value) if value.is_in_nested_string() && self.ending.held().is_empty() => {
                value.push(character, out);
                None
            }
            Place::Value(value) => {
                let ending = self.ending.push(character, value_ends, |passed| value.push(passed, out))?;
                self.end_value(&ending, out)
            }
        }
    }

    /// Gives what is held back. If that completes the arguments, also what follows them.
    pub(super) fn finish(&mut self, is_whole: bool, out: &mut Output) -> Option<String> {
        let is_at_end = self.ending.has_marker(self.tags.value_ends);
        let held = self.ending.release();
        match &mut self.place {
            Place::Value(_) if is_at_end => self.end_value(&held, out).or_else(|| self.finish(is_whole, out)),
            Place::Value(value) => {
                held.chars().for_each(|character| value.push(character, out));
                value.cut(out);
                None
            }
            Place::Key(key) => {
                let key = take(key);
                self.write_key(&key, out);
                None
            }
            // Every value is whole, and the model has no more to say.
            Place::Between(_) => (is_whole && self.has_begun).then(|| self.end(String::new(), out)),
        }
    }

    /// All but its closing quote.
    fn write_key(&mut self, key: &str, out: &mut Output) {
        out.json.push_str(if replace(&mut self.has_members, true) { ", \"" } else { "\"" });
        escape(key, &mut out.json);
    }

    fn end_value(&mut self, ending: &str, out: &mut Output) -> Option<String> {
        if let Place::Value(value) = replace(&mut self.place, Place::Between(String::new())) {
            value.end(out);
        }
        let mut next = ending.strip_prefix(self.tags.value[1]).unwrap_or(ending).chars();
        let rest = next.find_map(|character| self.push(character, out))?;
        Some(rest + next.as_str())
    }

    fn end(&self, rest: String, out: &mut Output) -> String {
        out.json.extend(self.has_begun.then_some('}'));
        rest
    }
}

/// The text between a value's tags.
#[derive(Clone)]
struct Value {
    kinds: Kinds,
    form: Form,
    /// The format puts a line end on each side.
    is_padded: bool,
    is_fresh: bool,
    /// The last character was a line end, which is padding if nothing follows.
    holds_line_end: bool,
}

#[derive(Clone)]
enum Form {
    /// Its type is not known before its end.
    Held(String),
    Text,
    Nested(JsonRepair),
    AfterNested,
}

impl Value {
    fn new(kinds: Kinds, is_padded: bool, out: &mut Output) -> Self {
        let is_text = kinds == Kinds::STRING;
        out.json.extend(is_text.then_some('"'));
        let form = if is_text { Form::Text } else { Form::Held(String::new()) };
        Self { kinds, form, is_padded, is_fresh: true, holds_line_end: false }
    }

    fn is_in_nested_string(&self) -> bool {
        matches!(&self.form, Form::Nested(nested) if nested.is_in_string())
    }

    fn push(&mut self, character: char, out: &mut Output) {
        if take(&mut self.holds_line_end) {
            self.take('\n', out);
        }
        let is_first = take(&mut self.is_fresh);
        if self.is_padded && character == '\n' {
            self.holds_line_end = !is_first;
        } else {
            self.take(character, out);
        }
    }

    fn take(&mut self, character: char, out: &mut Output) {
        match &mut self.form {
            Form::Text => escape(character.encode_utf8(&mut [0; 4]), &mut out.json),
            Form::Held(text) if self.kinds.has(Kinds::STRING) => {
                text.push(character);
                if !self.kinds.may_start_other(text) {
                    out.json.push('"');
                    escape(text, &mut out.json);
                    self.form = Form::Text;
                }
            }
            Form::Held(text) if text.is_empty() && "{[".contains(character) => {
                self.form = Form::Nested(JsonRepair::default());
                self.take(character, out);
            }
            Form::Held(text) if text.is_empty() && character.is_whitespace() => {}
            Form::Held(text) => text.push(character),
            Form::Nested(nested) => {
                if let Some(rest) = nested.push(character, &mut out.json) {
                    out.stray += &rest;
                    self.form = Form::AfterNested;
                }
            }
            Form::AfterNested if character.is_whitespace() => {}
            Form::AfterNested => out.stray.push(character),
        }
    }

    fn end(self, out: &mut Output) {
        match self.form {
            Form::Text => out.json.push('"'),
            Form::Held(text) => {
                let may_be_text = self.kinds.has(Kinds::STRING);
                // What fits no type of the schema's is given as a string, for the tool to refuse.
                match if may_be_text { self.kinds.other(&text) } else { as_json(text.trim_end()) } {
                    Some(json) => out.json.push_str(json),
                    None => quote(&text, &mut out.json),
                }
            }
            Form::Nested(mut nested) => nested.close(&mut out.json),
            Form::AfterNested => {}
        }
    }

    fn cut(&mut self, out: &mut Output) {
        if take(&mut self.holds_line_end) {
            self.take('\n', out);
        }
        match &mut self.form {
            Form::Held(text) => out.json += &take(text),
            Form::Nested(nested) => nested.cut(&mut out.json),
            Form::Text | Form::AfterNested => {}
        }
    }
}
