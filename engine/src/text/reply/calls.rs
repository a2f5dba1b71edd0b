//! Tool calls among a reply's content.
//!
//! A call's text is held back until it has a name and the start of its arguments. If it turns out
//! to be no call before then, it is content. After that it is a call, whatever follows.

use std::mem::take;

use super::call_object::CallObject;
use super::json_value::{Step, ValueScanner};
use super::marker::MarkerScanner;
use super::{CallSyntax, Part, Parts, ToolFormat};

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
    /// The object after a header.
    Arguments(ValueScanner),
    AfterCall,
    /// The first bytes of the closing marker have come.
    Closing(usize),
}

#[derive(Clone)]
pub(super) struct CallParser {
    syntax: &'static CallSyntax,
    state: State,
    opening: MarkerScanner,
    /// The text that is content unless a call begins.
    held: String,
    /// The index of the next call.
    next: usize,
    has_called: bool,
}

impl CallParser {
    pub(super) fn new(format: ToolFormat) -> Self {
        let syntax = format.syntax();
        let state = if syntax.may_omit_open { State::Opened } else { State::Text };
        let opening = MarkerScanner::new(syntax.open);
        Self { syntax, state, opening, held: String::new(), next: 0, has_called: false }
    }

    pub(super) fn is_in_arguments(&self) -> bool {
        match &self.state {
            State::Object { object, begun } => *begun && object.is_in_arguments(),
            state => matches!(state, State::Arguments(_)),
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

    pub(super) fn finish(&mut self, parts: &mut Parts) {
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
                if let Some(marker) = self.opening.push(character, |text| parts.content(text)) {
                    (self.state, self.held) = (State::Opened, marker);
                }
                return true;
            }
            (State::Object { .. }, _) => return self.take_in_object(character, parts),
            (State::Arguments(scanner), _) => {
                let step = scanner.push(character);
                if step != Step::Inside {
                    self.state = State::AfterCall;
                }
                if step != Step::Outside {
                    parts.arguments(self.next - 1, character.encode_utf8(&mut [0; 4]));
                }
                return step != Step::Outside;
            }
            (State::Opened | State::AfterCall, '{') => {
                let object = CallObject::new(syntax.may_omit_open);
                self.state = State::Object { object, begun: false };
            }
            (State::Opened | State::AfterCall, _) if character.is_whitespace() => {}
            (State::Opened, '[') if !syntax.may_omit_open && !self.held.trim_end().ends_with('[') => {}
            (State::Opened, _) if header_markers.is_some() && is_in_name(character) => {
                self.state = State::Header(character.into());
            }
            (State::Header(header), '{') => {
                match name_in(header, id, arguments) {
                    Some(name) => {
                        self.begin(name, parts);
                        self.state = State::Arguments(ValueScanner::default());
                    }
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
