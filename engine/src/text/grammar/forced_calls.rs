//! The grammar of a reply's tool calls, laid out as the model's template does.

use llguidance::api::GrammarWithLexer;
use serde_json::Value;

use super::channels::{self, Reply};
use super::constraint::{Tool, literal};
use super::schema::{self, Dialect};
use super::tokens::Tokens;
use crate::text::reply::{Body, CALL_KEYS, CallSyntax, Several, is_in_name};
use crate::text::{Thinking, ToolFormat};

const MAX_TOOLS: usize = 512;

/// Unless they `are_required`, free text may come before the calls or in their place. Only Harmony's grammar has the
/// `thinking` in it.
pub(super) fn grammars(
    format: ToolFormat,
    tools: &[Tool],
    parallel: bool,
    are_required: bool,
    thinking: Thinking,
    tokens: &Tokens,
) -> Result<Vec<GrammarWithLexer>, String> {
    if !(1..=MAX_TOOLS).contains(&tools.len()) {
        return Err(format!("a call can be required of 1 to {MAX_TOOLS} tools, not {}", tools.len()));
    }
    let syntax = format.syntax();
    let body = syntax.bodies[0];
    let dialect =
        if let Body::Named(_, notation) = body { Dialect::new(notation, tokens) } else { Dialect::Json };
    let mut grammars = Vec::new();
    let mut calls = Vec::new();
    for (index, tool) in tools.iter().enumerate() {
        let arguments = schema::of_arguments(tool, dialect.clone());
        grammars.push(GrammarWithLexer { name: Some(format!("tool-{index}")), ..arguments });
        calls.push(call(body, &tool.name, &format!("@tool-{index}"), tokens)?);
    }
    let rules = if matches!(body, Body::Addressed) {
        channels::rules(if are_required { Reply::Call } else { Reply::TextOrCall }, thinking, tokens)
    } else {
        let start = if are_required { required(syntax, tokens) } else { optional(syntax, tokens) };
        format!("{start}\ncalls: {}", after_opening(syntax, parallel, tokens))
    };
    grammars.insert(0, GrammarWithLexer::from_lark(format!("{rules}\ncall: {}", calls.join(" | "))));
    Ok(grammars)
}

fn any_of(markers: &[&str], spell: impl Fn(&str) -> String) -> String {
    format!("({})", markers.iter().map(|marker| spell(marker)).collect::<Vec<_>>().join(" | "))
}

fn required(syntax: &CallSyntax, tokens: &Tokens) -> String {
    let open = any_of(syntax.opens, |open| tokens.marker(open));
    match (syntax.may_omit_open, tokens.is_token(syntax.opens[0])) {
        (false, _) => format!("start: {open} calls"),
        (true, true) => format!("start: {open}? calls"),
        (true, false) => "start: calls".into(),
    }
}

/// The text holds nothing that the parser would read as a call.
fn optional(syntax: &CallSyntax, tokens: &Tokens) -> String {
    let (bare, unlike_bare) = match syntax.may_omit_open {
        true => (" | calls", format!(r#" & ~(/\s*\{{\s*"({})"/ ANY)"#, CALL_KEYS.join("|"))),
        false => ("", String::new()),
    };
    let (whole, spelled): (Vec<_>, Vec<_>) = syntax.opens.iter().partition(|open| tokens.is_token(open));
    let (mut openings, mut rule) = (Vec::new(), String::new());
    if !whole.is_empty() {
        openings.push(format!("TEXT? {}", any_of(&whole, |open| tokens.marker(open))));
    }
    if !spelled.is_empty() {
        openings.push("spelled".into());
        rule = format!("spelled[lazy]: (TEXT? {}){unlike_bare}", any_of(&spelled, literal));
    }
    let banned = any_of(&Vec::from_iter(syntax.opens.iter().copied().chain(syntax.name_tag())), literal);
    format!(
        "start: TEXT? | ({}) calls{bare}\n{rule}\nTEXT: /(?s:.+)/ & ~(ANY {banned} ANY){unlike_bare}\nANY: /(?s:.*)/",
        openings.join(" | ")
    )
}

/// All that follows the first call's opening marker.
fn after_opening(syntax: &CallSyntax, parallel: bool, tokens: &Tokens) -> String {
    let more = |call: &str| if parallel { format!("({call})*") } else { String::new() };
    let [padding, close] = [syntax.padding, syntax.close.unwrap_or_default()].map(|text| tokens.marker(text));
    let padded = |body: &str| format!("{padding} {body} {padding} {close}");
    let one = padded("call");
    match syntax.several {
        Several::Never => one,
        Several::Repeated(between) => {
            format!(
                "{one} {}",
                more(&format!("{} {} {one}", tokens.marker(between), tokens.marker(syntax.opens[0])))
            )
        }
        Several::Listed => {
            // Mistral's older models write a space after the marker.
            let bracket = if syntax.list_opening().is_empty() { "" } else { r"/ ?\[/" };
            padded(&format!(r#"{bracket} call {} "]""#, more(r#"", " call"#)))
        }
    }
}

fn call(body: Body, name: &str, arguments: &str, tokens: &Tokens) -> Result<String, String> {
    if name.is_empty() || !(matches!(body, Body::Object(_)) || name.chars().all(is_in_name)) {
        return Err(format!("the model cannot call a tool named {name:?}: use letters, digits, _ and -"));
    }
    Ok(match body {
        Body::Object(key) => {
            let opening = literal(&format!(r#"{{"name": {}, "{key}": "#, Value::from(name)));
            format!(r#"{opening} {arguments} "}}""#)
        }
        Body::Header { arguments: marker, .. } => {
            format!("{} {} {arguments}", literal(name), tokens.marker(marker))
        }
        Body::Named([before, after], _) => {
            format!("{} {arguments}", literal(&[before, name, after].concat()))
        }
        Body::Addressed => format!("{} {arguments}", channels::call_header(name, tokens)),
    })
}
