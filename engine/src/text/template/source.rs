//! A template's source, rewritten where MiniJinja would read it otherwise than Jinja does. Its lines stay in place.

use std::collections::HashSet;
use std::ops::Range;

use minijinja::machinery::{Span, Token, parse, tokenize};
use minijinja::{Error, ErrorKind};
use serde_json::Value;

use super::environment::syntax;
use super::python::{CONCAT, PERCENT};

/// Bytes of the source, and what takes their place.
type Edit = (Range<usize>, String);

pub(super) fn translate(source: &str) -> Result<String, Error> {
    // Jinja reads every kind of line end as "\n".
    let source = source.replace("\r\n", "\n").replace('\r', "\n");
    let source = apply(&source, token_edits(&source)?);
    Ok(apply(&source, operator_edits(&source)?))
}

fn apply(source: &str, mut edits: Vec<Edit>) -> String {
    edits.sort_by_key(|(range, _)| (range.start, range.end));
    let (mut result, mut done) = (String::new(), 0);
    for (range, text) in edits {
        result.extend([&source[done..range.start], &text]);
        done = range.end;
    }
    result + &source[done..]
}

fn bytes(span: Span) -> Range<usize> {
    span.start_offset as usize..span.end_offset as usize
}

fn token_edits(source: &str) -> Result<Vec<Edit>, Error> {
    let (mut edits, mut starts_tag) = (Vec::new(), false);
    for token in tokenize(source, false, syntax()?) {
        let (token, span) = token?;
        let text = match token {
            // These mark the assistant's text for training. They render as their body.
            Token::Ident("generation") if starts_tag => Some("if true".into()),
            Token::Ident("endgeneration") if starts_tag => Some("endif".into()),
            Token::String(_) => Some(with_known_escapes(&source[bytes(span)])?),
            _ => None,
        };
        edits.extend(text.map(|text| (bytes(span), text)));
        starts_tag = matches!(token, Token::BlockStart);
    }
    Ok(edits)
}

/// A string literal, with Python's escapes spelled in those that MiniJinja shares.
fn with_known_escapes(literal: &str) -> Result<String, Error> {
    let (mut result, mut rest, mut lines) = (String::new(), literal, String::new());
    while let Some((before, escape)) = rest.split_once('\\') {
        result += before;
        let (letter, after) = escape.split_at(escape.ceil_char_boundary(1));
        rest = after;
        match letter {
            "a" => result += r"\x07",
            "v" => result += r"\x0b",
            "/" => result += r"\\/",
            "\n" => lines += letter,
            "U" => {
                let code =
                    after.get(..8).and_then(|digits| char::from_u32(u32::from_str_radix(digits, 16).ok()?));
                let code = code.ok_or(ErrorKind::BadEscape)?;
                result.extend(code.encode_utf16(&mut [0; 2]).iter().map(|unit| format!("\\u{unit:04x}")));
                rest = &after[8..];
            }
            "N" => {
                let reason = r"\N{...} is not supported; write the character itself";
                return Err(Error::new(ErrorKind::BadEscape, reason));
            }
            _ => result.extend(["\\", letter]),
        }
    }
    Ok(result + rest + &lines)
}

/// Turns each `a % b` and each `a ~ b ~ c` into a call.
fn operator_edits(source: &str) -> Result<Vec<Edit>, Error> {
    let tokens = tokenize(source, false, syntax()?).flatten();
    let signs: Vec<_> = tokens
        .filter(|(token, _)| matches!(token, Token::Mod | Token::Tilde))
        .map(|(_, span)| bytes(span))
        .collect();
    if signs.is_empty() {
        return Ok(Vec::new());
    }
    // In its serialised form, the tree can be searched without naming each kind of node.
    let tree = serde_json::to_value(parse(source, "template", syntax()?)?).unwrap_or_default();
    let offset = |node: &Value, side| node["inner"][1][side].as_u64().unwrap_or(0) as usize;
    let (mut edits, mut nodes, mut chains) = (Vec::new(), vec![&tree], HashSet::new());
    while let Some(node) = nodes.pop() {
        match node {
            Value::Array(items) => nodes.extend(items),
            Value::Object(fields) => nodes.extend(fields.values()),
            _ => {}
        }
        let function = match node["inner"][0]["op"].as_str() {
            Some("Rem") => PERCENT,
            Some("Concat") => CONCAT,
            _ => continue,
        };
        let (start, end) = (offset(node, "start_offset"), offset(node, "end_offset"));
        let left_end = offset(&node["inner"][0]["left"], "end_offset");
        edits.push((signs[signs.partition_point(|sign| sign.start < left_end)].clone(), ",".into()));
        // A node comes before those inside it, so a chain's one call encloses all of it.
        if function == PERCENT || chains.insert(start) {
            edits.extend([(start..start, format!(" {function}(")), (end..end, ")".into())]);
        }
    }
    Ok(edits)
}
