//! The methods of Python's strings, lists and dictionaries. transformers' sandbox forbids those that change a value.

use std::ops::Range;

use minijinja::value::{Tuple, ValueKind};
use minijinja::{Error, State, Value};
use minijinja_contrib::pycompat::unknown_method_callback;

use super::arguments::{bind, integer, required, text};
use super::invalid;
use super::text::{is_space, printable};

pub(super) fn call(
    state: &mut State,
    value: &Value,
    name: &str,
    arguments: &[Value],
) -> Result<Value, Error> {
    match (value.as_str(), value.kind(), name) {
        (Some(string), ..) => match of_string(state, string, name, arguments)? {
            Some(result) => Ok(result),
            None if matches!(name, "startswith" | "endswith" | "count") => {
                let [wanted, start, end] = bind(arguments, ["sub", "start", "end"])?;
                let part = string.get(bytes(string, start, end)?).unwrap_or_default();
                let part = if part.len() == string.len() { value.clone() } else { part.into() };
                unknown_method_callback(state, &part, name, &[required(wanted)?])
            }
            None if name == "format" => {
                let arguments: Vec<_> = arguments.iter().map(printable).collect();
                unknown_method_callback(state, value, name, &arguments)
            }
            None => unknown_method_callback(state, value, name, arguments),
        },
        (_, ValueKind::Seq | ValueKind::Iterable | ValueKind::Map, "copy") => Ok(value.clone()),
        (_, ValueKind::Seq | ValueKind::Iterable, "index") => {
            let wanted = required(arguments.first())?;
            let index = value.try_iter()?.position(|item| item == *wanted);
            state.consume_fuel(index.unwrap_or(0) as u64)?;
            index.map(Value::from).ok_or_else(|| invalid("index: the value is not in the list"))
        }
        _ => unknown_method_callback(state, value, name, arguments),
    }
}

/// `None` leaves the method to the library.
fn of_string(state: &State, string: &str, name: &str, arguments: &[Value]) -> Result<Option<Value>, Error> {
    Ok(Some(match (name, arguments) {
        ("strip", []) => string.trim_matches(is_space).into(),
        ("lstrip", []) => string.trim_start_matches(is_space).into(),
        ("rstrip", []) => string.trim_end_matches(is_space).into(),
        ("casefold", []) => string.to_uppercase().to_lowercase().replace('ς', "σ").into(),
        ("title", []) => title(string).into(),
        ("istitle", []) => (title(string) == string && string.chars().any(is_cased)).into(),
        ("swapcase", []) => string.chars().map(swap_case).collect::<String>().into(),
        ("isdecimal", []) => (!string.is_empty() && string.bytes().all(|byte| byte.is_ascii_digit())).into(),
        ("split" | "rsplit", _) => split(string, name == "rsplit", arguments)?,
        ("splitlines", _) => {
            let [keep] = bind(arguments, ["keepends"])?;
            lines(string, keep.is_some_and(|keep| keep.is_true())).map(Value::from).collect()
        }
        ("partition" | "rpartition" | "removeprefix" | "removesuffix", _) => {
            let [part] = bind(arguments, ["part"])?;
            let part = required(text(&part)?)?;
            let triple = |parts: [&str; 3]| Value::from(Tuple::new(parts.map(Value::from).into()));
            match name {
                "removeprefix" => string.strip_prefix(part).unwrap_or(string).into(),
                "removesuffix" => string.strip_suffix(part).unwrap_or(string).into(),
                "partition" => {
                    triple(string.split_once(part).map_or([string, "", ""], |(a, b)| [a, part, b]))
                }
                _ => triple(string.rsplit_once(part).map_or(["", "", string], |(a, b)| [a, part, b])),
            }
        }
        ("find" | "rfind" | "index" | "rindex", _) => match find(string, name.starts_with('r'), arguments)? {
            Some(index) => index.into(),
            None if name.ends_with("find") => (-1).into(),
            None => return Err(invalid(format!("{name}: the text is not in the string"))),
        },
        ("center" | "ljust" | "rjust" | "zfill", _) => {
            let [width, fill] = bind(arguments, ["width", "fillchar"])?;
            pad(state, string, name, required(integer(width)?)?, text(&fill)?.unwrap_or(" "))?.into()
        }
        _ => return Ok(None),
    }))
}

fn is_cased(character: char) -> bool {
    character.is_lowercase() || character.is_uppercase()
}

