//! A schema's `pattern`, in JavaScript's dialect, as the language of the JSON strings that it matches.
//!
//! Each character has one spelling, that of serde_json, so a complement of the JSON is the
//! complement of the strings.

use fancy_regex::{Assertion, Expr, LookAround};
use regex_syntax::hir::{Class, ClassUnicode, ClassUnicodeRange, HirKind};
use serde_json::Value;

use crate::text::grammar::lexemes::{Count, EMPTY_TEXT, Lexeme, Lexemes, NOTHING};

const CHARACTER: &str = r#"[^"\\\x00-\x1f]|\\["\\bfnrt]|\\u00(0[0-7bef]|1[0-9a-f])"#;
const SPACES: &str =
    r"\t-\r\x20\xa0\x{1680}\x{2000}-\x{200a}\x{2028}\x{2029}\x{202f}\x{205f}\x{3000}\x{feff}";
const DOT: &str = r"[^\n\r\x{2028}\x{2029}]";

/// Finds what only some of JavaScript, Python and Rust take for white space.
pub(super) const DISPUTED_SPACE: &str = r"[\x1c-\x1f\x85\ufeff]";

pub(super) fn strings(length: Count, lexemes: &mut Lexemes) -> Lexeme {
    let contents = characters(length, lexemes);
    quoted(contents, lexemes)
}

fn characters(count: Count, lexemes: &mut Lexemes) -> Lexeme {
    let character = lexemes.own(CHARACTER);
    lexemes.repeat(character, count)
}

fn quoted(contents: Lexeme, lexemes: &mut Lexemes) -> Lexeme {
    let quote = lexemes.own("\"");
    lexemes.sequence(&[quote, contents, quote])
}

