//! Values as Python prints them, where MiniJinja differs.

use minijinja::Value;
use minijinja::value::{Tuple, ValueKind};

/// Python counts the four separators of ASCII as white space.
pub(in crate::text::template) fn is_space(character: char) -> bool {
    character.is_whitespace() || ('\x1c'..='\x1f').contains(&character)
}

/// Rust and Python turn to exponents at the same sizes, but Python's have a sign and two digits.
pub(super) fn float(number: f64) -> String {
    let text = format!("{number:?}");
    match text.split_once('e').and_then(|(digits, power)| Some((digits, power.parse::<i32>().ok()?))) {
        Some((digits, power)) => format!("{digits}e{power:+03}"),
        None => text,
    }
}

/// A value for the library's formatting to print as Python does. Numbers keep their kind, for `%d` and the like.
pub(super) fn printable(value: &Value) -> Value {
    if matches!(value.kind(), ValueKind::Seq | ValueKind::Iterable | ValueKind::Map) && !value.is_kwargs() {
        str(value).into()
    } else {
        value.clone()
    }
}

/// `str(value)`.
pub(super) fn str(value: &Value) -> String {
    match value.as_str() {
        Some(text) => text.into(),
        None if value.is_undefined() => String::new(),
        None => repr(value),
    }
}

pub(super) fn repr(value: &Value) -> String {
    let list = |spell: &dyn Fn(Value) -> String| {
        value.try_iter().into_iter().flatten().map(spell).collect::<Vec<_>>().join(", ")
    };
    match value.kind() {
        ValueKind::String => format!("{value:?}").chars().fold(String::new(), push_printable),
        ValueKind::Number if !value.is_integer() => float(f64::try_from(value.clone()).unwrap_or(f64::NAN)),
        ValueKind::Undefined => "Undefined".into(),
        ValueKind::Seq if value.downcast_object_ref::<Tuple>().is_some() => {
            format!("({}{})", list(&|item| repr(&item)), if value.len() == Some(1) { "," } else { "" })
        }
        ValueKind::Seq | ValueKind::Iterable => {
            format!("[{}]", list(&|item| repr(&item)))
        }
        ValueKind::Map => {
            let field = |key| format!("{}: {}", repr(&key), repr(&value.get_item(&key).unwrap_or_default()));
            format!("{{{}}}", list(&field))
        }
        _ => value.to_string(),
    }
}

fn push_printable(mut text: String, character: char) -> String {
    // Rust escapes the same characters as Python, and combining marks too if they come first.
    let is_printable = character.is_ascii() || format!("a{character}").escape_debug().count() == 2;
    match u32::from(character) {
        _ if is_printable => text.push(character),
        code @ ..=0xff => text += &format!("\\x{code:02x}"),
        code @ ..=0xffff => text += &format!("\\u{code:04x}"),
        code => text += &format!("\\U{code:08x}"),
    }
    text
}
