//! Tool calls among a reply's content.
//!
//! A call's text is held back until it has a name and the start of its arguments. If it turns out
//! to be no call before then, it is content. After that it is a call, whatever follows.

use std::collections::HashMap;
use std::mem::take;
use std::sync::Arc;

use super::call_object::CallObject;
use super::json_value::Step;
use super::marker::MarkerScanner;
use super::repair::JsonRepair;
use super::tagged::{Output, TaggedArguments};
use super::{Body, CallSyntax, Notation, Parameters, Part, Parts, ToolFormat};

/// The tools of a request, by name.
pub(super) type Tools = Arc<HashMap<String, Arc<Parameters>>>;

#[derive(Clone)]
enum Reader {
    Json(JsonRepair),
    Tagged(TaggedArguments),
}

#[derive(Clone)]
enum State {
    Text,
    /// A call may start here.
    Opened,
    Object {
        object: CallObject,
        begun: bool,
    },
    /// All of `f[ARGS]` that has come.
    Header(String),
    /// All of `<function=f` or the like that has come.
    Name(String),
    /// What follows the name, which is kept here until the arguments begin.
    Arguments(Reader, Option<String>),
    AfterCall,
    /// The first bytes of the closing marker have come.
    Closing(usize),
}

#[derive(Clone)]
pub(super) struct CallParser {
    syntax: &'static CallSyntax,
    tools: Tools,
    state: State,
    opening: MarkerScanner,
    /// The text that is content unless a call begins.
    held: String,
    /// The index of the next call.
    next: usize,
    has_called: bool,
}

impl CallParser {
    pub(super) fn new(format: ToolFormat, tools: Tools) -> Self {
        let syntax = format.syntax();
        let state = if syntax.may_omit_open { State::Opened } else { State::Text };
        let opening = MarkerScanner::new(syntax.opens.iter().copied().chain(syntax.name_tag()));
        Self { syntax, tools, state, opening, held: String::new(), next: 0, has_called: false }
    }

    pub(super) fn knows(&self, tool: &str) -> bool {
        self.tools.contains_key(tool)
    }

    /// Starts on the JSON of a call whose name the caller has found, for [`Self::take_in_arguments`] to read.
    pub(super) fn begin_addressed(&mut self, name: String) {
        self.state = State::Arguments(Reader::Json(JsonRepair::default()), Some(name));
    }

    pub(super) fn is_in_arguments(&self) -> bool {
        match &self.state {
            State::Object { object, begun } => *begun && object.is_in_arguments(),
            state => matches!(state, State::Arguments(_, None)),
        }
    }

    /// Drops the text that is held back, and counts calls anew. Says whether one is unfinished, and so is call 0.
    pub(super) fn forget_text(&mut self) -> bool {
        self.held.clear();
        self.opening.forget_text();
        self.next = self.is_in_arguments().into();
        self.next > 0
    }

    pub(super) fn push(&mut self, character: char, parts: &mut Parts) {
        while !self.take(character, parts) {}
    }

    /// Gives what is held back of a call's arguments, and ends them if they lack nothing but markup.
    pub(super) fn finish_arguments(&mut self, is_whole: bool, parts: &mut Parts) {
        let (mut out, mut rest) = (Output::default(), None);
        // Harmony's closing marker is the token that ends the reply.
        let is_closed = is_whole && matches!(self.syntax.bodies[0], Body::Addressed);
        match &mut self.state {
            State::Object { object, begun: true } => {
                object.cut();
                out.json = object.take_arguments();
            }
            State::Arguments(Reader::Json(repair), None) if is_closed && !repair.is_in_string() => {
                repair.close(&mut out.json);
                rest = Some(String::new());
            }
            State::Arguments(Reader::Json(repair), None) => repair.cut(&mut out.json),
            State::Arguments(Reader::Tagged(tagged), None) => rest = tagged.finish(is_whole, &mut out),
            _ => return,
        }
        self.pass_on(out, rest.is_some(), parts);
        rest.unwrap_or_default().chars().for_each(|character| self.push(character, parts));
    }

    pub(super) fn finish(&mut self, is_whole: bool, parts: &mut Parts) {
        self.finish_arguments(is_whole, parts);
        let mut held = take(&mut self.held) + &self.opening.release();
        let closing = matches!(self.state, State::Closing(_));
        if self.has_called && (closing || held.trim().is_empty()) {
            held.clear();
        }
        parts.content(&held);
    }