/// For a regular expression of this module's, one of the characters themselves: with no escapes, and no quotes around.
pub(super) fn unescaped_regex(regex: &str) -> String {
    let regex = regex.replace(CHARACTER, "(?s:.)");
    let (mut plain, mut rest) = (String::new(), regex.as_str());
    while let Some(first) = rest.chars().next() {
        let mut length = first.len_utf8();
        if let Some(escape) = rest.strip_prefix(r"\\") {
            // In the expression, each backslash of the JSON's is two.
            length = match escape.as_bytes()[0] {
                b'u' => 7,
                b'\\' => 4,
                _ => 3,
            };
            let character = unescaped_text(&format!("\"{}\"", rest[..length].replace(r"\\", r"\")));
            plain.extend(character.chars().map(|character| format!(r"\x{{{:x}}}", u32::from(character))));
        } else if first != '"' {
            length += usize::from(first == '\\');
            plain += &rest[..length];
        }
        rest = &rest[length..];
    }
    plain
}

/// The characters of a JSON string. Any other text stays as it is.
pub(super) fn unescaped_text(json: &str) -> String {
    serde_json::from_str(json).unwrap_or_else(|_| json.into())
}

/// The strings in which `pattern` matches anywhere.
pub(super) fn search(pattern: &str, lexemes: &mut Lexemes) -> Result<Lexeme, String> {
    let tree = Expr::parse_tree(&in_rust_dialect(pattern)).map_err(|error| error.to_string())?;
    let anything = characters(Count::default(), lexemes);
    let mut search = Search { lexemes, anything };
    let at_start = search.followed_by(&tree.expr, anything, Place::Start)?;
    let later = search.followed_by(&tree.expr, anything, Place::Later)?;
    let skipped = characters(Count { min: usize::from(at_start != later), max: None }, lexemes);
    let mut contents = lexemes.sequence(&[skipped, later]);
    if at_start != later {
        contents = lexemes.any_of(&[at_start, contents]);
    }
    Ok(quoted(contents, lexemes))
}

fn in_rust_dialect(pattern: &str) -> String {
    let (mut rust, mut rest, mut is_in_class) = (String::new(), pattern, false);
    while let Some(first) = rest.chars().next() {
        let second = rest[first.len_utf8()..].chars().next();
        let class =
            |members| format!("[{}{members}]", if second.is_some_and(char::is_uppercase) { "^" } else { "" });
        let same = |length: usize| (length, rest[..length].to_owned());
        let (length, text) = match (first, second) {
            ('\\', Some('d' | 'D')) => (2, class("0-9")),
            ('\\', Some('w' | 'W')) => (2, class("0-9A-Za-z_")),
            ('\\', Some('s' | 'S')) => (2, class(SPACES)),
            // Python's end of the text, as pydantic passes it on.
            ('\\', Some('Z')) if !is_in_class => (2, "$".into()),
            ('\\', Some('b')) if is_in_class => (2, r"\x08".into()),
            ('\\', Some('0')) if !rest[2..].starts_with(|c: char| c.is_ascii_digit()) => (2, r"\x00".into()),
            ('\\', Some('c')) if rest[2..].starts_with(|c: char| c.is_ascii_alphabetic()) => {
                (3, format!(r"\x{:02x}", rest.as_bytes()[2] % 32))
            }
            ('\\', Some('u')) => surrogate_pair(rest).map_or_else(|| same(2), |pair| (12, pair)),
            ('\\', Some(sign @ ('<' | '>'))) => (2, sign.into()),
            ('\\', Some(escaped)) => same(1 + escaped.len_utf8()),
            ('[', _) if is_in_class => posix_class_length(rest).map_or_else(|| (1, r"\[".into()), same),
            ('&' | '~', _) if is_in_class => (1, format!(r"\{first}")),
            ('-', Some('-')) if is_in_class => (2, r"-\-".into()),
            ('[', _) if rest.starts_with("[^]") && !rest.starts_with("[^]]") => (3, "(?s:.)".into()),
            ('[', _) => {
                is_in_class = true;
                same(["[^]", "[]"].into_iter().find(|start| rest.starts_with(start)).map_or(1, str::len))
            }
            _ => {
                is_in_class &= first != ']';
                same(first.len_utf8())
            }
        };
        rust += &text;
        rest = &rest[length..];
    }
    rust
}

fn surrogate_pair(text: &str) -> Option<String> {
    let decoded: String = serde_json::from_str(&format!("\"{}\"", text.get(..12)?)).ok()?;
    (decoded.chars().count() == 1).then_some(decoded)
}

/// pydantic checks patterns with Rust's regex, which has `[[:alpha:]]`.
fn posix_class_length(text: &str) -> Option<usize> {
    let rest = text.strip_prefix("[:")?.trim_start_matches(|c: char| c.is_ascii_lowercase());
    Some(text.len() - rest.strip_prefix(":]")?.len())
}

/// Where in the string a part of the pattern starts to match.
#[derive(Clone, Copy, PartialEq)]
enum Place {
    Start,
    Later,
    Either,
}

struct Search<'l> {
    lexemes: &'l mut Lexemes,
    anything: Lexeme,
}

impl Search<'_> {
    /// The rest of the string, from where `part` matches. Knowing what follows a look-ahead makes
    /// it an intersection.
    fn followed_by(&mut self, part: &Expr, next: Lexeme, place: Place) -> Result<Lexeme, String> {
        if let Some(regex) = plain(part)? {
            return self.regex_before(&regex, next);
        }
        Ok(match part {
            Expr::Group(inner) => self.followed_by(inner, next, place)?,
            Expr::Concat(parts) => self.sequence(parts, next, place)?,
            Expr::Alt(options) => {
                let options = options.iter().map(|option| self.followed_by(option, next, place));
                let options = options.collect::<Result<Vec<_>, _>>()?;
                self.lexemes.any_of(&options)
            }
            Expr::Repeat { child, lo, hi: 1, .. } => {
                let once = self.followed_by(child, next, place)?;
                self.lexemes.any_of(&[once, if *lo == 0 { next } else { NOTHING }])
            }
            Expr::LookAround(inner, kind @ (LookAround::LookAhead | LookAround::LookAheadNeg)) => {
                let ahead = self.followed_by(inner, self.anything, place)?;
                match kind {
                    LookAround::LookAhead => self.lexemes.all_of(&[next, ahead], &[]),
                    _ => self.lexemes.all_of(&[next], &[ahead]),
                }
            }
            Expr::Assertion(Assertion::StartText) if place == Place::Start => next,
            Expr::Assertion(Assertion::StartText) if place == Place::Later => NOTHING,
            Expr::Assertion(Assertion::EndText) if self.lexemes.matches(next, "") => EMPTY_TEXT,
            Expr::Assertion(Assertion::EndText) => NOTHING,
            Expr::Repeat { .. } => return Err("it repeats an anchor or a look-around".into()),
            Expr::LookAround(..) => return Err("it has a look-behind".into()),
            Expr::Assertion(_) => return Err("it has a word boundary, or an anchor in the middle".into()),
            _ => return Err("it has a back-reference, a condition or an atomic group".into()),
        })
    }

    fn sequence(&mut self, parts: &[Expr], mut next: Lexeme, mut place: Place) -> Result<Lexeme, String> {
        // Each part that is not plain, with the plain ones before it.
        let (mut steps, mut regex) = (Vec::new(), String::new());
        for part in parts {
            match plain(part)? {
                Some(more) => regex += &more,
                None => steps.push((std::mem::take(&mut regex), part, place)),
            }
            place = match part {
                Expr::Empty | Expr::Assertion(_) | Expr::LookAround(..) => place,
                _ if place == Place::Later || takes_a_character(part) => Place::Later,
                _ => Place::Either,
            };
        }
        next = self.regex_before(&regex, next)?;
        for (regex, part, place) in steps.into_iter().rev() {
            next = self.followed_by(part, next, place)?;
            next = self.regex_before(&regex, next)?;
        }
        Ok(next)
    }

    fn regex_before(&mut self, regex: &str, next: Lexeme) -> Result<Lexeme, String> {
        let first = self.lexemes.regex(regex)?;
        Ok(self.lexemes.sequence(&[first, next]))
    }
}

fn takes_a_character(part: &Expr) -> bool {
    match part {
        Expr::Any { .. } | Expr::Literal { .. } | Expr::Delegate { .. } => true,
        Expr::Group(inner) | Expr::Repeat { child: inner, lo: 1.., .. } => takes_a_character(inner),
        Expr::Concat(parts) => parts.iter().any(takes_a_character),
        Expr::Alt(options) => options.iter().all(takes_a_character),
        _ => false,
    }
}

/// A regular expression for the JSON of what `part` matches, unless that depends on what is around it.
fn plain(part: &Expr) -> Result<Option<String>, String> {
    let join = |parts: &[Expr], sign| -> Result<_, String> {
        Ok(parts.iter().map(plain).collect::<Result<Option<Vec<_>>, _>>()?.map(|parts| parts.join(sign)))
    };
    let flags = |ignores_case: &bool| if *ignores_case { "(?i)" } else { "" };
    Ok(match part {
        Expr::Empty => Some(String::new()),
        Expr::Any { newline: true } => Some(format!("(?:{CHARACTER})")),
        Expr::Any { newline: false } => Some(class(DOT)?),
        Expr::Literal { val, casei: false } => Some(spelled(val)),
        Expr::Literal { val, casei } => {
            Some(class(&format!("{}{}", flags(casei), regex_syntax::escape(val)))?)
        }
        Expr::Delegate { inner, casei, .. } => Some(class(&format!("{}{inner}", flags(casei)))?),
        Expr::Group(inner) => plain(inner)?,
        Expr::Concat(parts) => join(parts, "")?,
        Expr::Alt(options) => join(options, "|")?.map(|options| format!("(?:{options})")),
        Expr::Repeat { child, lo, hi, .. } => {
            let count = Count { min: *lo, max: (*hi < usize::MAX).then_some(*hi) };
            plain(child)?.map(|child| format!("(?:{child}){}", count.suffix()))
        }
        _ => None,
    })
}

fn spelled(text: &str) -> String {
    let json = Value::from(text).to_string();
    regex_syntax::escape(&json[1..json.len() - 1])
}

fn class(regex: &str) -> Result<String, String> {
    let parsed = regex_syntax::parse(regex).map_err(|_| format!("{regex} is not a class of characters"))?;
    let mut bare = match parsed.into_kind() {
        HirKind::Class(Class::Unicode(class)) => class,
        HirKind::Class(Class::Bytes(bytes)) if bytes.ranges().is_empty() => ClassUnicode::empty(),
        HirKind::Literal(bytes) => return Ok(spelled(&String::from_utf8_lossy(&bytes.0))),
        _ => return Err(format!("{regex} is not a class of characters")),
    };
    let escaped = [('\0', '\x1f'), ('"', '"'), ('\\', '\\')];
    let mut escaped = ClassUnicode::new(escaped.map(|(first, last)| ClassUnicodeRange::new(first, last)));
    escaped.intersect(&bare);
    bare.difference(&escaped);
    let range = |range: &ClassUnicodeRange| {
        format!(r"\x{{{:x}}}-\x{{{:x}}}", u32::from(range.start()), u32::from(range.end()))
    };
    let ranges: String = bare.iter().map(range).collect();
    let escapes = escaped.iter().flat_map(|range| range.start()..=range.end());
    let escapes: String = escapes.map(|character| format!("|{}", spelled(&character.to_string()))).collect();
    Ok(format!("(?:[{}]{escapes})", if ranges.is_empty() { "a&&b" } else { &ranges }))
}
