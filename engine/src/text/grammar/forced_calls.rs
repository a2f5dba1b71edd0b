//! The grammar of a reply that is nothing but tool calls, laid out as the model's template does.

use llguidance::api::GrammarWithLexer;
use serde_json::Value;

use super::constraint::{Tool, literal};
use super::schema;
use super::tokens::Tokens;
use crate::text::ToolFormat;
use crate::text::reply::{ARGS, CALL_END, PYTHON_TAG, is_in_name};

const MAX_TOOLS: usize = 512;

pub(super) fn grammars(
    format: ToolFormat,
    tools: &[Tool],
    parallel: bool,
    tokens: &Tokens,
) -> Result<Vec<GrammarWithLexer>, String> {
    if !(1..=MAX_TOOLS).contains(&tools.len()) {
        return Err(format!("a call can be required of 1 to {MAX_TOOLS} tools, not {}", tools.len()));
    }
    let open = tokens.marker(format.markers()[0]);
    let more = |call: &str| if parallel { format!("({call})*") } else { String::new() };
    let start = match format {
        ToolFormat::Hermes => {
            let call = format!(r#"{open} "\n" call "\n" {}"#, tokens.marker(CALL_END));
            format!("{call} {}", more(&format!(r#""\n" {call}"#)))
        }
        // Llama's template refuses a turn of several calls.
        ToolFormat::Llama3 if tokens.is_token(PYTHON_TAG) => format!("{open}? call"),
        ToolFormat::Llama3 => "call".into(),
        // The older models write a space after the marker.
        ToolFormat::Mistral => format!(r#"{open} / ?\[/ call {} "]""#, more(r#"", " call"#)),
        ToolFormat::MistralArgs => format!("{open} call {}", more(&format!("{open} call"))),
    };

    let mut grammars = Vec::new();
    let mut calls = Vec::new();
    for (index, tool) in tools.iter().enumerate() {
        let arguments = schema::of_arguments(tool);
        grammars.push(GrammarWithLexer { name: Some(format!("tool-{index}")), ..arguments });
        calls.push(call(format, &tool.name, &format!("@tool-{index}"), tokens)?);
    }
    grammars.insert(0, GrammarWithLexer::from_lark(format!("start: {start}\ncall: {}", calls.join(" | "))));
    Ok(grammars)
}

fn call(format: ToolFormat, name: &str, arguments: &str, tokens: &Tokens) -> Result<String, String> {
    if name.is_empty() || (format == ToolFormat::MistralArgs && !name.chars().all(is_in_name)) {
        return Err(format!("the model cannot call a tool named {name:?}: use letters, digits, _ and -"));
    }
    let key = match format {
        ToolFormat::MistralArgs => {
            return Ok(format!("{} {} {arguments}", literal(name), tokens.marker(ARGS)));
        }
        ToolFormat::Llama3 => "parameters",
        ToolFormat::Hermes | ToolFormat::Mistral => "arguments",
    };
    let opening = literal(&format!(r#"{{"name": {}, "{key}": "#, Value::from(name)));
    Ok(format!(r#"{opening} {arguments} "}}""#))
}
