//! An object or array as a model writes it, passed on as JSON.
//!
//! Valid JSON comes out as it went in. So does, as JSON, a notation with bare keys and a quote of its own, Python's
//! literals, and the usual slips: a line end or a stray quote in a string, and a comma or bracket too many or too few.

use std::fmt::Write;
use std::mem::take;

use serde::de::IgnoredAny;
use serde_json::Value;

/// The words that stand for JSON's, with Python's spelling second. Some templates print values with Python's `str`.
pub(in crate::text) const WORDS: [[&str; 2]; 3] = [["null", "None"], ["true", "True"], ["false", "False"]];

#[derive(Clone, Copy, Default, PartialEq)]
enum Expected {
    Key,
    Colon,
    #[default]
    Value,
    Comma,
}

#[derive(Clone, Copy, Default)]
enum Token {
    #[default]
    None,
    /// A key or a value without quotes.
    Word,
    /// The start of the notation's own quote.
    Opening,
    /// Inside a string that this quote opened.
    Text(&'static str),
    /// After a quote, which closes a value only if punctuation follows.
    Closing(&'static str),
}

#[derive(Clone, Default)]
pub(super) struct JsonRepair {
    own_quote: Option<&'static str>,
    /// The brackets that are still to close.
    open: Vec<char>,
    expected: Expected,
    /// A comma and the white space after it, which go out only if something follows them.
    comma: String,
    token: Token,
    /// Of the token: a word, the start of an escape or a quote, or the white space after a quote.
    held: String,
}

impl JsonRepair {
    pub(super) fn with_quote(quote: &'static str) -> Self {
        Self { own_quote: Some(quote), ..Self::default() }
    }

    /// Takes the text from the opening bracket on. Once the value is over, gives what it took that is no part of it.
    pub(super) fn push(&mut self, character: char, json: &mut String) -> Option<String> {
        match self.token {
            Token::None => return self.take_between(character, json),
            Token::Text(quote) => self.take_in_text(character, quote, json),
            Token::Word => {
                let ends = if self.expected == Expected::Key { ":}<" } else { ",}]<\n" };
                if ends.contains(character) {
                    self.end_token(json);
                    return self.push(character, json);
                }
                self.held.push(character);
            }
            Token::Opening => {
                self.held.push(character);
                match self.own_quote.filter(|quote| quote.starts_with(&self.held)) {
                    Some(quote) if quote == self.held => self.begin_text(quote, json),
                    Some(_) => {}
                    None => {
                        let rest = take(&mut self.held);
                        self.close(json);
                        return Some(rest);
                    }
                }
            }
            Token::Closing(_) if is_space(character) => self.held.push(character),
            Token::Closing(quote) => {
                if ",}]<".contains(character) || (character == '"' && self.held.contains('\n')) {
                    self.end_token(json);
                } else {
                    escape(quote, json);
                    escape(&take(&mut self.held), json);
                    self.token = Token::Text(quote);
                }
                return self.push(character, json);
            }
        }
        None
    }

    pub(super) fn is_in_string(&self) -> bool {
        matches!(self.token, Token::Text(_))
    }

    /// Ends a value that the model is done with, whatever it left open.
    pub(super) fn close(&mut self, json: &mut String) {
        self.end_token(json);
        while !self.open.is_empty() {
            self.close_one(json);
        }
    }

    /// Gives what is held back of a value that was cut short. It stays open, so that nobody takes it for whole.
    pub(super) fn cut(&mut self, json: &mut String) {
        json.push_str(&take(&mut self.comma));
        json.extend(matches!(self.token, Token::Closing(_)).then_some('"'));
        json.push_str(&take(&mut self.held));
        self.token = Token::None;
    }

    fn take_between(&mut self, character: char, json: &mut String) -> Option<String> {
        match character {
            _ if character.is_whitespace() => {
                let text = if self.comma.is_empty() { json } else { &mut self.comma };
                text.extend(is_space(character).then_some(character));
            }
            ':' if self.expected == Expected::Colon => {
                json.push(':');
                self.expected = Expected::Value;
            }
            ',' => {
                self.fill_value(json);
                self.separate();
            }
            '}' | ']' => {
                // A brace also closes the arrays that were left open in its object.
                while self.close_one(json) == Some(']') && character == '}' {}
                return self.open.is_empty().then(String::new);
            }
            '<' if self.own_quote.is_some() => (self.token, self.held) = (Token::Opening, character.into()),
            // A marker, where the model left out a bracket.
            '<' => {
                self.close(json);
                return Some(character.into());
            }
            '"' => self.begin_text("\"", json),
            '\'' => self.begin_text("'", json),
            _ => {
                self.begin_item(json);
                if self.expected == Expected::Value && "{[".contains(character) {
                    json.push(character);
                    self.open.push(if character == '{' { '}' } else { ']' });
                    self.expected = self.first_expected();
                } else {
                    (self.token, self.held) = (Token::Word, character.into());
                }
            }
        }
        None
    }

    fn take_in_text(&mut self, character: char, quote: &'static str, json: &mut String) {
        self.held.push(character);
        // Only the quotes of one character have escapes.
        let escaped = self.held.strip_prefix('\\').filter(|_| quote.len() == 1);
        let digits = escaped
            .and_then(|it| it.strip_prefix('u'))
            .filter(|it| it.bytes().all(|b| b.is_ascii_hexdigit()));
        match (escaped, digits) {
            (Some(""), _) => return,
            (_, Some(digits)) if digits.len() < 4 => return,
            (_, Some(_)) | (Some("\"" | "\\" | "/" | "b" | "f" | "n" | "r" | "t"), _) => {
                json.push_str(&self.held)
            }
            (Some("'"), _) if quote == "'" => json.push('\''),
            _ if self.held == quote => {
                self.held.clear();
                self.token = Token::Closing(quote);
                if self.expected == Expected::Key {
                    self.end_token(json);
                }
            }
            _ if quote.starts_with(&self.held) => return,
            _ if self.held.len() > character.len_utf8() => {
                self.held.pop();
                escape(&take(&mut self.held), json);
                return self.take_in_text(character, quote, json);
            }
            _ => escape(&self.held, json),
        }
        self.held.clear();
    }

    fn first_expected(&self) -> Expected {
        if self.open.last() == Some(&'}') { Expected::Key } else { Expected::Value }
    }

    fn separate(&mut self) {
        if self.expected == Expected::Comma {
            (self.comma, self.expected) = (",".into(), self.first_expected());
        }
    }

    fn begin_item(&mut self, json: &mut String) {
        self.separate();
        json.push_str(&take(&mut self.comma));
        if self.expected == Expected::Colon {
            json.push(':');
            self.expected = Expected::Value;
        }
    }

    fn begin_text(&mut self, quote: &'static str, json: &mut String) {
        self.begin_item(json);
        json.push('"');
        self.held.clear();
        self.token = Token::Text(quote);
    }

    fn end_token(&mut self, json: &mut String) {
        let held = take(&mut self.held);
        match take(&mut self.token) {
            Token::None | Token::Opening => return,
            Token::Text(_) => {
                escape(&held, json);
                json.push('"');
            }
            Token::Closing(_) => json.extend(["\"", &held]),
            Token::Word => {
                let word = held.trim_end();
                match as_json(word).filter(|_| self.expected == Expected::Value) {
                    Some(value) => json.push_str(value),
                    None => quote(word, json),
                }
                json.extend(held[word.len()..].chars().filter(|&character| is_space(character)));
            }
        }
        self.expected = if self.expected == Expected::Key { Expected::Colon } else { Expected::Comma };
    }

    /// Gives a value to a key that has none.
    fn fill_value(&mut self, json: &mut String) {
        match self.expected {
            Expected::Colon => json.push_str(":null"),
            Expected::Value if self.open.last() == Some(&'}') => json.push_str("null"),
            _ => return,
        }
        self.expected = Expected::Comma;
    }

    fn close_one(&mut self, json: &mut String) -> Option<char> {
        self.fill_value(json);
        self.comma.clear();
        self.expected = Expected::Comma;
        self.open.pop().inspect(|&bracket| json.push(bracket))
    }
}

/// The object that `text` starts, with all that it leaves open closed.
pub(in crate::text) fn closed_object(text: &str) -> Option<Value> {
    let text = Some(text.trim_start()).filter(|text| text.starts_with('{'))?;
    let (mut repair, mut json) = (JsonRepair::default(), String::new());
    if !text.chars().any(|character| repair.push(character, &mut json).is_some()) {
        repair.close(&mut json);
    }
    serde_json::from_str(&json).ok()
}

fn is_space(character: char) -> bool {
    " \t\n\r".contains(character)
}

/// The JSON of a text that is JSON, or one of Python's words.
pub(super) fn as_json(text: &str) -> Option<&str> {
    let word = WORDS.iter().find(|spellings| spellings.contains(&text)).map(|[json, _]| *json);
    word.or_else(|| serde_json::from_str::<IgnoredAny>(text).ok().map(|_| text))
}

pub(super) fn quote(text: &str, json: &mut String) {
    json.push('"');
    escape(text, json);
    json.push('"');
}

/// Appends `text` as it is spelled inside a string.
pub(super) fn escape(text: &str, json: &mut String) {
    for character in text.chars() {
        match character {
            '"' | '\\' => json.extend(['\\', character]),
            '\n' => json.push_str("\\n"),
            '\r' => json.push_str("\\r"),
            '\t' => json.push_str("\\t"),
            ..' ' => write!(json, "\\u{:04x}", u32::from(character)).expect("a string takes any text"),
            _ => json.push(character),
        }
    }
}