fn swap_case(character: char) -> String {
    if character.is_uppercase() {
        character.to_lowercase().collect()
    } else {
        character.to_uppercase().collect()
    }
}

/// Unlike Jinja's filter, the method starts a word after anything that is not a letter.
fn title(string: &str) -> String {
    let capitalised = |word: &str| {
        let (first, rest) = word.split_at(word.ceil_char_boundary(1));
        first.to_uppercase() + &rest.to_lowercase()
    };
    string.split_inclusive(|character| !is_cased(character)).map(capitalised).collect()
}

fn split(string: &str, from_end: bool, arguments: &[Value]) -> Result<Value, Error> {
    let [separator, most] = bind(arguments, ["sep", "maxsplit"])?;
    let most = integer(most)?.and_then(|most| usize::try_from(most).ok()).unwrap_or(string.len());
    let mut pieces: Vec<_> = match text(&separator)? {
        Some("") => return Err(invalid("split: the separator is empty")),
        Some(separator) if from_end => string.rsplitn(most + 1, separator).collect(),
        Some(separator) => string.splitn(most + 1, separator).collect(),
        None => words(string, from_end, most),
    };
    if from_end {
        pieces.reverse();
    }
    Ok(pieces.into_iter().map(Value::from).collect())
}

/// Cuts up to `most` words from one end, and keeps the rest whole.
fn words(mut rest: &str, from_end: bool, most: usize) -> Vec<&str> {
    let mut words = Vec::new();
    loop {
        rest = if from_end { rest.trim_end_matches(is_space) } else { rest.trim_start_matches(is_space) };
        let cut = match from_end {
            true => rest.rsplit_once(is_space).map(|(rest, word)| (word, rest)),
            false => rest.split_once(is_space),
        };
        let Some((word, after)) = cut.filter(|_| words.len() < most) else {
            words.extend(Some(rest).filter(|rest| !rest.is_empty()));
            return words;
        };
        words.push(word);
        rest = after;
    }
}

pub(super) fn lines(mut rest: &str, keep_ends: bool) -> impl Iterator<Item = &str> {
    const ENDS: [char; 10] =
        ['\n', '\r', '\x0b', '\x0c', '\x1c', '\x1d', '\x1e', '\u{85}', '\u{2028}', '\u{2029}'];
    std::iter::from_fn(move || {
        let length = rest.find(ENDS).unwrap_or(rest.len());
        let next =
            if rest[length..].starts_with("\r\n") { length + 2 } else { rest.ceil_char_boundary(length + 1) };
        let line = &rest[..if keep_ends { next } else { length }];
        rest = &rest[next..];
        (next > 0).then_some(line)
    })
}

/// Where `string[start:end]` is. Python counts in characters.
fn bytes(string: &str, start: Option<Value>, end: Option<Value>) -> Result<Range<usize>, Error> {
    let offset = |index: i64| match usize::try_from(index) {
        Ok(index) => string.char_indices().nth(index).map_or(string.len(), |(offset, _)| offset),
        Err(_) => string.char_indices().nth_back(!index as usize).map_or(0, |(offset, _)| offset),
    };
    Ok(integer(start)?.map_or(0, offset)..integer(end)?.map_or(string.len(), offset))
}

fn find(string: &str, from_end: bool, arguments: &[Value]) -> Result<Option<usize>, Error> {
    let [wanted, start, end] = bind(arguments, ["sub", "start", "end"])?;
    let (wanted, range) = (required(text(&wanted)?)?, bytes(string, start, end)?);
    let found = string
        .get(range.clone())
        .and_then(|part| if from_end { part.rfind(wanted) } else { part.find(wanted) });
    Ok(found.map(|offset| string[..range.start + offset].chars().count()))
}

/// `how` is the name of the method.
pub(super) fn pad(state: &State, string: &str, how: &str, width: i64, fill: &str) -> Result<String, Error> {
    let width = usize::try_from(width).unwrap_or(0);
    let margin = width.saturating_sub(string.chars().count());
    state.consume_fuel(margin.saturating_mul(fill.len()) as u64)?;
    let left = match how {
        "zfill" => {
            let (sign, digits) = string.split_at(string.starts_with(['+', '-']).into());
            return Ok([sign, &"0".repeat(margin), digits].concat());
        }
        "ljust" => 0,
        "rjust" => margin,
        _ => margin / 2 + (margin & width & 1),
    };
    Ok([&fill.repeat(left), string, &fill.repeat(margin - left)].concat())
}