    /// Returns false if it only changed the state, and the character is still to be taken.
    fn take(&mut self, character: char, parts: &mut Parts) -> bool {
        let (syntax, header_markers) = (self.syntax, self.syntax.header());
        let ([id, arguments], close) = (header_markers.unwrap_or_default(), syntax.close.unwrap_or_default());
        match (&mut self.state, character) {
            (State::Text, _) => {
                if let Some((marker, text)) = self.opening.push(character, |text| parts.content(text)) {
                    let is_tag = syntax.name_tag() == Some(marker);
                    (self.state, self.held) =
                        (if is_tag { State::Name(marker.into()) } else { State::Opened }, text);
                }
                return true;
            }
            (State::Object { .. }, _) => return self.take_in_object(character, parts),
            (State::Name(_), _) => return self.take_in_name(character, parts),
            (State::Arguments(..), _) => {
                let rest = self.take_in_arguments(character, parts).unwrap_or_default();
                rest.chars().for_each(|character| self.push(character, parts));
                return true;
            }
            (State::Opened | State::AfterCall, '{') => {
                let object = CallObject::new(syntax.may_omit_open);
                self.state = State::Object { object, begun: false };
            }
            (State::Opened | State::AfterCall, _) if character.is_whitespace() => {}
            (State::Opened, _) if matches!(syntax.bodies[0], Body::Named(..)) => {
                self.state = State::Name(String::new());
                return false;
            }
            (State::Opened, '[') if !syntax.may_omit_open && !self.held.trim_end().ends_with('[') => {}
            (State::Opened, _) if header_markers.is_some() && is_in_name(character) => {
                self.state = State::Header(character.into());
            }
            (State::Header(header), '{') => {
                match name_in(header, id, arguments) {
                    Some(name) => self.begin_addressed(name),
                    None => self.give_up(parts),
                }
                return false;
            }
            (State::Header(header), _)
                if is_in_name(character) || id.contains(character) || arguments.contains(character) =>
            {
                header.push(character);
            }
            (State::Header(header), _) if character.is_whitespace() && header.ends_with(arguments) => {}
            // What separates calls, closes their list, or is one brace too many.
            (State::AfterCall, ',' | ';' | ']' | '}') => return true,
            (State::AfterCall, _) if close.starts_with(character) => {
                self.state = State::Closing(character.len_utf8())
            }
            (State::Closing(matched), _) if close[*matched..].starts_with(character) => {
                *matched += character.len_utf8();
                if *matched == close.len() {
                    self.state = State::Text;
                    self.held.clear();
                    return true;
                }
            }
            (State::AfterCall | State::Closing(_), _) => {
                self.state = State::Text;
                take(&mut self.held).chars().for_each(|held| self.push(held, parts));
                return false;
            }
            (State::Opened | State::Header(_), _) => {
                self.give_up(parts);
                return false;
            }
        }
        self.held.push(character);
        true
    }

    fn take_in_name(&mut self, character: char, parts: &mut Parts) -> bool {
        let (State::Name(text), Body::Named([before, after], notation)) =
            (&mut self.state, self.syntax.bodies[0])
        else {
            unreachable!("only such a body has this state");
        };
        let name = text.strip_prefix(before);
        if name.map_or_else(|| before[text.len()..].starts_with(character), |_| is_in_name(character)) {
            text.push(character);
            self.held.push(character);
            return true;
        }
        let name = name.filter(|name| !name.is_empty()).map(str::to_owned);
        let is_taken = after.starts_with(character);
        let reader = match (&name, notation) {
            (Some(_), Notation::Quoted(quote)) if character == '{' => {
                Reader::Json(JsonRepair::with_quote(quote))
            }
            (Some(name), Notation::Tagged(tags)) if is_taken || after.is_empty() => {
                let close = self.syntax.close.unwrap_or_default();
                Reader::Tagged(TaggedArguments::new(tags, close, self.tools.get(name).cloned()))
            }
            _ => {
                self.give_up(parts);
                return false;
            }
        };
        self.state = State::Arguments(reader, name);
        self.held.extend(is_taken.then_some(character));
        is_taken
    }

    /// Once the arguments are over, or turn out to be none, gives the text that is still to be taken.
    pub(super) fn take_in_arguments(&mut self, character: char, parts: &mut Parts) -> Option<String> {
        let State::Arguments(reader, name) = &mut self.state else {
            unreachable!("the caller knows the state")
        };
        let mut out = Output::default();
        let rest = match reader {
            Reader::Json(repair) => repair.push(character, &mut out.json),
            Reader::Tagged(tagged) => tagged.push(character, &mut out),
        };
        if name.is_some() && out.json.is_empty() {
            self.held.push(character);
            let rest = self.held.split_off(self.held.strip_suffix(&rest?).map_or(0, str::len));
            self.give_up(parts);
            return Some(rest);
        }
        if let Some(name) = name.take() {
            self.begin(name, parts);
        }
        self.pass_on(out, rest.is_some(), parts);
        rest
    }

    fn pass_on(&mut self, out: Output, is_over: bool, parts: &mut Parts) {
        parts.arguments(self.next.saturating_sub(1), &out.json);
        parts.content(&out.stray);
        if is_over {
            self.state = State::AfterCall;
        }
    }

    fn take_in_object(&mut self, character: char, parts: &mut Parts) -> bool {
        let State::Object { mut object, mut begun } = std::mem::replace(&mut self.state, State::AfterCall)
        else {
            unreachable!("the caller matched the state");
        };
        let step = object.push(character);
        if let Some(name) = object.name().filter(|_| !begun) {
            self.begin(name.into(), parts);
            begun = true;
        }
        if begun {
            parts.arguments(self.next.saturating_sub(1), &object.take_arguments());
        } else if step != Step::Outside {
            self.held.push(character);
        }
        if step == Step::Inside {
            self.state = State::Object { object, begun };
        } else if !begun {
            self.give_up(parts);
        }
        step != Step::Outside
    }

    fn begin(&mut self, name: String, parts: &mut Parts) {
        parts.0.push(Part::Call { index: self.next, name });
        (self.next, self.has_called) = (self.next + 1, true);
        self.held.clear();
    }

    /// What looked like the start of a call is content. White space at its end may yet lead up to one.
    fn give_up(&mut self, parts: &mut Parts) {
        self.state = State::Text;
        let held = take(&mut self.held);
        let (text, space) = held.split_at(held.trim_end().len());
        parts.content(text);
        space.chars().for_each(|character| self.push(character, parts));
    }
}

pub(in crate::text) fn is_in_name(character: char) -> bool {
    character.is_alphanumeric() || "_-.:/".contains(character)
}

/// The `f` of `f`, `f[ARGS]` or `f[CALL_ID]id[ARGS]`.
fn name_in(header: &str, id: &str, arguments: &str) -> Option<String> {
    let name = header.strip_suffix(arguments).unwrap_or(header);
    let name = name.split_once(id).map_or(name, |(name, _)| name);
    name.chars().all(is_in_name).then(|| name.into())
}
