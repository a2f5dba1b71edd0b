//! The grammar of a reply in Harmony: perhaps a message of thinking, and then an answer or a call.

use super::constraint::literal;
use super::tokens::Tokens;
use crate::text::Thinking;
use crate::text::reply::harmony::{
    ANALYSIS, CHANNEL, COMMENTARY, CONSTRAIN, END, FINAL, FUNCTIONS, MESSAGE, RECIPIENT, ROLE, START,
};

/// What may follow the thinking.
#[derive(Clone, Copy)]
pub(super) enum Reply {
    /// The grammar called `answer`.
    Answer,
    /// The rule `call`.
    Call,
    /// That, perhaps after a preamble, or any text.
    TextOrCall,
}

pub(super) fn rules(reply: Reply, thinking: Thinking, tokens: &Tokens) -> String {
    let header =
        |channel| format!("{} {} {}", tokens.marker(CHANNEL), literal(channel), tokens.marker(MESSAGE));
    // With no thinking to come, the reply starts in the body of a message.
    let rest = match (reply, thinking) {
        (Reply::Answer, Thinking::Off) => "@answer".into(),
        (Reply::Call, Thinking::Off) => format!("{} next call", tokens.marker(END)),
        (Reply::TextOrCall, Thinking::Off) => "BODY? | body next call".into(),
        (Reply::Answer, _) => format!("{} @answer", header(FINAL)),
        (Reply::Call, _) => "call".into(),
        (Reply::TextOrCall, _) => {
            format!("({} body next)? (call | {} BODY?)", header(COMMENTARY), header(FINAL))
        }
    };
    let thought = match thinking {
        Thinking::Off => String::new(),
        Thinking::Possible => format!("({} body next)?", header(ANALYSIS)),
        Thinking::Begun => "body next".into(),
    };
    let (end, start) = (literal(END), literal(START));
    let body = match tokens.is_token(END) {
        true => format!("body: BODY? {}", tokens.marker(END)),
        false => format!("body[lazy]: BODY? {end}"),
    };
    format!(
        "start: {thought} ({rest})\n{body}\nnext: {} {}\nBODY: /(?s:.+)/ & ~(/(?s:.*)/ ({end} | {start}) /(?s:.*)/)",
        tokens.marker(START),
        literal(ROLE),
    )
}

/// The header of a call. The template names the recipient before the channel, and the model as a rule after it.
pub(super) fn call_header(name: &str, tokens: &Tokens) -> String {
    let recipient = format!("{} {}", literal(&format!(" {RECIPIENT}{FUNCTIONS}")), literal(name));
    let channel = format!("{} {}", tokens.marker(CHANNEL), literal(COMMENTARY));
    let kind = format!(r#"(" "? {} "json" | " json")?"#, tokens.marker(CONSTRAIN));
    format!("({recipient} {channel} | {channel} {recipient}) {kind} {}", tokens.marker(MESSAGE))
}
