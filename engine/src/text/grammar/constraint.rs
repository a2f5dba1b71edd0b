//! What a caller can ask of a reply, written as llguidance's grammars.

use llguidance::api::GrammarWithLexer;
use serde_json::Value;

use super::channels::{self, Reply};
use super::tokens::Tokens;
use super::{forced_calls, schema};
use crate::text::reply::ThinkingSyntax;
use crate::text::{Thinking, ThinkingFormat, ToolFormat};

/// The most bytes in a grammar's text, a regular expression or a list of choices. It bounds the
/// depth of llguidance's recursion.
pub(super) const MAX_TEXT_BYTES: usize = 128 << 10;

/// A function that a model may call.
#[derive(Clone, Debug)]
pub struct Tool {
    /// What the model calls it.
    pub name: String,
    /// The JSON schema of its arguments. Without one it takes none.
    pub parameters: Option<Value>,
    /// Whether a keyword that cannot be enforced is an error. Otherwise it is passed over, because
    /// tools are written for every server, and rarely by the caller.
    pub strict: bool,
}

/// What a reply must look like.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Constraint {
    /// Any JSON object.
    JsonObject,
    /// JSON that this schema accepts.
    JsonSchema(Value),
    /// The same, from the schema's text, which takes far less memory while it waits to be compiled.
    JsonSchemaText(String),
    /// Text that this regular expression matches as a whole.
    Regex(String),
    /// One of these texts.
    Choice(Vec<String>),
    /// A sentence of this grammar, in Lark or GBNF.
    Grammar(String),
    /// Nothing but calls of these tools.
    ToolCalls {
        /// How the model writes them.
        format: ToolFormat,
        /// Those that it may choose from.
        tools: Vec<Tool>,
        /// Whether it may make more than one.
        parallel: bool,
    },
    /// Any text, which may end in calls of these tools.
    TextOrToolCalls {
        /// How the model writes them.
        format: ToolFormat,
        /// Those that it may choose from.
        tools: Vec<Tool>,
        /// Whether it may make more than one.
        parallel: bool,
    },
    /// Whichever of these the model turns out to write.
    AnyOf(Vec<Constraint>),
}

impl Constraint {
    /// The constraints that it offers a choice of, or else itself.
    pub(super) fn alternatives(&self) -> Vec<&Self> {
        match self {
            Self::AnyOf(constraints) => constraints.iter().flat_map(Self::alternatives).collect(),
            _ => vec![self],
        }
    }

    /// What an error calls it.
    pub(super) fn noun(&self) -> &'static str {
        match self {
            Self::JsonObject | Self::JsonSchema(_) | Self::JsonSchemaText(_) => "the JSON schema",
            Self::Regex(_) => "the regular expression",
            Self::Choice(_) => "the choices",
            Self::Grammar(_) | Self::AnyOf(_) => "the grammar",
            Self::ToolCalls { .. } | Self::TextOrToolCalls { .. } => "the tools' parameters",
        }
    }

    /// The grammars of one alternative. The first is the reply's, and refers to the rest by name.
    pub(super) fn grammars(
        &self,
        thinking: Thinking,
        marking: ThinkingFormat,
        tokens: &Tokens,
    ) -> Result<Vec<GrammarWithLexer>, String> {
        let lark = |text| vec![GrammarWithLexer::from_lark(text)];
        let mut grammars = match self {
            Self::JsonObject => vec![schema::of_reply(r#"{"type": "object"}"#)],
            Self::JsonSchema(schema) => vec![schema::of_reply(&schema.to_string())],
            Self::JsonSchemaText(schema) => vec![schema::of_reply(schema)],
            // Python and Rust take `\d` to mean any script's digits, which no caller does.
            Self::Regex(regex) => {
                lark(format!("start: /{}/", llguidance::regex_to_lark(bounded(regex)?, "d")))
            }
            Self::Choice(choices) if choices.is_empty() => return Err("give at least one".into()),
            Self::Choice(choices) => {
                let choices: Vec<_> = choices.iter().map(|choice| literal(choice)).collect();
                lark(format!("start: CHOICE\nCHOICE: {}", bounded(&choices.join("|"))?))
            }
            Self::Grammar(text) => lark(bounded(text)?.trim_start_matches('\u{feff}').into()),
            Self::ToolCalls { format, tools, parallel }
            | Self::TextOrToolCalls { format, tools, parallel } => {
                let are_required = matches!(self, Self::ToolCalls { .. });
                let grammars =
                    forced_calls::grammars(*format, tools, *parallel, are_required, thinking, tokens)?;
                if *format == ToolFormat::Harmony {
                    return Ok(grammars);
                }
                grammars
            }
            Self::AnyOf(_) => unreachable!("its alternatives are compiled one by one"),
        };
        let reply = match marking {
            ThinkingFormat::Harmony => Some(channels::rules(Reply::Answer, thinking, tokens)),
            _ => after_thinking(thinking, marking.syntax(), self.may_cut_thinking_short(tokens), tokens),
        };
        if let Some(reply) = reply {
            grammars[0].name = Some("answer".into());
            grammars.insert(0, GrammarWithLexer::from_lark(reply));
        }
        Ok(grammars)
    }

    /// Whether its first token shows that the thinking is over, with no marker to close it.
    fn may_cut_thinking_short(&self, tokens: &Tokens) -> bool {
        let (Self::ToolCalls { format, .. } | Self::TextOrToolCalls { format, .. }) = self else {
            return false;
        };
        !format.syntax().may_omit_open && tokens.is_token(format.syntax().opens[0])
    }
}

fn after_thinking(
    thinking: Thinking,
    syntax: ThinkingSyntax,
    may_be_unclosed: bool,
    tokens: &Tokens,
) -> Option<String> {
    const LAYOUT: &str = r"/\n\n?/?";
    let (thought, rule) = if tokens.is_token(syntax.close) {
        let end =
            format!("({} {LAYOUT}){}", tokens.marker(syntax.close), if may_be_unclosed { "?" } else { "" });
        (format!("/(?s:.+)/? {end}"), String::new())
    } else {
        (format!("thought {LAYOUT}"), format!("thought[lazy]: /(?s:.*)/ {}", literal(syntax.close)))
    };
    let start = match thinking {
        Thinking::Off => return None,
        Thinking::Possible => format!("({} {thought})?", tokens.marker(syntax.open)),
        Thinking::Begun => thought,
    };
    Some(format!("start: {start} @answer\n{rule}"))
}

fn bounded(text: &str) -> Result<&str, String> {
    if text.len() > MAX_TEXT_BYTES {
        return Err(format!("its {} bytes are more than the limit of {MAX_TEXT_BYTES}", text.len()));
    }
    Ok(text)
}

/// A text in Lark, which spells it as JSON does but for DEL.
pub(super) fn literal(text: &str) -> String {
    Value::from(text).to_string().replace('\x7f', "\\u007f")
}
