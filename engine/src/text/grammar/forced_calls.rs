//! The grammar of a reply's tool calls, laid out as the model's template does.

use llguidance::api::GrammarWithLexer;
use serde_json::Value;

use super::constraint::{Tool, literal};
use super::schema;
use super::tokens::Tokens;
use crate::text::ToolFormat;
use crate::text::reply::{Body, CALL_KEYS, CallSyntax, Several, is_in_name};

const MAX_TOOLS: usize = 512;

/// Unless they `are_required`, free text may come before the calls or in their place.
pub(super) fn grammars(
    format: ToolFormat,
    tools: &[Tool],
    parallel: bool,
    are_required: bool,
    tokens: &Tokens,
) -> Result<Vec<GrammarWithLexer>, String> {
    if !(1..=MAX_TOOLS).contains(&tools.len()) {
        return Err(format!("a call can be required of 1 to {MAX_TOOLS} tools, not {}", tools.len()));
    }
    let syntax = format.syntax();
    let mut grammars = Vec::new();
    let mut calls = Vec::new();
    for (index, tool) in tools.iter().enumerate() {
        let arguments = schema::of_arguments(tool);
        grammars.push(GrammarWithLexer { name: Some(format!("tool-{index}")), ..arguments });
        calls.push(call(syntax.bodies[0], &tool.name, &format!("@tool-{index}"), tokens)?);
    }
    let start = if are_required { required(syntax, tokens) } else { optional(syntax, tokens) };
    let rules =
        format!("{start}\ncalls: {}\ncall: {}", after_opening(syntax, parallel, tokens), calls.join(" | "));
    grammars.insert(0, GrammarWithLexer::from_lark(rules));
    Ok(grammars)
}

fn required(syntax: &CallSyntax, tokens: &Tokens) -> String {
    match (syntax.may_omit_open, tokens.is_token(syntax.open)) {
        (false, _) => format!("start: {} calls", tokens.marker(syntax.open)),
        (true, true) => format!("start: {}? calls", tokens.marker(syntax.open)),
        (true, false) => "start: calls".into(),
    }
}

/// The text holds nothing that the parser would read as a call.
fn optional(syntax: &CallSyntax, tokens: &Tokens) -> String {
    let open = literal(syntax.open);
    let (bare, unlike_bare) = match syntax.may_omit_open {
        true => (" | calls", format!(r#" & ~(/\s*\{{\s*"({})"/ ANY)"#, CALL_KEYS.join("|"))),
        false => ("", String::new()),
    };
    let opening = match tokens.is_token(syntax.open) {
        true => format!("opening: TEXT? {}", tokens.marker(syntax.open)),
        false => format!("opening[lazy]: (ANY {open}){unlike_bare}"),
    };
    format!(
        "start: TEXT? | opening calls{bare}\n{opening}\nTEXT: /(?s:.+)/ & ~(ANY {open} ANY){unlike_bare}\nANY: /(?s:.*)/"
    )
}

/// All that follows the first call's opening marker.
fn after_opening(syntax: &CallSyntax, parallel: bool, tokens: &Tokens) -> String {
    let text = |text: &str| if text.is_empty() { String::new() } else { literal(text) };
    let more = |call: &str| if parallel { format!("({call})*") } else { String::new() };
    let (padding, close) =
        (text(syntax.padding), syntax.close.map(|close| tokens.marker(close)).unwrap_or_default());
    let padded = |body: &str| format!("{padding} {body} {padding} {close}");
    let one = padded("call");
    match syntax.several {
        Several::Never => one,
        Several::Repeated(between) => {
            format!("{one} {}", more(&format!("{} {} {one}", text(between), tokens.marker(syntax.open))))
        }
        // Mistral's older models write a space after the marker.
        Several::Listed => padded(&format!(r#"/ ?\[/ call {} "]""#, more(r#"", " call"#))),
    }
}

fn call(body: Body, name: &str, arguments: &str, tokens: &Tokens) -> Result<String, String> {
    match body {
        Body::Object(key) if !name.is_empty() => {
            let opening = literal(&format!(r#"{{"name": {}, "{key}": "#, Value::from(name)));
            Ok(format!(r#"{opening} {arguments} "}}""#))
        }
        Body::Header { arguments: marker, .. } if !name.is_empty() && name.chars().all(is_in_name) => {
            Ok(format!("{} {} {arguments}", literal(name), tokens.marker(marker)))
        }
        _ => Err(format!("the model cannot call a tool named {name:?}: use letters, digits, _ and -")),
    }
}
